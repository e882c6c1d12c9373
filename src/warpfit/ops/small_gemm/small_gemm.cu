// c = alpha a b + beta c for a batch of small matrices, after Jhurani and Mullowney (2015).
//
// The work is bound by memory. A block copies GROUP matrices of each operand to shared memory in
// wide, coalesced pieces, multiplies there, and copies the results out the same way. Several
// blocks share a multiprocessor, so one's arithmetic hides behind the others' copies.
//
// Macros: ELEMENT, A_STAGING, B_STAGING and C_STAGING (the arguments of Staging), TILE_M and
// TILE_N (a thread's part of a result), GROUP, THREADS, BATCH_AXES and ACCUMULATE (beta != 0).

#include "../include/common.cuh"
#include "../include/sixteen_bits.cuh"

// ---- Elements, and the types in which they are summed ----

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;
};

template <class T>
__device__ T widen(T value) { return value; }

using Element = ELEMENT;
using Sum = decltype(widen(Element()));

template <class Real>
__device__ void set(Real& to, double re, double) { to = re; }
template <class Real>
__device__ void set(Complex<Real>& to, double re, double im) { to = {Real(re), Real(im)}; }

template <class Real>
__device__ void conjugate(Real&) {}
template <class Real>
__device__ void conjugate(Complex<Real>& value) { value.im = -value.im; }

template <class Real>
__device__ void add_product(Real& sum, Real a, Real b) { sum = fma(a, b, sum); }
template <class Real>
__device__ void add_product(Complex<Real>& sum, Complex<Real> a, Complex<Real> b) {
  sum.re = fma(-a.im, b.im, fma(a.re, b.re, sum.re));
  sum.im = fma(a.im, b.re, fma(a.re, b.im, sum.im));
}

template <int COUNT>
using Vector = AlignedVector<Element, COUNT>;

// ---- One operand in shared memory. config.py explains the parameters. ----

struct Strides {
  Index batch[3], line, element;
};
struct Batch {
  Index first, middle_size, last_size;
  int live;  // matrices in this block
};

template <int LINES, int LENGTH, int PITCH, int SPACING, int COPY, int READ_, bool PACKED,
          bool DEPTH_LAST_, bool CONJUGATED>
struct Staging {
  static constexpr int READ = READ_, SIZE = LINES * LENGTH;
  static constexpr bool DEPTH_LAST = DEPTH_LAST_;
  static constexpr int OUTER = DEPTH_LAST ? LINES : LENGTH, DEPTH = DEPTH_LAST ? LENGTH : LINES;

  alignas(16) Element cells[SPACING ? GROUP * SPACING : LINES * PITCH];

  __device__ Element* at(int matrix, int line, int along) {
    return cells + matrix * SPACING + line * PITCH + along;
  }

  // Call move(shared, global, count) for this thread's pieces. Only the very last may be short.
  template <class T, class Move>
  __device__ void each_piece(T* global, const Strides& strides, const Batch& batch, Move move) {
    // With several batch axes, finding a matrix takes divisions: do them once for each.
    __shared__ Index starts[BATCH_AXES > 1 ? GROUP : 1];
    if (BATCH_AXES > 1) {
      for (int matrix = threadIdx.x; matrix < batch.live; matrix += THREADS) {
        const Index index = batch.first + matrix, outer = index / batch.last_size;
        starts[matrix] = outer / batch.middle_size * strides.batch[0] +
                         outer % batch.middle_size * strides.batch[1] +
                         index % batch.last_size * strides.batch[2];
      }
      __syncthreads();
    } else {
      global += batch.first * strides.batch[2];
    }
    const unsigned total = (SPACING ? batch.live : 1) * SIZE;
#pragma unroll 4
    for (unsigned place = threadIdx.x * COPY; place < total; place += THREADS * COPY) {
      const unsigned matrix = place / SIZE, line = place % SIZE / LENGTH, along = place % LENGTH;
      const int padding = place / LENGTH * (PITCH - LENGTH) +
                          (SPACING ? matrix * (SPACING - LINES * PITCH) : 0);
      const Index start = BATCH_AXES > 1 ? starts[matrix] : matrix * strides.batch[2];
      const Index offset = PACKED ? place : start + line * strides.line + along * strides.element;
      const int count = SIZE % COPY ? min(total - place, unsigned(COPY)) : COPY;
      move(cells + place + padding, global + offset, count);
    }
  }

