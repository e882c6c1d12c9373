// Samples whose label has changed leave one cluster's sums and join another's. Every sum is exact,
// so atomics give the same bits in any order. A block lists the movers among its `span` of samples,
// and its threads then share out their cells.
//
// Macros: REAL, SPARSE, THREADS, MOST_SAMPLES (of a block).

#include "../include/common.cuh"

struct Mover {
  int sample, from, to;  // the first counts from the block's own; `from` is -1 for a new sample
};

// `sums` is (copies, clusters, digits, width), and a row's last cell is the weight.
extern "C" __global__ void __launch_bounds__(THREADS)
move(const Index* pointers, const Index* columns, const REAL* __restrict__ values,
     const REAL* __restrict__ weights, const double* __restrict__ roundings, int* labels,
     const int* __restrict__ fresh, double* sums, Index rows, Index span, Index copies,
     Index clusters, Index digits, Index width) {
  __shared__ Mover movers[MOST_SAMPLES];
  __shared__ int count;
  const Index first = blockIdx.x * span;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  Mover own[MOST_SAMPLES / THREADS] = {};
  UNROLLED(i, MOST_SAMPLES / THREADS) {
    const int sample = i * THREADS + threadIdx.x;
    if (sample < span && first + sample < rows)
      own[i] = {sample, labels[first + sample], fresh[first + sample]};
  }
  UNROLLED(i, MOST_SAMPLES / THREADS) {
    if (own[i].from == own[i].to) continue;
    movers[atomicAdd(&count, 1)] = own[i];
    labels[first + own[i].sample] = own[i].to;
  }
  __syncthreads();

  sums += blockIdx.x % unsigned(copies) * clusters * digits * width;
  // A team takes a row: as many lanes as it has cells, up to a warp.
  const int team = min(width, Index(WARP)), teams = THREADS / team;
  if (threadIdx.x >= teams * team) return;
  for (int m = threadIdx.x / team; m < count; m += teams) {
    const Mover mover = movers[m];
    const Index row = first + mover.sample, start = SPARSE ? pointers[row] : row * (width - 1);
    const Index stop = SPARSE ? pointers[row + 1] : start + width - 1;
    const double weight = weights ? weights[row] : 1;
    for (Index cell = start + threadIdx.x % team; cell <= stop; cell += team) {
      const Index column = cell == stop ? width - 1 : SPARSE ? columns[cell] : cell - start;
      double rest = cell == stop ? weight : weight * values[cell];
      for (int d = 0; d < digits && rest != 0; ++d) {
        const double digit = rest + roundings[d] - roundings[d];
        if (mover.from >= 0) atomicAdd(sums + (mover.from * digits + d) * width + column, -digit);
        atomicAdd(sums + (mover.to * digits + d) * width + column, digit);
        rest -= digit;
      }
    }
  }
}
