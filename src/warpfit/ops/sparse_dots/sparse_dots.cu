// A block adds up a WINDOW of one row's dot products in shared memory. The samples that have one
// feature are all different, so a barrier between features does the work of atomics.
//
// Macros: THREADS, WINDOW.

#include "../include/common.cuh"

__device__ Index first_from(const Index* samples, Index low, Index high, Index least) {
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (samples[middle] < least) low = middle + 1;
    else high = middle;
  }
  return low;
}

extern "C" __global__ void __launch_bounds__(THREADS)
sparse_dots(const Index* pointers, const Index* features, const double* values,
            const Index* feature_pointers, const Index* __restrict__ samples,
            const double* __restrict__ others, double* out, Index rows, Index width) {
  __shared__ double sums[WINDOW], factors[THREADS];
  __shared__ Index starts[THREADS];
  __shared__ int counts[THREADS];
  // Blocks of one window run together, so that its part of the other set stays cached.
  const Index row = blockIdx.x % rows, first = blockIdx.x / rows * WINDOW, end = pointers[row + 1];
  for (int i = threadIdx.x; i < WINDOW; i += THREADS) sums[i] = 0;

  for (Index batch = pointers[row]; batch < end; batch += THREADS) {
    if (const Index entry = batch + threadIdx.x; entry < end) {
      const Index* const span = feature_pointers + features[entry];
      const Index start = first_from(samples, span[0], span[1], first);
      const Index stop = first_from(samples, start, min(span[1], start + WINDOW), first + WINDOW);
      starts[threadIdx.x] = start, counts[threadIdx.x] = stop - start;
      factors[threadIdx.x] = values[entry];
    }
    __syncthreads();
    const int length = min(end - batch, Index(THREADS));
    for (int e = 0; e < length; ++e) {
      for (int i = threadIdx.x; i < counts[e]; i += THREADS)
        sums[samples[starts[e] + i] - first] += factors[e] * others[starts[e] + i];
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < WINDOW && first + i < width; i += THREADS)
    out[row * width + first + i] = sums[i];
}
