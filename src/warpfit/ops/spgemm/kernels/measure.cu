// Find each row's products and the bounds on its columns.

#include "../../include/common.cuh"
#include "problem.cuh"

constexpr int SHORT_ROW = 8;  // entries that one thread takes alone
constexpr int BATCH = 4;      // entries that a thread has in flight

struct Totals {
  InIndex starts[THREADS + 1];
  Count products[THREADS];
  int firsts[THREADS], lasts[THREADS];
};

// The part of a row of b in a row of the result.
__device__ Row part_of(const Problem& p, InIndex start, InIndex end) {
  if (start == end) return {1, NO_COLUMN, 0};
  const int length = min(end - start, InIndex(MANY_PRODUCTS));
  return {length, int(p.b_columns[start]), int(p.b_columns[end - 1])};
}

__device__ Row join(Row x, Row y) {
  return {x.products + y.products, min(x.first, y.first), max(x.last, y.last)};
}

__device__ Row measure_short_row(const Problem& p, InIndex first_entry, int entries) {
  InIndex start[SHORT_ROW], end[SHORT_ROW];
  long long real = 0, places = 0;
  UNROLLED(u, SHORT_ROW) {
    const InIndex inner = p.a_columns[first_entry + min(u, entries - 1)];
    start[u] = p.b_pointers[inner], end[u] = p.b_pointers[inner + (u < entries)];
    real += end[u] - start[u], places += max(end[u] - start[u], InIndex(u < entries));
  }
  // A row this small has a small bin wherever its columns lie, so they need not be read.
  if (real && places <= FEW_PRODUCTS && p.width <= SORTED_SPAN)
    return {int(places), 0, int(p.width - 1)};
  Row row = {0, NO_COLUMN, 0};
  UNROLLED(u, SHORT_ROW)
    if (u < entries) row = join(row, part_of(p, start[u], end[u]));
  return row;
}

// The block shares out the entries of its rows evenly, however long each row is.
__device__ void measure_together(const Problem& p, int rows, Totals& totals) {
  const int lane = threadIdx.x % WARP;
  const long long stop = totals.starts[rows];
  for (long long entry = 0LL + totals.starts[0] + threadIdx.x; entry - lane < stop;
       entry += BATCH * THREADS) {
    Row parts[BATCH];
    UNROLLED(u, BATCH) {
      const InIndex inner = p.a_columns[min(entry + u * THREADS, stop - 1)];
      parts[u] = part_of(p, p.b_pointers[inner], p.b_pointers[inner + 1]);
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
}

extern "C" __global__ void __launch_bounds__(THREADS)
measure(const Problem p) {
  __shared__ Totals totals;
  if (p.failed()) return;
  const long long top = blockIdx.x * p.rows_per_block;
  const int rows = min(p.rows_per_block, p.count - top), t = threadIdx.x;
  InIndex start = 0, entries = 0;
  if (t < rows) start = p.a_pointers[top + t], entries = p.a_pointers[top + t + 1] - start;
  Row row = {0, NO_COLUMN, 0};
  if (__syncthreads_and(entries <= SHORT_ROW)) {
    if (entries) row = measure_short_row(p, start, entries);
  } else {
    if (t == 0) totals.starts[0] = start;
    totals.starts[t + 1] = start + entries;
    totals.products[t] = 0, totals.firsts[t] = NO_COLUMN, totals.lasts[t] = 0;
    __syncthreads();
    measure_together(p, rows, totals);
    __syncthreads();
    row = {int(min(totals.products[t], Count(MANY_PRODUCTS))), totals.firsts[t], totals.lasts[t]};
  }
  if (t >= rows) return;
  row.products = min(row.products, MANY_PRODUCTS);
  p.rows[top + t] = row;
  if (row.products == MANY_PRODUCTS) atomicAdd(&p.header->heavy_rows, Count(1));
  // A row with one entry is as long as its row of b.
  const bool known = entries == 1 && row.first != NO_COLUMN && row.products < MANY_PRODUCTS;
  if (!p.summed) p.c_pointers[top + t + 1] = known ? row.products : 0;
}
