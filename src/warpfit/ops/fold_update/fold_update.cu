// One mode's update for models with held-out blocks: a thread block for each model.
//
// For each class it builds the normal matrix in shared memory, and a thread takes each slice. A
// slice's vectors lie in scratch memory, sorted by class, so the rank is no constant.
//
// Macros: REAL, THREADS, CLASSES, BOUNDED, PASSES, TINY, VANISHED.

#include "../include/common.cuh"

#define EACH(name, count) for (int name = 0; name < (count); ++name)
#define SHARED_OUT(name, count) for (int name = threadIdx.x; name < (count); name += THREADS)

// A vector with an entry for each component.
struct Column {
  double* first;
  Index pitch;

  __device__ double& operator[](int r) const { return first[r * pitch]; }
  __device__ double dot(const double* row, int rank) const {
    double total = 0;
    EACH(s, rank) total += row[s] * (*this)[s];
    return total;
  }
};

// Of the step that `step(r)` gives.
template <typename Step>
__device__ double gain_of(const double* normal, int rank, Column gradient, Step step) {
  double gain = 0;
  EACH(r, rank) {
    double rest = 2 * gradient[r];
    EACH(s, rank) rest -= normal[r * rank + s] * step(s);
    gain += step(r) * rest;
  }
  return gain;
}

// Coordinate descent, stretched if the bound does not spoil that. Returns the gain.
__device__ double bounded_step(const double* normal, int rank, Column row, Column gradient,
                               Column step, double relaxation, double shift) {
  EACH(r, rank) step[r] = 0;
  EACH(pass, PASSES) EACH(r, rank) {
    const double rest = gradient[r] - step.dot(normal + r * rank, rank);
    step[r] = max(step[r] + rest / (normal[r * rank + r] + shift), -row[r]);
  }
  auto stretched = [&](int r) { return max(relaxation * step[r], -row[r]); };
  const double plain = gain_of(normal, rank, gradient, [&](int r) { return step[r]; });
  const double other = gain_of(normal, rank, gradient, stretched);
  const bool better = 2 * other >= relaxation * (2 - relaxation) * plain;
  EACH(r, rank) row[r] += better ? stretched(r) : step[r];
  return better ? other : plain;
}

// Gauss-Jordan, from one matrix to the other in turn. Returns the one that has the result.
__device__ const double* inverted(double* from, double* to, int rank) {
  EACH(k, rank) {
    __syncthreads();
    const double pivot = 1 / from[k * rank + k];
    SHARED_OUT(cell, rank * rank) {
      const int r = cell / rank, s = cell % rank;
      const double above = s == k ? pivot : from[k * rank + s] * pivot;
      to[cell] = r == k ? above : (s == k ? 0 : from[cell]) - from[r * rank + k] * above;
    }
    double* const done = to;
    to = from, from = done;
  }
  __syncthreads();
  return from;
}

// `scratch` is (models, 3, width, size). Shared memory has room for three width x width matrices.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
fold_update(REAL* factor, const REAL* product, double* weights, const double* controls,
            double* gains, const double* seen, const Index* ranks, const Index* order,
            const Index* starts, double* grams, double* scratch, Index modes, Index mode,
            Index width, Index size, double ridge) {
  extern __shared__ double normal[];
  __shared__ double warp_gains[THREADS / WARP];
  const Index model = blockIdx.x, square = width * width;
  const int rank = ranks[model], lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const double relaxation = controls[2 * model], damping = controls[2 * model + 1];
  factor += model * width * size, product += model * width * size, weights += model * width;
  scratch += 3 * model * width * size;
  auto grams_of = [&](Index m) { return grams + (m * gridDim.x + model) * CLASSES * square; };
  double gain = 0;

  EACH(group, CLASSES) {
    if (starts[group] == starts[group + 1]) continue;
    __syncthreads();
    // The product of the other modes' Gram matrices, split by the sum of their classes.
    SHARED_OUT(cell, rank * rank) {
      double sums[CLASSES] = {1};
      EACH(other, modes) if (other != mode) {
        const double* const gram = grams_of(other) + cell / rank * width + cell % rank;
        double next[CLASSES] = {};
#pragma unroll
        EACH(b, CLASSES) {
          const double value = gram[b * square];
#pragma unroll
          EACH(a, CLASSES) next[(a + b) % CLASSES] += sums[a] * value;
        }
#pragma unroll
        EACH(a, CLASSES) sums[a] = next[a];
      }
      double total = cell / rank == cell % rank ? ridge : 0;
#pragma unroll
      EACH(a, CLASSES) total += seen[model * CLASSES + (group + a) % CLASSES] * sums[a];
      normal[cell] = total;
    }
    __syncthreads();
    double trace = 0;
    EACH(r, rank) trace += normal[r * rank + r];
    const double shift = damping * trace / rank + TINY;
    const double* inverse = nullptr;
    if constexpr (!BOUNDED) {
      SHARED_OUT(cell, rank * rank)
        normal[square + cell] = normal[cell] + (cell / rank == cell % rank ? shift : 0);
      inverse = inverted(normal + square, normal + 2 * square, rank);
    }

    for (Index i = starts[group] + threadIdx.x; i < starts[group + 1]; i += THREADS) {
      const Column row{scratch + i, size}, gradient{&row[width], size};
      const Column step{&gradient[width], size};
      EACH(r, rank) row[r] = factor[r * size + order[i]] * weights[r];
      EACH(r, rank) gradient[r] = product[r * size + order[i]] - row.dot(normal + r * rank, rank);
      if constexpr (BOUNDED) {
        gain += bounded_step(normal, rank, row, gradient, step, relaxation, shift);
      } else EACH(r, rank) {
        const double move = relaxation * gradient.dot(inverse + r * rank, rank);
        gain += move * (gradient[r] * (2 - relaxation) + move * shift);
        row[r] += move;
      }
    }
  }
  gain = warp_sum(gain);
  if (lane == 0) warp_gains[warp] = gain;
  __syncthreads();
  if (threadIdx.x == 0) {
    EACH(other, THREADS / WARP - 1) gain += warp_gains[other + 1];
    gains[model] = gain;
  }

  // A warp normalises each component. One at zero keeps its direction, so that it can come back.
  for (int r = warp; r < rank; r += THREADS / WARP) {
    double* const row = scratch + r * size;
    double squares = 0;
    for (Index i = lane; i < size; i += WARP) squares += row[i] * row[i];
    squares = warp_sum(squares);
    const double shrink = squares > VANISHED ? rsqrt(squares) : 0;
    if (lane == 0) weights[r] = squares * shrink;
    for (Index i = lane; i < size; i += WARP) {
      REAL& stored = factor[r * size + order[i]];
      if (shrink) stored = row[i] *= shrink;
      else row[i] = stored;
    }
  }
  __syncthreads();
  for (int cell = warp; cell < rank * rank; cell += THREADS / WARP) {
    const int r = cell / rank, s = cell % rank;
    if (s <= r) EACH(group, CLASSES) {
      double total = 0, *const gram = grams_of(mode) + group * square;
      for (Index i = starts[group] + lane; i < starts[group + 1]; i += WARP)
        total += scratch[r * size + i] * scratch[s * size + i];
      total = warp_sum(total);
      if (lane == 0) gram[r * width + s] = gram[s * width + r] = total;
    }
  }
}
