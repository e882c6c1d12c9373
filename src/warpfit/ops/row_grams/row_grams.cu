// Each slice's sum of z z^T over its marked cells, on the tensor cores. See __init__.py.
//
// A warp takes a run of one slice's words. It turns their bits into a list of cells, and adds
// eight cells at a time to the upper triangle of the sum, which it holds in registers.
//
// Macros: those of warp_mma.cuh, BANDS (of eight components), SLOTS (values in one load), WARPS,
// and OUTER (whether z has a factor for the fibre beside the one along it).

#include "../warp_mma.cuh"

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); ++name)

using Index = long long;

constexpr int WARP = 32;
constexpr int LIST = 128;  // cells. The tensor cores' truncation would show in a longer sum
constexpr int PAIRS = (BANDS + 1) / 2;  // of bands: the 16 rows of a tile
constexpr int PLANES = (BANDS + SLOTS - 1) / SLOTS;

// Lane 4g + t needs component g of each band. A row of the table has a share for each g, in PLANES.
struct alignas(SLOTS * sizeof(REAL)) Share {
  REAL at[SLOTS];
};

// Where a row's share for g = 0 lies. That for any g is at this ^ g. Lanes read four rows at once,
// and the rows' own order would put them all in the same banks of the cache.
__device__ unsigned place_of(unsigned row) {
  constexpr unsigned TURNED = !SWIZZLE ? 0 : sizeof(Share) == 16 ? 3 : sizeof(Share) == 8 ? 2 : 0;
  return row * 8 * PLANES + (row & TURNED) * 2;
}

// A model's table has the rows of `inner`, a row of zeros, and the rows of `outer`.
extern "C" __global__ void
tabulate(const REAL* __restrict__ inner, const REAL* __restrict__ outer, Share* __restrict__ table,
         Index models, Index rank, Index length, Index fibres) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x, rows = length + 1 + fibres;
  const Index model = thread / 8 / rows, row = thread / 8 % rows, g = thread % 8;
  if (model >= models) return;
  UNROLLED(plane, PLANES) {
    Share share = {};
    UNROLLED(slot, SLOTS) {
      const Index r = 8 * (plane * SLOTS + slot) + g, component = model * rank + r;
      if (r < rank && row < length) share.at[slot] = inner[component * length + row];
      if (OUTER && r < rank && row > length)
        share.at[slot] = outer[component * fibres + row - length - 1];
    }
    table[(model * rows * PLANES + plane) * 8 + (place_of(row) ^ g)] = share;
  }
}

struct alignas(8) Cell {
  unsigned inner, outer;  // the places of its rows
};

using Sums = REAL[PAIRS][BANDS][4];  // only the tiles that reach the upper triangle are used
#define TILES(pair, band) UNROLLED(pair, PAIRS) UNROLLED(band, BANDS) if (band >= 2 * pair)

// `count` is rounded up to eight, and the list has zero rows up to there.
__device__ __forceinline__ void add_cells(const Cell* list, int count, const Share* table,
                                          Sums& totals) {
  const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
  Sums partial = {};
  Sums& sums = WIDE ? totals : partial;
  __syncwarp();
#pragma unroll(BANDS <= 3 ? UNROLL : 1)
  for (int first = 0; first < count; first += 8) {
    REAL z[2][PLANES * SLOTS + 1] = {};
    const uint4 two = (const uint4&)list[first + 2 * t];
    UNROLLED(i, 2) UNROLLED(plane, PLANES) {
      const Share along = (table + ((i ? two.z : two.x) ^ g))[8 * plane];
      UNROLLED(slot, SLOTS) z[i][plane * SLOTS + slot] = along.at[slot];
      if constexpr (OUTER) {
        const Share across = (table + ((i ? two.w : two.y) ^ g))[8 * plane];
        UNROLLED(slot, SLOTS) z[i][plane * SLOTS + slot] *= across.at[slot];
      }
    }
    TILES(pair, band) {
      const int upper = 2 * pair, lower = upper + 1 < BANDS ? upper + 1 : PLANES * SLOTS;
      const Left left = left_of(z[0][upper], z[0][lower], z[1][upper], z[1][lower]);
      multiply_add(sums[pair][band], left, right_of(z[0][band], z[1][band]));
    }
  }
  __syncwarp();
  TILES(pair, band) UNROLLED(i, WIDE ? 0 : 4) totals[pair][band][i] += partial[pair][band][i];
}

