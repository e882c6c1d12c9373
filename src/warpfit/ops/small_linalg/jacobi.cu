// Eigenvectors and singular vectors of a batch of small real matrices, by Jacobi's method.
//
// Pairs of columns of w = a v and of v are rotated, from v = I, until wᵀw is diagonal (the SVD) or
// vᵀw is (the eigenproblem). A lane holds both columns of a pair in registers, or SPLIT lanes a
// part of their rows each. Pairs follow the odd-even order, in which one column moves a round.
//
// Macros: those of staging.cuh; SYMMETRIC (the eigenproblem, of which only the lower triangle is
// read); SPLIT (1 or 2); MOST_SWEEPS; and A_STAGING, U_STAGING and V_STAGING. a is not wide.

#include "../include/common.cuh"
#include "../include/complex.cuh"
#include "../include/exponents.cuh"
#include "../include/staging.cuh"
#include "failure.cuh"

using Real = Element;
using A = Staging<A_STAGING>;
constexpr int M = A::ROWS, N = A::COLUMNS, PAIRS = (N + 1) / 2;
constexpr int TEAM = PAIRS * SPLIT, TEAMS = WARP / TEAM;
constexpr int W_ROWS = (M + SPLIT - 1) / SPLIT, V_ROWS = (N + SPLIT - 1) / SPLIT;

// The largest cell is scaled to about 2^LIFT, which centres fourth powers in float32's range.
constexpr int LIFT = 24;
constexpr Real EPSILON = Format<Real>::EPSILON, NOISE = EPSILON * (1 << LIFT);
// A column of w this short is not rotated, and does not give its singular vector.
constexpr Real NEGLIGIBLE = EPSILON * NOISE;

struct Shared {
  A a;
  Staging<V_STAGING> v;
#if !SYMMETRIC
  Staging<U_STAGING> u;
#endif
};

template <int LENGTH>
__device__ Real dot(const Real (&x)[LENGTH], const Real (&y)[LENGTH]) {
  Real sum = 0;
  UNROLLED(i, LENGTH) sum = fma(x[i], y[i], sum);
  return warp_sum(sum, SPLIT);
}

struct Column {
  Real w[W_ROWS], v[V_ROWS];
};

template <class Function>
__device__ void each_row(Column& x, Column& y, Function function) {
  UNROLLED(i, W_ROWS) function(x.w[i], y.w[i]);
  UNROLLED(i, V_ROWS) function(x.v[i], y.v[i]);
}

// Makes the pair's 2 x 2 problem diagonal. It returns whether the rotation was large enough to
// disturb other pairs, for convergence is quadratic.
__device__ __forceinline__ bool rotate(Column& x, Column& y, bool is_running) {
#if SYMMETRIC
  // Rounding makes vᵀw slightly unsymmetric, and only its symmetric part can be made diagonal.
  const Real alpha = dot(x.v, x.w), beta = dot(y.v, y.w);
  const Real gamma = (dot(x.v, y.w) + dot(y.v, x.w)) / 2;
  const Real size = max(max(alpha * alpha, beta * beta), NOISE * NOISE);
#else
  const Real alpha = dot(x.w, x.w), beta = dot(y.w, y.w), gamma = dot(x.w, y.w);
  const Real size = alpha * beta;
  is_running &= min(alpha, beta) > NEGLIGIBLE * NEGLIGIBLE;
#endif
  const Real square = gamma * gamma, gap = (beta - alpha) / 2, radius = fma(gap, gap, square);
  const bool turns = is_running && square > EPSILON * EPSILON * size;
  const Real side = fma(radius, reciprocal_root(radius), fabs(gap));
  const Real inverse = reciprocal_root(fma(side, side, square));
  const Real sine = turns ? (gap < 0 ? -gamma : gamma) * inverse : 0;
  const Real shear = turns ? sine * reciprocal(fma(side, inverse, Real(1))) : 0;
  // Three shears take fewer products than a sine and a cosine, and lose less of the length.
  each_row(x, y, [&](Real& p, Real& q) {
    p = fma(-shear, q, p), q = fma(sine, p, q), p = fma(-shear, q, p);
  });
  constexpr Real SMALL = EPSILON / N;
  return turns && (sine * sine > SMALL || square > SMALL * size);
}

