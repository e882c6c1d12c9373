// A whole Tucker layer for one sample, whose time would otherwise be that of three launches.
//
// M x N inputs are reduced to A x B, mixed by the core to C x D, and expanded to P x Q. Every block
// makes the reduction for itself, and then some rows of the core's product. The last to finish
// expands them all, so no block waits for another.
//
// Macros: REAL, M, N, A, B, C, D, P, Q, and those of panels.cuh.

#include "../include/common.cuh"
#include "../include/barrier.cuh"
#include "panels.cuh"

struct Shared {
  Stage<M, N, A, B> first;
  Stage<C, D, P, Q> last;
  REAL reduced[A * B], offsets[P * Q];
};

constexpr int WARPS = BLOCK / WARP;
constexpr int LOADS = 192 / sizeof(REAL);  // that a lane has in flight

// `arrivals` is zero, and is left so.
extern "C" __global__ void __launch_bounds__(BLOCK, 1)
one_sample(const REAL* x, const REAL* core, const REAL* factor_0, const REAL* factor_1,
           const REAL* factor_2, const REAL* factor_3, const REAL* bias, REAL* out, REAL* mixed,
           unsigned* arrivals) {
  extern __shared__ Shared shared[];
  auto& [first, last, reduced, offsets] = shared[0];
  first.left.fetch<true>(factor_0, A);
  first.right.fetch<true>(factor_1, B);
  first.x.fetch<true>(x, N);
  first.multiply_left();
  // Any block may be the last, and these arrive during its other work.
  last.left.fetch<false>(factor_2, C);
  last.right.fetch<false>(factor_3, D);
  commit_copies();
  first.multiply_right(A, nullptr, reduced);
  __syncthreads();

  const int lane = threadIdx.x % WARP;
  for (int row = blockIdx.x * WARPS + threadIdx.x / WARP; row < C * D; row += gridDim.x * WARPS) {
    REAL sum = 0;
    for (int start = 0; start < A * B; start += LOADS * WARP) {
      REAL values[LOADS];
      const int mine = start + lane;
      UNROLLED(i, LOADS) values[i] = mine + i * WARP < A * B ? core[row * A * B + mine + i * WARP] : 0;
      UNROLLED(i, LOADS) if (mine + i * WARP < A * B) sum += values[i] * reduced[mine + i * WARP];
    }
    sum = warp_sum(sum);
    if (lane == 0) mixed[row] = sum;
  }
  await_copies<0>();
  __syncthreads();
  if (__syncthreads_and(threadIdx.x > 0 || take_turn(arrivals) < gridDim.x - 1)) return;

  if (threadIdx.x == 0) *arrivals = 0;
  last.x.fetch<true>(mixed, D);
  for (int i = threadIdx.x; bias && i < P * Q; i += BLOCK)
    copy_async<sizeof(REAL)>(offsets + i, bias + i, true);
  last.multiply_left();
  last.multiply_right(P, bias ? offsets : nullptr, out);
}
