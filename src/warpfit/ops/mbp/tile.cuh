// One block takes TILE patterns up a network and back, and leaves their gradient.
//
// Warps multiply patches on the tensor cores, in an order that depends on nothing but the shape.
// Of a patch, lane 4g + t has rows 2g and 2g + 1, and terms 2t and 2t + 1, to read them in pairs.

#include "../include/warp_mma.cuh"

constexpr int AT_ONCE = 32 / sizeof(REAL);  // loads in flight, for the registers that there are

// A unit's value for every pattern, padded so that lanes meet in no bank.
struct alignas(16) Row {
  REAL at[TILE + 4];
  __device__ Pair& pair(int pattern) const { return (Pair&)at[pattern]; }
};

// A matrix has a row of `pitch` cells for each unit. Units come in bands of eight.
struct Weights {
  int start, pitch, inputs, input_bands;  // `inputs` is a row of scratch memory
};

// Its `units` are followed by a row of ones. Its activations and importances turn into their
// deltas on the way back.
struct Layer {
  int width, bands, selective, units, activations, importances;
  Weights main, space;
};

// Scratch memory starts with a tile of the data: its inputs and a row of ones, targets, and a row
// that is 1 for real patterns. Unless the inputs are selective, both networks read them in place.
struct Network {
  int depth, linear, features, targets, tile_rows, all_rows, quads;
  int selectors;  // negative unless the inputs are selective; 8 cells for each
  Layer layers[1];
};

// Calls `work(i)` for each i below `count`, on warps from `turn` on, and moves `turn` past them.
template <typename Work>
__device__ void share_out(int count, int& turn, Work work) {
  const int warps = blockDim.x / WARP;
  for (int i = threadIdx.x / WARP - turn & warps - 1; i < count; i += warps) work(i);
  turn += count;
}

// Tensor cores truncate as they add, so a long sum of floats stays outside them.
__device__ void accumulate(REAL (&totals)[4], const Left& a, const Right& b) {
  REAL sums[4] = {};
  multiply_add(WIDE || COARSE ? totals : sums, a, b);
  UNROLLED(i, WIDE || COARSE ? 0 : 4) totals[i] += sums[i];
}

struct Tile {
  const Network& network;
  Row* scratch;
  const REAL* weights;
  REAL* gradient;
  bool adds;  // to the gradient of the tiles before
  int log_strips;  // of 16 patterns: a short tile leaves the others alone
  int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;

  // Sixteen patterns by eight units. A lane has two of each.
  struct Patch {
    int pattern, unit;
  };
  __device__ Patch patch(int i) const {
    return {(i & (1 << log_strips) - 1) * 16 + 2 * g, (i >> log_strips) * 8 + 2 * t};
  }

  __device__ void store(int rows, Patch at, int j, const REAL (&values)[4]) const {
    scratch[rows + at.unit + j].pair(at.pattern) = {values[j], values[2 + j]};
  }
  __device__ void load(int rows, Patch at, REAL (&values)[4]) const {
    UNROLLED(j, 2) {
      const Pair two = scratch[rows + at.unit + j].pair(at.pattern);
      values[j] = two.first, values[2 + j] = two.second;
    }
  }

  // A band of rows as the left factor.
  __device__ Left patterns(int rows, int band, int pattern) const {
    REAL x[4];
    load(rows, {pattern, 8 * band + 2 * t}, x);
    return left_of(x[0], x[2], x[1], x[3]);
  }

  // With two SIDES, the same inputs also meet the matrix that starts at `other`.
  template <int SIDES>
  __device__ void add_scores(REAL (*sums)[4], Patch at, const Weights& matrix,
                             int other = 0) const {
    const REAL* const row = weights + (at.unit - 2 * t + g) * matrix.pitch + 2 * t;
#pragma unroll AT_ONCE / 2
    for (int band = 0; band < matrix.input_bands; ++band) {
      const Left x = patterns(matrix.inputs, band, at.pattern);
      UNROLLED(side, SIDES) {
        const Pair w = (const Pair&)row[(side ? other : matrix.start) + 8 * band];
        accumulate(sums[side], x, right_of(w.first, w.second));
      }
    }
  }

  // What reaches a patch of a matrix's inputs from all its deltas.
  __device__ void carry_back(REAL (&sums)[4], Patch at, const Weights& matrix, int deltas,
                             int bands) const {
    const REAL* column = weights + matrix.start + 2 * t * matrix.pitch + at.unit - 2 * t + g;
#pragma unroll 1
    for (int band = 0; band < bands; ++band, column += 8 * matrix.pitch) {
      const Left left = patterns(deltas, band, at.pattern);
      accumulate(sums, left, right_of(column[0], column[matrix.pitch]));
    }
  }

