// Rows that need no table, because the rows of b are sorted.

// One thread merges up to WAYS short rows of b in its registers.
template <int WAYS>
struct Merge {
  static constexpr int TEAM = 1, ROUND = 8;

  // A round's outputs wait here, so that neighbouring lanes write neighbouring addresses.
  struct Memory {
#if NUMERIC
    Value sums[ROUND];
    int columns[ROUND];
    Value padding;  // an odd number of values spreads the threads over the banks
#endif
  };

  InIndex next[WAYS], end[WAYS];
  int heads[WAYS];

  __device__ Merge(const Problem& p, const Job& job) {
    InIndex inner[WAYS] = {};
    UNROLLED(way, WAYS)
      if (way < job.entries) inner[way] = p.a_columns[job.a_start + way];
    UNROLLED(way, WAYS) {
      next[way] = p.b_pointers[inner[way]];
      end[way] = p.b_pointers[inner[way] + (way < job.entries)];
    }
    UNROLLED(way, WAYS)
      heads[way] = next[way] < end[way] ? p.b_columns[next[way]] : NO_COLUMN;
  }

  __device__ int least() const {
    int column = NO_COLUMN;
    UNROLLED(way, WAYS) column = min(column, heads[way]);
    return column;
  }

  __device__ void pass(const Problem& p, int column) {
    UNROLLED(way, WAYS) {
      const bool taken = heads[way] == column;
      next[way] += taken;
      if (taken) heads[way] = NO_COLUMN;
      if (taken && next[way] < end[way]) heads[way] = p.b_columns[next[way]];
    }
  }

#if NUMERIC
  static __device__ void compute(const Problem& p, const Job& job, Memory& own) {
    Merge merge(p, job);
    Value scales[WAYS] = {};
    UNROLLED(way, WAYS)
      if (way < job.entries) scales[way] = p.a_values[job.a_start + way];
    const int lane = threadIdx.x % WARP;
    for (int done = 0; __any_sync(FULL_MASK, done < job.outputs); done += ROUND) {
#pragma unroll 1
      for (int i = 0; i < min(ROUND, job.outputs - done); ++i) {
        // All loads are issued before any is used.
        const int column = merge.least();
        Value sum = {}, values[WAYS] = {};
        bool taken[WAYS];
        UNROLLED(way, WAYS)
          if ((taken[way] = merge.heads[way] == column)) values[way] = p.b_values[merge.next[way]];
        merge.pass(p, column);
        UNROLLED(way, WAYS)
          if (taken[way]) sum = sum + scales[way] * values[way];
        own.columns[i] = column, own.sums[i] = sum;
      }
      __syncwarp();
#pragma unroll 2
      for (int step = 0; step < ROUND; ++step) {
        const int owner = (WARP * step + lane) / ROUND, i = lane % ROUND;
        const Memory& held = (&own)[owner - lane];
        const OutIndex start = __shfl_sync(FULL_MASK, job.c_start, owner);
        if (done + i < __shfl_sync(FULL_MASK, job.outputs, owner))
          p.write(start + done + i, held.columns[i], held.sums[i]);
      }
      __syncwarp();
    }
  }
#else
  static __device__ int count(const Problem& p, const Job& job, Memory&) {
    Merge merge(p, job);
    int outputs = 0;
    for (int column; (column = merge.least()) != NO_COLUMN; ++outputs) merge.pass(p, column);
    return outputs;
  }
#endif
};

// A row of a with one entry gives a scaled row of b.
template <int SIZE>
struct Copy {
  static constexpr int TEAM = SIZE;

#if SELECTING
  using Memory = Line<SIZE>;

  static __device__ void compute(const Problem& p, const Job& job, Memory& scratch) {
    if (job.entries == 0) return;
    const InIndex inner = p.a_columns[job.a_start], start = p.b_pointers[inner];
    const Value scale = p.a_values[job.a_start];
    Output<SIZE> output(p, job, scratch);
    output.add(p.b_pointers[inner + 1] - start, [&](int i) {
      return Entry{int(p.b_columns[start + i]), scale * p.b_values[start + i]};
    });
    output.finish();
  }
#else
  struct Memory {};

  static __device__ void compute(const Problem& p, const Job& job, Memory&) {
    if (job.entries == 0) return;
    const InIndex start = p.b_pointers[p.a_columns[job.a_start]];
    const Value scale = p.a_values[job.a_start];
    // With no stores between them, the loads of a batch are in flight together.
    for (long long first = Team<SIZE>::rank(); first < job.outputs; first += BATCH * SIZE) {
      int columns[BATCH];
      Value values[BATCH];
      UNROLLED(u, BATCH) {
        const InIndex entry = start + min(first + u * SIZE, job.outputs - 1LL);
        columns[u] = p.b_columns[entry], values[u] = p.b_values[entry];
      }
      UNROLLED(u, BATCH)
        if (first + u * SIZE < job.outputs)
          p.write(job.c_start + first + u * SIZE, columns[u], scale * values[u]);
    }
  }
#endif
};
