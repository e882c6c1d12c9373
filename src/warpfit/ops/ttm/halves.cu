// Tensor times matrix for float32 values of known range, on the float16 tensor cores.
//
// A scaled value is the sum of two float16 halves, 22 bits in all, and three products of halves
// (high x high, low x high, high x low) are as accurate as float32 at half the cost of TF32.
//
// Macros: ROWS, COLUMNS, DEPTH (a block's tile), STAGES (tiles in flight), VECTOR (floats in one
// copy), DEPTH_LAST (whether `after` is 1) and LOW_HALVES (0 keeps only high x high).
//
// A sum does not care about the order of its terms, nor a tile about the order of its rows. So
// of each 32 x 16 piece, lane 4g + t takes the 4 x 4 square at (4g, 4t), which is four 16-byte
// reads whichever axis is contiguous, and `pack` lays the matrix out to match.

using Index = long long;

constexpr int WARP = 32;
constexpr int THREADS = ROWS;  // a warp owns 32 rows and all the columns
constexpr int BANDS = COLUMNS / 8;
constexpr int PIECES = DEPTH / 16;
constexpr int FRAGMENTS = PIECES * BANDS * WARP;
// In memory a tile is LINES contiguous runs of LENGTH floats.
constexpr int LINES = DEPTH_LAST ? ROWS : DEPTH, LENGTH = DEPTH_LAST ? DEPTH : ROWS;
constexpr int LINES_AT_ONCE = THREADS * VECTOR / LENGTH;
static_assert(ROWS % WARP == 0 && COLUMNS % 8 == 0 && DEPTH % 32 == 0, "whole mma tiles");
static_assert(THREADS * VECTOR % LENGTH == 0 && LINES % LINES_AT_ONCE == 0, "whole lines");

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); ++name)

struct Halves {
  unsigned high, low;  // two float16 each
};
struct alignas(16) Fragment {
  Halves first, second;  // one lane's four entries of a 16 x 8 piece of the matrix
};
struct Stage {
  alignas(16) float x[LINES][LENGTH];
  Fragment matrix[FRAGMENTS];
};

__device__ Halves split(float a, float b) {
  Halves halves;
  asm("{ .reg .f16 a16, b16; .reg .f32 a32, b32;\n"
      "  cvt.rn.f16x2.f32 %0, %3, %2;  mov.b32 {a16, b16}, %0;\n"
      "  cvt.f32.f16 a32, a16;  sub.f32 a32, %2, a32;\n"
      "  cvt.f32.f16 b32, b16;  sub.f32 b32, %3, b32;\n"
      "  cvt.rn.f16x2.f32 %1, b32, a32; }"
      : "=&r"(halves.high), "=r"(halves.low) : "f"(a), "f"(b));
  return halves;
}

