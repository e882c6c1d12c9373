// NMF's products for a beta-divergence, in one pass. A patch of the model is rebuilt on the tensor
// cores, turned into quotients in registers, and multiplied by the other factor again.
//
// A block owns ROWS slices of x and sums along its depth. Macros, beside those of the includes:
// BANDS (of 8 components) and TILES (of 16 rows) for each warp, TEAM (2 if a pair of warps share
// their rows, each with half of the components), WARPS, RESIDENT (blocks to fit on a
// multiprocessor), DEPTH (of a stage), STAGES, VECTOR (cells in one copy), DEPTH_LAST (whether x
// is contiguous along the depth), MISSING (whether NaN is left out), and OUTPUTS: 1 for the
// numerator, 2 for the denominator too, and 0 for the divergence itself.

#include "../include/common.cuh"
#include "../include/async_copy.cuh"
#include "../include/divergence.cuh"
#include "../include/programmatic_dependent_launch.cuh"
#include "../include/warp_mma.cuh"

constexpr int THREADS = WARPS * WARP, ROWS = WARPS / TEAM * TILES * 16;
constexpr int STRIPS = DEPTH / 8;
// In memory a tile is LINES contiguous runs of LENGTH cells. The padding avoids bank conflicts.
constexpr int LINES = DEPTH_LAST ? ROWS : DEPTH, LENGTH = DEPTH_LAST ? DEPTH : ROWS;
constexpr int PITCH = LENGTH + (DEPTH_LAST ? 8 : 16 / sizeof(REAL));
constexpr int LINES_AT_ONCE = THREADS * VECTOR / LENGTH;
static_assert(LINES % LINES_AT_ONCE == 0 && DEPTH % 16 == 0, "whole lines for each thread");
static_assert(TEAM == 1 || TILES == 1, "a pair exchanges one tile");

// One stage of the other factor, as the right side of each product.
struct Packed {
  Right to_model[STRIPS][TEAM * BANDS][WARP], to_sums[STRIPS][TEAM * BANDS][WARP];
};
struct Stage {
  alignas(16) REAL x[LINES][PITCH];
  Packed other;
};

// Grid (stages of depth, STRIPS, models), block (WARP, TEAM x BANDS). Pads the factor with zeros.
extern "C" __global__ void
pack(const REAL* other, Packed* packed, Index rank, Index depth) {
  const int lane = threadIdx.x, band = threadIdx.y, strip = blockIdx.y, g = lane / 4, t = lane % 4;
  const auto at = [&](int component, int along) -> REAL {
    const Index r = 8 * band + component, k = Index(blockIdx.x) * DEPTH + 8 * strip + along;
    return r < rank && k < depth ? other[(blockIdx.z * rank + r) * depth + k] : 0;
  };
  follow_previous_kernel();
  const Right to_model = right_of(at(t, g), at(t + 4, g));
  // A lane's sums lie at depths 2t and 2t + 1. Taking those as its terms t and t + 4 of the
  // second product spares the quotients a shuffle.
  const Right to_sums = right_of(at(g, 2 * t), at(g, 2 * t + 1));
  Packed& out = packed[Index(blockIdx.z) * gridDim.x + blockIdx.x];
  out.to_model[strip][band][lane] = to_model, out.to_sums[strip][band][lane] = to_sums;
}

struct Totals {
  REAL sums[OUTPUTS ? OUTPUTS : 1][TILES][BANDS][4];
  double loss;
};

// This warp's first band of components.
__device__ int first_band() { return threadIdx.x / WARP % TEAM * BANDS; }

// Add the other warp's part of the model. Strips take two places in turn, so one barrier is enough.
__device__ __forceinline__ void join(REAL (&model)[4], int strip) {
  extern __shared__ Stage stages[];
  auto* const parts = (AlignedVector<REAL, 4, 16>*)(stages + STAGES) + strip % 2 * THREADS;
  parts[threadIdx.x] = {model[0], model[1], model[2], model[3]};
  asm volatile("bar.sync %0, 64;" :: "r"(1 + threadIdx.x / (2 * WARP)) : "memory");
  const auto other = parts[threadIdx.x ^ WARP];
  UNROLLED(i, 4) model[i] += other.at[i];
}

