// One block takes TILE patterns up a network and back, and leaves their gradient.
//
// A thread multiplies 4 x 4 cells at a time, in an order that depends on nothing but the shape.

constexpr int QUADS = TILE / 4;

// Four units, for every pattern. The padding sets neighbouring groups in different banks.
struct Group {
  Quad at[4][QUADS];
  Quad padding;
};

// Places of weights count quads, and those of units count groups. A layer's `units` have a row of
// ones after them. Its activations and importances turn into their deltas on the way back.
struct Layer {
  int width, groups, input_groups;
  int weights, space_weights;  // the second is negative unless it is selective
  int inputs, units, activations, importances;
};

// A tile of the data lies first: its inputs with a row of ones, its targets, and a row that is 1
// for real patterns. Unless the inputs are selective, both networks read them in place.
struct Network {
  int depth, linear, features, input_groups, targets, tile_groups, all_groups, quads;
  int selectors;  // negative unless the inputs are selective
  int space_inputs;
  Layer layers[1];
};

struct Square {
  Quad rows[4];
};

// Calls `work(slow, fast)` for each pair, on threads from `turn` on, and moves `turn` past them.
template <typename Work>
__device__ void share_out(int slow, int fast, int& turn, Work work) {
  for (int i = threadIdx.x - turn & blockDim.x - 1; i < slow * fast; i += blockDim.x)
    work(i / fast, i % fast);
  turn += (slow * fast + WARP - 1) / WARP * WARP;
}

// Of four units, for four patterns. `weights` is at the units' column.
__device__ Square activations(const Quad* weights, int pitch, const Group* inputs, int groups,
                              int quad, bool linear) {
  Square sums = {};
#pragma unroll 2
  for (int group = 0; group < groups; ++group) UNROLLED(k, 4) {
    const Quad w = weights[(4 * group + k) * pitch], x = inputs[group].at[k][quad];
    UNROLLED(unit, 4) UNROLLED(p, 4) sums.rows[unit].at[p] += w.at[unit] * x.at[p];
  }
  if (!linear) UNROLLED(unit, 4) apply(LOGISTIC, sums.rows[unit].at);
  return sums;
}

// Adds what reaches four inputs from all of a layer's deltas. `weights` is at the inputs' rows.
__device__ void carry_back(Square& sums, const Quad* weights, const Group* deltas, int groups,
                           int quad) {
  for (int group = 0; group < groups; ++group) {
    Square w;
    UNROLLED(k, 4) w.rows[k] = weights[k * groups + group];
    UNROLLED(unit, 4) {
      const Quad delta = deltas[group].at[unit][quad];
      UNROLLED(k, 4) UNROLLED(p, 4) sums.rows[k].at[p] += w.rows[k].at[unit] * delta.at[p];
    }
  }
}

struct Tile {
  const Network& network;
  Group* room;
  const Quad* weights;
  Quad* gradient;
  bool adds;  // to the gradient of the tiles before

  // The Neural Selective Input Model.
  __device__ void select() const {
    const int pitch = (network.features + 3) / 4 * 4;
    const REAL* const selectors = weights[network.selectors].at;
    int turn = 0;
    UNROLLED(side, 2) share_out(network.features, QUADS, turn, [&](int k, int quad) {
      Quad x = room[k / 4].at[k % 4][quad];
      const REAL weight = selectors[2 * side * pitch + k], bias = selectors[(2 * side + 1) * pitch + k];
      UNROLLED(p, 4) x.at[p] = x.at[p] == x.at[p] ? tanh(weight * x.at[p] + bias) : 0;
      room[(side ? network.space_inputs : network.layers[0].inputs) + k / 4].at[k % 4][quad] = x;
    });
  }

  __device__ void forward(const Layer layer) const {
    int turn = 0;
    share_out(layer.groups, QUADS, turn, [&](int group, int quad) {
      Square units = activations(weights + layer.weights + group, layer.groups, room + layer.inputs,
                                 layer.input_groups, quad, false);
      UNROLLED(u, 4) room[layer.activations + group].at[u][quad] = units.rows[u];
      if (layer.space_weights >= 0) {
        const Square importances =
            activations(weights + layer.space_weights + group, layer.groups,
                        room + network.space_inputs, network.input_groups, quad, false);
        UNROLLED(u, 4) room[layer.importances + group].at[u][quad] = importances.rows[u];
        UNROLLED(u, 4) UNROLLED(p, 4) units.rows[u].at[p] *= importances.rows[u].at[p];
      }
      UNROLLED(u, 4) if (4 * group + u < layer.width)
        room[layer.units + group].at[u][quad] = units.rows[u];
    });
  }

  // The top layer. Its `units` get the errors.
  __device__ void compare(const Layer layer) const {
    int turn = 0;
    share_out(layer.groups, QUADS, turn, [&](int group, int quad) {
      const Square outputs = activations(weights + layer.weights + group, layer.groups,
                                         room + layer.inputs, layer.input_groups, quad, network.linear);
      const Quad real = room[network.targets + layer.width / 4].at[layer.width % 4][quad];
      UNROLLED(u, 4) {
        Quad errors = room[network.targets + group].at[u][quad], deltas;
        UNROLLED(p, 4) {
          const REAL y = outputs.rows[u].at[p];
          errors.at[p] = real.at[p] && 4 * group + u < layer.width ? y - errors.at[p] : 0;
          deltas.at[p] = errors.at[p] * (network.linear ? 1 : y * (1 - y));
        }
        room[layer.units + group].at[u][quad] = errors;
        room[layer.activations + group].at[u][quad] = deltas;
      }
    });
  }

