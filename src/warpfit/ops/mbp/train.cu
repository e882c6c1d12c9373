// Many epochs of many networks in one launch. In each epoch, blocks first take the gradient of one
// network on one chunk of the patterns at a time. Then threads add up the chunks, decide, and step.
//
// The chunks do not depend on the number of networks, so neither does any bit of the result.
//
// Macros: REAL, WIDE, TILE, NEAR (whether a block's weights and units fit in shared memory), and
// the constants MOMENTUM and SETBACK.

#include "../barrier.cuh"
#include "../units.cuh"
#include "tile.cuh"

// As in shape.py.
enum Plane { WEIGHTS, VELOCITY, LAST_GRADIENT, STEP, SAVED, SAVED_GRADIENT, KEPT };
struct Progress {
  double loss, held_loss, best_loss, best_held_loss, mark, idle;
};

// The training patterns, or those held out, whose tiles and chunks follow.
struct Set {
  Index patterns, tiles, chunks;
};

struct Job {
  Set training, held_out;
  Index chunk_tiles;
  Index ways;  // lanes that share a sum over the chunks
  Index all_networks;
  double patience, tol;
  const Group* data;
  Quad *state, *gradients;  // the second is (networks, training chunks, quads)
  double* squares;          // (networks, chunks)
  Group* far_rooms;
  Network network;
};

__device__ void copy(Quad* to, const Quad* from, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    if constexpr (NEAR) UNROLLED(half, sizeof(Quad) / 16)
      copy_async<16>((uint4*)(to + i) + half, (const uint4*)(from + i) + half, true);
    else to[i] = from[i];
  }
}

// Zeros, and the biases' rows of ones.
__device__ void prepare(const Network& network, Group* room) {
  for (Index i = threadIdx.x; i < network.all_groups * sizeof(Group) / sizeof(Quad); i += blockDim.x)
    ((Quad*)room)[i] = {};
  __syncthreads();
  auto set_ones = [&](int place, int row) {
    if (threadIdx.x < QUADS) room[place + row / 4].at[row % 4][threadIdx.x] = {1, 1, 1, 1};
  };
  set_ones(network.space_inputs, network.features);
  for (int i = 0; i < network.depth; ++i)
    set_ones(network.layers[i].inputs, i ? network.layers[i - 1].width : network.features);
}

// `slot` is the network's place among those of this launch.
__device__ void take_chunk(const Job& job, int slot, const Quad* weights, int chunk, Group* room) {
  const Network& network = job.network;
  Quad* const near_weights = (Quad*)(room + network.all_groups);
  if (NEAR) copy(near_weights, weights, network.quads);
  const int learning = job.training.chunks, chunks = learning + job.held_out.chunks;
  const bool learns = chunk < learning;
  const Index first = learns ? chunk * job.chunk_tiles
                             : job.training.tiles + (chunk - learning) * job.chunk_tiles;
  const Index stop = min(first + job.chunk_tiles, job.training.tiles + !learns * job.held_out.tiles);
  Quad* const gradient = job.gradients + (Index(slot) * learning + chunk) * network.quads;
  double squares = 0;
  for (Index tile = first; tile < stop; ++tile) {
    const int quads = network.tile_groups * sizeof(Group) / sizeof(Quad);
    copy((Quad*)room, (const Quad*)job.data + tile * quads, quads);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    squares += Tile{network, room, NEAR ? near_weights : weights, gradient, tile > first}.run(learns);
  }
  squares = sum_over(WARP, squares);
  if (threadIdx.x + 1 == blockDim.x) job.squares[Index(slot) * chunks + chunk] = squares;
}

// By a whole warp, and the same in each.
__device__ Progress progress(const Job& job, int slot, const Progress& before) {
  const int learning = job.training.chunks, chunks = learning + job.held_out.chunks;
  double loss = 0, held = 0;
#pragma unroll 4
  for (int chunk = threadIdx.x % WARP; chunk < chunks; chunk += WARP) {
    const double squares = job.squares[Index(slot) * chunks + chunk];
    loss += chunk < learning ? squares : 0, held += chunk < learning ? 0 : squares;
  }
  loss = sum_over(WARP, loss) / (2 * job.training.patterns);
  held = chunks > learning ? sum_over(WARP, held) / (2 * job.held_out.patterns) : loss;
  const double error = sqrt(2 * held / job.network.layers[job.network.depth - 1].width);
  const bool fell = error < before.mark - job.tol;
  return {loss, held, fmin(before.best_loss, loss), fmin(before.best_held_loss, held),
          fell ? error : before.mark, fell ? 0 : before.idle + 1};
}

