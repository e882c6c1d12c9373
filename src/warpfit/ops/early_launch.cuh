// From Hopper on, a kernel launched `early` is set up while the one before it still runs, which
// saves one or two microseconds. It must call this before it touches global memory. Its pointers
// must not be __restrict__, or the compiler may move their loads above the wait.
__device__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
