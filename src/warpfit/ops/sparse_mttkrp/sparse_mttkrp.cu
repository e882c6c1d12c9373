// A group of LANES takes a CHUNK of entries, and sums each run of one row in registers.
//
// If the rows rise, only a chunk's first run can go on from the chunk before. That sum becomes a
// carry, and the others are added plainly. The carries are entries in their turn, which the next
// launch adds up (CARRIED), so the result repeats to the last bit. Other rows need ATOMIC adds.
//
// TERM says what stands for an entry, as in spmm.cu. For any but `plain`, a group's lanes hold all
// the components of one model, and `own` is that model's factor along the rows.

#include "../include/common.cuh"
#include "../include/divergence.cuh"

constexpr int WIDTH = 16 / sizeof(REAL);
constexpr int BATCH = FACTORS <= 3 ? 4 : 2;  // entries in flight

using Vector = AlignedVector<REAL, WIDTH>;

struct Problem {
  const INDEX* rows;
  const REAL* values;
  const INDEX* indices[FACTORS];
  const Vector* factors[FACTORS];
  Vector *out, *carries;
  const Vector* own;
  Index count, spacing, size, vectors, copies;  // entry i is in rows[i * spacing]
  Index span;                                   // vectors for each group
  double scale;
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

// From the other factors' product at an entry, to what the entry adds.
__device__ void weigh(Vector& terms, REAL value, const Vector& own, bool is_spare) {
  REAL model = 0;
  UNROLLED(j, WIDTH) model += terms.at[j] * own.at[j];
  const REAL weight = entry_term<TERM>(value, warp_sum(is_spare ? 0 : model, LANES));
  UNROLLED(j, WIDTH) terms.at[j] = TERM == loss ? weight : weight * terms.at[j];
}

extern "C" __global__ void __launch_bounds__(THREADS)
sparse_mttkrp(const Problem p) {
  // Blocks of one tile of columns run together, so that its part of the factors stays cached.
  const int vectors = p.vectors, span = p.span, lane = threadIdx.x % LANES;
  const unsigned blocks = gridDim.x / ((vectors + span - 1) / span);
  const Index chunk = 1LL * (blockIdx.x % blocks) * (THREADS / LANES) + threadIdx.x / LANES;
  const Index first = chunk * CHUNK, last = min(first + CHUNK, p.count) - 1;
  const int vector = blockIdx.x / blocks * span + min(lane, span - 1);
  // Where lanes exchange their sums, those with no work must stay.
  const bool is_spare = first > last || lane >= span || vector >= vectors;
  if (TERM == plain && is_spare) return;
  Vector* const out = p.out + blockIdx.x % unsigned(p.copies) * p.size * vectors + vector;
  const auto row_of = [&](Index entry) { return p.rows[CARRIED ? entry * p.spacing : entry]; };

  INDEX row = row_of(min(first, last));
  Vector sum = {};
  bool carrying = p.carries;
  const auto flush = [&] {
    if (is_spare) return;
    if (carrying) p.carries[chunk * vectors + vector] = sum;
    else add(out + 1LL * row * vectors, sum);
    carrying = false, sum = {};
  };
  for (Index start = first; start <= (TERM == plain ? last : first + CHUNK - 1); start += BATCH) {
    INDEX rows[BATCH];
    REAL values[BATCH];
    Vector terms[BATCH], own[BATCH];
    UNROLLED(u, BATCH) {
      const Index entry = min(start + u, last);
      rows[u] = row_of(entry), values[u] = CARRIED ? 1 : p.values[entry];
      UNROLLED(j, WIDTH) terms[u].at[j] = TERM == plain ? values[u] : 1;
      UNROLLED(mode, FACTORS) {
        const Index index = CARRIED ? entry : p.indices[mode][entry];
        const Vector factor = p.factors[mode][index * vectors + vector];
        UNROLLED(j, WIDTH) terms[u].at[j] *= factor.at[j];
      }
      if (TERM != plain) own[u] = p.own[1LL * rows[u] * vectors + vector];
    }
    UNROLLED(u, TERM == plain ? 0 : BATCH)
      weigh(terms[u], values[u] * REAL(p.scale), own[u], is_spare);
    UNROLLED(u, BATCH) {
      if (start + u > last) break;
      if (rows[u] != row) flush(), row = rows[u];
      UNROLLED(j, WIDTH) sum.at[j] += terms[u].at[j];
    }
  }
  flush();
}
