// Gaussian elimination of a batch of small matrices: solves, inverses, determinants and Cholesky.
//
// A team of lanes holds [a | b] in registers, with its rows dealt out in turn. Lanes never
// swap rows: a pivot's row goes to the others by shuffles, and notes the step that took it.
//
// Macros: those of staging.cuh; JOB; POSITIVE (a is Hermitian, and only its lower triangle is
// read); TEAM (a power of two); SIDES (columns of b); and A_STAGING, B_STAGING and X_STAGING.

#include "../include/common.cuh"
#include "../include/complex.cuh"
#include "../include/exponents.cuh"
#include "../include/staging.cuh"
#include "failure.cuh"

#define SOLVE 0
#define INV 1
#define CHOLESKY 2
#define DET 3
#define SLOGDET 4

using A = Staging<A_STAGING>;
using Real = decltype(real_part(Element()));
constexpr int N = A::ROWS, ROWS = (N + TEAM - 1) / TEAM, WIDTH = N + SIDES;
// Whether step k takes row k, which the compiler can then leave out. A lone lane swaps its rows.
constexpr bool IN_ORDER = POSITIVE || TEAM == 1;

// A fused product leaves noise where a singular matrix, such as [[1, 2], [3, 6]], should cancel to
// zero, so that noise is dropped. In float32 a few regular matrices in 10^7 would then be refused,
// so there a matrix with a doubtful pivot is judged again in float64, as NumPy would judge it.
constexpr bool DROPS_NOISE = Format<Real>::WIDE && N <= 6;
constexpr bool JUDGES_AGAIN = sizeof(Element) == 4 && N <= 6 && TEAM == 1 && !POSITIVE;

// Whether a difference in float64 is within rounding of zero. The first step inherits no error.
template <class Number>
__device__ bool is_noise(Number after, Number before, int step) {
  const unsigned digits = step == 0 && sizeof(Number) == 8 ? 53 : 51;
  return magnitude_bits(after) + (digits << Format<double>::SHIFT) < magnitude_bits(before);
}

// Row k trades places with each later row whose cell in column k is larger. It returns the parity.
template <class Number, int HEIGHT, int LENGTH>
__device__ __forceinline__ bool raise_pivot(Number (&cells)[HEIGHT][LENGTH], int k) {
  bool is_odd = false;
  UNROLLED(i, HEIGHT) if (i > k) {
    const bool swaps = magnitude_bits(cells[i][k]) > magnitude_bits(cells[k][k]);
    is_odd ^= swaps;
    UNROLLED(j, LENGTH) if (j >= k) {
      const Number upper = cells[k][j], lower = cells[i][j];
      cells[k][j] = swaps ? lower : upper, cells[i][j] = swaps ? upper : lower;
    }
  }
  return is_odd;
}

__device__ __forceinline__ bool is_singular_in_float64(A& a, int matrix) {
  double cells[N][N];
  UNROLLED(i, N) UNROLLED(j, N) cells[i][j] = real_part(*a.at(matrix, i, j));
  UNROLLED(k, N) {
    raise_pivot(cells, k);
    if (cells[k][k] == 0) return true;
    const double inverse = reciprocal(cells[k][k]);
    UNROLLED(i, N) UNROLLED(j, N) if (i > k && j > k) {
      const double left = fma(-cells[i][k] * inverse, cells[k][j], cells[i][j]);
      cells[i][j] = is_noise(left, cells[i][j], 1) ? 0 : left;
    }
  }
  return false;
}

struct Shared {
  A a;
#if JOB == SOLVE
  Staging<B_STAGING> b;
#endif
#if JOB < DET
  Staging<X_STAGING> x;
#endif
};

template <class Number>
__device__ Number from_lane(Number value, int lane) {
  return TEAM == 1 ? value : __shfl_sync(FULL_MASK, value, lane, TEAM);
}
__device__ Complex<Real> from_lane(Complex<Real> value, int lane) {
  return {from_lane(value.re, lane), from_lane(value.im, lane)};
}

__device__ Element negative(Element value) {
  return each_part(value, [](Real part) { return -part; });
}

// ---- Division, with no slow path. A quotient that is representable is exact. ----

// a / b as a numerator over a real denominator.
__device__ Real numerator(Real a, Real) { return a; }
__device__ Complex<Real> numerator(Complex<Real> a, Complex<Real> b) {
  const Real cross = a.re * b.im;  // with its rounding error, so that a = b gives no imaginary part
  return {fma(a.re, b.re, a.im * b.im), fma(a.im, b.re, -cross) + fma(-a.re, b.im, cross)};
}

struct Divisor {
  Scale<Real> scale;
  Element value;
  Real denominator, inverse;

  __device__ explicit Divisor(Element pivot)
      : scale(magnitude_bits(pivot)), value(scale(pivot)),
        denominator(real_part(numerator(value, value))), inverse(reciprocal(denominator)) {}

  __device__ Element estimate(Element x) const {
    return each_part(numerator(scale(x), value), [&](Real part) { return part * inverse; });
  }

