// The nearest centre to float32 rows of up to 16 cells, which is one step of the tensor cores. The
// arithmetic is that of search.py, but a warp reads its parts straight into registers.
//
// The order of the depth is free, so lane 4g + t takes cells 4t to 4t + 3 of row g of each factor.
// It gets the sums of rows g and g + 8 with centres 2t and 2t + 1.
//
// Macros: DEPTH (8 or 16), TILES (of 16 rows, for each warp), THREADS.

#include "../include/common.cuh"

struct Parts {
  uint2 high, low;
};

__device__ Parts parts_of(const uint2* high, const uint2* low, Index row, int t) {
  const Index place = row * (DEPTH / 4) + t;
  return t < DEPTH / 4 ? Parts{high[place], low[place]} : Parts{};
}

__device__ void multiply_add(float (&sums)[4], uint2 upper, uint2 lower, uint2 right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(right.x), "r"(right.y));
}

extern "C" __global__ void __launch_bounds__(THREADS)
nearest(const uint2* __restrict__ x_high, const uint2* __restrict__ x_low,
        const float* __restrict__ x_units, const uint2* __restrict__ y_high,
        const uint2* __restrict__ y_low, const float* __restrict__ y_units,
        const float* __restrict__ y_norms, int* __restrict__ labels, Index rows, Index columns) {
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4, last = columns - 1;
  const Index first = (Index(blockIdx.x) * THREADS + threadIdx.x) / WARP * TILES * 16 + g;
  const float infinity = __uint_as_float(0x7f800000);
  Parts own[2 * TILES];
  float factor[2 * TILES], least[2 * TILES];
  int label[2 * TILES];
  UNROLLED(i, 2 * TILES) {
    const Index row = min(first + 8 * i, rows - 1);
    own[i] = parts_of(x_high, x_low, row, t), factor[i] = -2 * x_units[row];
    least[i] = infinity, label[i] = 0;
  }
#pragma unroll 2
  for (int start = 0; start <= last; start += 8) {
    const Parts centre = parts_of(y_high, y_low, min(start + g, last), t);
    const int column = start + 2 * t;
    float units[2], norms[2];
    UNROLLED(j, 2) {
      units[j] = y_units[min(column + j, last)];
      norms[j] = column + j <= last ? y_norms[column + j] : infinity;
    }
    UNROLLED(tile, TILES) {
      const Parts &upper = own[2 * tile], &lower = own[2 * tile + 1];
      float sums[4] = {};  // tensor cores truncate as they add, so the small terms go first
      multiply_add(sums, upper.low, lower.low, centre.high);
      multiply_add(sums, upper.high, lower.high, centre.low);
      multiply_add(sums, upper.high, lower.high, centre.high);
      UNROLLED(k, 4) {
        const int i = 2 * tile + k / 2;
        const float score = norms[k % 2] + factor[i] * (sums[k] * units[k % 2]);
        if (score < least[i]) least[i] = score, label[i] = column + k % 2;
      }
    }
  }
  UNROLLED(i, 2 * TILES) {
    for (int gap = 1; gap < 4; gap *= 2) {
      const float score = __shfl_xor_sync(FULL_MASK, least[i], gap);
      const int other = __shfl_xor_sync(FULL_MASK, label[i], gap);
      const bool is_better = score < least[i] | (score == least[i] & other < label[i]);
      if (is_better) least[i] = score, label[i] = other;
    }
    if (t == i % 4 && first + 8 * i < rows) labels[first + 8 * i] = label[i];
  }
}
