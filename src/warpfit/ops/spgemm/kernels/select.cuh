// Where a row's entries go: all into the result, or, when SELECTING, only the largest.

struct Entry {
  int column;
  Value value;
};

#if SELECTING
#if VALUE_BYTES == 4
using Key = unsigned;
#else
using Key = unsigned long long;
#endif

constexpr Key ABSENT = 0, SIGN = Key(1) << (8 * VALUE_BYTES - 1);

// Keys rise with their values. Both zeros have one key, and NaN has the highest.
__device__ Key key_of_float(Key bits, Key infinity) {
  const Key size = bits & ~SIGN;
  return size > infinity ? ~Key(0) : bits & SIGN ? SIGN - size : SIGN + size;
}

__device__ Key key_of(float x) { return key_of_float(__float_as_uint(x), 0x7f800000); }
__device__ Key key_of(double x) { return key_of_float(__double_as_longlong(x), 0x7ffULL << 52); }
__device__ Key key_of(unsigned long long x) { return x ^ SIGN; }

__device__ unsigned most_in_warp(unsigned key) { return __reduce_max_sync(FULL_MASK, key); }

__device__ unsigned long long most_in_warp(unsigned long long key) {
  const unsigned long long high = most_in_warp(unsigned(key >> 32));
  return high << 32 | most_in_warp(key >> 32 == high ? unsigned(key) : 0);
}

// The key that has this rank among a warp's, from 1 for the highest, by quickselect.
__device__ Key ranked_in_warp(Key key, int rank) {
  for (LaneMask live = FULL_MASK;;) {
    const Key pivot = __shfl_sync(FULL_MASK, key, first_lane(live));
    const LaneMask above = __ballot_sync(FULL_MASK, key > pivot);
    const LaneMask below = __ballot_sync(FULL_MASK, key < pivot);
    if (count_lanes(above) >= rank) live &= above;
    else if (WARP - count_lanes(below) < rank) live &= below;
    else return pivot;
  }
}

// A thread's share of a row's keys: in its registers,
template <int COUNT>
struct HeldKeys {
  Key at[COUNT];

  template <class Visit>
  __device__ void each(Visit visit) const {
    UNROLLED(i, COUNT) visit(at[i]);
  }
};

// or among the values that were kept earlier, and a list of entries.
template <int SIZE, class EntryAt>
struct ListedKeys {
  const Value* kept;
  int earlier, count;
  EntryAt entry_at;

  template <class Visit>
  __device__ void each(Visit visit) const {
#pragma unroll 1
    for (unsigned i = Team<SIZE>::rank(); i < earlier; i += SIZE) visit(key_of(kept[i]));
#pragma unroll 2
    for (unsigned i = Team<SIZE>::rank(); i < count; i += SIZE) visit(key_of(entry_at(i).value));
  }
};

// What stays: the entries above a key, and so many of those equal to it, from the lowest column up.
struct Cut {
  Key key;
  int ties;
};

// A row keeps up to job.outputs entries above the threshold. With p.counts, they are only counted.
template <int SIZE>
struct Output {
  using team = Team<SIZE>;
  static_assert(SIZE >= WARP, "teams in one warp would differ in their rounds");
  static constexpr int FEW = 4;  // keys too many, which are quicker to drop one by one

  const Problem& p;
  const Job& job;
  Key* const scratch;  // one for each thread
  const Key floor;
  int kept = 0;

  __device__ Output(const Problem& p, const Job& job, Line<SIZE>& line)
      : p(p), job(job), scratch((Key*)&line), floor(p.threshold ? key_of(*p.threshold) : ABSENT) {}

  __device__ Key most(Key key) const {
    key = most_in_warp(key);
    if (SIZE == WARP) return key;
    if (team::rank() % WARP == 0) scratch[team::rank() / WARP] = key;
    team::sync();
    key = most_in_warp(scratch[team::rank() % (SIZE / WARP)]);
    team::sync();
    return key;
  }

  template <class Keys>
  __device__ int count_above(Key pivot, const Keys& keys) const {
    int above = 0;
    keys.each([&](Key key) { above += key > pivot; });
    above = team::sum(above);
    team::sync();
    return above;
  }

  // Of each lane's best over all warps, the k-th is nearly the k-th of the row, and no higher.
  __device__ void estimate(Key best, Key& guess, Key& highest) const {
    const int rank = team::rank();
    if (SIZE > WARP) scratch[rank] = best, team::sync();
    if (rank < WARP) {
      UNROLLED(warp, SIZE / WARP - 1) best = max(best, scratch[(warp + 1) * WARP + rank]);
      guess = ranked_in_warp(best, min(job.outputs, WARP)), highest = most_in_warp(best);
      if (SIZE > WARP && rank < 2) scratch[rank] = rank ? guess : highest;
    }
    if (SIZE > WARP) team::sync(), highest = scratch[0], guess = scratch[1];
  }

