// The squared distance from each row to its centre, by a team of `lanes`. Macro: REAL.

#include "../include/common.cuh"

extern "C" __global__ void
squared_errors(const REAL* __restrict__ x, const REAL* __restrict__ centres, const int* labels,
               REAL* out, Index rows, Index width, Index lanes) {
  const Index team = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / lanes;
  const Index row = min(team, rows - 1), lane = threadIdx.x % lanes;
  x += row * width, centres += labels[row] * width;
  REAL total = 0;
  for (Index k = lane; k < width; k += lanes) total += (x[k] - centres[k]) * (x[k] - centres[k]);
  total = warp_sum(total, lanes);
  if (lane == 0 && team < rows) out[row] = total;
}
