// Small matrices in shared memory, and `left x rightᵀ` of them.
// Macros: REAL, TALL (rows of a thread's tile), BLOCK (threads) and PREFETCH.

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

// Gives `take` each row of each tile of aᵀb. Padding reaches only rows and columns past the last.
template <int DEPTH, int ROWS, int COLUMNS, typename Take>
__device__ void multiply(Panel<DEPTH, ROWS>& a, Panel<DEPTH, COLUMNS>& b, Take take) {
  constexpr int QUADS = Panel<DEPTH, COLUMNS>::QUADS;
  for (unsigned tile = threadIdx.x; tile < (ROWS + TALL - 1) / TALL * QUADS; tile += BLOCK) {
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

// x is DEPTH x WIDTH, and the result is ROWS x COLUMNS. Both factors lie transposed.
template <int DEPTH, int WIDTH, int ROWS, int COLUMNS>
struct Stage {
  Panel<DEPTH, ROWS> left;
  Panel<WIDTH, COLUMNS> right;
  Panel<DEPTH, WIDTH> x;
  Panel<WIDTH, ROWS> half_way;

  // It waits for the copies. Afterwards x is free.
  __device__ void multiply_left() {
    commit_copies();
    await_copies<0>();
    __syncthreads();
    multiply(left, x, [&](int row, int column, Quad sums) {
      UNROLLED(j, 4) if (column + j < WIDTH) half_way.at(column + j, row) = sums.at[j];
    });
    __syncthreads();
  }

  // Into `rows` rows of `out`.
  __device__ void multiply_right(int rows, const REAL* bias, REAL* out) {
    multiply(half_way, right, [&](int row, int column, Quad sums) {
      if (row >= rows) return;
      const int place = row * COLUMNS + column;
      UNROLLED(j, 4) if (bias && column + j < COLUMNS) sums.at[j] += bias[place + j];
      if constexpr (COLUMNS % 4 == 0) *(Quad*)(out + place) = sums;
      else UNROLLED(j, 4) if (column + j < COLUMNS) out[place + j] = sums.at[j];
    });
  }
};
