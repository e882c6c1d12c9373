"""Compress, fit, polish: all starts are fitted to a sketch, and the best ends on the true data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from warpfit.data.operands.protocols import FullOperand
from warpfit.data.operands.sketch import SketchOperand
from warpfit.solvers.als import sketching
from warpfit.solvers.als.exchange import improved
from warpfit.solvers.als.fit import REMEDY, Als
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.trace import STRICTER
from warpfit.solvers.driver import Driver
from warpfit.solvers.tucker import sweeps as tucker

SWEEPS = 2  # before the first test: one to leave the sketch, and one that is tested
_KEPT_BACK = 20  # one in so many of `max_iter` is for the true data


def on_sketch(settings: Settings) -> Settings:
    left = settings.max_iter - max(settings.max_iter // _KEPT_BACK, SWEEPS)
    return replace(settings, max_iter=left - left % Als.check_interval or left)


class _Sketched(Als):
    def state(self, results: Sequence[State]) -> dict[str, Any]:
        return super().state(results) | {"stage": "sketch"}


class _Polish(Als):
    """Of one model. The `others` wait, and go into its checkpoints."""

    title = "CP polish"
    others: list[State]

    def __init__(self, operand: FullOperand, settings: Settings) -> None:
        super().__init__(operand, settings, iter(()), 1)

    def begin(self, best: State, *others: State) -> None:
        self.others = [*others]
        self._begin_wave(State(best.weights, best.factors, [best.traces[0].off_sketch()]))

    def state(self, results: Sequence[State]) -> dict[str, Any]:
        return super().state(self.others) | {"stage": "polish"}

    def resume(self, saved: dict[str, Any]) -> list[State]:
        self.others = super().resume(saved)
        return []


def by_sketch(
    operand: FullOperand,
    rank: int,
    n_init: int,
    starts: Callable[[SketchOperand], Iterator[Start]],
    settings: Settings,
    driver: Driver,
    saved: dict[str, Any],
) -> list[State] | None:
    """The fits with the best first, or None if they are better made on the data itself.

    A `saved` fit goes on as it began, whatever the device and the memory are now.
    """
    stage, widths = saved.get("stage"), sketching.widths_for(operand.shape, rank)
    if not stage and (
        saved
        or not sketching.applies(operand, settings)
        or not sketching.pays(operand, widths, rank, rank * n_init)
        or not operand.budget.make_room(tucker.bytes_needed(operand, widths))
    ):
        return None
    polish = _Polish(operand, settings)
    if stage == "polish":
        polish.plan(rank)
        return driver.fit(polish, saved) + polish.others
    with operand.budget.setting_aside(tucker.bytes_needed(operand, widths), REMEDY):
        sketch = sketching.sketch_of(operand, widths, [] if stage else [rank])
    if sketch is None:
        return None
    sketch.budget = operand.budget.after(sketch.bytes_for(operand, widths), REMEDY)
    stricter = replace(on_sketch(settings), tol=settings.tol / STRICTER)
    method = _Sketched(sketch, stricter, starts(sketch), n_init)
    method.plan(rank)
    fits = driver.fit(method, saved)
    if not driver.interrupted:
        fits[0] = improved(sketch, fits[0], stricter)
    del method, sketch  # their memory may be needed
    polish.plan(rank)
    polish.begin(*fits)
    return [driver.go_on(polish, SWEEPS), *polish.others]
