// A block takes one piece of a run of one model, and has TILE of its rows in shared memory at a
// time. Macros: REAL and TILE.

#include "../include/common.cuh"

constexpr int PITCH = TILE + 1;  // the spare cell spreads a column over the banks

struct Piece {
  Index run, first, stop;
};

// Between barriers. Returns the number of rows.
__device__ int stage(const REAL* z, int rank, Index rows, Index first, Index stop, double* tile) {
  const int count = min(stop - first, Index(TILE));
  __syncthreads();
#pragma unroll 8
  for (int cell = threadIdx.x; cell < rank * TILE; cell += blockDim.x) {
    const int r = cell / TILE, row = cell % TILE;
    tile[r * PITCH + row] = z[r * rows + first + min(row, count - 1)];
  }
  __syncthreads();
  return count;
}

// `out` is (models, pieces, rank, rank). A thread sums an entry and its mirror image.
extern "C" __global__ void __launch_bounds__(256)
grams(const REAL* __restrict__ z, const Piece* __restrict__ pieces, double* __restrict__ out,
      Index rank, Index rows, Index piece_count, Index runs) {
  extern __shared__ double tile[];
  const Piece piece = pieces[blockIdx.x % piece_count];
  const int n = rank;
  z += blockIdx.x / piece_count * rank * rows, out += blockIdx.x * rank * rank;
  for (Index first = piece.first; first < piece.stop; first += TILE) {
    const int count = stage(z, n, rows, first, piece.stop, tile);
    // Going round from the diagonal by up to half of the rank reaches every pair.
    for (int pair = threadIdx.x; pair < n * (n / 2 + 1); pair += blockDim.x) {
      const int r = pair % n, gap = pair / n, s = (r + gap) % n;
      if (2 * gap == n && r > s) continue;
      double sum = 0;
#pragma unroll 8
      for (int row = 0; row < count; ++row) sum += tile[r * PITCH + row] * tile[s * PITCH + row];
      out[r * n + s] = out[s * n + r] = sum + (first > piece.first ? out[r * n + s] : 0);
    }
  }
}

extern "C" __global__ void
add_pieces(const double* __restrict__ parts, const Index* __restrict__ firsts,
           double* __restrict__ out, Index total, Index cells, Index piece_count, Index runs) {
  const Index place = Index(blockIdx.x) * blockDim.x + threadIdx.x, run = place / cells % runs;
  if (place >= total) return;
  parts += place / cells / runs * piece_count * cells + place % cells;
  double sum = 0;
#pragma unroll 8
  for (Index piece = firsts[run]; piece < firsts[run + 1]; ++piece) sum += parts[piece * cells];
  out[place] = sum;
}

// A thread takes four columns of a row at once.
extern "C" __global__ void __launch_bounds__(256)
products(const REAL* __restrict__ z, const Piece* __restrict__ pieces,
         const double* __restrict__ matrices, REAL* __restrict__ out, Index rank, Index rows,
         Index piece_count, Index runs) {
  extern __shared__ double tile[];
  const Piece piece = pieces[blockIdx.x % piece_count];
  const Index model = blockIdx.x / piece_count;
  const int n = rank;
  z += model * rank * rows, out += model * rank * rows;
  matrices += (model * runs + piece.run) * rank * rank;
  for (Index first = piece.first; first < piece.stop; first += TILE) {
    const int count = stage(z, n, rows, first, piece.stop, tile);
    for (int job = threadIdx.x; job < (n + 3) / 4 * TILE; job += blockDim.x) {
      const int r = job / TILE * 4, row = job % TILE;
      if (row >= count) continue;
      double sums[4] = {};
#pragma unroll 4
      for (int s = 0; s < n; ++s)
        UNROLLED(j, 4) sums[j] += tile[s * PITCH + row] * matrices[s * n + min(r + j, n - 1)];
      UNROLLED(j, 4) if (r + j < n) out[(r + j) * rows + first + row] = sums[j];
    }
  }
}
