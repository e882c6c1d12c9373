// The beta-divergence of a model from one cell. Macros: REAL, BETA and FLOOR, the least that a
// model counts as. divergence.py says the same in PyTorch.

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

__device__ float quick_power(float base, float exponent) { return __powf(base, exponent); }
__device__ __noinline__ double quick_power(double base, double exponent) {
  return exp(log(base) * exponent);
}

// The slope of the divergence by the model is below - above.
struct Quotients {
  REAL above, below;
};

__device__ Quotients quotients(REAL x, REAL model) {
  if constexpr (BETA == 2) return {x, model};
  model = fmax(model, REAL(FLOOR));
  const REAL inverse = reciprocal(model);
  const REAL below = BETA == 1 ? 1 : BETA == 0 ? inverse : quick_power(model, REAL(BETA - 1));
  return {x * inverse * below, below};
}

__device__ __noinline__ REAL power(REAL base, REAL exponent) { return pow(base, exponent); }

__device__ REAL divergence(REAL x, REAL model) {
  constexpr REAL beta = BETA;
  if constexpr (BETA == 2) return (x - model) * (x - model) / 2;
  if (x == 0) return BETA == 1 ? model : BETA > 0 ? power(model, beta) / beta : 0;
  model = fmax(model, REAL(FLOOR));
  const REAL inverse = reciprocal(model), excess = (x - model) * inverse;
  const REAL size = BETA == 1 ? model : BETA == 0 ? 1 : power(model, beta);
  if (fabs(excess) < REAL(sizeof(REAL) == 4 ? 0.125 : 0.01)) {  // the closed forms would cancel
    REAL series = 1;
#pragma unroll
    for (int n = 8; n > 2; --n) series = 1 + series * excess * ((beta - (n - 1)) / n);
    return size * excess * excess / 2 * series;
  }
  const REAL logarithm = log(fmax(x * inverse, REAL(sizeof(REAL) == 4 ? 1e-37 : 1e-300)));
  if constexpr (BETA == 1) return x * logarithm + (model - x);
  else if constexpr (BETA == 0) return excess - logarithm;
  else return (power(x, beta) - size * (1 + beta * excess)) / (beta * (beta - 1));
}
