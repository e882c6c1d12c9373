// The nearest centre to rows so short that tensor cores would idle. A thread keeps EACH rows in
// registers, and the centres pass through shared memory, where a whole warp reads one at once.
//
// Macros: REAL, WIDTH (of a row), EACH, THREADS.

#include "../include/common.cuh"

using Row = AlignedVector<REAL, WIDTH, 16>;

extern "C" __global__ void __launch_bounds__(THREADS)
nearest(const Row* __restrict__ x, const Row* __restrict__ y, const REAL* __restrict__ norms,
        int* __restrict__ labels, Index rows, Index columns) {
  __shared__ Row centres[THREADS];
  __shared__ REAL squares[THREADS];
  const Index first = Index(blockIdx.x) * EACH * THREADS + threadIdx.x;
  Row own[EACH];
  REAL least[EACH];
  int label[EACH];
  UNROLLED(e, EACH) {
    own[e] = x[min(first + e * THREADS, rows - 1)];
    least[e] = __uint_as_float(0x7f800000), label[e] = 0;  // infinity
  }
  for (int start = 0; start < int(columns); start += THREADS) {
    const int count = min(int(columns) - start, THREADS);
    __syncthreads();
    if (threadIdx.x < count) {
      Row centre = y[start + threadIdx.x];
      UNROLLED(k, WIDTH) centre.at[k] *= -2;
      centres[threadIdx.x] = centre, squares[threadIdx.x] = norms[start + threadIdx.x];
    }
    __syncthreads();
#pragma unroll 4
    for (int c = 0; c < count; ++c) {
      const Row centre = centres[c];
      UNROLLED(e, EACH) {
        REAL score = squares[c];
        UNROLLED(k, WIDTH) score += centre.at[k] * own[e].at[k];
        if (score < least[e]) least[e] = score, label[e] = start + c;
      }
    }
  }
  UNROLLED(e, EACH) if (first + e * THREADS < rows) labels[first + e * THREADS] = label[e];
}
