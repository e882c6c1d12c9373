// The records of passes.py, and the arithmetic on one cell. reference.py has the same in PyTorch.
//
// Macros: REAL, WIDE (whether it is double), WARPS (of a block), OPTIMISER.

#include "../include/training.cuh"

constexpr int THREADS = WARPS * WARP;

enum Kind { LOAD, ACTIVATE, COMPARE, DIFFERENTIATE, UPDATE, COMPARE_ROWS };
enum Noise { NONE, DROP, GAUSSIAN, BERNOULLI };
enum OptimiserKind { SGD, NESTEROV, ADAM, ADAPTIVE, SUM };

struct Matrix {
  REAL* cells;
  Index pitch;
  __device__ REAL* at(Index row, int column = 0) const {
    REAL* const cell = cells + row * pitch + column;
    __builtin_assume(__isGlobal(cell));
    return cell;
  }
};

struct Pass {
  int kind;
  int function;  // an activation, an optimiser, or for a load whether it has labels
  int option;    // the rows that decay, or for a load whether it is ahead
  int noise, stream;
  int rows, columns, depth;
  int variant, tiles, row_tiles, first_block, ends_phase;  // from the plan
  short sparse_rows, log_columns;  // of a tile, if the left factor is sparse; else zero
  Matrix left, right, out, other;
  Index moment_stride;
  REAL level, gain, factor;  // the last is a sign, or the scale of a loss
  REAL momentum, fresh_1, fresh_2, epsilon, padding;  // fresh: 1 - beta
};

struct Sample {
  double row, share;
};
struct Step {
  double rate, decay, count, key;
};

// ---- Noise ----

