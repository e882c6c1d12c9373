// Weighted unimodal regression by a whole block: the best pair of isotonic fits around a peak.
//
// Plot the running sum of the rows' moments against that of their weights. The isotonic fit of the
// first i rows has the slopes of the lower convex hull of the points 0 to i. So all that is needed
// is each point's `link`, the vertex before it on that hull. Pooling finds them one after another.
// Here the hulls of neighbouring runs of points are merged instead, in log2(size) rounds.
//
// The rising side has the points from 0 to size. The falling side is its mirror image, and has the
// next size + 1.

struct Points {
  const double *weights, *moments;

  // Whether the rows from a to b have a lower mean than those from c to d.
  __device__ bool is_lower(int a, int b, int c, int d) const {
    return (moments[b] - moments[a]) * (weights[d] - weights[c]) <
           (moments[d] - moments[c]) * (weights[b] - weights[a]);
  }

  __device__ double level(int a, int b, bool bounded) const {
    const double mean = (moments[b] - moments[a]) / (weights[b] - weights[a]);
    return bounded ? fmax(mean, 0.0) : mean;
  }
};

// A side has `count` points. `planes` has room for four numbers for each point of both.
__device__ void find_links(Points points, int count, int* link, int* planes) {
  // A run's hull is listed from the run's first point on, and `place` is where a point is in it.
  int *const hull = planes, *const place = hull + 2 * count;
  int *const bridge = place + 2 * count, *const shift = bridge + 2 * count;
  SHARED_OUT(i, 2 * count) link[i] = hull[i] = bridge[i] = i, place[i] = 0;
  for (int run = 1; run < count; run *= 2) {
    __syncthreads();
    // Each point of a right run finds its tangent to the hull of the left one.
    SHARED_OUT(i, 2 * count) {
      const int own = i < count ? i : i - count, middle = i - (own & (run - 1));
      if (!(own & run)) continue;
      const int* const left = hull + middle - run;
      int low = 0;
      for (int high = place[middle - 1]; low < high;) {
        const int probe = (low + high + 1) / 2, vertex = left[probe];
        if (points.is_lower(left[probe - 1], vertex, vertex, i)) low = probe;
        else high = probe - 1;
      }
      if (i > middle && points.is_lower(left[low], i, link[i], i)) continue;
      link[i] = left[low];
      if (place[i] >= 0) shift[i] = low + 1 - place[i], atomicMax(bridge + middle, i);
    }
    __syncthreads();
    // The last vertex on the right that now links to the left is the bridge between the hulls.
    SHARED_OUT(i, 2 * count) {
      const int own = i < count ? i : i - count, offset = own & (2 * run - 1);
      if (own - offset + run >= count || place[i] < 0) continue;
      const int end = bridge[i - offset + run];
      if (i > link[end] && i < end) place[i] = -1;
      else if (i >= end) hull[i - offset + (place[i] += shift[end])] = i;
    }
  }
  __syncthreads();
}

template <typename Row>
__device__ void fit_unimodal(Row row, int size, bool bounded, double* work, double* out) {
  const int count = size + 1;
  double *const weights = work, *const moments = work + 2 * count, *const spare = work + 5 * count;
  int* const link = (int*)(work + 4 * count);
  SHARED_OUT(i, size) {
    const Pull pull = row(i);
    weights[i + 1] = pull.weight, moments[i + 1] = pull.moment;
  }
  if (threadIdx.x == 0) weights[0] = moments[0] = 0;
  block_scan(weights, count, Add{}, 0);
  block_scan(moments, count, Add{}, 0);
  SHARED_OUT(i, count) weights[count + i] = -weights[size - i], moments[count + i] = -moments[size - i];
  const Points points = {weights, moments};
  find_links(points, count, link, (int*)spare);

  // What each prefix's fit gains is a sum along its links. Each round doubles the links summed.
  double *gains = spare, *next_gains = spare + 2 * count;
  int *jumps = (int*)(spare + 4 * count), *next_jumps = jumps + 2 * count;
  SHARED_OUT(i, 2 * count) {
    const int start = jumps[i] = link[i];
    gains[i] = start == i ? 0 : points.level(start, i, bounded) * (moments[i] - moments[start]);
  }
  for (int reach = 1; reach < size; reach *= 2) {
    __syncthreads();
    SHARED_OUT(i, 2 * count) next_gains[i] = gains[i] + gains[jumps[i]], next_jumps[i] = jumps[jumps[i]];
    double* const old_gains = gains;
    int* const old_jumps = jumps;
    gains = next_gains, next_gains = old_gains, jumps = next_jumps, next_jumps = old_jumps;
  }
  __syncthreads();

  double loss = 1e308, best = 0;
  SHARED_OUT(i, count) {
    const double own = -gains[i] - gains[count + size - i];
    if (own < loss) loss = own, best = i;
  }
  const bool is_best = loss == block_reduce(loss, Least{}, 1e308);
  const int rising = block_reduce(is_best ? best : size, Least{}, size);

  // A row's value is the least last level of the prefixes from it to the peak. So the result is
  // unimodal whatever the rounding.
  SHARED_OUT(i, size) {
    const int end = i < rising ? rising - i : count + size - i;
    out[i] = points.level(link[end], end, bounded);
  }
  block_scan(out + rising, size - rising, Least{}, 1e308);
  block_scan(out, rising, Least{}, 1e308);
  SHARED_OUT(i, rising / 2) {
    const double value = out[i];
    out[i] = out[rising - 1 - i], out[rising - 1 - i] = value;
  }
  __syncthreads();
}