__device__ void mma(float (&sum)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Start a copy to shared memory. If not `wanted`, it reads nothing and writes zeros.
template <int BYTES>
__device__ void copy_async(void* to, const void* from, bool wanted) {
  const unsigned address = __cvta_generic_to_shared(to);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global" PREFETCH " [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(from), "r"(wanted ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global" PREFETCH " [%0], [%1], %2, %3;"
                 :: "r"(address), "l"(from), "n"(BYTES), "r"(wanted ? BYTES : 0) : "memory");
}

__device__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

__device__ void await_oldest_copies() {
  asm volatile("cp.async.wait_group %0;" :: "n"(STAGES - 2) : "memory");
}

// Where a float sits in its line, so that eight lanes' 16-byte reads meet in no bank.
__device__ int swizzle(int line, int along) {
  return along ^ (DEPTH_LAST ? line / 4 % 2 * 16 : line / 4 % 4 * 8);
}

// Where the middle-axis fibre `row` of a (before, size, after) view starts.
__device__ Index fibre_start(Index row, Index size, Index after) {
  return row / after * after * (size - 1) + row;
}

// One thread a fragment, in the order (column tile, piece, band, lane), padded with zeros.
extern "C" __global__ void __launch_bounds__(THREADS)
pack(const float* __restrict__ matrix, Fragment* __restrict__ packed, Index columns, Index depth,
     Index column_stride, Index depth_stride, Index pieces, double scale) {
  const Index place = Index(blockIdx.x) * THREADS + threadIdx.x;
  const int lane = place % WARP, band = place / WARP % BANDS;
  const Index piece = place / (WARP * BANDS);
  if (piece >= pieces) return;
  const Index column = Index(blockIdx.y) * COLUMNS + band * 8 + lane / 4;
  float value[4];
  UNROLLED(i, 4) {
    const Index k = piece * 16 + lane % 4 * 4 + i;
    const bool inside = column < columns && k < depth;
    value[i] = inside ? matrix[column * column_stride + k * depth_stride] * float(scale) : 0;
  }
  packed[blockIdx.y * pieces * BANDS * WARP + place] = {split(value[0], value[1]),
                                                        split(value[2], value[3])};
}

// Add one stage's product to `total`, indexed by band, pair of rows, and mma result.
__device__ __forceinline__ void multiply(const Stage& stage, float scale,
                                         float (&total)[BANDS][2][4]) {
  const int lane = threadIdx.x % WARP, row = threadIdx.x / 4 * 4;
  UNROLLED(pair, PIECES / 2) {
    // Read two squares of x and split them.
    unsigned high[2][2][4], low[2][2][4];
    UNROLLED(p, 2) {
      const int k = (2 * pair + p) * 16 + lane % 4 * 4;
      float square[4][4];  // row, depth
      UNROLLED(i, 4) {
        const int line = (DEPTH_LAST ? row : k) + i;
        const float4 run = (const float4&)stage.x[line][swizzle(line, DEPTH_LAST ? k : row)];
        const float values[4] = {run.x, run.y, run.z, run.w};
        UNROLLED(j, 4) (DEPTH_LAST ? square[i][j] : square[j][i]) = values[j] * scale;
      }
      UNROLLED(m, 2) UNROLLED(i, 4) {
        const float* two = square[2 * m + i % 2] + i / 2 * 2;
        const Halves halves = split(two[0], two[1]);
        high[p][m][i] = halves.high;
        low[p][m][i] = halves.low;
      }
    }
    // Tensor cores truncate as they add: small terms go first, and the long sum stays outside.
    UNROLLED(band, BANDS) {
      Fragment b[2];
      UNROLLED(p, 2) b[p] = stage.matrix[((2 * pair + p) * BANDS + band) * WARP + lane];
      UNROLLED(m, 2) {
        float part[4] = {};
        UNROLLED(p, LOW_HALVES ? 2 : 0) {
          mma(part, low[p][m], b[p].first.high, b[p].second.high);
          mma(part, high[p][m], b[p].first.low, b[p].second.low);
        }
        UNROLLED(p, 2) mma(part, high[p][m], b[p].first.high, b[p].second.high);
        UNROLLED(i, 4) total[band][m][i] += part[i];
      }
    }
  }
}

// Grid (row tiles x column tiles, splits of the depth). `out` is (splits, rows / out_after,
// columns, out_after). Neighbouring blocks share a tile of x, and find it in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
contract(const float* __restrict__ x, const Fragment* __restrict__ packed, float* __restrict__ out,
         Index rows, Index columns, Index depth, Index after, Index out_after, Index split_steps,
         double x_scale, double out_scale) {
  extern __shared__ Stage stages[];
  const int column_tiles = (columns + COLUMNS - 1) / COLUMNS;
  const int column_tile = blockIdx.x % column_tiles;
  const Index first_row = Index(blockIdx.x / column_tiles) * ROWS;
  const Index all_steps = (depth + DEPTH - 1) / DEPTH, first_step = blockIdx.y * split_steps;
  const int steps = min(split_steps, all_steps - first_step);

  // Each thread copies the same place along every LINES_AT_ONCE-th line.
  const int along = threadIdx.x * VECTOR % LENGTH, first_line = threadIdx.x * VECTOR / LENGTH;
  const int rows_left = min(rows - first_row, Index(ROWS));
  const Index pitch = DEPTH_LAST ? depth : after;
  Index depth_left = depth - first_step * DEPTH;
  x += first_line * pitch + first_step * DEPTH * after;
  x += DEPTH_LAST ? first_row * depth + along : fibre_start(first_row + along, depth, after);
  packed += (column_tile * all_steps + first_step) * FRAGMENTS;
  auto fetch = [&](Stage& stage) {
    const int left = min(depth_left, Index(DEPTH));
    const int lines = along < (DEPTH_LAST ? left : rows_left) ? (DEPTH_LAST ? rows_left : left) : 0;
    const float* from = x;
    UNROLLED(i, LINES / LINES_AT_ONCE) {
      const int line = first_line + i * LINES_AT_ONCE;
      copy_async<4 * VECTOR>(&stage.x[line][swizzle(line, along)], from, line < lines);
      from += LINES_AT_ONCE * pitch;
    }
    UNROLLED(i, (FRAGMENTS + THREADS - 1) / THREADS) {
      const int place = threadIdx.x + i * THREADS;
      if (place < FRAGMENTS) copy_async<16>(stage.matrix + place, packed + place, true);
    }
    x += DEPTH * after;
    packed += FRAGMENTS;
    depth_left -= DEPTH;
  };

  // STAGES - 1 tiles are in flight. The barrier publishes one and frees the last one used.
  float total[BANDS][2][4] = {};
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    if (step >= 0) {
      await_oldest_copies();
      __syncthreads();
    }
    const int ahead = step + STAGES - 1;
    if (ahead < steps) fetch(stages[ahead % STAGES]);
    commit_copies();
    if (step >= 0) multiply(stages[step % STAGES], x_scale, total);
  }

  // A thread has four neighbouring rows of two columns in each band.
  const Index row = first_row + threadIdx.x / 4 * 4;
  const int first_column = column_tile * COLUMNS + threadIdx.x % 4 * 2;
  const float scale = out_scale;
  out += blockIdx.y * rows * columns + first_column * out_after;
  if (out_after % 4 == 0) {
    out += fibre_start(row, columns, out_after);
    UNROLLED(band, BANDS) UNROLLED(c, 2) {
      const auto& sums = total[band];
      if (row < rows && first_column + band * 8 + c < columns)
        (float4&)out[(band * 8 + c) * out_after] = {sums[0][c] * scale, sums[0][c + 2] * scale,
                                                    sums[1][c] * scale, sums[1][c + 2] * scale};
    }
  } else {
    UNROLLED(i, 4) {
      float* fibre = out + fibre_start(row + i, columns, out_after);
      UNROLLED(band, BANDS) UNROLLED(c, 2) {
        if (row + i < rows && first_column + band * 8 + c < columns)
          fibre[(band * 8 + c) * out_after] = total[band][i / 2][i % 2 * 2 + c] * scale;
      }
    }
  }
}
