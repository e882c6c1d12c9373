// Runs a kernel's threads as fibres, behind the launching calls of the HIP runtime.
//
// A thread runs until it must wait, and a warp until it reaches the block's barrier. Their order is
// drawn anew each time. So a missing barrier shows, even between the lanes of a warp.

#include <dlfcn.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "gpu.h"

Dim3 threadIdx, blockIdx, blockDim, gridDim;
void* dynamic_shared;

namespace {

constexpr size_t STACK = 128 << 10;
constexpr int MOST_IDLE_ROUNDS = 10000;
constexpr char POISON = -1;  // NaN, as a float

enum State { READY, WAITING, DONE };

struct Thread {
  void* context[5];
  Dim3 index;
  State state;
  Collective collective;
  int line, source;
  unsigned long long value;
};

const Kernel* kernel;
void** arguments;
void* scheduler[5];
Thread* running;
std::deque<Thread> threads;  // kept from launch to launch, with their stacks
std::minstd_rand chance;
std::string failure;
bool advanced;  // whether any thread has done more than poll

// These switch stacks with no system call, unlike swapcontext, and the sanitizer leaves them alone.
[[gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }
[[gnu::noipa]] void switch_stacks(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void run_kernels() {
  for (;;) {
    switch_stacks(running->context, scheduler);
    kernel->run(arguments);
    running->state = DONE, advanced = true;
  }
}

[[gnu::noipa]] void add_thread() {
  static ucontext_t start;
  running = &threads.emplace_back();
  getcontext(&start);
  start.uc_stack.ss_sp = mmap(0, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  start.uc_stack.ss_size = STACK - threads.size() % 64 * 320;  // or all meet in one cache set
  makecontext(&start, run_kernels, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

void fail(const std::string& what, int line) {
  if (failure.empty()) failure = "line " + std::to_string(line) + ": " + what;
}

// From within a thread, which never goes on.
void abandon(const std::string& what, int line) {
  fail(what + " in thread " + std::to_string(threadIdx.x) + " of block " +
       std::to_string(blockIdx.x), line);
  jump(scheduler);
}

// Releases `count` threads if all that are left wait at one call, and gives each its result.
bool release(Thread* const* group, unsigned count, bool whole_block) {
  const Thread* first = nullptr;
  unsigned long long total = 0, values[64];
  for (unsigned i = 0; i < count; ++i)
    if (group[i]->state == READY) return false;
  for (unsigned i = 0; i < count; ++i) {
    const Thread& thread = *group[i];
    if (!whole_block) values[i] = thread.state == DONE ? POISON : thread.value;
    if (thread.state == DONE) continue;
    if (!first) first = &thread;
    if (thread.line != first->line || thread.collective != first->collective)
      return fail("others wait at line " + std::to_string(first->line), thread.line), false;
    if (thread.collective == BALLOT) total |= thread.value << i;
    else if (thread.collective == ADD || whole_block) total += thread.value;
    else if (thread.collective == MAX) total = std::max(total, thread.value);
    else total |= thread.value;
  }
  if (!first || (first->collective == BLOCK_BARRIER) != whole_block) return false;
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = *group[i];
    if (thread.state == DONE) continue;
    if (thread.collective == SHUFFLE && unsigned(thread.source) >= count)
      return fail("a shuffle reads a lane that the block lacks", thread.line), false;
    thread.value = thread.collective == SHUFFLE ? values[thread.source] : total;
    thread.state = READY;
  }
  return advanced = true;
}

// A plain loop, since the sanitizer's memcpy would object to its own gaps between the variables.
void copy_bytes(volatile char* to, const char* from, size_t count) {
  for (size_t i = 0; i < count; i += 8) *(volatile long*)(to + i) = *(const long*)(from + i);
}

class Block {
  Dim3 index;
  std::vector<Thread*> members;
  std::vector<unsigned> warps;
  std::vector<char> statics;
  void* shared = nullptr;
  size_t shared_bytes;

  void run_warp(Thread* const* lanes, unsigned count) {
    do {
      const bool rising = chance() % 2;
      for (unsigned i = 0; i < count && failure.empty(); ++i) {
        running = lanes[rising ? i : count - 1 - i];
        if (running->state != READY) continue;
        threadIdx = running->index;
        switch_stacks(scheduler, running->context);
      }
    } while (failure.empty() && release(lanes, count, false));
  }

 public:
  Block(unsigned first_thread, unsigned size, size_t shared_bytes)
      : warps((size + kernel->warp - 1) / kernel->warp),
        statics(kernel->statics_end - kernel->statics), shared_bytes(shared_bytes) {
    while (threads.size() < first_thread + size) add_thread();
    for (unsigned i = 0; i < size; ++i) {
      members.push_back(&threads[first_thread + i]);
      members[i]->index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    }
    std::iota(warps.begin(), warps.end(), 0);
    if (posix_memalign(&shared, 16, shared_bytes)) std::abort();
  }
  Block(const Block&) = delete;
  ~Block() { std::free(shared); }

  void begin(size_t number) {
    const size_t row = number / gridDim.x;
    index = {unsigned(number % gridDim.x), unsigned(row % gridDim.y), unsigned(row / gridDim.y)};
    std::fill(statics.begin(), statics.end(), POISON);
    std::fill_n((char*)shared, shared_bytes, POISON);
    for (Thread* thread : members) thread->state = READY;
  }

  // Until it ends, or can only poll. Returns whether it has ended.
  bool run() {
    blockIdx = index, dynamic_shared = shared;
    copy_bytes(kernel->statics, statics.data(), statics.size());
    const unsigned size = members.size(), width = kernel->warp;
    do {
      std::shuffle(warps.begin(), warps.end(), chance);
      for (unsigned w : warps) run_warp(&members[w * width], std::min(width, size - w * width));
    } while (failure.empty() && release(members.data(), size, true));
    copy_bytes(statics.data(), kernel->statics, statics.size());
    return std::all_of(members.begin(), members.end(), [](Thread* t) { return t->state == DONE; });
  }
};

// While it lives, an access far from any array fails the launch, and not the process.
struct FaultHandler {
  struct sigaction own = {}, earlier, earlier_bus;
  FaultHandler() {
    own.sa_handler = [](int) { abandon("an access is outside all memory", 0); };
    own.sa_flags = SA_NODEFER;  // since it never returns
    sigaction(SIGSEGV, &own, &earlier);
    sigaction(SIGBUS, &own, &earlier_bus);  // which x86 raises instead for some registers
  }
  ~FaultHandler() {
    sigaction(SIGSEGV, &earlier, nullptr);
    sigaction(SIGBUS, &earlier_bus, nullptr);
  }
};

// Blocks run one after another, or all at once if they are `cooperative`.
int launch(const Kernel* chosen, Dim3 grid, Dim3 block, unsigned shared, void** given,
           bool cooperative) {
  kernel = chosen, arguments = given, gridDim = grid, blockDim = block;
  failure.clear(), chance.seed(1);
  const unsigned size = block.x * block.y * block.z;
  std::vector<size_t> numbers(size_t(grid.x) * grid.y * grid.z);
  if (!size || size > kernel->most_threads || numbers.empty() || grid.y > 65535 || grid.z > 65535)
    return failure = "the block or the grid is empty or too large", 1;
  std::iota(numbers.begin(), numbers.end(), 0);
  std::shuffle(numbers.begin(), numbers.end(), chance);

  std::deque<Block> resident;
  while (resident.size() < (cooperative ? numbers.size() : 1))
    resident.emplace_back(resident.size() * size, size, shared);
  const FaultHandler handler;
  for (auto next = numbers.begin(); next != numbers.end() && failure.empty();) {
    for (Block& each : resident) each.begin(*next++);
    bool ended = false;
    for (int idle = 0; !ended && failure.empty(); idle = advanced ? 0 : idle + 1) {
      ended = true, advanced = false;
      for (Block& each : resident) ended &= each.run();
      if (idle > MOST_IDLE_ROUNDS) failure = "its threads wait for ever";
    }
  }
  if (failure.empty()) return 0;
  threads.clear();  // some stand within the kernel
  return 1;
}

}  // namespace

unsigned long long meet_at(int line, Collective collective, unsigned long long value, int source) {
  Thread& thread = *running;
  thread.state = WAITING, thread.collective = collective;
  thread.line = line, thread.value = value, thread.source = source;
  switch_stacks(thread.context, scheduler);
  return thread.value;
}

void let_others_run() { switch_stacks(running->context, scheduler); }

extern "C" {

// A module's code is the path of its library.
int hipModuleLoadData(void** module, const char* path) {
  *module = dlopen(path, RTLD_NOW);
  return !*module && (failure = dlerror(), true);
}

int hipModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("emulated_") + name).c_str());
  return !*function && (failure = dlerror(), true);
}

#define SETTING                                                                       \
  const Kernel *function, unsigned gx, unsigned gy, unsigned gz, unsigned x, unsigned y, \
      unsigned z, unsigned shared, void *stream, void **table

int hipModuleLaunchKernel(SETTING, void** extra) {
  return launch(function, {gx, gy, gz}, {x, y, z}, shared, table, false);
}

int hipModuleLaunchCooperativeKernel(SETTING) {
  return launch(function, {gx, gy, gz}, {x, y, z}, shared, table, true);
}

int hipMemsetAsync(char* place, int byte, size_t count, void* stream) {
  return std::fill_n(place, count, byte), 0;
}

int hipGetLastError() { return 0; }
const char* hipGetErrorString(int) { return failure.c_str(); }

// The sanitizers' own reports would end the process. These fail the launch instead.
struct Location {
  const char* file;
  int line;
};
void __ubsan_handle_out_of_bounds(Location* at) { abandon("an index is out of bounds", at->line); }
void __ubsan_handle_type_mismatch_v1(Location* at) { abandon("an access is misaligned", at->line); }
void __ubsan_handle_shift_out_of_bounds(Location* at) { abandon("a shift is too long", at->line); }

[[gnu::weak]] void __sanitizer_symbolize_pc(void* code, const char* format, char* out, size_t size);

void report_bad_address() {
  char line[16];
  __sanitizer_symbolize_pc(__builtin_return_address(0), "%l", line, sizeof line);
  abandon("AddressSanitizer: an access is outside its array", std::atoi(line));
}
#define REPORT(access) [[gnu::alias("report_bad_address")]] void __wrap___asan_report_##access();
#define REPORTS(size) REPORT(load##size) REPORT(store##size)
REPORTS(1) REPORTS(2) REPORTS(4) REPORTS(8) REPORTS(16) REPORTS(_n)
}
