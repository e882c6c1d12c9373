// A team visits the columns or the products of a row. Every lane of a warp makes each visit. The
// team meets at a barrier before the first, and not after the last.

#include "line.cuh"

constexpr int BATCH = 4;  // entries of b that a thread has in flight

// In a team of whole warps, all or none of a thread's columns are real, and some may be repeats.
struct Columns {
  int at[BATCH];
  bool real[BATCH];
};

// The aligned vector from `cell` on. Where the segment covers only a part, its ends are repeated.
__device__ Columns vector_of_columns(const Problem& p, const Segment& segment, int cell) {
  using Vector = AlignedVector<InIndex, BATCH, 16>;
  const InIndex entry = segment.offset + cell;
  const int low = segment.begin - cell, high = segment.end - cell;
  Vector found = {};
  if (entry < InIndex(p.b_vectors_end)) {
    found = *(const Vector*)(p.b_columns + entry);
  } else {
#pragma unroll 1  // as a loop, it costs the usual case nothing
    for (int i = 0; i < min(BATCH, high); ++i)
      UNROLLED(u, BATCH) if (u == i) found.at[u] = p.b_columns[entry + i];
  }
  Columns columns;
  UNROLLED(u, BATCH) columns.at[u] = u && u >= high ? columns.at[u - 1] : int(found.at[u]);
#pragma unroll
  for (int u = BATCH - 2; u >= 0; --u)
    if (u < low) columns.at[u] = columns.at[u + 1];
  UNROLLED(u, BATCH) columns.real[u] = true;
  return columns;
}

// Calls visit(Columns). A small team's rows of b are too short for vectors.
template <int SIZE, class Visit>
__device__ void walk_columns(const Problem& p, const Job& job, Window window, Line<SIZE>& line,
                             Visit visit) {
  constexpr int LANES = Team<SIZE>::LANES, CELLS = SIZE < WARP ? 1 : BATCH;
  each_line<COLUMNS, CELLS>(p, job, window, line, [&](Share<SIZE> share) {
#pragma unroll 1
    for (int first = share.first; Team<SIZE>::goes_on(first < share.stop);
         first += BATCH / CELLS * LANES) {
      Columns columns = {};
      if constexpr (CELLS > 1) {
        const Segment segment = share.segment_at(first);
        const int cell = (first + share.lane()) * CELLS;
        if (cell < segment.end) columns = vector_of_columns(p, segment, cell);
      } else {
        UNROLLED(u, BATCH) {
          const Segment segment = share.segment_at(first + u * LANES);
          const int place = first + u * LANES + share.lane();
          columns.at[u] = p.b_columns[segment.offset + min(place, segment.end - 1)];
          columns.real[u] = place < segment.end;
        }
      }
      visit(columns);
    }
  });
}

#if NUMERIC
struct Product {
  int column, place;
  Value scale, factor;
  bool real;    // or this thread has no product in this step
  bool joined;  // its factor is a sum of twins' products, and it has no scale
  bool alone;   // no other thread has this column in this step

  __device__ Value value() const { return joined ? factor : scale * factor; }
};

__device__ void accumulate(Value* sum, const Product& product) {
  if (product.alone) *sum = *sum + product.value();
  else add_in_shared(sum, product.value());
}

// This lane's products in the steps from `first` on.
template <bool BY_ROWS, int SIZE>
__device__ void load_batch(const Problem& p, Share<SIZE>& share, int first,
                           Product (&products)[BATCH]) {
  UNROLLED(u, BATCH) {
    const int step = first + u * share.LANES, place = step + share.lane();
    const Segment segment = BY_ROWS ? share.row_at(step) : share.segment_at(step);
    const InIndex entry = segment.offset + min(place, segment.end - 1);  // loads need no test
    products[u] = {int(p.b_columns[entry]), int(share.earlier + place), segment.scale,
                   p.b_values[entry], place < segment.end && (SIZE <= WARP || place < share.stop)};
  }
}

// The sum of all twins' products at this lane's place in a step.
template <int SIZE>
__device__ Product joined_product(const Problem& p, Share<SIZE>& share, int step) {
  const Segment segment = share.segment_at(step);
  const int place = step + share.lane();
  if (place >= segment.end) return {};
  const Twins twins = segment.twins;
  const InIndex entry = segment.offset + place;
  const Value* const scales = p.a_values + share.a_start + twins.first;
  const Value* const values = p.b_values + entry;
  Product product = {int(p.b_columns[entry]), place, {}, {}, true, true};
#pragma unroll 1
  for (int first = 0; first < twins.rows; first += BATCH) {
    Value left[BATCH] = {}, right[BATCH] = {};
    UNROLLED(u, BATCH)
      if (first + u < twins.rows)
        left[u] = scales[first + u], right[u] = values[(first + u) * twins.length];
    UNROLLED(u, BATCH) product.factor = product.factor + left[u] * right[u];
  }
  return product;
}

// Calls visit(Product).
template <Need NEED, int SIZE, class Visit>
__device__ void walk_products(const Problem& p, const Job& job, Window window, Line<SIZE>& line,
                              Visit visit) {
  constexpr int LANES = Team<SIZE>::LANES;
  each_line<NEED, 1>(p, job, window, line, [&](Share<SIZE> share) {
#pragma unroll 1
    for (int first = share.first; Team<SIZE>::goes_on(first < share.stop);
         first += share.joined ? LANES : BATCH * LANES) {
      if (share.joined) {
        visit(joined_product(p, share, first));
        continue;
      }
      Product products[BATCH];
      const auto visit_all = [&](bool alone) {
        UNROLLED(u, BATCH) {
          products[u].alone = alone;
          visit(products[u]);
          if (NEED == SUMS && SIZE <= WARP) __syncwarp();
        }
      };
      if (share.by_rows) load_batch<true>(p, share, first, products);
      else load_batch<false>(p, share, first, products);
      if (SIZE <= WARP && share.by_rows) visit_all(true);
      else visit_all(false);
    }
  });
}
#endif
