// Coordinate descent on one model of any rank, by the rule of least_squares.cu. The host supplies
// the products of the normal matrix and the factor. Factors are (rank, size), and the diagonal of
// `normal` has its penalty already.

#include "../include/common.cuh"
#include "../include/programmatic_dependent_launch.cuh"

constexpr int VECTOR = 16 / sizeof(REAL);
static_assert(WIDTH <= THREADS, "a thread inverts one cell of the diagonal");

// A thread moves `count` components of one row in turn, at most WIDTH. The arrays begin at the
// first of them, and `fitted` is their part of the normal matrix times the whole factor.
extern "C" __global__ void __launch_bounds__(THREADS)
descend_block(REAL* factor, const REAL* targets, const REAL* fitted, const REAL* normal,
              Index count, Index rank, Index size, double l1) {
  __shared__ AlignedVector<REAL, VECTOR> block[WIDTH][WIDTH / VECTOR];
  __shared__ REAL inverse[THREADS];  // of its diagonal, or 0 for a component that stays as it is
  __shared__ REAL values[WIDTH][THREADS];
  const Index row = Index(blockIdx.x) * THREADS + threadIdx.x;
  follow_previous_kernel();
#pragma unroll 16
  for (int i = threadIdx.x; i < WIDTH * WIDTH; i += THREADS) {
    const int a = i / WIDTH, b = i % WIDTH;
    block[a][b / VECTOR].at[b % VECTOR] = max(a, b) < count ? normal[a * rank + b] : 0;
  }
  const REAL diagonal = threadIdx.x < count ? normal[threadIdx.x * (rank + 1)] : 0;
  inverse[threadIdx.x] = diagonal > REAL(DEAD) ? 1 / diagonal : 0;
  const int held = row < size ? count : 0;
  REAL gradients[WIDTH];
  UNROLLED(a, WIDTH) {
    const Index place = a * size + row;
    values[a][threadIdx.x] = a < held ? factor[place] : 0;
    gradients[a] = a < held ? targets[place] - REAL(l1) - fitted[place] : 0;
  }
  __syncthreads();

  UNROLLED(a, WIDTH) {
    if (a == count) break;
    const REAL value = values[a][threadIdx.x], move = fmax(gradients[a] * inverse[a], -value);
    values[a][threadIdx.x] = value + move;
    UNROLLED(v, WIDTH / VECTOR) if ((v + 1) * VECTOR > a + 1) {
      const auto couplings = block[a][v];
      UNROLLED(j, VECTOR) gradients[v * VECTOR + j] -= move * couplings.at[j];
    }
  }
#pragma unroll 8
  for (int a = 0; a < held; ++a) factor[a * size + row] = values[a][threadIdx.x];
}

// A team of LANES stretches one row's step from `olds` to `factor`, if that is sure to gain enough.
// `roots` are those of the diagonal. `norms` is (2, size), for the parts of `gradient_norms`.
extern "C" __global__ void __launch_bounds__(THREADS)
stretch_step(REAL* factor, const REAL* olds, const REAL* targets, const REAL* old_fitted,
             const REAL* fitted, const REAL* roots, double* norms, Index rank, Index size,
             double l1, double relaxation) {
  const Index row = (Index(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  const int member = threadIdx.x % LANES, stop = row < size ? rank : 0;
  const REAL stretch = relaxation, needed = stretch * (2 - stretch) / 2;
  REAL margin = 0, length = 0, violation = 0, magnitude = 0;
  follow_previous_kernel();
#pragma unroll 4
  for (int k = member; k < stop; k += LANES) {
    const Index place = k * size + row;
    const REAL root = roots[k], wanted = targets[place] - REAL(l1);
    const REAL old = olds[place], step = factor[place] - old;
    const REAL first = wanted - old_fitted[place], last = wanted - fitted[place];
    const REAL there = first + stretch * (last - first);
    const REAL clip = fmax(-old - stretch * step, REAL(0));
    margin += step * (stretch * (first + there) - needed * (first + last)) + 2 * clip * there;
    length += root * clip, magnitude += targets[place];
    violation += REAL(root * root > REAL(DEAD)) * fmax(first, old > 0 ? -first : 0);
  }
  margin = warp_sum(margin, LANES), length = warp_sum(length, LANES);
  violation = warp_sum(violation, LANES), magnitude = warp_sum(magnitude, LANES);
  if (member < 2 && row < size) norms[member * size + row] = member ? magnitude : violation;

  // Loads cannot pass a store to the same array, so several go ahead of theirs.
  constexpr int AT_ONCE = 8;
  for (int first = member; first < stop; first += AT_ONCE * LANES) {
    REAL results[AT_ONCE];
    UNROLLED(i, AT_ONCE) {
      const Index k = first + i * LANES < stop ? first + i * LANES : first, place = k * size + row;
      const REAL old = olds[place], plain = factor[place];
      const REAL far = fmax(old + stretch * (plain - old), REAL(0));
      const bool repelled = (targets[place] <= REAL(l1)) & (roots[k] * roots[k] > REAL(DEAD));
      results[i] = repelled ? 0 : margin >= length * length ? far : plain;
    }
    UNROLLED(i, AT_ONCE)
      if (first + i * LANES < stop) factor[(first + i * LANES) * size + row] = results[i];
  }
}
