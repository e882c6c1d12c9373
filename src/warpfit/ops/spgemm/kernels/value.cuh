// What the matrices hold. Macros: INDEX, REAL and COMPLEX.
//
// Integers come unsigned, so that their sums wrap around.

using InIndex = INDEX;  // of the operands
using Count = unsigned long long;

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
