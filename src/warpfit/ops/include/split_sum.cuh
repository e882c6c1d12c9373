// The second stage of a split sum, in a block of (cells, sharers) with THREADS in all. The sharers
// of a cell take every so many of its parts, which are `pitch` apart. The first gets the total.
__device__ REAL sum_of_parts(const REAL* parts, long long count, long long pitch) {
  __shared__ REAL shares[THREADS];
  REAL sum = 0;
#pragma unroll 8
  for (int part = threadIdx.y; part < count; part += blockDim.y) sum += parts[part * pitch];
  if (blockDim.y == 1) return sum;
  __syncthreads();  // an earlier call may still read
  shares[threadIdx.y * blockDim.x + threadIdx.x] = sum;
  __syncthreads();
  for (int other = 1; other < blockDim.y; ++other) sum += shares[other * blockDim.x + threadIdx.x];
  return sum;
}
