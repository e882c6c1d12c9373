#include "../early_launch.cuh"
#include "rescale.cuh"

// Grid (models x rank x blocks along the size). With SHARED, `below` has one value a component.
extern "C" __global__ void
rescale(REAL* values, const REAL* above, const REAL* below, long long size, double l1, double l2,
        double step, double power, double least) {
  follow_previous_kernel();
  const unsigned blocks = (size + blockDim.x - 1) / blockDim.x, component = blockIdx.x / blocks;
  const long long slice = 1LL * (blockIdx.x % blocks) * blockDim.x + threadIdx.x;
  if (slice >= size) return;
  const long long i = component * size + slice;
  const REAL penalised = below[SHARED ? component : i] + REAL(l1) + REAL(l2) * values[i];
  values[i] = rescaled(values[i], above[i], penalised, step, power, least);
}
