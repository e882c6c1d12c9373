// The first look at a product's patterns, by the first `blocks` of a launch. It trusts nothing.

// Flags the rows of b that have the columns of the row before, as a mesh's unknowns at one node do.
__device__ void find_twins(const Problem& p, int blocks) {
  constexpr int LANES = 8;       // for a row
  constexpr int LONGEST = 4096;  // that so few lanes compare soon enough
  const int lane = threadIdx.x % WARP;
  Count twins = 0, total;
  STRIDED(i, (p.b_rows * LANES + WARP - 1) / WARP * WARP, blocks) {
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

// The kernels that follow need sound matrices, and columns that rise in each row of b.
__device__ void check(const Problem& p, int blocks) {
  bool malformed = false;
  const bool twice = p.a_pointers == p.b_pointers && p.a_columns == p.b_columns &&
                     p.a_rows == p.b_rows && p.b_rows == p.width && p.a_entries == p.b_entries;
  const Pattern a = {p.a_pointers, p.a_columns, p.a_rows, p.b_rows, p.a_entries};
  const Pattern b = {p.b_pointers, p.b_columns, p.b_rows, p.width, p.b_entries};
  if (!twice) inspect(a, blocks, malformed);
  const int disorder = inspect(b, blocks, malformed);
  p.header->faults.report(malformed, disorder);
  if (p.twin_bits) find_twins(p, blocks);
}
