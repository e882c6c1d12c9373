// One factor's update under the squared error: coordinate descent (DESCEND), or multiplicative.
//
// A team of LANES holds EACH rows of the factor, and member m has the components m, m + LANES and
// so on, SPAN of them. Neighbouring lanes are in different teams, so they read the same part of the
// normal matrix, which shared memory serves at twice the rate. Each equation is divided by its
// diagonal, so a slope is also the step that would bring it to zero.

#include "rescale.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

using Index = long long;

constexpr int WARP = 32, WARPS = THREADS / WARP, TEAMS = WARP / LANES;
constexpr int RANK = LANES * SPAN, ROWS = THREADS / LANES * EACH;
constexpr int WIDTH = 16 / sizeof(REAL), VECTORS = (SPAN + WIDTH - 1) / WIDTH;
constexpr int SIDE = (RANK + 3) / 4, PADDED = 4 * SIDE;  // the Gram matrix, in patches of 4 x 4
constexpr int PATCHES = SIDE * (SIDE + 1) / 2;           // on and above its diagonal

template <int COUNT>
struct alignas(16) Run {
  REAL at[COUNT];
};
struct Shared {
  Run<WIDTH> normal[RANK][VECTORS][LANES];
  Run<4> tile[ROWS][SIDE | 1];
  REAL diagonal[PADDED], inverse[PADDED], weight[PADDED];
};
using Rows = REAL[EACH][SPAN];

// This thread's first row in a tile. Its others are TEAMS apart.
__device__ int own_row() { return threadIdx.x / WARP * EACH * TEAMS + threadIdx.x % TEAMS; }

// Calls `visit(r, a, place, inside)` for this thread's entries of a tile of a (rank, size) array.
template <typename Visit>
__device__ __forceinline__ void entries(Index first_row, Index rank, Index size, Visit visit) {
  const int member = threadIdx.x % WARP / TEAMS;
  const int rows_left = min(size - first_row, Index(ROWS)) - own_row(), ranks_left = rank - member;
  Index place = member * size + first_row + own_row();
  UNROLLED(a, SPAN) {
    asm volatile("" : "+l"(place));  // or all the addresses are kept in registers
    UNROLLED(r, EACH)
      visit(r, a, place + r * TEAMS, a * LANES < ranks_left && r * TEAMS < rows_left);
    place += LANES * size;
  }
}

// For each component in turn, its holder says how far it `moves`, and the team's slopes follow.
template <typename Move>
__device__ __forceinline__ void sweep(const Shared& shared, Rows& slopes, Move moves) {
  const int member = threadIdx.x % WARP / TEAMS, team = threadIdx.x % TEAMS;
  __syncwarp();  // or the compiler holds the whole matrix in registers between sweeps
  UNROLLED(a, SPAN) {
#pragma unroll(LANES <= 4 ? LANES : 2)
    for (int holder = 0; holder < LANES; ++holder) {
      REAL move[EACH];
      UNROLLED(r, EACH) {
        move[r] = moves(r, a, member == holder);
        if (LANES > 1) move[r] = __shfl_sync(~0u, move[r], holder * TEAMS + team);
      }
      UNROLLED(v, VECTORS) {
        const Run<WIDTH> normal = shared.normal[a * LANES + holder][v][member];
        UNROLLED(j, WIDTH) UNROLLED(r, v * WIDTH + j < SPAN ? EACH : 0)
          slopes[r][v * WIDTH + j] -= move[r] * normal.at[j];
      }
    }
  }
}

// Rows at `values` with these slopes take several passes, and then stretch their whole step.
__device__ __forceinline__ void descend(const Shared& shared, Rows& values, Rows& slopes, int passes,
                                        REAL stretch) {
  const int member = threadIdx.x % WARP / TEAMS;
  Rows olds, firsts, steps;
  UNROLLED(r, EACH) UNROLLED(a, SPAN) firsts[r][a] = slopes[r][a], olds[r][a] = values[r][a];
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) sweep(shared, slopes, [&](int r, int a, bool mine) {
    const REAL move = fmax(slopes[r][a], -values[r][a]);
    if (mine) values[r][a] += move;
    return move;
  });

  // A step gains its product with the sum of the slopes at its ends. The bound may spoil a
  // stretched one, so a row keeps that only if it gains half of what it should.
  REAL margin[EACH] = {};
  UNROLLED(r, EACH) UNROLLED(a, SPAN) {
    const REAL step = values[r][a] - olds[r][a];
    margin[r] -= shared.diagonal[a * LANES + member] * step * (firsts[r][a] + slopes[r][a]);
    steps[r][a] = fmax(stretch * step, -olds[r][a]), slopes[r][a] = 2 * firsts[r][a];
  }
  sweep(shared, slopes, [&](int r, int a, bool) { return steps[r][a]; });
  UNROLLED(r, EACH) {
    margin[r] *= stretch * (2 - stretch) / 2;
    UNROLLED(a, SPAN) margin[r] += shared.diagonal[a * LANES + member] * steps[r][a] * slopes[r][a];
    for (int gap = TEAMS; gap < WARP; gap *= 2) margin[r] += __shfl_xor_sync(~0u, margin[r], gap);
    UNROLLED(a, SPAN) if (margin[r] >= 0) values[r][a] = olds[r][a] + steps[r][a];
  }
}

