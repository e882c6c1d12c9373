// Each slice's sum of z z^T over its marked cells, on the tensor cores. See __init__.py.
//
// A warp takes a run of one slice's words. It turns their bits into a list of cells, and adds
// them a few at a time to the upper triangle of the sum, which it holds in registers.
//
// Macros: those of warp_mma.cuh, BANDS (of eight components), SLOTS (values in one load), SHARES
// (in a row of the table), WARPS, and OUTER (whether z has a factor for the fibre beside the one
// along it).

#include "../include/common.cuh"
#include "../include/half_parts.cuh"
#include "../include/warp_mma.cuh"

constexpr int LIST = 128;  // cells. The tensor cores' truncation would show in a longer sum
constexpr int PAIRS = (BANDS + 1) / 2;  // of bands: the 16 rows of a tile
constexpr int PLANES = BANDS / SLOTS;
constexpr int DEPTH = WIDE ? 2 : 4;        // a lane's cells in one product
constexpr REAL SCALE = WIDE ? 1 : 0x1p15;  // of z, which is at most 1, into the top of float16
// Where the tiles cover the whole matrix, low x high stands for its transpose too, until the end.
constexpr bool LOPSIDED = !WIDE && PAIRS == 1;
constexpr int RESIDENT = BANDS <= (WIDE ? 1 : 3 - OUTER) ? 6 : 1;  // blocks

// Lane 4g + t needs component g of each band, and finds them in share g of each plane.
using Share = AlignedVector<REAL, SLOTS>;
struct Row {
  Share shares[SHARES];
};

// With no factor for the fibre, z is a row of the table, which can then hold its float16 parts.
constexpr bool PRESPLIT = !WIDE && !OUTER;

__device__ REAL tabulated(REAL value) {
  if constexpr (!PRESPLIT) return value;
  const Parts parts = half_parts(value, 0);
  return __uint_as_float(parts.high | parts.low << 16);
}

// A model's table has the rows of `inner`, a row of zeros, and the rows of `outer`.
extern "C" __global__ void
tabulate(const REAL* __restrict__ inner, const REAL* __restrict__ outer, Row* __restrict__ table,
         Index models, Index rank, Index length, Index fibres) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, rows = length + 1 + fibres;
  const Index model = thread / 8 / rows, row = thread / 8 % rows, g = thread % 8;
  if (model >= models) return;
  UNROLLED(plane, PLANES) {
    Share share = {};
    UNROLLED(slot, SLOTS) {
      const Index r = 8 * (plane * SLOTS + slot) + g, component = model * rank + r;
      if (r < rank && row < length)
        share.at[slot] = tabulated(SCALE * inner[component * length + row]);
      if (OUTER && r < rank && row > length)
        share.at[slot] = outer[component * fibres + row - length - 1];
    }
    table[thread / 8].shares[8 * plane + g] = share;
  }
}

using Values = REAL[DEPTH][2 * PAIRS];  // of a lane's cells, in each band
using Sums = REAL[PAIRS][BANDS][4];     // only the tiles that reach the upper triangle are used
#define TILES(pair, band) UNROLLED(pair, PAIRS) UNROLLED(band, BANDS) if (band >= 2 * pair)

#if WIDE
__device__ __forceinline__ void add_squares(Sums& sums, Sums&, const Values& z) {
  TILES(pair, band) {
    const int upper = 2 * pair, lower = upper + 1;
    const Left left = left_of(z[0][upper], z[0][lower], z[1][upper], z[1][lower]);
    multiply_add(sums[pair][band], left, right_of(z[0][band], z[1][band]));
  }
}
#else
using Halves = unsigned[2 * PAIRS][2];  // one part of a lane's cells, two to a register

__device__ __forceinline__ void add_product(Sums& sums, const Halves& a, const Halves& b) {
  TILES(pair, band) {
    float* const four = sums[pair][band];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3])
        : "r"(a[2 * pair][0]), "r"(a[2 * pair + 1][0]), "r"(a[2 * pair][1]),
          "r"(a[2 * pair + 1][1]), "r"(b[band][0]), "r"(b[band][1]));
  }
}