struct Team {
  int first, lane;  // the first in the warp, and this one's place after it
  bool is_whole;  // a warp's last lanes may be too few for a team

  __device__ int pair() const { return lane / SPLIT; }
  __device__ int row(int i) const { return i * SPLIT + lane % SPLIT; }
  __device__ int ahead(int gap) const { return first + (is_whole ? (lane + gap) % TEAM : lane); }

  __device__ bool any(bool vote) const {
    return __ballot_sync(FULL_MASK, vote) >> first & FULL_MASK >> (WARP - TEAM);
  }
  __device__ unsigned largest(unsigned value) const {
    for (int gap = 1; gap < TEAM; gap *= 2)
      value = max(value, __shfl_sync(FULL_MASK, value, ahead(gap)));
    return value;
  }
};

// Columns trade places after each rotation, so a sweep reverses their order. In odd rounds the last
// lane holds the two ends, which stay where they are.
__device__ __forceinline__ bool sweep(Column& x, Column& y, const Team& team, bool is_running) {
  const int next = team.ahead(SPLIT), previous = team.ahead(TEAM - SPLIT);
  const bool is_last = team.pair() == PAIRS - 1;
  bool is_unsettled = false;
#pragma unroll 1
  for (int round = 0; round < PAIRS; ++round) {
    is_unsettled |= rotate(x, y, is_running);
    each_row(x, y, [&](Real&, Real& q) { q = __shfl_sync(FULL_MASK, q, next); });
    is_unsettled |= rotate(x, y, is_running);
    each_row(x, y, [&](Real& p, Real& q) {
      const Real sent = is_last ? q : p;
      q = is_last ? p : q, p = __shfl_sync(FULL_MASK, sent, previous);
    });
  }
  return is_unsettled;
}

// An odd N gets a last column of zeros. It returns the bits of the largest magnitude.
__device__ __forceinline__ unsigned load(Column& x, int column, A& a, int matrix, Team team) {
  unsigned largest = 0;
  UNROLLED(i, W_ROWS) {
    const int row = team.row(i);
    const bool is_mirrored = SYMMETRIC && row < column;
    const Real* const cell = a.at(matrix, is_mirrored ? column : row, is_mirrored ? row : column);
    x.w[i] = row < M && column < N ? *cell : 0;
    largest = max(largest, magnitude_bits(x.w[i]));
  }
  UNROLLED(i, V_ROWS) x.v[i] = team.row(i) == column && column < N;
  return largest;
}

template <class Staged, int LENGTH>
__device__ void write(Staged& to, int matrix, int column, const Real (&x)[LENGTH], Real length,
                      const Team& team) {
  UNROLLED(i, LENGTH) {
    if (team.row(i) < Staged::ROWS) *to.at(matrix, team.row(i), column) = x[i] / length;
  }
}

// Gives u orthonormal columns from `found` on. Each starts as the axis that the others cover least.
template <class Staged>
__device__ void complete(Staged& u, int matrix, int found) {
  const auto cell = [&](int row, int column) -> Real& { return *u.at(matrix, row, column); };
#pragma unroll 1
  for (int j = found; j < N; ++j) {
    int axis = 0;
    Real least = 2, square = 0;
#pragma unroll 1
    for (int i = 0; i < M; ++i) {
      Real covered = 0;
      for (int k = 0; k < j; ++k) covered = fma(cell(i, k), cell(i, k), covered);
      if (covered < least) least = covered, axis = i;
    }
    for (int i = 0; i < M; ++i) cell(i, j) = i == axis;
#pragma unroll 1
    for (int k = 0; k < 2 * j; ++k) {  // Gram-Schmidt, twice
      Real overlap = 0;
      for (int i = 0; i < M; ++i) overlap = fma(cell(i, k % j), cell(i, j), overlap);
      for (int i = 0; i < M; ++i) cell(i, j) = fma(-overlap, cell(i, k % j), cell(i, j));
    }
    for (int i = 0; i < M; ++i) square = fma(cell(i, j), cell(i, j), square);
    const Real inverse = 1 / sqrt(square);
    for (int i = 0; i < M; ++i) cell(i, j) *= inverse;
  }
}

