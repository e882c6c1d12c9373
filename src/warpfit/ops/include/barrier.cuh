// All blocks meet between two phases. A block arrives as soon as it is done, and waits as late as
// it can: it finds its next tile and works out the addresses meanwhile.

#ifdef __HIP__
__device__ unsigned acquire(unsigned* count) { return __atomic_load_n(count, __ATOMIC_ACQUIRE); }
__device__ void release_one(unsigned* count) { __atomic_fetch_add(count, 1, __ATOMIC_RELEASE); }
__device__ unsigned take_turn(unsigned* count) {
  return __atomic_fetch_add(count, 1, __ATOMIC_ACQ_REL);
}
#else
__device__ unsigned acquire(unsigned* count) {
  unsigned seen;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}

__device__ void release_one(unsigned* count) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" :: "l"(count) : "memory");
}

// Both at once. It gives the count of those before.
__device__ unsigned take_turn(unsigned* count) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(count) : "memory");
  return before;
}
#endif

struct Barrier {
  unsigned* arrivals;  // zero at first. It only grows, and may wrap
  unsigned blocks = gridDim.x, due = 0;
  bool pending = false;

  // Before the block uses what others wrote. It is a barrier of the block in any case.
  __device__ void wait() {
    if (pending && threadIdx.x == 0) {
      while (int(acquire(arrivals) - due) < 0) pause_polling();
    }
    pending = false;
    __syncthreads();
  }

  __device__ void arrive() {
    wait();
    pending = blocks > 1;
    due += blocks;
    if (pending && threadIdx.x == 0) release_one(arrivals);
  }
};
