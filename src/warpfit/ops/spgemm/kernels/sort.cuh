// Sorting, and the rows that are short enough to sort all their products.

// A bitonic sort of EACH keys a thread. It works in registers, and goes through the `list` in
// shared memory only between warps. A merge first pairs mirrored places, so that every run rises.
template <int SIZE, int EACH>
struct Bitonic {
  using team = Team<SIZE>;
  struct alignas(EACH < 4 ? 4 * EACH : 16) Keys {
    int at[EACH];
  };

  template <int STRIDE, bool MIRRORED>
  static __device__ void merge_within(Keys& keys) {
    UNROLLED(i, EACH) {
      if (i & STRIDE) continue;
      const int j = i ^ (MIRRORED ? 2 * STRIDE - 1 : STRIDE), low = min(keys.at[i], keys.at[j]);
      keys.at[j] = max(keys.at[i], keys.at[j]), keys.at[i] = low;
    }
    if constexpr (STRIDE > 1) merge_within<STRIDE / 2, false>(keys);
  }

  template <int STRIDE>
  static __device__ void sort_within(Keys& keys) {
    if constexpr (STRIDE > 1) sort_within<STRIDE / 2>(keys);
    merge_within<STRIDE, true>(keys);
  }

  template <bool MIRRORED>
  static __device__ void exchange(Keys& keys, Keys* list, int stride) {
    const int partner = MIRRORED ? 2 * stride - 1 : stride;
    Keys other;
    if (SIZE > WARP && stride >= WARP) {
      list[team::rank()] = keys;
      team::sync();
      other = list[team::rank() ^ partner];
      team::sync();
    } else {
      UNROLLED(i, EACH) other.at[i] = __shfl_xor_sync(FULL_MASK, keys.at[i], partner);
    }
    UNROLLED(i, EACH) {
      const int key = other.at[MIRRORED ? EACH - 1 - i : i];
      if ((key < keys.at[i]) != bool(team::rank() & stride)) keys.at[i] = key;
    }
  }

  static __device__ void sort(int* memory) {
    Keys* const list = (Keys*)memory;
    Keys keys = list[team::rank()];
    if constexpr (EACH > 1) sort_within<EACH / 2>(keys);
    constexpr int UNROLLING = SIZE == WARP ? SIZE : 1;  // others gain nothing from longer code
#pragma unroll UNROLLING
    for (int run = 1; run < SIZE; run *= 2) {
      exchange<true>(keys, list, run);
#pragma unroll UNROLLING
      for (int stride = run / 2; stride > 0; stride /= 2) exchange<false>(keys, list, stride);
      if constexpr (EACH > 1) merge_within<EACH / 2, false>(keys);
    }
    list[team::rank()] = keys;
  }
};

// Sorts a list of keys, which NO_COLUMN pads to CAPACITY. Barriers come before and after.
template <int SIZE, int CAPACITY>
__device__ void sort_list(int* list) {
  Team<SIZE>::sync();
  Bitonic<SIZE, CAPACITY / SIZE>::sort(list);
  Team<SIZE>::sync();
}

// A row of up to PLACES products, sorted by keys that hold both their column and their place.
// Where few products share a column, that costs less than a table, whose keys need sorting too.
template <int SIZE, int PLACES>
struct Sort {
  using team = Team<SIZE>;
  static constexpr int TEAM = SIZE;
  static_assert(SIZE <= WARP, "a ballot numbers the outputs");

  struct alignas(16) Memory {
    int keys[PLACES];
    int padding[SIZE];  // puts the teams of a warp on different banks
    Value products[PLACES];
    Line<SIZE> line;
  };

  static __device__ void compute(const Problem& p, const Job& job, Memory& memory) {
    team::fill(memory.keys, sizeof memory.keys, NO_COLUMN);
    walk_products<LIST>(p, job, {}, memory.line, [&](Product product) {
      if (!product.real) return;
      memory.keys[product.place] = (product.column - job.first) * PLACES + product.place;
      memory.products[product.place] = product.value();
    });
    sort_list<SIZE, PLACES>(memory.keys);

    // The first product of each column adds up the others.
    OutIndex written = job.c_start;
#pragma unroll 1
    for (int i = team::rank(); team::goes_on(i - team::rank() < job.products); i += SIZE) {
      const unsigned key = memory.keys[i];
      const bool leads = key != NO_COLUMN && (i == 0 || (key ^ memory.keys[i - 1]) >= PLACES);
      const LaneMask leaders = team::own_bits(__ballot_sync(FULL_MASK, leads));
      if (leads) {
        Value sum = memory.products[key % PLACES];
        for (int j = i + 1; j < PLACES && (key ^ memory.keys[j]) < PLACES; ++j)
          sum = sum + memory.products[memory.keys[j] & (PLACES - 1)];
        const int before = count_lanes(leaders & lanes_below(team::rank()));
        p.write(written + before, job.first + key / PLACES, sum);
      }
      written += count_lanes(leaders);
    }
  }
};
