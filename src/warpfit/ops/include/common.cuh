// What all kernels share. Each .cu file includes it first, so the other headers do not.

using Index = long long;

constexpr int WARP = 32;
constexpr unsigned FULL_MASK = 0xffffffff;  // every lane of a warp

#define UNROLLED(name, count) _Pragma("unroll") for (int name = 0; name < (count); ++name)

// Neighbouring cells, aligned for vectorised loads and stores.
template <typename Number, int CELLS, int ALIGNMENT = CELLS * sizeof(Number)>
struct alignas(ALIGNMENT) AlignedVector {
  Number at[CELLS];
};

// Each lane gets the sum over its group of `lanes` neighbours, a power of two.
template <typename Number>
__device__ Number warp_sum(Number value, int lanes = WARP) {
  for (int gap = lanes / 2; gap; gap /= 2) value += __shfl_xor_sync(FULL_MASK, value, gap);
  return value;
}