  // This lane's share, in a warp that adds them all.
  __device__ double squared_errors(const Layer& top) const {
    double total = 0;
    for (int i = threadIdx.x % WARP; i < top.width * QUADS; i += WARP) {
      const Quad errors = room[top.units + i / QUADS / 4].at[i / QUADS % 4][i % QUADS];
      REAL four = 0;
      UNROLLED(p, 4) four += errors.at[p] * errors.at[p];
      total += four;
    }
    return total;
  }

  __device__ void add_gradient(int place, int inputs, int input_groups, int deltas, int groups,
                               int& turn) const {
    share_out(input_groups, groups, turn, [&](int row, int column) {
      Quad* const cells = gradient + place + 4 * row * groups + column;
      Square before = {}, sums = {};
      if (adds) UNROLLED(k, 4) before.rows[k] = cells[k * groups];
#pragma unroll 2
      for (int quad = 0; quad < QUADS; ++quad) {
        Square x, delta;
        UNROLLED(i, 4) x.rows[i] = room[inputs + row].at[i][quad];
        UNROLLED(i, 4) delta.rows[i] = room[deltas + column].at[i][quad];
        UNROLLED(p, 4) UNROLLED(k, 4) UNROLLED(u, 4)
          sums.rows[k].at[u] += x.rows[k].at[p] * delta.rows[u].at[p];
      }
      UNROLLED(k, 4) UNROLLED(u, 4) sums.rows[k].at[u] += before.rows[k].at[u];
      UNROLLED(k, 4) cells[k * groups] = sums.rows[k];
    });
  }

  // The deltas of the layer below.
  __device__ void backward(const Layer& layer, const Layer below, int& turn) const {
    share_out(below.groups, QUADS, turn, [&](int group, int quad) {
      Square arriving = {};
      carry_back(arriving, weights + layer.weights + 4 * group * layer.groups,
                 room + layer.activations, layer.groups, quad);
      UNROLLED(u, 4) {
        Quad f = room[below.activations + group].at[u][quad], m = {1, 1, 1, 1};
        if (below.space_weights >= 0) m = room[below.importances + group].at[u][quad];
        UNROLLED(p, 4) {
          const REAL both = 4 * group + u < below.width ? arriving.rows[u].at[p] * f.at[p] * m.at[p] : 0;
          f.at[p] = both * (1 - f.at[p]), m.at[p] = both * (1 - m.at[p]);
        }
        room[below.activations + group].at[u][quad] = f;
        if (below.space_weights >= 0) room[below.importances + group].at[u][quad] = m;
      }
    });
  }

  // Neighbouring lanes have the patterns of four features. Whole warps go round, to shuffle.
  __device__ void add_selectors_gradient(int side, int& turn) const {
    const int groups = (network.features + 3) / 4, at_once = WARP / QUADS;
    const int selected = side ? network.space_inputs : network.layers[0].inputs;
    share_out((groups + at_once - 1) / at_once * at_once, QUADS, turn, [&](int wanted, int quad) {
      const int group = min(wanted, groups - 1);
      Square arriving = {};
      for (int i = 0; i < (side ? network.depth : 1); ++i) {
        const Layer& layer = network.layers[i];
        const int place = side ? layer.space_weights : layer.weights;
        if (place < 0) continue;
        carry_back(arriving, weights + place + 4 * group * layer.groups,
                   room + (side ? layer.importances : layer.activations), layer.groups, quad);
      }
      Quad sums[2] = {};  // for the weights and the biases
      UNROLLED(k, 4) {
        const Quad x = room[group].at[k][quad], y = room[selected + group].at[k][quad];
        UNROLLED(p, 4) if (x.at[p] == x.at[p] && 4 * group + k < network.features) {
          const REAL delta = arriving.rows[k].at[p] * (1 - y.at[p] * y.at[p]);
          sums[0].at[k] += delta * x.at[p], sums[1].at[k] += delta;
        }
      }
      UNROLLED(i, 2) {
        UNROLLED(k, 4) sums[i].at[k] = sum_over(QUADS, sums[i].at[k]);
        Quad& cells = gradient[network.selectors + (2 * side + i) * groups + group];
        if (quad || wanted != group) continue;
        if (adds) UNROLLED(k, 4) sums[i].at[k] += cells.at[k];
        cells = sums[i];
      }
    });
  }

  // Returns the last warp's shares of the squared errors. The room is free afterwards.
  __device__ double run(bool learns) const {
    const Layer *const bottom = network.layers, *const top = bottom + network.depth - 1;
    if (network.selectors >= 0) select(), __syncthreads();
    for (const Layer* layer = bottom; layer < top; ++layer) forward(*layer), __syncthreads();
    compare(*top), __syncthreads();
    const double squares = threadIdx.x + WARP >= blockDim.x ? squared_errors(*top) : 0;
    for (int i = network.depth - 1; learns && i >= 0; --i) {
      const Layer layer = bottom[i];
      int turn = 0;
      if (i) backward(layer, bottom[i - 1], turn);
      for (int side = 0; side < (layer.space_weights < 0 ? 1 : 2); ++side)
        add_gradient(side ? layer.space_weights : layer.weights,
                     side ? network.space_inputs : layer.inputs,
                     side ? network.input_groups : layer.input_groups,
                     side ? layer.importances : layer.activations, layer.groups, turn);
      if (i) __syncthreads();
      else for (int side = 0; side < 2 && network.selectors >= 0; ++side)
        add_selectors_gradient(side, turn);
    }
    __syncthreads();
    return squares;
  }
};
