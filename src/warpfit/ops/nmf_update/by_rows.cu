// Coordinate descent where each row has its own normal matrix. It follows `descend` in
// reference.py. Macros: those of row_step.cuh, REAL and DEAD.

#include "../include/common.cuh"
#include "../row_step/row_step.cuh"

// `products` and `row_grams` are of the other factor's units, whose lengths `other_gram` gives.
// `wide` takes the new values too, and `norms` is (models, 2, size).
extern "C" __global__ void __launch_bounds__(THREADS)
by_rows(REAL* __restrict__ values, const REAL* __restrict__ products,
        const double* __restrict__ other_gram, const double* __restrict__ row_grams,
        double* __restrict__ wide, double* __restrict__ norms, Index models, Index size,
        Index rank, Index gram_count, Index passes, double scale, double l1, double l2,
        double relaxation) {
  const Place place = place_among(models, size);
  const Index model = place.model;
  auto cell = [&](int r) { return (model * rank + r) * size + place.row; };
  auto square = [&](int r) { return other_gram[(model * rank + r) * rank + r]; };

  __shared__ double all_lengths[THREADS / LANES][PITCH];
  double* const lengths = all_lengths[threadIdx.x / LANES];
  OWNED(a, r) lengths[r] = r < rank && square(r) > DEAD ? sqrt(square(r)) : 0;
  __syncwarp();
  const double* const own = normal_of(row_grams, gram_count, rank, place);
  Row row(rank, [&](int s, int r) {
    return own[s * int(rank) + r] * lengths[s] * lengths[r] + (s == r ? l2 : 0);
  });

  Vector before;
  double targets = 0, free = 0;
  OWNED(a, r) {
    const double target = r < rank ? products[cell(r)] * lengths[r] * scale : 0;
    targets += target;
    row.target[a] = r < rank ? target - l1 : 0;
    row.values[a] = before[a] = r < rank ? values[cell(r)] : 0;
  }
  row.step({true, relaxation, 0, int(passes), 0});
  OWNED(a, r) if (r < rank && place.inside) {
    // A component whose partner is zero stays as it is, so that the partner can return.
    const bool alive = lengths[r] * lengths[r] + l2 > DEAD;
    if (alive) free += before[a] > 0 ? abs(row.gradient[a]) : max(row.gradient[a], 0.0);
    const REAL value = !alive ? before[a] : row.target[a] > 0 ? row.values[a] : 0;
    wide[cell(r)] = values[cell(r)] = value;
  }
  free = team_sum(free), targets = team_sum(targets);
  if (place.inside && lane() < 2)
    norms[(2 * model + lane()) * size + place.row] = lane() ? targets : free;
}