  // The Neural Selective Input Model.
  __device__ void select() const {
    for (int i = threadIdx.x; i < network.features * TILE; i += blockDim.x) {
      const int k = i / TILE;
      const REAL x = scratch[k].at[i % TILE];
      const Quad w = (const Quad&)weights[network.selectors + 8 * k];
      REAL both[] = {w.at[0] * x + w.at[1], w.at[2] * x + w.at[3]};
      apply(TANH, both);
      scratch[network.layers[0].main.inputs + k].at[i % TILE] = x == x ? both[0] : 0;
      scratch[network.layers[0].space.inputs + k].at[i % TILE] = x == x ? both[1] : 0;
    }
  }

  __device__ void forward(const Layer layer, int turn) const {
    share_out(layer.bands << log_strips, turn, [&](int i) {
      const Patch at = patch(i);
      REAL sums[2][4] = {};
      if (layer.selective && layer.main.inputs == layer.space.inputs) {
        add_scores<2>(sums, at, layer.main, layer.space.start);
      } else {
        add_scores<1>(sums, at, layer.main);
        if (layer.selective) add_scores<1>(sums + 1, at, layer.space);
      }
      apply(LOGISTIC, sums[0]);
      UNROLLED(j, 2) store(layer.activations, at, j, sums[0]);
      if (layer.selective) {
        apply(LOGISTIC, sums[1]);
        UNROLLED(j, 2) store(layer.importances, at, j, sums[1]);
        UNROLLED(j, 4) sums[0][j] *= sums[1][j];
      }
      UNROLLED(j, 2) if (at.unit + j < layer.width) store(layer.units, at, j, sums[0]);
    });
  }

  // The top layer. Its `units` get the errors.
  __device__ void compare(const Layer layer, int turn) const {
    share_out(layer.bands << log_strips, turn, [&](int i) {
      const Patch at = patch(i);
      const Pair real = scratch[network.targets + layer.width].pair(at.pattern);
      REAL y[4] = {}, errors[4];
      load(network.targets, at, errors);
      add_scores<1>(&y, at, layer.main);
      if (!network.linear) apply(LOGISTIC, y);
      UNROLLED(j, 4) {
        const bool counts = (j < 2 ? real.first : real.second) && at.unit + j % 2 < layer.width;
        errors[j] = counts ? y[j] - errors[j] : 0;
        y[j] = errors[j] * (network.linear ? 1 : y[j] * (1 - y[j]));
      }
      UNROLLED(j, 2) store(layer.units, at, j, errors), store(layer.activations, at, j, y);
    });
  }

  // This lane's share, in a warp that adds them all.
  __device__ double squared_errors(const Layer& top) const {
    double total = 0;
    for (int i = threadIdx.x % WARP; i < 8 * top.width << log_strips; i += WARP) {
      const Pair errors =
          scratch[top.units + (i / 8 >> log_strips)].pair(2 * i & (16 << log_strips) - 1);
      total += errors.first * errors.first + errors.second * errors.second;
    }
    return total;
  }

  // The deltas of the layer below.
  __device__ void backward(const Layer layer, const Layer below, int turn) const {
    share_out(below.bands << log_strips, turn, [&](int i) {
      const Patch at = patch(i);
      REAL arriving[4] = {}, f[4], m[] = {1, 1, 1, 1};
      load(below.activations, at, f);
      if (below.selective) load(below.importances, at, m);
      carry_back(arriving, at, layer.main, layer.activations, layer.bands);
      UNROLLED(j, 4) {  // the ones that follow the units have weights too, but no delta
        const REAL both = at.unit + j % 2 < below.width ? arriving[j] * f[j] * m[j] : 0;
        f[j] = both * (1 - f[j]), m[j] = both * (1 - m[j]);
      }
      UNROLLED(j, 2) store(below.activations, at, j, f);
      if (below.selective) UNROLLED(j, 2) store(below.importances, at, j, m);
    });
  }

