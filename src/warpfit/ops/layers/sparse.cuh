// The passes that read sparse rows: products with a batch or its transpose, and loads.
//
// Macros: SPARSE_COLUMNS (the most of a tile, four for each lane), and GATHERS (a warp's rows of
// the right factor that are in flight together).

static_assert(SPARSE_COLUMNS <= 4 * WARP, "a warp spans a tile");

// CSR, with the row of each entry too. No pass writes it, so it may be read before the barrier.
struct Entries {
  const Index *pointers, *rows, *columns;
  const REAL* values;
};

// Where the sample has an entry in column `first`, `first + WARP` and so on, it replaces the value.
template <int N>
__device__ void overlay(REAL (&values)[N], const Entries x, Index sample, int first) {
  const Index start = x.pointers[sample];
  const int length = x.pointers[sample + 1] - start;
  const Index* const columns = x.columns + start;
  int found[N] = {};  // by binary search, the last entry that is not past the column
  for (int span = length; span > 1; span -= span / 2)
    UNROLLED(i, N) found[i] += columns[found[i] + span / 2] <= first + i * WARP ? span / 2 : 0;
  UNROLLED(i, N)
    if (length && columns[found[i]] == first + i * WARP) values[i] = x.values[start + found[i]];
}

// A tile of a product whose left factor is sparse. Those of all steps lie one above the other.
//
// For each entry, a warp gathers a row of the right factor. Warps share out the tile's rows or, if
// there are WARPS parts, its entries. Either way a sum has one owner, and a fixed order.
__device__ __forceinline__ Tile by_entries(const Pass& pass, int number, int step, REAL* scratch,
                                           Barrier& barrier) {
  const int parts = pass.variant;
  const Tile tile = {number % pass.row_tiles * pass.sparse_rows,
                     number / pass.row_tiles << pass.log_columns, pass.sparse_rows,
                     pass.log_columns, parts};
  const Entries x = *(const Entries*)pass.left.cells;
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pitch = tile.columns() + 8;
  const int rows = min(tile.rows, pass.rows - tile.first_row);
  const Index top = Index(step) * pass.rows + tile.first_row;
  Index next = x.pointers[top + (parts > 1 ? 0 : rows * warp / WARPS)];
  Index stop = x.pointers[top + (parts > 1 ? rows : rows * (warp + 1) / WARPS)];
  if (parts > 1) {
    const Index count = stop - next;
    stop = next + count * (warp + 1) / WARPS, next += count * warp / WARPS;
  }
  struct Entry {
    int row, column;
    REAL value;
  };
  auto entry_at = [&](Index i) {
    return i < stop ? Entry{int(x.rows[i] - top), int(x.columns[i]), x.values[i]} : Entry{};
  };
  Entry coming = entry_at(next + lane);

  barrier.wait();
  for (int i = threadIdx.x; i < parts * tile.rows * pitch / 4; i += THREADS)
    ((Quad*)scratch)[i] = {};
  __syncthreads();
  const int column = tile.first_column + 4 * lane;
  const bool inside = 4 * lane < tile.columns() && column < pass.columns;
  REAL* const sums = scratch + (parts > 1 ? warp * tile.rows * pitch : 0) + 4 * lane;
  const Matrix right = pass.right;
  for (; next < stop; next += WARP) {
    const Entry own = coming;
    const int count = stop - next < WARP ? stop - next : WARP;
    coming = entry_at(next + WARP + lane);
    // A run of one row's terms adds up in registers. It ends with the row, or with these entries.
    const int row_after = __shfl_sync(FULL_MASK, own.row, min(lane + 1, WARP - 1));
    const LaneMask ends =
        __ballot_sync(FULL_MASK, lane < count && (lane + 1 == count || row_after != own.row));
    Quad run = {};
#pragma unroll 1
    for (int first = 0; first < count; first += GATHERS) {
      Quad terms[GATHERS];
      UNROLLED(i, GATHERS) {
        const int source = __shfl_sync(FULL_MASK, own.column, first + i);
        terms[i] = inside && first + i < count ? *(const Quad*)right.at(source, column) : Quad{};
      }
      UNROLLED(i, GATHERS) {
        const REAL value = __shfl_sync(FULL_MASK, own.value, first + i);
        const int row = __shfl_sync(FULL_MASK, own.row, first + i);
        UNROLLED(j, 4) run.at[j] += value * terms[i].at[j];
        if (inside && ends >> first + i & 1) {
          Quad& total = (Quad&)sums[row * pitch];
          UNROLLED(j, 4) run.at[j] += total.at[j];
          total = run, run = {};
        }
      }
    }
  }
  __syncthreads();
  return tile;
}
