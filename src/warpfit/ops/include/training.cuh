// The arithmetic that the training kernels share. Macros: REAL, and that of async_copy.cuh.

#include "async_copy.cuh"

enum Activation { IDENTITY, LOGISTIC, TANH, RELU, EXP, SOFTMAX };

struct alignas(2 * sizeof(REAL)) Pair {
  REAL first, second;
};
using Quad = AlignedVector<REAL, 4, 16>;

// Within two roundings. The exact ones take a slow path at zero, which moments often are.
__device__ float quotient(float a, float b) { return __fdividef(a, b); }
__device__ double quotient(double a, double b) { return a / b; }
__device__ double root(double value) { return sqrt(value); }
__device__ float root(float value) {
#ifdef __HIP__
  return sqrtf(value);
#else
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#endif
}

// Few warps run, so a branch costs as much as ten instructions. These take several cells at each.
template <int N>
__device__ void apply(int activation, REAL (&scores)[N]) {
  if (activation == RELU) UNROLLED(i, N) scores[i] = scores[i] < 0 ? 0 : scores[i];
  else if (activation == LOGISTIC)
    UNROLLED(i, N) scores[i] = quotient(REAL(1), 1 + exp(-scores[i]));
  else if (activation == TANH) UNROLLED(i, N) scores[i] = tanh(scores[i]);
}

// A weight's step size grows while its gradient keeps its sign.
__device__ void adaptive_step(REAL& weight, REAL& velocity, REAL& last, REAL& size, REAL gradient,
                              REAL momentum) {
  const bool kept = last > 0 && gradient > 0 || last < 0 && gradient < 0;
  size = fmin(fmax(size * (kept ? REAL(1.2) : REAL(0.8)), REAL(1e-6)), REAL(10));
  last = gradient;
  velocity = momentum * velocity - gradient;
  weight += size * velocity;
}
