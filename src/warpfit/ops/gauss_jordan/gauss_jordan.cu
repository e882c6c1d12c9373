// Symmetric Gauss-Jordan elimination, with a launch for each PANEL of pivots.
//
// A block takes one tile of the matrix, with the panel's own tile and the two that join them. That
// is all that the tile's entries depend on, so blocks never wait for each other, and the arithmetic
// is that of one pivot at a time. With the pivot p replaced by p - 1 in its row and column, one
// rank-1 update serves every entry, and the result is 2I minus the inverse.
//
// Macros: SIDE (a block is SIDE x SIDE threads) and PANEL.

#include "../include/common.cuh"

constexpr int HALF = PANEL / SIDE, SPAN = 2 * HALF;  // a thread's rows: the panel's, then the tile's

// Grid (matrices, tiles down, tiles across). The first panel reads `matrices`, scaled to a unit
// diagonal, and the others `source`. The last leaves the inverse in `target`. A `root` gets the
// inverse of the Cholesky factor, each of whose rows is a pivot's row when its turn comes.
extern "C" __global__ void __launch_bounds__(SIDE * SIDE, 2)
eliminate(const double* __restrict__ matrices, const double* __restrict__ shifts,
          const double* __restrict__ source, double* __restrict__ target, double* __restrict__ root,
          Index shift_stride, Index size, Index panel) {
  const int x = threadIdx.x, y = threadIdx.y, n = size, first = panel * PANEL;
  const Index offset = blockIdx.x * size * size;
  const double shift = shifts[blockIdx.x * shift_stride];
  matrices += offset, source += offset, target += offset;
  const auto place = [&](int tile, int local) {
    return local < PANEL ? first + local : tile * PANEL + local - PANEL;
  };
  const auto row = [&](int a) { return place(blockIdx.y, y + SIDE * a); };
  const auto column = [&](int b) { return place(blockIdx.z, x + SIDE * b); };

  __shared__ double scales[2][2 * PANEL];  // of the rows, and of the columns
  if (const int thread = y * SIDE + x; thread < 4 * PANEL) {
    const int side = thread / (2 * PANEL), local = thread % (2 * PANEL);
    const Index i = min(place(side ? blockIdx.z : blockIdx.y, local), n - 1);
    scales[side][local] = rsqrt(matrices[i * (size + 1)] + shift);
  }
  double entry[SPAN][SPAN];
  UNROLLED(a, SPAN) UNROLLED(b, SPAN)
    entry[a][b] = (panel ? source : matrices)[min(row(a), n - 1) * size + min(column(b), n - 1)];
  __syncthreads();
  const auto scale = [&](int a, int b) { return scales[0][y + SIDE * a] * scales[1][x + SIDE * b]; };
  if (panel == 0) UNROLLED(a, SPAN) UNROLLED(b, SPAN)
    entry[a][b] = (entry[a][b] + (row(a) == column(b) ? shift : 0)) * scale(a, b);

  // Two buffers make one barrier a pivot enough. Entries beyond the matrix never reach the others.
  __shared__ double pivot_rows[2][2 * PANEL], pivot_columns[2][2 * PANEL];
  UNROLLED(band, HALF) {
    for (int lane = 0; lane < SIDE && first + SIDE * band + lane < n; ++lane) {
      const int pivot = first + SIDE * band + lane;
      double *const across = pivot_rows[lane % 2], *const down = pivot_columns[lane % 2];
      if (y == lane) UNROLLED(b, SPAN) across[x + SIDE * b] = entry[band][b] - (column(b) == pivot);
      if (x == lane) UNROLLED(a, SPAN) down[y + SIDE * a] = entry[a][band] - (row(a) == pivot);
      __syncthreads();
      const double reciprocal = __drcp_rn(across[SIDE * band + lane] + 1);
      if (root && blockIdx.y == 0 && y == lane) UNROLLED(b, HALF) {
        const int j = column(HALF + b);
        const double value = j < pivot ? -entry[band][HALF + b] : j == pivot;
        if (j < n)
          root[offset + pivot * size + j] = value * sqrt(reciprocal) * scales[1][PANEL + x + SIDE * b];
      }
      UNROLLED(a, SPAN) {
        const double left = down[y + SIDE * a] * reciprocal;
        UNROLLED(b, SPAN) entry[a][b] -= left * across[x + SIDE * b];
      }
    }
  }

  UNROLLED(i, HALF) UNROLLED(j, HALF) {
    const int a = HALF + i, b = HALF + j;
    const double inverse = ((row(a) == column(b) ? 2 : 0) - entry[a][b]) * scale(a, b);
    if (row(a) < n && column(b) < n)
      target[row(a) * size + column(b)] = first + PANEL < n ? entry[a][b] : inverse;
  }
}
