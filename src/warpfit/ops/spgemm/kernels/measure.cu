// Find each row's products, the bounds on its columns, and its bin in the symbolic pass.
// The check shares this launch, so here no index may be followed out of its array.

#include "../../include/common.cuh"
#include "problem.cuh"
#include "prefix.cuh"
#include "check.cuh"
#include "bins.cuh"

constexpr int SHORT_ROW = 8;  // entries that one thread takes alone
constexpr int BATCH = 4;      // entries that a thread has in flight
constexpr int CACHED_ENTRIES = 1 << 21;  // of b, whose columns then stay in the cache

struct Totals {
  InIndex starts[THREADS + 1];
  Count products[THREADS];
  int firsts[THREADS], lasts[THREADS];
};

__device__ InIndex within(InIndex i, InIndex most) { return min(max(i, InIndex(0)), most); }

struct Range {
  InIndex start, end;
};

// The row of b that an entry of a names.
__device__ Range row_of_b(const Problem& p, InIndex entry) {
  const InIndex inner = within(p.a_columns[entry], p.b_rows - 1);
  const InIndex end = within(p.b_pointers[inner + 1], p.b_entries);
  return {within(p.b_pointers[inner], end), end};
}

// A small row has a small bin wherever its columns lie, so they need not be read.
__device__ bool is_small(const Problem& p, long long products) {
  return products <= FEW_PRODUCTS && p.width <= SORTED_SPAN;
}

// The part of a row of b in a row of the result.
__device__ Row part_of(const Problem& p, Range range, bool small = false) {
  const auto [start, end] = range;
  if (start == end) return {1, NO_COLUMN, 0};
  const int length = min(end - start, InIndex(MANY_PRODUCTS));
  if (small) return {length, 0, int(p.width - 1)};
  return {length, int(p.b_columns[start]), int(p.b_columns[end - 1])};
}

__device__ Row join(Row x, Row y) {
  return {x.products + y.products, min(x.first, y.first), max(x.last, y.last)};
}

__device__ Row measure_short_row(const Problem& p, InIndex first_entry, int entries) {
  Range ranges[SHORT_ROW];
  long long real = 0, places = 0;
  UNROLLED(u, SHORT_ROW) {
    ranges[u] = row_of_b(p, first_entry + min(u, entries - 1));
    const InIndex length = ranges[u].end - ranges[u].start;
    if (u < entries) real += length, places += max(length, InIndex(1));
  }
  if (real && is_small(p, places)) return {int(places), 0, int(p.width - 1)};
  Row row = {0, NO_COLUMN, 0};
  UNROLLED(u, SHORT_ROW)
    if (u < entries) row = join(row, part_of(p, ranges[u]));
  return row;
}

// The block shares out the entries of its rows evenly, however long each row is.
__device__ Row measure_together(const Problem& p, int rows, Totals& totals, bool small) {
  const int t = threadIdx.x, lane = t % WARP;
  totals.products[t] = 0, totals.firsts[t] = NO_COLUMN, totals.lasts[t] = 0;
  __syncthreads();
  const long long stop = totals.starts[rows];
  for (long long entry = 0LL + totals.starts[0] + threadIdx.x; entry - lane < stop;
       entry += BATCH * THREADS) {
    Row parts[BATCH];
    UNROLLED(u, BATCH) {
      parts[u] = part_of(p, row_of_b(p, min(entry + u * THREADS, stop - 1)), small);
      if (entry + u * THREADS >= stop) parts[u].products = 0;
    }
    UNROLLED(u, BATCH) {
      if (entry - lane + u * THREADS >= stop) break;
      // The lanes of one row are neighbours. The last of them gathers their parts.
      const InIndex place = min(entry + u * THREADS, stop - 1);
      const int i = search(1, rows, [&](int next) { return totals.starts[next] > place; }) - 1;
      const LaneMask heads = __ballot_sync(FULL_MASK, __shfl_up_sync(FULL_MASK, i, 1) != i) | 1;
      const int behind = leading_zeros(heads << (WARP - 1 - lane));
      Row part = parts[u];
#pragma unroll
      for (int step = 1; step < WARP; step *= 2) {
        const Row other = {__shfl_up_sync(FULL_MASK, part.products, step),
                           __shfl_up_sync(FULL_MASK, part.first, step),
                           __shfl_up_sync(FULL_MASK, part.last, step)};
        if (step <= behind) part = join(part, other);
      }
      if (lane == WARP - 1 || heads >> (lane + 1) & 1) {
        atomicAdd(totals.products + i, Count(part.products));
        atomicMin(totals.firsts + i, part.first);
        atomicMax(totals.lasts + i, part.last);
      }
    }
  }
  __syncthreads();
  return {int(min(totals.products[t], Count(MANY_PRODUCTS))), totals.firsts[t], totals.lasts[t]};
}

