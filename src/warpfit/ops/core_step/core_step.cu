// All of reference.py in one block. Macros: STEPS and SIZE_BITS.

#include "../include/common.cuh"

#define SHARED_OUT(cell) for (int cell = threadIdx.x; cell < cells; cell += blockDim.x)
#define EACH_MODE(size)                                      \
  for (Index rest = sizes; rest; rest >>= SIZE_BITS)         \
    if (const int size = rest % (1 << SIZE_BITS); true)

// `normals` lie end to end. `work` has room for four cores, of which the first takes the step.
extern "C" __global__ void __launch_bounds__(1024)
core_step(const double* __restrict__ core, const double* __restrict__ gradient,
          const double* __restrict__ normals, double* work, Index count, Index sizes) {
  const int cells = count;
  double *const step = work, *const ahead = work + cells, *const products = work + 2 * cells;

  // Each warp finds the bound on the largest eigenvalue for itself.
  double bound = 1;
  const double* normal = normals;
  EACH_MODE(size) {
    double largest = 0;
    for (int r = threadIdx.x % WARP; r < size; r += WARP) {
      double sum = 0;
      for (int s = 0; s < size; ++s) sum += normal[s * size + r];
      largest = max(largest, sum);
    }
    for (int reach = WARP / 2; reach > 0; reach /= 2)
      largest = max(largest, __shfl_xor_sync(FULL_MASK, largest, reach));
    bound *= largest, normal += size * size;
  }

  SHARED_OUT(cell) step[cell] = ahead[cell] = 0;
  for (int turn = 0; turn < STEPS; ++turn) {
    const double* from = ahead;
    int after = cells;
    normal = normals;
    EACH_MODE(size) {
      double* const to = from == products ? products + cells : products;
      after /= size;
      __syncthreads();
      SHARED_OUT(cell) {
        const int r = cell / after % size, first = cell - r * after;
        double sum = 0;
        for (int s = 0; s < size; ++s) sum += normal[s * size + r] * from[first + s * after];
        to[cell] = sum;
      }
      from = to, normal += size * size;
    }
    // There are two modes at least, so no thread still reads `ahead`.
    SHARED_OUT(cell) {
      const double latest = max(ahead[cell] + (gradient[cell] - from[cell]) / bound, -core[cell]);
      ahead[cell] = latest + turn / (turn + 3.0) * (latest - step[cell]);
      step[cell] = latest;
    }
  }
}
