// Householder reflections of rows that a warp holds in registers: lane l has the columns l,
// l + 32, ... up to WIDTH.

constexpr int SPAN = WIDTH / WARP;
constexpr double NOTHING = 1e-280;  // smaller squares have lost digits

#define EACH_COLUMN _Pragma("unroll") for (int c = 0, column = lane; c < SPAN; ++c, column += WARP)

// x <- (I - v v') x
__device__ void reflect(double (&x)[SPAN], const double* reflector, int width) {
  const int lane = threadIdx.x % WARP;
  double v[SPAN], dot = 0;
  EACH_COLUMN v[c] = column < width ? reflector[column] : 0, dot += v[c] * x[c];
  dot = warp_sum(dot);
  EACH_COLUMN x[c] -= dot * v[c];
}

// Writes the reflector that clears x after column k, and clears it.
__device__ void clear_after(int k, double (&x)[SPAN], double* reflector, int width) {
  const int lane = threadIdx.x % WARP;
  double square = 0, head = 0;
  EACH_COLUMN square += column >= k ? x[c] * x[c] : 0, head += column == k ? x[c] : 0;
  square = warp_sum(square), head = __shfl_sync(FULL_MASK, head, k % WARP);
  const double length = copysign(sqrt(square), head);
  const double scale = square > NOTHING ? rsqrt(square + head * length) : 0;
  EACH_COLUMN {
    if (column < width)
      reflector[column] = column < k ? 0 : (x[c] + (column == k) * length) * scale;
    if (column >= k) x[c] = column == k ? -length : 0;
  }
}
