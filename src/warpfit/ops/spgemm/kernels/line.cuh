// A team lays the rows of b that it needs end to end, and deals out places on that line, so long
// and short rows keep every thread busy.

// A team with no row gets a job of zeros, so that all lanes of its warp keep in step.
struct Job : Row {
  InIndex a_start, entries;
  OutIndex c_start;  // this and `outputs` are known in the numeric pass
  int outputs, row;
};

// Neighbouring entries of a whose rows of b have the same columns. Each takes a part of those
// columns, and sums the products of all in registers, which spares most of the work in a table.
struct Twins {
  short first, rows;  // among a line's entries
  int length;
};

// Among a warp's entries. It narrows [start, end) to this one's part of the first twin's row.
__device__ Twins join_twins(const Problem& p, int rank, InIndex inner, int length, InIndex& start,
                            InIndex& end) {
  const int lane = rank % WARP;
  const InIndex previous = __shfl_up_sync(FULL_MASK, inner, 1);
  const bool follows = inner == previous + 1 && p.twin_bits[inner / 32] >> inner % 32 & 1;
  const LaneMask leads = __ballot_sync(FULL_MASK, !follows), later = leads >> lane >> 1;
  const int before = leading_zeros(leads << (WARP - 1 - lane));
  const int rows = before + 1 + (later ? first_lane(later) : WARP - 1 - lane);
  const int columns = end - start, each = (columns + rows - 1) / unsigned(rows);
  start += min(before * each, columns) - before * length;
  end = start + max(min(each, columns - before * each), 0);
  return {short(rank - before), short(rows), length};
}

// One row of b on the line. Cell i, if before `end`, is entry offset + i of b.
struct alignas(16) Segment {
  int end;
  InIndex offset;
  union {
    int begin;  // its first cell, where a place has several
#if NUMERIC
    Value scale;
    Twins twins;  // instead of the scale, if the line is `joined`
#endif
  };
};

// A segment finishes where the next begins, which is past its end if it is padded.
template <int SIZE, bool = (SIZE > WARP)>
struct Line {
  Segment segments[SIZE];
  int finishes[SIZE];
};

// Within a warp, the finishes stay in registers. heats.cuh needs the room of two more segments.
template <int SIZE>
struct Line<SIZE, false> {
  Segment segments[SIZE + 2 * SELECTING];
};

// The columns [low, high) of the result, if the row is `narrowed` to them.
struct Window {
  bool narrowed;
  long long low, high;
};

// What a line is for: columns alone; products to `accumulate`; or products whose places have no
// more padding than `Row` has counted.
enum Need { COLUMNS, SUMS, LIST };

// Whether a warp or a smaller team takes one row of b at a time, in whole steps. A step's segment
// is then quick to find, and its columns differ. That must keep three quarters of the lanes busy.
template <int SIZE, Need NEED>
__device__ bool goes_by_rows(const Job& job, int places) {
  if (NEED != SUMS) return false;
  if (SIZE > WARP) return job.products / (3 * WARP / 2) >= job.entries;
  const int padded = (places + SIZE - 1) & -SIZE;
  return __reduce_add_sync(FULL_MASK, 4 * places - 3 * padded) >= 0;
}

// The places [first, stop) of a line, which a warp or a smaller team takes in steps of LANES.
template <int SIZE>
struct Share {
  static constexpr int LANES = Team<SIZE>::LANES;

  const Line<SIZE>& line;
  bool by_rows, joined;
  InIndex a_start;   // the line's first entry
  unsigned earlier;  // places of the lines before this one
  int finish;        // of this thread's own segment
  int first, stop;
  int passed;  // segments that finish before the next step

  static __device__ int lane() { return threadIdx.x % LANES; }