// The product of one entry of the Gram matrices of the modes that `chosen` has a bit for.
__device__ double over_modes(const double* entry, Index stride, unsigned long long chosen) {
  double product = 1;
  for (; chosen; chosen &= chosen - 1) product *= entry[(__ffsll(chosen) - 1) * stride];
  return product;
}

// `parts` is (splits, models, slices, rank, rank), with a warp for each matrix. Neighbouring warps
// thus read the same rows of the table, and find them in the cache.
extern "C" __global__ void __launch_bounds__(WARP * WARPS)
row_grams(const unsigned* __restrict__ words, const bool* __restrict__ of_missing,
          const Share* __restrict__ table, const double* __restrict__ grams,
          double* __restrict__ parts, Index splits, Index models, Index slices, Index fibres,
          Index fibre_words, Index length, Index rank, Index run, Index gram_stride,
          Index marked_modes, Index constant_modes, double guard) {
  const int lane = threadIdx.x % WARP;
  const Index part = Index(blockIdx.x) * WARPS + threadIdx.x / WARP;
  const Index slice = part % slices, model = part / slices % models, split = part / slices / models;
  if (split >= splits) return;
  __shared__ alignas(16) Cell lists[WARPS][LIST];
  Cell* const list = lists[threadIdx.x / WARP];
  words += slice * fibres * fibre_words;
  table += model * (length + 1 + fibres) * PLANES * 8;

  Sums totals = {};
  const unsigned begin = split * run, end = min(begin + run, fibres * fibre_words);
  const unsigned across = fibre_words, fibres_a_turn = WARP / across, words_a_turn = WARP % across;
  unsigned fibre = (begin + lane) / across, along = (begin + lane) % across;
  unsigned next = begin + lane < end ? words[begin + lane] : 0;
  int listed = 0;
  for (unsigned place = begin + lane; place - lane < end; place += WARP) {
    unsigned word = next;
    next = place + WARP < end ? words[place + WARP] : 0;

    // Where this lane's cells go in the list.
    int slot = __popc(word);
    UNROLLED(level, 5) {
      const int earlier = __shfl_up_sync(~0u, slot, 1 << level);
      if (lane >= 1 << level) slot += earlier;
    }
    const int count = __shfl_sync(~0u, slot, WARP - 1);
    slot += listed - __popc(word);
    const unsigned outer = place_of(length + 1 + fibre);
    for (listed += count;; listed -= LIST, slot -= LIST) {
      for (; word && slot < LIST; word &= word - 1)
        list[slot++] = {place_of(along * WARP + __ffs(word) - 1), outer};
      if (listed < LIST) break;
      add_cells(list, LIST, table, totals);
    }
    fibre += fibres_a_turn, along += words_a_turn;
    if (along >= across) ++fibre, along -= across;
  }
  if (lane < 8 && listed + lane < LIST) list[listed + lane] = {place_of(length), place_of(length)};
  add_cells(list, listed, table, totals);

  const int width = rank;
  const bool subtract = of_missing[slice];
  grams += model * width * width, parts += part * width * width;
  TILES(pair, band) UNROLLED(i, 4) {
    const int r = 16 * pair + i / 2 * 8 + lane / 4, s = 8 * band + lane % 4 * 2 + i % 2;
    if (r <= s && s < width) {
      const double* const entry = grams + r * width + s;
      double sum = totals[pair][band][i];
      if (subtract) {
        sum *= r == s ? guard - 1 : -1;
        if (split == 0) sum += over_modes(entry, gram_stride, marked_modes);
      }
      parts[r * width + s] = parts[s * width + r] =
          sum * over_modes(entry, gram_stride, constant_modes);
    }
  }
}
