#include "../include/common.cuh"
#include "../include/programmatic_dependent_launch.cuh"
#include "../include/split_sum.cuh"
#include "rescale.cuh"

// Grid (models x rank x blocks along the size). With SHARED, `denominator` is whole, and has one
// value for each component. Otherwise it is in parts, as `numerator` is.
extern "C" __global__ void
rescale(REAL* values, const REAL* numerator, const REAL* denominator, Index parts, Index pitch,
        Index size, double l1, double l2, double step, double power, double least) {
  const unsigned blocks = (size + blockDim.x - 1) / blockDim.x, component = blockIdx.x / blocks;
  const Index slice = Index(blockIdx.x % blocks) * blockDim.x + threadIdx.x;
  const Index i = component * size + min(slice, size - 1);
  const bool mine = threadIdx.y == 0 && slice < size;
  follow_previous_kernel();
  const REAL value = mine ? values[i] : 0;
  const REAL plain = SHARED ? denominator[component] : sum_of_parts(denominator + i, parts, pitch);
  const REAL top = sum_of_parts(numerator + i, parts, pitch);
  const REAL bottom = plain + REAL(l1) + REAL(l2) * value;
  if (mine) values[i] = rescaled(value, top, bottom, step, power, least);
}