struct Stretch {
  long long top;
  int rows;
};

// Blocks take equal numbers of rows, unless a slice of them has far more than its share of entries.
// Then they take equal shares of a cost, in which a row counts as the entries of four mean rows.
__device__ Stretch own_rows(const Problem& p, long long block) {
  const auto pointer = [&](long long row) { return within(p.a_pointers[row], p.a_entries); };
  const long long before = pointer(0), entries = max(pointer(p.count) - before, 0LL);
  const auto slice_start = [&](int slice) { return pointer(p.count * slice / THREADS); };
  const long long in_slice = slice_start(threadIdx.x + 1) - slice_start(threadIdx.x);
  long long top = block * p.rows_per_block;
  if (__syncthreads_and(in_slice <= max(8192LL, 4 * entries / THREADS)))
    return {top, int(min(p.rows_per_block, p.count - top))};
  const long long weight = 4 * entries / p.count + 1, least = before + weight * top;
  const auto cost_before = [&](long long row) { return weight * row + pointer(row); };
  top = search(0, int(p.count), [&](int row) { return cost_before(row) >= least; });
  const long long row = top + threadIdx.x, most = least + weight * p.rows_per_block;
  return {top, __syncthreads_count(row < p.count && cost_before(row) < most)};
}

extern "C" __global__ void __launch_bounds__(THREADS)
measure(const Problem p) {
  __shared__ Totals totals;
  __shared__ Tally found;
  if (blockIdx.x < p.checking_blocks) return check(p, p.checking_blocks);
  const int t = threadIdx.x;
  const auto [top, rows] = own_rows(p, blockIdx.x - p.checking_blocks);
  if (rows <= 0) return;
  InIndex start = 0, end = 0;
  if (t < rows) start = p.a_pointers[top + t], end = p.a_pointers[top + t + 1];
  const bool sound = 0 <= start && start <= end && end <= p.a_entries;
  if (!__syncthreads_and(sound && !p.header->faults.malformed)) return;
  found.clear();
  const InIndex entries = end - start;
  Row row = {0, NO_COLUMN, 0};
  if (__syncthreads_and(entries <= SHORT_ROW)) {
    if (entries) row = measure_short_row(p, start, entries);
  } else {
    if (t == 0) totals.starts[0] = start;
    totals.starts[t + 1] = start + entries;
    // Where the columns would miss the cache, rows that look small are first measured as such.
    const float expected = float(entries) * p.b_entries / p.b_rows;
    bool small = p.b_entries > CACHED_ENTRIES && __syncthreads_and(is_small(p, expected));
    for (;; small = false) {
      row = measure_together(p, rows, totals, small);
      if (!small || __syncthreads_and(is_small(p, row.products))) break;
    }
  }
  row.products = min(row.products, MANY_PRODUCTS);
  if (t < rows) p.rows[top + t] = row;
  if (row.products == MANY_PRODUCTS) atomicAdd(&p.header->heavy_rows, Count(1));
  if (p.summed) return;
  // A row with one entry is as long as its row of b.
  const bool known = entries == 1 && row.first != NO_COLUMN && row.products < MANY_PRODUCTS;
  const int bin = known ? NO_BIN : bin_of(row, entries, 0);
  if (t < rows) p.c_pointers[top + t + 1] = known ? row.products : 0, p.row_bins[top + t] = bin;
  found.count(bin);
  found.add_to(p.bins().sizes);
}
