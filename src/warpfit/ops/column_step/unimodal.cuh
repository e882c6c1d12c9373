// Weighted unimodal regression by a crew: the best pair of isotonic fits around a peak.
//
// Plot the running sum of the rows' moments against that of their weights. The isotonic fit of the
// first i rows has the slopes of the lower convex hull of the points 0 to i. So all that is needed
// is each point's `link`, the vertex before it on that hull. Pooling finds them one after another.
// Here the hulls of neighbouring runs of points are merged instead, in log2(size) rounds.
//
// The rising side has the points from 0 to size. The falling side is its mirror image, and has the
// next size + 1.

// Whether the line from p to q is less steep than that from r to s.
__device__ bool is_flatter(Pair p, Pair q, Pair r, Pair s) {
  return (q.b - p.b) * (s.a - r.a) < (s.b - r.b) * (q.a - p.a);
}

// The points from 0 to `size`. `rows` has each row's weight and moment.
__device__ void running_sums(Crew& crew, const Pair* rows, int size, Pair* points) {
  if (crew.first == 0) points[0] = {};
  crew.scan<Add>([&](int i) { return rows[i]; }, size, points + 1);
}

// The best value for all the rows between two points.
__device__ double level_between(Pair p, Pair q, bool bounded) {
  const double mean = (q.b - p.b) * __drcp_rn(q.a - p.a);
  return bounded && mean < 0 ? 0 : mean;
}

// A side has `count` points. `planes` has room for four numbers for each point of both.
__device__ void find_links(Crew& crew, const Pair* points, int count, int* link, int* planes) {
  // A run's hull is listed from the run's first point on, and `place` is where a point went in it.
  int *const hull = planes, *const place = hull + 2 * count;
  int *const bridge = place + 2 * count, *const shift = bridge + 2 * count;
  const int half = count / 2, padded = (count + WARP - 1) / WARP * WARP, lane = threadIdx.x % WARP;
  crew.sync();
  // The first runs are a warp long, and each point tries all before it.
  SHARED_OUT(item, 2 * padded) {
    const int own = item < padded ? item : item - padded, side = item < padded ? 0 : count;
    const int first = side + own - lane, i = side + min(own, count - 1);
    const Pair point = points[i];
    Pair steepest = {1, -1e300};
    int found = first;
#pragma unroll 4
    for (int j = i - 1; j >= first; --j) {
      const Pair line = {point.a - points[j].a, point.b - points[j].b};
      if (line.b * steepest.a >= steepest.b * line.a) steepest = line, found = j;
    }
    // A vertex is a point that no later one's link passes over.
    const LaneMask passed = lanes_below(i - first) & ~lanes_below(found - first) << 1;
    const LaneMask vertices = ~__reduce_or_sync(FULL_MASK, passed);
    if (own >= count) continue;
    link[i] = found, bridge[i] = i;
    place[i] = vertices >> lane & 1 ? count_lanes(vertices & lanes_below(lane)) : -1;
    if (place[i] >= 0) hull[first + place[i]] = i;
  }
  for (int run = WARP; run < count; run *= 2) {
    // Only the points of each right run have work. This gives one, or -1, and that run's bounds.
    const auto point_of = [&](int item, int& middle, int& last) {
      const int side = item < half ? 0 : count, number = item < half ? item : item - half;
      middle = side + 2 * (number & -run) + run, last = min(middle + run, side + count) - 1;
      return middle + (number & (run - 1)) <= last ? middle + (number & (run - 1)) : -1;
    };
    int middle, last;
    crew.sync();
    // Each finds its tangent to the hull of the left run.
    SHARED_OUT(item, 2 * half) {
      const int i = point_of(item, middle, last);
      if (i < 0) continue;
      const int *const left = hull + middle - run, own = place[i];
      const Pair point = points[i], linked = points[link[i]];
      const bool is_vertex = own >= 0 && own <= place[last] && hull[middle + own] == i;
      int low = 0;
      for (int high = place[middle - 1]; low < high;) {
        const int probe = (low + high + 1) / 2;
        const Pair vertex = points[left[probe]];
        if (is_flatter(points[left[probe - 1]], vertex, vertex, point)) low = probe;
        else high = probe - 1;
      }
      if (!is_vertex) place[i] = -1;
      if (i > middle && is_flatter(points[left[low]], point, linked, point)) continue;
      link[i] = left[low];
      if (is_vertex) shift[i] = low + 1 - own, atomicMax(bridge + middle, i);
    }
    crew.sync();
    // The last vertex that now links to the left is the bridge between the two hulls.
    SHARED_OUT(item, 2 * half) {
      const int i = point_of(item, middle, last);
      if (i < 0 || place[i] < 0 || i < bridge[middle]) continue;
      hull[middle - run + (place[i] += shift[bridge[middle]])] = i;
    }
  }
  crew.sync();
}

