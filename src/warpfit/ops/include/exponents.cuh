// Exact scaling by powers of two, which keeps squares and reciprocals within range.

template <class Real>
struct Format {
  static constexpr bool WIDE = sizeof(Real) == 8;
  static constexpr int SHIFT = WIDE ? 20 : 23;  // of the exponent, in the leading 32 bits
  static constexpr unsigned TOP = WIDE ? 2047 : 255;  // the exponent of infinity and NaN
  static constexpr Real EPSILON = WIDE ? 0x1p-52 : 0x1p-23;
};

// The leading bits of a magnitude. They are ordered as the magnitudes are, with NaN above all.
__device__ unsigned magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffff; }
__device__ unsigned magnitude_bits(double x) { return __double2hiint(x) & 0x7fffffff; }
template <class Real>
__device__ unsigned magnitude_bits(Complex<Real> x) {
  return max(magnitude_bits(x.re), magnitude_bits(x.im));
}

template <class Real>
__device__ Real from_leading_bits(unsigned bits) {
  if constexpr (Format<Real>::WIDE) return __hiloint2double(bits, 0);
  else return __uint_as_float(bits);
}

template <class Real>
__device__ Real not_a_number() { return from_leading_bits<Real>(0x7ff80000 | 0x7fc00000); }

// `factor` is 2^-exponent. It takes a magnitude with those bits to [2, 4), if it is normal.
template <class Real>
struct Scale {
  Real factor;
  int exponent;

  __device__ explicit Scale(unsigned bits) {
    constexpr unsigned SHIFT = Format<Real>::SHIFT, TOP = Format<Real>::TOP;
    const unsigned field = max(bits & TOP << SHIFT, 1u << SHIFT);
    factor = from_leading_bits<Real>((TOP << SHIFT) - field);
    exponent = int(field >> SHIFT) - int(TOP / 2 + 1);
  }

  template <class Number>
  __device__ Number operator()(Number value) const {
    return each_part(value, [&](Real part) { return part * factor; });
  }
};

// Within about two units in the last place, for a value far from the ends of the range.
__device__ float reciprocal(float value) {
#ifdef __HIP__
  return 1 / value;
#else
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#endif
}
__device__ double reciprocal(double value) { return __drcp_rn(value); }

__device__ float reciprocal_root(float value) { return rsqrtf(value); }
__device__ double reciprocal_root(double value) { return rsqrt(value); }
