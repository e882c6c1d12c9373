// Tests of CSR patterns that trust nothing but the lengths of the arrays.

using Index = INDEX;

#define EACH(i, count) \
  for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS)

// Sets `malformed`, and returns this thread's share of the columns that are out of order: those
// that do not rise, less those of them that begin a row.
__device__ int inspect(const Index* __restrict__ pointers, const Index* __restrict__ columns,
                       long long rows, long long width, long long entries, bool& malformed) {
  int disorder = 0;
  EACH(row, rows) {
    const Index start = pointers[row], end = pointers[row + 1];
    if (start < 0 || end < start || end > entries) malformed = true;
    else if (0 < start && start < end) disorder -= columns[start] <= columns[start - 1];
    malformed |= (row == 0 && start != 0) || (row == rows - 1 && end != entries);
  }
#pragma unroll 4
  EACH(entry, entries) {
    const Index column = columns[entry];
    malformed |= column < 0 || column >= width;
    disorder += entry > 0 && column <= columns[entry - 1];
  }
  return disorder;
}

// faults[0] is set for a malformed matrix, and faults[1] if b's columns do not rise in each row.
extern "C" __global__ void __launch_bounds__(THREADS)
check(const Index* a_pointers, const Index* a_columns, const Index* b_pointers,
      const Index* b_columns, unsigned long long* faults, long long m, long long k, long long n,
      long long a_entries, long long b_entries) {
  __shared__ int block_disorder;
  if (threadIdx.x == 0) block_disorder = 0;
  __syncthreads();
  bool malformed = false;
  if (a_pointers != b_pointers || a_columns != b_columns || m != k || k != n ||
      a_entries != b_entries)
    inspect(a_pointers, a_columns, m, k, a_entries, malformed);
  const int disorder = inspect(b_pointers, b_columns, k, n, b_entries, malformed);
  if (malformed) faults[0] = 1;
  const int warp_disorder = __reduce_add_sync(0xffffffff, disorder);
  if (threadIdx.x % 32 == 0) atomicAdd(&block_disorder, warp_disorder);
  __syncthreads();
  if (threadIdx.x == 0 && block_disorder) atomicAdd(faults + 1, (unsigned long long)block_disorder);
}

// Sets `differs` unless two patterns of one size are equal.
extern "C" __global__ void __launch_bounds__(THREADS)
compare(const Index* __restrict__ pointers, const Index* __restrict__ columns,
        const Index* __restrict__ other_pointers, const Index* __restrict__ other_columns,
        long long* differs, long long rows, long long entries) {
  bool found = false;
  EACH(row, rows + 1) found |= pointers[row] != other_pointers[row];
#pragma unroll 4
  EACH(entry, entries) found |= columns[entry] != other_columns[entry];
  if (found) *differs = 1;
}
