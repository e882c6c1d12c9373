// Each block reflects its share of the columns into a triangle, and turns triangles back. If there
// are several blocks, the host orthonormalises their triangles in between. A warp holds ROWS rows.

#include "../include/common.cuh"
#include "reflections.cuh"

#define EACH_ROW _Pragma("unroll") for (int r = 0, row = warp; r < ROWS; ++r, row += warps)

// With `source`, finds the reflectors, and writes `triangles` if given. With `target`, applies the
// reflectors in reverse to `triangles`, or to the identity.
extern "C" __global__ void __launch_bounds__(WARP * MOST_WARPS)
householder(const double* source, double* reflectors, double* triangles, double* target,
            Index count, Index size) {
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
  const Index first = size * blockIdx.x / gridDim.x;
  const int width = size * (blockIdx.x + 1) / gridDim.x - first;
  const auto in_triangle = [&](int row, int column) {
    return (1LL * row * gridDim.x + blockIdx.x) * count + column;
  };
  reflectors += first;
  double x[ROWS][SPAN];

  if (source) {
    EACH_ROW EACH_COLUMN
      x[r][c] = row < count && column < width ? source[row * size + first + column] : 0;
    for (int k = 0; k < count; ++k) {
      EACH_ROW if (row == k) clear_after(k, x[r], reflectors + k * size, width);
      __syncthreads();
      EACH_ROW if (row > k) reflect(x[r], reflectors + k * size, width);
    }
    if (triangles)
      EACH_ROW EACH_COLUMN if (row < count && column < count) {
        triangles[in_triangle(row, column)] = x[r][c];
      }
  }
  if (!target) return;

  EACH_ROW {
    if (row >= count) break;
    EACH_COLUMN
      x[r][c] = triangles && column < count ? triangles[in_triangle(row, column)] : column == row;
    for (int k = triangles ? count - 1 : row; k >= 0; --k)
      reflect(x[r], reflectors + k * size, width);
    EACH_COLUMN if (column < width) target[row * size + first + column] = x[r][c];
  }
}
