// The symbolic pass, which counts each row's outputs, or the NUMERIC one, which computes them.
// One launch serves several BINS, so that a few rows in one do not leave the GPU idle.

#include "../../include/common.cuh"
#include "../../include/programmatic_dependent_launch.cuh"
#include "problem.cuh"
#include "team.cuh"
#include "walk.cuh"
#if NUMERIC
#include "select.cuh"
#include "sort.cuh"
#endif
#include "merge.cuh"
#include "hash.cuh"
#include "bitmap.cuh"

template <int BIN, class Accumulator>
struct Bin {
  using Memory = typename Accumulator::Memory;
  static constexpr int TEAM = Accumulator::TEAM, TEAMS = THREADS / TEAM;
  static_assert(TEAMS * sizeof(Memory) <= SHARED, "config.py must give each team its memory");

  // A task is a row for each team of a block. `task` counts on through the bins of a launch.
  static __device__ __forceinline__ void run(const Problem& p, unsigned& task) {
    extern __shared__ int4 shared[];
    const unsigned size = p.bins().sizes[BIN], tasks = (size + TEAMS - 1) / TEAMS;
    if (task < tasks) {
      const int* const order = p.order + p.bins().starts[BIN];
      Memory& memory = ((Memory*)shared)[threadIdx.x / TEAM];
      for (; task < tasks; task += gridDim.x) {
        const unsigned turn = task * TEAMS + threadIdx.x / TEAM;
        const int i = order[min(turn, size - 1)];
        Job job = {};
        if (turn < size) job = {p.rows[i], p.a_pointers[i], p.a_pointers[i + 1] - p.a_pointers[i]};
#if NUMERIC
        job.c_start = p.c_pointers[i];
        if (turn < size) job.outputs = p.c_pointers[i + 1] - job.c_start;
        job.row = i;
        if (!SELECTING || p.counts || job.outputs) Accumulator::compute(p, job, memory);
#else
        const int outputs = Accumulator::count(p, job, memory);
        if (turn < size && Team<TEAM>::rank() == 0) p.c_pointers[i + 1] = outputs;
#endif
        Team<TEAM>::sync();
      }
      __syncthreads();  // the next bin divides the memory differently
    }
    task -= tasks;
  }
};

template <class... Each>
__device__ __forceinline__ void run_bins(const Problem& p) {
  unsigned task = blockIdx.x;
  prepare_barriers();
  (Each::run(p, task), ...);
}

// The kernel for short rows starts in the gaps that the one for long rows leaves at its end. It
// needs none of that one's results, so it waits only in order not to end first.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
product(const Problem p) {
  admit_next_kernel();
  if (NUMERIC || !p.failed()) run_bins<BINS>(p);
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}