__device__ unsigned mixed(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

struct Source {
  int kind;
  unsigned key;
  REAL level, gain;

  __device__ Source(const Pass& pass, double step_key)
      : kind(pass.noise), key(mixed(unsigned(step_key) + pass.stream)), level(pass.level),
        gain(pass.gain) {}

  // To the cells `first`, `first + gap` and so on.
  template <int N>
  __device__ void add_to(REAL (&values)[N], unsigned first, unsigned gap = 1) const {
    if (kind == NONE) return;
    REAL draws[N];
    UNROLLED(i, N)
      draws[i] = ((mixed((first + i * gap) * 0x9e3779b9 + key) >> 9) + REAL(0.5)) / (1 << 23);
    if (kind == GAUSSIAN) {
      UNROLLED(i, N) values[i] += level * REAL(1.4142135623730951) * erfinv(2 * draws[i] - 1);
    } else {
      UNROLLED(i, N) {
        const REAL dropped = draws[i] < level ? 0 : values[i] * gain;
        values[i] = kind == BERNOULLI ? draws[i] < values[i] : dropped;
      }
    }
  }
};

// ---- Units ----

// Scores become outputs less their targets. A softmax's come with the row's normaliser taken off.
template <int N>
__device__ void subtract_targets(int activation, REAL (&scores)[N], const REAL (&targets)[N],
                                 REAL (&losses)[N]) {
  if (activation == IDENTITY) {
    UNROLLED(i, N) losses[i] = (scores[i] - targets[i]) * (scores[i] - targets[i]) / 2;
  } else if (activation == LOGISTIC) {
    UNROLLED(i, N) {
      const REAL score = scores[i], tail = exp(-fabs(score));
      losses[i] = fmax(score, REAL(0)) - targets[i] * score + log1p(tail);
      scores[i] = quotient(score < 0 ? tail : 1, 1 + tail);
    }
  } else {
    UNROLLED(i, N) losses[i] = -targets[i] * scores[i], scores[i] = exp(scores[i]);
    if (activation == EXP) UNROLLED(i, N)
      losses[i] += scores[i] - targets[i] + (targets[i] > 0 ? targets[i] * log(targets[i]) : 0);
  }
  UNROLLED(i, N) scores[i] -= targets[i];
}

// The same for one cell, whose loss is added to `loss`.
__device__ REAL residual(int activation, REAL score, REAL target, REAL& loss) {
  REAL scores[] = {score}, losses[1];
  subtract_targets(activation, scores, {target}, losses);
  loss += losses[0];
  return scores[0];
}

// An activation's derivative, from its output after dropout.
struct Derivative {
  int activation;
  REAL kept;

  __device__ Derivative(const Pass& pass)
      : activation(pass.function), kept(quotient(REAL(1), pass.gain)) {}

  __device__ REAL at(REAL output) const {
    const REAL y = output * kept, smooth = (1 - y) * (activation == TANH ? 1 + y : y);
    return activation == IDENTITY ? 1 : activation == RELU ? y > 0 : smooth;
  }
};

// As `warp_sum`.
__device__ REAL warp_max(REAL value, int lanes = WARP) {
  for (int gap = lanes / 2; gap; gap /= 2)
    value = fmax(value, __shfl_xor_sync(FULL_MASK, value, gap));
  return value;
}

constexpr REAL LOWEST = WIDE ? -1.7e308 : -3.4e38;

// What a softmax takes off each score, in two parts, so that large scores keep their digits.
struct Normaliser {
  REAL peak, log_total;
  __device__ REAL from(REAL score) const { return score - peak - log_total; }
};

// By a whole warp.
__device__ Normaliser normaliser(const REAL* scores, int count) {
  REAL peak = LOWEST, total = 0;
  for (int i = threadIdx.x % WARP; i < count; i += WARP) peak = fmax(peak, scores[i]);
  peak = warp_max(peak);
  for (int i = threadIdx.x % WARP; i < count; i += WARP) total += exp(scores[i] - peak);
  return {peak, log(warp_sum(total))};
}

// ---- Optimisers ----

constexpr int MOMENTS = OPTIMISER == ADAM ? 2 : OPTIMISER == ADAPTIVE ? 3 : 1;
struct Cells {
  Quad weights, moments[MOMENTS];
};

struct Optimiser {
  REAL rate, decay, momentum, fresh_1, fresh_2, epsilon;

  __device__ Optimiser(const Pass& pass, const Step& step)
      : rate(step.rate), decay(step.decay), momentum(pass.momentum), fresh_1(pass.fresh_1),
        fresh_2(pass.fresh_2), epsilon(pass.epsilon) {}

  // The first `decaying` of the four cells decay. Returns the sum of their squares.
  __device__ REAL move(Cells& cells, const Quad& gradients, int decaying) const {
    REAL squares = 0;
    UNROLLED(i, 4) {
      REAL &weight = cells.weights.at[i], &first = cells.moments[0].at[i];
      const REAL penalised = i < decaying ? weight : 0;
      const REAL gradient = gradients.at[i] + decay * penalised;
      squares += penalised * penalised;
      if constexpr (OPTIMISER == SUM) {
        first += rate * gradient;
      } else if constexpr (OPTIMISER == ADAM) {
        REAL& second = cells.moments[MOMENTS - 1].at[i];
        first += fresh_1 * (gradient - first);
        second += fresh_2 * (gradient * gradient - second);
        weight -= rate * quotient(first, root(second) + epsilon);
      } else if constexpr (OPTIMISER == ADAPTIVE) {
        REAL &last = cells.moments[MOMENTS / 2].at[i], &size = cells.moments[MOMENTS - 1].at[i];
        size = size > 0 ? size : rate;
        adaptive_step(weight, first, last, size, gradient, momentum);
      } else {
        first = momentum * first - rate * gradient;
        weight += OPTIMISER == NESTEROV ? momentum * first - rate * gradient : first;
      }
    }
    return squares;
  }

  __device__ REAL penalty(REAL squares) const { return decay ? squares * decay / 2 : 0; }
};

// Each block's part of the loss, added up in a fixed order. `parts` is free shared memory.
__device__ void report(double loss, double* parts, double* losses) {
  loss = warp_sum(loss);
  __syncthreads();
  if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = loss;
  __syncthreads();
  if (threadIdx.x) return;
  UNROLLED(warp, WARPS - 1) loss += parts[warp + 1];
  losses[blockIdx.x] = loss;
}