  __device__ void fetch(const Element* global, const Strides& strides, const Batch& batch) {
    each_piece(global, strides, batch, [](Element* to, const Element* from, int count) {
#ifdef __HIP__
      if (count == COPY) *(Vector<COPY>*)to = *(const Vector<COPY>*)from;
      else for (int i = 0; i < count; ++i) to[i] = from[i];
#else
      constexpr int BYTES = COPY * sizeof(Element);
      const unsigned address = __cvta_generic_to_shared(to);
      if (BYTES < 4 || count < COPY) {
#pragma unroll 1
        for (int i = 0; i < count; ++i) to[i] = from[i];
      } else if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :: "r"(address), "l"(from) : "memory");
      } else if constexpr (BYTES >= 4) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                     :: "r"(address), "l"(from), "n"(BYTES) : "memory");
      }
#endif
    });
  }

  __device__ void store(Element* global, const Strides& strides, const Batch& batch) {
    each_piece(global, strides, batch, [](const Element* from, Element* to, int count) {
      if (count == COPY) *(Vector<COPY>*)to = *(const Vector<COPY>*)from;
      else for (int i = 0; i < count; ++i) to[i] = from[i];
    });
  }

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
      const auto vector = *(Vector<READ>*)(DEPTH_LAST ? at(matrix, first, k + piece * READ)
                                                      : at(matrix, k + piece, first));
      UNROLLED(i, READ) {
        Sum& value = DEPTH_LAST ? values[run][piece * READ + i] : values[run * RUN + i][piece];
        value = widen(vector.at[i]);
        if (CONJUGATED) conjugate(value);
      }
    }
  }
};

using A = Staging<A_STAGING>;
using B = Staging<B_STAGING>;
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
static_assert(B::DEPTH == K && K % STEP == 0 && TILE_N % C::READ == 0, "reads must tile");

__device__ __forceinline__ void multiply(Shared& shared, int item, Sum alpha, Sum beta) {
  const int matrix = item / TEAM, row_thread = item % TEAM / COLUMN_THREADS;
  const int column_thread = item % COLUMN_THREADS;
  Sum sums[TILE_M][TILE_N] = {};
#pragma unroll UNROLL
  for (int k = 0; k < K; k += STEP) {
    Sum a[TILE_M][STEP], b[TILE_N][STEP];
    shared.a.read(matrix, row_thread, k, a);
    shared.b.read(matrix, column_thread, k, b);
    UNROLLED(s, STEP) UNROLLED(i, TILE_M) UNROLLED(j, TILE_N)
      add_product(sums[i][j], a[i][s], b[j][s]);
  }
  UNROLLED(i, TILE_M) UNROLLED(run, TILE_N / C::READ) {
    const int row = A::outer<TILE_M>(row_thread, i);
    const int column = B::outer<TILE_N>(column_thread, run * C::READ);
    if ((M % TILE_M && row >= M) || (N % TILE_N && column >= N)) continue;
    auto& target = *(Vector<C::READ>*)shared.c.at(matrix, row, column);
    Vector<C::READ> results;
    if (ACCUMULATE) results = target;
    UNROLLED(j, C::READ) {
      Sum result = {};
      if (ACCUMULATE) add_product(result, beta, widen(results.at[j]));
      add_product(result, alpha, sums[i][run * C::READ + j]);
      results.at[j] = Element(result);
    }
    target = results;
  }
}

#define STRIDES(x) Strides{{x##0, x##1, x##2}, x##_line, x##_element}

extern "C" __global__ void __launch_bounds__(THREADS)
gemm(const Element* a, const Element* b, Element* c, double alpha_re, double alpha_im,
     double beta_re, double beta_im, Index count, Index middle_size, Index last_size,
     Index a0, Index a1, Index a2, Index a_line, Index a_element,
     Index b0, Index b1, Index b2, Index b_line, Index b_element,
     Index c0, Index c1, Index c2, Index c_line, Index c_element) {
  extern __shared__ Shared shared[];
  const Index first = Index(blockIdx.x) * GROUP;
  const Batch batch = {first, middle_size, last_size, int(min(count - first, Index(GROUP)))};

  shared->a.fetch(a, STRIDES(a), batch);
  if (BATCH_AXES > 1) __syncthreads();  // operands that are staged alike share `starts`
  shared->b.fetch(b, STRIDES(b), batch);
  if (BATCH_AXES > 1) __syncthreads();
  if (ACCUMULATE) shared->c.fetch(c, STRIDES(c), batch);
  Sum alpha, beta;
  set(alpha, alpha_re, alpha_im);
  set(beta, beta_re, beta_im);
#ifndef __HIP__
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();

  for (int item = threadIdx.x; item < batch.live * TEAM; item += THREADS)
    multiply(*shared, item, alpha, beta);
  __syncthreads();

  shared->c.store(c, STRIDES(c), batch);
}
