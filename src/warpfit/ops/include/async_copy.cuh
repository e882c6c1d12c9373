// Copies from global to shared memory that run beside the arithmetic, or under HIP at once.
// Macro: PREFETCH (bytes).

#define QUOTE(words) #words
#define TEXT(macro) QUOTE(macro)

// If not `wanted`, it reads nothing and writes zeros.
template <int BYTES>
__device__ void copy_async(void* to, const void* from, bool wanted) {
#ifdef __HIP__
  using Piece = AlignedVector<unsigned, BYTES / 4>;
  *(Piece*)to = wanted ? *(const Piece*)from : Piece{};
#else
#define COPY(cache)                                                                             \
  asm volatile("cp.async." cache ".shared.global.L2::" TEXT(PREFETCH) "B [%0], [%1], %2, %3;"   \
               :: "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from), "n"(BYTES),           \
                  "r"(wanted ? BYTES : 0) : "memory")
  if constexpr (BYTES == 16) COPY("cg");
  else COPY("ca");
#endif
}

// By a whole block of THREADS.
template <int THREADS, typename Record>
__device__ void copy_record(Record& to, const Record* from) {
  constexpr int CHUNKS = sizeof(Record) / 16;
  uint4* const mine = (uint4*)&to + threadIdx.x;
  const uint4* const source = (const uint4*)from + threadIdx.x;
  UNROLLED(i, (CHUNKS + THREADS - 1) / THREADS) {
    if (i < CHUNKS / THREADS || threadIdx.x < CHUNKS % THREADS)
      copy_async<16>(mine + i * THREADS, source + i * THREADS, true);
  }
}

// Ends a group of copies.
__device__ void commit_copies() {
#ifndef __HIP__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most this thread's last GROUPS are in flight.
template <int GROUPS>
__device__ void await_copies() {
#ifndef __HIP__
  asm volatile("cp.async.wait_group %0;" :: "n"(GROUPS) : "memory");
#endif
}
