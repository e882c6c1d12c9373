// The first look at a product's patterns, which trusts nothing; and the check of a plan's.

#include "../../include/common.cuh"
#include "problem.cuh"
#include "prefix.cuh"

// Flags the rows of b that have the columns of the row before, as a mesh's unknowns at one node do.
__device__ void find_twins(const Problem& p) {
  constexpr int LANES = 8;       // for a row
  constexpr int LONGEST = 4096;  // that so few lanes compare soon enough
  const int lane = threadIdx.x % WARP;
  Count twins = 0, total;
  STRIDED(i, (p.b_rows * LANES + WARP - 1) / WARP * WARP) {
    const long long row = min(i / LANES, p.b_rows - 1);
    const InIndex before = p.b_pointers[max(row - 1, 0LL)];
    const InIndex start = p.b_pointers[row], end = p.b_pointers[row + 1];
    const bool sound = 0 <= before && before < start && start < end && end <= p.b_entries;
    const InIndex length = sound ? end - start : 0;
    bool same = sound && i / LANES == row && length == start - before && length <= LONGEST &&
                p.b_columns[start] == p.b_columns[before];
    if (same) {
#pragma unroll 4
      for (int j = lane % LANES; j < length; j += LANES)
        same &= p.b_columns[start + j] == p.b_columns[before + j];
    }
    const LaneMask differing = __ballot_sync(FULL_MASK, !same) >> lane & ((1 << LANES) - 1);
    if (lane % LANES == 0 && !differing) atomicOr(p.twin_bits + row / 32, 1u << row % 32), ++twins;
  }
  sum_up_to_thread(twins, total);
  if (threadIdx.x == 0 && total) atomicAdd(&p.header->twins, total);
}

// Whether the rows that one block would measure have far more than their share of a's entries.
__device__ void find_clumps(const Problem& p) {
  const float many = max(8192.0f, 4.0f * p.a_entries / p.a_rows * p.rows_per_block);
  STRIDED(block, p.count / p.rows_per_block) {
    const InIndex* const pointers = p.a_pointers + block * p.rows_per_block;
    if (float(pointers[p.rows_per_block]) - pointers[0] > many) p.header->clumped = 1;
  }
}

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
  find_clumps(p);
  if (p.twin_bits) find_twins(p);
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
