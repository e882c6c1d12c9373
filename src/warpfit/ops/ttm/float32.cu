// Tensor times matrix for float32, on the tensor cores.
//
// Each value is split into a high and a low part in a short FORMAT. Three products of parts
// (low x high, high x low, high x high) carry twice the format's precision.
//
// Macros: FORMAT (f16, bf16 or tf32), PARTS (1 drops the low parts), ROWS and COLUMNS (a block's
// tile), STAGES (tiles in flight), VECTOR (floats in one copy), PREFETCH (bytes), DEPTH_LAST
// (whether the sums run along memory), AROUND (whether they do so in runs of `after`, with all the
// rows between one run and the next), MISSING (whether some cells count as zero: those of a mask if
// MASKED, or else NaN), ONES (whether the rest count as one), and on Hopper WGMMA_OPERANDS and
// WGMMA_SUMS.
//
// A sum does not care about the order of its terms, nor a tile about the order of its rows. So
// of each 32 x 16 patch, lane 4g + t takes the 4 x 4 square at (4g, 4t), which is four 16-byte
// reads whichever axis is contiguous, and `pack` lays the matrix out to match.

#include "../include/common.cuh"
#include "../include/async_copy.cuh"
#include "../include/programmatic_dependent_launch.cuh"
#include "../include/half_parts.cuh"

enum Format { f16, bf16, tf32 };

constexpr int THREADS = ROWS;  // a warp owns 32 rows and all the columns
constexpr int DEPTH = 32, SQUARES = DEPTH / 16;
constexpr int BANDS = COLUMNS / 8;
constexpr int ROW_WORDS = FORMAT == tf32 ? 4 : 2;  // registers for one part of a square's row
constexpr int WORDS = SQUARES * ROW_WORDS;         // an instruction takes two of these
// In memory a tile is LINES contiguous runs of LENGTH floats.
constexpr int LINES = DEPTH_LAST ? ROWS : DEPTH, LENGTH = DEPTH_LAST ? DEPTH : ROWS;
constexpr int LINES_AT_ONCE = THREADS * VECTOR / LENGTH;
static_assert(ROWS % 128 == 0 && COLUMNS % 8 == 0, "whole warpgroups and bands");

// One tile of the matrix. The last axis, 8 columns of 4 words, is what wgmma calls a core matrix.
struct alignas(128) Packed {
  unsigned words[PARTS][WORDS][BANDS][WARP];
};
struct Stage {
  float x[LINES][LENGTH];
  Packed matrix;
#if MASKED
  unsigned char mask[LINES][LENGTH];
#endif
};

// ---- Arithmetic ----

// The parts of the `word`-th one or two of four values.
__device__ Parts split(const float (&values)[4], int word) {
  Parts parts;
  if constexpr (FORMAT == tf32) {
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(parts.high) : "f"(values[word]));
    parts.low = __float_as_uint(values[word] - __uint_as_float(parts.high));
  } else if constexpr (FORMAT == bf16) {
    const float a = values[2 * word], b = values[2 * word + 1];
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(parts.high) : "f"(a), "f"(b));
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(parts.low)
        : "f"(a - __uint_as_float(parts.high << 16)), "f"(b - __uint_as_float(parts.high & ~0xffff)));
  } else {
    parts = half_parts(values[2 * word], values[2 * word + 1]);
  }
  return parts;
}

using Sums = float[BANDS * 4];     // of two rows and, in each band, two columns
using Operand = unsigned[WORDS][2];  // one part of two rows
using Plane = unsigned[WORDS][BANDS][WARP];

#ifdef WGMMA_SUMS
// Hopper: four warps multiply together, and read the matrix straight from shared memory.
template <int ADD>
__device__ void mma(Sums& sums, const Operand& a, const Plane& b, int word) {
  // The descriptor: the address, then the strides along the depth and the columns, in 16 bytes.
  const Index address = __cvta_generic_to_shared(b[word]) / 16;
  const Index descriptor = address | sizeof b[0] / 16 << 16 | sizeof b[0][0] / 16 << 32;
#define WGMMA(k, tail)                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" TEXT(COLUMNS) k ".f32." TEXT(FORMAT) "."     \
               TEXT(FORMAT) " " WGMMA_OPERANDS tail : WGMMA_SUMS                                \
               : "r"(a[word][0]), "r"(a[word][1]), "r"(a[word + 1][0]), "r"(a[word + 1][1]),    \
                 "l"(descriptor), "n"(ADD))
  if constexpr (FORMAT == tf32) WGMMA("k8", ", 1, 1;");
  else WGMMA("k16", ", 1, 1, 0;");
}

__device__ void begin_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ void finish_mma(Sums& sums) {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLLED(i, BANDS * 4) asm volatile("" : "+f"(sums[i]) :: "memory");  // read only from here on
}

