// A factor's step where each row has its own normal matrix, or a bound. `gather` and `normalise`
// in als_update.cu finish the update. Macros: those of row_step.cuh, REAL, PASSES and TRACE.

#include "../include/common.cuh"
#include "../row_step/row_step.cuh"

static_assert(SPAN <= 2, "a lane has a ridge for its first component, and for its last");

// With no `row_grams`, the normal matrix is the product of the other modes' `grams`.
extern "C" __global__ void __launch_bounds__(THREADS)
by_rows(const REAL* __restrict__ product, const REAL* __restrict__ factor,
        const double* __restrict__ weights, const double* __restrict__ grams,
        const double* __restrict__ row_grams, const double* __restrict__ penalties,
        const double* __restrict__ controls, double* __restrict__ scaled,
        double* __restrict__ gains, Index models, Index size, Index rank, Index gram_count,
        Index modes, Index mode, Index bounded, double ridge) {
  const Place place = place_among(models, size);
  const Index model = place.model;
  const double* const own = normal_of(row_grams, gram_count, rank, place);
  Vector ridges;
  OWNED(a, r) {
    ridges[a] = ridge;
    for (int other = 0; other < (penalties && r < rank ? modes : 0); ++other)
      if (other != mode) ridges[a] += penalties[(other * models + model) * rank + r];
  }
  Row row(rank, [&](int s, int r) {
    double entry = row_grams ? own[s * rank + r] : 1;
    for (int other = 0; other < (row_grams ? 0 : modes); ++other)
      if (other != mode) entry *= grams[((other * models + model) * rank + s) * rank + r];
    return entry + (s != r ? 0 : r < LANES ? ridges[0] : ridges[SPAN - 1]);
  });
  auto cell = [&](int r) { return (model * rank + r) * size + place.row; };
  Vector direction;
  OWNED(a, r) {
    direction[a] = r < rank ? factor[cell(r)] : 0;
    row.values[a] = r < rank ? direction[a] * weights[model * rank + r] : 0;
    row.target[a] = r < rank ? product[cell(r)] : 0;
  }
  const double gain =
      row.step({bounded != 0, controls[2 * model], controls[2 * model + 1], PASSES, 0});
  if (!place.inside) return;
  // A component at zero keeps its direction, so that the next mode's update can bring it back.
  OWNED(a, r) if (r < rank) scaled[cell(r)] = row.values[a] + TRACE * direction[a];
  if (lane() == 0) gains[model * size + place.row] = gain;
}
