// out = activation(a x + bias), for a matrix stored as lines: its rows, or else its columns.
//
// The work is one read of the matrix, so all that counts is to keep enough wide loads in flight.
// LANES threads share a line, and the block's GROUPS of them take different lines. With more than
// one block in y, each sums its share of the terms into a row of `out`, for a second launch.
//
// Macros: REAL, LINES_ARE_ROWS, VECTOR (elements a load), THREADS, LANES, UNROLL and ROWS.

#include "../include/common.cuh"

enum Activation { IDENTITY, RELU, SIGMOID, TANH };

constexpr int GROUPS = THREADS / LANES;
static_assert(THREADS % LANES == 0 && (LANES & (LANES - 1)) == 0, "groups must tile the warps");

using Vector = AlignedVector<REAL, VECTOR>;

__device__ Vector load(const REAL* __restrict__ line, Index vector, Index step) {
  return *(const Vector*)(line + vector * (VECTOR > 1 ? VECTOR : step));
}

// The sum over the lanes of a warp that differ only in the bits from LOW to just under HIGH.
template <int LOW, int HIGH>
__device__ REAL strided_sum(REAL value) {
#pragma unroll
  for (int bit = LOW; bit < HIGH && bit < WARP; bit *= 2)
    value += __shfl_xor_sync(FULL_MASK, value, bit);
  return value;
}

__device__ REAL finish(REAL sum, const REAL* bias, Index place, int activation) {
  if (bias) sum += bias[place];
  if (activation == RELU) return sum < 0 ? 0 : sum;  // NaN stays NaN
  if (activation == SIGMOID) return 1 / (1 + exp(-sum));
  return activation == TANH ? tanh(sum) : sum;
}

extern "C" __global__ void __launch_bounds__(THREADS)
gemv(const REAL* __restrict__ a, const REAL* __restrict__ x, const REAL* __restrict__ bias,
     REAL* __restrict__ out, Index lines, Index vectors, Index stride, Index step, Index share,
     Index activation) {
  const int lane = threadIdx.x % LANES, group = threadIdx.x / LANES;
  const Index begin = blockIdx.y * share;
#if LINES_ARE_ROWS
  // A group takes the dot products of ROWS lines with x. Lines past the last repeat it.
  const Index first_line = Index(blockIdx.x) * GROUPS * ROWS + group;
  const Index end = min(begin + share, vectors);
  REAL sums[ROWS] = {};
  for (Index v = begin + lane; v < end; v += LANES * UNROLL) {
    Vector weights[UNROLL] = {}, values[UNROLL][ROWS] = {};
    UNROLLED(u, UNROLL) if (u == 0 || v + u * LANES < end) {
      UNROLLED(r, ROWS)
        values[u][r] = load(a + min(first_line + r * GROUPS, lines - 1) * stride, v + u * LANES, step);
      weights[u] = load(x, v + u * LANES, 1);
    }
    UNROLLED(r, ROWS) {
      REAL part = 0;
      UNROLLED(u, UNROLL) UNROLLED(i, VECTOR) part += values[u][r].at[i] * weights[u].at[i];
      sums[r] += part;
    }
  }

  // Add across the warp, then across a group's warps. Lane r finishes the r-th line.
  UNROLLED(r, ROWS) sums[r] = strided_sum<1, LANES>(sums[r]);
  if (LANES > WARP) {
    __shared__ REAL of_warps[ROWS][THREADS / WARP];
    if (lane % WARP == 0) UNROLLED(r, ROWS) of_warps[r][threadIdx.x / WARP] = sums[r];
    __syncthreads();
    if (lane >= WARP) return;
    UNROLLED(r, ROWS) {
      const REAL part = lane < LANES / WARP ? of_warps[r][group * (LANES / WARP) + lane] : 0;
      sums[r] = strided_sum<1, WARP>(part);
    }
  }
  UNROLLED(round, (ROWS + LANES - 1) / LANES) {
    const int mine = round * LANES + lane;
    REAL sum = 0;
    UNROLLED(r, ROWS) if (r == mine) sum = sums[r];
    const Index line = first_line + mine * GROUPS;
    if (mine < ROWS && line < lines)
      out[blockIdx.y * lines + line] = finish(sum, bias, line, activation);
  }
#else
  // A lane adds up one vector of every GROUPS-th line, each times its entry of x.
  const Index v = min(Index(blockIdx.x) * LANES + lane, vectors - 1);
  const Index end = min(begin + share, lines);
  Vector sums = {};
  for (Index line = begin + group; line < end; line += GROUPS * UNROLL) {
    Vector values[UNROLL] = {};
    REAL weights[UNROLL] = {};
    UNROLLED(u, UNROLL) if (u == 0 || line + u * GROUPS < end) {
      values[u] = load(a + (line + u * GROUPS) * stride, v, step);
      weights[u] = x ? x[line + u * GROUPS] : 1;
    }
    UNROLLED(i, VECTOR) {
      REAL part = 0;
      UNROLLED(u, UNROLL) part += values[u].at[i] * weights[u];
      sums.at[i] += part;
    }
  }

  // Add across a warp's groups, then across the warps.
  constexpr int WIDTH = LANES < WARP ? WARP : LANES, LAYERS = THREADS / WIDTH;
  __shared__ Vector layers[LAYERS][LANES];
  UNROLLED(i, VECTOR) sums.at[i] = strided_sum<LANES, WARP>(sums.at[i]);
  if (threadIdx.x % WIDTH < LANES) layers[threadIdx.x / WIDTH][lane] = sums;
  __syncthreads();
  for (int i = threadIdx.x; i < LANES * VECTOR; i += THREADS) {
    REAL sum = 0;
    UNROLLED(layer, LAYERS) sum += layers[layer][i / VECTOR].at[i % VECTOR];
    const Index place = Index(blockIdx.x) * LANES * VECTOR + i, length = vectors * VECTOR;
    if (place < length) out[blockIdx.y * length + place] = finish(sum, bias, place, activation);
  }
#endif
}
