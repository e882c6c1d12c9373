// What an emulated kernel and the scheduler know of each other.

struct Dim3 {
  unsigned x, y, z;
};

struct Kernel {
  void (*run)(void** arguments);
  unsigned warp, most_threads;
  char *statics, *statics_end;  // its static shared memory
};

enum Collective { SHUFFLE, BALLOT, ADD, MAX, OR, WARP_BARRIER, BLOCK_BARRIER };

#pragma GCC visibility push(default)
extern Dim3 threadIdx, blockIdx, blockDim, gridDim;
extern void* dynamic_shared;

// Waits for the rest of the warp or the block. A shuffle reads the lane `source`.
unsigned long long meet_at(int line, Collective, unsigned long long value = 0, int source = 0);
void let_others_run();
#pragma GCC visibility pop
