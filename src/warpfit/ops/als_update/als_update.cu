// One factor's ALS update in two launches, step and normalise. See __init__.py for the
// equations. After a step by another kernel, they are gather and normalise.
//
// Macros: REAL (the data's type), SCALED (that of the rows to normalise), SIDE (a block is SIDE x
// SIDE threads), PADDED (the rank, rounded up to a multiple of SIDE), TRACE, and SPILL (whether the
// normal matrix is too large for shared memory).
//
// Of a PADDED x PADDED matrix, thread (y, x) holds the entries (y + SIDE a, x + SIDE b).

#include "../include/common.cuh"

constexpr int THREADS = SIDE * SIDE;
constexpr int SPAN = PADDED / SIDE;
constexpr int RESIDENT = SPAN == 1 ? 4 : SPAN == 2 ? 3 : SPAN == 4 ? 2 : 1;  // blocks of `step`
static_assert(PADDED % SIDE == 0 && THREADS % PADDED == 0, "threads must tile the matrix");

struct Controls {
  double relaxation, damping;
};

// The sum of `value` over the block, in a fixed order. Only thread (0, 0) gets it.
__device__ double block_sum(double value) {
  __shared__ double cells[SIDE][SIDE];
  cells[threadIdx.y][threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.y == 0) {
    for (int y = 1; y < SIDE; ++y) value += cells[y][threadIdx.x];
    cells[0][threadIdx.x] = value;
  }
  __syncthreads();
  if (threadIdx.y == 0 && threadIdx.x == 0)
    for (int x = 1; x < SIDE; ++x) value += cells[0][x];
  return value;
}

// The normal matrix V and (V + damping)^-1, padded with zeros.
struct Matrices {
  double normal[PADDED][PADDED], inverse[PADDED][PADDED];
};

// `grams` is this model's first, and the next mode's is `stride` further on.
__device__ void invert(const double* grams, Index stride, int modes, int mode, int rank,
                       double ridge, double damping, Matrices& out) {
  const int x = threadIdx.x, y = threadIdx.y;

  // Multiply the other modes' Gram matrices, and scale the diagonal to at most 1.
  double entry[SPAN][SPAN];
  UNROLLED(a, SPAN) UNROLLED(b, SPAN) entry[a][b] = y + SIDE * a < rank && x + SIDE * b < rank;
#pragma unroll(SPAN <= 2 ? 2 : 1)
  for (int other = 0; other < modes - 1; ++other) {
    const double* gram = grams + (other + (other >= mode)) * stride;
    // Clamped, not skipped: loads without branches are in flight together.
    UNROLLED(a, SPAN) UNROLLED(b, SPAN)
      entry[a][b] *= gram[min(y + SIDE * a, rank - 1) * rank + min(x + SIDE * b, rank - 1)];
  }
  const double scale = 1 / (1 + ridge + damping);
  UNROLLED(a, SPAN) UNROLLED(b, SPAN) {
    const bool diagonal = a == b && y == x && y + SIDE * a < rank;
    out.normal[y + SIDE * a][x + SIDE * b] = entry[a][b] += diagonal ? ridge : 0;
    entry[a][b] = (entry[a][b] + (diagonal ? damping : 0)) * scale;
  }

  // Symmetric Gauss-Jordan elimination in registers. With the pivot p replaced by p - 1 in its
  // row, one rank-1 update serves every entry, and the result is 2I minus the inverse. The
  // row's two buffers make one barrier a pivot enough.
  __shared__ double pivot_rows[2][PADDED];
  UNROLLED(band, SPAN) {
    for (int lane = 0; lane < SIDE && lane + SIDE * band < rank; ++lane) {
      double* row = pivot_rows[lane % 2];
      if (y == lane) UNROLLED(b, SPAN)
        row[x + SIDE * b] = entry[band][b] - (b == band && x == lane);
      __syncthreads();
      const double reciprocal = __drcp_rn(row[lane + SIDE * band] + 1);
      UNROLLED(a, SPAN) {
        const double left = row[y + SIDE * a] * reciprocal;
        UNROLLED(b, SPAN) entry[a][b] -= left * row[x + SIDE * b];
      }
    }
  }
  UNROLLED(a, SPAN) UNROLLED(b, SPAN) {
    const bool diagonal = a == b && y == x && y + SIDE * a < rank;
    out.inverse[y + SIDE * a][x + SIDE * b] = ((diagonal ? 2 : 0) - entry[a][b]) * scale;
  }
}

