// The one argument of the kernels that go row by row. workspace.py lays out what it points to.
//
// Macros: OUT_INDEX, NUMERIC (the pass), SELECTING (for top_k or a threshold) and MOST_BINS.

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
  int spare[MOST_BINS];  // counters for benchmarks/spgemm_ablations.py
};

// It starts as zeros. The host reads it up to the numeric pass's sizes.
struct Header {
  Faults faults;
  Count outputs, heavy_rows;  // a heavy row has MANY_PRODUCTS
  Bins numeric, symbolic;
};

// What one thread block finds in its stretch of rows while they are binned.
struct Stretch {
  Count outputs;
  int turns[MOST_BINS];  // where its rows begin within each bin
};

struct Problem {
  const InIndex *a_pointers, *a_columns, *b_pointers, *b_columns;
  long long a_rows, a_entries, b_rows, b_entries, width;
  // `count` rows of a are in hand, and a_pointers and c_pointers begin at the first of them.
  long long count, rows_per_block, rows_per_stretch;
  long long most_set_aside;  // up to so many heavy rows get no bin, and are left to scatter.cu
  long long top_k;           // the most entries that a row keeps
  Header* header;
  Stretch* stretches;
  Row* rows;
  int* order;
  // Until they are `summed`, c_pointers[i + 1] is the length of row i, or 0 if that is not known.
  OutIndex* c_pointers;
  long long summed, outputs_before;
  const Value *a_values, *b_values;
  const OutIndex* known_columns;  // a plan's columns of the result, or null
  OutIndex* c_columns;
  Value* c_values;
  const Value* threshold;  // or null
  OutIndex* counts;        // if not null, it gets what each row would keep, and c gets nothing

  __device__ bool failed() const { return header->faults.any(); }

  __device__ Bins& bins() const { return NUMERIC ? header->numeric : header->symbolic; }

  __device__ void write(OutIndex place, int column, Value value) const {
    c_columns[place] = column;
    c_values[place] = value;
  }
};

// The words of a bitmap from a row's first column to its last, in whole 16-byte pieces.
__device__ int bitmap_words(int first, int last) { return ((last - first) / 128 + 1) * 4; }
