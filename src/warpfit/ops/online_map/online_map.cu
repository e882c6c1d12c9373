// Kohonen's rule in one launch. A warp owns some units, which stay in its cache. One pass over a
// unit pulls it to the last sample and measures it against the next, so a sample costs one
// barrier of the grid.
//
// Macros: REAL, WARPS.

#include "../include/common.cuh"
#include "../include/barrier.cuh"

using Key = unsigned long long;  // a squared distance as a float, then the unit

// `winners` has a key for each sample, with all bits set at first.
extern "C" __global__ void __launch_bounds__(WARPS * WARP, 1)
online_map(REAL* __restrict__ units, const REAL* __restrict__ places, const REAL* __restrict__ x,
           const REAL* __restrict__ schedule, Key* winners, unsigned* arrivals, Index count,
           Index samples, Index depth) {
  __shared__ Key keys[WARPS];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  Barrier barrier{arrivals};
  for (Index next = 0; next <= samples; ++next) {
    const Index last = max(next - 1, 0ll);
    const REAL *behind = x + last * depth, *ahead = x + min(next, samples - 1) * depth;
    const REAL rate = next > 0 ? schedule[2 * last] : 0, sharpness = schedule[2 * last + 1];
    barrier.wait();
    const unsigned winner = next > 0 ? unsigned(__ldcg(winners + last)) : 0;
    Key best = ~0ull;
    for (Index unit = blockIdx.x * WARPS + warp; unit < count; unit += gridDim.x * WARPS) {
      const REAL down = places[2 * unit] - places[2 * winner];
      const REAL across = places[2 * unit + 1] - places[2 * winner + 1];
      const REAL pull = rate * exp(-sharpness * (down * down + across * across));
      REAL* const weights = units + unit * depth;
      REAL square = 0;
#pragma unroll 4
      for (Index k = lane; k < depth; k += WARP) {
        const REAL moved = weights[k] + pull * (behind[k] - weights[k]);
        weights[k] = moved;
        square += (ahead[k] - moved) * (ahead[k] - moved);
      }
      square = warp_sum(square);
      best = min(best, Key(__float_as_uint(square)) << 32 | unit);
    }
    if (next == samples) break;
    if (lane == 0) keys[warp] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
      for (int other = 1; other < WARPS; ++other) best = min(best, keys[other]);
      atomicMin(winners + next, best);
    }
    barrier.arrive();
  }
}
