// `row_step` for matrices and rows that are given as they are.

#include "../include/common.cuh"
#include "row_step.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
row_step(const double* __restrict__ normals, const double* __restrict__ targets,
         const double* __restrict__ current, double* __restrict__ moved, double* __restrict__ gains,
         Index models, Index rows, Index rank, Index normal_count, Index bounded, Index passes,
         double relaxation, double damping, double settled) {
  const Place place = place_among(models, rows);
  const Index number = place.model * rows + place.row;
  const double* const normal = normal_of(normals, normal_count, rank, place);
  Row row(rank, [&](int s, int r) { return normal[s * rank + r]; });
  OWNED(a, r) {
    row.target[a] = r < rank ? targets[number * rank + r] : 0;
    row.values[a] = r < rank ? current[number * rank + r] : 0;
  }
  const double gain = row.step({bounded != 0, relaxation, damping, int(passes), settled});
  if (!place.inside) return;
  OWNED(a, r) if (r < rank) moved[number * rank + r] = row.values[a];
  if (lane() == 0) gains[number] = gain;
}
