// One block takes TILE patterns up a network and back, and leaves their gradient.
//
// A thread multiplies 4 x 4 cells at a time, in an order that depends on nothing but the shape.

constexpr int QUADS = TILE / 4, FEW_SQUARES = TILE + 8;
constexpr int AT_ONCE = 32 / sizeof(REAL);  // loads in flight, for the registers that there are
static_assert(QUADS % 8 == 0, "a warp has eight squares");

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

// Calls `work(i)` for each i below `count`, on threads from `turn` on, and moves `turn` past them.
template <typename Work>
__device__ void share_out(int count, int& turn, Work work) {
  for (int i = threadIdx.x - turn & blockDim.x - 1; i < count; i += blockDim.x) work(i);
  turn += (count + WARP - 1) / WARP * WARP;
}

// A small layer has too few squares for a block's threads. So four lanes, eight apart, share the
// sums of one square, and each finishes one of its rows.
struct Quarter {
  int square, row;
  __device__ Quarter(int i) : square(i / WARP * 8 + i % 8), row(i % WARP / 8) {}

  __device__ Quad finish(const Square& sums) const {
    auto trade = [](const Quad& low, const Quad& high, bool keeps_high, int gap) {
      Quad kept;
      UNROLLED(i, 4) kept.at[i] = (keeps_high ? high.at[i] : low.at[i]) +
                                  __shfl_xor_sync(~0u, keeps_high ? low.at[i] : high.at[i], gap);
      return kept;
    };
    const Quad even = trade(sums.rows[0], sums.rows[2], row & 2, 16);
    const Quad odd = trade(sums.rows[1], sums.rows[3], row & 2, 16);
    return trade(even, odd, row & 1, 8);
  }
};

