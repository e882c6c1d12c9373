// A sparse matrix times a thin dense one. The time goes into fetching a row of the dense matrix
// for each entry. So the columns are cut into panels whose dense rows fit in shared memory
// (STAGED), and a block works within one panel.
//
// A warp takes one row's entries in that panel, 32 at a time, and a group of LANES takes an entry.
// A lane holds SPAN vectors of the dense row. TERM says what stands for an entry: `plain`, its
// `quotient` by the model, or its part of the Kullback-Leibler `loss`, which is only added up.

#include "../include/common.cuh"
#include "../include/divergence.cuh"

constexpr int WARPS = THREADS / WARP, GROUPS = WARP / LANES;
constexpr int WIDTH = 16 / sizeof(REAL);
constexpr int BATCH = SPAN > 1 ? 1 : LANES < 4 ? LANES : 4;  // entries in flight for a group

using Vector = AlignedVector<REAL, WIDTH>;
struct Entry {
  unsigned column;  // within the panel
  REAL value;
};
using Row = Vector[SPAN];

__device__ REAL term(REAL x, const Row& own, const Row& other) {
  if constexpr (TERM == plain) return x;
  REAL model = 0;
  UNROLLED(s, SPAN) UNROLLED(j, WIDTH) model += own[s].at[j] * other[s].at[j];
  return entry_term<TERM>(x, warp_sum(model, LANES));
}

// Grid (runs of `turns` rows for each warp, panels, models). `starts` is (panels + 1, rows), the
// factors are (models, size, vectors), and `out` is (models, panels, rows, vectors or 1).
extern "C" __global__ void __launch_bounds__(THREADS, 1)
spmm(const INDEX* __restrict__ starts, const INDEX* __restrict__ columns,
     const REAL* __restrict__ values, const Vector* __restrict__ factor,
     const Vector* __restrict__ others, Vector* __restrict__ out, Index rows, Index depth,
     Index panel_width, Index turns, double scale) {
  const int lane = threadIdx.x % WARP, member = lane % LANES, group = lane / LANES;
  const Index first_row = Index(blockIdx.x) * WARPS * turns + threadIdx.x / WARP;
  const Index first_column = blockIdx.y * panel_width;
  others += (blockIdx.z * depth + first_column) * VECTORS;
  factor += blockIdx.z * rows * VECTORS;
  out += (Index(blockIdx.z) * gridDim.y + blockIdx.y) * rows * (TERM == loss ? 1 : VECTORS);

  // Lane i knows where the warp's i-th row lies.
  const Index known = first_row + lane * WARPS;
  starts += blockIdx.y * rows + known;
  const bool wanted = lane < turns && known < rows;
  const INDEX start = wanted ? starts[0] : 0, length = wanted ? starts[rows] - start : 0;
  INDEX place, left;
  const auto seek = [&](int turn) {
    place = __shfl_sync(FULL_MASK, start, turn % WARP);
    left = __shfl_sync(FULL_MASK, length, turn % WARP);
  };
  const auto load = [&]() -> Entry {
    if (lane >= left) return {};
    return {unsigned(__ldcs(columns + place + lane) - first_column), __ldcs(values + place + lane)};
  };
  seek(0);
  Entry next = load();

#if STAGED
  extern __shared__ Vector panel[];
  const int cells = min(panel_width, depth - first_column) * VECTORS;
#pragma unroll 4
  for (int i = threadIdx.x; i < cells; i += THREADS) panel[i] = others[i];
  __syncthreads();
#else
  const Vector* const panel = others;
#endif

  for (int turn = 0; turn < turns && first_row + turn * WARPS < rows; ++turn) {
    const Index row = first_row + turn * WARPS;
    Row own = {}, sums = {};
    double totals[SPAN][WIDTH] = {};  // a wide panel may hold a very long row
    UNROLLED(s, TERM == plain ? 0 : SPAN)
      if (s * LANES + member < VECTORS) own[s] = factor[row * VECTORS + s * LANES + member];

    for (bool more = true; more;) {
      // The next entries load while these are used, even if they begin another row.
      const Entry entries = {next.column, next.value * REAL(scale)};
      const int count = min(left, (INDEX)WARP);
      more = left > WARP;
      if (more) place += WARP, left -= WARP;
      else seek(turn + 1);
      next = load();

#pragma unroll(LANES <= 8 ? 2 : 1)
      for (int first = 0; first < WARP; first += BATCH * GROUPS) {
        if (first >= count) break;
        UNROLLED(u, BATCH) {
          const int source = first + u * GROUPS + group;
          const unsigned column = __shfl_sync(FULL_MASK, entries.column, source);
          const Vector* const dense = panel + (STAGED ? column * VECTORS : Index(column) * VECTORS);
          Row other;
          UNROLLED(s, SPAN) other[s] = dense[min(s * LANES + member, VECTORS - 1)];
          const REAL weight = term(__shfl_sync(FULL_MASK, entries.value, source), own, other);
          if constexpr (TERM == loss) sums[0].at[0] += weight;
          else UNROLLED(s, SPAN) UNROLLED(j, WIDTH) sums[s].at[j] += weight * other[s].at[j];
        }
      }
      UNROLLED(s, STAGED || WIDTH == 2 ? 0 : SPAN) UNROLLED(j, WIDTH)
        totals[s][j] += sums[s].at[j], sums[s].at[j] = more ? 0 : totals[s][j];
    }

    UNROLLED(s, TERM == loss ? 1 : SPAN) {
#pragma unroll
      for (int gap = LANES; gap < WARP; gap *= 2) UNROLLED(j, TERM == loss ? 1 : WIDTH)
        sums[s].at[j] += __shfl_xor_sync(FULL_MASK, sums[s].at[j], gap);
      const int vectors = TERM == loss ? 1 : VECTORS;
      if (group == 0 && s * LANES + member < vectors)
        out[row * vectors + s * LANES + member] = sums[s];
    }
  }
}
