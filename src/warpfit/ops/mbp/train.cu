// Many epochs of many networks in one launch. In each epoch, blocks first take the gradient of one
// network on one chunk of the patterns at a time. Then threads add up the chunks, decide, and step.
//
// The chunks do not depend on the number of networks, so neither does any bit of the result. Where
// small networks are many, each has a block `alone`, which adds its chunks in that same order as it
// goes, and waits for no other.
//
// Macros: those of warp_mma.cuh, TILE, SHARED_UNITS and SHARED_WEIGHTS (whether they are in shared
// memory), and the constants MOMENTUM and SETBACK.

#include "../include/common.cuh"
#include "../include/barrier.cuh"
#include "../include/training.cuh"
#include "tile.cuh"

// As in shape.py.
enum Plane { WEIGHTS, VELOCITY, LAST_GRADIENT, STEP, SAVED, SAVED_GRADIENT, KEPT };
struct Progress {
  double epochs, best_loss, best_held_loss, mark, idle;
};
struct Losses {
  double training, held_out;
};

// The training patterns, or those held out, whose tiles and chunks follow.
struct Set {
  Index tiles, chunks;
  Index last_log_strips;
  double share;  // of one pattern
};

struct Job {
  Set training, held_out;
  Index chunk_tiles;
  Index ways;  // lanes that share a sum over the chunks
  double patience, tol, plateau;
  const Row* data;
  Quad* gradients;  // (networks, training chunks, quads)
  double* squares;  // (networks, chunks)
  Row* global_scratch;
  Network network;
};

constexpr int ROW_QUADS = sizeof(Row) / sizeof(Quad);

template <bool TO_SHARED>
__device__ void copy(Quad* to, const Quad* from, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    if constexpr (TO_SHARED) UNROLLED(half, sizeof(Quad) / 16)
      copy_async<16>((uint4*)(to + i) + half, (const uint4*)(from + i) + half, true);
    else to[i] = from[i];
  }
}

// Zeros, and the biases' rows of ones.
__device__ void prepare(const Network& network, Row* scratch) {
  for (Index i = threadIdx.x; i < network.all_rows * Index(ROW_QUADS); i += blockDim.x)
    ((Quad*)scratch)[i] = {};
  __syncthreads();
  if (threadIdx.x >= TILE) return;
  scratch[network.layers[0].space.inputs + network.features].at[threadIdx.x] = 1;
  for (int i = 0; i < network.depth; ++i) {
    const int inputs = i ? network.layers[i - 1].width : network.features;
    scratch[network.layers[i].main.inputs + inputs].at[threadIdx.x] = 1;
  }
}

__device__ void take_chunk(const Job& job, int slot, const Quad* weights, int chunk, Row* scratch,
                           bool alone) {
  const Network& network = job.network;
  const int learning = job.training.chunks, chunks = learning + job.held_out.chunks;
  const bool learns = chunk < learning;
  const Set& set = learns ? job.training : job.held_out;
  const Index first = learns ? chunk * job.chunk_tiles
                             : job.training.tiles + (chunk - learning) * job.chunk_tiles;
  const Index last = job.training.tiles + (learns ? 0 : job.held_out.tiles);
  const Index place = alone ? slot : Index(slot) * learning + chunk;
  Quad* const gradient = job.gradients + place * network.quads;
  double squares = 0;
  for (Index tile = first; tile < min(first + job.chunk_tiles, last); ++tile) {
    const int quads = network.tile_rows * ROW_QUADS;
    copy<SHARED_UNITS>((Quad*)scratch, (const Quad*)job.data + tile * quads, quads);
    commit_copies();
    await_copies<0>();
    __syncthreads();
    const bool adds = tile > (alone ? 0 : first);
    const int log_strips = tile + 1 < last ? __ffs(TILE / 16) - 1 : set.last_log_strips;
    squares += Tile{network, scratch, weights->at, gradient->at, adds, log_strips}.run(learns);
  }
  if (threadIdx.x + WARP < blockDim.x) return;
  squares = warp_sum(squares);
  if (threadIdx.x % WARP == 0) job.squares[Index(slot) * chunks + chunk] = squares;
}

// By a whole warp, and the same in each.
__device__ Losses losses_of(const Job& job, int slot) {
  const int learning = job.training.chunks, chunks = learning + job.held_out.chunks;
  double loss = 0, held = 0;
#pragma unroll 4
  for (int chunk = threadIdx.x % WARP; chunk < chunks; chunk += WARP) {
    const double squares = job.squares[Index(slot) * chunks + chunk];
    loss += chunk < learning ? squares : 0, held += chunk < learning ? 0 : squares;
  }
  loss = warp_sum(loss) * job.training.share / 2;
  held = warp_sum(held) * job.held_out.share / 2;
  return {loss, chunks > learning ? held : loss};
}

__device__ Progress after(const Job& job, const Progress& before, const Losses& losses) {
  const double error = sqrt(2 * losses.held_out / job.network.layers[job.network.depth - 1].width);
  const bool going = error < before.mark - job.tol || before.best_loss > job.plateau;
  return {before.epochs + 1, fmin(before.best_loss, losses.training),
          fmin(before.best_held_loss, losses.held_out), going ? error : before.mark,
          going ? 0 : before.idle + 1};
}