using Tile = double[PADDED][SIDE + 1];  // components x rows; the spare column spreads the banks

// out = symmetric x tile, between barriers. Here a thread takes SPAN rows of one component, so
// that it uses each entry of the matrix that it loads SPAN times.
__device__ void multiply(const double (&symmetric)[PADDED][PADDED], const Tile& tile, int rank,
                         Tile& out) {
  const int thread = threadIdx.y * SIDE + threadIdx.x;
  const int r = thread % PADDED, first_row = thread / PADDED * SPAN;
  double sums[SPAN] = {};
  __syncthreads();
  for (int band = 0; band < rank; band += SIDE) {  // whole bands, since the padding is zero
#pragma unroll
    for (int s = band; s < band + SIDE; ++s)
      UNROLLED(i, SPAN) sums[i] += symmetric[s][r] * tile[s][first_row + i];
  }
  UNROLLED(i, SPAN) out[r][first_row + i] = sums[i];
  __syncthreads();
}

// A block's share of the new Gram matrix and of the gain.
struct Share {
  double gram[SPAN][SPAN] = {}, gain = 0;

  // Between barriers.
  __device__ void add(const Tile& values) {
    const int x = threadIdx.x, y = threadIdx.y;
    __syncthreads();
#pragma unroll(SPAN <= 2 ? SIDE : 1)
    for (int i = 0; i < SIDE; ++i)
      UNROLLED(a, SPAN) UNROLLED(b, SPAN)
        gram[a][b] += values[y + SIDE * a][i] * values[x + SIDE * b][i];
    __syncthreads();
  }

  __device__ void write(double* gram_parts, double* gain_parts, Index rank) const {
    const Index part = Index(blockIdx.x) * gridDim.y + blockIdx.y;
    UNROLLED(a, SPAN) UNROLLED(b, SPAN) {
      const int r = threadIdx.y + SIDE * a, s = threadIdx.x + SIDE * b;
      if (r < rank && s < rank) gram_parts[(part * rank + r) * rank + s] = gram[a][b];
    }
    const double total = block_sum(gain);
    if (threadIdx.x == 0 && threadIdx.y == 0) gain_parts[part] = total;
  }
};

// Grid (models, blocks). Each block inverts for itself, which is quicker than another launch.
// It then moves SIDE rows at a time.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
step(const REAL* __restrict__ product, const REAL* __restrict__ factor,
     const double* __restrict__ weights, const double* __restrict__ grams,
     const Controls* __restrict__ controls, Matrices* spill, double* __restrict__ scaled,
     double* __restrict__ gram_parts, double* __restrict__ gain_parts, Index modes, Index mode,
     Index rank, Index size, double ridge) {
  const int x = threadIdx.x, y = threadIdx.y;
  const Index model = blockIdx.x;
  const auto [relaxation, damping] = controls[model];
#if SPILL
  Matrices& matrices = spill[model * gridDim.y + blockIdx.y];
#else
  __shared__ Matrices matrices;
#endif
  invert(grams + model * rank * rank, gridDim.x * rank * rank, modes, mode, rank, ridge, damping,
         matrices);

  __shared__ Tile values, gradients;
  Share share;
  for (Index first = Index(blockIdx.y) * SIDE; first < size; first += Index(gridDim.y) * SIDE) {
    const Index row = first + x;
    double value[SPAN], gradient[SPAN];
    UNROLLED(a, SPAN) {
      const int r = y + SIDE * a;
      const Index component = model * rank + r;
      const bool inside = r < rank && row < size;
      value[a] = inside ? factor[component * size + row] * weights[component] : 0;
      gradient[a] = inside ? product[component * size + row] : 0;
      values[r][x] = value[a];
    }

    // gradient = M - V A
    multiply(matrices.normal, values, rank, gradients);
    UNROLLED(a, SPAN) gradients[y + SIDE * a][x] = gradient[a] -= gradients[y + SIDE * a][x];

    // A += relaxation (V + damping)^-1 gradient
    multiply(matrices.inverse, gradients, rank, values);
    UNROLLED(a, SPAN) {
      const int r = y + SIDE * a;
      const double move = relaxation * values[r][x];
      share.gain += move * (gradient[a] * (2 - relaxation) + move * damping);
      values[r][x] = value[a] += move;
      if (r < rank && row < size) scaled[(model * rank + r) * size + row] = value[a];
    }
    share.add(values);
  }
  share.write(gram_parts, gain_parts, rank);
}

