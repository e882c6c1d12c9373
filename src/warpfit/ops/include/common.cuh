// What all kernels share. Each .cu file includes it first, so the other headers do not.

using Index = long long;

// A kernel with no tensor cores also builds with HIP, whose warps may have 64 lanes. So it counts
// lanes in WARP and LaneMask, and any PTX has plain C++ beside it, under `__HIP__`.
#ifdef __HIP__
#include "hip.cuh"
#else
constexpr int WARP = 32;
using LaneMask = unsigned;  // a bit for each lane

__device__ int count_lanes(LaneMask lanes) { return __popc(lanes); }
__device__ int first_lane(LaneMask lanes) { return __ffs(lanes) - 1; }  // these two need a lane
__device__ int leading_zeros(LaneMask lanes) { return __clz(lanes); }
__device__ LaneMask lane_bit(unsigned lane) { return __funnelshift_lc(0, 1, lane); }  // or 0
__device__ void pause_polling() {}  // in a loop that waits for another warp
#endif

constexpr LaneMask FULL_MASK = ~LaneMask(0);

__device__ LaneMask lanes_below(int lane) { return (LaneMask(1) << lane) - 1; }

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); ++name)

// Neighbouring cells, aligned for vectorised loads and stores.
template <typename Number, int CELLS, int ALIGNMENT = CELLS * sizeof(Number)>
struct alignas(ALIGNMENT) AlignedVector {
  Number at[CELLS];
};

// Each lane gets the sum over its group of `lanes` neighbours, a power of two.
template <typename Number>
__device__ Number warp_sum(Number value, int lanes = WARP) {
  for (int gap = lanes / 2; gap; gap /= 2) value += __shfl_xor_sync(FULL_MASK, value, gap);
  return value;
}
