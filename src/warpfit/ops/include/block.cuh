// Reductions and scans by a whole block, in a fixed order. Every thread must make each call.

// Over the items from 0 to `count` that fall to this thread.
#define SHARED_OUT(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)

struct Add {
  __device__ double operator()(double a, double b) const { return a + b; }
};
struct Least {
  __device__ double operator()(double a, double b) const { return fmin(a, b); }
};

template <typename Join>
__device__ double warp_reduce(double value, Join join) {
  for (int gap = WARP / 2; gap; gap /= 2) value = join(value, __shfl_xor_sync(FULL_MASK, value, gap));
  return value;
}

// Each thread gets the result. `neutral` changes nothing that it is joined to.
template <typename Join>
__device__ double block_reduce(double value, Join join, double neutral) {
  __shared__ double by_warp[WARP];
  const int lane = threadIdx.x % WARP;
  value = warp_reduce(value, join);
  __syncthreads();
  if (lane == 0) by_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / WARP ? by_warp[lane] : neutral, join);
}

__device__ double block_sum(double value) { return block_reduce(value, Add{}, 0); }

// Each of `count` values, in place, joined to all before it. It begins and ends with a barrier.
template <typename Join>
__device__ void block_scan(double* values, int count, Join join, double neutral) {
  __shared__ double by_warp[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int run = (count + blockDim.x - 1) / blockDim.x, first = threadIdx.x * run;
  const int stop = min(first + run, count);
  __syncthreads();
  double total = neutral;
  for (int i = first; i < stop; ++i) total = join(total, values[i]);
  for (int gap = 1; gap < WARP; gap *= 2) {
    const double earlier = __shfl_up_sync(FULL_MASK, total, gap);
    if (lane >= gap) total = join(earlier, total);
  }
  if (lane == WARP - 1) by_warp[warp] = total;
  total = __shfl_up_sync(FULL_MASK, total, 1);
  __syncthreads();
  total = join(warp_reduce(lane < warp ? by_warp[lane] : neutral, join), lane ? total : neutral);
  for (int i = first; i < stop; ++i) values[i] = total = join(total, values[i]);
  __syncthreads();
}