// A matrix fails if it is not finite.
extern "C" __global__ void __launch_bounds__(THREADS)
diagonalise(const Real* a, Real* values, Real* u, Real* v, Failure* failure,
            Index count, Index middle_size, Index last_size,
            Index a0, Index a1, Index a2, Index a_line, Index a_element,
            Index u0, Index u1, Index u2, Index u_line, Index u_element,
            Index v0, Index v1, Index v2, Index v_line, Index v_element) {
  extern __shared__ Shared shared[];
  const Batch batch = own_batch(count, middle_size, last_size);
  shared->a.fetch(a, STRIDES(a), batch);
  await_fetches();

  const int lane = threadIdx.x % WARP, own = threadIdx.x / WARP * TEAMS + lane / TEAM;
  const Team team = {lane / TEAM * TEAM, lane % TEAM, lane / TEAM < TEAMS};
  const bool is_live = team.is_whole && own < batch.live;
  const int matrix = is_live ? own : 0;

  Column columns[2];
  unsigned bits = 0;
  UNROLLED(c, 2) bits = max(bits, load(columns[c], 2 * team.pair() + c, shared->a, matrix, team));
  bits = team.largest(bits);
  const bool is_finite = bits >> Format<Real>::SHIFT < Format<Real>::TOP;
  const Scale<Real> scale(bits);
  UNROLLED(c, 2) UNROLLED(i, W_ROWS)
    columns[c].w[i] = is_finite ? scale(columns[c].w[i]) * (1 << LIFT) : 0;

  // A team that has converged only moves its columns, so its neighbours do not change its result.
  int sweeps = 0;
  for (bool is_running = is_live; sweeps < MOST_SWEEPS && __any_sync(FULL_MASK, is_running);) {
    is_running = team.any(sweep(columns[0], columns[1], team, is_running)) && is_live;
    ++sweeps;
  }

  // Sort by counting: eigenvalues rise, singular values fall, and ties keep a's order.
  Real keys[2], v_squares[2], w_squares[2];
  int numbers[2], places[2] = {}, found = 0;
  UNROLLED(c, 2) {
    const Column& x = columns[c];
    const int position = 2 * team.pair() + c;
    numbers[c] = sweeps % 2 ? 2 * PAIRS - 1 - position : position;
    v_squares[c] = dot(x.v, x.v), w_squares[c] = dot(x.w, x.w);
#if SYMMETRIC
    keys[c] = dot(x.v, x.w) / v_squares[c];
#else
    keys[c] = -sqrt(w_squares[c] / v_squares[c]);
#endif
    if (numbers[c] == N) keys[c] = not_a_number<Real>();
  }
#pragma unroll 1
  for (int gap = 0; gap < TEAM; gap += SPLIT) UNROLLED(other, 2) {
    const Real key = __shfl_sync(FULL_MASK, keys[other], team.ahead(gap));
    const int number = __shfl_sync(FULL_MASK, numbers[other], team.ahead(gap));
    UNROLLED(c, 2) places[c] += key < keys[c] || (key == keys[c] && number < numbers[c]);
    found += -key > 2 * NEGLIGIBLE;
  }

  const Real one = is_finite ? 1 : not_a_number<Real>();
  UNROLLED(c, 2) if (is_live && numbers[c] < N) {
    const Real value = ldexp(SYMMETRIC ? keys[c] : -keys[c], scale.exponent - LIFT);
    if (team.lane % SPLIT == 0) values[(batch.first + matrix) * N + places[c]] = one * value;
    write(shared->v, matrix, places[c], columns[c].v, one * sqrt(v_squares[c]), team);
#if !SYMMETRIC
    write(shared->u, matrix, places[c], columns[c].w, one * sqrt(w_squares[c]), team);
#endif
  }
  const bool is_leader = is_live && team.lane == 0;
  if (is_leader && !is_finite) report(failure, batch.first + matrix);
#if !SYMMETRIC
  __syncwarp();
  if (is_leader && is_finite) complete(shared->u, matrix, found);
  __syncthreads();
  shared->u.store(u, STRIDES(u), batch);
#else
  __syncthreads();
#endif
  shared->v.store(v, STRIDES(v), batch);
}
