// A warp for each row. Lane l holds the components l, l + 32, ..., SPAN of them.

#define EACH(a) _Pragma("unroll") for (int a = 0; a < SPAN; ++a)

extern "C" __global__ void __launch_bounds__(32 * WARPS)
nnls(const double* __restrict__ normals, const double* __restrict__ slopes,
     const double* __restrict__ current, const double* __restrict__ inverses,
     double* __restrict__ steps, long long rows, long long rows_per_normal, long long rank,
     long long passes, double settled) {
  const long long row = 1LL * blockIdx.x * WARPS + threadIdx.x / 32;
  if (row >= rows) return;
  const int lane = threadIdx.x % 32;
  const long long problem = row / rows_per_normal;
  const double* const normal = normals + problem * rank * rank;
  int own[SPAN];  // lanes past the rank repeat its last component, and never move
  double slope[SPAN], least[SPAN], inverse[SPAN], step[SPAN] = {};
  EACH(a) {
    own[a] = min(32 * a + lane, int(rank) - 1);
    slope[a] = slopes[row * rank + own[a]], least[a] = -current[row * rank + own[a]];
    inverse[a] = inverses[problem * rank + own[a]];
  }

  for (long long pass = 0; pass < passes; ++pass) {
    double latest = 0, whole = 0;
    EACH(a) {
#pragma unroll(SPAN <= 2 ? 4 : 1)
      for (int k = 32 * a; k < min(32 * a + 32, int(rank)); ++k) {
        const double moved = fmax(step[a] + slope[a] * inverse[a], least[a]);
        const double change = __shfl_sync(0xffffffff, moved - step[a], k % 32);
        if (lane == k % 32) step[a] = moved;
        EACH(b) slope[b] -= change * normal[k * rank + own[b]];
        latest += change * change;
      }
      whole += step[a] * step[a];
    }
    for (int gap = 16; gap; gap /= 2) whole += __shfl_xor_sync(0xffffffff, whole, gap);
    if (latest <= settled * whole) break;
  }
  EACH(a) if (32 * a + lane < rank) steps[row * rank + own[a]] = step[a];
}
