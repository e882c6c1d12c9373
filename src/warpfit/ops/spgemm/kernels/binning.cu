// Sort rows into the bins of a pass: `tally` counts them, and `place` lists them. Each block takes
// the same stretch of rows in both, so neighbours stay together and share rows of b in the cache.
// Before the numeric pass they also sum the rows' lengths into pointers.

#include "../../include/common.cuh"
#include "problem.cuh"
#include "prefix.cuh"

// The most that a row in a bin may have. `bytes` are those of a bitmap with its sums.
struct Limits {
  long long entries, products, outputs, span, bytes;
};

constexpr int NO_BIN = -1;

// The first bin that suits a row. The last suits all.
__device__ int bin_of(const Problem& p, long long i, int& outputs) {
  constexpr Limits limits[] = {LIMITS};
  constexpr int LAST = sizeof(limits) / sizeof(Limits) - 1;
  const Row row = p.rows[i];
  const InIndex entries = p.a_pointers[i + 1] - p.a_pointers[i];
  outputs = p.c_pointers[i + 1] - (p.summed ? p.c_pointers[i] : 0);
  if (row.first == NO_COLUMN || (!NUMERIC && outputs)) return NO_BIN;
  if (row.products == MANY_PRODUCTS && p.header->heavy_rows <= p.most_set_aside) return NO_BIN;
  const int span = row.last - row.first + 1, most = NUMERIC ? outputs : min(row.products, span);
  const long long bytes =
      1LL * WORD_BYTES * bitmap_words(row.first, row.last) + 1LL * OUTPUT_BYTES * outputs;
  UNROLLED(bin, LAST)
    if (entries <= limits[bin].entries && row.products <= limits[bin].products &&
        most <= limits[bin].outputs && span <= limits[bin].span && bytes <= limits[bin].bytes)
      return bin;
  return LAST;
}

// A row's turn in its bin. A warp counts in registers, and adds once for each of its bins.
__device__ int take_turn(int* counters, int bin) {
  const LaneMask alike = __match_any_sync(FULL_MASK, bin);
  const int ahead = count_lanes(alike & lanes_below(threadIdx.x % WARP));
  const int turn = bin != NO_BIN && ahead == 0 ? atomicAdd(counters + bin, count_lanes(alike)) : 0;
  return __shfl_sync(FULL_MASK, turn, first_lane(alike)) + ahead;
}

// Calls visit(row, bin, outputs) on every thread alike. Past the stretch, `row` is -1.
template <class Visit>
__device__ void each_row(const Problem& p, Visit visit) {
  const long long top = blockIdx.x * p.rows_per_stretch;
  const long long stop = min(top + p.rows_per_stretch, p.count);
  for (long long i = top + threadIdx.x; i - threadIdx.x < stop; i += THREADS) {
    int outputs = 0;
    const int bin = i < stop ? bin_of(p, i, outputs) : NO_BIN;
    visit(i < stop ? i : -1, bin, min(outputs, int(p.top_k)));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
tally(const Problem p) {
  __shared__ int sizes[MOST_BINS];
  if (p.failed()) return;
  const int t = threadIdx.x;
  if (t < MOST_BINS) sizes[t] = 0;
  __syncthreads();
  Count own = 0, total = 0;
  each_row(p, [&](long long, int bin, int outputs) {
    own += outputs;
    take_turn(sizes, bin);
  });
  __syncthreads();
  if (NUMERIC) sum_up_to_thread(own, total);
  Stretch& stretch = p.stretches[blockIdx.x];
  if (t < MOST_BINS) stretch.turns[t] = sizes[t] ? atomicAdd(p.bins().sizes + t, sizes[t]) : 0;
  if (NUMERIC && t == 0) atomicAdd(&p.header->outputs, stretch.outputs = total);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
place(const Problem p) {
  static_assert(MOST_BINS <= WARP, "a warp sums the sizes of the bins");
  __shared__ int turns[WARP], starts[WARP];
  if (p.failed()) return;
  const int t = threadIdx.x;
  if (t < WARP) {
    const int bin = min(t, MOST_BINS - 1), size = p.bins().sizes[bin];
    starts[t] = sum_up_to_lane(size) - size, turns[t] = p.stretches[blockIdx.x].turns[bin];
    if (blockIdx.x == 0 && t < MOST_BINS) p.bins().starts[t] = starts[t];
  }
  __syncthreads();
  const bool summing = NUMERIC && !p.summed;
  Count before = 0;
  if (summing) sum_up_to_thread(t < blockIdx.x ? p.stretches[t].outputs : 0, before);
  before += p.outputs_before;
  if (summing && blockIdx.x == 0 && t == 0) p.c_pointers[0] = before;
  each_row(p, [&](long long i, int bin, int outputs) {
    const int turn = take_turn(turns, bin);
    if (bin != NO_BIN) p.order[starts[bin] + turn] = i;
    if (!summing) return;
    // 32-bit pointers wrap around if the result needs wider ones. The host then mends them.
    Count total;
    const Count end = before + sum_up_to_thread(outputs, total);
    if (i >= 0) p.c_pointers[i + 1] = end;
    before += total;
  });
}