  __device__ Element divide(Element x) const {
    return each_part(numerator(scale(x), value), [&](Real part) {
      const Real guess = part * inverse;
      return fma(fma(-guess, denominator, part), inverse, guess);
    });
  }
};

// ---- The product of the pivots, with its exponent apart so that it never overflows ----

struct Determinant {
  Element mantissa = {1};
  int exponent = 0;
  bool is_negated = false;

  __device__ void take(const Divisor& pivot, int step) {
    Element product = {};
    add_product(product, mantissa, pivot.value);
    mantissa = product, exponent += pivot.scale.exponent;
    if (step % 4 == 3 || (JOB == SLOGDET && step == N - 1)) {
      const Scale<Real> scale(magnitude_bits(mantissa));
      mantissa = scale(mantissa), exponent += scale.exponent;
    }
  }

  __device__ void write(bool is_singular, Element* value, Real* logarithm) const {
    Element result = is_negated ? negative(mantissa) : mantissa;
    if (JOB == DET) {
      result = each_part(result, [&](Real part) { return ldexp(part, exponent); });
    } else {
      Element square = {};
      add_product(square, result, conjugate(result));
      const Real size = sqrt(real_part(square)), halved = size / 2;  // so that log(1) is 0
      result = each_part(result, [&](Real part) { return part / size; });
      *logarithm = is_singular ? log(Real(0))
                               : fma(Real(exponent + 1), Real(0.6931471805599453), log(halved));
    }
    *value = is_singular ? Element{} : result;
  }
};

// ---- One matrix in a team's registers ----

struct System {
  Element cells[ROWS][WIDTH], pivots[ROWS];
  int steps[ROWS];  // at which each row was the pivot's, or N
  int order[ROWS];  // the pivot's row at each step, dealt out as the rows are
  unsigned rows_left = ~0u;
  int lane;

  __device__ int row(int i) const { return i * TEAM + lane; }
  __device__ bool exists(int i) const { return (i + 1) * TEAM <= N || row(i) < N; }

  template <class Staged>
  __device__ Element read(Staged& from, int matrix, int i, int column) const {
    const Element value = *from.at(matrix, exists(i) ? row(i) : 0, column);
    return Staged::CONJUGATED ? conjugate(value) : value;
  }

  __device__ void load(Shared& shared, int matrix, int first_column) {
    UNROLLED(i, ROWS) {
      steps[i] = exists(i) ? N : -1, order[i] = 0, pivots[i] = {1};
      UNROLLED(j, N) cells[i][j] = read(shared.a, matrix, i, j);
#if JOB == SOLVE
      UNROLLED(j, SIDES) cells[i][N + j] = read(shared.b, matrix, i, j);
#else
      UNROLLED(j, SIDES) cells[i][N + j] = {Real(row(i) == first_column + j)};
#endif
    }
  }

  __device__ Element broadcast(int from_row, int column) const {
    Element value = cells[0][column];
    UNROLLED(i, ROWS) {
      const Element own = cells[i][column];
      value = unsigned(from_row) / TEAM == i ? own : value;
    }
    return from_lane(value, from_row);
  }

  // The row with the largest cell in this column, or the first such. Its number rides in the key.
  __device__ int pivot_row(int k) const {
    unsigned best = 0;
    UNROLLED(i, ROWS) {
      const unsigned key = (magnitude_bits(cells[i][k]) | 0x8000001f) - row(i);
      best = max(best, steps[i] == N ? key : 0);
    }
    for (int gap = TEAM / 2; gap; gap /= 2) best = max(best, __shfl_xor_sync(FULL_MASK, best, gap));
    return ~best & 31;
  }

  __device__ void subtract(int i, int j, Element multiplier, Element value, int step) {
    const Element before = cells[i][j];
    add_product(cells[i][j], negative(multiplier), value);
    if (DROPS_NOISE && j < N && is_noise(cells[i][j], before, step)) cells[i][j] = {};
  }

  __device__ bool has_failed() const {
    bool own = false;
    UNROLLED(i, ROWS) own |= POSITIVE ? real_part(pivots[i]) <= 0 : is_zero(pivots[i]);
    if (TEAM == 1) return own;
    const int first = threadIdx.x % WARP - lane;
    return __ballot_sync(FULL_MASK, own) >> first & FULL_MASK >> (WARP - TEAM);
  }

  // Whether a pivot is so much smaller than another that it may be rounding error.
  __device__ bool is_doubtful() const {
    unsigned least = ~0u, most = 0;
    UNROLLED(i, ROWS) {
      least = min(least, magnitude_bits(pivots[i])), most = max(most, magnitude_bits(pivots[i]));
    }
    return least + (16u << Format<Real>::SHIFT) < most;
  }

