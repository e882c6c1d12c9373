// Where a row's entries go: all into the result, or, when SELECTING, only the largest.

struct Entry {
  int column;
  Value value;
};

#if SELECTING
#include "rival.cuh"
#include "heats.cuh"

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
  static_assert(sizeof(Board<SIZE>) <= sizeof(Line<SIZE>), "line.cuh must leave room");

  const Problem& p;
  const Job& job;
  Board<SIZE>& board;
  const Key floor;
  int kept = 0;

  __device__ Output(const Problem& p, const Job& job, Line<SIZE>& line)
      : p(p), job(job), board((Board<SIZE>&)line),
        floor(p.threshold ? key_of(*p.threshold) : ABSENT) {}

  __device__ Key most(Key key) const {
    key = most_in_warp(key);
    if (SIZE == WARP) return key;
    if (team::rank() % WARP == 0) board.listed[team::rank() / WARP].key = key;
    team::sync();
    key = most_in_warp(board.listed[team::rank() % board.HEAT].key);
    team::sync();
    return key;
  }

  template <class At, class Visit>
  static __device__ void each_key(int count, At at, Visit visit) {
#pragma unroll 2
    for (unsigned i = team::rank(); i < count; i += SIZE) visit(at(i).key());
  }

  template <class At>
  __device__ int count_above(Key pivot, int count, At at) const {
    int above = 0;
    each_key(count, at, [&](Key key) { above += key > pivot; });
    above = team::sum(above);
    team::sync();
    return above;
  }

  // A bisection whose bounds move to keys of the row.
  template <class At>
  __device__ Cut cut_of(int count, At at, Key guess) const {
    const int quota = job.outputs;
    Key low = quota <= WARP ? max(guess, floor) : floor, high = ~Key(0);
#pragma unroll 1
    for (Key pivot = low;;) {
      const int above = count_above(pivot, count, at), excess = above - quota;
      if (excess == 0 || (excess < 0 && pivot == low)) return {pivot, pivot == floor ? 0 : -excess};
      // The nearest key on the side that has the cut. Complements turn a least into a most.
      const Key flip = excess > 0 ? ~Key(0) : 0;
      Key nearest = 0;
      each_key(count, at, [&](Key key) {
        if ((key > pivot) == (excess > 0)) nearest = max(nearest, key ^ flip);
      });
      nearest = most(nearest) ^ flip;
      if (excess > 0) low = nearest;
      else high = max(nearest, low);
      const Key middle = low < guess && guess < high ? guess : low + (high - low) / 2;
      pivot = 0 < excess && excess <= FEW ? low : middle;
    }
  }

  template <class EntryOf>
  __device__ void write_best(int finalists, EntryOf entry_of) const {
    const Rival last = finalists > kept ? board.ranked(finalists, kept) : Rival{floor, -1};
    const int before = board.count_rivals(finalists, [&](Rival other, Rival own) {
      return !last.beats(other) & other.order < own.order;
    });
    const Rival own = board.speaks(finalists) ? board.listed[board.dealt(finalists)] : Rival{};
    const bool stays = !last.beats(own);
    const Entry entry = stays ? entry_of(own.order) : Entry{};
    team::sync();  // the row's earlier entries may be among the finalists
    if (stays) p.write(job.c_start + before, entry.column, entry.value);
  }

  // Writes the best of `count` contenders if that is quick, or else finds their `cut`. The k-th of
  // the heats' winners is nearly the k-th of the row, and no better. The last leaves about four
  // finalists for each heat, which may do for a larger k.
  template <class At, class EntryOf>
  __device__ bool settles(int count, At at, EntryOf entry_of, Cut& cut) {
    board.run_heats(count, at);
    const Rival guess = board.ranked(WARP, min(job.outputs, WARP));
    const Value least = guess.key == ABSENT ? lowest(Value{}) : entry_of(guess.order).value;
    const int finalists = board.list_finalists(count, at, guess, least, floor);
    if (finalists > board.MOST_FINALISTS || (job.outputs > WARP && finalists < job.outputs))
      return cut = cut_of(count, at, guess.key), false;
    kept = min(finalists, job.outputs);
    if (kept) write_best(finalists, entry_of);
    return true;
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
      const Value value = entry_at(i).value;
      const Key key = key_of(value);
      if (key > cut.key || (key == cut.key && ties-- > 0))
        p.write(place++, entry_at(i).column, value), --left;
    }
    kept += all_kept, cut.ties = max(cut.ties - all_equal, 0);
    team::sync();
  }

  // The row's next entries. They compete with those kept so far, which are in the result.
  template <class EntryAt>
  __device__ void add(int count, EntryAt entry_at) {
    const int earlier = p.counts ? 0 : kept, rank = team::rank();
    const auto any_at = [&](int i) {
      if (i >= earlier) return entry_at(i - earlier);
      // Volatile, or AMD's compiler joins this load with the shared one above, and can crash.
      const volatile Value* const value = p.c_values + job.c_start + i;
      return Entry{int(p.c_columns[job.c_start + i]), *value};
    };
    const auto at = [&](int i) { return Contender{any_at(i).value, i}; };
    if (p.counts) {
      kept += count_above(floor, count, at);
      return;
    }
    Cut cut = {floor, 0};
    if (earlier + count > job.outputs && settles(earlier + count, at, any_at, cut)) return;
    kept = 0;
#pragma unroll 1
    for (long long first = 0; first < earlier; first += SIZE) {
      const Entry own = any_at(min(first + rank, earlier - 1LL));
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