// The sum of this lane's unit, for four patterns. `weights` is a matrix with `pitch` quads a row.
__device__ Quad scores(const Quarter& lane, const Quad* weights, int pitch, const Group* inputs,
                       int groups) {
  weights += lane.row * pitch + lane.square / QUADS;
  Square sums = {};
#pragma unroll AT_ONCE
  for (int group = 0; group < groups; ++group) {
    const Quad w = weights[4 * group * pitch], x = inputs[group].at[lane.row][lane.square % QUADS];
    UNROLLED(unit, 4) UNROLLED(p, 4) sums.rows[unit].at[p] += w.at[unit] * x.at[p];
  }
  return lane.finish(sums);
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

// Inputs times deltas, summed over every STRIDE-th quad of patterns.
template <int STRIDE>
__device__ Square outer_sums(const Group& inputs, const Group& deltas, int first) {
  Square sums = {};
#pragma unroll 2
  for (int i = 0; i < QUADS / STRIDE; ++i) {
    Square x, delta;
    UNROLLED(k, 4) x.rows[k] = inputs.at[k][first + i * STRIDE];
    UNROLLED(u, 4) delta.rows[u] = deltas.at[u][first + i * STRIDE];
    UNROLLED(p, 4) UNROLLED(k, 4) UNROLLED(u, 4)
      sums.rows[k].at[u] += x.rows[k].at[p] * delta.rows[u].at[p];
  }
  return sums;
}

struct Tile {
  const Network& network;
  Group* room;
  const Quad* weights;
  Quad* gradient;
  bool adds;  // to the gradient of the tiles before

  // The Neural Selective Input Model.
  __device__ void select(int turn) const {
    const int pitch = (network.features + 3) / 4 * 4;
    UNROLLED(side, 2) share_out(network.features * QUADS, turn, [&](int i) {
      const int k = i / QUADS, selected = side ? network.space_inputs : network.layers[0].inputs;
      const REAL* const pair = weights[network.selectors].at + 2 * side * pitch + k;
      Quad x = room[k / 4].at[k % 4][i % QUADS];
      UNROLLED(p, 4) x.at[p] = x.at[p] == x.at[p] ? tanh(pair[0] * x.at[p] + pair[pitch]) : 0;
      room[selected + k / 4].at[k % 4][i % QUADS] = x;
    });
  }

  __device__ void forward(const Layer layer, int turn) const {
    share_out(4 * layer.groups * QUADS, turn, [&](int i) {
      const Quarter lane(i);
      const int group = lane.square / QUADS, quad = lane.square % QUADS;
      Quad units = scores(lane, weights + layer.weights, layer.groups, room + layer.inputs,
                          layer.input_groups);
      apply(LOGISTIC, units.at);
      room[layer.activations + group].at[lane.row][quad] = units;
      if (layer.space_weights >= 0) {
        Quad importances = scores(lane, weights + layer.space_weights, layer.groups,
                                  room + network.space_inputs, network.input_groups);
        apply(LOGISTIC, importances.at);
        room[layer.importances + group].at[lane.row][quad] = importances;
        UNROLLED(p, 4) units.at[p] *= importances.at[p];
      }
      if (4 * group + lane.row < layer.width) room[layer.units + group].at[lane.row][quad] = units;
    });
  }

  // The top layer. Its `units` get the errors.
  __device__ void compare(const Layer layer, int turn) const {
    share_out(4 * layer.groups * QUADS, turn, [&](int i) {
      const Quarter lane(i);
      const int group = lane.square / QUADS, quad = lane.square % QUADS;
      const Quad real = room[network.targets + layer.width / 4].at[layer.width % 4][quad];
      Quad errors = room[network.targets + group].at[lane.row][quad], deltas;
      Quad outputs = scores(lane, weights + layer.weights, layer.groups, room + layer.inputs,
                            layer.input_groups);
      if (!network.linear) apply(LOGISTIC, outputs.at);
      UNROLLED(p, 4) {
        const REAL y = outputs.at[p];
        errors.at[p] = real.at[p] && 4 * group + lane.row < layer.width ? y - errors.at[p] : 0;
        deltas.at[p] = errors.at[p] * (network.linear ? 1 : y * (1 - y));
      }
      room[layer.units + group].at[lane.row][quad] = errors;
      room[layer.activations + group].at[lane.row][quad] = deltas;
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
    const int squares = input_groups * groups;
    if (squares <= FEW_SQUARES) return share_out((squares + 7) / 8 * WARP, turn, [&](int i) {
      const Quarter lane(i);
      const int square = min(lane.square, squares - 1);
      const int row = square / groups, column = square % groups;
      Quad& cells = gradient[place + (4 * row + lane.row) * groups + column];
      const Quad before = adds ? cells : Quad{};
      Quad sums = lane.finish(outer_sums<4>(room[inputs + row], room[deltas + column], lane.row));
      UNROLLED(u, 4) sums.at[u] += before.at[u];
      if (square == lane.square) cells = sums;
    });
    share_out(squares, turn, [&](int square) {
      const int row = square / groups, column = square % groups;
      Quad* const cells = gradient + place + 4 * row * groups + column;
      Square before = {};
      if (adds) UNROLLED(k, 4) before.rows[k] = cells[k * groups];
      Square sums = outer_sums<1>(room[inputs + row], room[deltas + column], 0);
      UNROLLED(k, 4) UNROLLED(u, 4) sums.rows[k].at[u] += before.rows[k].at[u];
      UNROLLED(k, 4) cells[k * groups] = sums.rows[k];
    });
  }

  // The deltas of the layer below.
  __device__ void backward(const Layer& layer, const Layer below, int& turn) const {
    share_out(below.groups * QUADS, turn, [&](int i) {
      const int group = i / QUADS, quad = i % QUADS;
      Square arriving = {};
      carry_back(arriving, weights + layer.weights + 4 * group * layer.groups,
                 room + layer.activations, layer.groups, quad);
      UNROLLED(u, 4) {
        Quad f = room[below.activations + group].at[u][quad], m = {1, 1, 1, 1};
        if (below.space_weights >= 0) m = room[below.importances + group].at[u][quad];
        UNROLLED(p, 4) {
          // The ones that follow the units have weights too, but no delta.
          const REAL reached = 4 * group + u < below.width ? arriving.rows[u].at[p] : 0;
          const REAL both = reached * f.at[p] * m.at[p];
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
    share_out((groups + at_once - 1) / at_once * WARP, turn, [&](int item) {
      const int wanted = item / QUADS, quad = item % QUADS, group = min(wanted, groups - 1);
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
    // Blocks that share a multiprocessor should not all load the same of its four schedulers.
    const int first_turn = 4 * blockIdx.x / gridDim.x * WARP;
    const Layer *const bottom = network.layers, *const top = bottom + network.depth - 1;
    if (network.selectors >= 0) select(first_turn), __syncthreads();
    for (const Layer* layer = bottom; layer < top; ++layer)
      forward(*layer, first_turn), __syncthreads();
    compare(*top, first_turn), __syncthreads();
    const double squares = threadIdx.x + WARP >= blockDim.x ? squared_errors(*top) : 0;
    for (int i = network.depth - 1; learns && i >= 0; --i) {
      const Layer layer = bottom[i];
      int turn = first_turn;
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
