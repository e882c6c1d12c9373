// A row as a bitmap of its columns. The bits below a column count its place in the row, so sums
// come out sorted, and nothing collides.
//
// With WINDOW words, a row may be of any size: it goes through windows of that many words, and
// within each through as many rounds as its sums need. With 0, binning has seen that it fits.

template <int SIZE, int BYTES, int WINDOW>
struct Bitmap {
  using team = Team<SIZE>;
  static constexpr int TEAM = SIZE;
  static_assert(SIZE >= WARP, "teams in one warp would differ in their rounds");
  static_assert(32LL * WINDOW * SIZE <= 1 << 30, "the places of a walk must fit in an int");

  // Bits; in the numeric pass then each word's rank, and the sums and, unless SELECTING, their
  // columns.
  struct alignas(16) Memory {
    unsigned words[BYTES / 4];
    Line<SIZE> line;
  };

  // Calls visit(window, words) for each window, with that many words cleared.
  template <class Visit>
  static __device__ void each_window(const Job& job, Memory& memory, Visit visit) {
    for (long long low = job.first; job.entries && low <= job.last; low += 32 * WINDOW) {
      const int needed = bitmap_words(low, job.last), words = WINDOW ? min(needed, WINDOW) : needed;
      team::fill(memory.words, 4 * words, 0);
      visit(Window{WINDOW > 0, low, low + 32 * words}, words);
      if (WINDOW == 0) break;
      team::sync();
    }
  }

  // Returns whether the bit is new.
  static __device__ bool mark(unsigned* bits, unsigned offset) {
    const unsigned bit = 1u << offset % 32;
    return !(atomicOr(bits + offset / 32, bit) & bit);
  }

  // Marks the row's columns in a window, and returns how many this thread was the first to mark.
  static __device__ int mark_all(const Problem& p, const Job& job, Window window, Memory& memory) {
    const int low = window.low;
    int added = 0;
    walk_columns(p, job, window, memory.line, [&](Columns columns) {
      if (columns.real[0]) UNROLLED(u, BATCH) added += mark(memory.words, columns.at[u] - low);
    });
    return added;
  }

#if NUMERIC
  // Counts the bits before each word, and returns the count of all.
  static __device__ int rank_words(const unsigned* bits, int* ranks, int words) {
    const int share = (words + SIZE - 1) / SIZE | 1;  // odd, to spread the threads over the banks
    const int start = team::rank() * share, end = min(start + share, words);
    int count = 0, total;
#pragma unroll 4
    for (int i = start; i < end; ++i) count += __popc(bits[i]);
    count = team::scan(count, total);
#pragma unroll 4
    for (int i = start; i < end; ++i) ranks[i] = count, count += __popc(bits[i]);
    team::sync();
    return total;
  }

  // The offset of the bit that has so many before it. For a few, that is quicker than listing all.
  static __device__ int find_bit(const unsigned* bits, const int* ranks, int words, int before) {
    // Unlike `search`, this loop plainly ends, so it is compiled away where only a sum is wanted.
    int word = 0;
#pragma unroll 1
    for (int power = 31 - __clz(words); power >= 0; --power)
      if (const int next = word + (1 << power); next < words && ranks[next] <= before) word = next;
    unsigned left = bits[word];
#pragma unroll 1
    for (int i = ranks[word]; i < before; ++i) left &= left - 1;
    return 32 * word + __ffs(left) - 1;
  }

  static __device__ void compute(const Problem& p, const Job& job, Memory& memory) {
    Output<SIZE> output(p, job, memory.line);
    OutIndex written = job.c_start;
    each_window(job, memory, [&](Window window, int words) {
      constexpr int OUTPUT_BYTES = sizeof(Value) + (SELECTING ? 0 : 4);
      const int low = window.low, capacity = (BYTES - 8 * words) / OUTPUT_BYTES;
      unsigned* const bits = memory.words;
      int* const ranks = (int*)bits + words;
      Value* const sums = (Value*)(ranks + words);
      int* const columns = (int*)(sums + capacity);

      if (!SELECTING && p.known_columns) {
        team::sync();
        for (long long i = 0LL + written + team::rank(); i < job.c_start + job.outputs; i += SIZE) {
          const int column = p.known_columns[i];
          if (column >= window.high) break;
          mark(bits, column - low);
        }
      } else {
        mark_all(p, job, window, memory);
      }
      team::sync();
      const int total = rank_words(bits, ranks, words);

      for (int word = 0, done = 0; done < total;) {
        int end = words, count = total - done;
        if (WINDOW && count > capacity) {
          end = search(word, words, [&](int i) { return ranks[i] - done > capacity; }) - 1;
          count = ranks[end] - done;
        }
#pragma unroll 1
        for (int i = team::rank(); i < count; i += SIZE) sums[i] = {};
        const Window round = {WINDOW > 0, window.low + 32 * word, window.low + 32 * end};
        walk_products<SUMS>(p, job, round, memory.line, [&](Product product) {
          if (!product.real) return;
          const unsigned offset = product.column - low, below = (1u << offset % 32) - 1;
          const int place = ranks[offset / 32] - done + __popc(bits[offset / 32] & below);
          if (!SELECTING) atomicExch(columns + place, product.column);
          accumulate(sums + place, product);
        });
        team::sync();
        output.add(count, [&](int i) {
          const int column = SELECTING ? low + find_bit(bits, ranks, words, done + i) : columns[i];
          return Entry{column, sums[i]};
        });
        word = end, done += count, written += count;
      }
    });
    output.finish();
  }
#else
  static __device__ int count(const Problem& p, const Job& job, Memory& memory) {
    if (WINDOW && p.sets_aside(job)) return 0;
    int added = 0;
    each_window(job, memory,
                [&](Window window, int) { added += mark_all(p, job, window, memory); });
    return team::sum(added);
  }
#endif
};
