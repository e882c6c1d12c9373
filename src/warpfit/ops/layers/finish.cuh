// What a pass makes of a tile's sums. A thread takes four neighbouring cells at a time.

struct Place {
  int row, column;
  int count;  // of the row's cells from here on; none if the row is outside
  Quad sums;
};

// The tile's `i`-th four cells.
__device__ Place locate(const Pass& pass, const Tile& tile, const REAL* sums, int i) {
  const int row = 4 * i >> __ffs(tile.columns) - 1, column = 4 * i & tile.columns - 1;
  Place place = {tile.first_row + row, tile.first_column + column};
  if (row >= tile.rows || place.row >= pass.rows) return place;
  place.count = pass.columns - place.column;
  sums += row * (tile.columns + 8) + column;
  UNROLLED(part, WARPS) {
    if (part == tile.parts) break;
    const Quad terms = (const Quad&)sums[part * tile.rows * (tile.columns + 8)];
    UNROLLED(j, 4) place.sums.at[j] += terms.at[j];
  }
  return place;
}

__device__ Quad read(const REAL* cells, int count) { return count > 0 ? *(const Quad*)cells : Quad{}; }

__device__ void write(REAL* cells, const Quad& values, int count) {
  if (count >= 4) *(Quad*)cells = values;
  else UNROLLED(i, 3) if (i < count) cells[i] = values.at[i];
}

__device__ void activate(const Pass pass, const Tile& tile, const REAL* sums, const Step& step,
                         const Sample* batch) {
  const Source source(pass, step.key);
  for (int i = threadIdx.x; i < tile.rows * tile.columns / 4; i += THREADS) {
    auto [row, column, count, units] = locate(pass, tile, sums, i);
    if (count <= 0) continue;
    const REAL share = pass.other.cells ? pass.factor * REAL(batch[row].share) : 0;
    Quad noisy;
    UNROLLED(j, 4) {
      units.at[j] = activated(pass.function, units.at[j]);
      noisy.at[j] = source.with_noise(units.at[j], unsigned(row) * pass.columns + column + j);
      units.at[j] *= share;
    }
    write(pass.out.at(row, column), noisy, count);
    if (!pass.other.cells) continue;
    write(pass.other.at(row, column), units, count);
    if (column == 0) *pass.other.at(row, pass.columns) = share;
  }
}

__device__ void differentiate(const Pass pass, const Tile& tile, const REAL* sums, const Step& step) {
  const Source source(pass, step.key);
  const REAL kept = quotient(REAL(1), pass.gain);
  for (int i = threadIdx.x; i < tile.rows * tile.columns / 4; i += THREADS) {
    auto [row, column, count, deltas] = locate(pass, tile, sums, i);
    const Quad units = read(pass.other.at(row, column), count);
    UNROLLED(j, 4) {
      deltas.at[j] = source.with_noise(deltas.at[j], unsigned(row) * pass.columns + column + j);
      deltas.at[j] *= slope(pass.function, units.at[j] * kept);
    }
    write(pass.out.at(row, column), deltas, count);
  }
}

// Returns the loss. A softmax's rows lie within the tile, and so within a warp.
__device__ REAL compare(const Pass pass, const Tile& tile, const REAL* sums, const Sample* batch) {
  REAL loss = 0;
  for (int i = threadIdx.x; i < tile.rows * tile.columns / 4; i += THREADS) {
    auto [row, column, count, scores] = locate(pass, tile, sums, i);
    const Quad targets = read(pass.other.at(row, column), count);
    const REAL share = count > 0 ? batch[row].share : 0;
    Normaliser softmax = {};
    if (pass.function == SOFTMAX) {
      REAL peak = LOWEST, total = 0;
      UNROLLED(j, 4) if (j < count) peak = fmax(peak, scores.at[j]);
      peak = peak_over(tile.columns / 4, peak);
      UNROLLED(j, 4) if (j < count) total += exp(scores.at[j] - peak);
      softmax = {peak, log(sum_over(tile.columns / 4, total))};
    }
    REAL own = 0;
    UNROLLED(j, 4) if (j < count)
      scores.at[j] = share * residual(pass.function, softmax.from(scores.at[j]), targets.at[j], own);
    write(pass.out.at(row, column), scores, count);
    loss += share * own;
  }
  return loss * pass.factor;
}

// Returns the penalty.
template <int RULE>
__device__ REAL update(const Pass pass, const Tile& tile, const REAL* sums, const Step& step) {
  constexpr int AT_ONCE = WIDE ? 2 : 4;  // their loads are in flight together
  const Optimiser<RULE> optimiser(pass, step);
  REAL squares = 0;
  for (int first = threadIdx.x; first < tile.rows * tile.columns / 4; first += AT_ONCE * THREADS) {
    Place places[AT_ONCE];
    typename Optimiser<RULE>::Cells cells[AT_ONCE];
    UNROLLED(i, AT_ONCE) {
      const auto [row, column, count, _] = places[i] = locate(pass, tile, sums, first + i * THREADS);
      cells[i].weights = read(pass.out.at(row, column), count);
      UNROLLED(m, optimiser.MOMENTS)
        cells[i].moments[m] = read(pass.other.at(row, column) + m * pass.moment_stride, count);
    }
    UNROLLED(i, AT_ONCE) {
      const auto [row, column, count, gradients] = places[i];
      if (count <= 0) continue;
      squares += optimiser.move(cells[i], gradients, row < pass.option ? count - 1 : 0);
      write(pass.out.at(row, column), cells[i].weights, count);
      UNROLLED(m, optimiser.MOMENTS)
        write(pass.other.at(row, column) + m * pass.moment_stride, cells[i].moments[m], count);
    }
  }
  return optimiser.decay ? squares * optimiser.decay / 2 : 0;
}
