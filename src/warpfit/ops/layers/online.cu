// Back-propagation of one sample at a time, with the whole network in shared memory.
//
// A block owns a few units of each layer: their weights, moments and updates. Going up, it posts
// their outputs for all blocks. Going down, it posts what they add to the gradient of every unit
// below. A value travels in one word with the number of its step, so a reader waits on the value
// itself, and no barrier or fence is needed.
//
// Odd and even steps have boxes of their own. Nobody can be two steps ahead of a reader, since each
// step needs an output from every block.
//
// Macros: those of pass.cuh.

#include "../include/common.cuh"
#include "pass.cuh"

using Word = unsigned long long;
constexpr int HALVES = sizeof(REAL) / 4;

// Offsets: in cells of shared memory, and in boxes. The next layer's record follows.
struct Layer {
  Pass forward, update;
  Index owned, owners;  // units for each block, and the blocks that have any
  Index inputs, deltas, cells;
  Index outputs_box, parts_box;
};

struct Network {
  Pass inputs, targets;
  Index depth, boxes;  // the boxes of one step
  Index outputs, staged_inputs, staged_targets;
  Layer layers[1];
};

union Bits {
  REAL value;
  unsigned halves[HALVES];
};

struct Mail {
  volatile Word* boxes;
  unsigned stamp;

  __device__ void post(Index box, REAL value) const {
    const Bits bits = {value};
    UNROLLED(i, HALVES) boxes[box * HALVES + i] = Word(stamp) << 32 | bits.halves[i];
  }

  // Boxes `first`, `first + stride` and so on, up to `count` of them. The rest are zeros.
  template <int MOST>
  __device__ void collect(REAL (&values)[MOST], Index first, Index stride, int count) const {
    Word words[MOST][HALVES];
    for (bool complete = false; !complete;) {
      UNROLLED(j, MOST) UNROLLED(i, HALVES)
        words[j][i] = j < count ? boxes[(first + j * stride) * HALVES + i] : Word(stamp) << 32;
      complete = true;
      UNROLLED(j, MOST) UNROLLED(i, HALVES) complete &= words[j][i] >> 32 == stamp;
      if (!complete) pause_polling();
    }
    UNROLLED(j, MOST) {
      Bits bits;
      UNROLLED(i, HALVES) bits.halves[i] = words[j][i];
      values[j] = bits.value;
    }
  }
};

// A block's part of a layer. Its cells are planes of (owned, quads): weights, then each moment.
struct Owned {
  int first, count, quads, plane;
  Quad *inputs, *cells;
  REAL* deltas;

  __device__ Owned(const Layer& layer, REAL* scratch)
      : first(blockIdx.x * layer.owned),
        count(max(min(int(layer.owned), layer.update.rows - first), 0)),
        quads((layer.update.columns + 3) / 4), plane(layer.owned * quads),
        inputs((Quad*)(scratch + layer.inputs)), cells((Quad*)(scratch + layer.cells)),
        deltas(scratch + layer.deltas) {}
};

// Between global and shared memory.
__device__ void exchange(const Layer& layer, REAL* scratch, bool inwards) {
  const Owned own(layer, scratch);
  const Pass& update = layer.update;
  UNROLLED(m, 1 + MOMENTS) {
    REAL* const matrix = m ? update.other.at(0) + (m - 1) * update.moment_stride : update.out.at(0);
    for (int i = threadIdx.x; i < own.count * own.quads; i += THREADS) {
      Quad& near = own.cells[m * own.plane + i];
      Quad& far = ((Quad*)(matrix + (own.first + i / own.quads) * update.out.pitch))[i % own.quads];
      (inwards ? near : far) = inwards ? far : near;
    }
  }
}

__device__ void stage(const Pass& load, Index row, REAL* to) {
  for (int i = threadIdx.x; i < (load.function ? 1 : load.columns); i += THREADS)
    copy_async<sizeof(REAL)>(to + i, load.left.at(row, i), true);
}

