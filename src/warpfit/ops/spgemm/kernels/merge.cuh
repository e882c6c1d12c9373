// Rows that need no table, because the rows of b are sorted.

// One thread merges up to WAYS short rows of b in its registers.
template <int WAYS>
struct Merge {
  static constexpr int TEAM = 1, ROUND = 15;  // odd, to spread the threads over the banks

  // A round's outputs wait here, so that neighbouring lanes write neighbouring addresses.
  union Memory {
#if NUMERIC
    int columns[ROUND];
    Value sums[ROUND];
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
      const InIndex* const head = p.b_columns + next[way];
      heads[way] = taken & (next[way] < end[way]) ? *head : taken ? NO_COLUMN : heads[way];
    }
  }

#if NUMERIC
  // Calls write(place, memory, i) for the `count` outputs from `start` of every lane of the warp.
  template <class Write>
  static __device__ void share_out(OutIndex start, int count, const Memory& own, Write write) {
    const int shift = 32 - __clz(__reduce_max_sync(FULL_MASK, count) - 1);  // to a power of two
    const int lane = threadIdx.x % WARP, i = lane & (1 << shift) - 1;
    __syncwarp();
#pragma unroll 4
    for (int step = 0; step < 1 << shift; ++step) {
      const int owner = (WARP * step + lane) >> shift;
      const OutIndex place = __shfl_sync(FULL_MASK, start, owner) + i;
      if (i < __shfl_sync(FULL_MASK, count, owner)) write(place, (&own)[owner - lane], i);
    }
    __syncwarp();
  }

  // The columns are merged first, and then the values are added a way at a time. All ways' values
  // together would not stay in the cache.
  static __device__ void compute(const Problem& p, const Job& job, Memory& own) {
    Merge merge(p, job);
    for (int done = 0; __any_sync(FULL_MASK, done < job.outputs); done += ROUND) {
      const int count = max(min(ROUND, job.outputs - done), 0);
      unsigned terms[WAYS] = {};  // a bit for each output that the way adds to, the last lowest
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        const int column = own.columns[i] = merge.least();
        UNROLLED(way, WAYS) terms[way] = 2 * terms[way] + (merge.heads[way] == column);
        merge.pass(p, column);
      }
      share_out(job.c_start + done, count, own, [&](OutIndex place, const Memory& held, int i) {
        stream(p.c_columns + place, OutIndex(held.columns[i]));
      });

      UNROLLED(i, ROUND) own.sums[i] = {};
      UNROLLED(way, WAYS) {
        if (!terms[way]) continue;
        const Value scale = p.a_values[job.a_start + way];
        const Value* value = p.b_values + merge.next[way];
        const auto add = [&](Value factor) {
          Value& sum = own.sums[count - __ffs(terms[way])];
          sum = sum + scale * factor, terms[way] &= terms[way] - 1;
        };
#pragma unroll 1
        for (; terms[way]; value -= 2) {  // two loads are in flight
          const Value last = value[-1], earlier = __popc(terms[way]) > 1 ? value[-2] : Value{};
          add(last);
          if (terms[way]) add(earlier);
        }
      }
      share_out(job.c_start + done, count, own, [&](OutIndex place, const Memory& held, int i) {
        stream(p.c_values + place, held.sums[i]);
      });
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

#if NUMERIC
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
#endif
