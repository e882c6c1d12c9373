// One block's tile of a pass's product, on the tensor cores. The sums end in shared memory.

#include "pipeline.cuh"

// Warps share out the tile in patches, and those that are left over share out its depth.
template <int ROWS, int COLUMNS, int PATCH_ROWS, int PATCH_COLUMNS, int DEPTH, bool... DEPTH_LAST>
__device__ __forceinline__ Tile by_warps(const Pass& pass, int tile, REAL* scratch,
                                         Barrier& barrier) {
  constexpr int DOWN = ROWS / PATCH_ROWS, PATCHES = DOWN * COLUMNS / PATCH_COLUMNS;
  constexpr int STRIPS = PATCH_ROWS / 16, BANDS = PATCH_COLUMNS / 8;
  constexpr int SHARE = DEPTH * PATCHES / WARPS;
  constexpr int RUN = WIDE ? 1 : 2;  // products between two exact additions
  Pipeline<ROWS, COLUMNS, DEPTH, DEPTH_LAST...> pipeline(pass, tile, scratch, barrier);
  const int warp = threadIdx.x / WARP, part = warp / PATCHES;
  const int row = warp % DOWN * PATCH_ROWS, column = warp % PATCHES / DOWN * PATCH_COLUMNS;
  REAL totals[STRIPS][BANDS][4] = {};
#pragma unroll 1
  for (int left = pass.depth; left > 0; left -= DEPTH) {
    const auto& stage = pipeline.next();
    pipeline.fetch();
    if (part * SHARE < left) UNROLLED(run, SHARE / 8 / RUN) {
      const int k = part * SHARE + run * RUN * 8;
      Right b[BANDS][RUN];
      UNROLLED(band, BANDS) UNROLLED(i, RUN) b[band][i] = stage.right(column + band * 8, k + 8 * i);
      UNROLLED(strip, STRIPS) {
        REAL sums[BANDS][4] = {};
        UNROLLED(i, RUN) {
          const Left a = stage.left(row + strip * 16, k + 8 * i);
          UNROLLED(band, BANDS)
            multiply_add(WIDE || COARSE ? totals[strip][band] : sums[band], a, b[band][i]);
        }
        UNROLLED(band, WIDE || COARSE ? 0 : BANDS) UNROLLED(i, 4)
          totals[strip][band][i] += sums[band][i];
      }
    }
  }
  return pipeline.finish(totals, part, row, column);
}

#if __CUDA_ARCH__ == 900 && !WIDE
// Hopper: a group of four warps multiplies 64 rows by 64 columns, which it reads from shared
// memory, while its threads go on. The two words of each lane's `Right` are a `plane` apart.
template <bool CROSS>
__device__ void group_multiply(float (*sums)[4], const unsigned (&a)[4], unsigned address,
                               unsigned plane, bool add) {
  // The address, then the strides along the depth and the columns, in 16 bytes.
  const Index descriptor = address + (plane << 16) | Index(8) << 32;
#define BAND(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GROUP_MMA(types, tail)                                                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %37, 0;"                                     \
               "wgmma.mma_async.sync.aligned.m64n64" types " {%0, %1, %2, %3, %4, %5, %6, %7, " \
               "%8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
               "%24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, add, " tail \
               : BAND(0), BAND(1), BAND(2), BAND(3), BAND(4), BAND(5), BAND(6), BAND(7)         \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "r"(int(add)))
  if constexpr (CROSS) GROUP_MMA("k16.f32.bf16.bf16", "1, 1, 0; }");
  else GROUP_MMA("k8.f32.tf32.tf32", "1, 1; }");
}

// The two groups share out the rows, or else the depth. Each value is split into parts only once:
// those of one stage are prepared while the tensor cores work on the last.
template <int ROWS, int COLUMNS, int DEPTH, bool... DEPTH_LAST>
__device__ __forceinline__ Tile by_groups(const Pass& pass, int tile, REAL* scratch,
                                          Barrier& barrier) {
  constexpr int STRIPS = ROWS / 16, BANDS = COLUMNS / 8, SLICES = DEPTH / 8;
  constexpr int SHARE = SLICES * STRIPS / WARPS;
  struct Planes {
    unsigned high[SLICES][2][BANDS][WARP], cross[SLICES][2][BANDS][WARP];
  };
  Planes* const planes = (Planes*)scratch;
  using Stages = Pipeline<ROWS, COLUMNS, DEPTH, DEPTH_LAST..., 2 * sizeof(Planes)>;
  Stages pipeline(pass, tile, scratch, barrier);
  const int warp = __shfl_sync(FULL_MASK, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
  const int part = warp / STRIPS, row = warp % STRIPS * 16;
  Pair coming[SHARE][2];
  auto prepare = [&](const typename Stages::Stage& stage, Planes& to) {
    Right b[SLICES][BANDS / WARPS];
    pipeline.fetch();
    UNROLLED(k, SLICES) UNROLLED(i, BANDS / WARPS)
      b[k][i] = stage.right((warp + i * WARPS) * 8, 8 * k);
    UNROLLED(k, SHARE) UNROLLED(i, 2)
      coming[k][i] = stage.rows.pair(row + 8 * i, 8 * (part * SHARE + k));
    UNROLLED(k, SLICES) UNROLLED(i, BANDS / WARPS) UNROLLED(word, 2) {
      to.high[k][word][warp + i * WARPS][lane] = b[k][i].high[word];
      if (!COARSE) to.cross[k][word][warp + i * WARPS][lane] = b[k][i].cross[word];
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  };
  prepare(pipeline.next(), planes[0]);

  float totals[1][BANDS][4] = {}, sums[BANDS][4] = {};
#pragma unroll 1
  for (int left = pass.depth, turn = 0; left > 0; left -= DEPTH, turn ^= 1) {
    Left a[SHARE];
    UNROLLED(k, SHARE) a[k] = left_of(coming[k][0], coming[k][1]);
    const auto& stage = pipeline.next();
    constexpr unsigned PLANE = sizeof(Planes::high[0][0]) / 16;
    const unsigned high = unsigned(__cvta_generic_to_shared(planes[turn].high[part * SHARE])) / 16;
    const unsigned cross = high + 2 * SLICES * PLANE;
    // Tensor cores truncate as they add: small terms go first, and the long sum stays outside.
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED(k, COARSE ? 0 : SHARE) UNROLLED(i, BANDS / 8)
      group_multiply<true>(sums + 8 * i, a[k].cross, cross + 2 * k * PLANE + 64 * i, PLANE, k);
    UNROLLED(k, SHARE) UNROLLED(i, BANDS / 8)
      group_multiply<false>(sums + 8 * i, a[k].high, high + 2 * k * PLANE + 64 * i, PLANE,
                            k || !COARSE);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    prepare(stage, planes[turn ^ 1]);  // after the last stage, nothing that is used
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLLED(band, BANDS) UNROLLED(i, 4) {
      asm volatile("" : "+f"(sums[band][i]) :: "memory");  // read only from here on
      totals[0][band][i] += sums[band][i];
    }
  }
  return pipeline.finish(totals, part, row, 0);
}
#endif