// Posts this block's units, and collects all of the layer's in `outputs`.
__device__ void forward(const Layer& layer, REAL* scratch, REAL* outputs, const Mail& mail,
                        double key) {
  const Owned own(layer, scratch);
  const Pass& pass = layer.forward;
  for (int unit = threadIdx.x / WARP; unit < own.count; unit += WARPS) {
    Quad sums = {};
#pragma unroll 4
    for (int i = threadIdx.x % WARP; i < own.quads; i += WARP) {
      const Quad weights = own.cells[unit * own.quads + i], inputs = own.inputs[i];
      UNROLLED(j, 4) sums.at[j] += weights.at[j] * inputs.at[j];
    }
    REAL value[] = {warp_sum(sums.at[0] + sums.at[1] + (sums.at[2] + sums.at[3]))};
    if (pass.kind == ACTIVATE) apply(pass.function, value);
    Source(pass, key).add_to(value, own.first + unit);
    if (threadIdx.x % WARP == 0) mail.post(layer.outputs_box + own.first + unit, value[0]);
  }
  for (int i = threadIdx.x; i < pass.columns; i += 2 * THREADS) {
    REAL values[2];
    const int count = i + THREADS < pass.columns ? 2 : 1;
    mail.collect(values, layer.outputs_box + i, THREADS, count);
    UNROLLED(j, 2) if (j < count) outputs[i + j * THREADS] = values[j];
  }
  __syncthreads();
}

// Sets the deltas of this block's output units, and returns their loss.
__device__ REAL compare(const Layer& layer, REAL* scratch, const REAL* scores, const REAL* targets,
                        bool labels, REAL share) {
  const Owned own(layer, scratch);
  const Pass& pass = layer.forward;
  if (threadIdx.x / WARP * WARP >= own.count) return 0;
  Normaliser softmax = {};
  if (pass.function == SOFTMAX) softmax = normaliser(scores, pass.columns);
  REAL loss = 0;
  for (int i = threadIdx.x; i < own.count; i += THREADS) {
    const int unit = own.first + i;
    const REAL target = labels ? targets[0] == unit : targets[unit];
    own.deltas[i] = share * residual(pass.function, softmax.from(scores[unit]), target, loss);
  }
  return share * loss * pass.factor;
}

// Posts what this block's units add to the gradients of the layer's inputs.
__device__ void backward(const Layer& layer, REAL* scratch, const Mail& mail) {
  const Owned own(layer, scratch);
  const int inputs = layer.update.columns - 1;
  for (int i = threadIdx.x; own.count && i < inputs; i += THREADS) {
    REAL sum = 0;
    for (int unit = 0; unit < own.count; ++unit)
      sum += own.deltas[unit] * ((const REAL*)(own.cells + unit * own.quads))[i];
    mail.post(layer.parts_box + Index(blockIdx.x) * inputs + i, sum);
  }
}

// Adds up those parts into the deltas of this block's units in the layer below.
__device__ void differentiate(const Layer& below, const Layer& above, REAL* scratch,
                              const Mail& mail, double key) {
  const Owned own(below, scratch);
  const Pass& pass = below.forward;
  for (int unit = threadIdx.x / WARP; unit < own.count; unit += WARPS) {
    const int column = own.first + unit;
    REAL sum = 0;
    for (int owner = threadIdx.x % WARP; owner < above.owners; owner += 5 * WARP) {
      REAL parts[5];
      mail.collect(parts, above.parts_box + Index(owner) * pass.columns + column,
                   WARP * Index(pass.columns), (int(above.owners) - owner + WARP - 1) / WARP);
      UNROLLED(j, 5) sum += parts[j];
    }
    REAL delta[] = {warp_sum(sum) * Derivative(pass).at(scratch[above.inputs + column])};
    Source(pass, key).add_to(delta, column);
    if (threadIdx.x % WARP == 0) own.deltas[unit] = delta[0];
  }
}

