// The threads that work on one model: a block, or with SPILT all the blocks of its row of the grid.
// Every thread must make each call. Sums are in a fixed order.

#include "../include/barrier.cuh"

// Most loops here make one turn. Unrolling them would cost a division each, and the code would no
// longer fit in the instruction cache.
#define ROLLED _Pragma("unroll 1")
// Over the items from 0 to `count` that fall to this thread.
#define SHARED_OUT(i, count) ROLLED for (int i = crew.first; i < (count); i += crew.hop)

// Two reductions take no longer than one.
struct alignas(16) Pair {
  double a, b;
};

struct Add {
  static constexpr double NEUTRAL = 0;
  __device__ Pair operator()(Pair x, Pair y) const { return {x.a + y.a, x.b + y.b}; }
};
struct Least {
  static constexpr double NEUTRAL = 1e308;
  __device__ Pair operator()(Pair x, Pair y) const {
    return {x.a < y.a ? x.a : y.a, x.b < y.b ? x.b : y.b};
  }
};
struct First {  // by a, and then by b
  static constexpr double NEUTRAL = 1e308;
  __device__ Pair operator()(Pair x, Pair y) const {
    return x.a < y.a || (x.a == y.a && x.b < y.b) ? x : y;
  }
};

// Of the first `count` values. Each lane of the warp gets it.
template <typename Join>
__device__ Pair joined(const Pair* values, int count) {
  Pair total = {Join::NEUTRAL, Join::NEUTRAL};
  if (count <= 8) {  // which is quicker than shuffles
    ROLLED for (int i = 0; i < count; ++i) total = Join{}(total, values[i]);
    return total;
  }
  ROLLED for (int i = threadIdx.x % WARP; i < count; i += WARP) total = Join{}(total, values[i]);
  for (int gap = WARP / 2; gap; gap /= 2) {
    const Pair other = {__shfl_xor_sync(FULL_MASK, total.a, gap),
                        __shfl_xor_sync(FULL_MASK, total.b, gap)};
    total = Join{}(total, other);
  }
  return total;
}

class Crew {
  Barrier barrier;
  Pair* const by_block;  // two rows, which take turns: a block may be one call ahead of another
  int turn = 0;

  // From each thread's own value, those of all before it, and of all.
  template <typename Join>
  __device__ Pair exchange(Pair value, bool only_earlier) {
    __shared__ Pair by_warp[2][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, warps = blockDim.x / WARP;
    const auto from_below = [&](int gap) -> Pair {
      return {__shfl_up_sync(FULL_MASK, value.a, gap), __shfl_up_sync(FULL_MASK, value.b, gap)};
    };
    for (int gap = 1; gap < WARP; gap *= 2) {
      const Pair earlier = from_below(gap);
      if (lane >= gap) value = Join{}(earlier, value);
    }
    turn ^= 1;
    if (lane == WARP - 1) by_warp[turn][warp] = value;
    if (only_earlier) value = from_below(1);
    __syncthreads();
    Pair total = joined<Join>(by_warp[turn], only_earlier ? warp : warps);
    if (SPILT) {
      Pair* const row = by_block + turn * gridDim.y;
      const Pair own = only_earlier ? joined<Join>(by_warp[turn], warps) : total;
      if (threadIdx.x == 0) row[blockIdx.y] = own;
      sync();
      const Pair others = joined<Join>(row, only_earlier ? blockIdx.y : gridDim.y);
      total = only_earlier ? Join{}(others, total) : others;
    }
    return only_earlier && lane ? Join{}(total, value) : total;
  }

 public:
  const int first = blockIdx.y * blockDim.x + threadIdx.x, hop = gridDim.y * blockDim.x;

  __device__ Crew(unsigned* arrivals, Pair* by_block)
      : barrier{arrivals, gridDim.y}, by_block(by_block) {}

  __device__ void sync() {
    if (SPILT) barrier.arrive();
    barrier.wait();
  }

  // These two are barriers too.
  template <typename Join>
  __device__ Pair reduce(Pair value) { return exchange<Join>(value, false); }

  __device__ bool all(bool vote) {
    return SPILT ? reduce<Add>({double(!vote), 0}).a == 0 : __syncthreads_and(vote);
  }

  // `out[i]` joins `value(j)` for all j up to i. It ends with a barrier.
  template <typename Join, typename Value>
  __device__ void scan(Value value, int count, Pair* out) {
    const int run = count <= hop ? 1 : (count + hop - 1) / hop;
    const int start = min(Index(first) * run, Index(count)), stop = min(start + run, count);
    Pair total = {Join::NEUTRAL, Join::NEUTRAL};
    ROLLED for (int i = start; i < stop; ++i) out[i] = total = Join{}(total, value(i));
    total = exchange<Join>(total, true);
    ROLLED for (int i = start; i < stop; ++i) out[i] = Join{}(total, out[i]);
    sync();
  }
};
