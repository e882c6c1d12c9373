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

  // Where slots have no sums, the lower of two columns takes a slot and the other moves on, since
  // atomicMin costs half of atomicCAS.
  static __device__ int probe(int* key, int column) {
    return NUMERIC ? atomicCAS(key, NO_COLUMN, column) : atomicMin(key, column);
  }

  // The whole warp probes until its last lane is done. Lanes that left a loop of atomics early
  // would stay apart from the others, and make every later step slow.
  static __device__ int insert(int* keys, int column, bool real, int& added) {
    unsigned slot = home(column);
    int found = real ? probe(keys + slot, column) : column;
    while (__any_sync(FULL_MASK, found != NO_COLUMN && found != column)) {
      if (found == NO_COLUMN || found == column) continue;
      if (!NUMERIC) column = max(column, found);
      slot = (slot + 1) % SLOTS, found = probe(keys + slot, column);
    }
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
    sort_list<SIZE, CAPACITY>(table.list);
    return total;
  }

#if SELECTING
  // The cut is found in the table, so that only what may stay needs sorting.
  static __device__ void write(const Problem& p, const Job& job, Memory& table) {
    Output<SIZE> output(p, job, table.line);
    const auto at = [&](int slot) {
      const Contender held = {table.sums[slot], table.keys[slot]};
      return held.order == NO_COLUMN ? Contender{} : held;
    };
    const auto entry_of = [&](int column) { return look_up(table, column); };
    Cut cut;
    if (p.counts) {
      output.kept = output.count_above(output.floor, SLOTS, at);
    } else if (!output.settles(SLOTS, at, entry_of, cut)) {
      const int listed = list_in_order(table, [&](int slot) {
        return cut.ties ? at(slot).key() >= cut.key : at(slot).key() > cut.key;
      });
      output.append(cut, listed, [&](int i) { return entry_of(table.list[i]); });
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
    walk_products<SUMS>(p, job, {}, table.line, [&](Product product) {
      const int slot = insert(table.keys, product.column, product.real, added);
      if (product.real) accumulate(table.sums + slot, product);
    });
    team::sync();
    write(p, job, table);
  }
#else
  static __device__ int count(const Problem& p, const Job& job, Memory& table) {
    team::fill(table.keys, sizeof table.keys, NO_COLUMN);
    int added = 0;
    walk_columns(p, job, {}, table.line, [&](Columns columns) {
      UNROLLED(u, BATCH) insert(table.keys, columns.at[u], columns.real[u], added);
    });
    return team::sum(added);
  }
#endif
};
