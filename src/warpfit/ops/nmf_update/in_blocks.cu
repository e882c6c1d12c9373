// Coordinate descent at a rank whose normal matrix is too large for shared memory, by the rule of
// least_squares.cu.
//
// A thread block takes ROWS rows of the factor through all passes, WIDTH components at a time. Its
// threads multiply out those components' gradients together, and then each moves one row.

#include "../include/common.cuh"

constexpr int VECTOR = 16 / sizeof(REAL);
constexpr int ACROSS = 16, DOWN = THREADS / ACROSS;  // threads along the rows, and the components
constexpr int EACH = ROWS / ACROSS, SPAN = WIDTH / DOWN;
constexpr int RUN = EACH < VECTOR ? EACH : VECTOR;  // neighbouring rows of one thread
constexpr REAL REPELLED = -1e38;  // a gradient that takes any value to exactly 0

using Components = AlignedVector<REAL, VECTOR>;
using Rows = AlignedVector<REAL, RUN>;
struct Shared {
  union {
    struct {
      Components normal[DEPTH][WIDTH / VECTOR];
      Rows factor[DEPTH][ROWS / RUN];
    } staged;
    Rows fitted[WIDTH][ROWS / RUN];  // the normal matrix times the factor
  };
  Components couplings[WIDTH][WIDTH / VECTOR];  // the normal matrix among these components
  REAL root[WIDTH], inverse[WIDTH];             // of its diagonal, or 0 for a dead component
};

template <int CELLS>
__device__ REAL& cell(AlignedVector<REAL, CELLS>* line, int i) {
  return ((REAL*)line)[i];
}

// A thread's cells of DEPTH lines of an array, on their way to shared memory.
template <int LENGTH>
struct Lines {
  static constexpr int APART = THREADS / LENGTH;
  REAL cells[DEPTH / APART];

  __device__ int line(int i) const { return i * APART + threadIdx.x / LENGTH; }
  __device__ int place() const { return threadIdx.x % LENGTH; }

  __device__ void load(const REAL* corner, Index pitch, int lines, int length) {
    const REAL* address = corner + line(0) * pitch + place();
    const int inside = place() < length ? lines - line(0) : 0;
    UNROLLED(i, DEPTH / APART)
      cells[i] = i * APART < inside ? *address : 0, address += APART * pitch;
  }
};

// Fill `shared` for the components from `first` on. `factor` begins at the first of `rows`.
__device__ __forceinline__ void multiply(Shared& shared, const REAL* normal, const REAL* factor,
                                         int first, int rank, Index size, int rows) {
  const int across = threadIdx.x % ACROSS, down = threadIdx.x / ACROSS;
  Rows sums[SPAN][EACH / RUN] = {};
  Lines<WIDTH> of_normal;
  Lines<ROWS> of_factor;
  const auto load = [&](int k) {
    of_normal.load(normal + Index(k) * rank + first, rank, rank - k, rank - first);
    of_factor.load(factor + k * size, size, rank - k, rows);
  };
  __syncthreads();  // the last moves are in `factor`, and `shared` is free
  load(0);
  for (int k = 0; k < rank; k += DEPTH) {
    UNROLLED(i, DEPTH / of_factor.APART)
      cell(shared.staged.factor[of_factor.line(i)], of_factor.place()) = of_factor.cells[i];
    UNROLLED(i, DEPTH / of_normal.APART) {
      const int line = of_normal.line(i), place = of_normal.place();
      cell(shared.staged.normal[line], place) = of_normal.cells[i];
      if (k >= first && k < first + WIDTH)
        cell(shared.couplings[k - first + line], place) = of_normal.cells[i];
    }
    __syncthreads();
    load(k + DEPTH);
    UNROLLED(line, DEPTH) UNROLLED(v, SPAN / VECTOR) UNROLLED(u, EACH / RUN) {
      const Components weights = shared.staged.normal[line][v * DOWN + down];
      const Rows values = shared.staged.factor[line][u * ACROSS + across];
      UNROLLED(j, VECTOR) UNROLLED(r, RUN)
        sums[v * VECTOR + j][u].at[r] += weights.at[j] * values.at[r];
    }
    __syncthreads();
  }
  UNROLLED(v, SPAN / VECTOR) UNROLLED(j, VECTOR) UNROLLED(u, EACH / RUN)
    shared.fitted[(v * DOWN + down) * VECTOR + j][u * ACROSS + across] = sums[v * VECTOR + j][u];
  if (const int a = threadIdx.x; a < min(rank - first, WIDTH)) {
    const REAL diagonal = cell(shared.couplings[a], a);
    shared.root[a] = diagonal > REAL(DEAD) ? sqrt(diagonal) : 0;
    shared.inverse[a] = diagonal > REAL(DEAD) ? 1 / diagonal : 0;
  }
  __syncthreads();
}

