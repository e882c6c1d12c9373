// out[s] = left x[s] rightᵀ + bias, for many small x: both factors of one side of a Tucker layer.
//
// x[s] is M x N and out[s] is P x Q. A block keeps BAND rows of `left` and all of `right` in shared
// memory, and takes samples in turn. The half-way product never leaves it.
//
// Macros: REAL, M, N, P, Q, BAND, TALL (rows of a thread's tile), BLOCK (threads), PREFETCH, and
// TRANSPOSED (whether the factors are stored as M x P and N x Q).

#include "../include/common.cuh"
#include "../include/async_copy.cuh"

using Quad = AlignedVector<REAL, 4, 16>;

// Its rows are an odd number of quads apart, which spreads a column over the banks.
template <int ROWS, int COLUMNS>
struct Panel {
  static constexpr int QUADS = (COLUMNS + 3) / 4;
  Quad rows[ROWS][QUADS | 1];

  __device__ REAL& at(int row, int column) { return rows[row][column / 4].at[column % 4]; }

  // From memory in which either its rows or its columns are contiguous, and `pitch` apart.
  template <bool BY_ROWS>
  __device__ void fetch(const REAL* from, int pitch, int columns = COLUMNS) {
    constexpr int RUN = BY_ROWS ? COLUMNS : ROWS;
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < ROWS * COLUMNS; i += BLOCK) {
      const int line = i / RUN, along = i % RUN, column = BY_ROWS ? along : line;
      copy_async<sizeof(REAL)>(&at(BY_ROWS ? line : along, column), from + line * pitch + along,
                               column < columns);
    }
  }
};

// Gives `take` each row of each tile of aᵀb. The padding of b reaches only columns past the last.
template <int DEPTH, int COLUMNS, typename Take>
__device__ void multiply(Panel<DEPTH, BAND>& a, Panel<DEPTH, COLUMNS>& b, Take take) {
  constexpr int QUADS = Panel<DEPTH, COLUMNS>::QUADS;
  for (unsigned tile = threadIdx.x; tile < BAND / TALL * QUADS; tile += BLOCK) {
    const int row = tile / QUADS * TALL, quad = tile % QUADS;
    Quad sums[TALL] = {};
#pragma unroll 16
    for (int k = 0; k < DEPTH; ++k) {
      const Quad across = b.rows[k][quad];
      const Quad down = TALL == 4 ? a.rows[k][row / 4] : Quad{a.at(k, row)};
      UNROLLED(i, TALL) UNROLLED(j, 4) sums[i].at[j] += down.at[i] * across.at[j];
    }
    UNROLLED(i, TALL) take(row + i, 4 * quad, sums[i]);
  }
}

struct Stage {
  Panel<M, BAND> left;
  Panel<N, Q> right;
  Panel<M, N> x;
  Panel<N, BAND> half_way;
};

// Grid (blocks that share the samples, bands).
extern "C" __global__ void __launch_bounds__(BLOCK)
kron_matmul(const REAL* __restrict__ x, const REAL* __restrict__ left,
            const REAL* __restrict__ right, const REAL* __restrict__ bias, REAL* __restrict__ out,
            Index count) {
  extern __shared__ Stage stages[];
  Stage& stage = stages[0];
  const int first = blockIdx.y * BAND;
  stage.left.fetch<TRANSPOSED>(left + first * (TRANSPOSED ? 1 : M), TRANSPOSED ? P : M, P - first);
  stage.right.fetch<TRANSPOSED>(right, TRANSPOSED ? Q : N);
  stage.x.fetch<true>(x + Index(blockIdx.x) * M * N, N);

  for (Index sample = blockIdx.x; sample < count; sample += gridDim.x) {
    commit_copies();
    await_copies<0>();
    __syncthreads();
    multiply(stage.left, stage.x, [&](int row, int column, Quad sums) {
      UNROLLED(j, 4) if (column + j < N) stage.half_way.at(column + j, row) = sums.at[j];
    });
    __syncthreads();

    // The next sample arrives during the second product.
    if (sample + gridDim.x < count) stage.x.fetch<true>(x + (sample + gridDim.x) * M * N, N);
    multiply(stage.half_way, stage.right, [&](int row, int column, Quad sums) {
      if (first + row >= P) return;
      const int place = (first + row) * Q + column;
      REAL* const target = out + sample * P * Q + place;
      UNROLLED(j, 4) if (bias && column + j < Q) sums.at[j] += bias[place + j];
      if constexpr (Q % 4 == 0) *(Quad*)target = sums;
      else UNROLLED(j, 4) if (column + j < Q) target[j] = sums.at[j];
    });
  }
}
