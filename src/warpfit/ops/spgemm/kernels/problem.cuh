// The one argument of the kernels that go row by row. workspace.py lays out what it points to.
//
// Macros: OUT_INDEX, NUMERIC (the pass), SELECTING (for top_k or a threshold), JOINING (for a
// numeric pass over many twins) and MOST_BINS.

#include "value.cuh"
#include "inspect.cuh"

using OutIndex = OUT_INDEX;  // of the result

constexpr int NO_COLUMN = 0x7fffffff;  // sorts after every column

// What a row of the result will take to compute.
struct Row {
  int products;     // up to MANY_PRODUCTS; an empty row of b counts as one
  int first, last;  // bounds on its columns, or NO_COLUMN and 0 if it has none
};

// Bin i is order[starts[i]] and the sizes[i] - 1 rows after it.
struct Bins {
  int sizes[MOST_BINS], starts[MOST_BINS];
  int taken[MOST_BINS];  // of each bin's places, while they are given out
};

// It starts as zeros.
struct Header {
  Faults faults;
  Count outputs, heavy_rows;  // a heavy row has MANY_PRODUCTS
  Count twins;                // rows of b that have the columns of the row before them
  Bins numeric, symbolic;
};

// What the host waits for. A task is a row for each team of a block.
struct Summary {
  Faults faults;
  Count outputs, heavy_rows, twins, long_tasks, short_tasks;
};

struct Problem {
  const InIndex *a_pointers, *a_columns, *b_pointers, *b_columns;
  long long a_rows, a_entries, b_rows, b_entries, width;
  long long b_vectors_end;  // b's columns before it lie in whole, aligned vectors
  // `count` rows of a are in hand, and a_pointers and c_pointers begin at the first of them.
  long long count, rows_per_block, rows_per_stretch;
  long long most_set_aside;  // up to so many heavy rows get no bin, and are left to scatter.cu
  long long top_k;           // the most entries that a row keeps
  Header* header;
  unsigned* twin_bits;  // for each row of b, or null
  Count* stretch_outputs;
  Row* rows;
  int* order;
  signed char* row_bins;
  // Until they are `summed`, c_pointers[i + 1] is the length of row i, or 0 if that is not known.
  OutIndex* c_pointers;
  Summary* summary;  // on the host
  long long checking_blocks;
  long long summed, outputs_before;
  const Value *a_values, *b_values;
  const OutIndex* known_columns;  // a plan's columns of the result, or null
  OutIndex* c_columns;
  Value* c_values;
  const Value* threshold;  // or null
  OutIndex* counts;        // if not null, it gets what each row would keep, and c gets nothing

  __device__ bool failed() const { return header->faults.any(); }

  __device__ bool sets_aside(Row row) const {
    return row.products == MANY_PRODUCTS && header->heavy_rows <= most_set_aside;
  }

  __device__ bool joins_twins() const { return NUMERIC ? JOINING : twin_bits && header->twins; }

  __device__ Bins& bins() const { return NUMERIC ? header->numeric : header->symbolic; }

  __device__ void write(OutIndex place, int column, Value value) const {
    stream(c_columns + place, OutIndex(column)), stream(c_values + place, value);
  }
};

// The words of a bitmap from a row's first column to its last, in whole 16-byte pieces.
__device__ int bitmap_words(int first, int last) { return ((last - first) / 128 + 1) * 4; }
