// The one argument of every kernel, and what it points to. workspace.py lays these out.
//
// Macros: INDEX, OUT_INDEX, REAL, COMPLEX, NUMERIC (the pass) and MOST_BINS.

using InIndex = INDEX;       // of the operands
using OutIndex = OUT_INDEX;  // of the result
using Count = unsigned long long;

constexpr int NO_COLUMN = 0x7fffffff;  // sorts after every column

#if COMPLEX
struct alignas(2 * sizeof(REAL)) Value {
  REAL real, imaginary;
};

__device__ Value operator+(Value x, Value y) {
  return {x.real + y.real, x.imaginary + y.imaginary};
}

__device__ Value operator*(Value x, Value y) {
  return {x.real * y.real - x.imaginary * y.imaginary, x.real * y.imaginary + x.imaginary * y.real};
}

__device__ void atomicAdd(Value* sum, Value x) {
  atomicAdd(&sum->real, x.real);
  atomicAdd(&sum->imaginary, x.imaginary);
}
#else
using Value = REAL;
#endif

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
  Count malformed, disorder, outputs;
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

  __device__ bool failed() const { return header->malformed | header->disorder; }

  __device__ Bins& bins() const { return NUMERIC ? header->numeric : header->symbolic; }

  __device__ void write(OutIndex place, int column, Value value) const {
    c_columns[place] = column;
    c_values[place] = value;
  }
};

// The words of a bitmap from a row's first column to its last, in whole 16-byte pieces.
__device__ int bitmap_words(int first, int last) { return ((last - first) / 128 + 1) * 4; }

// The first place in [low, high) where `reached` holds, or high.
template <class Place, class Test>
__device__ Place search(Place low, Place high, Test reached) {
  while (low < high) {
    const Place middle = low + (high - low) / 2;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}
