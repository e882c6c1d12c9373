// The places that scatter.cu has reached, as a matrix of their own. `count` numbers them, the host
// allocates, and `compact` moves them.

#include "../../include/common.cuh"
#include "value.cuh"
#include "inspect.cuh"
#include "prefix.cuh"

struct Compaction {
  const Faults* faults;
  const Count* flags;  // a byte of 0 or 1 for each place, so eight in a word
  long long places, words_per_stretch, rows, width;
  unsigned* before;    // the flags before each word, within its stretch
  Count* totals;       // of each stretch. There are at most THREADS.
  Count* summary;      // on the host: whether there is a fault, and the totals
  const InIndex *pointers, *columns;  // null for dense rows
  const Value* values;
  InIndex *kept_pointers, *kept_columns;
  Value* kept_values;

  // One more word than the places need has the end of the last row.
  __device__ long long words() const { return places / 8 + 1; }
};

extern "C" __global__ void __launch_bounds__(THREADS)
count(const Compaction p) {
  const long long first = blockIdx.x * p.words_per_stretch;
  const long long stop = min(first + p.words_per_stretch, p.words());
  Count before = 0, total;
  for (long long i = first + threadIdx.x; i - threadIdx.x < stop; i += THREADS, before += total) {
    const int own = i < stop ? __popcll(p.flags[i]) : 0;
    const Count through = sum_up_to_thread(own, total);
    if (i < stop) p.before[i] = before + through - own;
  }
  if (threadIdx.x == 0) p.totals[blockIdx.x] = p.summary[1 + blockIdx.x] = before;
  if (threadIdx.x == 0 && blockIdx.x == 0) p.summary[0] = p.faults->any();
}

extern "C" __global__ void __launch_bounds__(THREADS)
compact(const Compaction p) {
  __shared__ Count starts[THREADS];
  Count total;
  const Count own = p.totals[threadIdx.x];
  starts[threadIdx.x] = sum_up_to_thread(own, total) - own;
  __syncthreads();
  const auto flags_before = [&](long long place) {
    const long long word = place / 8;
    const Count lower = p.flags[word] & ((Count(1) << place % 8 * 8) - 1);
    return starts[word / p.words_per_stretch] + p.before[word] + __popcll(lower);
  };
  STRIDED(row, p.rows + 1, gridDim.x)
    p.kept_pointers[row] = flags_before(p.pointers ? p.pointers[row] : row * p.width);
  STRIDED(place, p.places, gridDim.x) {
    if (!((const bool*)p.flags)[place]) continue;
    const Count kept = flags_before(place);
    p.kept_columns[kept] = p.columns ? p.columns[place] : unsigned(place) % unsigned(p.width);
    p.kept_values[kept] = p.values[place];
  }
}
