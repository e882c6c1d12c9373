// A team visits the products of a row. It lays the rows of b that it needs end to end, and deals
// out places on that line, so long and short rows keep every thread busy.

constexpr int BATCH = 4;  // products that a thread has in flight

// A team with no row gets a job of zeros, so that all lanes of its warp keep in step.
struct Job : Row {
  InIndex a_start, entries;
  OutIndex c_start;  // this and `outputs` are known in the numeric pass
  int outputs, row;
};

// One row of b on the line. Place i, if before `end`, is entry offset + i of b.
struct alignas(NUMERIC ? 16 : 8) Segment {
  int end;
  InIndex offset;
#if NUMERIC
  Value scale;
#endif
};

// A segment finishes where the next begins, which is past its end if it is padded.
template <int SIZE, bool = (SIZE > WARP)>
struct Line {
  Segment segments[SIZE];
  int finishes[SIZE];
};

template <int SIZE>
struct Line<SIZE, false> {
  Segment segments[SIZE];  // their finishes stay in registers
};

// The columns [low, high) of the result, if the row is `narrowed` to them.
struct Window {
  bool narrowed;
  long long low, high;
};

// What a walk is for: columns alone; products to `accumulate`; or products whose places have no
// more padding than `Row` has counted.
enum Need { COLUMNS, SUMS, LIST };

struct Product {
  int column, place;
  Value value;
  bool alone;  // no other thread has this column in this step
};

__device__ void accumulate(Value* sum, const Product& product) {
  if (product.alone) *sum = *sum + product.value;
  else atomicAdd(sum, product.value);
}

// How many lanes take a row of b together. A team within a warp takes one row at a time if that
// keeps three quarters of its lanes busy: their columns differ, so it needs no atomics. Otherwise
// each row gets as many threads as it has entries.
template <int SIZE, Need NEED>
__device__ int lanes_per_row(int places) {
  if (SIZE > WARP || NEED != SUMS) return 1;
  const int padded = (places + SIZE - 1) & -SIZE;
  return __reduce_add_sync(FULL_MASK, 4 * places - 3 * padded) >= 0 ? SIZE : 1;
}

// Bit i is set if a segment finishes with the i-th of a team's next places, from `first` on.
template <int LANES>
__device__ LaneMask finishing(int finish, int first) {
  const unsigned last = finish - 1 - first, shift = threadIdx.x % WARP / LANES * LANES;
  const LaneMask bit = lane_bit(last) & FULL_MASK >> (WARP - LANES);
  return Team<LANES>::own_bits(__reduce_or_sync(FULL_MASK, bit << shift));
}

// Calls visit(Product). The team meets at a barrier before the first visit, and not after the last.
template <Need NEED, int SIZE, class Visit>
__device__ void walk(const Problem& p, const Job& job, Window window, Line<SIZE>& line,
                     Visit visit) {
  using team = Team<SIZE>;
  constexpr int LANES = team::LANES;
  const int rank = team::rank(), lane = rank % LANES;
  unsigned earlier = 0;  // places of the lines before this one
#pragma unroll 1
  for (InIndex left = job.entries; team::goes_on(left > 0); left -= SIZE) {
    // Each thread lays out one row of b. An empty one takes a place too, so that no two finish
    // together.
    const bool present = rank < left;
    Segment own = {};
    InIndex start = 0, end = 0;
    if (present) {
      const InIndex entry = job.a_start + (job.entries - left) + rank, inner = p.a_columns[entry];
      start = p.b_pointers[inner], end = p.b_pointers[inner + 1];
#if NUMERIC
      if (NEED != COLUMNS) own.scale = p.a_values[entry];
#endif
      if (window.narrowed && window.low > job.first)
        start = search(start, end, [&](InIndex i) { return p.b_columns[i] >= window.low; });
      if (window.narrowed && window.high <= job.last)
        end = search(start, end, [&](InIndex i) { return p.b_columns[i] >= window.high; });
    }
    const int length = end - start, places = max(length, int(present));
    const int lanes = lanes_per_row<SIZE, NEED>(places), padded = (places + lanes - 1) & -lanes;
    const bool alone = SIZE <= WARP && lanes == SIZE;
    int total;
    const int begin = team::scan(padded, total);
    int finish = begin + padded;
    own.end = begin + length, own.offset = (length ? start : 1) - begin;
    line.segments[rank] = own;
    if constexpr (SIZE > WARP) line.finishes[rank] = finish;
    team::sync();

    // Each warp takes one stretch of the line. `passed` segments finish before its place `first`.
    int first = 0, stop = total, passed = 0;
    if constexpr (SIZE > WARP) {
      const int share = (total + SIZE - 1) / SIZE * WARP;
      first = rank / WARP * share, stop = min(total, first + share);
      const auto skip = [&](int stride) {
        const int tried = min(passed + (lane + 1) * stride, SIZE) - 1;
        passed += stride * count_lanes(__ballot_sync(FULL_MASK, line.finishes[tried] <= first));
      };
      skip(SIZE / WARP), skip(1);
    }
#pragma unroll 1
    for (; team::goes_on(first < stop); first += BATCH * LANES) {
      int columns[BATCH];
      bool real[BATCH];
      Value scales[BATCH] = {}, values[BATCH] = {};
      UNROLLED(u, BATCH) {
        if constexpr (SIZE > WARP) finish = line.finishes[min(passed + lane, SIZE - 1)];
        const LaneMask bits = finishing<LANES>(finish, first + u * LANES);
        const int place = first + u * LANES + lane, before = count_lanes(bits & lanes_below(lane));
        const Segment segment = line.segments[min(passed + before, SIZE - 1)];
        passed += count_lanes(bits);
        real[u] = place < segment.end && (SIZE <= WARP || place < stop);
        const InIndex entry = segment.offset + min(place, segment.end - 1);  // loads need no test
        columns[u] = p.b_columns[entry];
#if NUMERIC
        if (NEED != COLUMNS) scales[u] = segment.scale, values[u] = p.b_values[entry];
#endif
      }
      UNROLLED(u, BATCH) {
        const int place = earlier + first + u * LANES + lane;
        if (real[u]) visit(Product{columns[u], place, scales[u] * values[u], alone});
        if (NEED == SUMS && SIZE <= WARP) __syncwarp();
      }
    }
    earlier += total;
  }
}
