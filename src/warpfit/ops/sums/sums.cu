// Small sums between two larger kernels. PyTorch's take twice as long, and cannot use PDL.

#include "../include/common.cuh"
#include "../include/programmatic_dependent_launch.cuh"
#include "../include/split_sum.cuh"

extern "C" __global__ void
add_parts(const REAL* parts, REAL* out, Index count, Index cells) {
  follow_previous_kernel();
  const Index cell = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const REAL sum = sum_of_parts(parts + min(cell, cells - 1), count, cells);
  if (threadIdx.y == 0 && cell < cells) out[cell] = sum;
}

// A block for each row. It runs beside the kernel before it.
extern "C" __global__ void
add_rows(const REAL* rows, REAL* out, Index length) {
  __shared__ double by_warp[WARP];
  admit_next_kernel();
  double sum = 0;
#pragma unroll 8
  for (Index i = threadIdx.x; i < length; i += blockDim.x) sum += rows[blockIdx.x * length + i];
  sum = warp_sum(sum);
  if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = sum;
  __syncthreads();
  sum = warp_sum(threadIdx.x < blockDim.x / WARP ? by_warp[threadIdx.x] : 0);
  await_previous_kernel();
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
