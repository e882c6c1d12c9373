// One block's tile of a pass's product, on the tensor cores. The sums end in shared memory.
//
// A sum does not care about the order of its terms. So of each eight, lane 4g + t takes terms 2t
// and 2t + 1, which are one read where the depth is contiguous.
//
// Macros: those of warp_mma.cuh, and ROOM (bytes of shared memory).

#include "../warp_mma.cuh"

struct alignas(2 * sizeof(REAL)) Pair {
  REAL first, second;
};

// EXTENT rows of the left factor, or columns of the right one, for one stage.
template <int EXTENT, int DEPTH, bool DEPTH_LAST>
struct alignas(16) Panel {
  static constexpr int LINES = DEPTH_LAST ? EXTENT : DEPTH, LENGTH = DEPTH_LAST ? DEPTH : EXTENT;
  static constexpr int VECTOR = 16 / sizeof(REAL), LINES_AT_ONCE = THREADS * VECTOR / LENGTH;
  static_assert(LINES % LINES_AT_ONCE == 0, "every thread copies as much");
  REAL cells[LINES][LENGTH + (DEPTH_LAST ? 8 : 4)];  // padded so that lanes meet in no bank

  // Each thread copies the same place along every LINES_AT_ONCE-th line, a stage at a time.
  struct Reader {
    const REAL* from;
    Index pitch;
    int along, first_line, extent;

    __device__ Reader(const Matrix& matrix, int first, int size)
        : pitch(matrix.pitch), along(threadIdx.x * VECTOR % LENGTH),
          first_line(threadIdx.x * VECTOR / LENGTH), extent(size - first) {
      from = DEPTH_LAST ? matrix.at(first + first_line, along) : matrix.at(first_line, first + along);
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

  __device__ Pair pair(int i, int k) const {
    if constexpr (DEPTH_LAST) return (const Pair&)cells[i][k];
    else return {cells[k][i], cells[k + 1][i]};
  }
};

// Where a tile lies, and its sums: (parts, rows, columns + 8).
struct Tile {
  int first_row, first_column, rows, columns, parts;
};

// Warps share out the tile in patches of PATCH_ROWS x PATCH_COLUMNS, and those left over its depth.
template <int ROWS, int COLUMNS, int PATCH_ROWS, int PATCH_COLUMNS, int DEPTH, bool LEFT_DEPTH_LAST,
          bool RIGHT_DEPTH_LAST>
__device__ __forceinline__ Tile multiply(const Pass& pass, int tile, REAL* room) {
  constexpr int PATCHES = ROWS / PATCH_ROWS * COLUMNS / PATCH_COLUMNS, PARTS = WARPS / PATCHES;
  constexpr int STRIPS = PATCH_ROWS / 16, BANDS = PATCH_COLUMNS / 8;
  constexpr int SHARE = DEPTH / PARTS, RUN = WIDE ? 1 : 2;  // instructions between exact additions
  using Rows = Panel<ROWS, DEPTH, LEFT_DEPTH_LAST>;
  using Columns = Panel<COLUMNS, DEPTH, RIGHT_DEPTH_LAST>;
  struct Stage {
    Rows left;
    Columns right;
  };
  constexpr int STAGES = ROOM / sizeof(Stage) < 8 ? ROOM / sizeof(Stage) : 8;
  static_assert(STAGES >= 2 && PARTS * ROWS * (COLUMNS + 8) * sizeof(REAL) <= ROOM, "it fits");
  Stage* const stages = (Stage*)room;

  const int first_row = tile % pass.row_tiles * ROWS, first_column = tile / pass.row_tiles * COLUMNS;
  const int depth = pass.depth, steps = (depth + DEPTH - 1) / DEPTH;
  typename Rows::Reader left(pass.left, first_row, pass.rows);
  typename Columns::Reader right(pass.right, first_column, pass.columns);
  int fetched = 0, free_stage = 0;
  auto fetch = [&] {
    if (fetched < depth) {
      left.fetch(stages[free_stage].left, depth - fetched);
      right.fetch(stages[free_stage].right, depth - fetched);
    }
    commit_copies();
    fetched += DEPTH;
    free_stage = free_stage + 1 == STAGES ? 0 : free_stage + 1;
  };
#pragma unroll 1
  for (int i = 1; i < STAGES; ++i) fetch();

  const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  const int part = warp / PATCHES, row = warp % (ROWS / PATCH_ROWS) * PATCH_ROWS + g;
  const int column = warp % PATCHES / (ROWS / PATCH_ROWS) * PATCH_COLUMNS;
  REAL totals[STRIPS][BANDS][4] = {};
#pragma unroll 1
  for (int step = 0, now = 0; step < steps; ++step, now = now + 1 == STAGES ? 0 : now + 1) {
    await_copies<STAGES - 2>();
    __syncthreads();  // publishes this stage and frees the last
    fetch();
    if (step * DEPTH + part * SHARE >= depth) continue;
    const Stage& stage = stages[now];
    UNROLLED(run, SHARE / 8 / RUN) {
      const int k = part * SHARE + run * RUN * 8 + 2 * t;
      Right b[BANDS][RUN];
      UNROLLED(band, BANDS) UNROLLED(i, RUN) {
        const Pair terms = stage.right.pair(column + band * 8 + g, k + 8 * i);
        b[band][i] = right_of(terms.first, terms.second);
      }
      UNROLLED(strip, STRIPS) {
        REAL sums[BANDS][4] = {};
        UNROLLED(i, RUN) {
          const Pair upper = stage.left.pair(row + strip * 16, k + 8 * i);
          const Pair lower = stage.left.pair(row + strip * 16 + 8, k + 8 * i);
          const Left a = left_of(upper.first, lower.first, upper.second, lower.second);
          UNROLLED(band, BANDS)
            multiply_add(WIDE || COARSE ? totals[strip][band] : sums[band], a, b[band][i]);
        }
        UNROLLED(band, WIDE || COARSE ? 0 : BANDS) UNROLLED(i, 4)
          totals[strip][band][i] += sums[band][i];
      }
    }
  }

  __syncthreads();
  REAL* const mine = room + (part * ROWS + row) * (COLUMNS + 8) + column + 2 * t;
  UNROLLED(strip, STRIPS) UNROLLED(band, BANDS) UNROLLED(half, 2) {
    const REAL* const two = totals[strip][band] + 2 * half;
    (Pair&)mine[(strip * 16 + half * 8) * (COLUMNS + 8) + band * 8] = {two[0], two[1]};
  }
  __syncthreads();
  return {first_row, first_column, ROWS, COLUMNS, PARTS};
}
