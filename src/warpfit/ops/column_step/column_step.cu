// A factor's step under a constraint. See __init__.py for the equations. `gather` and `normalise`
// in als_update.cu finish the update, and then `penalise` takes the new columns' penalties.
//
// Macros: REAL, KIND, SPILT (whether the work planes are in global memory), LARGEST_RANK,
// LEAST_CURVATURE, ROUNDING, TRACE and TINY.

#include "../include/common.cuh"
#include "../include/block.cuh"
#include "smooth.cuh"
#include "unimodal.cuh"

enum Kind { unimodal = 1, sparse, smooth };

// The penalty on the square of a column's sum couples its rows. A bound on it that is exact at the
// present column parts them again: a threshold, and a curvature that is least for large loadings.
__device__ double shrunk(double value, double gradient, double curvature, double relaxation,
                         double sum, double strength, Index size, bool bounded) {
  const double unit = strength / size, share = sum > 0 ? abs(value) / sum : 1.0 / size;
  const double reach = relaxation / (curvature + 2 * unit / (share + 1.0 / size));
  const double wanted = value + gradient * reach, threshold = unit * sum * reach;
  return wanted > threshold ? wanted - threshold
                            : wanted < -threshold && !bounded ? wanted + threshold : 0;
}

// Grid (models, blocks). Only rows that do not depend on each other are shared among blocks. With
// no `row_grams`, the normal matrix is the product of the other modes' `grams`. A row's gain is
// that of the least squares, and the first row's also has all of the old penalty.
extern "C" __global__ void __launch_bounds__(1024)
step_columns(const REAL* __restrict__ product, const REAL* __restrict__ factor,
             const double* __restrict__ weights, const double* __restrict__ grams,
             const double* __restrict__ row_grams, const double* __restrict__ penalties,
             const double* __restrict__ controls, double* spill, double* __restrict__ scaled,
             double* __restrict__ gains, Index size, Index rank, Index gram_count, Index modes,
             Index mode, Index bounded, double ridge, double strength) {
  extern __shared__ double planes[];
  __shared__ double shared_line[LARGEST_RANK];
  const Index model = blockIdx.x, models = gridDim.x;
  const Index first = Index(blockIdx.y) * blockDim.x + threadIdx.x, hop = gridDim.y * blockDim.x;
  product += model * rank * size, factor += model * rank * size, scaled += model * rank * size;
  weights += model * rank, gains += model * size;
  double* const curvatures = SPILT ? spill + model * 14 * (size + 1) : planes;
  double *const gradients = curvatures + size, *const moved = gradients + size;
  double* const work = moved + size;  // 11 (size + 1) doubles
#define OWN_ROWS(i) for (Index i = first; i < size; i += hop)

  OWN_ROWS(i) {
    gains[i] = 0;
#pragma unroll 8
    for (int r = 0; r < rank; ++r) scaled[r * size + i] = factor[r * size + i] * weights[r];
  }
  for (int r = 0; r < rank; ++r) {
    double* const column = scaled + r * size;
    double own_ridge = ridge, own_penalty = 0;
    for (int m = 0; m < (penalties ? modes : 0); ++m)
      (m == mode ? own_penalty : own_ridge) += penalties[(m * models + model) * rank + r];
    const double square = weights[r] * weights[r];
    if (first == 0) gains[0] += square * own_penalty;
    __syncthreads();
    SHARED_OUT(s, row_grams ? 0 : rank) {
      double entry = 1;
      for (int m = 0; m < modes; ++m)
        if (m != mode) entry *= grams[((m * models + model) * rank + r) * rank + s];
      shared_line[s] = entry;
    }
    __syncthreads();

    double relaxation = controls[2 * model], total = 0;
    OWN_ROWS(i) {
      const double* const line =
          row_grams ? row_grams + ((model * gram_count + min(i, gram_count - 1)) * rank + r) * rank
                    : shared_line;
      const double value = column[i], curvature = abs(line[r]) + own_ridge;
      double gradient = product[r * size + i] - own_ridge * value;
#pragma unroll 8
      for (int s = 0; s < rank; ++s) gradient -= line[s] * scaled[s * size + i];
      if constexpr (KIND == sparse) {
        const double sum = sqrt(square * own_penalty * size / strength);
        column[i] = shrunk(value, gradient, curvature, relaxation, sum, strength, size, bounded);
        gains[i] += (column[i] - value) * (2 * gradient - curvature * (column[i] - value));
      } else {
        total += curvatures[i] = curvature, gradients[i] = gradient;
      }
    }
    if constexpr (KIND != sparse) {
      const double mean = row_grams ? block_sum(total) / size : shared_line[r] + own_ridge;
      const double least = LEAST_CURVATURE * mean;
      const auto gain_of = [&](int i) {
        const double step = moved[i] - column[i];
        return step * (2 * gradients[i] - curvatures[i] * step);
      };
      while (true) {
        // Each row's weight in the fit, and that weight times its target. Their mean is near 1.
        const double scale = 1 / (mean + TINY), shrink = scale / relaxation;
        const auto row = [&](int i) -> Pull {
          const double weight = (curvatures[i] + least + TINY) * shrink;
          return {weight, weight * column[i] + gradients[i] * scale};
        };
        if constexpr (KIND == smooth) {
          fit_smooth(row, column, size, fmin(strength * scale, 1e12), bounded, work, moved);
          break;
        }
        if constexpr (KIND == unimodal) fit_unimodal(row, size, bounded, work, moved);
        if (relaxation == 1) break;
        double gain = 0;
        OWN_ROWS(i) gain += gain_of(i);
        if (block_sum(gain) >= -ROUNDING * square) break;
        relaxation = 1;
      }
      OWN_ROWS(i) gains[i] += gain_of(i), column[i] = moved[i];
    }
  }
  // A component at zero keeps its direction, so that the next mode's update can bring it back.
  OWN_ROWS(i) {
#pragma unroll 8
    for (int r = 0; r < rank; ++r) scaled[r * size + i] += TRACE * factor[r * size + i];
  }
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
  double total = 0;
  SHARED_OUT(r, rank) {
    double sum = 0;
    for (int part = 0; part < each; ++part) sum += parts[r * each + part];
    const double penalty = strength * (KIND == smooth ? sum : sum * sum / size);
    penalties[model * rank + r] = penalty;
    total += penalty * weights[model * rank + r] * weights[model * rank + r];
  }
  total = block_sum(total);
  if (threadIdx.x == 0) gains[model] -= total;
}