__device__ __forceinline__ Parts parts_of(float a, float b) {
  if constexpr (!PRESPLIT) return half_parts(a, b);
  const unsigned first = __float_as_uint(a), second = __float_as_uint(b);
  return {__byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632)};
}

__device__ __forceinline__ void add_squares(Sums& sums, Sums& twice, const Values& z) {
  Halves high = {}, low = {};
  UNROLLED(band, BANDS) UNROLLED(i, 2) {
    const Parts parts = parts_of(z[2 * i][band], z[2 * i + 1][band]);
    high[band][i] = parts.high, low[band][i] = parts.low;
  }
  add_product(LOPSIDED ? twice : sums, low, high);
  if constexpr (!LOPSIDED) add_product(sums, high, low);
  add_product(sums, high, high);
}
#endif

// A lane's view of its model's table. A cell's low `bits` are its place along its fibre, and the
// rest are the fibre.
struct Table {
  const Row *inner, *outer;
  int bits;

  __device__ static void load(const Row& row, REAL (&values)[2 * PAIRS]) {
    UNROLLED(plane, PLANES) {
      const Share share = row.shares[8 * plane];
      UNROLLED(slot, SLOTS) values[plane * SLOTS + slot] = share.at[slot];
    }
  }
};

// `count` is rounded up to a whole product, and the list has zero rows up to there.
__device__ __forceinline__ void add_cells(const unsigned* list, int count, const Table& table,
                                          Sums& totals) {
  using Cells = AlignedVector<unsigned, DEPTH>;
  const unsigned along = (1u << table.bits) - 1;
  Sums partial = {}, twice = {};
  __syncwarp();
#pragma unroll(BANDS <= 3 ? 4 : 1)
  for (int first = 0; first < count; first += 4 * DEPTH) {
    const Cells cells = ((const Cells*)(list + first))[threadIdx.x % 4];
    Values z = {};
    UNROLLED(i, DEPTH) {
      Table::load(table.inner[OUTER ? cells.at[i] & along : cells.at[i]], z[i]);
      if constexpr (OUTER) {
        REAL outer[2 * PAIRS];
        Table::load(table.outer[cells.at[i] >> table.bits], outer);
        UNROLLED(band, BANDS) z[i][band] *= outer[band];
      }
    }
    add_squares(WIDE ? totals : partial, twice, z);
  }
  __syncwarp();
  TILES(pair, band) UNROLLED(i, WIDE ? 0 : 4)
    totals[pair][band][i] += partial[pair][band][i] + (LOPSIDED ? 2 * twice[pair][band][i] : -0.f);
}

// The mean of entry i of a tile, and of the entry across the diagonal, which another lane has.
__device__ __forceinline__ REAL symmetric(const Sums& sums, int band, int i) {
  const int g = threadIdx.x % WARP / 4, across = (threadIdx.x % 4 * 2 + i % 2) * 4 + g / 2;
  const REAL* const two = sums[0][min(i / 2, BANDS - 1)] + 2 * band;
  const REAL even = __shfl_sync(FULL_MASK, two[0], across);
  const REAL odd = __shfl_sync(FULL_MASK, two[1], across);
  return (sums[0][band][i] + (g % 2 ? odd : even)) / 2;
}

// The product of one entry of the Gram matrices of the modes that `chosen` has a bit for.
__device__ double over_modes(const double* entry, Index stride, unsigned chosen) {
  double product = 1;
#pragma unroll 1
  for (; chosen; chosen &= chosen - 1) product *= entry[(__ffs(chosen) - 1) * stride];
  return product;
}

