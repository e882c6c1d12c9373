// One factor's update under the squared error: coordinate descent (DESCEND), or multiplicative.
//
// A team of LANES holds EACH rows of the factor, and member m has the components m, m + LANES and
// so on, SPAN of them. Neighbouring lanes are in different teams, so they read the same part of the
// normal matrix, which shared memory serves at twice the rate. Each equation is divided by its
// diagonal, so a gradient is also the step that would bring it to zero.
//
// With MOVES, the products were taken with the other factor's values and not its units, and the
// update leaves how far each value moved, in place of the units.

#include "../include/common.cuh"
#include "../include/programmatic_dependent_launch.cuh"
#include "../include/sixteen_bits.cuh"
#include "rescale.cuh"

constexpr int TEAMS = WARP / LANES;
constexpr int RANK = LANES * SPAN;
constexpr int WIDTH = 16 / sizeof(REAL), VECTORS = (SPAN + WIDTH - 1) / WIDTH;
constexpr int SIDE = (RANK + 3) / 4, PADDED = 4 * SIDE;  // the Gram matrix, in patches of 4 x 4
constexpr int PATCHES = SIDE * (SIDE + 1) / 2;           // on and above its diagonal

template <int COUNT>
using Run = AlignedVector<REAL, COUNT, 16>;
struct Shared {
  Run<WIDTH> normal[RANK][VECTORS][LANES];
  REAL diagonal[PADDED], root[PADDED], inverse[PADDED];  // of its diagonal
  REAL weight[PADDED];                                   // from a product to a target
  Run<4> tile[MOST_THREADS / LANES * EACH][SIDE | 1];    // only `tile_rows()` exist
};
using Rows = REAL[EACH][SPAN];

__device__ int tile_rows() { return blockDim.x / LANES * EACH; }

// This thread's first row in a tile. Its others are TEAMS apart.
__device__ int own_row() { return threadIdx.x / WARP * EACH * TEAMS + threadIdx.x % TEAMS; }

// Calls `visit(r, a, place, inside)` for this thread's entries of a tile of a (rank, size) array.
template <typename Visit>
__device__ __forceinline__ void entries(Index first_row, Index rank, Index size, Visit visit) {
  const int member = threadIdx.x % WARP / TEAMS;
  const int rows_left = min(size - first_row, Index(tile_rows())) - own_row();
  const int ranks_left = rank - member;
  Index place = member * size + first_row + own_row();
  UNROLLED(a, SPAN) {
#ifndef __HIP__
    asm volatile("" : "+l"(place));  // or all the addresses are kept in registers
#endif
    UNROLLED(r, EACH)
      visit(r, a, place + r * TEAMS, a * LANES < ranks_left && r * TEAMS < rows_left);
    place += LANES * size;
  }
}

// For each component in turn, its holder says how far it `moves`, and the team's gradients follow.
template <typename Move>
__device__ __forceinline__ void sweep(const Shared& shared, int rank, Rows& gradients, Move moves) {
  const int member = threadIdx.x % WARP / TEAMS, team = threadIdx.x % TEAMS;
  __syncwarp();  // or the compiler holds the whole matrix in registers between sweeps
  UNROLLED(a, SPAN) {
    const int holders = a < SPAN - 1 || LANES <= 4 ? LANES : rank - a * LANES;
#pragma unroll 4
    for (int holder = 0; holder < holders; ++holder) {
      REAL move[EACH];
      UNROLLED(r, EACH) {
        move[r] = moves(r, a, member == holder);
        if (LANES > 1) move[r] = __shfl_sync(FULL_MASK, move[r], holder * TEAMS + team);
      }
      UNROLLED(v, VECTORS) {
        const Run<WIDTH> normal = shared.normal[a * LANES + holder][v][member];
        UNROLLED(j, WIDTH) UNROLLED(r, v * WIDTH + j < SPAN ? EACH : 0)
          gradients[r][v * WIDTH + j] -= move[r] * normal.at[j];
      }
    }
  }
}