// Grid (models, blocks). The parts of `step`, from rows that have moved and each one's gain.
extern "C" __global__ void __launch_bounds__(THREADS)
gather(const double* __restrict__ scaled, const double* __restrict__ row_gains,
       double* __restrict__ gram_parts, double* __restrict__ gain_parts, Index rank, Index size) {
  const int x = threadIdx.x, y = threadIdx.y;
  const Index model = blockIdx.x;
  __shared__ Tile values;
  Share share;
  for (Index first = Index(blockIdx.y) * SIDE; first < size; first += Index(gridDim.y) * SIDE) {
    const Index row = first + x;
    UNROLLED(a, SPAN) {
      const int r = y + SIDE * a;
      values[r][x] = r < rank && row < size ? scaled[(model * rank + r) * size + row] : 0;
    }
    if (row_gains && y == 0 && row < size) share.gain += row_gains[model * size + row];
    share.add(values);
  }
  share.write(gram_parts, gain_parts, rank);
}

// Grid (models x rank, chunks). Adds up one component's row of the Gram matrix, and moves its
// length into its weight. Where only a TRACE of its old direction is left, that comes back as it
// was: a shard has only a part of the direction, and must not give that length 1.
extern "C" __global__ void __launch_bounds__(THREADS)
normalise(const SCALED* __restrict__ scaled, const double* __restrict__ gram_parts,
          const double* __restrict__ gain_parts, REAL* __restrict__ factor,
          double* __restrict__ weights, double* __restrict__ grams, double* __restrict__ gains,
          Index rank, Index size, Index parts, Index gain_count) {
  constexpr int TEAMS = THREADS / PADDED;
  const int thread = threadIdx.y * SIDE + threadIdx.x, lane = thread % PADDED;
  const Index component = blockIdx.x, model = blockIdx.x / int(rank);
  const int r = blockIdx.x % int(rank), team = thread / PADDED;

  // A rank above PADDED has several bands of columns. The component's own comes first.
  __shared__ double crosses[TEAMS][PADDED], squares[TEAMS][PADDED], own_shrink;
  const int bands = (int(rank) + PADDED - 1) / PADDED;
  for (int turn = 0; turn < (blockIdx.y ? 1 : bands); ++turn) {
    // Each team sums some of the parts of the entries (r, s) and (s, s).
    const int s = (r / PADDED + turn) % bands * PADDED + lane;
    double cross = 0, square = 0;
    if (s < rank) {
#pragma unroll 4
      for (int part = team; part < parts; part += TEAMS) {
        const double* gram = gram_parts + (model * parts + part) * rank * rank;
        cross += gram[r * rank + s];
        square += gram[s * rank + s];
      }
    }
    crosses[team][lane] = cross;
    squares[team][lane] = square;
    __syncthreads();
    for (int other = 1; other < (team == 0 ? TEAMS : 0); ++other) {
      cross += crosses[other][lane];
      square += squares[other][lane];
    }
    const bool alive = square > 1.001 * TRACE * TRACE;
    const double shrink = alive ? rsqrt(square) : 1 / TRACE;
    if (team == 0 && s == r) own_shrink = shrink;
    __syncthreads();
    if (team > 0 || s >= rank || blockIdx.y > 0) continue;
    grams[component * rank + s] = cross * own_shrink * shrink;
    if (s == r) weights[component] = alive ? square * shrink : 0;
  }

  const double shrink = own_shrink;
  const bool alive = shrink < 1 / TRACE;
#pragma unroll 4
  for (Index row = Index(blockIdx.y) * THREADS + thread; row < size; row += gridDim.y * THREADS) {
    const double value = scaled[component * size + row];
    factor[component * size + row] = alive && abs(value) < 2 * TRACE ? 0 : value * shrink;
  }
  if (blockIdx.y > 0 || r > 0 || !gains) return;
  double gain = 0;
  for (int part = thread; part < gain_count; part += THREADS)
    gain += gain_parts[model * gain_count + part];
  gain = block_sum(gain);
  if (thread == 0) gains[model] = gain;
}
