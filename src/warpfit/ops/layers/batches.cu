// Many training steps in one launch. Blocks share out the tiles of each phase, then wait for one
// another, which is quicker than the gap between two kernels.
//
// The network is data, not code: one compilation serves every shape and activation.
//
// Macros: those of the includes; VARIANTS (the products, as `VARIANT(number, function)`);
// LOAD_COLUMNS; CACHED_PASSES (how many records fit in shared memory after SCRATCH_BYTES); and
// SPARSE (whether any pass reads sparse rows, so that other programs spend no registers on that).

#include "../include/common.cuh"
#include "../include/barrier.cuh"
#include "pass.cuh"
#include "product.cuh"
#include "finish.cuh"
#include "sparse.cuh"

// A warp copies LOAD_COLUMNS cells of one sample. No pass writes the source, so the loads come
// before the barrier. For a sparse one, `left` is the row of its absent cells, with no pitch.
__device__ void load(const Pass& pass, int tile, Barrier& barrier, const Sample* batch,
                     double key) {
  const int row = tile % pass.row_tiles * WARPS + threadIdx.x / WARP;
  const int first = tile / pass.row_tiles * LOAD_COLUMNS + threadIdx.x % WARP;
  const int columns = row < pass.rows ? pass.columns : 0;
  const REAL* const from = pass.left.at(columns ? Index(batch[row].row) : 0);
  REAL values[LOAD_COLUMNS / WARP];
  UNROLLED(i, LOAD_COLUMNS / WARP)
    values[i] = first + i * WARP < columns ? from[pass.function ? 0 : first + i * WARP] : 0;
  if (pass.function) UNROLLED(i, LOAD_COLUMNS / WARP) values[i] = values[i] == first + i * WARP;
  if (SPARSE && pass.right.cells && columns)
    overlay(values, *(const Entries*)pass.right.cells, Index(batch[row].row), first);
  Source(pass, key).add_to(values, unsigned(row) * pass.columns + first, WARP);
  REAL* const to = pass.out.at(row, first);
  barrier.wait();
  UNROLLED(i, LOAD_COLUMNS / WARP) if (first + i * WARP < columns) to[i * WARP] = values[i];
}

// A softmax that is wider than a tile: a warp turns one row of scores into their gradient.
__device__ REAL compare_rows(const Pass& pass, int tile, const Sample* batch) {
  const int row = tile * WARPS + threadIdx.x / WARP;
  if (row >= pass.rows) return 0;
  REAL *const scores = pass.out.at(row), loss = 0;
  const Normaliser softmax = normaliser(scores, pass.columns);
  const REAL share = batch[row].share;
  for (int i = threadIdx.x % WARP; i < pass.columns; i += WARP)
    scores[i] = share * residual(SOFTMAX, softmax.from(scores[i]), *pass.other.at(row, i), loss);
  return share * loss * pass.factor;
}

// Returns what the tile adds to the loss.
__device__ __forceinline__ REAL product(const Pass& pass, int number, REAL* scratch,
                                        Barrier& barrier, int step_number, const Step& step,
                                        const Sample* batch) {
  Tile tile;
#define VARIANT(variant, ...) \
  case variant: tile = __VA_ARGS__(pass, number, scratch, barrier); break;
  if (SPARSE && pass.sparse_rows) {
    tile = by_entries(pass, number, step_number, scratch, barrier);
  } else {
    switch (pass.variant) {
      VARIANTS
      default: __builtin_unreachable();
    }
  }
  switch (pass.kind) {
    case ACTIVATE: activate(pass, tile, scratch, step, batch); return 0;
    case DIFFERENTIATE: differentiate(pass, tile, scratch, step); return 0;
    case COMPARE: return compare(pass, tile, scratch, batch);
    default:
      constexpr int MOST = WIDE ? 2 : 4;
      if (tile.quads() < MOST * THREADS) return update<1>(pass, tile, scratch, step);
      return update<MOST>(pass, tile, scratch, step);
  }
}

// All blocks must be resident, and `arrivals` zero. Step -1 makes only the loads that are ahead.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
train(const Pass* passes, Index pass_count, const Sample* samples, Index batch_size,
      const Step* steps, Index step_count, unsigned* arrivals, double* losses) {
  extern __shared__ __align__(128) Quad shared[];
  REAL* const scratch = shared->at;
  // Each wait empties the first-level cache, so records in global memory would be far away.
  Pass* const cached = (Pass*)(scratch + SCRATCH_BYTES / sizeof(REAL));
  Barrier barrier = {arrivals};
  double loss = 0;
  for (int s = -1; s < int(step_count); ++s) {
    const Step step = steps[max(s, 0)];
    const Sample* const batch = samples + s * batch_size;
    for (int first = 0; first < int(pass_count); first += CACHED_PASSES) {
      const int count = min(int(pass_count) - first, CACHED_PASSES);
      if (s < 0 || count < int(pass_count)) {
        __syncthreads();
        for (int i = threadIdx.x; i < count * sizeof(Pass) / 8; i += THREADS)
          ((Index*)cached)[i] = ((const Index*)(passes + first))[i];
        __syncthreads();
      }
      for (int i = 0; i < count; ++i) {
        const Pass& pass = cached[i];
        const int kind = pass.kind, ahead = kind == LOAD && pass.option;
        const bool ends_phase = pass.ends_phase;
        const int tiles = unsigned(s + ahead) < unsigned(step_count) ? pass.tiles : 0;
        int tile = blockIdx.x - pass.first_block;
        for (tile += tile < 0 ? gridDim.x : 0; tile < tiles; tile += gridDim.x) {
          if (kind == LOAD) {
            load(pass, tile, barrier, batch + ahead * batch_size, steps[s + ahead].key);
          } else if (kind == COMPARE_ROWS) {
            barrier.wait();
            loss += step.count * compare_rows(pass, tile, batch);
          } else {
            loss += step.count * product(pass, tile, scratch, barrier, s, step, batch);
          }
        }
        if (s >= 0 && ends_phase) barrier.arrive();
      }
    }
    if (s < 0) barrier.arrive();
  }
  report(loss, (double*)scratch, losses);
}