// Add the tile's Gram matrix, on and above the diagonal, to `gram`. SLICES lanes share a patch.
__device__ __forceinline__ void add_gram(const Shared& shared, Run<4>* gram, bool first) {
  constexpr int SPARE = THREADS / PATCHES;
  constexpr int SLICES = SPARE >= 32 ? 32 : SPARE >= 16 ? 16 : SPARE >= 8 ? 8 : SPARE >= 4 ? 4
                       : SPARE >= 2 ? 2 : 1;
  for (int done = 0; done < PATCHES; done += THREADS / SLICES) {
    const int number = done + threadIdx.x / SLICES, patch = min(number, PATCHES - 1);
    const int across = (sqrtf(8 * patch + 2) - 1) / 2, down = patch - across * (across + 1) / 2;
    Run<4> sums[4] = {};
#pragma unroll 4
    for (int row = threadIdx.x % SLICES; row < ROWS; row += SLICES) {
      const Run<4> a = shared.tile[row][down], b = shared.tile[row][across];
      UNROLLED(i, 4) UNROLLED(j, 4) sums[i].at[j] += a.at[i] * b.at[j];
    }
    UNROLLED(i, 4) UNROLLED(j, 4) for (int gap = 1; gap < SLICES; gap *= 2)
      sums[i].at[j] += __shfl_xor_sync(~0u, sums[i].at[j], gap);
    UNROLLED(i, number < PATCHES && threadIdx.x % SLICES == 0 ? 4 : 0) {
      Run<4>& total = gram[(4 * down + i) * SIDE + across];
      const Run<4> earlier = first ? Run<4>{} : total;
      UNROLLED(j, 4) sums[i].at[j] += earlier.at[j];
      total = sums[i];
    }
  }
}

// Grid (blocks, models). `products` were taken with the other factor's unit components. Each block
// leaves its part of the new Gram matrix, and each warp its part of the Factor's `slopes`.
extern "C" __global__ void __launch_bounds__(THREADS, 384 / THREADS)
update(REAL* __restrict__ factor, const REAL* __restrict__ products,
       const double* __restrict__ other_gram, REAL* __restrict__ gram_parts,
       double* __restrict__ slope_parts, Index rank, Index size, Index passes, double scale,
       double l1, double l2, double step, double least) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int member = threadIdx.x % WARP / TEAMS;
  const Index block = Index(blockIdx.y) * gridDim.x + blockIdx.x;
  factor += blockIdx.y * rank * size, products += blockIdx.y * rank * size;
  other_gram += blockIdx.y * rank * rank;

  Rows values, targets;
  const auto load = [&](int r, int a, Index place, bool inside) {
    values[r][a] = inside ? factor[place] : 0, targets[r][a] = inside ? products[place] : 0;
  };
  entries(Index(blockIdx.x) * ROWS, rank, size, load);

  for (int k = threadIdx.x; k < PADDED; k += THREADS) {
    const double square = k < rank ? other_gram[k * rank + k] : 0, diagonal = square + l2;
    const double inverse = diagonal > DEAD ? 1 / diagonal : 0;
    shared.diagonal[k] = diagonal, shared.inverse[k] = inverse;
    shared.weight[k] = sqrt(square) * scale * inverse;
  }
  for (int i = threadIdx.x; i < ROWS * (PADDED - RANK); i += THREADS)
    ((REAL*)shared.tile[i % ROWS])[RANK + i / ROWS] = 0;
  __syncthreads();