// A warp steps some quads of one network, unless it has stopped. The gradient at the saved weights
// is saved with them, so a setback costs no epoch to take it afresh.
__device__ Losses advance(const Job& job, int slot, Quad* state, Index count, int lane, int chunks,
                          const Progress& before) {
  const int quads = job.network.quads, ways = job.ways;
  const int quad = min(lane >> __ffs(ways) - 1, quads - 1);
  auto plane = [&](Plane which) -> Quad& { return state[(which * count + slot) * quads + quad]; };
  Quad weights = plane(WEIGHTS), velocity = plane(VELOCITY), last = plane(LAST_GRADIENT);
  Quad step = plane(STEP), gradient = {};
  const Quad* const parts = job.gradients + Index(slot) * chunks * quads + quad;
  for (int first = lane & ways - 1; first < chunks; first += AT_ONCE * ways) {
    Quad some[AT_ONCE] = {};
    UNROLLED(j, AT_ONCE)
      if (first + j * ways < chunks) some[j] = parts[Index(first + j * ways) * quads];
    UNROLLED(j, AT_ONCE) UNROLLED(i, 4) gradient.at[i] += some[j].at[i];
  }
  const Losses losses = losses_of(job, slot);
  UNROLLED(i, 4) gradient.at[i] = warp_sum(gradient.at[i], ways) * REAL(job.training.share);
  if (lane != quad * ways || before.idle >= job.patience) return losses;

  if (losses.held_out < before.best_held_loss) plane(KEPT) = weights;
  if (losses.training < before.best_loss) {
    plane(SAVED) = weights, plane(SAVED_GRADIENT) = gradient;
  } else if (!(losses.training < SETBACK * before.best_loss)) {
    weights = plane(SAVED), gradient = plane(SAVED_GRADIENT), velocity = last = {};
    UNROLLED(i, 4) step.at[i] /= 2;
  }
  UNROLLED(i, 4)
    adaptive_step(weights.at[i], velocity.at[i], last.at[i], step.at[i], gradient.at[i], MOMENTUM);
  plane(WEIGHTS) = weights, plane(VELOCITY) = velocity, plane(LAST_GRADIENT) = last;
  plane(STEP) = step;
  return losses;
}

// This block's even share of `count` items.
struct Range {
  unsigned first, stop;
  __device__ Range(Index count)
      : first(count * blockIdx.x / gridDim.x), stop(count * (blockIdx.x + 1) / gridDim.x) {}
};

// The job's record is `record_quads` long. `progress` is (2, count): epochs read one row and write
// the other, in turn. `history` is (count, epochs). Unless `alone`, all blocks must be resident,
// and `arrivals` zero.
extern "C" __global__ void __launch_bounds__(512, 1)
train(const Quad* record, Index record_quads, Quad* state, Index count, Progress* progress,
      Losses* history, Index epochs, Index alone, unsigned* arrivals) {
  extern __shared__ Quad shared[];
  for (int i = threadIdx.x; i < record_quads; i += blockDim.x) shared[i] = record[i];
  __syncthreads();
  const Job& job = *(const Job*)shared;
  const int quads = job.network.quads, rows = job.network.all_rows;
  Row* const scratch = SHARED_UNITS ? (Row*)(shared + record_quads)
                                    : job.global_scratch + Index(blockIdx.x) * rows;
  Quad* const shared_weights = (Quad*)(scratch + rows);
  prepare(job.network, scratch);

  const unsigned chunks = job.training.chunks + job.held_out.chunks;
  const unsigned warps = (quads * job.ways + WARP - 1) / WARP;  // for each network
  const int parts = alone ? 1 : job.training.chunks;  // of a gradient
  const Range my_chunks(count * chunks), my_warps(count * warps);
  Barrier barrier = {arrivals, alone ? 1 : gridDim.x};
  for (int epoch = 0; epoch < epochs; ++epoch) {
    const Progress* const before = progress + epoch % 2 * count;
    bool going = true;
    barrier.wait();
    for (unsigned i = my_chunks.first; i < my_chunks.stop; ++i) {
      const int slot = i / chunks, chunk = i % chunks;
      const Quad* const weights = state + Index(slot) * quads;
      if (i == my_chunks.first || chunk == 0) {
        await_copies<0>();  // of a network that had stopped
        if (SHARED_WEIGHTS) copy<true>(shared_weights, weights, quads);
        commit_copies();
        going = before[slot].idle < job.patience;
      }
      if (going)
        take_chunk(job, slot, SHARED_WEIGHTS ? shared_weights : weights, chunk, scratch, alone);
    }
    barrier.arrive();
    barrier.wait();
    const unsigned first = my_warps.first + threadIdx.x / WARP;
    for (unsigned i = first; i < my_warps.stop; i += blockDim.x / WARP) {
      const int slot = i / warps, lane = i % warps * WARP + threadIdx.x % WARP;
      const Progress now = before[slot];
      const Losses losses = advance(job, slot, state, count, lane, parts, now);
      if (lane) continue;
      history[slot * epochs + epoch] = losses;
      progress[(epoch + 1) % 2 * count + slot] =
          now.idle < job.patience ? after(job, now, losses) : now;
    }
    if (alone && !going) break;
    barrier.arrive();
  }
  await_copies<0>();
}
