// A warp for each row. Lane l holds the components l, l + 32, ..., SPAN of them.

#include "../include/common.cuh"

extern "C" __global__ void __launch_bounds__(WARP * WARPS)
nnls(const double* __restrict__ normals, const double* __restrict__ gradients,
     const double* __restrict__ current, const double* __restrict__ inverses,
     double* __restrict__ steps, Index rows, Index rows_per_normal, Index rank,
     Index passes, double settled) {
  const Index row = 1LL * blockIdx.x * WARPS + threadIdx.x / WARP;
  if (row >= rows) return;
  const int lane = threadIdx.x % WARP;
  const Index problem = row / rows_per_normal;
  const double* const normal = normals + problem * rank * rank;
  int own[SPAN];  // lanes past the rank repeat its last component, and never move
  double gradient[SPAN], least[SPAN], inverse[SPAN], step[SPAN] = {};
  UNROLLED(a, SPAN) {
    own[a] = min(WARP * a + lane, int(rank) - 1);
    gradient[a] = gradients[row * rank + own[a]], least[a] = -current[row * rank + own[a]];
    inverse[a] = inverses[problem * rank + own[a]];
  }

  for (Index pass = 0; pass < passes; ++pass) {
    double latest = 0, whole = 0;
    UNROLLED(a, SPAN) {
#pragma unroll(SPAN <= 2 ? 4 : 1)
      for (int k = WARP * a; k < min(WARP * a + WARP, int(rank)); ++k) {
        const double moved = fmax(step[a] + gradient[a] * inverse[a], least[a]);
        const double change = __shfl_sync(FULL_MASK, moved - step[a], k % WARP);
        if (lane == k % WARP) step[a] = moved;
        UNROLLED(b, SPAN) gradient[b] -= change * normal[k * rank + own[b]];
        latest += change * change;
      }
      whole += step[a] * step[a];
    }
    whole = warp_sum(whole);
    if (latest <= settled * whole) break;
  }
  UNROLLED(a, SPAN) if (WARP * a + lane < rank) steps[row * rank + own[a]] = step[a];
}
