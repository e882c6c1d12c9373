// The records that the kernels share. config.py and gpu.py know their sizes.

using Index = INDEX;         // of the operands
using OutIndex = OUT_INDEX;  // of the result

constexpr unsigned ALL_LANES = 0xffffffff;
constexpr int NO_COLUMN = 0x7fffffff;  // sorts after every column
constexpr int MOST_BINS = 32;

// What a row of the result will take to compute.
struct Row {
  int products;     // up to MANY_PRODUCTS; an empty row of b counts as one
  int first, last;  // bounds of its columns; NO_COLUMN and 0 if it has none
};

// Bin i is order[starts[i]] and the sizes[i] - 1 rows after it.
struct Bins {
  unsigned long long outputs, sizes[MOST_BINS], starts[MOST_BINS], placed[MOST_BINS];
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