// A column, as its two flanks from the peak outwards.
struct Flanks {
  Pair* values;
  int rising;  // rows

  __device__ double operator[](int i) const {
    return i < rising ? values[rising - 1 - i].a : values[i - rising].b;
  }

  // The least `value(row)` between each row and the peak, which is unimodal whatever the rounding.
  template <typename Value>
  __device__ void fall(Crew& crew, int size, Value value) {
    const auto both = [&](int j) -> Pair {
      return {j < rising ? value(rising - 1 - j) : 0, rising + j < size ? value(rising + j) : 0};
    };
    crew.scan<Least>(both, max(rising, size - rising), values);
  }
};

// The result takes the place of `rows`.
__device__ Flanks fit_unimodal(Crew& crew, Pair* rows, int size, bool bounded, double* work) {
  const int count = size + 1;
  Pair* const points = (Pair*)work;
  double* const spare = work + 4 * count;
  int* const link = (int*)(work + 10 * count);
  running_sums(crew, rows, size, points);
  SHARED_OUT(i, count) points[count + i] = {-points[size - i].a, -points[size - i].b};
  find_links(crew, points, count, link, (int*)spare);
  const auto level = [&](int i) { return level_between(points[link[i]], points[i], bounded); };

  // What each prefix's fit gains is a sum along its links. Each round trebles the links summed.
  double *gains = spare, *next_gains = spare + 2 * count;
  int *jumps = (int*)(spare + 4 * count), *next_jumps = jumps + 2 * count;
  SHARED_OUT(i, 2 * count) {
    const int start = jumps[i] = link[i];
    gains[i] = start == i ? 0 : level(i) * (points[i].b - points[start].b);
  }
  for (Index reach = 1; reach < size; reach *= 3) {
    crew.sync();
    SHARED_OUT(i, count) {
      double sums[2];
      int ends[2];
      UNROLLED(side, 2) {
        const int own = side * count + i, near = jumps[own], far = jumps[near];
        sums[side] = gains[own] + gains[near] + gains[far], ends[side] = jumps[far];
      }
      UNROLLED(side, 2)
        next_gains[side * count + i] = sums[side], next_jumps[side * count + i] = ends[side];
    }
    double* const old_gains = gains;
    int* const old_jumps = jumps;
    gains = next_gains, next_gains = old_gains, jumps = next_jumps, next_jumps = old_jumps;
  }
  crew.sync();

  Pair best = {First::NEUTRAL, 0};
  SHARED_OUT(i, count)  // fmin drops a NaN, which has no place in the order
    best = First{}(best, {fmin(-gains[i] - gains[count + size - i], 0.0), double(i)});
  // A row's value is the least last level of the prefixes from it to the peak.
  Flanks fit = {rows, int(crew.reduce<First>(best).b)};
  fit.fall(crew, size, [&](int i) { return level(i < fit.rising ? i + 1 : count + size - i); });
  return fit;
}

// A run of rows with one value.
struct alignas(8) Pool {
  int first, stop;
};

// Each row's pool, and after those one whose `first` is the number of rows that rise.
__device__ void list_pools(Crew& crew, Flanks fit, int size, Pair* ends, Pool* pools) {
  const auto nearest_ends = [&](int j) -> Pair {  // from the first row on, and from the last back
    const int back = size - 1 - j;
    return {j > 0 && fit[j - 1] != fit[j] ? -double(j) : 0,
            j > 0 && fit[back] != fit[back + 1] ? back + 1.0 : size};
  };
  crew.scan<Least>(nearest_ends, size, ends);
  SHARED_OUT(i, size) pools[i] = {int(-ends[i].a), int(ends[size - 1 - i].b)};
  if (crew.first == 0) pools[size] = {fit.rising, 0};
}
