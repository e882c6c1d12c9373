// All blocks meet between two phases. A block arrives as soon as it is done, and waits as late as
// it can: it finds its next tile and works out the addresses meanwhile.

struct Barrier {
  unsigned* arrivals;  // zero at first. It only grows, and may wrap
  unsigned blocks = gridDim.x, due = 0;
  bool pending = false;

  // Before the block uses what others wrote. It is a barrier of the block in any case.
  __device__ void wait() {
    if (pending && threadIdx.x == 0) {
      unsigned seen;
      do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(arrivals) : "memory");
      while (int(seen - due) < 0);
    }
    pending = false;
    __syncthreads();
  }

  __device__ void arrive() {
    wait();
    pending = blocks > 1;
    due += blocks;
    if (pending && threadIdx.x == 0)
      asm volatile("red.release.gpu.add.u32 [%0], 1;" :: "l"(arrivals) : "memory");
  }
};
