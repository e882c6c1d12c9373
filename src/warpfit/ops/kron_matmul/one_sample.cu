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

union Shared {
  struct {
    Stage<M, N, A, B> stage;
    REAL reduced[A * B];
  } first;
  Stage<C, D, P, Q> last;
};

// `arrivals` is zero, and is left so.
extern "C" __global__ void __launch_bounds__(BLOCK)
one_sample(const REAL* x, const REAL* core, const REAL* factor_0, const REAL* factor_1,
           const REAL* factor_2, const REAL* factor_3, const REAL* bias, REAL* out, REAL* mixed,
           unsigned* arrivals) {
  extern __shared__ Shared shared[];
  auto& stage = shared[0].first.stage;
  REAL* const reduced = shared[0].first.reduced;
  stage.left.fetch<true>(factor_0, A);
  stage.right.fetch<true>(factor_1, B);
  stage.x.fetch<true>(x, N);
  stage.multiply_left();
  stage.multiply_right(A, nullptr, reduced);
  __syncthreads();

  constexpr int WARPS = BLOCK / WARP;
  const int lane = threadIdx.x % WARP;
  for (int row = blockIdx.x * WARPS + threadIdx.x / WARP; row < C * D; row += gridDim.x * WARPS) {
    REAL sum = 0;
#pragma unroll 24
    for (int i = lane; i < A * B; i += WARP) sum += core[row * (A * B) + i] * reduced[i];
    sum = warp_sum(sum);
    if (lane == 0) mixed[row] = sum;
  }
  __syncthreads();
  if (__syncthreads_and(threadIdx.x > 0 || take_turn(arrivals) < gridDim.x - 1)) return;

  if (threadIdx.x == 0) *arrivals = 0;
  auto& last = shared[0].last;
  last.left.fetch<false>(factor_2, C);
  last.right.fetch<false>(factor_3, D);
  for (int i = threadIdx.x; i < C * D; i += BLOCK) last.x.at(i / D, i % D) = mixed[i];
  last.multiply_left();
  last.multiply_right(P, bias, out);
}
