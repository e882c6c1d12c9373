// Many training steps in one launch. Blocks share out the tiles of each phase, then wait for one
// another, which is quicker than the gap between two kernels.
//
// The network is data, not code: one compilation serves every shape and activation.
//
// Macros: those of the includes; RULE; VARIANTS (the products, as `VARIANT(number, arguments)`);
// LOAD_COLUMNS; and CACHED_PASSES (how many records fit in shared memory after ROOM).

#include "pass.cuh"
#include "product.cuh"
#include "finish.cuh"

// A warp copies LOAD_COLUMNS cells of one sample.
__device__ void load(const Pass pass, int tile, const Sample* batch, double key) {
  const int row = tile % pass.row_tiles * WARPS + threadIdx.x / WARP;
  const int first = tile / pass.row_tiles * LOAD_COLUMNS + threadIdx.x % WARP;
  if (row >= pass.rows) return;
  const REAL* const from = pass.left.at(Index(batch[row].row));
  REAL values[LOAD_COLUMNS / WARP];
  UNROLLED(i, LOAD_COLUMNS / WARP) {
    const int column = first + i * WARP;
    values[i] = column < pass.columns ? from[pass.function ? 0 : column] : 0;
  }
  const Source source(pass, key);
  UNROLLED(i, LOAD_COLUMNS / WARP) {
    const int column = first + i * WARP;
    const REAL value = pass.function ? values[i] == column : values[i];
    if (column < pass.columns)
      *pass.out.at(row, column) = source.with_noise(value, unsigned(row) * pass.columns + column);
  }
}

// A softmax that is wider than a tile: a warp turns one row of scores into their gradient.
__device__ REAL compare_rows(const Pass pass, int tile, const Sample* batch) {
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
__device__ __forceinline__ REAL product(const Pass& pass, int number, REAL* room, const Step& step,
                                        const Sample* batch) {
  Tile tile;
#define VARIANT(variant, ...) \
  case variant: tile = multiply<__VA_ARGS__>(pass, number, room); break;
  switch (pass.variant) { VARIANTS }
  switch (pass.kind) {
    case ACTIVATE: activate(pass, tile, room, step, batch); return 0;
    case DIFFERENTIATE: differentiate(pass, tile, room, step); return 0;
    case COMPARE: return compare(pass, tile, room, batch);
    default: return update<RULE>(pass, tile, room, step);
  }
}

// `arrivals` only grows, and may wrap.
__device__ void await_all_blocks(unsigned* arrivals, unsigned& due) {
  __syncthreads();
  if (gridDim.x == 1) return;
  due += gridDim.x;
  if (threadIdx.x == 0) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" :: "l"(arrivals) : "memory");
    unsigned seen;
    do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
    while (int(seen - due) < 0);
  }
  __syncthreads();
}

// All blocks must be resident, and `arrivals` zero. Step -1 makes only the loads that are ahead.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
train(const Pass* passes, Index pass_count, const Sample* samples, Index batch_size,
      const Step* steps, Index step_count, unsigned* arrivals, double* losses) {
  extern __shared__ Quad shared[];
  REAL* const room = shared->at;
  // Each wait empties the first-level cache, so the records would be far away.
  if (pass_count <= CACHED_PASSES) {
    Index* const cached = (Index*)(room + ROOM / sizeof(REAL));
    for (int i = threadIdx.x; i < pass_count * sizeof(Pass) / 8; i += THREADS)
      cached[i] = ((const Index*)passes)[i];
    passes = (const Pass*)cached;
    __syncthreads();
  }

  double loss = 0;
  unsigned due = 0;
  for (int s = -1; s < step_count; ++s) {
    const Step step = steps[max(s, 0)];
    const Sample* const batch = samples + s * batch_size;
    for (const Pass* pass = passes; pass < passes + pass_count; ++pass) {
      const int kind = pass->kind, ahead = kind == LOAD && pass->option;
      const int tiles = s + ahead >= 0 && s + ahead < step_count ? pass->tiles : 0;
      int tile = blockIdx.x - pass->first_block;
      for (tile += tile < 0 ? gridDim.x : 0; tile < tiles; tile += gridDim.x) {
        if (kind == LOAD) {
          load(*pass, tile, batch + ahead * batch_size, steps[s + ahead].key);
        } else if (kind == COMPARE_ROWS) {
          loss += step.count * compare_rows(*pass, tile, batch);
        } else {
          __syncthreads();  // the last tile's sums have been used
          loss += step.count * product(*pass, tile, room, step, batch);
        }
      }
      if (s >= 0 ? pass->ends_phase : pass + 1 == passes + pass_count) await_all_blocks(arrivals, due);
    }
  }
  report(loss, (double*)room, losses);
}