  // A bisection whose bounds move to keys of the row. The estimate often ends it in one round.
  template <class Keys>
  __device__ Cut cut_of(const Keys& keys) const {
    const int quota = job.outputs;
    Key best = ABSENT, guess, high;
    keys.each([&](Key key) { best = max(best, key); });
    estimate(best, guess, high);
    Key low = quota <= WARP ? max(guess, floor) : floor;
#pragma unroll 1
    for (Key pivot = low;;) {
      const int above = count_above(pivot, keys), excess = above - quota;
      if (excess == 0 || (excess < 0 && pivot == low)) return {pivot, pivot == floor ? 0 : -excess};
      // The nearest key on the side that has the cut. Complements turn a least into a most.
      const Key flip = excess > 0 ? ~Key(0) : 0;
      Key nearest = 0;
      keys.each([&](Key key) {
        if ((key > pivot) == (excess > 0)) nearest = max(nearest, key ^ flip);
      });
      nearest = most(nearest) ^ flip;
      if (excess > 0) low = nearest;
      else high = max(nearest, low);
      const Key middle = low < guess && guess < high ? guess : low + (high - low) / 2;
      pivot = 0 < excess && excess <= FEW ? low : middle;
    }
  }

  // Writes those that stay of `count` entries, whose columns rise. It ends with a barrier.
  template <class EntryAt>
  __device__ void append(Cut& cut, int count, EntryAt entry_at) {
    const int share = (count - 1) / SIZE + 1 | 1;  // odd, to spread the threads over the banks
    const int start = min(1LL * team::rank() * share, 1LL * count);
    const int end = start + min(share, count - start);
    int above = 0, equal = 0, all_equal = 0, all_kept, ties = 0;
#pragma unroll 1
    for (int i = start; i < end; ++i) {
      const Key key = key_of(entry_at(i).value);
      above += key > cut.key, equal += key == cut.key;
    }
    if (cut.ties) {
      ties = min(max(cut.ties - team::scan(equal, all_equal), 0), equal);
      team::sync();
    }
    OutIndex place = job.c_start + kept + team::scan(above + ties, all_kept);
#pragma unroll 1
    for (int i = start, left = above + ties; left; ++i) {
      const Entry entry = entry_at(i);
      const Key key = key_of(entry.value);
      if (key > cut.key || (key == cut.key && ties-- > 0))
        p.write(place++, entry.column, entry.value), --left;
    }
    kept += all_kept, cut.ties = max(cut.ties - all_equal, 0);
    team::sync();
  }

  // The row's next entries. They compete with those kept so far, which are in the result.
  template <class EntryAt>
  __device__ void add(int count, EntryAt entry_at) {
    const int earlier = p.counts ? 0 : kept, rank = team::rank();
    const ListedKeys<SIZE, EntryAt> keys = {p.c_values + job.c_start, earlier, count, entry_at};
    if (p.counts) {
      kept += count_above(floor, keys);
      return;
    }
    Cut cut = earlier + count > job.outputs ? cut_of(keys) : Cut{floor, 0};
    kept = 0;
#pragma unroll 1
    for (long long first = 0; first < earlier; first += SIZE) {
      const OutIndex place = job.c_start + min(first + rank, earlier - 1LL);
      const Entry own = {int(p.c_columns[place]), p.c_values[place]};
      append(cut, min(earlier - first, 1LL * SIZE), [&](int) { return own; });
    }
    append(cut, count, entry_at);
  }

  // Places that no entry has earned get the threshold itself, so that the host drops them.
  __device__ void finish() const {
    if (p.counts) {
      if (job.entries && team::rank() == 0) p.counts[job.row] = min(1LL * kept, p.top_k);
      return;
    }
    for (unsigned i = kept + team::rank(); i < job.outputs; i += SIZE)
      p.write(job.c_start + i, 0, p.threshold ? *p.threshold : Value{});
  }
};
#else
template <int SIZE>
struct Output {
  const Problem& p;
  OutIndex written;

  __device__ Output(const Problem& p, const Job& job, Line<SIZE>&) : p(p), written(job.c_start) {}

  template <class EntryAt>
  __device__ void add(int count, EntryAt entry_at) {
#pragma unroll 2
    for (int i = Team<SIZE>::rank(); i < count; i += SIZE) {
      const Entry entry = entry_at(i);
      p.write(written + i, entry.column, entry.value);
    }
    written += count;
  }

  __device__ void finish() const {}
};
#endif
