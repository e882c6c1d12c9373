// What a pass makes of a tile's sums. A thread takes four neighbouring cells at a time.

// The `i`-th four cells of a tile.
struct Place {
  int row, column, offset;
  int count;  // of the row's cells from here on; none if the row is outside

  Place() = default;
  __device__ Place(const Pass& pass, const Tile& tile, int i) {
    const int down = 4 * i >> tile.log_columns, across = 4 * i & tile.columns() - 1;
    row = tile.first_row + down, column = tile.first_column + across;
    offset = min(down, tile.rows - 1) * (tile.columns() + 8) + across;
    count = down < tile.rows && row < pass.rows ? pass.columns - column : 0;
  }

  __device__ unsigned cell(const Pass& pass) const { return unsigned(row) * pass.columns + column; }

  __device__ Quad sums(const Tile& tile, const REAL* scratch) const {
    const int gap = tile.rows * (tile.columns() + 8);
    auto part = [&](int i) { return (const Quad&)scratch[offset + i * gap]; };
    Quad total = part(0);
    auto add = [&](const Quad& terms) { UNROLLED(j, 4) total.at[j] += terms.at[j]; };
    if (tile.parts > 1) add(part(1));
    if (tile.parts > 2) UNROLLED(i, WARPS - 2) add(part(i + 2));
    return total;
  }

  __device__ Quad read(const Matrix& matrix, Index shift = 0) const {
    return count > 0 ? *(const Quad*)(matrix.at(row, column) + shift) : Quad{};
  }

  __device__ void write(const Matrix& matrix, const Quad& values, Index shift = 0) const {
    REAL* const cells = matrix.at(row, column) + shift;
    if (count >= 4) *(Quad*)cells = values;
    else UNROLLED(i, 3) if (i < count) cells[i] = values.at[i];
  }
};

__device__ void activate(const Pass& pass, const Tile& tile, const REAL* scratch, const Step& step,
                         const Sample* batch) {
  const Source source(pass, step.key);
  for (int i = threadIdx.x; i < tile.quads(); i += THREADS) {
    const Place place(pass, tile, i);
    if (place.count <= 0) continue;
    const double own_share = pass.other.cells ? batch[place.row].share : 0;
    Quad units = place.sums(tile, scratch);
    apply(pass.function, units.at);
    Quad noisy = units;
    source.add_to(noisy.at, place.cell(pass));
    place.write(pass.out, noisy);
    if (!pass.other.cells) continue;
    const REAL share = pass.factor * REAL(own_share);
    UNROLLED(j, 4) units.at[j] *= share;
    place.write(pass.other, units);
    if (place.column == 0) *pass.other.at(place.row, pass.columns) = share;
  }
}

__device__ void differentiate(const Pass& pass, const Tile& tile, const REAL* scratch,
                              const Step& step) {
  const Source source(pass, step.key);
  const Derivative derivative(pass);
  auto units_at = [&](int i) { return Place(pass, tile, i).read(pass.other); };
  Quad coming[2] = {units_at(threadIdx.x), units_at(threadIdx.x + THREADS)};
  for (int i = threadIdx.x; i < tile.quads(); i += THREADS) {
    const Place place(pass, tile, i);
    Quad deltas = place.sums(tile, scratch);
    source.add_to(deltas.at, place.cell(pass));
    UNROLLED(j, 4) deltas.at[j] *= derivative.at(coming[0].at[j]);
    coming[0] = coming[1], coming[1] = units_at(i + 2 * THREADS);
    place.write(pass.out, deltas);
  }
}

// Returns the loss. A softmax's rows lie within the tile, and so within a warp.
__device__ REAL compare(const Pass& pass, const Tile& tile, const REAL* scratch,
                        const Sample* batch) {
  REAL loss = 0;
  for (int i = threadIdx.x; i < tile.quads(); i += THREADS) {
    const Place place(pass, tile, i);
    const Quad targets = place.read(pass.other);
    const double share = place.count > 0 ? batch[place.row].share : 0;
    Quad scores = place.sums(tile, scratch), losses;
    if (pass.function == SOFTMAX) {
      REAL peak = LOWEST, total = 0;
      UNROLLED(j, 4) peak = fmax(peak, j < place.count ? scores.at[j] : LOWEST);
      peak = warp_max(peak, tile.columns() / 4);
      UNROLLED(j, 4) total += j < place.count ? exp(scores.at[j] - peak) : 0;
      const Normaliser softmax = {peak, log(warp_sum(total, tile.columns() / 4))};
      UNROLLED(j, 4) scores.at[j] = softmax.from(scores.at[j]);
    }
    subtract_targets(pass.function, scores.at, targets.at, losses.at);
    UNROLLED(j, 4) {
      scores.at[j] *= REAL(share);
      loss += j < place.count ? REAL(share) * losses.at[j] : 0;
    }
    place.write(pass.out, scores);
  }
  return loss * pass.factor;
}

// Returns the penalty. The loads for AT_ONCE places are in flight together.
template <int AT_ONCE>
__device__ REAL update(const Pass& pass, const Tile& tile, const REAL* scratch, const Step& step) {
  const Optimiser optimiser(pass, step);
  const int biases = !(SPARSE && pass.sparse_rows);  // columns of them; transposed, they are a row
  REAL squares = 0;
  for (int first = threadIdx.x; first < tile.quads(); first += AT_ONCE * THREADS) {
    Place places[AT_ONCE];
    Cells cells[AT_ONCE];
    UNROLLED(i, AT_ONCE) {
      places[i] = Place(pass, tile, first + i * THREADS);
      cells[i].weights = places[i].read(pass.out);
      UNROLLED(m, MOMENTS) cells[i].moments[m] = places[i].read(pass.other, m * pass.moment_stride);
    }
    UNROLLED(i, AT_ONCE) {
      const Place& place = places[i];
      const int decaying = place.row < pass.option ? place.count - biases : 0;
      squares += optimiser.move(cells[i], place.sums(tile, scratch), decaying);
    }
    UNROLLED(i, AT_ONCE) {
      places[i].write(pass.out, cells[i].weights);
      UNROLLED(m, MOMENTS) places[i].write(pass.other, cells[i].moments[m], m * pass.moment_stride);
    }
  }
  return optimiser.penalty(squares);
}
