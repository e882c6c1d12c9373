// A row in a hash table, at most half full. Its cost does not depend on where the columns lie.

template <int SIZE, int SLOTS>
struct Hash {
  using team = Team<SIZE>;
  static constexpr int TEAM = SIZE, CAPACITY = SLOTS / 2;

  // Once the walk is over, the list of columns takes the place of its line.
  struct alignas(16) Memory {
    int keys[SLOTS];
#if NUMERIC
    Value sums[SLOTS];
#endif
    union {
      Line<SIZE> line;
      int list[NUMERIC ? CAPACITY : 1];
    };
  };

  // Fibonacci hashing spreads the even strides of meshes.
  static __device__ unsigned home(int column) {
    return column * 2654435769u / ((1LL << 32) / SLOTS);
  }

  static __device__ int insert(int* keys, int column, int& added) {
    unsigned slot = home(column);
    int found;
    while (found = atomicCAS(keys + slot, NO_COLUMN, column), found != NO_COLUMN && found != column)
      slot = (slot + 1) % SLOTS;
    added += found == NO_COLUMN;
    return slot;
  }

#if NUMERIC
  static __device__ Entry look_up(const Memory& table, int column) {
    unsigned slot = home(column);
    while (table.keys[slot] != column) slot = (slot + 1) % SLOTS;
    return {column, table.sums[slot]};
  }

  // Lists the columns of the `wanted` slots, and counts them.
  template <class Wanted>
  static __device__ int list_in_order(Memory& table, Wanted wanted) {
    constexpr int EACH = SLOTS / SIZE;
    int keys[EACH], count = 0, total;
    UNROLLED(i, EACH) {
      const int slot = i * SIZE + team::rank();
      keys[i] = wanted(slot) ? table.keys[slot] : NO_COLUMN;
      count += keys[i] != NO_COLUMN;
    }
    team::fill(table.list, sizeof table.list, NO_COLUMN);
    int place = team::scan(count, total);
    UNROLLED(i, EACH)
      if (keys[i] != NO_COLUMN) table.list[place++] = keys[i];
    if (SELECTING && total <= WARP) {
      team::sync();
      if (team::rank() < WARP) Bitonic<WARP, 1>::sort(table.list);
      team::sync();
    } else {
      sort_list<SIZE, CAPACITY>(table.list);
    }
    return total;
  }

#if SELECTING
  // The cut is found in the table, so that only what may stay needs sorting.
  static __device__ void write(const Problem& p, const Job& job, Memory& table) {
    Output<SIZE> output(p, job, table.line);
    const auto key_at = [&](int slot) {
      return table.keys[slot] == NO_COLUMN ? ABSENT : key_of(table.sums[slot]);
    };
    HeldKeys<SLOTS / SIZE> keys;
    UNROLLED(i, SLOTS / SIZE) keys.at[i] = key_at(i * SIZE + team::rank());
    if (p.counts) {
      output.kept = output.count_above(output.floor, keys);
    } else {
      Cut cut = output.cut_of(keys);
      const int listed = list_in_order(table, [&](int slot) {
        return cut.ties ? key_at(slot) >= cut.key : key_at(slot) > cut.key;
      });
      output.append(cut, listed, [&](int i) { return look_up(table, table.list[i]); });
    }
    output.finish();
  }
#else
  static __device__ void write(const Problem& p, const Job& job, Memory& table) {
    if (!p.known_columns) list_in_order(table, [](int) { return true; });
#pragma unroll 1
    for (int i = team::rank(); i < job.outputs; i += SIZE) {
      const int column = p.known_columns ? p.known_columns[job.c_start + i] : table.list[i];
      p.write(job.c_start + i, column, look_up(table, column).value);
    }
  }
#endif

  static __device__ void compute(const Problem& p, const Job& job, Memory& table) {
    team::fill(table.keys, sizeof table.keys, NO_COLUMN);
    team::fill(table.sums, sizeof table.sums, 0);
    int added = 0;
    walk<SUMS>(p, job, {}, table.line, [&](Product product) {
      accumulate(table.sums + insert(table.keys, product.column, added), product);
    });
    team::sync();
    write(p, job, table);
  }
#else
  static __device__ int count(const Problem& p, const Job& job, Memory& table) {
    team::fill(table.keys, sizeof table.keys, NO_COLUMN);
    int added = 0;
    walk<COLUMNS>(p, job, {}, table.line,
                  [&](Product product) { insert(table.keys, product.column, added); });
    return team::sum(added);
  }
#endif
};
