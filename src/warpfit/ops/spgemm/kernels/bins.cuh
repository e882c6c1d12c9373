// Which bin of a pass a row goes to. Macros: LIMITS, WORD_BYTES and OUTPUT_BYTES.

// The most that a row in a bin may have. `bytes` are those of a bitmap with its sums.
struct Limits {
  long long entries, products, outputs, span, bytes;
};

constexpr int NO_BIN = -1;

// The first bin that suits a row. The last suits all.
__device__ int bin_of(Row row, InIndex entries, int outputs) {
  constexpr Limits limits[] = {LIMITS};
  constexpr int LAST = sizeof(limits) / sizeof(Limits) - 1;
  if (row.first == NO_COLUMN) return NO_BIN;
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

// How many of a block's rows each bin has. Every thread makes each of these calls.
struct Tally {
  int sizes[MOST_BINS];

  __device__ void clear() {
    if (threadIdx.x < MOST_BINS) sizes[threadIdx.x] = 0;
    __syncthreads();
  }

  __device__ void count(int bin) { take_turn(sizes, bin); }

  // The thread with a bin's number gets what that bin's total was before.
  __device__ int add_to(int* totals) {
    __syncthreads();
    const int t = threadIdx.x;
    return t < MOST_BINS && sizes[t] ? atomicAdd(totals + t, sizes[t]) : 0;
  }
};
