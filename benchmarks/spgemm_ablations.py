"""The sparse product without each refinement of Guo et al., or twins, to show what it gains.

The package has no switch for them. So this compiles edited copies of its kernels.
"""

from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from warpfit.ops.spgemm import config, kernels
from warpfit.runtime.cuda import rtc

COUNT_SMALLER_KEYS = """
  constexpr int EACH = CAPACITY / SIZE;
  int keys[EACH], places[EACH] = {};
  UNROLLED(i, EACH) keys[i] = list[i * SIZE + Team<SIZE>::rank()];
  for (int j = 0; j < count; ++j) UNROLLED(i, EACH) places[i] += list[j] < keys[i];
  Team<SIZE>::sync();
  Team<SIZE>::fill(list, 4 * CAPACITY, NO_COLUMN);
  Team<SIZE>::sync();
  UNROLLED(i, EACH) if (keys[i] != NO_COLUMN) list[places[i]] = keys[i];
"""
# For each refinement, pieces of the source and what replaces them.
EDITS = {
    "adaptive_lanes": {  # up to a warp takes each row of b, however short
        "if (NEED != SUMS) return false;": "return NEED != LIST;",
    },
    "local_counters": {  # a global atomic for each row
        "found.count(bin);": "if (bin != NO_BIN) atomicAdd(p.bins().sizes + bin, 1);",
        "found.count(bin_at(i));": "",
        "take_turn(turns, bin);": (
            "bin == NO_BIN ? 0 : turns[bin] + atomicAdd(p.bins().taken + bin, 1);"
        ),
    },
    "cheap_numeric": {  # atomicAdd always, and a quadratic sort
        "visit_all(true);": "visit_all(false);",
        "add_in_shared(sum, product.value());": "atomicAdd(sum, product.value());",
        "Bitonic<SIZE, CAPACITY / SIZE>::sort(list);": COUNT_SMALLER_KEYS,
        "sort_list(int* list)": "sort_list(int* list, int count)",
        "PLACES>(memory.keys)": "PLACES>(memory.keys, job.products)",
        "CAPACITY>(table.list)": "CAPACITY>(table.list, total)",
    },
    "fine_bins": {},  # it changes the plan instead
    "twins": {"if (p.twin_bits) find_twins(p, blocks);": ""},
}


class CoarseLaunch(config.Launch):
    """A warp for a row, or a block."""

    def __init__(self, threads, resident, waves, bins):
        bins = [b for b in bins if b.team in (32, threads) and b.entries > b.team]
        super().__init__(threads, resident, waves, bins)


@contextmanager
def without(*refinements):
    """Meanwhile, products on a GPU lack these."""
    sources = {path.name: rtc.text_of(path) for path in kernels._FOLDER.glob("*.cu")}
    for old, new in (edit for name in refinements for edit in EDITS[name].items()):
        assert max(text.count(old) for text in sources.values()) == 1, f"not there once: {old}"
        sources = {name: text.replace(old, new) for name, text in sources.items()}
    launch = CoarseLaunch if "fine_bins" in refinements else config.Launch
    with (
        TemporaryDirectory() as folder,
        patch.object(kernels, "_FOLDER", Path(folder)),
        patch.object(config, "Launch", launch),
    ):
        for name, text in sources.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        kernels.kernels_for.cache_clear()
        try:
            yield
        finally:
            kernels.kernels_for.cache_clear()
