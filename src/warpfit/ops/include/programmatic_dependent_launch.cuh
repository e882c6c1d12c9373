// Programmatic dependent launch (PDL). From Hopper on, a kernel launched with `pdl` is set up while
// the one before it still runs, which saves one or two microseconds. Its pointers must not be
// __restrict__, or the compiler may move their loads above the wait.

// Every such kernel must call this, so that its own end implies the end of all before it.
__device__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// The usual start, before any use of global memory.
__device__ void follow_previous_kernel() {
  await_previous_kernel();
  admit_next_kernel();
}
