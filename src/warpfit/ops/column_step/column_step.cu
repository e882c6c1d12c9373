// A factor's step under a constraint. See __init__.py for the equations. `gather` and `normalise`
// in als_update.cu finish the update, and then `penalise` takes the new columns' penalties.
//
// Macros: REAL, KIND, SPILT (whether the work planes are in global memory, for several blocks),
// PLANES (doubles of them for each row), LARGEST_RANK, LEAST_CURVATURE, TRACE and TINY.

#include "../include/common.cuh"
#include "crew.cuh"
#include "smooth.cuh"
#include "unimodal.cuh"

enum Kind { unimodal = 1, sparse, smooth };

// The penalty on the square of a column's sum couples its rows. A bound on it that is exact at the
// present column parts them again: a threshold, and a curvature that is least for large loadings.
__device__ double shrunk(double value, double gradient, double curvature, double relaxation,
                         double sum, double unit, double evenly, bool bounded) {
  const double share = sum > 0 ? abs(value) * __drcp_rn(sum) + evenly : 2 * evenly;
  const double reach = relaxation * share * __drcp_rn(curvature * share + 2 * unit);
  const double wanted = value + gradient * reach, threshold = unit * sum * reach;
  return wanted > threshold ? wanted - threshold
                            : wanted < -threshold && !bounded ? wanted + threshold : 0;
}

// A row's `slope` is its curvature and its gradient.
__device__ double gain_of(double step, Pair slope) { return step * (2 * slope.b - slope.a * step); }

// Grid (models, blocks). With no `row_grams`, the normal matrix is the product of the other modes'
// `grams`. The gains are those of the least squares, with all of the old penalty.
extern "C" __global__ void __launch_bounds__(1024)
step_columns(const REAL* __restrict__ product, const REAL* __restrict__ factor,
             const double* __restrict__ weights, const double* __restrict__ grams,
             const double* __restrict__ row_grams, const double* __restrict__ penalties,
             const double* __restrict__ controls, unsigned* arrivals, Pair* spill, double* scaled,
             double* __restrict__ gains, Index rows, Index components, Index gram_count,
             Index modes, Index mode, Index bounded, double ridge, double strength) {
  extern __shared__ Pair shared[];
  __shared__ double ridges[LARGEST_RANK], old_penalties[LARGEST_RANK];
  const Index model = blockIdx.x, models = gridDim.x;
  const int size = rows, rank = components;
  product += model * rank * rows, factor += model * rank * rows, scaled += model * rank * rows;
  weights += model * rank, spill += model * (PLANES / 2 * (rows + 1) + 2 * gridDim.y);
  Crew crew(arrivals + model, spill);
  double* const normal = (double*)shared;
  Pair* const slopes = SPILT ? spill + 2 * gridDim.y : shared + (rank * rank + 1) / 2;
  Pair* const pulls = slopes + size;
  double* const work = (double*)(pulls + size);

  // The columns are taken in turn, so all that they share is loaded first, and at once.
  const double relaxation = controls[2 * model], evenly = 1.0 / size;
  ROLLED for (int r = threadIdx.x; r < rank; r += blockDim.x) {
    double others = ridge, own = 0;
#pragma unroll 4
    for (int m = 0; m < (penalties ? modes : 0); ++m)
      (m == mode ? own : others) += penalties[(m * models + model) * rank + r];
    ridges[r] = others, old_penalties[r] = own * weights[r] * weights[r];
  }
  ROLLED for (int cell = threadIdx.x; cell < rank * rank && !row_grams; cell += blockDim.x) {
    double entry = 1;
#pragma unroll 4
    for (int m = 0; m < modes; ++m)
      entry *= m == mode ? 1 : grams[(m * models + model) * rank * rank + cell];
    normal[cell] = entry;
  }
  SHARED_OUT(i, size) {
    gains[model * rows + i] = 0;
#pragma unroll 8
    for (int r = 0; r < rank; ++r) scaled[r * rows + i] = factor[r * rows + i] * weights[r];
  }
  __syncthreads();

  double gain = 0;
  for (int r = 0; r < rank; ++r) {
    double* const column = scaled + r * rows;
    const auto slope_of = [&](int i) -> Pair {
      const Index own = model * gram_count + min(Index(i), gram_count - 1);
      const double* const line = (row_grams ? row_grams + own * rank * rank : normal) + r * rank;
      double gradient = product[r * rows + i] - ridges[r] * column[i];
#pragma unroll 8
      for (int s = 0; s < rank; ++s) gradient -= line[s] * scaled[s * rows + i];
      return {abs(line[r]) + ridges[r], gradient};
    };
    if (crew.first == 0) gain += old_penalties[r];
    if constexpr (KIND == sparse) {
      const double unit = strength * evenly, sum = sqrt(old_penalties[r] * __drcp_rn(unit));
      SHARED_OUT(i, size) {
        const Pair slope = slope_of(i);
        const double value = column[i];
        column[i] = shrunk(value, slope.b, slope.a, relaxation, sum, unit, evenly, bounded);
        gain += gain_of(column[i] - value, slope);
      }
      continue;
    }

    Pair total = {};
    SHARED_OUT(i, size) total.a += (slopes[i] = slope_of(i)).a;
    const double mean =
        row_grams ? crew.reduce<Add>(total).a * evenly : normal[r * rank + r] + ridges[r];
    // Each row's weight in the fit, whose mean is near 1, and that weight times its target.
    const double scale = __drcp_rn(mean + TINY), least = LEAST_CURVATURE * mean + TINY;
    const double shrink = KIND == smooth ? scale * __drcp_rn(relaxation) : scale;
    SHARED_OUT(i, size) {
      const double weight = (slopes[i].a + least) * shrink;
      pulls[i] = {weight, weight * column[i] + slopes[i].b * scale};
    }
    crew.sync();
    if constexpr (KIND == smooth) {
      const double stiffness = fmin(strength * scale, 1e12);
      fit_smooth(crew, pulls, column, size, stiffness, bounded, work + 2 * size, work);
      SHARED_OUT(i, size) gain += gain_of(work[i] - column[i], slopes[i]), column[i] = work[i];
    }
    if constexpr (KIND == unimodal) {
      const Flanks plain = fit_unimodal(crew, pulls, size, bounded, work);
      Flanks stretched = {(Pair*)work, plain.rising};
      stretched.fall(crew, size, [&](int i) {
        const double value = column[i] + relaxation * (plain[i] - column[i]);
        return bounded && value < 0 ? 0 : value;
      });
      Pair own = {};
      SHARED_OUT(i, size) {
        own.a += gain_of(plain[i] - column[i], slopes[i]);
        own.b += gain_of(stretched[i] - column[i], slopes[i]);
      }
      total = crew.reduce<Add>(own);
      const bool is_better = 2 * total.b >= relaxation * (2 - relaxation) * total.a;
      SHARED_OUT(i, size) column[i] = is_better ? stretched[i] : plain[i];
      gain += is_better ? own.b : own.a;
      crew.sync();
    }
  }
  // A component at zero keeps its direction, so that the next mode's update can bring it back.
  SHARED_OUT(i, size) {
#pragma unroll 8
    for (int r = 0; r < rank; ++r) scaled[r * rows + i] += TRACE * factor[r * rows + i];
  }
  if (crew.first < size) gains[model * rows + crew.first] = gain;
}