// Rows at `values` with these gradients take several passes, and then stretch their whole step.
__device__ __forceinline__ void descend(const Shared& shared, int rank, Rows& values, Rows& olds,
                                        Rows& gradients, int passes, REAL stretch) {
  const int member = threadIdx.x % WARP / TEAMS;
  Rows firsts;
  UNROLLED(r, EACH) UNROLLED(a, SPAN) firsts[r][a] = gradients[r][a], olds[r][a] = values[r][a];
#pragma unroll 1
  for (int pass = 0; pass < passes; ++pass) {
    sweep(shared, rank, gradients, [&](int r, int a, bool mine) {
      const REAL move = fmax(gradients[r][a], -values[r][a]);
      if (mine) values[r][a] += move;
      return move;
    });
  }

  // Clipping at zero may spoil a stretched step, so a row keeps it only if it gains half of what it
  // should. Gradients are linear along the step, which gives all of the gain but the square term of
  // the clipping. Cauchy-Schwarz bounds that, and spares a sweep.
  const REAL needed = stretch * (2 - stretch) / 2;
  UNROLLED(r, EACH) {
    REAL margin = 0, length = 0, stretched[SPAN];
    UNROLLED(a, SPAN) {
      const REAL step = values[r][a] - olds[r][a], first = firsts[r][a], last = gradients[r][a];
      const REAL far = olds[r][a] + stretch * step, there = first + stretch * (last - first);
      const REAL clip = fmax(-far, REAL(0)), root = shared.root[a * LANES + member];
      const REAL gain = step * (stretch * (first + there) - needed * (first + last));
      margin += root * root * (gain + 2 * clip * there), length += root * clip;
      stretched[a] = far + clip;
    }
    for (int gap = TEAMS; gap < WARP; gap *= 2) {
      margin += __shfl_xor_sync(FULL_MASK, margin, gap);
      length += __shfl_xor_sync(FULL_MASK, length, gap);
    }
    UNROLLED(a, SPAN) if (margin >= length * length) values[r][a] = stretched[a];
  }
}

// Add the tile's Gram matrix, on and above the diagonal, to `gram`. Spare lanes share a patch.
__device__ __forceinline__ void add_gram(const Shared& shared, Run<4>* gram, bool first) {
  const int shift = 31 - __clz(min(max(int(blockDim.x / PATCHES), 1), WARP));
  const int slices = 1 << shift, slice = threadIdx.x & slices - 1;
  for (int done = 0; done < PATCHES; done += blockDim.x >> shift) {
    const int number = done + (threadIdx.x >> shift), patch = min(number, PATCHES - 1);
    const int across = (sqrtf(8 * patch + 2) - 1) / 2, down = patch - across * (across + 1) / 2;
    Run<4> sums[4] = {};
#pragma unroll 4
    for (int row = slice; row < tile_rows(); row += slices) {
      const Run<4> a = shared.tile[row][down], b = shared.tile[row][across];
      UNROLLED(i, 4) UNROLLED(j, 4) sums[i].at[j] += a.at[i] * b.at[j];
    }
    for (int gap = 1; gap < slices; gap *= 2)
      UNROLLED(i, 4) UNROLLED(j, 4) sums[i].at[j] += __shfl_xor_sync(FULL_MASK, sums[i].at[j], gap);
    if (number >= PATCHES || slice > 0) continue;
    Run<4>* const totals = gram + 4 * down * SIDE + across;
    if (!first) UNROLLED(i, 4) UNROLLED(j, 4) sums[i].at[j] += totals[i * SIDE].at[j];
    UNROLLED(i, 4) totals[i * SIDE] = sums[i];
  }
}

