// A group of LANES takes a CHUNK of entries, and sums each run of one row in registers.
//
// If the rows rise, only a chunk's first run can go on from the chunk before. That sum becomes a
// carry, and the others are added plainly. The carries are entries in their turn, which the next
// launch adds up (CARRIED), so the result repeats to the last bit. Other rows need ATOMIC adds.

#include "../include/common.cuh"

constexpr int WIDTH = 16 / sizeof(REAL);
constexpr int BATCH = FACTORS <= 3 ? 4 : 2;  // entries in flight

using Vector = AlignedVector<REAL, WIDTH>;

struct Problem {
  const INDEX* rows;
  const REAL* values;
  const INDEX* indices[FACTORS];
  const Vector* factors[FACTORS];
  Vector *out, *carries;
  Index count, spacing, size, vectors, copies;  // entry i is in rows[i * spacing]
};

__device__ void add(Vector* place, Vector sum) {
#if ATOMIC && __CUDA_ARCH__ >= 900
  if constexpr (WIDTH == 4) {
    const float4 four = *(const float4*)&sum;
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(place), "f"(four.x), "f"(four.y), "f"(four.z), "f"(four.w));
    return;
  }
#endif
  if (ATOMIC) {
    UNROLLED(j, WIDTH) atomicAdd(place->at + j, sum.at[j]);
  } else {
    if (CARRIED) {  // the first launch finds zeros there
      const Vector earlier = *place;
      UNROLLED(j, WIDTH) sum.at[j] += earlier.at[j];
    }
    *place = sum;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
sparse_mttkrp(const Problem p) {
  // Blocks of one tile of columns run together, so that its part of the factors stays cached.
  const unsigned blocks = gridDim.x / ((p.vectors + LANES - 1) / LANES);
  const Index chunk = 1LL * (blockIdx.x % blocks) * (THREADS / LANES) + threadIdx.x / LANES;
  const Index first = chunk * CHUNK, last = min(first + CHUNK, p.count) - 1;
  const int vector = blockIdx.x / blocks * LANES + threadIdx.x % LANES, vectors = p.vectors;
  if (first > last || vector >= vectors) return;
  Vector* const out = p.out + blockIdx.x % unsigned(p.copies) * p.size * vectors + vector;
  const auto row_of = [&](Index entry) { return p.rows[CARRIED ? entry * p.spacing : entry]; };

  INDEX row = row_of(first);
  Vector sum = {};
  bool carrying = p.carries;
  const auto flush = [&] {
    if (carrying) p.carries[chunk * vectors + vector] = sum;
    else add(out + 1LL * row * vectors, sum);
    carrying = false, sum = {};
  };
  for (Index start = first; start <= last; start += BATCH) {
    INDEX rows[BATCH];
    Vector terms[BATCH];
    UNROLLED(u, BATCH) {
      const Index entry = min(start + u, last);
      rows[u] = row_of(entry);
      UNROLLED(j, WIDTH) terms[u].at[j] = CARRIED ? 1 : p.values[entry];
      UNROLLED(mode, FACTORS) {
        const Index index = CARRIED ? entry : p.indices[mode][entry];
        const Vector factor = p.factors[mode][index * vectors + vector];
        UNROLLED(j, WIDTH) terms[u].at[j] *= factor.at[j];
      }
    }
    UNROLLED(u, BATCH) {
      if (start + u > last) break;
      if (rows[u] != row) flush(), row = rows[u];
      UNROLLED(j, WIDTH) sum.at[j] += terms[u].at[j];
    }
  }
  flush();
}
