// A warp's (16 x 8) @ (8 x 8) product on the tensor cores, over the whole range of REAL.
//
// Lane 4g + t holds entries (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4) of the left matrix,
// (t, g), (t + 4, g) of the right one, and (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1) of
// the sums.
//
// Macros: REAL, WIDE (whether it is double), and COARSE (whether TF32 alone will do for float).

#if WIDE
struct Left {
  double at[4];
};
struct alignas(16) Right {
  double at[2];
};

__device__ Left left_of(double a, double b, double c, double d) { return {a, b, c, d}; }
__device__ Right right_of(double a, double b) { return {a, b}; }

__device__ void multiply_add(double (&sums)[4], const Left& a, const Right& b) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3])
      : "d"(a.at[0]), "d"(a.at[1]), "d"(a.at[2]), "d"(a.at[3]), "d"(b.at[0]), "d"(b.at[1]));
#else
  UNROLLED(i, 4)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[i % 2 * 2]), "+d"(sums[i % 2 * 2 + 1]) : "d"(a.at[i]), "d"(b.at[i / 2]));
#endif
}
#else
// A float is a TF32 high part plus a low part. The terms low x high and high x low are small, so
// bfloat16 is precise enough for them, and one instruction of twice the depth adds up both.
struct Left {
  unsigned high[4], cross[4];
};
struct alignas(16) Right {
  unsigned high[2], cross[2];
};

__device__ unsigned high_part(float value) { return (__float_as_uint(value) + 0x1000) & ~0x1fffu; }
__device__ float low_part(float value) { return value - __uint_as_float(high_part(value)); }

__device__ unsigned pair(float first, float second) {
  unsigned both;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(first), "f"(second));
  return both;
}

__device__ Left left_of(float a, float b, float c, float d) {
  return {{high_part(a), high_part(b), high_part(c), high_part(d)},
          {pair(low_part(a), a), pair(low_part(b), b), pair(low_part(c), c), pair(low_part(d), d)}};
}

__device__ Right right_of(float a, float b) {
  return {{high_part(a), high_part(b)}, {pair(a, low_part(a)), pair(b, low_part(b))}};
}

// Tensor cores truncate as they add, so callers keep long sums outside.
__device__ void multiply_add(float (&sums)[4], const Left& a, const Right& b) {
#define MMA(shape, format, part)                                                                \
  asm("mma.sync.aligned." shape ".row.col.f32." format "." format ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                              \
      : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b.part[0]),         \
        "r"(b.part[1]))
  if constexpr (!COARSE) MMA("m16n8k16", "bf16", cross);
  MMA("m16n8k8", "tf32", high);
}
#endif
