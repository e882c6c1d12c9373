#include "../early_launch.cuh"
#include "../parts.cuh"
#include "rescale.cuh"

using Index = long long;

// Grid (models x rank x blocks along the size). With SHARED, `below` is whole, and has one value
// for each component. Otherwise it is in parts, as `above` is.
extern "C" __global__ void
rescale(REAL* values, const REAL* above, const REAL* below, Index parts, Index pitch, Index size,
        double l1, double l2, double step, double power, double least) {
  const unsigned blocks = (size + blockDim.x - 1) / blockDim.x, component = blockIdx.x / blocks;
  const Index slice = Index(blockIdx.x % blocks) * blockDim.x + threadIdx.x;
  const Index i = component * size + min(slice, size - 1);
  const bool mine = threadIdx.y == 0 && slice < size;
  follow_previous_kernel();
  const REAL value = mine ? values[i] : 0;
  const REAL plain = SHARED ? below[component] : sum_of_parts(below + i, parts, pitch);
  const REAL numerator = sum_of_parts(above + i, parts, pitch);
  const REAL denominator = plain + REAL(l1) + REAL(l2) * value;
  if (mine) values[i] = rescaled(value, numerator, denominator, step, power, least);
}
