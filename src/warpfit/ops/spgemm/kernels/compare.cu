// The check of a plan's patterns.

#include "../../include/common.cuh"
#include "value.cuh"
#include "inspect.cuh"

// Sets `differs` unless two patterns of one size are equal.
extern "C" __global__ void __launch_bounds__(THREADS)
compare(const InIndex* pointers, const InIndex* columns, const InIndex* other_pointers,
        const InIndex* other_columns, Index rows, Index entries, int* differs) {
  bool found = false;
#pragma unroll 4
  STRIDED(row, rows + 1, gridDim.x) found |= pointers[row] != other_pointers[row];
#pragma unroll 8
  STRIDED(entry, entries, gridDim.x) found |= columns[entry] != other_columns[entry];
  if (found) *differs = 1;
}
