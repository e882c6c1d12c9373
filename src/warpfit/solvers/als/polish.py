"""Compress, fit, polish: all starts are fitted to a sketch, and the best ends on the true data."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.nn.functional import normalize

from warpfit.data.operands.protocols import FullOperand
from warpfit.data.operands.sketch import SketchOperand
from warpfit.solvers.als import sketching
from warpfit.solvers.als.exchange import improved
from warpfit.solvers.als.fit import REMEDY, Als
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start, admissible, random_start, svd_start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trace import STRICTER
from warpfit.solvers.driver import Driver
from warpfit.solvers.tucker import sweeps as tucker

SWEEPS = 2  # before the first test: one to leave the sketch, and one that is tested
_KEPT_BACK = 20  # one in so many of `max_iter` is for the true data
_DRAWN_EARLY = 1 << 20  # random numbers


def on_sketch(settings: Settings) -> Settings:
    kept = min(max(settings.max_iter // _KEPT_BACK, Als.check_interval), settings.max_iter // 2)
    left = settings.max_iter - kept
    return replace(settings, max_iter=left - left % Als.check_interval or left)


class _Sketched(Als):
    """A factor with no bound stays within its basis, so it is fitted in that basis's terms."""

    def __init__(
        self, sketch: SketchOperand, settings: Settings, starts: Iterator[Start], n_init: int
    ) -> None:
        self._sketch, self._free = sketch, {*settings.modes} - {*settings.nonnegative}
        self._swept = sketch.within(self._free)
        stricter = replace(on_sketch(settings), tol=settings.tol / STRICTER)
        super().__init__(self._swept, stricter, map(self._admitted, starts), n_init)

    def _admitted(self, start: Start) -> Start:
        factors = [*map(normalize, self._sketch.projected(start.factors, self._free))]
        return admissible(self._swept, Start(start.weights, factors), self._settings)

    def finish(self, models: list[int]) -> Iterator[State]:
        """The running losses are good enough to rank them, and the polish measures the best."""
        return (self._wave.select([model]) for model in models)

    def fits(self, driver: Driver, saved: dict[str, Any]) -> list[State]:
        best, *others = driver.fit(self, saved)
        best = improved(self._swept, best, self._settings, driver)
        return [
            f.with_factors(self._sketch.expanded(f.factors, self._free)) for f in (best, *others)
        ]

    def state(self, results: Sequence[State]) -> dict[str, Any]:
        return super().state(results) | {"sketch": self._sketch.record()}


class _Polish(Als):
    """Of one model. The `others` wait, and go into its checkpoints."""

    title = "CP polish"
    others: list[State]

    def __init__(self, operand: FullOperand, settings: Settings) -> None:
        super().__init__(operand, settings, iter(()), 1)

    def begin(self, best: State, *others: State) -> None:
        self.others = [*others]
        trace = best.traces[0].off_sketch(self.check_interval, self._settings.tol)
        self._begin_wave(State(best.weights, best.factors, [trace]))

    def state(self, results: Sequence[State]) -> dict[str, Any]:
        return super().state(self.others) | {"polish": True}

    def resume(self, saved: dict[str, Any]) -> list[State]:
        self.others = super().resume(saved)
        return []


def _sketch_and_starts(
    operand: FullOperand,
    rank: int,
    n_init: int,
    init: str,
    settings: Settings,
    rng: np.random.Generator,
    saved: dict[str, Any],
) -> tuple[SketchOperand, Iterator[Start]] | None:
    """None, with `rng` as it was, if the sketch would not serve."""
    widths, unused = sketching.widths_for(operand.shape, rank), rng.bit_generator.state
    drawn = (random_start(operand.shape, rank, rng) for _ in range(n_init - (init == "svd")))
    # Drawing the first starts takes the host as long as the passes take a GPU.
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(list, islice(drawn, _DRAWN_EARLY // (rank * sum(operand.shape))))
        if saved:
            sketch: SketchOperand | None = SketchOperand(operand, **saved.pop("sketch"))
        else:
            with operand.budget.setting_aside(tucker.bytes_needed(operand, widths), REMEDY):
                sketch = sketching.sketch_of(operand, widths, [rank])
    if sketch is None:
        rng.bit_generator.state = unused
        return None
    sketch.budget = operand.budget.after(sketch.bytes_for(operand, widths), REMEDY)
    starts = chain(early.result(), drawn)
    if init == "svd":
        weights, factors = svd_start(
            sketch.host_core, rank, settings.modes, np.random.default_rng(0)
        )
        starts = chain([Start(weights, sketch.expanded(factors, settings.modes))], starts)
    return sketch, starts


def by_sketch(
    operand: FullOperand,
    rank: int,
    n_init: int,
    init: str,
    settings: Settings,
    rng: np.random.Generator,
    driver: Driver,
    saved: dict[str, Any],
) -> list[State] | None:
    """The fits with the best first, or None if they are better made on the data itself.

    A `saved` fit goes on as it began, whatever the device and the memory are now.
    """
    polish, widths = _Polish(operand, settings), sketching.widths_for(operand.shape, rank)
    if "polish" in saved:
        polish.plan(rank)
        return driver.fit(polish, saved) + polish.others
    if "sketch" not in saved and (
        saved
        or not sketching.applies(operand, settings)
        or not sketching.pays(operand, widths, rank, rank * n_init)
        or not operand.budget.make_room(tucker.bytes_needed(operand, widths))
    ):
        return None
    if (begun := _sketch_and_starts(operand, rank, n_init, init, settings, rng, saved)) is None:
        return None
    method = _Sketched(begun[0], settings, begun[1], n_init)
    method.plan(rank)
    polish.begin(*method.fits(driver, saved))
    del begun, method  # their memory may be needed
    polish.plan(rank)
    return [driver.go_on(polish, SWEEPS), *polish.others]