__device__ void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
#else
template <int ADD>
__device__ void mma(Sums& sums, const Operand& a, const Plane& b, int word) {
  UNROLLED(band, BANDS) {
    float* four = sums + 4 * band;
    UNROLLED(i, ADD ? 0 : 4) four[i] = 0;
#define MMA(k)                                                                                  \
  asm("mma.sync.aligned.m16n8" k ".row.col.f32." TEXT(FORMAT) "." TEXT(FORMAT) ".f32 "          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])                              \
      : "r"(a[word][0]), "r"(a[word][1]), "r"(a[word + 1][0]), "r"(a[word + 1][1]),             \
        "r"(b[word][band][threadIdx.x % WARP]), "r"(b[word + 1][band][threadIdx.x % WARP]))
    if constexpr (FORMAT == tf32) MMA("k8");
    else MMA("k16");
  }
}

__device__ void begin_mma() {}
__device__ void finish_mma(Sums&) {}
__device__ void publish_copies() {}
#endif

template <int ADD>
__device__ void product(Sums& sums, const Operand& a, const Plane& b) {
  mma<ADD>(sums, a, b, 0);
  UNROLLED(pair, WORDS / 2 - 1) mma<1>(sums, a, b, 2 * pair + 2);
}

// ---- Addresses ----

// Where a float sits in its line, so that eight lanes' 16-byte reads meet in no bank.
__device__ int swizzle(int line, int along) {
  return along ^ (DEPTH_LAST ? line / 4 % 2 * 16 : line / 4 % 4 * 8);
}

// Where the middle-axis fibre `row` of a (before, size, after) view starts.
__device__ Index fibre_start(Index row, Index size, Index after) {
  return row / after * after * (size - 1) + row;
}

// ---- Kernels ----

// Grid (tiles of columns x tiles of depth), block (WARP, BANDS). Pads the matrix with zeros.
extern "C" __global__ void
pack(const float* matrix, Packed* packed, Index columns, Index depth, Index column_stride,
     Index depth_stride, double scale) {
  follow_previous_kernel();
  const int lane = threadIdx.x, band = threadIdx.y;
  const unsigned steps = (depth + DEPTH - 1) / DEPTH;
  const Index column = Index(blockIdx.x / steps) * COLUMNS + band * 8 + lane / 4;
  auto& words = packed[blockIdx.x].words;
  float values[SQUARES][4];
  UNROLLED(square, SQUARES) UNROLLED(i, 4) {
    const Index k = Index(blockIdx.x % steps) * DEPTH + square * 16 + lane % 4 * 4 + i;
    const bool inside = column < columns && k < depth;
    values[square][i] = inside ? matrix[column * column_stride + k * depth_stride] : 0;
  }
  UNROLLED(square, SQUARES) {
    UNROLLED(i, 4) values[square][i] *= float(scale);
    UNROLLED(word, ROW_WORDS) {
      const auto [high, low] = split(values[square], word);
      UNROLLED(part, PARTS) words[part][square * ROW_WORDS + word][band][lane] = part ? low : high;
    }
  }
}

// Add one stage's product to the totals of this thread's two pairs of rows.
__device__ __forceinline__ void multiply(const Stage& stage, float scale, Sums (&totals)[2]) {
  float squares[SQUARES][4][4];  // square, row, depth
  UNROLLED(s, SQUARES) UNROLLED(i, 4) {
    const int row = threadIdx.x / 4 * 4, k = s * 16 + threadIdx.x % 4 * 4;
    const int line = (DEPTH_LAST ? row : k) + i;
    const float4 run = (const float4&)stage.x[line][swizzle(line, DEPTH_LAST ? k : row)];
    float values[4] = {run.x, run.y, run.z, run.w};
    UNROLLED(j, MISSING ? 4 : 0) {
#if MASKED
      const int place = swizzle(line, DEPTH_LAST ? k : row);
      const bool observed = *(const unsigned*)&stage.mask[line][place] & 0xffu << 8 * j;
#else
      const bool observed = values[j] == values[j];
#endif
      values[j] = observed ? (ONES ? 1 : values[j]) : 0;
    }
    UNROLLED(j, 4)
      (DEPTH_LAST ? squares[s][i][j] : squares[s][j][i]) = values[j] * (FORMAT == f16 ? scale : 1);
  }
  UNROLLED(pair, 2) {
    Operand high, low;
    UNROLLED(word, WORDS) UNROLLED(i, 2) {
      const Parts parts = split(squares[word / ROW_WORDS][2 * pair + i], word % ROW_WORDS);
      high[word][i] = parts.high;
      low[word][i] = parts.low;
    }
    // Tensor cores truncate as they add: small terms go first, and the long sum stays outside.
    Sums sums;
    begin_mma();
    if constexpr (PARTS == 2) {
      if constexpr (!ONES) product<0>(sums, low, stage.matrix.words[0]);
      product<!ONES>(sums, high, stage.matrix.words[PARTS - 1]);
    }
    product<PARTS - 1>(sums, high, stage.matrix.words[0]);
    finish_mma(sums);
    UNROLLED(i, BANDS * 4) totals[pair][i] += sums[i];
  }
}

