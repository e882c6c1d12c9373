// Sort rows into the bins of a pass. `measure`, or before the numeric pass `tally`, counts them,
// and `place` lists them. Each block takes a stretch of rows, so neighbours stay together and share
// rows of b in the cache. Before the numeric pass they also sum the rows' lengths into pointers.

#include "../../include/common.cuh"
#include "problem.cuh"
#include "prefix.cuh"
#include "bins.cuh"

// Calls visit(row) on every thread alike. Past the stretch, `row` is -1.
template <class Visit>
__device__ void each_row(const Problem& p, Visit visit) {
  const long long top = blockIdx.x * p.rows_per_stretch;
  const long long stop = min(top + p.rows_per_stretch, p.count);
  for (long long i = top + threadIdx.x; i - threadIdx.x < stop; i += THREADS)
    visit(i < stop ? i : -1);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
tally(const Problem p) {
  __shared__ Tally found;
  if (p.failed()) return;
  found.clear();
  Count own = 0, total;
  each_row(p, [&](long long i) {
    int bin = NO_BIN;
    if (i >= 0) {
      const Row row = p.rows[i];
      const int outputs = p.c_pointers[i + 1] - (p.summed ? p.c_pointers[i] : 0);
      const InIndex entries = p.a_pointers[i + 1] - p.a_pointers[i];
      p.row_bins[i] = bin = p.sets_aside(row) ? NO_BIN : bin_of(row, entries, outputs);
      own += min(outputs, int(p.top_k));
    }
    found.count(bin);
  });
  found.add_to(p.bins().sizes);
  sum_up_to_thread(own, total);
  if (threadIdx.x == 0) atomicAdd(&p.header->outputs, p.stretch_outputs[blockIdx.x] = total);
}

// 32-bit pointers wrap around if the result needs wider ones. The host then mends them.
__device__ void sum_lengths(const Problem& p) {
  Count before;
  sum_up_to_thread(threadIdx.x < blockIdx.x ? p.stretch_outputs[threadIdx.x] : 0, before);
  before += p.outputs_before;
  if (blockIdx.x == 0 && threadIdx.x == 0) p.c_pointers[0] = before;
  each_row(p, [&](long long i) {
    const int outputs = i < 0 ? 0 : min(int(p.c_pointers[i + 1]), int(p.top_k));
    Count total;
    const Count end = before + sum_up_to_thread(outputs, total);
    if (i >= 0) p.c_pointers[i + 1] = end;
    before += total;
  });
}

// By one warp. TEAMS lists each bin's teams in a block. The bins for long rows come last.
__device__ void summarise(const Problem& p) {
  constexpr int teams[] = {TEAMS};
  const int bin = threadIdx.x % WARP;
  int own_teams = 1;
  UNROLLED(i, sizeof teams / sizeof(int)) if (i == bin) own_teams = teams[i];
  const unsigned size = bin < MOST_BINS ? p.bins().sizes[bin] : 0;
  const int tasks = (size + own_teams - 1) / own_teams;
  const Count all = __reduce_add_sync(FULL_MASK, tasks);
  const Count small = __reduce_add_sync(FULL_MASK, bin < SHORT_BINS ? tasks : 0);
  const Header& found = *p.header;
  if (bin) return;
  *p.summary = {found.faults, found.outputs, found.heavy_rows, found.twins, all - small, small};
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
place(const Problem p) {
  static_assert(MOST_BINS <= WARP, "a warp sums the sizes of the bins");
  __shared__ Tally found;
  __shared__ int turns[MOST_BINS];
  const int t = threadIdx.x;
  if (NUMERIC && blockIdx.x == gridDim.x - 1 && t >= THREADS - WARP) summarise(p);
  if (p.failed()) return;
  const auto bin_at = [&](long long i) { return i < 0 ? NO_BIN : int(p.row_bins[i]); };
  found.clear();
  each_row(p, [&](long long i) { found.count(bin_at(i)); });
  const int taken = found.add_to(p.bins().taken);
  if (t < WARP) {
    const int size = t < MOST_BINS ? p.bins().sizes[t] : 0, start = sum_up_to_lane(size) - size;
    if (t < MOST_BINS) turns[t] = start + taken;
    if (t < MOST_BINS && blockIdx.x == 0) p.bins().starts[t] = start;
  }
  __syncthreads();
  each_row(p, [&](long long i) {
    const int bin = bin_at(i), turn = take_turn(turns, bin);
    if (bin != NO_BIN) p.order[turn] = i;
  });
  if (NUMERIC && !p.summed) sum_lengths(p);
}