// Fill all of `shared` but the tile. A lane takes every WARP-th column, and a warp some rows.
__device__ __forceinline__ void stage(Shared& shared, const double* gram, int rank, REAL l2,
                                      REAL scale) {
  constexpr int COLUMNS = (PADDED + WARP - 1) / WARP, AT_ONCE = 8;
  const int lane = threadIdx.x % WARP, warps = blockDim.x / WARP;
  const auto at = [&](int k, int j) { return gram[min(k, rank - 1) * rank + min(j, rank - 1)]; };
  for (int first = threadIdx.x / WARP; first < RANK; first += AT_ONCE * warps) {
    double squares[COLUMNS], cells[COLUMNS][AT_ONCE];  // all in flight together
    UNROLLED(c, COLUMNS) {
      squares[c] = at(c * WARP + lane, c * WARP + lane);
      UNROLLED(i, AT_ONCE) cells[c][i] = at(first + i * warps, c * WARP + lane);
    }
    UNROLLED(c, COLUMNS) {
      const int j = c * WARP + lane, a = j / LANES;
      const REAL square = squares[c], diagonal = j < rank ? square + l2 : 0;
      const REAL inverse = diagonal > REAL(DEAD) ? 1 / diagonal : 0;
      if (first == 0 && j < PADDED) {
        shared.diagonal[j] = diagonal, shared.root[j] = sqrt(diagonal), shared.inverse[j] = inverse;
        shared.weight[j] = (MOVES ? 1 : sqrt(square)) * scale * inverse;
      }
      UNROLLED(i, AT_ONCE) {
        const int k = first + i * warps;
        const REAL entry = k == j ? diagonal : k < rank ? REAL(cells[c][i]) : 0;
        if (k < RANK && j < RANK)
          shared.normal[k][a / WIDTH][j % LANES].at[a % WIDTH] = entry * inverse;
      }
    }
  }
}

// Grid (blocks, models). Each block leaves its part of the new Gram matrix, and each warp its part
// of `gradient_norms`.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
update(REAL* factor, BFloat16* moves, const REAL* products, const double* other_gram,
       REAL* gram_parts, double* norm_parts, Index rank, Index size, Index passes, double scale,
       double l1, double l2, double step, double least) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int member = threadIdx.x % WARP / TEAMS;
  const Index block = Index(blockIdx.y) * gridDim.x + blockIdx.x;
  factor += blockIdx.y * rank * size, products += blockIdx.y * rank * size;
  if (MOVES) moves += blockIdx.y * rank * size;

  Rows values, targets;
  const auto load = [&](int r, int a, Index place, bool inside) {
    values[r][a] = inside ? factor[place] : 0, targets[r][a] = inside ? products[place] : 0;
  };
  Index first_row = Index(blockIdx.x) * tile_rows();
  UNROLLED(k, PADDED - RANK) UNROLLED(r, EACH)
    if (member == 0) ((REAL*)shared.tile[own_row() + r * TEAMS])[RANK + k] = 0;
  follow_previous_kernel();
  entries(first_row, rank, size, load);
  stage(shared, other_gram + blockIdx.y * rank * rank, rank, l2, scale);

  REAL violation = 0, magnitude = 0;
  for (bool first = true; first_row < size; first = false) {
    __syncthreads();  // the normal matrix is ready, and the tile is free
    Rows gradients, olds;
    unsigned repelled[EACH] = {};  // a bit for each entry whose best value is 0 in any case
    UNROLLED(r, EACH) UNROLLED(a, SPAN) {
      const int k = a * LANES + member;
      targets[r][a] *= shared.weight[k];
      gradients[r][a] = (DESCEND ? targets[r][a] : 0) - REAL(l1) * shared.inverse[k];
      repelled[r] |= (gradients[r][a] <= 0 && shared.inverse[k] > 0) << a;
      magnitude += shared.diagonal[k] * targets[r][a];
    }
    sweep(shared, rank, gradients, [&](int r, int a, bool) { return values[r][a]; });

    if constexpr (DESCEND) {
      UNROLLED(r, EACH) UNROLLED(a, SPAN) {
        const REAL free = values[r][a] > 0 ? fabs(gradients[r][a]) : fmax(gradients[r][a], REAL(0));
        violation += shared.diagonal[a * LANES + member] * free;
      }
      descend(shared, rank, values, olds, gradients, passes, step);
    }
    entries(first_row, rank, size, [&](int r, int a, Index place, bool inside) {
      REAL& value = values[r][a];
      if constexpr (!DESCEND)
        value = rescaled(value, targets[r][a], -gradients[r][a], step, 1, least);
      else if (repelled[r] >> a & 1) value = 0;
      if (inside) factor[place] = value;
      if (MOVES && inside) moves[place] = float(value - olds[r][a]);
      ((REAL*)shared.tile[own_row() + r * TEAMS])[a * LANES + member] = value;
    });
    first_row += Index(gridDim.x) * tile_rows();
    if (first_row < size) entries(first_row, rank, size, load);
    __syncthreads();
    add_gram(shared, (Run<4>*)gram_parts + block * PADDED * SIDE, first);
  }

  UNROLLED(i, 2) {
    double total = i ? magnitude : violation;
    total = warp_sum(total);
    const Index warp = (block * blockDim.x + threadIdx.x) / WARP;
    if (threadIdx.x % WARP == 0) norm_parts[2 * warp + i] = total;
  }
}

