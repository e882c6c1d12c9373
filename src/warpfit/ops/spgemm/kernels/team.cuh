// A team is the SIZE neighbouring threads that work on one row: part of a warp, or several warps.
// Every lane of a warp must make each of these calls, even where the warp holds several teams.

constexpr int WARPS = THREADS / WARP;

__shared__ int warp_sums[WARPS];

#ifdef __HIP__
// AMD's GPUs have one barrier for a block. So a team counts arrivals, at its first warp's number.
// A meeting adds WARPS in all, whatever the team's size, so that the next bin can count on.
__shared__ unsigned arrivals[WARPS];

__device__ void prepare_barriers() {
  if (threadIdx.x < WARPS) arrivals[threadIdx.x] = 0;
  __syncthreads();
}

template <int SIZE>
__device__ void meet() {
  unsigned* const counter = arrivals + threadIdx.x / SIZE * (SIZE / WARP);
  __threadfence_block();
  __syncwarp();
  if (threadIdx.x % WARP == 0) {
    const unsigned due = (atomicAdd(counter, THREADS / SIZE) | (WARPS - 1)) + 1;
    while (int(__atomic_load_n(counter, __ATOMIC_RELAXED) - due) < 0) pause_polling();
  }
  __syncwarp();
  __threadfence_block();
}
#else
__device__ void prepare_barriers() {}

// Each team has a barrier of its own. Its number must be a constant: a kernel that computes one is
// given all sixteen, and then only four of its blocks fit on a multiprocessor.
template <int SIZE, int BARRIER = THREADS / SIZE>
__device__ void meet() {
  if (1 + threadIdx.x / SIZE == BARRIER)
    asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(SIZE) : "memory");
  if constexpr (BARRIER > 1) meet<SIZE, BARRIER - 1>();
}
#endif

template <int SIZE>
struct Team {
  static constexpr int LANES = SIZE < WARP ? SIZE : WARP;

  static __device__ int rank() { return threadIdx.x % SIZE; }

  static __device__ void sync() {
    if constexpr (SIZE <= WARP) __syncwarp();
    else if constexpr (SIZE == THREADS) __syncthreads();
    else meet<SIZE>();
  }

  // This team's part of a word with a bit for each lane of the warp.
  static __device__ LaneMask own_bits(LaneMask bits) {
    return bits >> threadIdx.x % WARP / LANES * LANES & FULL_MASK >> (WARP - LANES);
  }

  // Whether to go round a loop again, given whether this team needs to.
  static __device__ bool goes_on(bool needed) {
    return SIZE < WARP ? __any_sync(FULL_MASK, needed) : needed;
  }

  // The sum over lower ranks, and over all. It is a barrier, and needs one before its next use.
  static __device__ int scan(int value, int& total) {
    const int lane = threadIdx.x % LANES;
    int sum = value;
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
      const int before = __shfl_up_sync(FULL_MASK, sum, step, LANES);
      if (lane >= step) sum += before;
    }
    if constexpr (SIZE <= WARP) {
      sync();
      total = __shfl_sync(FULL_MASK, sum, LANES - 1, LANES);
    } else {
      int* sums = warp_sums + threadIdx.x / SIZE * (SIZE / WARP);
      if (lane == WARP - 1) sums[rank() / WARP] = sum;
      sync();
      const int part = lane < SIZE / WARP ? sums[lane] : 0;
      total = __reduce_add_sync(FULL_MASK, part);
      sum += __reduce_add_sync(FULL_MASK, lane < rank() / WARP ? part : 0);
    }
    return sum - value;
  }

  static __device__ int sum(int value) {
    int total;
    scan(value, total);
    return total;
  }

  // Both `memory` and `bytes` are multiples of 16.
  static __device__ void fill(void* memory, int bytes, int word) {
#pragma unroll 4
    for (int first = 0; first < bytes / 16; first += SIZE)
      if (first + rank() < bytes / 16) ((int4*)memory)[first + rank()] = {word, word, word, word};
  }
};
