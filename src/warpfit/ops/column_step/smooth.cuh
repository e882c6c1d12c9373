// Weighted least squares with a penalty on the squared differences of neighbours, by a whole block.

// What a row asks of a fit: its weight, and that weight times its target.
struct Pull {
  double weight, moment;
};

// A symmetric tridiagonal system. Row i is coupled to the row `gap` before it by -coupling[i].
struct Tridiagonal {
  double *diagonal, *coupling, *side;
};

// Parallel cyclic reduction. Each round doubles the gap between coupled rows, until none are left.
__device__ void solve(Tridiagonal now, Tridiagonal next, int size, double* out) {
  for (int gap = 1; gap < size; gap *= 2) {
    __syncthreads();
    SHARED_OUT(i, size) {
      const int before = max(i - gap, 0), after = min(i + gap, size - 1);
      const double up = now.coupling[i], down = i + gap < size ? now.coupling[after] : 0;
      const double above = up * __drcp_rn(now.diagonal[before]);
      const double below = down * __drcp_rn(now.diagonal[after]);
      next.diagonal[i] = now.diagonal[i] - above * up - below * down;
      next.side[i] = now.side[i] + above * now.side[before] + below * now.side[after];
      next.coupling[i] = above * now.coupling[before];
    }
    const Tridiagonal done = now;
    now = next, next = done;
  }
  SHARED_OUT(i, size) out[i] = now.side[i] / now.diagonal[i];
  __syncthreads();
}

// Under a bound, some rows are held at zero: at first those that are zero in `guess`. One solve
// shows which to add. After that the solutions only rise, so rows are only ever set free.
template <typename Row>
__device__ void fit_smooth(Row row, const double* guess, int size, double strength, bool bounded,
                           double* work, double* out) {
  const Tridiagonal system = {work, work + size, work + 2 * size};
  const Tridiagonal spare = {work + 3 * size, work + 4 * size, work + 5 * size};
  int* const held = (int*)(work + 6 * size);
  SHARED_OUT(i, size) held[i] = bounded && guess[i] == 0 && row(i).moment <= 0;
  __syncthreads();
  for (bool is_first = true;; is_first = false) {
    SHARED_OUT(i, size) {
      const Pull pull = row(i);
      system.diagonal[i] = pull.weight + strength * ((i > 0) + (i + 1 < size));
      system.coupling[i] = i > 0 && !held[i] && !held[i - 1] ? strength : 0;
      system.side[i] = held[i] ? 0 : pull.moment;
    }
    solve(system, spare, size, out);
    if (!bounded) return;
    bool is_settled = true;
    SHARED_OUT(i, size) {
      const double beside = (i > 0 ? out[i - 1] : 0) + (i + 1 < size ? out[i + 1] : 0);
      const bool stays = held[i] ? row(i).moment + strength * beside <= 0 : is_first && out[i] < 0;
      is_settled &= stays == held[i];
      held[i] = stays;
    }
    if (__syncthreads_and(is_settled)) break;
  }
  SHARED_OUT(i, size) out[i] = fmax(out[i], 0.0);
}
