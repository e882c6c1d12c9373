// A team is the SIZE neighbouring threads that work on one row: part of a warp, or several warps.
// Every lane of a warp must make each of these calls, even where the warp holds several teams.

__shared__ int warp_sums[THREADS / 32];

template <int SIZE>
struct Team {
  static constexpr int LANES = SIZE < 32 ? SIZE : 32;

  static __device__ int rank() { return threadIdx.x % SIZE; }

  static __device__ void sync() {
    if constexpr (SIZE <= 32) __syncwarp();
    else if constexpr (SIZE == THREADS) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(1 + threadIdx.x / SIZE), "n"(SIZE) : "memory");
  }

  // Whether to go round a loop again, given whether this team needs to.
  static __device__ bool goes_on(bool needed) {
    return SIZE < 32 ? __any_sync(ALL_LANES, needed) : needed;
  }

  // The sum over lower ranks, and over all. It is a barrier, and needs one before its next use.
  static __device__ int scan(int value, int& total) {
    const int lane = threadIdx.x % LANES;
    int sum = value;
#pragma unroll
    for (int step = 1; step < LANES; step *= 2) {
      const int before = __shfl_up_sync(ALL_LANES, sum, step, LANES);
      if (lane >= step) sum += before;
    }
    if constexpr (SIZE <= 32) {
      sync();
      total = __shfl_sync(ALL_LANES, sum, LANES - 1, LANES);
    } else {
      int* sums = warp_sums + threadIdx.x / SIZE * (SIZE / 32);
      if (lane == 31) sums[rank() / 32] = sum;
      sync();
      const int part = lane < SIZE / 32 ? sums[lane] : 0;
      total = __reduce_add_sync(ALL_LANES, part);
      sum += __reduce_add_sync(ALL_LANES, lane < rank() / 32 ? part : 0);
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
    for (int i = rank(); i < bytes / 16; i += SIZE) ((int4*)memory)[i] = {word, word, word, word};
  }

  // A bitonic sort of SIZE * EACH keys in shared memory. It works in registers, and goes back to
  // memory only for steps between warps.
  template <int EACH>
  static __device__ void sort(int* list) {
    struct alignas(EACH < 4 ? 4 * EACH : 16) Keys {
      int at[EACH];
    };
    Keys* const stored = (Keys*)list;
    Keys own = stored[rank()];
#pragma unroll
    for (int level = 0; 1 << level < SIZE * EACH; ++level) {
#pragma unroll
      for (int bit = level; bit >= 0; --bit) {
        // A merge first pairs mirrored places, so that every run can be in rising order.
        const int pairing = bit == level ? (2 << bit) - 1 : 1 << bit, distance = pairing / EACH;
        Keys other = own;
        if (distance >= 32) {
          stored[rank()] = own;
          sync();
          other = stored[rank() ^ distance];
          sync();
        } else if (distance > 0) {
#pragma unroll
          for (int i = 0; i < EACH; ++i) other.at[i] = __shfl_xor_sync(ALL_LANES, own.at[i], distance);
        }
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
          const int key = other.at[i ^ pairing % EACH];
          const bool upper = distance ? rank() & (1 << bit) / EACH : i >> bit & 1;
          own.at[i] = upper ? max(own.at[i], key) : min(own.at[i], key);
        }
      }
    }
    stored[rank()] = own;
  }
};
