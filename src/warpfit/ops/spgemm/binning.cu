// Measure the rows of a product, and sort them into bins. Nothing runs after a failed check.

#include "rows.cuh"

// The most that a row in a bin may have. `bytes` are those of a bitmap with its values.
struct Limits {
  long long entries, products, outputs, span, bytes;
};

constexpr int NO_BIN = -1;
constexpr int SHORT_ROW = 8, FEW_PRODUCTS = 128, NARROW = 1 << 23;
constexpr int BATCH = 4;  // entries that a thread has in flight

// The first bin that suits a row. The last suits all.
__device__ int bin_of(const Index* a_pointers, const OutIndex* c_pointers, const Row* rows,
                      long long i, int& outputs) {
  constexpr Limits limits[] = {LIMITS};
  constexpr int LAST = sizeof(limits) / sizeof(Limits) - 1;
  const Row row = rows[i];
  const Index entries = a_pointers[i + 1] - a_pointers[i];
  // Unsigned, since 32-bit pointers wrap around if the result turns out to need wider ones.
  outputs = NUMERIC ? unsigned(c_pointers[i + 1]) - unsigned(c_pointers[i]) : 0;
  if (row.first == NO_COLUMN || (!NUMERIC && c_pointers[i + 1])) return NO_BIN;
  const int span = row.last - row.first + 1, most = NUMERIC ? outputs : min(row.products, span);
  const long long bytes = 1LL * WORD_BYTES * bitmap_words(row.first, row.last) +
                          1LL * OUTPUT_BYTES * outputs;
#pragma unroll
  for (int bin = 0; bin < LAST; ++bin)
    if (entries <= limits[bin].entries && row.products <= limits[bin].products &&
        most <= limits[bin].outputs && span <= limits[bin].span && bytes <= limits[bin].bytes)
      return bin;
  return LAST;
}

// A row's turn among the block's rows of its bin. A warp counts in registers, and adds once a bin.
__device__ int take_turn(int* counters, int bin) {
  const unsigned alike = __match_any_sync(ALL_LANES, bin);
  const int ahead = __popc(alike & ((1u << threadIdx.x % 32) - 1));
  const int turn = bin != NO_BIN && ahead == 0 ? atomicAdd(counters + bin, __popc(alike)) : 0;
  return __shfl_sync(ALL_LANES, turn, __ffs(alike) - 1) + ahead;
}

// A block shares out the entries of its rows evenly, however long each row is.
// A row with one entry is a copy of a row of b, so its length is written here.
extern "C" __global__ void __launch_bounds__(THREADS)
measure(const Index* __restrict__ a_pointers, const Index* __restrict__ a_columns,
        const Index* __restrict__ b_pointers, const Index* __restrict__ b_columns,
        OutIndex* lengths, Row* rows, const long long* faults, long long count,
        long long rows_per_block, long long width) {
  __shared__ Index starts[THREADS + 1];
  __shared__ unsigned long long products[THREADS];
  __shared__ int firsts[THREADS], lasts[THREADS];
  if (faults[0] | faults[1]) return;
  const long long top = blockIdx.x * rows_per_block;
  const int own = min(rows_per_block, count - top), t = threadIdx.x, lane = t % 32;
  for (int i = t; i <= own; i += THREADS) starts[i] = a_pointers[top + i];
  products[t] = 0, firsts[t] = NO_COLUMN, lasts[t] = 0;
  __syncthreads();

  const Index entries = t < own ? starts[t + 1] - starts[t] : 0;
  const bool all_short = __syncthreads_and(entries <= SHORT_ROW);
  if (all_short && entries > 0) {
    Index start[SHORT_ROW] = {}, end[SHORT_ROW] = {};
    long long total = 0, real = 0;
#pragma unroll
    for (int u = 0; u < SHORT_ROW; ++u) {
      const Index inner = a_columns[starts[t] + min(Index(u), entries - 1)];
      start[u] = b_pointers[inner], end[u] = b_pointers[inner + (u < entries)];
      real += end[u] - start[u], total += max(end[u] - start[u], Index(u < entries));
    }
    int first = NO_COLUMN, last = 0;
    if (real && total <= FEW_PRODUCTS && width <= NARROW) {
      first = 0, last = width - 1;
    } else {
#pragma unroll
      for (int u = 0; u < SHORT_ROW; ++u)
        if (start[u] < end[u])
          first = min(first, int(b_columns[start[u]])), last = max(last, int(b_columns[end[u] - 1]));
    }
    products[t] = total, firsts[t] = first, lasts[t] = last;
  }
  const long long stop = all_short ? 0 : starts[own];
  for (long long entry = 0LL + starts[0] + t; entry - lane < stop; entry += BATCH * THREADS) {
    Index inner[BATCH], start[BATCH], end[BATCH];
    Row parts[BATCH];
#pragma unroll
    for (int u = 0; u < BATCH; ++u) inner[u] = a_columns[min(entry + u * THREADS, stop - 1)];
#pragma unroll
    for (int u = 0; u < BATCH; ++u) start[u] = b_pointers[inner[u]], end[u] = b_pointers[inner[u] + 1];
#pragma unroll
    for (int u = 0; u < BATCH; ++u) {
      parts[u] = {entry + u * THREADS < stop, NO_COLUMN, 0};
      if (entry + u * THREADS < stop && start[u] < end[u])
        parts[u] = {min(int(end[u] - start[u]), MANY_PRODUCTS), int(b_columns[start[u]]),
                    int(b_columns[end[u] - 1])};
    }
#pragma unroll
    for (int u = 0; u < BATCH; ++u) {
      if (entry - lane + u * THREADS >= stop) break;
      // The lanes of one row are neighbours. The last of them gathers their parts.
      const Index place = min(entry + u * THREADS, stop - 1);
      const int i = search(1, own, [&](int next) { return starts[next] > place; }) - 1;
      const unsigned heads = __ballot_sync(ALL_LANES, __shfl_up_sync(ALL_LANES, i, 1) != i) | 1;
      const int behind = __clz(heads << (31 - lane));
      Row part = parts[u];
      for (int step = 1; __any_sync(ALL_LANES, step <= behind); step *= 2) {
        const Row other = {__shfl_up_sync(ALL_LANES, part.products, step),
                           __shfl_up_sync(ALL_LANES, part.first, step),
                           __shfl_up_sync(ALL_LANES, part.last, step)};
        if (step <= behind)
          part = {part.products + other.products, min(part.first, other.first),
                  max(part.last, other.last)};
      }
      if (lane == 31 || heads >> (lane + 1) & 1) {
        atomicAdd(products + i, (unsigned long long)part.products);
        atomicMin(firsts + i, part.first);
        atomicMax(lasts + i, part.last);
      }
    }
  }
  __syncthreads();
  if (t >= own) return;
  const int total = min(products[t], (unsigned long long)MANY_PRODUCTS);
  rows[top + t] = {total, firsts[t], lasts[t]};
  if (!NUMERIC && entries == 1 && firsts[t] != NO_COLUMN && total < MANY_PRODUCTS) lengths[top + t] = total;
}

