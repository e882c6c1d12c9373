// Sequential minimal optimisation within a working set: a block for each problem.
//
// The variables stay in registers. A step costs two barriers and two rows of the kernel matrix:
// it picks the variable i that most wants to rise, then the partner j that gains most.
//
// Macros: REAL (of the matrix), EACH (variables a thread), LARGEST_SET, SHRINKAGE, FLAT.

#include "../include/common.cuh"

constexpr int WARPS = LARGEST_SET / EACH / WARP;

// A choice need not be exact. So a key is a float's leading bits, then the variable, and one
// integer instruction finds a warp's best. Zero stands for no variable.
__device__ unsigned key_of(float value, int variable) {
  const unsigned bits = __float_as_uint(value);
  return (bits ^ (int(bits) >> 31 | 1u << 31)) & -LARGEST_SET | LARGEST_SET - 1 - variable;
}

__device__ int variable_of(unsigned key) { return LARGEST_SET - 1 - key % LARGEST_SET; }

__device__ float value_of(unsigned key) {
  const unsigned bits = key ^ (int(~key) >> 31 | 1u << 31);
  return __uint_as_float(bits & -LARGEST_SET);
}

__device__ unsigned warp_max(unsigned key) { return __reduce_max_sync(FULL_MASK, key); }

// What the others need to know of a chosen variable.
struct Candidate {
  double gradient, slack, curvature;
};

struct ArgMax {
  unsigned keys[WARPS];
  Candidate candidates[WARPS];

  // After a barrier.
  __device__ unsigned winner() const {
    return warp_max(threadIdx.x % WARP < blockDim.x / WARP ? keys[threadIdx.x % WARP] : 0);
  }
  __device__ Candidate candidate(int variable) const { return candidates[variable / EACH / WARP]; }
};

// A set's matrix is some `rows` and `columns` of `kernel`. With none, the matrices are stacked.
extern "C" __global__ void __launch_bounds__(LARGEST_SET / EACH, 1)
solve_sets(const REAL* __restrict__ kernel, const Index* rows, const Index* columns,
           const Index* sets, double* betas, double* gradients, const double* lows,
           const double* highs, Index* steps, double* changes, Index pitch, Index size,
           Index length, Index most_steps, Index steps_a_set, double tol) {
  __shared__ ArgMax rising, falling, lowest;
  __shared__ double origin;
  __shared__ Index starts[LARGEST_SET];  // of the variables' rows
  const int first = threadIdx.x * EACH, warp = threadIdx.x / WARP, width = size;
  const bool leader = threadIdx.x % WARP == 0;
  const bool is_whole = size == length;

  double beta[EACH], gradient[EACH], low[EACH], high[EACH], diagonal[EACH];
  int column[EACH];
  UNROLLED(e, EACH) {
    const int variable = min(first + e, width - 1);
    const Index entry = blockIdx.x * size + variable, place = blockIdx.x * length + sets[entry];
    const Index start = (rows ? rows[entry] : entry) * pitch;
    starts[first + e] = start, column[e] = columns ? columns[entry] : variable;
    const bool inside = first + e < width;
    beta[e] = inside ? betas[place] : 0;
    low[e] = inside ? lows[place] : 0;
    high[e] = inside ? highs[place] : 0;
    gradient[e] = gradients[place];
    diagonal[e] = kernel[start + column[e]];
  }
  const int most = min(steps_a_set, most_steps - steps[blockIdx.x]);

  // As the gradients drift, their keys blur and the steps end early. A whole problem starts again.
  double level = 0;
  int step = 0, earlier;
  do {
    earlier = step;
    // Only differences of gradients matter. Taken from the top one, they lose nothing in a key.
    // Each pass finds the top to 14 more bits.
    for (int pass = 0; pass < 4; ++pass) {
      unsigned key = 0;
      UNROLLED(e, EACH) if (beta[e] < high[e]) key = max(key, key_of(gradient[e], first + e));
      key = warp_max(key);
      if (leader) rising.keys[warp] = key;
      __syncthreads();
      const int top = variable_of(rising.winner());
      if (threadIdx.x == 0 && top >= width) origin = 0;
      UNROLLED(e, EACH) if (first + e == top && top < width) origin = gradient[e];
      __syncthreads();
      UNROLLED(e, EACH) gradient[e] -= origin;
      level += origin;
    }

    for (; step < most; ++step) {
      unsigned key = 0, bottom = 0;
      UNROLLED(e, EACH) {
        if (beta[e] < high[e]) key = max(key, key_of(gradient[e], first + e));
        if (beta[e] > low[e]) bottom = max(bottom, key_of(-float(gradient[e]), first + e));
      }
      key = warp_max(key), bottom = warp_max(bottom);
      if (leader) rising.keys[warp] = key, lowest.keys[warp] = bottom;
      UNROLLED(e, EACH) {
        if (first + e == variable_of(key))
          rising.candidates[warp] = {gradient[e], high[e] - beta[e], diagonal[e]};
      }
      __syncthreads();
      key = rising.winner(), bottom = lowest.winner();
      if (key == 0 || bottom == 0) break;
      const int i = variable_of(key);
      double row[EACH];
      UNROLLED(e, EACH) row[e] = kernel[starts[i] + column[e]];
      const Candidate up = rising.candidate(i);
      const double gap = up.gradient + value_of(bottom);
      if (step == 0 && !is_whole) tol = max(tol, SHRINKAGE * gap);
      if (!(gap >= tol)) break;

      double curvature[EACH];
      key = 0;
      UNROLLED(e, EACH) {
        curvature[e] = up.curvature + diagonal[e] - 2 * row[e];
        if (!(curvature[e] > 0)) curvature[e] = FLAT;
        const float gain = float(up.gradient - gradient[e]) * rsqrtf(curvature[e]);
        if (beta[e] > low[e] && gradient[e] < up.gradient) key = max(key, key_of(gain, first + e));
      }
      key = warp_max(key);
      if (leader) falling.keys[warp] = key;
      UNROLLED(e, EACH) {
        if (first + e == variable_of(key))
          falling.candidates[warp] = {gradient[e], beta[e] - low[e], curvature[e]};
      }
      __syncthreads();
      key = falling.winner();
      if (key == 0) break;
      const int j = variable_of(key);
      UNROLLED(e, EACH) row[e] -= kernel[starts[j] + column[e]];
      const Candidate down = falling.candidate(j);
      const double move =
          min((up.gradient - down.gradient) / down.curvature, min(up.slack, down.slack));
      UNROLLED(e, EACH) {
        gradient[e] -= move * row[e];
        if (first + e == i) beta[e] = move == up.slack ? high[e] : beta[e] + move;
        if (first + e == j) beta[e] = move == down.slack ? low[e] : beta[e] - move;
      }
    }
    __syncthreads();
  } while (is_whole && step > earlier);

  if (threadIdx.x == 0) steps[blockIdx.x] += step;
  UNROLLED(e, EACH) {
    if (first + e < width) {
      const Index entry = blockIdx.x * size + first + e, place = blockIdx.x * length + sets[entry];
      changes[entry] = beta[e] - betas[place];
      betas[place] = beta[e];
      if (is_whole && step > 0) gradients[place] = gradient[e] + level;
    }
  }
}
