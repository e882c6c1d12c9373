// A thread for each slice of each model. It follows reference.py.
// Macros: REAL, GROWING, FARTHEST and LEAST.

#include "../include/common.cuh"

extern "C" __global__ void
count_step(REAL* __restrict__ factor, REAL* __restrict__ previous,
           const REAL* __restrict__ numerator, const REAL* __restrict__ denominator,
           const REAL* __restrict__ controls, Index models, Index rank, Index size,
           Index denominators) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const Index model = thread / size, slice = thread % size;
  if (model >= models) return;
  const REAL momentum = controls[2 * model], least = LEAST;
  REAL sum = 0;
#pragma unroll 8
  for (Index r = model * rank; r < (model + 1) * rank; ++r) sum += factor[r * size + slice];
  const REAL lifted = controls[2 * model + 1] * sum / rank;
#pragma unroll 4
  for (Index r = model * rank; r < (model + 1) * rank; ++r) {
    const Index cell = r * size + slice;
    const REAL below = denominator[r * denominators + min(slice, denominators - 1)];
    const REAL above = numerator[cell], ratio = below > 0 ? above / below : 0;
    const REAL plain = fmax(fmax(factor[cell], ratio > REAL(GROWING) ? lifted : 0) * ratio, least);
    const REAL trend = fmin(fmax(plain / previous[cell], 1 / REAL(FARTHEST)), REAL(FARTHEST));
    factor[cell] = fmax(plain * exp(momentum * log(trend)), least);
    previous[cell] = plain;
  }
}
