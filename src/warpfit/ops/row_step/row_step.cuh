// One row's least-squares step, in float64, by a team of LANES neighbouring lanes. It follows
// reference.py. Each lane owns SPAN components, and their columns of the normal matrix, which lies
// in dynamic shared memory. Every lane of a warp must make every call.
//
// Macros: LANES, SPAN, THREADS, TINY.

using Vector = double[SPAN];

constexpr int PITCH = LANES * SPAN;

// Over this lane's components, and over all of them: the k-th is the b-th of lane `owner`.
#define OWNED(a, r) _Pragma("unroll") for (int a = 0, r = lane(); a < SPAN; ++a, r += LANES)
#define COMPONENTS(b, owner, k)                    \
  _Pragma("unroll") for (int b = 0; b < SPAN; ++b) \
    for (int owner = 0, k = b * LANES; owner < LANES && k < rank; ++owner, ++k)

__device__ int lane() { return threadIdx.x % LANES; }
__device__ double from_lane(int owner, double value) {
  return __shfl_sync(FULL_MASK, value, owner, LANES);
}

__device__ double team_sum(double value) { return warp_sum(value, LANES); }

// A team past the last row repeats that row, and must write nothing.
struct Place {
  Index model, row;
  bool inside;
};

__device__ Place place_among(Index models, Index rows) {
  const Index team = (Index(blockIdx.x) * THREADS + threadIdx.x) / LANES;
  const Index number = min(team, models * rows - 1);
  return {number / rows, number % rows, team == number};
}

struct StepSettings {
  bool bounded;
  double relaxation, damping;
  int passes;
  double settled;
};

class Row {
  const int rank;
  double* normal;
  Vector diagonal;

 public:
  // The caller sets these two, with zeros beyond the rank. `step` moves the values.
  Vector target, values;
  Vector gradient;  // from before the step

  // `entry(s, r)` gives the normal matrix.
  template <typename Entry>
  __device__ Row(int rank, Entry entry) : rank(rank) {
    extern __shared__ double normals[];
    normal = normals + threadIdx.x / LANES * rank * PITCH;
    OWNED(a, r) {
#pragma unroll 4
      for (int s = 0; s < rank; ++s) {
        const double value = entry(s, min(r, rank - 1));  // loads with no branch overlap
        normal[s * PITCH + r] = r < rank ? value : 0;
      }
      diagonal[a] = r < rank ? abs(normal[r * PITCH + r]) : 0;
    }
  }

  // Returns the gain.
  __device__ double step(const StepSettings& settings) {
    double trace = 0;
    OWNED(a, r) gradient[a] = target[a], trace += diagonal[a];
    subtract_product(gradient, values);
    const double shift = settings.damping * team_sum(trace) / rank + TINY;
    return settings.bounded ? descend(settings, shift) : solve(settings.relaxation, shift);
  }

 private:
  __device__ void subtract_product(Vector& sums, const Vector& vector) const {
    COMPONENTS(b, owner, k) {
      const double entry = from_lane(owner, vector[b]);
      OWNED(a, r) sums[a] -= normal[k * PITCH + r] * entry;
    }
  }

  // Gaussian elimination in place. A positive definite matrix needs no pivoting.
  __device__ double solve(double relaxation, double shift) {
    Vector side, inverse = {};
    OWNED(a, r) {
      side[a] = gradient[a];
      if (r < rank) normal[r * PITCH + r] = diagonal[a] + shift;
    }
    COMPONENTS(b, owner, k) {
      __syncwarp();  // the pivot's column is final
      const double reciprocal = __drcp_rn(normal[k * PITCH + k]), known = from_lane(owner, side[b]);
      if (lane() == owner) inverse[b] = reciprocal;
      OWNED(a, r) if (r > k && r < rank) {
        const double factor = normal[k * PITCH + r] * reciprocal;
        side[a] -= factor * known;
        // Four at a time, since the compiler may not move a load above a store.
        for (int first = k + 1; first < rank; first += 4) {
          double entries[4];
          UNROLLED(i, 4) {
            const double* const line = normal + min(first + i, rank - 1) * PITCH;
            entries[i] = line[r] - factor * line[k];
          }
          UNROLLED(i, 4)
            if (first + i < rank) normal[(first + i) * PITCH + r] = entries[i];
        }
      }
    }
#pragma unroll
    for (int b = SPAN - 1; b >= 0; --b) {
      for (int k = min(rank, (b + 1) * LANES) - 1; k >= b * LANES; --k) {
        const double solved = from_lane(k % LANES, side[b] * inverse[b]);
        OWNED(a, r) if (r < k) side[a] -= normal[k * PITCH + r] * solved;
      }
    }
    double gain = 0;
    OWNED(a, r) {
      const double move = relaxation * side[a] * inverse[a];
      gain += move * (gradient[a] * (2 - relaxation) + move * shift);
      values[a] += move;
    }
    return team_sum(gain);
  }

  // Coordinate descent, stretched if the bound does not spoil that.
  __device__ double descend(const StepSettings& settings, double shift) {
    Vector move, rest, inverse;
    double size = 0;
    OWNED(a, r) size += abs(target[a]);
    const bool empty = team_sum(size) == 0;  // a slice of zeros, whose row is exactly zero
    OWNED(a, r) {
      move[a] = empty ? -values[a] : 0;
      rest[a] = empty ? 0 : gradient[a];
      inverse[a] = __drcp_rn(diagonal[a] + shift);
    }
    for (int pass = 0; pass < settings.passes; ++pass) {
      double latest = 0, whole = 0;
      COMPONENTS(b, owner, k) {
        const double wanted = move[b] + rest[b] * inverse[b];
        const double moved = wanted > -values[b] ? wanted : -values[b];
        const double change = from_lane(owner, moved - move[b]);
        if (lane() == owner) move[b] = moved;
        latest += change * change;
        OWNED(a, r) rest[a] -= normal[k * PITCH + r] * change;
      }
      if (settings.settled > 0) {
        OWNED(a, r) whole += move[a] * move[a];
        // A row that has settled stands still, so that its neighbours do not change its result.
        const bool settled = latest <= settings.settled * team_sum(whole);
        OWNED(a, r) if (settled) inverse[a] = 0;
        if (__all_sync(FULL_MASK, settled)) break;
      }
    }

    Vector stretched, beyond;
    OWNED(a, r)
      stretched[a] = max(settings.relaxation * move[a], -values[a]), beyond[a] = gradient[a];
    subtract_product(beyond, stretched);
    double plain = 0, other = 0;
    OWNED(a, r) {
      plain += move[a] * (gradient[a] + rest[a]);
      other += stretched[a] * (gradient[a] + beyond[a]);
    }
    plain = team_sum(plain), other = team_sum(other);
    const bool better = 2 * other >= settings.relaxation * (2 - settings.relaxation) * plain;
    OWNED(a, r) values[a] += better ? stretched[a] : move[a];
    return better ? other : plain;
  }
};

// One row's matrix in `normals (models, count, rank, rank)`, where `count` is 1 if rows share it.
__device__ const double* normal_of(const double* normals, Index count, int rank, Place place) {
  return normals + (place.model * count + min(place.row, count - 1)) * rank * rank;
}
