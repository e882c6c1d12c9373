// c = alpha a b + beta c for a batch of small matrices, after Jhurani and Mullowney (2015).
//
// The work is bound by memory. A block copies GROUP matrices of each operand to shared memory in
// wide, coalesced pieces, multiplies there, and copies the results out the same way. Several
// blocks share a multiprocessor, so one's arithmetic hides behind the others' copies.
//
// Macros: those of staging.cuh; for A, B and C, …_STAGING and …_READ; TILE_M and TILE_N (a
// thread's part of a result); ACCUMULATE (beta != 0); and SCALED (each matrix has its own scalars).

#include "../include/common.cuh"
#include "../include/complex.cuh"
#include "../include/sixteen_bits.cuh"
#include "../include/staging.cuh"

// ---- Elements, and the types in which they are summed ----

template <class T>
__device__ T widen(T value) { return value; }

using Sum = decltype(widen(Element()));

template <class Real>
__device__ void set(Real& to, double re, double) { to = re; }
template <class Real>
__device__ void set(Complex<Real>& to, double re, double im) { to = {Real(re), Real(im)}; }

// ---- An input, whose lines run along k if DEPTH_LAST. READ elements make one access. ----

template <class Staged, int READ_>
struct Input : Staged {
  static constexpr int READ = READ_, OUTER = Staged::ROWS, DEPTH = Staged::COLUMNS;
  static constexpr bool DEPTH_LAST = Staged::BY_ROWS;

  // The i-th of a thread's TILE rows of a, or columns of b. Threads take turns, a read at a time.
  template <int TILE>
  static __device__ int outer(int thread, int i) {
    constexpr int RUN = DEPTH_LAST ? 1 : READ, SHARERS = (OUTER + TILE - 1) / TILE;
    return (i / RUN * SHARERS + thread) * RUN + i % RUN;
  }

  // A thread's TILE rows or columns, from depth k on. Those past the edge repeat the last.
  template <int TILE, int STEP>
  __device__ void read(int matrix, int thread, int k, Sum (&values)[TILE][STEP]) {
    constexpr int RUN = DEPTH_LAST ? 1 : READ;
    UNROLLED(run, TILE / RUN) UNROLLED(piece, STEP * RUN / READ) {
      int first = outer<TILE>(thread, run * RUN);
      if (OUTER % TILE) first = min(first, OUTER - RUN);
      const auto vector = *(Vector<READ>*)this->at(matrix, first, k + piece * (READ / RUN));
      UNROLLED(i, READ) {
        Sum& value = DEPTH_LAST ? values[run][piece * READ + i] : values[run * RUN + i][piece];
        value = widen(vector.at[i]);
        if (Staged::CONJUGATED) value = conjugate(value);
      }
    }
  }
};

using A = Input<Staging<A_STAGING>, A_READ>;
using B = Input<Staging<B_STAGING>, B_READ>;
using C = Staging<C_STAGING>;
struct Shared {
  A a;
  B b;
  C c;
};

constexpr int M = A::OUTER, N = B::OUTER, K = A::DEPTH;
constexpr int COLUMN_THREADS = (N + TILE_N - 1) / TILE_N;
constexpr int TEAM = (M + TILE_M - 1) / TILE_M * COLUMN_THREADS;  // threads for one product
constexpr int STEP = A::DEPTH_LAST ? A::READ : B::DEPTH_LAST ? B::READ : 1;
// Unroll about 256 multiplications: more only fills the instruction cache.
constexpr int UNROLL = 1 + 1024 / (TILE_M * TILE_N * STEP * sizeof(Sum));
static_assert(B::DEPTH == K && K % STEP == 0 && TILE_N % C_READ == 0, "reads must tile");

// An alpha or a beta: one number, or under SCALED those of the block's matrices.
struct Scalar {
  Sum value;
  const Sum* each;
  Index step;
  __device__ Scalar(double re, double im, const Sum* all, Index step, const Batch& batch)
      : each(all + batch.first * step), step(step) { set(value, re, im); }
  __device__ Sum of(int matrix) const { return SCALED ? each[matrix * step] : value; }
};

__device__ __forceinline__ void multiply(Shared& shared, int item, Scalar alphas, Scalar betas) {
  const int matrix = item / TEAM, row_thread = item % TEAM / COLUMN_THREADS;
  const int column_thread = item % COLUMN_THREADS;
  const Sum alpha = alphas.of(matrix), beta = betas.of(matrix);
  Sum sums[TILE_M][TILE_N] = {};
#pragma unroll UNROLL
  for (int k = 0; k < K; k += STEP) {
    Sum a[TILE_M][STEP], b[TILE_N][STEP];
    shared.a.read(matrix, row_thread, k, a);
    shared.b.read(matrix, column_thread, k, b);
    UNROLLED(s, STEP) UNROLLED(i, TILE_M) UNROLLED(j, TILE_N)
      add_product(sums[i][j], a[i][s], b[j][s]);
  }
  UNROLLED(i, TILE_M) UNROLLED(run, TILE_N / C_READ) {
    const int row = A::outer<TILE_M>(row_thread, i);
    const int column = B::outer<TILE_N>(column_thread, run * C_READ);
    if ((M % TILE_M && row >= M) || (N % TILE_N && column >= N)) continue;
    auto& target = *(Vector<C_READ>*)shared.c.at(matrix, row, column);
    Vector<C_READ> results;
    if (ACCUMULATE) results = target;
    UNROLLED(j, C_READ) {
      Sum result = {};
      // A zero leaves out its term, which may be NaN.
      if (ACCUMULATE && !(SCALED && is_zero(beta))) add_product(result, beta, widen(results.at[j]));
      if (!(SCALED && is_zero(alpha))) add_product(result, alpha, sums[i][run * C_READ + j]);
      results.at[j] = Element(result);
    }
    target = results;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const Element* a, const Element* b, Element* c, double alpha_re, double alpha_im,
     double beta_re, double beta_im, const Sum* alphas, Index alpha_step, const Sum* betas,
     Index beta_step, Index count, Index middle_size, Index last_size,
     Index a0, Index a1, Index a2, Index a_line, Index a_element,
     Index b0, Index b1, Index b2, Index b_line, Index b_element,
     Index c0, Index c1, Index c2, Index c_line, Index c_element) {
  extern __shared__ Shared shared[];
  const Batch batch = own_batch(count, middle_size, last_size);

  shared->a.fetch(a, STRIDES(a), batch);
  shared->b.fetch(b, STRIDES(b), batch);
  if (ACCUMULATE) shared->c.fetch(c, STRIDES(c), batch);
  const Scalar alpha(alpha_re, alpha_im, alphas, alpha_step, batch);
  const Scalar beta(beta_re, beta_im, betas, beta_step, batch);
  await_fetches();

  for (int item = threadIdx.x; item < batch.live * TEAM; item += THREADS)
    multiply(*shared, item, alpha, beta);
  __syncthreads();

  shared->c.store(c, STRIDES(c), batch);
}
