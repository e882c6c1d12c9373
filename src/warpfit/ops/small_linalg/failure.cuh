// Where a kernel notes the first matrix that fails. The host waits for the stream and reads
// `alarm`, which is in its own memory, so a call in which nothing fails copies nothing.
struct Failure {
  unsigned long long first;  // all ones, until a matrix fails
  Index* alarm;
};

// `failure` is null if the caller does not check.
__device__ void report(Failure* failure, Index matrix) {
  if (failure && atomicMin(&failure->first, (unsigned long long)matrix) == ~0ull)
    *failure->alarm = 1;
}