// Add 8 steps of depth to the totals of the rows `row`, `row + 8` and so on.
__device__ __forceinline__ void add_strip(const Stage& stage, int strip, int row, REAL scale,
                                          const Left (&own)[TILES][BANDS], Totals& totals) {
  const int lane = threadIdx.x % WARP;
  constexpr int CHAINS = TILES == 1 && BANDS > 1 ? 2 : 1;  // each product waits for the last
  REAL models[TILES][CHAINS][4] = {};
  UNROLLED(band, BANDS) {
    const Right other = stage.other.to_model[strip][first_band() + band][lane];
    UNROLLED(tile, TILES) multiply_add(models[tile][band % CHAINS], own[tile][band], other);
  }
  UNROLLED(tile, TILES) UNROLLED(i, CHAINS > 1 ? 4 : 0)
    models[tile][0][i] += models[tile][CHAINS - 1][i];
  if constexpr (TEAM > 1) join(models[0][0], strip);

  Left terms[2][TILES];
  REAL loss = 0;
  UNROLLED(tile, TILES) {
    GradientParts q[4];
    UNROLLED(i, 4) {
      const int r = row + 16 * tile + i / 2 * 8, k = 8 * strip + lane % 4 * 2 + i % 2;
      const REAL x = (DEPTH_LAST ? stage.x[r][k] : stage.x[k][r]) * scale;
      const REAL model = models[tile][0][i];
      const bool observed = !MISSING || x == x;
      q[i] = observed ? gradient_parts(x, model) : GradientParts{};
      if (OUTPUTS == 0 && observed) loss += divergence(x, model);
    }
    terms[0][tile] = left_of(q[0].numerator, q[2].numerator, q[1].numerator, q[3].numerator);
    terms[1][tile] =
        left_of(q[0].denominator, q[2].denominator, q[1].denominator, q[3].denominator);
  }
  if (OUTPUTS == 0 && first_band() == 0) totals.loss += loss;

  UNROLLED(band, OUTPUTS ? BANDS : 0) {
    const Right other = stage.other.to_sums[strip][first_band() + band][lane];
    UNROLLED(output, OUTPUTS) UNROLLED(tile, TILES) {
      REAL(&total)[4] = totals.sums[output][tile][band];
      REAL sums[4] = {};
      multiply_add(WIDE ? total : sums, terms[output][tile], other);
      UNROLLED(i, WIDE ? 0 : 4) total[i] += sums[i];
    }
  }
}

// Grid (row tiles x models, splits of the depth). Neighbouring blocks share a tile of x, and find
// it in the cache. `out` is (splits, OUTPUTS, models, rank, rows), or the doubles (splits, row
// tiles, models, WARPS).
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
contract(const REAL* x, const REAL* factor, const Packed* packed, void* out, Index models,
         Index rank, Index rows, Index depth, Index split_steps, double scale) {
  extern __shared__ Stage stages[];
  const int model = blockIdx.x % unsigned(models), g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  const Index first_row = Index(blockIdx.x / unsigned(models)) * ROWS;
  const int row = threadIdx.x / WARP / TEAM * TILES * 16 + g;
  const int rows_left = min(rows - first_row, Index(ROWS));
  const Index all_steps = (depth + DEPTH - 1) / DEPTH, first_step = blockIdx.y * split_steps;
  const int steps = min(split_steps, all_steps - first_step);

  const int along = threadIdx.x * VECTOR % LENGTH, first_line = threadIdx.x * VECTOR / LENGTH;
  const Index pitch = DEPTH_LAST ? depth : rows, hop = DEPTH_LAST ? DEPTH : DEPTH * rows;
  const int tail = min(depth - (first_step + steps - 1) * DEPTH, Index(DEPTH));
  x += first_line * pitch + along + first_step * hop + first_row * (DEPTH_LAST ? depth : 1);
  packed += model * all_steps + first_step;
  const auto fetch = [&](int step) {  // in turn
    if (step < steps) {
      Stage& stage = stages[step % STAGES];
      const int deep = step == steps - 1 ? tail : DEPTH;
      const int lines = DEPTH_LAST ? (along < deep) * rows_left : (along < rows_left) * deep;
      const REAL* from = x;
      x += hop;
      UNROLLED(i, LINES / LINES_AT_ONCE) {
        const int line = first_line + i * LINES_AT_ONCE;
        copy_async<sizeof(REAL) * VECTOR>(&stage.x[line][along], from, line < lines);
        from += LINES_AT_ONCE * pitch;
      }
      copy_record<THREADS>(stage.other, packed++);
    }
    commit_copies();
  };
  follow_previous_kernel();
  UNROLLED(step, STAGES - 1) fetch(step);

  // The block's own rows of the factor stay in registers.
  Left own[TILES][BANDS];
  factor += model * rank * rows + first_row;
  UNROLLED(tile, TILES) UNROLLED(band, BANDS) {
    const auto at = [&](int down, int across) -> REAL {
      const int r = row + 16 * tile + down, component = 8 * (first_band() + band) + t + across;
      return r < rows_left && component < rank ? factor[component * rows + r] : 0;
    };
    own[tile][band] = left_of(at(0, 0), at(8, 0), at(0, 4), at(8, 4));
  }

  Totals totals = {};
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();  // publishes this stage, and frees the last
    fetch(step + STAGES - 1);
#pragma unroll(TILES * BANDS <= 8 ? 2 : 1)
    for (int strip = 0; strip < STRIPS; ++strip)
      add_strip(stages[step % STAGES], strip, row, scale, own, totals);
  }

  if constexpr (OUTPUTS == 0) {
    totals.loss = warp_sum(totals.loss);
    const Index block = Index(blockIdx.y) * gridDim.x + blockIdx.x;
    if (threadIdx.x % WARP == 0) ((double*)out)[block * WARPS + threadIdx.x / WARP] = totals.loss;
  }
  UNROLLED(output, OUTPUTS) {
    const Index matrix = (blockIdx.y * OUTPUTS + output) * models + model;
    REAL* const sums = (REAL*)out + matrix * rank * rows;
    UNROLLED(tile, TILES) UNROLLED(band, BANDS) UNROLLED(i, 4) {
      const int r = row + 16 * tile + i / 2 * 8;
      const int component = 8 * (first_band() + band) + 2 * t + i % 2;
      if (r < rows_left && component < rank)
        sums[component * rows + first_row + r] = totals.sums[output][tile][band][i];
    }
  }
}