// Grid (row tiles x column tiles, splits of the depth). `out` is (splits, rows / out_after,
// columns, out_after). Neighbouring blocks share a tile of x, and find it in the cache.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
contract(const float* x, const unsigned char* mask, const Packed* packed, float* out, Index rows,
         Index columns, Index depth, Index after, Index out_after, Index split_steps,
         double x_scale, double out_scale) {
  extern __shared__ Stage stages[];
  const float* const first_cell = x;
  const int column_tiles = (columns + COLUMNS - 1) / COLUMNS;
  const int column_tile = blockIdx.x % column_tiles;
  const Index first_row = Index(blockIdx.x / column_tiles) * ROWS;
  const Index all_steps = (depth + DEPTH - 1) / DEPTH, first_step = blockIdx.y * split_steps;
  const int steps = min(split_steps, all_steps - first_step);

  // Each thread copies the same place along every LINES_AT_ONCE-th line.
  const int along = threadIdx.x * VECTOR % LENGTH, first_line = threadIdx.x * VECTOR / LENGTH;
  const int rows_left = min(rows - first_row, Index(ROWS));
  const int last_depth = min(depth - (first_step + steps - 1) * DEPTH, Index(DEPTH));
  const Index pitch = DEPTH_LAST && !AROUND ? depth : after;
  x += first_line * pitch;
  if constexpr (AROUND) x += first_row * after + fibre_start(first_step * DEPTH + along, rows, after);
  else if constexpr (DEPTH_LAST) x += first_row * depth + first_step * DEPTH + along;
  else x += first_step * DEPTH * after + fibre_start(first_row + along, depth, after);
  const Index advance = AROUND ? fibre_start(DEPTH, rows, after) : DEPTH * (DEPTH_LAST ? 1 : after);
  const int along_run = AROUND ? DEPTH % after : 0;
  Index run_left = AROUND ? after - (first_step * DEPTH + along) % after : 0;
  packed += column_tile * all_steps + first_step;
  auto fetch = [&](int step) {  // in turn
    Stage& stage = stages[step % STAGES];
    const int left = step == steps - 1 ? last_depth : DEPTH;
    const int lines = along < (DEPTH_LAST ? left : rows_left) ? (DEPTH_LAST ? rows_left : left) : 0;
    const float* from = x;
    x += advance;
    if (AROUND && (run_left -= along_run) <= 0) x += (rows - 1) * after, run_left += after;
    UNROLLED(i, LINES / LINES_AT_ONCE) {
      const int line = first_line + i * LINES_AT_ONCE;
      if (!(MASKED && ONES))
        copy_async<4 * VECTOR>(&stage.x[line][swizzle(line, along)], from, line < lines);
#if MASKED
      unsigned char* const bytes = &stage.mask[line][swizzle(line, along)];
      if constexpr (VECTOR == 4) copy_async<4>(bytes, mask + (from - first_cell), line < lines);
      else UNROLLED(j, VECTOR) bytes[j] = line < lines ? mask[from - first_cell + j] : 0;
#endif
      from += LINES_AT_ONCE * pitch;
    }
    copy_record<THREADS>(stage.matrix, packed++);
  };

  // STAGES - 1 tiles are in flight. The barrier publishes one and frees the last one used.
  Sums totals[2] = {};
  follow_previous_kernel();
#pragma unroll 1
  for (int step = 1 - STAGES; step < steps; ++step) {
    if (step >= 0) {
      await_copies<STAGES - 2>();
      publish_copies();
      __syncthreads();
    }
    if (step + STAGES - 1 < steps) fetch(step + STAGES - 1);
    commit_copies();
    if (step >= 0) multiply(stages[step % STAGES], x_scale, totals);
  }

  // A thread has four neighbouring rows of two columns in each band.
  const Index row = first_row + threadIdx.x / 4 * 4;
  const int first_column = column_tile * COLUMNS + threadIdx.x % 4 * 2;
  auto result = [&](int i, int band, int c) {
    return totals[i / 2][4 * band + i % 2 * 2 + c] * float(out_scale);
  };
  out += blockIdx.y * rows * columns + first_column * out_after;
  if (out_after % 4 == 0) {
    out += fibre_start(row, columns, out_after);
    UNROLLED(band, BANDS) UNROLLED(c, 2) {
      if (row < rows && first_column + band * 8 + c < columns)
        (float4&)out[(band * 8 + c) * out_after] = {result(0, band, c), result(1, band, c),
                                                    result(2, band, c), result(3, band, c)};
    }
  } else {
    UNROLLED(i, 4) {
      float* fibre = out + fibre_start(row + i, columns, out_after);
      UNROLLED(band, BANDS) UNROLLED(c, 2) {
        if (row + i < rows && first_column + band * 8 + c < columns)
          fibre[(band * 8 + c) * out_after] = result(i, band, c);
      }
    }
  }
}
