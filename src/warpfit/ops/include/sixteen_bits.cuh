// The 16-bit floats, which are only stored. Both round to the nearest, and ties to even.

#ifdef __HIP__
using Half = _Float16;

__device__ float widen(Half value) { return value; }

__device__ unsigned short bfloat16_bits(float value) {
  const unsigned bits = __float_as_uint(value);
  return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}
#else
struct Half {
  unsigned short bits;
  Half() = default;
  __device__ Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
};

__device__ float widen(Half value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

__device__ unsigned short bfloat16_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct BFloat16 {
  unsigned short bits;
  BFloat16() = default;
  __device__ BFloat16(float value) : bits(bfloat16_bits(value)) {}
};

__device__ float widen(BFloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
