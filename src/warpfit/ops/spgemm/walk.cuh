// A team visits the products of a row. It lays the rows of b that it needs end to end, and deals
// out places on that line, so long and short rows keep every thread busy.

// One row of b on the line. Place p, if before `end`, is entry offset + p of b.
struct alignas(NUMERIC ? 16 : 8) Segment {
  int end;
  Index offset;
#if NUMERIC
  Value scale;
#endif
};

// The columns [low, high) of the result, if the row is `narrowed` to them.
struct Window {
  bool narrowed;
  long long low, high;
};

// Adds to a sum in shared memory. `alone` says that no other thread has that column in this step.
__device__ void accumulate(Value* sum, Value term, bool alone) {
  if (alone) *sum = *sum + term;
  else atomicAdd(sum, term);
}

// How many lanes take a row of b together. A team within a warp takes one row at a time if most
// rows fill half of it: their columns differ, so it needs no atomics. Otherwise each row gets as
// many threads as it has entries.
template <int SIZE, bool VALUES>
__device__ int lanes_per_row(int length) {
  if (!ADAPTIVE_LANES) return Team<SIZE>::LANES;
  if (SIZE > 32 || !VALUES || !CHEAP_NUMERIC) return 1;
  const int filling = __popc(__ballot_sync(ALL_LANES, 2 * length >= SIZE));
  return 4 * filling >= 3 * __popc(__ballot_sync(ALL_LANES, length > 0)) ? SIZE : 1;
}

// Calls visit(column, product, alone); products are zero without VALUES. The team meets at a
// barrier before the first visit, and not after the last.
template <int SIZE, bool VALUES, class Visit>
__device__ void walk(const Operands& m, const Job& job, Window window, Segment* segments,
                     Visit visit) {
  using team = Team<SIZE>;
  constexpr int LANES = team::LANES;
  const int rank = team::rank(), lane = rank % LANES;
  for (Index left = job.entries; team::goes_on(left > 0); left -= SIZE) {
    // Each thread lays out one row of b.
    Segment segment = {};
    Index start = 0, end = 0;
    if (rank < left) {
      const Index entry = job.a_start + (job.entries - left) + rank, inner = m.a_columns[entry];
      start = m.b_pointers[inner], end = m.b_pointers[inner + 1];
#if NUMERIC
      if (VALUES) segment.scale = m.a_values[entry];
#endif
      if (window.narrowed) {
        if (window.low > job.first)
          start = search(start, end, [&](Index i) { return m.b_columns[i] >= window.low; });
        if (window.high <= job.last)
          end = search(start, end, [&](Index i) { return m.b_columns[i] >= window.high; });
      }
    }
    const int length = end - start, lanes = lanes_per_row<SIZE, VALUES>(length);
    const bool alone = CHEAP_NUMERIC && VALUES && SIZE <= 32 && lanes == SIZE;
    int stop;
    const int begin = team::scan((length + lanes - 1) & -lanes, stop);
    segment.end = begin + length, segment.offset = start - begin;
    segments[rank] = segment;
    team::sync();

    // Each warp takes one stretch of the line.
    int place = lane;
    const Segment* next = segments;
    if constexpr (SIZE > 32) {
      const int share = (stop + SIZE - 1) / SIZE * 32;
      place += rank / 32 * share;
      stop = min(stop, place - lane + share);
      if (place < stop)
        next += search(0, int(min(left, Index(SIZE))) - 1,
                       [&](int i) { return segments[i].end > (place & -lanes); });
    }
    segment.end = 0;
    for (; team::goes_on(place - lane < stop); place += BATCH * LANES) {
      int columns[BATCH];
      Value scales[BATCH] = {}, values[BATCH] = {};
#pragma unroll
      for (int u = 0; u < BATCH; ++u) {
        const int p = place + u * LANES;
        columns[u] = NO_COLUMN;
        if (p >= stop) continue;
        while ((p & -lanes) >= segment.end) segment = *next++;
        if (p >= segment.end) continue;
        columns[u] = m.b_columns[segment.offset + p];
#if NUMERIC
        if (VALUES) scales[u] = segment.scale, values[u] = m.b_values[segment.offset + p];
#endif
      }
#pragma unroll
      for (int u = 0; u < BATCH; ++u) {
        if (columns[u] != NO_COLUMN) visit(columns[u], scales[u] * values[u], alone);
        if (alone) __syncwarp();
      }
    }
  }
}
