// A team is the SIZE neighbouring threads that work on one row: part of a warp, or several warps.
// Every lane of a warp must make each of these calls, even where the warp holds several teams.

__shared__ int warp_sums[THREADS / 32];

template <int SIZE>
struct Team {
  static constexpr int LANES = SIZE < 32 ? SIZE : 32;

  static __device__ int rank() { return threadIdx.x % SIZE; }

  // Each team has a barrier of its own. Its number must be a constant: a kernel that computes one
  // is given all sixteen, and then only four of its blocks fit on a multiprocessor.
  template <int BARRIER>
  static __device__ void meet_at() {
    if (1 + threadIdx.x / SIZE == BARRIER)
      asm volatile("bar.sync %0, %1;" ::"n"(BARRIER), "n"(SIZE) : "memory");
    if constexpr (BARRIER > 1) meet_at<BARRIER - 1>();
  }

  static __device__ void sync() {
    if constexpr (SIZE <= 32) __syncwarp();
    else if constexpr (SIZE == THREADS) __syncthreads();
    else meet_at<THREADS / SIZE>();
  }

  // This team's part of a word with a bit for each lane of the warp.
  static __device__ unsigned own_bits(unsigned bits) {
    return bits >> threadIdx.x % 32 / LANES * LANES & FULL_MASK >> (32 - LANES);
  }

  // Whether to go round a loop again, given whether this team needs to.
  static __device__ bool goes_on(bool needed) {
    return SIZE < 32 ? __any_sync(FULL_MASK, needed) : needed;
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
    if constexpr (SIZE <= 32) {
      sync();
      total = __shfl_sync(FULL_MASK, sum, LANES - 1, LANES);
    } else {
      int* sums = warp_sums + threadIdx.x / SIZE * (SIZE / 32);
      if (lane == 31) sums[rank() / 32] = sum;
      sync();
      const int part = lane < SIZE / 32 ? sums[lane] : 0;
      total = __reduce_add_sync(FULL_MASK, part);
      sum += __reduce_add_sync(FULL_MASK, lane < rank() / 32 ? part : 0);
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
