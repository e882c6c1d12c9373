// Products that are added straight into global memory, wherever their entry of a lies. So any few
// rows fill the GPU, and no row needs measuring.
//
// Each product joins an entry (i, k) of a, (k, j) of b and (i, j) of c. The macro TARGET says where
// it goes. DOWN, DEPTH and ACROSS are the sizes of blocks, or 1.

#include "../../include/common.cuh"
#include "value.cuh"
#include "inspect.cuh"
#include "prefix.cuh"

enum Target {
  A,       // a gets the sums of b·c. These three need rising columns in b and c.
  B,       // b gets the sums of a·c
  C,       // c gets the sums of a·b, at the places that it has
  DENSE,   // the same for a c that has every place, and no pattern
  BLOCKS,  // the same for blocks. c has all that are needed, and its values lie as in CSR.
};

constexpr bool MASKED = TARGET <= C;
constexpr int RUN = 8;  // neighbouring entries of a that a block takes

struct Matrix : Pattern {
  Value* values;
};

struct Operands {
  Matrix a, b, c;
  Faults* faults;
  bool* reached;     // for C and DENSE: whether a place has had a product
  long long splits;  // blocks that share the same entries of a
  long long copies;  // of a dense c, since atomics on one address take turns
  InIndex* cell_columns;  // for BLOCKS: of c as CSR
};

// An entry of a, with its rows of b and c.
struct Meeting {
  InIndex entry, row, b_start, b_length, c_start, c_length;
};

__device__ InIndex row_of(const Pattern& x, InIndex entry) {
  return search(1, int(x.rows), [&](int row) { return x.pointers[row] > entry; }) - 1;
}

__device__ Meeting meeting_at(const Operands& p, InIndex entry) {
  const InIndex row = row_of(p.a, entry), inner = p.a.columns[entry];
  Meeting m = {entry, row, p.b.pointers[inner], p.b.pointers[inner + 1] - p.b.pointers[inner]};
  if (TARGET != DENSE)
    m.c_start = p.c.pointers[row], m.c_length = p.c.pointers[row + 1] - m.c_start;
  return m;
}

// The last place in a row whose column is at most this one, or else its first.
__device__ InIndex find(const InIndex* columns, InIndex start, InIndex length, InIndex column) {
  for (InIndex half; (half = length / 2) > 0; length -= half)
    if (columns[start + half] <= column) start += half;
  return start;
}

__device__ void add_to_c(const Operands& p, long long place, long long copy, Value product) {
  atomicAdd(p.c.values + copy + place, product);
  if (!p.reached[place]) p.reached[place] = true;
}

// An entry of the shorter row is looked up in the longer, so a thin mask spares most products.
__device__ void add_masked(const Operands& p, const Meeting& m, InIndex turn) {
  const bool by_b = m.b_length <= m.c_length;
  const InIndex* const longer = by_b ? p.c.columns : p.b.columns;
  const InIndex own = (by_b ? m.b_start : m.c_start) + turn;
  const InIndex column = (by_b ? p.b.columns : p.c.columns)[own];
  const InIndex start = by_b ? m.c_start : m.b_start;
  const InIndex found = find(longer, start, max(m.b_length, m.c_length), column);
  if (longer[found] != column) return;
  const InIndex in_b = by_b ? own : found, in_c = by_b ? found : own;
  if (TARGET == A) atomicAdd(p.a.values + m.entry, p.b.values[in_b] * p.c.values[in_c]);
  if (TARGET == B) atomicAdd(p.b.values + in_b, p.a.values[m.entry] * p.c.values[in_c]);
  if (TARGET == C) add_to_c(p, in_c, 0, p.a.values[m.entry] * p.b.values[in_b]);
}

// Where the first cell in a line of a block lies in CSR, given the block's row and its place there.
__device__ long long first_cell(long long start, long long length, long long in_row, int down) {
  return (start * DOWN + down * length + in_row) * ACROSS;
}

// One column of a product of two blocks.
__device__ void add_block(const Operands& p, const Meeting& m, Count turn) {
  const long long in_b = m.b_start + turn / ACROSS, across = turn % ACROSS;
  const long long in_row = find(p.c.columns, m.c_start, m.c_length, p.b.columns[in_b]) - m.c_start;
  const Value* const left = p.a.values + 1LL * m.entry * DOWN * DEPTH;
  const Value* const right = p.b.values + in_b * DEPTH * ACROSS + across;
#pragma unroll 4
  for (int down = 0; down < DOWN; ++down) {
    Value sum = {};
#pragma unroll 8
    for (int k = 0; k < DEPTH; ++k) sum = sum + left[1LL * down * DEPTH + k] * right[k * ACROSS];
    atomicAdd(p.c.values + first_cell(m.c_start, m.c_length, in_row, down) + across, sum);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
scatter(const Operands p) {
  __shared__ Meeting meetings[THREADS];
  __shared__ Count finishes[THREADS + 1];
  if (p.faults->any()) return;
  // A block's runs of entries lie far apart, since heavy ones are often neighbours.
  const unsigned t = threadIdx.x, splits = p.splits, group = blockIdx.x / splits;
  const long long entry = (1LL * (t / RUN) * (gridDim.x / splits) + group) * RUN + t % RUN;
  const Meeting own = meetings[t] = entry < p.a.entries ? meeting_at(p, entry) : Meeting{};
  const Count turns = MASKED ? min(own.b_length, own.c_length) : 1LL * own.b_length * ACROSS;
  Count total;
  finishes[t + 1] = sum_up_to_thread(turns, total);
  if (t == 0) finishes[0] = 0;
  __syncthreads();

  const long long copy = blockIdx.x % unsigned(p.copies) * p.c.rows * p.c.width;
  for (Count place = blockIdx.x % splits * THREADS + t; place < total; place += splits * THREADS) {
    int i = 0;
#pragma unroll
    for (int half = THREADS / 2; half; half /= 2) i += finishes[i + half] <= place ? half : 0;
    const Meeting m = meetings[i];
    const Count turn = place - finishes[i];
    if (MASKED) add_masked(p, m, turn);
    if (TARGET == BLOCKS) add_block(p, m, turn);
    if (TARGET == DENSE) {
      const InIndex in_b = m.b_start + turn;
      const long long cell = m.row * p.c.width + p.b.columns[in_b];
      add_to_c(p, cell, copy, p.a.values[m.entry] * p.b.values[in_b]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
check(const Operands p) {
  bool malformed = false;
  inspect(p.a, gridDim.x, malformed);
  int disorder = inspect(p.b, gridDim.x, malformed);
  if (MASKED) disorder += inspect(p.c, gridDim.x, malformed);
  p.faults->report(malformed, MASKED ? disorder : 0);
}

// Gives each cell of c's blocks its column, and a sum of zero.
extern "C" __global__ void __launch_bounds__(THREADS)
lay_out_cells(const Operands p) {
  STRIDED(i, p.c.entries * ACROSS, gridDim.x) {
    const InIndex block = i / ACROSS, across = i % ACROSS, row = row_of(p.c, block);
    const InIndex start = p.c.pointers[row], length = p.c.pointers[row + 1] - start;
    const InIndex column = p.c.columns[block] * ACROSS + across;
#pragma unroll 4
    for (int down = 0; down < DOWN; ++down) {
      const long long cell = first_cell(start, length, block - start, down) + across;
      p.cell_columns[cell] = column, p.c.values[cell] = {};
    }
  }
}
