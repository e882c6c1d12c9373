// Subspace iteration in one block, with a warp for each row of the basis.

#include "../include/common.cuh"
#include "../orthonormalise/reflections.cuh"

constexpr int BATCH = 16 / SPAN;  // fibres whose sums are in flight together

extern "C" __global__ void __launch_bounds__(1024)
iterate(const REAL* __restrict__ fibres, const double* __restrict__ start, double* basis,
        REAL* __restrict__ narrow, double* __restrict__ projected, double* __restrict__ squares,
        Index number, Index size, Index steps, double scale) {
  __shared__ double row_squares[2][WARP];
  const int lane = threadIdx.x % WARP, row = threadIdx.x / WARP, count = blockDim.x / WARP;
  double* const reflectors = basis;  // until the end
  double x[SPAN];
  EACH_COLUMN x[c] = column < size ? start[row * size + column] : 0;

  for (int step = 0;; ++step) {
    // Project each fibre on the row, and add it up with that weight.
    double image[SPAN] = {}, square = 0;
#pragma unroll BATCH
    for (int fibre = 0; fibre < number; ++fibre) {
      REAL y[SPAN];
      double dot = 0;
      EACH_COLUMN y[c] = column < size ? fibres[fibre * size + column] : 0, dot += y[c] * x[c];
      dot = warp_sum(dot);
      if (step == steps && lane == 0) projected[row * number + fibre] = dot;
      dot *= scale, square += dot * dot, dot *= scale;
      EACH_COLUMN image[c] += dot * y[c];
    }
    if (lane == 0) row_squares[step > 0][row] = square;
    __syncthreads();  // all have finished with the last reflectors
    if (step == steps) break;

    for (int k = 0; k < count; ++k) {
      if (row == k) clear_after(k, image, reflectors + k * size, size);
      __syncthreads();
      if (row > k) reflect(image, reflectors + k * size, size);
    }
    EACH_COLUMN x[c] = column == row;
    for (int k = row; k >= 0; --k) reflect(x, reflectors + k * size, size);
  }

  EACH_COLUMN if (column < size) narrow[row * size + column] = basis[row * size + column] = x[c];
  if (threadIdx.x < 2) {
    double total = 0;
    for (int k = 0; k < count; ++k) total += row_squares[threadIdx.x][k];
    squares[threadIdx.x] = total;
  }
}
