// A block's share of a batch of small matrices, in shared memory. It is copied in and out in wide,
// coalesced pieces, whatever its strides. ops/staging.py explains the parameters.
//
// Macros: ELEMENT, GROUP (matrices a block), THREADS and BATCH_AXES.

using Element = ELEMENT;

template <int COUNT>
using Vector = AlignedVector<Element, COUNT>;

struct Strides {
  Index batch[3], line, element;
};
struct Batch {
  Index first, middle_size, last_size;
  int live;  // matrices in this block
};

// From a kernel's parameters x0, x1, x2, x_line and x_element.
#define STRIDES(x) Strides{{x##0, x##1, x##2}, x##_line, x##_element}

__device__ Batch own_batch(Index count, Index middle_size, Index last_size) {
  const Index first = Index(blockIdx.x) * GROUP;
  return {first, middle_size, last_size, int(min(count - first, Index(GROUP)))};
}

template <int LINES, int LENGTH, int PITCH, int SPACING, int COPY, bool PACKED, bool BY_ROWS_,
          bool CONJUGATED_>
struct Staging {
  static constexpr bool BY_ROWS = BY_ROWS_, CONJUGATED = CONJUGATED_;
  static constexpr int ROWS = BY_ROWS ? LINES : LENGTH, COLUMNS = BY_ROWS ? LENGTH : LINES;
  static constexpr int SIZE = LINES * LENGTH;

  alignas(16) Element cells[SPACING ? GROUP * SPACING : LINES * PITCH];

  __device__ Element* at(int matrix, int row, int column) {
    return cells + matrix * SPACING + (BY_ROWS ? row * PITCH + column : column * PITCH + row);
  }

  // Call move(shared, global, count) for this thread's pieces. Only the very last may be short.
  template <class T, class Move>
  __device__ void each_piece(T* global, const Strides& strides, const Batch& batch, Move move) {
    // With several batch axes, finding a matrix takes divisions: do them once for each.
    __shared__ Index starts[BATCH_AXES > 1 ? GROUP : 1];
    if (BATCH_AXES > 1) {
      for (int matrix = threadIdx.x; matrix < batch.live; matrix += THREADS) {
        const Index index = batch.first + matrix, outer = index / batch.last_size;
        starts[matrix] = outer / batch.middle_size * strides.batch[0] +
                         outer % batch.middle_size * strides.batch[1] +
                         index % batch.last_size * strides.batch[2];
      }
      __syncthreads();
    } else {
      global += batch.first * strides.batch[2];
    }
    const auto move_at = [&](unsigned place, int count) {
      const unsigned matrix = place / SIZE, line = place % SIZE / LENGTH, along = place % LENGTH;
      const int padding = place / LENGTH * (PITCH - LENGTH) +
                          (SPACING ? matrix * (SPACING - LINES * PITCH) : 0);
      const Index start = BATCH_AXES > 1 ? starts[matrix] : matrix * strides.batch[2];
      const Index offset = PACKED ? place : start + line * strides.line + along * strides.element;
      move(cells + place + padding, global + offset, count);
    };
    if (PACKED && batch.live == GROUP) {  // the usual case, whose offsets are mostly constants
      constexpr int PIECES = GROUP * SIZE / COPY;
      UNROLLED(round, (PIECES + THREADS - 1) / THREADS) {
        if (round < PIECES / THREADS || threadIdx.x < PIECES % THREADS)
          move_at((round * THREADS + threadIdx.x) * COPY, COPY);
      }
    } else {
      const unsigned total = (SPACING ? batch.live : 1) * SIZE;
      constexpr int AT_ONCE = PACKED ? 1 : 4;
#pragma unroll AT_ONCE
      for (unsigned place = threadIdx.x * COPY; place < total; place += THREADS * COPY)
        move_at(place, SIZE % COPY ? min(total - place, unsigned(COPY)) : COPY);
    }
    if (BATCH_AXES > 1) __syncthreads();  // operands that are staged alike share `starts`
  }

  __device__ void fetch(const Element* global, const Strides& strides, const Batch& batch) {
    each_piece(global, strides, batch, [](Element* to, const Element* from, int count) {
#ifdef __HIP__
      if (count == COPY) *(Vector<COPY>*)to = *(const Vector<COPY>*)from;
      else for (int i = 0; i < count; ++i) to[i] = from[i];
#else
      constexpr int BYTES = COPY * sizeof(Element);
      const unsigned address = __cvta_generic_to_shared(to);
      if (BYTES < 4 || count < COPY) {
#pragma unroll 1
        for (int i = 0; i < count; ++i) to[i] = from[i];
      } else if constexpr (BYTES == 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :: "r"(address), "l"(from) : "memory");
      } else if constexpr (BYTES >= 4) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
                     :: "r"(address), "l"(from), "n"(BYTES) : "memory");
      }
#endif
    });
  }

  __device__ void store(Element* global, const Strides& strides, const Batch& batch) {
    each_piece(global, strides, batch, [](const Element* from, Element* to, int count) {
      if (count == COPY) *(Vector<COPY>*)to = *(const Vector<COPY>*)from;
      else for (int i = 0; i < count; ++i) to[i] = from[i];
    });
  }
};

// After it, the whole block sees what has been fetched.
__device__ void await_fetches() {
#ifndef __HIP__
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}