// Returns the penalty.
__device__ REAL update(const Layer& layer, REAL* scratch, const Step& step) {
  const Owned own(layer, scratch);
  const Optimiser optimiser(layer.update, step);
  const int decaying = layer.update.columns - 1;
  REAL squares = 0;
  for (int i = threadIdx.x; i < own.count * own.quads; i += THREADS) {
    const int unit = i / own.quads, quad = i - unit * own.quads;
    Cells cells = {own.cells[i]};
    UNROLLED(m, MOMENTS) cells.moments[m] = own.cells[(m + 1) * own.plane + i];
    Quad gradients = own.inputs[quad];
    UNROLLED(j, 4) gradients.at[j] *= own.deltas[unit];
    squares += optimiser.move(cells, gradients, decaying - 4 * quad);
    own.cells[i] = cells.weights;
    UNROLLED(m, MOMENTS) own.cells[(m + 1) * own.plane + i] = cells.moments[m];
  }
  return optimiser.penalty(squares);
}

// All blocks must be resident, and `boxes` zero. The network's record is `words` long.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
train(const Index* record, Index words, const Sample* samples, Index unused_batch_size,
      const Step* steps, Index step_count, Word* boxes, double* losses) {
  extern __shared__ Quad shared[];
  REAL* const scratch = shared->at;
  for (int i = threadIdx.x; i < words; i += THREADS) ((Index*)scratch)[i] = record[i];
  __syncthreads();
  const Network& network = *(const Network*)scratch;
  const Layer *const bottom = network.layers, *const top = bottom + network.depth - 1;
  for (const Layer* layer = bottom; layer <= top; ++layer) {
    exchange(*layer, scratch, true);
    const int one = layer->update.columns - 1;
    if (threadIdx.x < 4 - one % 4)
      scratch[layer->inputs + one + threadIdx.x] = threadIdx.x == 0;
  }

  // The next sample is on its way to shared memory, and its successor's number to a register.
  const Index last = step_count - 1, target_pitch = network.targets.columns;
  auto fetch = [&](Index row, int parity) {
    stage(network.inputs, row, scratch + network.staged_inputs);
    stage(network.targets, row, scratch + network.staged_targets + parity * target_pitch);
    commit_copies();
  };
  fetch(samples[0].row, 0);
  double loss = 0, next_row = samples[min(Index(1), last)].row, next_share = samples[0].share;
  Step next_step = steps[0];
  for (int s = 0; s <= last; ++s) {
    const Step step = next_step;
    const REAL share = next_share;
    const Mail mail = {boxes + s % 2 * network.boxes * HALVES, unsigned(s + 1)};
    const Source source(network.inputs, step.key);
    await_copies<0>();
    __syncthreads();  // the last update has used the inputs
    for (int i = threadIdx.x; i < network.inputs.columns; i += THREADS) {
      REAL value[] = {scratch[network.staged_inputs + i]};
      source.add_to(value, i);
      scratch[bottom->inputs + i] = value[0];
    }
    __syncthreads();
    fetch(next_row, (s + 1) % 2);
    next_row = samples[min(Index(s + 2), last)].row;
    next_share = samples[min(Index(s + 1), last)].share;
    next_step = steps[min(Index(s + 1), last)];

    for (const Layer* layer = bottom; layer <= top; ++layer) {
      REAL* const outputs = scratch + (layer < top ? layer[1].inputs : network.outputs);
      forward(*layer, scratch, outputs, mail, step.key);
    }
    const REAL* const targets = scratch + network.staged_targets + s % 2 * target_pitch;
    const bool labels = network.targets.function;
    REAL own = compare(*top, scratch, scratch + network.outputs, targets, labels, share);
    for (int i = network.depth - 1; i >= 0; --i) {  // a pointer below the first would wrap
      const Layer* const layer = bottom + i;
      __syncthreads();
      if (layer > bottom) {
        backward(*layer, scratch, mail);
        __syncthreads();
      }
      own += update(*layer, scratch, step);  // while the parts travel
      if (layer > bottom) differentiate(layer[-1], *layer, scratch, mail, step.key);
    }
    loss += step.count * own;
  }

  await_copies<0>();
  __syncthreads();
  for (const Layer* layer = bottom; layer <= top; ++layer) exchange(*layer, scratch, false);
  report(loss, (double*)scratch, losses);
}
