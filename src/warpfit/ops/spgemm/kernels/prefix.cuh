// Prefix sums over a warp, and over a block of THREADS.

// The sum over this lane and those below it.
template <class Number>
__device__ Number sum_up_to_lane(Number value) {
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const Number before = __shfl_up_sync(FULL_MASK, value, step);
    if (threadIdx.x % WARP >= step) value += before;
  }
  return value;
}

// The same over the block, and its total.
__device__ Count sum_up_to_thread(Count value, Count& total) {
  constexpr int WARPS = THREADS / WARP;
  static_assert(WARPS <= WARP, "a lane reads each warp's sum");
  __shared__ Count warp_sums[WARPS];
  const Count sum = sum_up_to_lane(value);
  __syncthreads();
  if (threadIdx.x % WARP == WARP - 1) warp_sums[threadIdx.x / WARP] = sum;
  __syncthreads();
  const Count part = threadIdx.x % WARP < WARPS ? warp_sums[threadIdx.x % WARP] : 0;
  const Count parts = sum_up_to_lane(part);
  total = __shfl_sync(FULL_MASK, parts, WARP - 1);
  return sum + __shfl_sync(FULL_MASK, parts - part, threadIdx.x / WARP);
}