  // Each warp of a larger team keeps one stretch.
  __device__ void divide() {
    const int each = (stop + SIZE - 1) / SIZE * WARP;
    first = Team<SIZE>::rank() / WARP * each, stop = min(stop, first + each);
    const auto skip = [&](int stride) {
      const int tried = min(passed + (lane() + 1) * stride, SIZE) - 1;
      passed += stride * count_lanes(__ballot_sync(FULL_MASK, line.finishes[tried] <= first));
    };
    if (first < stop) skip(SIZE / WARP), skip(1);
  }

  // This lane's segment in the step from `place` on. Steps must be asked for in order.
  __device__ Segment segment_at(int place) {
    if constexpr (SIZE > WARP) finish = line.finishes[min(passed + lane(), SIZE - 1)];
    // Bit i is set if a segment finishes with the step's i-th place.
    const LaneMask bit = lane_bit(finish - 1 - place) & FULL_MASK >> (WARP - LANES);
    const LaneMask bits = Team<LANES>::own_bits(
        __reduce_or_sync(FULL_MASK, bit << threadIdx.x % WARP / LANES * LANES));
    const int index = min(passed + count_lanes(bits & lanes_below(lane())), SIZE - 1);
    passed += count_lanes(bits);
    return line.segments[index];
  }

  // The same `by_rows`.
  __device__ Segment row_at(int place) {
    const Segment segment = line.segments[passed];
    passed = min(passed + (place + LANES >= segment.end), SIZE - 1);
    return segment;
  }
};

// Calls take(Share) for each line of a row, after a barrier. A place is CELLS aligned entries of b.
template <Need NEED, int CELLS, int SIZE, class Take>
__device__ void each_line(const Problem& p, const Job& job, Window window, Line<SIZE>& line,
                          Take take) {
  using team = Team<SIZE>;
  const int rank = team::rank();
  unsigned earlier = 0;
#pragma unroll 1
  for (InIndex left = job.entries; team::goes_on(left > 0); left -= SIZE) {
    // Each thread lays out one row of b. An empty one takes a place too, so that no two finish
    // together.
    const bool present = rank < left;
    Segment own = {};
    const bool joined = SIZE >= WARP && NEED != LIST && p.joins_twins();
    const InIndex a_start = job.a_start + (job.entries - left);
    InIndex inner = 0, start = 0, end = 0, length = 0;
    if (present) {
      inner = p.a_columns[a_start + rank];
      start = p.b_pointers[inner], end = p.b_pointers[inner + 1], length = end - start;
#if NUMERIC
      if (NEED != COLUMNS) own.scale = p.a_values[a_start + rank];
#endif
      if (window.narrowed && window.low > job.first)
        start = search(start, end, [&](InIndex i) { return p.b_columns[i] >= window.low; });
      if (window.narrowed && window.high <= job.last)
        end = search(start, end, [&](InIndex i) { return p.b_columns[i] >= window.high; });
    }
    if (joined) {
      const Twins twins = join_twins(p, rank, inner, length, start, end);
#if NUMERIC
      if (NEED == SUMS) own.twins = twins;
#endif
    }
    const int skew = start < end ? start & (CELLS - 1) : 0, cells = skew + int(end - start);
    const int places = max((cells + CELLS - 1) / CELLS, int(present));
    const bool by_rows = !joined && goes_by_rows<SIZE, NEED>(job, places);
    const int padded = by_rows ? (places + team::LANES - 1) & -team::LANES : places;
    int total;
    const int begin = team::scan(padded, total);
    own.end = begin * CELLS + cells, own.offset = (cells ? start - skew : 1) - begin * CELLS;
    if (CELLS > 1) own.begin = begin * CELLS + skew;
    line.segments[rank] = own;
    if constexpr (SIZE > WARP) line.finishes[rank] = begin + padded;
    team::sync();

    Share<SIZE> share = {line, by_rows, joined, a_start, earlier, begin + padded, 0, total, 0};
    if constexpr (SIZE > WARP) share.divide();
    take(share);
    earlier += total;
  }
}