// A warp steps some quads of one network. The gradient at the saved weights is saved with them, so
// a setback costs no epoch to take it afresh.
__device__ Progress advance(const Job& job, int slot, Quad* state, int lane, const Progress& before) {
  const int quads = job.network.quads, ways = job.ways, chunks = job.training.chunks;
  const int quad = min(lane / ways, quads - 1);
  auto plane = [&](Plane which) -> Quad& { return state[which * job.all_networks * quads + quad]; };
  Quad weights = plane(WEIGHTS), velocity = plane(VELOCITY), last = plane(LAST_GRADIENT);
  Quad step = plane(STEP), gradient = {};
#pragma unroll 8
  for (int chunk = lane % ways; chunk < chunks; chunk += ways) {
    const Quad part = job.gradients[(Index(slot) * chunks + chunk) * quads + quad];
    UNROLLED(i, 4) gradient.at[i] += part.at[i];
  }
  const Progress after = progress(job, slot, before);
  const REAL share = REAL(1) / job.training.patterns;
  UNROLLED(i, 4) gradient.at[i] = sum_over(ways, gradient.at[i]) * share;
  if (lane != quad * ways) return after;

  if (after.held_loss < before.best_held_loss) plane(KEPT) = weights;
  if (after.loss < before.best_loss) {
    plane(SAVED) = weights, plane(SAVED_GRADIENT) = gradient;
  } else if (!(after.loss < SETBACK * before.best_loss)) {
    weights = plane(SAVED), gradient = plane(SAVED_GRADIENT), velocity = last = {};
    UNROLLED(i, 4) step.at[i] /= 2;
  }
  UNROLLED(i, 4)
    adaptive_step(weights.at[i], velocity.at[i], last.at[i], step.at[i], gradient.at[i], MOMENTUM);
  plane(WEIGHTS) = weights, plane(VELOCITY) = velocity, plane(LAST_GRADIENT) = last;
  plane(STEP) = step;
  return after;
}

// All blocks must be resident, and `arrivals` zero. The job's record is `record_quads` long.
// `history` is (epochs + 1, count), with its first row given.
extern "C" __global__ void __launch_bounds__(512, 1)
train(const Quad* record, Index record_quads, const Index* networks, Index count, Progress* history,
      Index epochs, unsigned* arrivals) {
  extern __shared__ Quad shared[];
  for (int i = threadIdx.x; i < record_quads; i += blockDim.x) shared[i] = record[i];
  __syncthreads();
  const Job& job = *(const Job*)shared;
  Group* const room = NEAR ? (Group*)(shared + record_quads)
                           : job.far_rooms + Index(blockIdx.x) * job.network.all_groups;
  prepare(job.network, room);

  const unsigned chunks = job.training.chunks + job.held_out.chunks;
  const unsigned warps = (job.network.quads * job.ways + WARP - 1) / WARP;  // for each network
  Barrier barrier = {arrivals};
  for (int epoch = 0; epoch < epochs; ++epoch, history += count) {
    barrier.wait();
    for (unsigned i = blockIdx.x; i < unsigned(count) * chunks; i += gridDim.x) {
      const int slot = i / chunks;
      const Quad* const weights = job.state + networks[slot] * job.network.quads;
      if (history[slot].idle < job.patience) take_chunk(job, slot, weights, i % chunks, room);
    }
    barrier.arrive();
    barrier.wait();
    const unsigned first = threadIdx.x / WARP * gridDim.x + blockIdx.x;
    for (unsigned i = first; i < unsigned(count) * warps; i += gridDim.x * blockDim.x / WARP) {
      const int slot = i / warps, lane = i % warps * WARP + threadIdx.x % WARP;
      Quad* const state = job.state + networks[slot] * job.network.quads;
      Progress now = history[slot];
      if (now.idle < job.patience) now = advance(job, slot, state, lane, now);
      if (lane == 0) history[count + slot] = now;
    }
    barrier.arrive();
  }
}
