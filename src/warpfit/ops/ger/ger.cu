// a += alpha outer(across, along), for a matrix stored as lines. Threads take its vectors in
// order, across the ends of lines, so tall, wide and square matrices fill the warps alike.
//
// Macros: REAL, COUNTER (a type that can count the vectors; 32-bit division is much cheaper),
// VECTOR (elements a load), THREADS and UNROLL (vectors a thread).

#include "../include/common.cuh"

using Vector = AlignedVector<REAL, VECTOR>;

extern "C" __global__ void __launch_bounds__(THREADS)
ger(REAL* a, const REAL* __restrict__ across, const Vector* __restrict__ along, double alpha,
    Index total, Index vectors, Index stride, Index step) {
  const COUNTER first = COUNTER(blockIdx.x) * THREADS * UNROLL + threadIdx.x;
  Vector *targets[UNROLL], values[UNROLL];
  // All loads come before any store, so that they are in flight together.
  UNROLLED(u, UNROLL) if (first + u * THREADS < total) {
    const COUNTER place = first + u * THREADS;
    const COUNTER line = place / COUNTER(vectors), v = place % COUNTER(vectors);
    targets[u] = (Vector*)(a + line * stride + v * (VECTOR > 1 ? VECTOR : step));
    values[u] = *targets[u];
    const REAL weight = REAL(alpha) * across[line];
    const Vector terms = along[v];
    UNROLLED(i, VECTOR) values[u].at[i] += weight * terms.at[i];
  }
  UNROLLED(u, UNROLL) if (first + u * THREADS < total) *targets[u] = values[u];
}
