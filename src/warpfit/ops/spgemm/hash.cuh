// A row in a hash table, at most half full. Its cost does not depend on where the columns lie.

template <int SIZE, int SLOTS>
struct Hash {
  using team = Team<SIZE>;
  static constexpr int TEAM = SIZE, CAPACITY = SLOTS / 2;

  // Once the walk is over, the list of columns takes the place of its segments.
  struct alignas(16) Memory {
    int keys[SLOTS];
#if NUMERIC
    Value sums[SLOTS];
#endif
    union {
      Segment segments[SIZE];
      int list[NUMERIC ? CAPACITY : 1];
    };
  };

  // Fibonacci hashing spreads the even strides of meshes.
  static __device__ int home(int column) {
#if HASH == 1
    return (__umulhi((column >> 4) * 2654435769u, SLOTS) + column) % unsigned(SLOTS);
#else
    return __umulhi(column * 2654435769u, SLOTS);
#endif
  }

  static __device__ int after(int slot, int probe) {
    return unsigned(slot + (PROBE == 0 ? 1 : PROBE == 1 ? probe : 17 * probe)) % SLOTS;
  }

  static __device__ int insert(int* keys, int column, int& added) {
    for (int slot = home(column), probe = 1;; slot = after(slot, probe++)) {
#if PEEK
      if (((volatile int*)keys)[slot] == column) return slot;
#endif
      const int found = atomicCAS(keys + slot, NO_COLUMN, column);
      added += found == NO_COLUMN;
      if (found == NO_COLUMN || found == column) return slot;
    }
  }

#if NUMERIC
  static __device__ void list_in_order(Memory& table, int outputs) {
    constexpr int EACH = SLOTS / SIZE;
    int keys[EACH], count = 0, total;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
      keys[i] = table.keys[i * SIZE + team::rank()];
      count += keys[i] != NO_COLUMN;
    }
    team::fill(table.list, sizeof table.list, NO_COLUMN);
    int place = team::scan(count, total);
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (keys[i] != NO_COLUMN) table.list[place++] = keys[i];
    team::sync();
    if constexpr (CHEAP_NUMERIC) {
      team::template sort<EACH / 2>(table.list);
    } else {  // the usual sort: count the smaller keys
      int places[EACH / 2] = {};
#pragma unroll
      for (int i = 0; i < EACH / 2; ++i) keys[i] = table.list[i * SIZE + team::rank()];
      for (int j = 0; j < outputs; ++j)
#pragma unroll
        for (int i = 0; i < EACH / 2; ++i) places[i] += table.list[j] < keys[i];
      team::sync();
#pragma unroll
      for (int i = 0; i < EACH / 2; ++i)
        if (keys[i] != NO_COLUMN) table.list[places[i]] = keys[i];
    }
    team::sync();
  }

  static __device__ void compute(const Operands& m, const Job& job, Memory& table) {
    team::fill(table.keys, sizeof table.keys, NO_COLUMN);
    team::fill(table.sums, sizeof table.sums, 0);
    int added = 0;
    walk<SIZE, true>(m, job, {}, table.segments, [&](int column, Value product, bool alone) {
      accumulate(table.sums + insert(table.keys, column, added), product, alone);
    });
    team::sync();
    if (!m.known_columns) list_in_order(table, job.outputs);
    for (int i = team::rank(); i < job.outputs; i += SIZE) {
      const int column = m.known_columns ? m.known_columns[job.c_start + i] : table.list[i];
      int slot = home(column);
      for (int probe = 1; table.keys[slot] != column;) slot = after(slot, probe++);
      m.write(job.c_start + i, column, table.sums[slot]);
    }
  }
#else
  static __device__ int count(const Operands& m, const Job& job, Memory& table) {
    team::fill(table.keys, sizeof table.keys, NO_COLUMN);
    int added = 0;
    walk<SIZE, false>(m, job, {}, table.segments,
                      [&](int column, Value, bool) { insert(table.keys, column, added); });
    return team::sum(added);
  }
#endif
};