// A block for each model, and some of its warps for each column. It takes the new penalty off the
// gain.
extern "C" __global__ void __launch_bounds__(1024)
penalise(const REAL* __restrict__ factor, const double* __restrict__ weights,
         double* __restrict__ penalties, double* __restrict__ gains, Index size, Index rank,
         double strength) {
  __shared__ double parts[LARGEST_RANK];
  const int warps = blockDim.x / WARP, each = max(warps / int(rank), 1), lane = threadIdx.x % WARP;
  const Index model = blockIdx.x;
  for (int part = threadIdx.x / WARP; part < each * rank; part += warps) {
    const REAL* const column = factor + (model * rank + part / each) * size;
    double sum = 0;
#pragma unroll 8
    for (Index i = part % each * WARP + lane; i < size; i += each * WARP) {
      const double value = column[i], rise = KIND == smooth && i ? value - column[i - 1] : 0;
      sum += KIND == smooth ? rise * rise : abs(value);
    }
    sum = warp_sum(sum);
    if (lane == 0) parts[part] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  double total = 0;
  for (int r = lane; r < rank; r += WARP) {
    double sum = 0;
    for (int part = 0; part < each; ++part) sum += parts[r * each + part];
    const double penalty = strength * (KIND == smooth ? sum : sum * sum / size);
    penalties[model * rank + r] = penalty;
    total += penalty * weights[model * rank + r] * weights[model * rank + r];
  }
  total = warp_sum(total);
  if (lane == 0) gains[model] -= total;
}
