// Weighted least squares with a penalty on the squared differences of neighbours, by a crew.
// `rows` has each row's weight, and that weight times its target: its moment.

// Of a symmetric tridiagonal system. It is coupled to the row `gap` before it by -coupling.
struct alignas(16) Equation {
  double diagonal, inverse, coupling, side;
};

// Parallel cyclic reduction. Each round doubles the gap between coupled rows, and weakens the
// couplings, until they are lost in rounding.
__device__ void solve(Crew& crew, Equation* now, Equation* next, int size, double* out) {
  bool is_free = false;
  for (int gap = 1; !crew.all(is_free) && gap < size; gap *= 2) {
    is_free = true;
    SHARED_OUT(i, size) {
      const Equation own = now[i], before = now[max(i - gap, 0)];
      const Equation after = now[min(i + gap, size - 1)];
      const double down = i + gap < size ? after.coupling : 0;
      const double above = own.coupling * before.inverse, below = down * after.inverse;
      const double diagonal = own.diagonal - above * own.coupling - below * down;
      const double coupling = above * before.coupling;
      next[i] = {diagonal, __drcp_rn(diagonal), coupling,
                 own.side + above * before.side + below * after.side};
      is_free &= coupling < 1e-17 * fmin(diagonal, before.diagonal);
    }
    Equation* const done = now;
    now = next, next = done;
  }
  SHARED_OUT(i, size) out[i] = now[i].side * now[i].inverse;
}

// Under a bound, some rows are held at zero: at first those that `guess` suggests. One solve shows
// which to add, and after that the solutions only rise, so rows are only set free. It stops early
// once the step from `guess` has gained more than there seems to be left.
__device__ void fit_smooth(Crew& crew, const Pair* rows, const double* guess, int size,
                           double strength, bool bounded, double* work, double* out) {
  Equation *const system = (Equation*)work, *const spare = system + size;
  int* const held = (int*)(spare + size);
  const auto beside = [&](const double* values, int i) {
    return (i > 0 ? fmax(values[i - 1], 0.0) : 0) + (i + 1 < size ? fmax(values[i + 1], 0.0) : 0);
  };
  const auto diagonal_of = [&](int i) { return rows[i].a + strength * ((i > 0) + (i + 1 < size)); };
  SHARED_OUT(i, size)
    held[i] = bounded && guess[i] == 0 && rows[i].b + strength * beside(guess, i) <= 0;
  for (bool is_first = true;; is_first = false) {
    crew.sync();
    SHARED_OUT(i, size) {
      const double coupling = i > 0 && !held[i] && !held[i - 1] ? strength : 0;
      system[i] = {diagonal_of(i), __drcp_rn(diagonal_of(i)), coupling, held[i] ? 0 : rows[i].b};
    }
    solve(crew, system, spare, size, out);
    if (!bounded) return;
    crew.sync();
    const double compliance = __drcp_rn(1 + sqrt(strength));
    Pair sums = {};  // the rows that change sides, and the gain less what is left
    SHARED_OUT(i, size) {
      const double value = fmax(out[i], 0.0);
      const double rest = rows[i].b + strength * beside(out, i) - diagonal_of(i) * value;
      const double earlier = rows[i].b + strength * beside(guess, i) - diagonal_of(i) * guess[i];
      const bool stays = held[i] ? rest <= 0 : is_first && out[i] < 0;
      sums.a += stays != held[i];
      sums.b += (value - guess[i]) * (rest + earlier);
      sums.b -= value > 0 || rest > 0 ? rest * rest * compliance : 0;
      held[i] = stays;
    }
    sums = crew.reduce<Add>(sums);
    if (sums.a == 0 || sums.b > 0) break;
  }
  SHARED_OUT(i, size) out[i] = fmax(out[i], 0.0);
}