  // In patches of 16 units by 16 inputs. Even and odd inputs are two products, which leaves four
  // neighbours in each lane. A patch may overhang by a band, whose sums are dropped.
  __device__ void add_gradient(const Weights matrix, int deltas, int bands, int& turn) const {
    const int across = (matrix.input_bands + 1) / 2;
    share_out((bands + 1) / 2 * across, turn, [&](int i) {
      const int unit = i / across * 16 + 2 * g, first = i % across * 16;
      const bool inside = unit < 8 * bands && first + 4 * t < 8 * matrix.input_bands;
      REAL* const cells = gradient + matrix.start + unit * matrix.pitch + first + 4 * t;
      Quad before[2] = {};
      if (adds && inside) UNROLLED(j, 2) before[j] = (const Quad&)cells[j * matrix.pitch];
      const Row* const left = scratch + deltas + unit;
      const Row* const right = scratch + matrix.inputs + first;
      REAL sums[2][4] = {};
#pragma unroll 1
      for (int strip = 0; strip < 1 << log_strips; ++strip) UNROLLED(half, 2) {
        const int pattern = 16 * strip + 8 * half + 2 * t;
        const Pair upper = left[0].pair(pattern), lower = left[1].pair(pattern);
        const Left a = left_of(upper.first, lower.first, upper.second, lower.second);
        UNROLLED(odd, 2) {
          const Pair x = right[2 * g + odd].pair(pattern);
          accumulate(sums[odd], a, right_of(x.first, x.second));
        }
      }
      UNROLLED(j, 2) UNROLLED(k, 4) before[j].at[k] += sums[k % 2][2 * j + k / 2];
      if (inside) UNROLLED(j, 2) (Quad&)cells[j * matrix.pitch] = before[j];
    });
  }

  // A warp has a band of one network's selective inputs.
  __device__ void add_selectors_gradient(int& turn) const {
    share_out((network.features + 7) / 8 * 2, turn, [&](int i) {
      const Layer& bottom = network.layers[0];
      const int space = i % 2, first = i / 2 * 8 + 2 * t;
      REAL sums[2][2] = {};  // for two inputs, the weight's and the bias's
#pragma unroll 1
      for (int strip = 0; strip < 1 << log_strips; ++strip) {
        const Patch at = {16 * strip + 2 * g, first};
        REAL arriving[4] = {}, x[4], y[4];
        if (!space) carry_back(arriving, at, bottom.main, bottom.activations, bottom.bands);
        for (int l = 0; space && l < network.depth; ++l) {
          const Layer& layer = network.layers[l];
          if (layer.selective)
            carry_back(arriving, at, layer.space, layer.importances, layer.bands);
        }
        load(0, at, x), load(space ? bottom.space.inputs : bottom.main.inputs, at, y);
        UNROLLED(j, 4) if (x[j] == x[j]) {
          const REAL delta = arriving[j] * (1 - y[j] * y[j]);
          sums[j % 2][0] += delta * x[j], sums[j % 2][1] += delta;
        }
      }
      UNROLLED(j, 2) UNROLLED(k, 2) {
        for (int gap = 4; gap < WARP; gap *= 2)
          sums[j][k] += __shfl_xor_sync(FULL_MASK, sums[j][k], gap);
        REAL& cell = gradient[network.selectors + 8 * (first + j) + 2 * space + k];
        if (g == 0 && first + j < network.features) cell = (adds ? cell : 0) + sums[j][k];
      }
    });
  }

  // Returns the last warp's shares of the squared errors. Scratch memory is free afterwards.
  __device__ double run(bool learns) const {
    const Layer* const layers = network.layers;
    const int top = network.depth - 1;
    // Blocks that share a multiprocessor should not all load the same of its four schedulers.
    int turn = 4 * blockIdx.x / gridDim.x;
    if (network.selectors >= 0) select(), __syncthreads();
    for (int i = 0; i < top; ++i) forward(layers[i], turn), __syncthreads();
    compare(layers[top], turn), __syncthreads();
    if (learns) {
      for (int i = top; i > 0; --i) backward(layers[i], layers[i - 1], turn), __syncthreads();
      if (network.selectors >= 0) add_selectors_gradient(turn);
      for (int i = 0; i < 2 * top + 1; ++i) {
        const Layer& layer = layers[i / 2];
        if (i % 2 && !layer.selective) continue;
        const int deltas = i % 2 ? layer.importances : layer.activations;
        add_gradient(i % 2 ? layer.space : layer.main, deltas, layer.bands, turn);
      }
    }
    const double squares = threadIdx.x + WARP >= blockDim.x ? squared_errors(layers[top]) : 0;
    __syncthreads();
    return squares;
  }
};
