// What the matrices hold. Macros: INDEX, REAL and COMPLEX.
//
// Integers come unsigned, so that their sums wrap around.

using InIndex = INDEX;  // of the operands
using Count = unsigned long long;

// A result is written once and not read, so it should not push the operands out of the cache.
template <class Number>
__device__ void stream(Number* place, Number value) { __stcs(place, value); }

template <class Number>
__device__ Number exchange(Number* place, Number value) { return atomicExch(place, value); }

__device__ double exchange(double* place, double value) {
  return __longlong_as_double(atomicExch((Count*)place, __double_as_longlong(value)));
}

// In shared memory atomicAdd is a loop, which goes round again for every bank conflict. Taking the
// sum out and putting it back is quicker. Only what another thread put there meanwhile needs it.
__device__ void add_in_shared(REAL* sum, REAL term) {
  const REAL zero = 0, displaced = exchange(sum, exchange(sum, zero) + term);
  if (displaced != 0) atomicAdd(sum, displaced);
}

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

__device__ void add_in_shared(Value* sum, Value x) {
  add_in_shared(&sum->real, x.real);
  add_in_shared(&sum->imaginary, x.imaginary);
}

__device__ void stream(Value* place, Value x) { *place = x; }
#else
using Value = REAL;
#endif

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
