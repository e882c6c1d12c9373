// The beta-divergence of a model from one cell. Macros: REAL, BETA and FLOOR, the least that a
// model counts as. divergence.py says the same in PyTorch.

#ifdef __HIP__
__device__ REAL reciprocal(REAL value) { return 1 / value; }
#else
__device__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ double reciprocal(double value) {
  double guess;  // Newton's steps take its 23 bits to all 53
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(guess) : "d"(value));
  guess += guess * (1 - value * guess);
  return guess + guess * (1 - value * guess);
}
#endif

__device__ float quick_power(float base, float exponent) { return __powf(base, exponent); }
__device__ __noinline__ double quick_power(double base, double exponent) {
  return exp(log(base) * exponent);
}

// The divergence's derivative by the model is denominator - numerator.
struct GradientParts {
  REAL numerator, denominator;
};

__device__ GradientParts gradient_parts(REAL x, REAL model) {
  if constexpr (BETA == 2) return {x, model};
  model = fmax(model, REAL(FLOOR));
  const REAL inverse = reciprocal(model);
  const REAL denominator = BETA == 1 ? 1 : BETA == 0 ? inverse : quick_power(model, REAL(BETA - 1));
  return {x * inverse * denominator, denominator};
}

// What stands for an entry of sparse data: itself, its quotient by the model, or its own part of
// the Kullback-Leibler loss.
enum Term { plain, quotient, loss };

template <Term KIND>
__device__ REAL entry_term(REAL x, REAL model) {
  const REAL ratio = gradient_parts(x, model).numerator;
  if constexpr (KIND == quotient) return ratio;
  return ratio > 0 ? x * (log(ratio) - 1) : 0;
}

__device__ __noinline__ REAL power(REAL base, REAL exponent) { return pow(base, exponent); }

__device__ float quick_log(float value) { return __logf(fmaxf(value, 1e-37f)); }
__device__ __noinline__ double quick_log(double value) { return log(fmax(value, 1e-300)); }

__device__ REAL divergence(REAL x, REAL model) {
  constexpr REAL beta = BETA;
  if constexpr (BETA == 2) return (x - model) * (x - model) / 2;
  const REAL floored = fmax(model, REAL(FLOOR)), inverse = reciprocal(floored);
  const REAL excess = (x - floored) * inverse, base = x == 0 ? model : floored;
  const REAL size = BETA == 1 ? base : BETA == 0 ? 1 : power(base, beta);
  REAL closed, series = 1;
  if constexpr (BETA == 1) closed = x * quick_log(x * inverse) + (floored - x);
  else if constexpr (BETA == 0) closed = excess - quick_log(x * inverse);
  else closed = (power(x, beta) - size * (1 + beta * excess)) * (1 / (beta * (beta - 1)));
  // Near the data the closed forms cancel.
#pragma unroll
  for (int n = 8; n > 2; --n) series = 1 + series * excess * ((beta - (n - 1)) / n);
  const bool near = fabs(excess) < REAL(sizeof(REAL) == 4 ? 0.2 : 0.01);
  if (x == 0) return BETA > 0 ? size / beta : 0;
  return near ? size * excess * excess / 2 * series : closed;
}
