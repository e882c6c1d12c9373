// A factor's step under a constraint. See __init__.py for the equations. `gather` and `normalise`
// in als_update.cu finish the update, and then `penalise` takes the new columns' penalties.
//
// Columns must be taken in turn, and most of a unimodal fit is the search for its peak and its
// pools of equal rows. So a launch with SEARCH does that first, for all columns at once, as if the
// others stood still. Then each column only takes the best levels for its pools, if that gains.
//
// Macros: REAL, KIND, SEARCH, SPILT (whether the work planes are in global memory, for several
// blocks), PLANES (their doubles for each row), LARGEST_RANK, LEAST_CURVATURE, TRACE and TINY.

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

// Grid (models or with SEARCH all their columns, blocks). With no `row_grams`, the normal matrix is
// the product of the other modes' `grams`. The gains are those of the least squares, with all of
// the old penalty.
extern "C" __global__ void __launch_bounds__(1024)
step_columns(const REAL* __restrict__ product, const REAL* __restrict__ factor,
             const double* __restrict__ weights, const double* __restrict__ grams,
             const double* __restrict__ row_grams, const double* __restrict__ penalties,
             const double* __restrict__ controls, unsigned* arrivals, Pair* spill, Pool* all_pools,
             double* scaled, double* __restrict__ gains, Index models, Index rows, Index components,
             Index gram_count, Index modes, Index mode, Index bounded, double ridge,
             double strength) {
  extern __shared__ Pair shared[];
  __shared__ double ridges[LARGEST_RANK], old_penalties[LARGEST_RANK];
  const int size = rows, rank = components, first_column = SEARCH ? blockIdx.x % rank : 0;
  const Index model = SEARCH ? blockIdx.x / rank : blockIdx.x;
  product += model * rank * rows, factor += model * rank * rows, scaled += model * rank * rows;
  weights += model * rank, spill += blockIdx.x * (PLANES / 2 * (rows + 1) + 2 * gridDim.y);
  Crew crew(arrivals + blockIdx.x, spill);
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
  ROLLED for (int at = threadIdx.x; at < rank * rank && !row_grams; at += blockDim.x) {
    double entry = 1;
#pragma unroll 4
    for (int m = 0; m < modes; ++m)
      entry *= m == mode ? 1 : grams[(m * models + model) * rank * rank + at];
    normal[at] = entry;
  }
  SHARED_OUT(i, SEARCH ? 0 : size) {
    gains[model * rows + i] = 0;
#pragma unroll 8
    for (int r = 0; r < rank; ++r) scaled[r * rows + i] = factor[r * rows + i] * weights[r];
  }
  __syncthreads();

  double gain = 0;
  const auto cell = [&](int r, int i) {
    return SEARCH ? factor[r * rows + i] * weights[r] : scaled[r * rows + i];
  };
  for (int r = first_column; r < rank; ++r) {
    double* const column = scaled + r * rows;
    const auto slope_of = [&](int i) -> Pair {
      const Index own = model * gram_count + min(Index(i), gram_count - 1);
      const double* const line = (row_grams ? row_grams + own * rank * rank : normal) + r * rank;
      double gradient = product[r * rows + i] - ridges[r] * cell(r, i);
#pragma unroll 8
      for (int s = 0; s < rank; ++s) gradient -= line[s] * cell(s, i);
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
      pulls[i] = {weight, weight * cell(r, i) + slopes[i].b * scale};
    }
    crew.sync();
    if constexpr (KIND == smooth) {
      const double stiffness = fmin(strength * scale, 1e12);
      fit_smooth(crew, pulls, column, size, stiffness, bounded, work + 2 * size, work);
      SHARED_OUT(i, size) gain += gain_of(work[i] - column[i], slopes[i]), column[i] = work[i];
    }
    if constexpr (KIND == unimodal) {
      Pool* const pools = all_pools + (model * rank + r) * (rows + 1);
      Pair* const sums = (Pair*)work;
      if constexpr (SEARCH)
        return list_pools(crew, fit_unimodal(crew, pulls, size, bounded, work), size, sums, pools);
      Flanks moved = {pulls, pools[size].first};
      double* const steps = work + 2 * (size + 1);
      running_sums(crew, pulls, size, sums);
      SHARED_OUT(i, size)
        steps[i] = level_between(sums[pools[i].first], sums[pools[i].stop], bounded) - column[i];
      crew.sync();
      for (double stretch = relaxation;; stretch = 1) {
        moved.fall(crew, size, [&](int i) {
          const double value = column[i] + stretch * steps[i];
          return bounded && value < 0 ? 0 : value;
        });
        Pair own = {};
        SHARED_OUT(i, size) {
          own.a += gain_of(steps[i], slopes[i]);
          own.b += gain_of(moved[i] - column[i], slopes[i]);
        }
        total = crew.reduce<Add>(own);
        if (total.b > 0 && (stretch == 1 || 2 * total.b >= stretch * (2 - stretch) * total.a)) {
          SHARED_OUT(i, size) column[i] = moved[i];
          gain += own.b;
          break;
        }
        if (stretch == 1) break;
      }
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