  __device__ void eliminate(int k, Determinant& determinant) {
    if (IN_ORDER && !POSITIVE) determinant.is_negated ^= raise_pivot(cells, k);
    const int from = IN_ORDER ? k : pivot_row(k);
    rows_left ^= 1u << from;
    determinant.is_negated ^= __popc(rows_left & ((1u << from) - 1)) & 1;
    Element pivot = broadcast(from, k);
    if (POSITIVE) pivot = {real_part(pivot)};
    const Divisor divisor(pivot);
    determinant.take(divisor, k);
    if (lane == k % TEAM) order[k / TEAM] = from;

    Element multipliers[ROWS];
    UNROLLED(i, ROWS) {
      if (row(i) == from) steps[i] = k, pivots[i] = pivot;
      if (POSITIVE && row(i) == k) cells[i][k] = pivot;
      const bool is_below = IN_ORDER ? row(i) > k : steps[i] == N;
      multipliers[i] = is_below ? divisor.divide(cells[i][k]) : Element{};
    }
    UNROLLED(j, WIDTH) if (j > k && k + 1 < N) {
      // A Hermitian matrix's row is read from its column, which keeps the two alike to the bit.
      const bool is_mirrored = POSITIVE && j < N;
      const Element value = is_mirrored ? conjugate(broadcast(j, k)) : broadcast(from, j);
      UNROLLED(i, ROWS) {
        if (!IN_ORDER || (i + 1) * TEAM > (is_mirrored ? j : k + 1))
          subtract(i, j, multipliers[i], value, k);
      }
      if (is_mirrored && JOB == SOLVE && lane == k % TEAM) cells[k / TEAM][j] = value;
    }
    if (JOB == CHOLESKY) keep_column(k, sqrt(real_part(pivot)));
  }

  __device__ void keep_column(int k, Real root) {
    const Divisor divisor(Element{root});
    UNROLLED(i, ROWS) {
      const Element below = divisor.divide(cells[i][k]);
      cells[i][k] = row(i) > k ? below : Element{row(i) == k ? root : 0};
    }
  }

  // Afterwards the row that was taken at step k holds row k of the solution.
  __device__ void substitute() {
    UNROLLED(done, N - 1) {
      const int k = N - 1 - done, from = IN_ORDER ? k : from_lane(order[k / TEAM], k);
      const Divisor divisor(broadcast(from, k));
      UNROLLED(j, SIDES) {
        // All lanes of a team repeat this division, so theirs is the short one.
        const Element rest = broadcast(from, N + j);
        const Element value = TEAM == 1 ? divisor.divide(rest) : divisor.estimate(rest);
        UNROLLED(i, ROWS) {
          if (!IN_ORDER || i * TEAM < k)
            subtract(i, N + j, steps[i] < k ? cells[i][k] : Element{}, value, k);
        }
      }
    }
    UNROLLED(i, ROWS) {
      const Divisor divisor(pivots[i]);
      UNROLLED(j, SIDES) cells[i][N + j] = divisor.divide(cells[i][N + j]);
    }
  }

  template <class Staged>
  __device__ void write(Staged& to, int matrix) const {
    UNROLLED(i, ROWS) if (exists(i)) UNROLLED(j, Staged::COLUMNS)
      *to.at(matrix, steps[i], j) = cells[i][WIDTH - Staged::COLUMNS + j];
  }

  template <class Staged>
  __device__ void spoil(Staged& to, int matrix) const {
    const Element nan = each_part(Element{}, [](Real) { return not_a_number<Real>(); });
    UNROLLED(i, ROWS) if (exists(i)) UNROLLED(j, Staged::COLUMNS) *to.at(matrix, steps[i], j) = nan;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS)
eliminate(const Element* a, const Element* b, Element* x, Real* logarithms, Failure* failure,
          Index first_column, Index count, Index middle_size, Index last_size,
          Index a0, Index a1, Index a2, Index a_line, Index a_element,
          Index b0, Index b1, Index b2, Index b_line, Index b_element,
          Index x0, Index x1, Index x2, Index x_line, Index x_element) {
  extern __shared__ Shared shared[];
  const Batch batch = own_batch(count, middle_size, last_size);
  shared->a.fetch(a, STRIDES(a), batch);
#if JOB == SOLVE
  shared->b.fetch(b, STRIDES(b), batch);
#endif
  await_fetches();

#pragma unroll 1
  for (int first = 0; first < batch.live; first += THREADS / TEAM) {
    // A team with no matrix repeats another's, since the warp's shuffles need it.
    const bool is_live = first + int(threadIdx.x / TEAM) < batch.live;
    const int matrix = is_live ? first + threadIdx.x / TEAM : first;
    System system;
    Determinant determinant;
    system.lane = threadIdx.x % TEAM;
    system.load(*shared, matrix, first_column);
    UNROLLED(k, N) system.eliminate(k, determinant);
    if (SIDES) system.substitute();
#if JOB < DET
    if (is_live) system.write(shared->x, matrix);
#endif
    bool failed = system.has_failed();
    if (JUDGES_AGAIN && !failed && system.is_doubtful())
      failed = is_singular_in_float64(shared->a, matrix);

    const Index index = batch.first + matrix;
    const bool is_leader = is_live && system.lane == 0;
#if JOB < DET
    if (is_live && failed) system.spoil(shared->x, matrix);
    if (is_leader && failed) report(failure, index);
#else
    if (is_leader) determinant.write(failed, x + index, logarithms + index);
#endif
  }
#if JOB < DET
  __syncthreads();
  shared->x.store(x, STRIDES(x), batch);
#endif
}
