// The checks of a product's patterns, and of a plan's.

#include "../../include/common.cuh"
#include "problem.cuh"

// The other kernels need sound matrices, and columns that rise in each row of b.
extern "C" __global__ void __launch_bounds__(THREADS)
check(const Problem p) {
  bool malformed = false;
  const bool twice = p.a_pointers == p.b_pointers && p.a_columns == p.b_columns &&
                     p.a_rows == p.b_rows && p.b_rows == p.width && p.a_entries == p.b_entries;
  if (!twice) inspect({p.a_pointers, p.a_columns, p.a_rows, p.b_rows, p.a_entries}, malformed);
  const Pattern b = {p.b_pointers, p.b_columns, p.b_rows, p.width, p.b_entries};
  const int disorder = inspect(b, malformed);
  p.header->faults.report(malformed, disorder);
}

// Sets `differs` unless two patterns of one size are equal.
extern "C" __global__ void __launch_bounds__(THREADS)
compare(const InIndex* pointers, const InIndex* columns, const InIndex* other_pointers,
        const InIndex* other_columns, Index rows, Index entries, int* differs) {
  bool found = false;
#pragma unroll 4
  STRIDED(row, rows + 1) found |= pointers[row] != other_pointers[row];
#pragma unroll 8
  STRIDED(entry, entries) found |= columns[entry] != other_columns[entry];
  if (found) *differs = 1;
}