// `parts` is (splits, models, slices, rank, rank), with a warp for each matrix. Neighbouring warps
// thus read the same rows of the table, and find them in the cache.
//
// A second launch gets the first one's result as `earlier`, which may be `parts` itself. It takes
// only the slices that cancellation has spoilt.
extern "C" __global__ void __launch_bounds__(WARP * WARPS, RESIDENT)
row_grams(const unsigned* __restrict__ words, const bool* __restrict__ of_missing, const Row* rows,
          const double* __restrict__ grams, const double* earlier, double* parts, Index splits,
          Index models, Index slices, Index fibres, Index fibre_words, Index length, Index rank,
          Index run, Index gram_stride, Index marked_modes, Index constant_modes, double guard,
          double least_left) {
  const int lane = threadIdx.x % WARP;
  const Index part = Index(blockIdx.x) * WARPS + threadIdx.x / WARP;
  const Index slice = part % slices, model = part / slices % models, split = part / slices / models;
  if (split >= splits) return;
  const int width = rank;
  grams += model * width * width;
  if (earlier) {
    earlier += (model * slices + slice) * width * width;
    bool spoilt = false;
    for (int r = lane; r < width && of_missing[slice]; r += WARP) {
      const int entry = r * width + r;
      const double whole = over_modes(grams + entry, gram_stride, marked_modes | constant_modes);
      spoilt |= earlier[entry] < least_left * whole;
    }
    if (!__any_sync(FULL_MASK, spoilt)) return;
  }

  __shared__ alignas(16) unsigned lists[WARPS][LIST];
  unsigned* const list = lists[threadIdx.x / WARP];
  words += slice * fibres * fibre_words;
  rows = (const Row*)(rows[model * (length + 1 + fibres)].shares + lane / 4);
  Table table = {rows, rows + length + 1, WARP - __clz(int(length))};
  // Or the compiler adds the offsets again for every load.
  asm("" : "+l"(words), "+l"(table.inner), "+l"(table.outer));
  __builtin_assume(__isGlobal(words));
  __builtin_assume(__isGlobal(table.inner));
  __builtin_assume(__isGlobal(table.outer));

  Sums totals = {};
  const unsigned begin = split * run, end = min(begin + run, fibres * fibre_words);
  const unsigned across = fibre_words, fibres_a_turn = WARP / across, words_a_turn = WARP % across;
  unsigned fibre = (begin + lane) / across, along = (begin + lane) % across;
  unsigned next = begin + lane < end ? words[begin + lane] : 0;
  int listed = 0;
  for (unsigned place = begin + lane; place - lane < end; place += WARP) {
    unsigned word = next;
    if (earlier && place < end) word ^= along + 1 < across ? ~0u : ~0u >> (-int(length) & WARP - 1);
    next = place + WARP < end ? words[place + WARP] : 0;

    // Where this lane's cells go in the list.
    int slot = __popc(word);
    UNROLLED(level, 5) {
      const int below = __shfl_up_sync(FULL_MASK, slot, 1 << level);
      if (lane >= 1 << level) slot += below;
    }
    const int count = __shfl_sync(FULL_MASK, slot, WARP - 1);
    slot += listed - __popc(word);
    const unsigned origin = (fibre << table.bits) + along * WARP;
    for (listed += count;; listed -= LIST, slot -= LIST) {
      const int stop = min(slot + __popc(word), LIST);
#pragma unroll 1
      for (; slot < stop; ++slot) {
        const unsigned bit = WARP - 1 - __clz(word);
        list[slot] = origin + bit;
        word ^= 1u << bit;
      }
      if (listed < LIST) break;
      add_cells(list, LIST, table, totals);
    }
    fibre += fibres_a_turn, along += words_a_turn;
    if (along >= across) ++fibre, along -= across;
  }
  if (listed + lane < LIST) list[listed + lane] = length;
  add_cells(list, listed, table, totals);

  const bool subtract = of_missing[slice] && !earlier;
  parts += part * width * width;
  TILES(pair, band) UNROLLED(i, 4) {
    const int r = 16 * pair + i / 2 * 8 + lane / 4, s = 8 * band + lane % 4 * 2 + i % 2;
    const REAL total = LOPSIDED ? symmetric(totals, band, i) : totals[pair][band][i];
    if (r <= s && s < width) {
      const double* const entry = grams + r * width + s;
      double sum = total / (SCALE * SCALE);
      if (subtract) {
        sum *= r == s ? guard - 1 : -1;
        if (split == 0) sum += over_modes(entry, gram_stride, marked_modes);
      }
      parts[r * width + s] = parts[s * width + r] =
          sum * over_modes(entry, gram_stride, constant_modes);
    }
  }
}
