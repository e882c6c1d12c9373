// CUDA's intrinsics on AMD's GPUs, where a warp is a wavefront. Macro: WAVEFRONT (32 or 64 lanes).
//
// Every lane of a warp makes each of these calls, so the masks are dropped. They are macros because
// later versions of HIP have functions of the same names.

constexpr int WARP = WAVEFRONT;
#if WAVEFRONT == 64
using LaneMask = unsigned long long;
#else
using LaneMask = unsigned;
#endif

#define __shfl_sync(mask, ...) __shfl(__VA_ARGS__)
#define __shfl_up_sync(mask, ...) __shfl_up(__VA_ARGS__)
#define __shfl_xor_sync(mask, ...) __shfl_xor(__VA_ARGS__)
#define __ballot_sync(mask, vote) LaneMask(__ballot(vote))
#define __any_sync(mask, vote) (__ballot(vote) != 0)
#define __all_sync(mask, vote) (__ballot(!(vote)) == 0)
#define __match_any_sync(mask, value) lanes_alike(value)
#define __reduce_add_sync(mask, value) __ockl_wfred_add_i32(value)
#define __reduce_max_sync(mask, value) __ockl_wfred_max_u32(value)
#define __reduce_or_sync(mask, lanes) union_of(lanes)
#define __syncwarp() order_within_warp()
#define __ldcs(address) (*(address))
#define __stcs(address, value) (*(address) = (value))
#define __ldcg(address) __atomic_load_n(address, __ATOMIC_RELAXED)
#define __isGlobal(address) true

// HIP's second argument counts wavefronts, and here shared memory limits the blocks anyway.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

// From AMD's device library, which reduces in registers.
extern "C" __device__ int __ockl_wfred_add_i32(int);
extern "C" __device__ unsigned __ockl_wfred_max_u32(unsigned);
extern "C" __device__ unsigned __ockl_wfred_or_u32(unsigned);

__device__ LaneMask union_of(LaneMask lanes) {
  const unsigned long long wide = lanes, high = WARP > 32 ? __ockl_wfred_or_u32(wide >> 32) : 0;
  return high << 32 | __ockl_wfred_or_u32(lanes);
}

// A ballot for each distinct value.
__device__ LaneMask lanes_alike(int value) {
  LaneMask alike = 0;
  for (LaneMask left = ~LaneMask(0); left;) {
    const bool same = value == __shfl(value, __builtin_ctzll(left));
    const LaneMask found = __ballot(same);
    if (same) alike = found;
    left &= ~found;
  }
  return alike;
}

// The lanes of a wavefront keep in step, so only the compiler needs holding back.
__device__ void order_within_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ int count_lanes(LaneMask lanes) { return __builtin_popcountll(lanes); }
__device__ int first_lane(LaneMask lanes) { return __builtin_ctzll(lanes); }
__device__ int leading_zeros(LaneMask lanes) { return __builtin_clzll(lanes) - (64 - WARP); }
__device__ LaneMask lane_bit(unsigned lane) { return lane < WARP ? LaneMask(1) << lane : 0; }
__device__ void pause_polling() { __builtin_amdgcn_s_sleep(1); }
