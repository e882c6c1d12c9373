// out[s] = left x[s] rightᵀ + bias, for many small x: both factors of one side of a Tucker layer.
//
// x[s] is M x N and out[s] is P x Q. A block keeps BAND rows of `left` and all of `right` in shared
// memory, and takes samples in turn. The half-way product never leaves it.
//
// Macros: REAL, M, N, P, Q, BAND, TALL (rows of a thread's tile), BLOCK (threads), PREFETCH, and
// TRANSPOSED (whether the factors are stored as M x P and N x Q).

#include "../include/common.cuh"
#include "panels.cuh"

using Shared = Stage<M, N, BAND, Q>;

// Grid (blocks that share the samples, bands).
extern "C" __global__ void __launch_bounds__(BLOCK)
kron_matmul(const REAL* __restrict__ x, const REAL* __restrict__ left,
            const REAL* __restrict__ right, const REAL* __restrict__ bias, REAL* __restrict__ out,
            Index count) {
  extern __shared__ Shared stages[];
  auto& stage = stages[0];
  const int first = blockIdx.y * BAND;
  stage.left.fetch<TRANSPOSED>(left + first * (TRANSPOSED ? 1 : M), TRANSPOSED ? P : M, P - first);
  stage.right.fetch<TRANSPOSED>(right, TRANSPOSED ? Q : N);
  stage.x.fetch<true>(x + Index(blockIdx.x) * M * N, N);

  for (Index sample = blockIdx.x; sample < count; sample += gridDim.x) {
    stage.multiply_left();
    // The next sample arrives during the second product.
    if (sample + gridDim.x < count) stage.x.fetch<true>(x + (sample + gridDim.x) * M * N, N);
    stage.multiply_right(P - first, bias ? bias + first * Q : nullptr, out + (sample * P + first) * Q);
  }
}
