// Two floats as the sums of high and low parts in float16, each part packed in one register. They
// must be below 65,504, and keep 22 bits down to about 1/8.

struct Parts {
  unsigned high, low;
};

__device__ Parts half_parts(float a, float b) {
  Parts parts;
  asm("{ .reg .f16 a16, b16; .reg .f32 a32, b32;\n"
      "  cvt.rn.f16x2.f32 %0, %3, %2;  mov.b32 {a16, b16}, %0;\n"
      "  cvt.f32.f16 a32, a16;  sub.f32 a32, %2, a32;\n"
      "  cvt.f32.f16 b32, b16;  sub.f32 b32, %3, b32;\n"
      "  cvt.rn.f16x2.f32 %1, b32, a32; }"
      : "=&r"(parts.high), "=r"(parts.low) : "f"(a), "f"(b));
  return parts;
}