// A block adds up `count` parts that are `pitch` apart. Threads COLUMNS apart share their `parts`.
template <int COLUMNS, typename Part>
__device__ double column_sum(const Part* parts, Index pitch, int count) {
  __shared__ double by_warp[FINISHERS / WARP][COLUMNS];
  const int column = threadIdx.x % COLUMNS;
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x / COLUMNS; i < count; i += FINISHERS / COLUMNS) sum += parts[i * pitch];
  for (int gap = COLUMNS; gap < WARP; gap *= 2) sum += __shfl_xor_sync(FULL_MASK, sum, gap);
  if (threadIdx.x % WARP < COLUMNS) by_warp[threadIdx.x / WARP][column] = sum;
  __syncthreads();
  sum = 0;
  UNROLLED(warp, FINISHERS / WARP) sum += by_warp[warp][column];
  return sum;
}

// Grid (pieces of the size + pieces of the rank + 1, rank, models), for three jobs: the unit
// components (PIECE entries for each thread), the Gram matrix (ACROSS for each block), and norms.
extern "C" __global__ void __launch_bounds__(FINISHERS)
finish(const REAL* factor, const REAL* gram_parts, const double* norm_parts, REAL* units,
       double* gram, double* norms, Index rank, Index size, Index blocks, Index warps) {
  follow_previous_kernel();  // for the next one: PDL gains nothing for this one
  const Index k = blockIdx.y, model = blockIdx.z;
  const int pieces = gridDim.x - (rank + ACROSS - 1) / ACROSS - 1;
  gram_parts += (model * blocks * PADDED + k) * PADDED;

  if (blockIdx.x < pieces) {
    const Index first = Index(blockIdx.x) * FINISHERS * PIECE + threadIdx.x;
    factor += (model * rank + k) * size + first, units += (model * rank + k) * size + first;
    REAL values[PIECE];
    UNROLLED(i, PIECE) values[i] = first + i * FINISHERS < size ? factor[i * FINISHERS] : 0;
    const REAL square = column_sum<1>(gram_parts + k, PADDED * PADDED, blocks);
    const REAL inverse = square > REAL(DEAD) ? 1 / sqrt(square) : 0;
    UNROLLED(i, PIECE) if (first + i * FINISHERS < size) units[i * FINISHERS] = values[i] * inverse;
  } else if (blockIdx.x + 1 < gridDim.x) {
    const Index j = k + (blockIdx.x - pieces) * ACROSS + threadIdx.x % ACROSS;
    if (k + (blockIdx.x - pieces) * ACROSS >= rank) return;
    const double sum = column_sum<ACROSS>(gram_parts + min(j, rank - 1), PADDED * PADDED, blocks);
    gram += model * rank * rank;
    if (j < rank && threadIdx.x < ACROSS) gram[k * rank + j] = gram[j * rank + k] = sum;
  } else if (k == 0) {
    const int count = blocks * warps;
    const double sum = column_sum<2>(norm_parts + 2 * model * count + threadIdx.x % 2, 2, count);
    if (threadIdx.x < 2) norms[2 * model + threadIdx.x] = sum;
  }
}
