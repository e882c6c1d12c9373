// Bring the factors of one tile of a product into shared memory, a stage of their depth at a time.
//
// A sum does not care about the order of its terms. So of each eight, lane 4g + t takes terms 2t
// and 2t + 1, which are one read where the depth is contiguous.
//
// Macros: those of warp_mma.cuh, and SCRATCH_BYTES (of shared memory).

#include "../include/warp_mma.cuh"

__device__ Left left_of(const Pair& upper, const Pair& lower) {
  return left_of(upper.first, lower.first, upper.second, lower.second);
}

// EXTENT rows of the left factor, or columns of the right one.
template <int EXTENT, int DEPTH, bool DEPTH_LAST>
struct alignas(16) Panel {
  static constexpr int LINES = DEPTH_LAST ? EXTENT : DEPTH, LENGTH = DEPTH_LAST ? DEPTH : EXTENT;
  static constexpr int VECTOR = 16 / sizeof(REAL), LINES_AT_ONCE = THREADS * VECTOR / LENGTH;
  static_assert(LINES % LINES_AT_ONCE == 0, "every thread copies as much");
  REAL cells[LINES][LENGTH + (DEPTH_LAST ? 8 : 4)];  // padded so that lanes meet in no bank

  // Each thread copies the same place along every LINES_AT_ONCE-th line.
  struct Reader {
    const REAL* from;
    Index pitch;
    int along, first_line, extent;

    __device__ Reader(const Matrix& matrix, int first, int size)
        : pitch(matrix.pitch), along(threadIdx.x * VECTOR % LENGTH),
          first_line(threadIdx.x * VECTOR / LENGTH), extent(size - first) {
      from = matrix.at(first_line + (DEPTH_LAST ? first : 0), along + (DEPTH_LAST ? 0 : first));
    }

    __device__ void fetch(Panel& panel, int depth) {
      const int lines = along < (DEPTH_LAST ? depth : extent) ? (DEPTH_LAST ? extent : depth) : 0;
      UNROLLED(i, LINES / LINES_AT_ONCE) {
        const int line = first_line + i * LINES_AT_ONCE;
        copy_async<16>(&panel.cells[line][along], from + i * LINES_AT_ONCE * pitch, line < lines);
      }
      from += DEPTH_LAST ? DEPTH : DEPTH * pitch;
    }
  };

  // This lane's two of the eight terms from `k` on, for its one of the eight places from `i` on.
  __device__ Pair pair(int i, int k) const {
    i += threadIdx.x % WARP / 4, k += threadIdx.x % 4 * 2;
    if constexpr (DEPTH_LAST) return (const Pair&)cells[i][k];
    else return {cells[k][i], cells[k + 1][i]};
  }
};

// Where a tile lies, and the shape of its sums in shared memory: (parts, rows, columns + 8).
struct Tile {
  int first_row, first_column, rows, log_columns;
  int parts;  // 1, 2 or WARPS
  __device__ int columns() const { return 1 << log_columns; }
  __device__ int quads() const { return rows << log_columns - 2; }
};

// Its stages lie after the first RESERVED bytes of scratch memory.
template <int ROWS, int COLUMNS, int DEPTH, bool LEFT_DEPTH_LAST, bool RIGHT_DEPTH_LAST,
          int RESERVED = 0>
struct Pipeline {
  using Rows = Panel<ROWS, DEPTH, LEFT_DEPTH_LAST>;
  using Columns = Panel<COLUMNS, DEPTH, RIGHT_DEPTH_LAST>;
  struct Stage {
    Rows rows;
    Columns columns;

    __device__ Left left(int row, int k) const {
      return left_of(rows.pair(row, k), rows.pair(row + 8, k));
    }
    __device__ Right right(int column, int k) const {
      const Pair terms = columns.pair(column, k);
      return right_of(terms.first, terms.second);
    }
  };
  static constexpr int FITTING = (SCRATCH_BYTES - RESERVED) / sizeof(Stage);
  static constexpr int STAGES = FITTING < 4 ? FITTING : 4;
  static_assert(STAGES >= 2, "one is read while another arrives");

  REAL* const scratch;
  const int first_row, first_column;
  typename Rows::Reader left;
  typename Columns::Reader right;
  int unfetched, turn = 0;

  __device__ Pipeline(const Pass& pass, int tile, REAL* scratch, Barrier& barrier)
      : scratch(scratch), first_row(tile % pass.row_tiles * ROWS),
        first_column(tile / pass.row_tiles * COLUMNS), left(pass.left, first_row, pass.rows),
        right(pass.right, first_column, pass.columns), unfetched(pass.depth) {
    barrier.wait();
#pragma unroll 1
    for (int i = 1; i < STAGES; ++i) fetch();
  }

  __device__ Stage& stage(int i) const { return ((Stage*)((char*)scratch + RESERVED))[i]; }

  // Once after each `next`.
  __device__ void fetch() {
    if (unfetched > 0) {
      left.fetch(stage(turn).rows, unfetched);
      right.fetch(stage(turn).columns, unfetched);
    }
    commit_copies();
    unfetched -= DEPTH;
    turn = turn + 1 == STAGES ? 0 : turn + 1;
  }

  __device__ const Stage& next() const {
    await_copies<STAGES - 2>();
    __syncthreads();  // publishes this stage and frees the last
    return stage(turn + 1 == STAGES ? 0 : turn + 1);
  }

  // Each warp has the sums of one `part` of the depth, for the patch at `row` and `column`.
  template <int STRIPS, int BANDS>
  __device__ Tile finish(const REAL (&totals)[STRIPS][BANDS][4], int part, int row, int column) {
    constexpr int PITCH = COLUMNS + 8, PARTS = WARPS * STRIPS * 16 * BANDS * 8 / (ROWS * COLUMNS);
    static_assert(PARTS * ROWS * PITCH * sizeof(REAL) <= SCRATCH_BYTES, "the sums fit");
    row += part * ROWS + threadIdx.x % WARP / 4, column += threadIdx.x % 4 * 2;
    __syncthreads();
    UNROLLED(strip, STRIPS) UNROLLED(band, BANDS) UNROLLED(half, 2) {
      const REAL* const two = totals[strip][band] + 2 * half;
      (Pair&)scratch[(row + strip * 16 + half * 8) * PITCH + column + band * 8] = {two[0], two[1]};
    }
    __syncthreads();
    return {first_row, first_column, ROWS, __ffs(COLUMNS) - 1, PARTS};
  }
};
