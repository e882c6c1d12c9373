// The symbolic pass, which counts each row's outputs, or the NUMERIC one, which computes them.
// One launch serves several BINS, so that a few rows in one do not leave the card idle.

#include "rows.cuh"
#include "values.cuh"
#include "team.cuh"
#include "walk.cuh"
#include "merge.cuh"
#include "sort.cuh"
#include "hash.cuh"
#include "bitmap.cuh"

struct Schedule {
  const Index* __restrict__ a_pointers;
  OutIndex* c_pointers;  // the symbolic pass leaves row i's length at i + 1
  const Row* __restrict__ rows;
  const int* __restrict__ order;
  const Bins* __restrict__ bins;
};

template <int BIN, class Accumulator>
struct Bin {
  using Memory = typename Accumulator::Memory;
  static constexpr int TEAM = Accumulator::TEAM, TEAMS = THREADS / TEAM;
  static_assert(TEAMS * sizeof(Memory) <= SHARED, "config.py must give each team its memory");

  // A task is a row for each team of a block. `task` counts on through the bins of a launch.
  static __device__ void serve(const Operands& m, const Schedule& s, unsigned& task) {
    extern __shared__ int4 shared[];
    const unsigned size = s.bins->sizes[BIN], tasks = (size + TEAMS - 1) / TEAMS;
    if (task < tasks) {
      const int* const order = s.order + s.bins->starts[BIN];
      Memory& memory = ((Memory*)shared)[threadIdx.x / TEAM];
      for (; task < tasks; task += gridDim.x) {
        const unsigned turn = task * TEAMS + threadIdx.x / TEAM;
        const int i = order[min(turn, size - 1)];
        Job job = {};
        if (turn < size) {
          job = {s.a_pointers[i], s.a_pointers[i + 1] - s.a_pointers[i]};
          job.products = s.rows[i].products, job.first = s.rows[i].first, job.last = s.rows[i].last;
          if (NUMERIC) job.c_start = s.c_pointers[i], job.outputs = s.c_pointers[i + 1] - job.c_start;
        }
#if NUMERIC
        Accumulator::compute(m, job, memory);
#else
        const int outputs = Accumulator::count(m, job, memory);
        if (turn < size && Team<TEAM>::rank() == 0) s.c_pointers[i + 1] = outputs;
#endif
        Team<TEAM>::sync();
      }
      __syncthreads();  // the next bin divides the memory differently
    }
    task -= tasks;
  }
};

template <class... Each>
__device__ void serve_in_turn(const Operands& m, const Schedule& schedule) {
  unsigned task = blockIdx.x;
  (Each::serve(m, schedule, task), ...);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
product(const Index* __restrict__ a_pointers, const Index* __restrict__ a_columns,
        const Index* __restrict__ b_pointers, const Index* __restrict__ b_columns,
        OutIndex* c_pointers, const Row* __restrict__ rows, const int* __restrict__ order,
        const Bins* __restrict__ bins, const Value* __restrict__ a_values,
        const Value* __restrict__ b_values, const OutIndex* __restrict__ known_columns,
        OutIndex* __restrict__ c_columns, Value* __restrict__ c_values) {
  serve_in_turn<BINS>(
      {a_columns, b_pointers, b_columns, a_values, b_values, known_columns, c_columns, c_values},
      {a_pointers, c_pointers, rows, order, bins});
}
