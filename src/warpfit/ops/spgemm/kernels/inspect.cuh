// Tests of CSR patterns that trust nothing but the lengths of the arrays.

#define STRIDED(i, count, blocks) \
  for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += (blocks) * THREADS)

struct Pattern {
  const InIndex *pointers, *columns;
  long long rows, width, entries;
};

// It starts as zeros. After a fault, the kernels that follow do nothing.
struct Faults {
  Count malformed, disorder;

  __device__ bool any() const { return malformed | disorder; }

  // Every thread of a block gives its findings.
  __device__ void report(bool own_malformed, int own_disorder) {
    __shared__ int block_disorder;
    if (threadIdx.x == 0) block_disorder = 0;
    __syncthreads();
    own_disorder = __reduce_add_sync(FULL_MASK, own_disorder);
    if (own_malformed) malformed = 1;
    if (threadIdx.x % WARP == 0) atomicAdd(&block_disorder, own_disorder);
    __syncthreads();
    if (threadIdx.x == 0 && block_disorder) atomicAdd(&disorder, Count(block_disorder));
  }
};

// Sets `malformed`, and returns this thread's share of the columns that are out of order: those
// that do not rise, less those of them that begin a row.
__device__ int inspect(const Pattern& x, int blocks, bool& malformed) {
  const auto [pointers, columns, rows, width, entries] = x;
  int disorder = 0;
#pragma unroll 4
  STRIDED(row, rows, blocks) {
    const InIndex start = pointers[row], end = pointers[row + 1];
    const bool sound = 0 <= start && start <= end && end <= entries;
    malformed |= !sound || (row == 0 && start != 0) || (row == rows - 1 && end != entries);
    const InIndex head = sound && start < end ? start : 0;
    disorder -= columns[head] <= columns[max(head - 1, InIndex(0))] && head > 0;
  }
#pragma unroll 8
  STRIDED(entry, entries, blocks) {
    const InIndex column = columns[entry];
    malformed |= column < 0 || column >= width;
    disorder += column <= columns[max(entry - 1, 0LL)] && entry > 0;
  }
  return disorder;
}
