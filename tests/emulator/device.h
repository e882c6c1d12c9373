// What hipRTC gives a kernel, for the host's compiler. System headers would double its time.

#include "gpu.h"

#define __HIP__ 1
#define __device__
#define __global__
#define __shared__ static  // the scheduler gives each block its own copy
#define __forceinline__ inline
#define __noinline__
#define __builtin_assume(fact)
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_wave_barrier() meet_at(__LINE__, WARP_BARRIER)
#define __builtin_amdgcn_s_sleep(cycles) let_others_run()
#define __threadfence_block()
#define __syncthreads() void(meet_at(__LINE__, BLOCK_BARRIER))
#define __syncthreads_and(vote) !meet_at(__LINE__, BLOCK_BARRIER, !(vote))
#define __syncthreads_count(vote) int(meet_at(__LINE__, BLOCK_BARRIER, bool(vote)))
#define __ballot(vote) meet_at(__LINE__, BALLOT, bool(vote))

struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// ---- Warps ----

inline int own_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % WAVEFRONT;
}

template <class T>
T value_in_lane(int lane, T value, int line) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = meet_at(line, SHUFFLE, bits, lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
T __shfl(T value, int source, int width = WAVEFRONT, int line = __builtin_LINE()) {
  return value_in_lane((own_lane() & -width) + (source & (width - 1)), value, line);
}

template <class T>
T __shfl_up(T value, int gap, int width = WAVEFRONT, int line = __builtin_LINE()) {
  return value_in_lane(own_lane() - (own_lane() % width < gap ? 0 : gap), value, line);
}

template <class T>
T __shfl_xor(T value, int bits, int line = __builtin_LINE()) {
  return value_in_lane(bits < WAVEFRONT ? own_lane() ^ bits : own_lane(), value, line);
}

extern "C" int __ockl_wfred_add_i32(int value) { return meet_at(__LINE__, ADD, value); }
extern "C" unsigned __ockl_wfred_max_u32(unsigned value) { return meet_at(__LINE__, MAX, value); }
extern "C" unsigned __ockl_wfred_or_u32(unsigned value) { return meet_at(__LINE__, OR, value); }

// ---- Arithmetic ----

// As on a GPU, a NaN gives way to a number. Two types are refused: HIP would make them double.
template <class T>
T min(T a, T b) { return a < b || b != b ? a : b; }
template <class T>
T max(T a, T b) { return a > b || b != b ? a : b; }

#define UNARY(name)                                               \
  inline float name(float x) { return __builtin_##name##f(x); }   \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                          \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }   \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(exp) UNARY(log) UNARY(log1p) UNARY(tanh) UNARY(sqrt) UNARY(fabs)
BINARY(fmin) BINARY(fmax) BINARY(pow) BINARY(copysign)
#undef UNARY
#undef BINARY

inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double abs(double x) { return fabs(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double __drcp_rn(double x) { return 1 / x; }
inline float sqrtf(float x) { return sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline float fmaxf(float x, float y) { return fmax(x, y); }
inline float __logf(float x) { return log(x); }
inline float __powf(float x, float y) { return pow(x, y); }
inline float __fdividef(float x, float y) { return x / y; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __double2hiint(double x) { return __builtin_bit_cast(long long, x) >> 32; }
inline double __hiloint2double(int high, int low) {
  return __builtin_bit_cast(double, (unsigned long long)high << 32 | unsigned(low));
}
inline float ldexp(float x, int power) { return __builtin_ldexpf(x, power); }
inline double ldexp(double x, int power) { return __builtin_ldexp(x, power); }
inline unsigned __popc(unsigned x) { return __builtin_popcount(x); }
inline unsigned __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

// By Newton's method, on erfc for the sake of the tails.
template <class Real>
Real erfinv(Real y) {
  double x = 0;
  for (int step = 0; step < 40; ++step)
    x += (__builtin_erfc(x) - (1 - fabs(double(y)))) * exp(x * x) * 0.886226925452758;
  return copysign(x, double(y));
}

// ---- Atomics. One thread runs at a time. ----

#define READ_MODIFY_WRITE(name, result)                      \
  template <class T, class U>                                \
  T name(T* place, U given) {                                \
    const T old = *place, value = given;                     \
    return *place = result, old;                             \
  }
READ_MODIFY_WRITE(atomicAdd, old + value)
READ_MODIFY_WRITE(atomicOr, old | value)
READ_MODIFY_WRITE(atomicMin, min(old, value))
READ_MODIFY_WRITE(atomicMax, max(old, value))
READ_MODIFY_WRITE(atomicExch, value)
#undef READ_MODIFY_WRITE

inline int atomicCAS(int* place, int expected, int value) {
  return atomicExch(place, *place == expected ? value : *place);
}

// ---- The way in ----

extern "C" char __bss_start[], _end[];  // from the linker

template <class... Parameters>
void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  struct Call {
    Call(decltype(kernel) kernel, Parameters... values) { kernel(values...); }
  };
  Call{kernel, *(Parameters*)*arguments++...};  // braces fix the order
}

#define EXPORT_KERNEL(name, most_threads, ...)                                                  \
  extern "C" __attribute__((visibility("default"))) const Kernel emulated_##name = {            \
      [](void** arguments) { call_kernel(name, arguments); }, WAVEFRONT, most_threads,          \
      __bss_start, _end};
