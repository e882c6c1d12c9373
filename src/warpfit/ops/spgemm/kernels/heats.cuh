// A team narrows a row down to a few finalists, and ranks them. `at(i)` gives the i-th Contender.

// It takes the place of the line.
template <int SIZE>
struct Board {
  using team = Team<SIZE>;
  static constexpr int HEAT = SIZE / WARP, MOST_FINALISTS = SIZE < 256 ? SIZE : 256;

  Rival listed[MOST_FINALISTS], chosen;
  int finalists;

  // The board's rivals are dealt out to the team. The fewer, the more threads each gets.
  static __device__ int log_of(int rivals) { return 32 - __clz(max(rivals, WARP) - 1); }
  static __device__ int threads_each(int rivals) { return SIZE >> log_of(rivals); }
  static __device__ int dealt(int rivals) { return (team::rank() << log_of(rivals)) / SIZE; }

  // How many on the board pass a test against this thread's.
  template <class Test>
  __device__ int count_rivals(int rivals, Test passes) const {
    const int threads = threads_each(rivals);
    if ((team::rank() & -WARP) >= rivals * threads) return 0;
    int count = 0;
    if (dealt(rivals) < rivals) {
      const Rival own = listed[dealt(rivals)];
#pragma unroll 2
      for (int i = team::rank() & threads - 1; i < rivals; i += threads)
        count += passes(listed[i], own);
    }
    return warp_sum(count, threads);
  }

  static __device__ bool speaks(int rivals) {
    return dealt(rivals) < rivals && (team::rank() & threads_each(rivals) - 1) == 0;
  }

  // The one that has this rank on the board, from 1 for the best.
  __device__ Rival ranked(int rivals, int rank) {
    const int ahead = count_rivals(rivals, [](Rival other, Rival own) { return other.beats(own); });
    if (speaks(rivals) && ahead == rank - 1) chosen = listed[dealt(rivals)];
    team::sync();
    return chosen;
  }

  // Puts the winners of WARP heats on the board. Neighbours go to different heats, since the best
  // are often neighbours, and the threads of a heat read different banks.
  template <class At>
  __device__ void run_heats(int count, At at) {
    const int rank = team::rank(), heat = rank / HEAT, member = rank % HEAT;
    Contender best;
#pragma unroll 2
    for (unsigned i = member * WARP + (heat + member) % WARP; i < count; i += SIZE) {
      const Contender next = at(i);
      const bool wins_tie = next.value == best.value & next.order < best.order;
      if (number(next.value) > number(best.value) | wins_tie) best = next;
    }
    Rival winner = {best.key(), best.order == NO_COLUMN ? rank : best.order};
    for (int gap = 1; gap < HEAT; gap *= 2) {
      const Rival other = {__shfl_xor_sync(FULL_MASK, winner.key, gap),
                           __shfl_xor_sync(FULL_MASK, winner.order, gap)};
      if (other.beats(winner)) winner = other;
    }
    if (member == 0) listed[heat] = winner;
    if (rank == 0) finalists = 0;
    team::sync();
  }

  // Puts those that `guess` does not beat on the board, as far as there is room, and counts them.
  template <class At>
  __device__ int list_finalists(int count, At at, Rival guess, Value least, Key floor) {
#pragma unroll 2
    for (unsigned i = team::rank(); i < count; i += SIZE) {
      const Contender next = at(i);
      const bool loses_tie = next.value == least & next.order > guess.order;
      if (number(next.value) < number(least) | (loses_tie & guess.key != ABSENT)) continue;
      const Rival rival = {next.key(), next.order};
      if (rival.key <= floor || guess.beats(rival)) continue;
      if (const int place = atomicAdd(&finalists, 1); place < MOST_FINALISTS)
        listed[place] = rival;
    }
    team::sync();
    return finalists;
  }
};