#pragma unroll 8
  for (int i = threadIdx.x; i < RANK * RANK; i += THREADS) {
    const int k = i / RANK, j = i % RANK, a = j / LANES;
    const REAL entry = k < rank && j < rank ? other_gram[k * rank + j] + (k == j ? l2 : 0) : 0;
    shared.normal[k][a / WIDTH][j % LANES].at[a % WIDTH] = entry * shared.inverse[j];
  }

  REAL violation = 0, magnitude = 0;
  for (Index first_row = Index(blockIdx.x) * ROWS, turn = 0; first_row < size; ++turn) {
    __syncthreads();  // the normal matrix is ready, and the tile is free
    Rows slopes;
    unsigned repelled[EACH] = {};  // a bit for each entry whose best value is 0 in any case
    UNROLLED(r, EACH) UNROLLED(a, SPAN) {
      const int k = a * LANES + member;
      targets[r][a] *= shared.weight[k];
      slopes[r][a] = (DESCEND ? targets[r][a] : 0) - REAL(l1) * shared.inverse[k];
      repelled[r] |= (slopes[r][a] <= 0 && shared.inverse[k] > 0) << a;
      magnitude += shared.diagonal[k] * targets[r][a];
    }
    sweep(shared, slopes, [&](int r, int a, bool) { return values[r][a]; });

    if constexpr (DESCEND) {
      UNROLLED(r, EACH) UNROLLED(a, SPAN) {
        const REAL free = values[r][a] > 0 ? fabs(slopes[r][a]) : fmax(slopes[r][a], REAL(0));
        violation += shared.diagonal[a * LANES + member] * free;
      }
      descend(shared, values, slopes, passes, step);
    }
    entries(first_row, rank, size, [&](int r, int a, Index place, bool inside) {
      REAL& value = values[r][a];
      if constexpr (!DESCEND) value = rescaled(value, targets[r][a], -slopes[r][a], step, 1, least);
      else if (repelled[r] >> a & 1) value = 0;
      if (inside) factor[place] = value;
      ((REAL*)shared.tile[own_row() + r * TEAMS])[a * LANES + member] = value;
    });
    first_row += Index(gridDim.x) * ROWS;
    if (first_row < size) entries(first_row, rank, size, load);
    __syncthreads();
    add_gram(shared, (Run<4>*)gram_parts + block * PADDED * SIDE, turn == 0);
  }

  UNROLLED(i, 2) {
    double total = i ? magnitude : violation;
    for (int gap = WARP / 2; gap; gap /= 2) total += __shfl_xor_sync(~0u, total, gap);
    if (threadIdx.x % WARP == 0) slope_parts[2 * (block * WARPS + threadIdx.x / WARP) + i] = total;
  }
}

// The sums of `count` rows that are `pitch` apart. A thread gets that of column thread % COLUMNS.
template <int COLUMNS, typename Part>
__device__ double column_sum(const Part* parts, Index pitch, int count, bool wanted) {
  __shared__ double by_warp[FINISHERS / WARP][COLUMNS];
  const int column = threadIdx.x % COLUMNS;
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x / COLUMNS; i < count; i += FINISHERS / COLUMNS)
    sum += wanted ? parts[i * pitch + column] : 0;
  for (int gap = COLUMNS; gap < WARP; gap *= 2) sum += __shfl_xor_sync(~0u, sum, gap);
  if (threadIdx.x % WARP < COLUMNS) by_warp[threadIdx.x / WARP][column] = sum;
  __syncthreads();
  sum = 0;
  UNROLLED(warp, FINISHERS / WARP) sum += by_warp[warp][column];
  return sum;
}

// Grid (pieces of the size + pieces of the rank + 1, rank, models), for three jobs: the unit
// components, the Gram matrix and the slopes.
extern "C" __global__ void __launch_bounds__(FINISHERS)
finish(const REAL* __restrict__ factor, const REAL* __restrict__ gram_parts,
       const double* __restrict__ slope_parts, REAL* __restrict__ units, double* __restrict__ gram,
       double* __restrict__ slopes, Index rank, Index size, Index blocks) {
  const Index k = blockIdx.y, model = blockIdx.z;
  const int pieces = gridDim.x - (rank + WARP - 1) / WARP - 1;
  gram_parts += (model * blocks * PADDED + k) * PADDED;

  if (blockIdx.x < pieces) {
    const double square = column_sum<1>(gram_parts + k, PADDED * PADDED, blocks, true);
    const REAL inverse = square > DEAD ? rsqrt(square) : 0;
    factor += (model * rank + k) * size, units += (model * rank + k) * size;
#pragma unroll 4
    for (Index i = blockIdx.x * FINISHERS + threadIdx.x; i < size; i += pieces * FINISHERS)
      units[i] = factor[i] * inverse;
  } else if (blockIdx.x + 1 < gridDim.x) {
    const int first = (blockIdx.x - pieces) * WARP, j = first + threadIdx.x % WARP;
    const bool wanted = k <= j && j < rank;
    const double sum = column_sum<WARP>(gram_parts + first, PADDED * PADDED, blocks, wanted);
    gram += model * rank * rank;
    if (wanted && threadIdx.x < WARP) gram[k * rank + j] = gram[j * rank + k] = sum;
  } else if (k == 0) {
    const int count = blocks * WARPS;
    const double sum = column_sum<2>(slope_parts + 2 * model * count, 2, count, true);
    if (threadIdx.x < 2) slopes[2 * model + threadIdx.x] = sum;
  }
}
