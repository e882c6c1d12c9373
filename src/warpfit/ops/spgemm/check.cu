// Tests of CSR patterns that trust nothing but the lengths of the arrays.

#include "../include/common.cuh"
#include "problem.cuh"

#define EACH(i, count) \
  for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)

// Sets `malformed`, and returns this thread's share of the columns that are out of order: those
// that do not rise, less those of them that begin a row.
__device__ int inspect(const InIndex* pointers, const InIndex* columns, long long rows,
                       long long width, long long entries, bool& malformed) {
  int disorder = 0;
#pragma unroll 4
  EACH(row, rows) {
    const InIndex start = pointers[row], end = pointers[row + 1];
    const bool sound = 0 <= start && start <= end && end <= entries;
    malformed |= !sound || (row == 0 && start != 0) || (row == rows - 1 && end != entries);
    const InIndex head = sound && start < end ? start : 0;
    disorder -= columns[head] <= columns[max(head - 1, InIndex(0))] && head > 0;
  }
#pragma unroll 8
  EACH(entry, entries) {
    const InIndex column = columns[entry];
    malformed |= column < 0 || column >= width;
    disorder += column <= columns[max(entry - 1, 0LL)] && entry > 0;
  }
  return disorder;
}

// The other kernels need sound matrices, and columns that rise in each row of b.
extern "C" __global__ void __launch_bounds__(THREADS)
check(const Problem p) {
  __shared__ int block_disorder;
  if (threadIdx.x == 0) block_disorder = 0;
  __syncthreads();
  bool malformed = false;
  const bool twice = p.a_pointers == p.b_pointers && p.a_columns == p.b_columns &&
                     p.a_rows == p.b_rows && p.b_rows == p.width && p.a_entries == p.b_entries;
  if (!twice) inspect(p.a_pointers, p.a_columns, p.a_rows, p.b_rows, p.a_entries, malformed);
  const int disorder = __reduce_add_sync(
      FULL_MASK, inspect(p.b_pointers, p.b_columns, p.b_rows, p.width, p.b_entries, malformed));
  if (malformed) p.header->malformed = 1;
  if (threadIdx.x % WARP == 0) atomicAdd(&block_disorder, disorder);
  __syncthreads();
  if (threadIdx.x == 0 && block_disorder) atomicAdd(&p.header->disorder, Count(block_disorder));
}

// Sets `differs` unless two patterns of one size are equal.
extern "C" __global__ void __launch_bounds__(THREADS)
compare(const InIndex* pointers, const InIndex* columns, const InIndex* other_pointers,
        const InIndex* other_columns, Index rows, Index entries, int* differs) {
  bool found = false;
#pragma unroll 4
  EACH(row, rows + 1) found |= pointers[row] != other_pointers[row];
#pragma unroll 8
  EACH(entry, entries) found |= columns[entry] != other_columns[entry];
  if (found) *differs = 1;
}