extern "C" __global__ void __launch_bounds__(TILE)
tally(const Index* a_pointers, const OutIndex* c_pointers, const Row* rows, Bins* bins,
      const long long* faults, long long count) {
  __shared__ int sizes[MOST_BINS];
  __shared__ unsigned long long block_outputs;
  if (faults[0] | faults[1]) return;
  const int t = threadIdx.x;
  if (t < MOST_BINS) sizes[t] = 0;
  if (t == 0) block_outputs = 0;
  __syncthreads();
  unsigned long long total = 0;
  for (long long i = blockIdx.x * TILE + t; i - t < count; i += gridDim.x * TILE) {
    int outputs = 0;
    const int bin = i < count ? bin_of(a_pointers, c_pointers, rows, i, outputs) : NO_BIN;
    total += outputs;
    if (LOCAL_COUNTERS) take_turn(sizes, bin);
    else if (bin != NO_BIN) atomicAdd(bins->sizes + bin, 1ULL);
  }
  for (int step = 16; step; step /= 2) total += __shfl_xor_sync(ALL_LANES, total, step);
  if (t % 32 == 0 && total) atomicAdd(&block_outputs, total);
  __syncthreads();
  if (t < MOST_BINS && sizes[t]) atomicAdd(bins->sizes + t, (unsigned long long)sizes[t]);
  if (t == 0 && block_outputs) atomicAdd(&bins->outputs, block_outputs);
}

// A tile's rows stay together in their bin, so neighbours still share rows of b in the cache.
extern "C" __global__ void __launch_bounds__(TILE)
place(const Index* a_pointers, const OutIndex* c_pointers, const Row* rows, Bins* bins,
      const long long* faults, long long count, int* order) {
  __shared__ int sizes[MOST_BINS], starts[MOST_BINS];
  if (faults[0] | faults[1]) return;
  const int t = threadIdx.x;
  if (t < MOST_BINS) sizes[t] = 0;
  __syncthreads();
  const long long i = 1LL * blockIdx.x * TILE + t;
  int outputs;
  const int bin = i < count ? bin_of(a_pointers, c_pointers, rows, i, outputs) : NO_BIN;
  int turn = 0;
  if (LOCAL_COUNTERS) turn = take_turn(sizes, bin);
  else if (bin != NO_BIN) turn = atomicAdd(bins->placed + bin, 1ULL);
  __syncthreads();
  if (t < MOST_BINS) {
    const int size = bins->sizes[t];
    int end = size;
    for (int step = 1; step < MOST_BINS; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, end, step);
      if (t >= step) end += before;
    }
    if (blockIdx.x == 0) bins->starts[t] = end - size;
    starts[t] = end - size;
    if (sizes[t]) starts[t] += atomicAdd(bins->placed + t, (unsigned long long)sizes[t]);
  }
  __syncthreads();
  if (bin != NO_BIN) order[starts[bin] + turn] = i;
}