// Move one row's `count` components in turn. Their new values take the place of `fitted`.
__device__ __forceinline__ void descend(Shared& shared, const REAL* factor, const REAL* targets,
                                        int count, Index size, REAL l1) {
  REAL gradients[WIDTH];
  UNROLLED(a, WIDTH) gradients[a] = a < count ? *targets - l1 : 0, targets += size;
  UNROLLED(a, WIDTH) {
    REAL& own = cell(shared.fitted[a], threadIdx.x);
    gradients[a] = gradients[a] > 0 ? gradients[a] - own : REPELLED;
    own = a < count ? *factor : 0, factor += size;
  }
  UNROLLED(a, WIDTH) {
    if (a == count) break;
    REAL& value = cell(shared.fitted[a], threadIdx.x);
    const REAL move = fmax(gradients[a] * shared.inverse[a], -value);
    value += move;
    UNROLLED(v, WIDTH / VECTOR) if ((v + 1) * VECTOR > a + 1) {
      const Components couplings = shared.couplings[a][v];
      UNROLLED(j, VECTOR) gradients[v * VECTOR + j] -= move * couplings.at[j];
    }
  }
}

// Write out what a thread has left in its row of `fitted`.
__device__ __forceinline__ void store(Shared& shared, REAL* results, int count, Index size) {
#pragma unroll 8
  for (int a = 0; a < count; ++a) results[a * size] = cell(shared.fitted[a], threadIdx.x);
}

// Grid (blocks, models). `normal` has its penalty already. `olds` is a copy of the factor, and
// `spare` has its shape. `norms` is (models, 2, size), for each row's part of `gradient_norms`.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
update(REAL* factor, const REAL* __restrict__ targets, const REAL* __restrict__ normal,
       const REAL* __restrict__ olds, REAL* spare, double* norms, Index rank, Index size,
       Index passes, double l1, double relaxation) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const Index first_row = Index(blockIdx.x) * ROWS, corner = blockIdx.y * rank * size + first_row;
  const int rows = min(size - first_row, Index(ROWS));
  const REAL stretch = relaxation, needed = stretch * (2 - stretch) / 2;
  normal += blockIdx.y * rank * rank;

  REAL violation = 0, magnitude = 0, margin = 0, length = 0;
  for (int turn = 0; turn < passes + 2; ++turn) {  // the first and the last only take gradients
    for (int first = 0; first < rank; first += WIDTH) {
      multiply(shared, normal, factor + corner, first, rank, size, rows);
      if (threadIdx.x >= rows) continue;
      const int count = min(int(rank) - first, WIDTH);
      const Index start = corner + first * size + threadIdx.x;
      const bool moves = turn > 0 && turn <= passes;
      if (moves) {
        descend(shared, factor + start, targets + start, count, size, l1);
      } else if (turn == 0) {
#pragma unroll 16
        for (int a = 0; a < count; ++a) {
          REAL& own = cell(shared.fitted[a], threadIdx.x);
          const REAL value = factor[start + a * size], target = targets[start + a * size];
          own = target - REAL(l1) - own, magnitude += target;
          violation += REAL(shared.root[a] > 0) * fmax(own, value > 0 ? -own : 0);
        }
      } else {
#pragma unroll 16
        for (int a = 0; a < count; ++a) {
          REAL& own = cell(shared.fitted[a], threadIdx.x);
          const Index place = start + a * size;
          const REAL before = spare[place], after = targets[place] - REAL(l1) - own;
          const REAL step = factor[place] - olds[place], far = olds[place] + stretch * step;
          const REAL there = before + stretch * (after - before), clip = fmax(-far, REAL(0));
          margin += step * (stretch * (before + there) - needed * (before + after));
          margin += 2 * clip * there, length += shared.root[a] * clip;
          own = far + clip;
        }
      }
      // So `spare` has the first gradients, and in the end the stretched values.
      store(shared, (moves ? factor : spare) + start, count, size);
    }
  }

  if (threadIdx.x >= rows) return;
  norms += 2 * blockIdx.y * size + first_row + threadIdx.x;
  norms[0] = violation, norms[size] = magnitude;
  if (margin < length * length) return;
  for (int first = 0; first < rank; first += WIDTH) {  // a plain copy would wait for each load
    const int count = min(int(rank) - first, WIDTH);
    const Index start = corner + first * size + threadIdx.x;
#pragma unroll 16
    for (int a = 0; a < count; ++a) cell(shared.fitted[a], threadIdx.x) = spare[start + a * size];
    store(shared, factor + start, count, size);
  }
}
