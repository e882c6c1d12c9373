"""CP by alternating least squares, as a method for the driver."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.nn.functional import normalize

from warpfit.data.inputs.work import sweep_work
from warpfit.data.operands.protocols import MttkrpOperand
from warpfit.data.operands.sketch import SketchOperand
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.als import compiled
from warpfit.solvers.als.easing import eased, falling_from_peaks
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.start import Start
from warpfit.solvers.als.state import State
from warpfit.solvers.als.sweeps import OperandSweeper, Sweeper, bytes_needed, run_length
from warpfit.solvers.driver import Method, Step

REMEDY = "Lower the rank, or use dtype='float32'"
_EASING_SWEEPS, _EASING_RELAXATION = 30, 1.5
_FEW, _LIGHT = 32, 2e8  # models, and their multiplications in a sweep


class Als(Method[State]):
    """Fits `n_init` of the `starts`, all at once. A result's loss is taken from the cells."""

    title, check_interval = "CP sweeps", 6

    def __init__(
        self, operand: MttkrpOperand, settings: Settings, starts: Iterator[Start], n_init: int
    ) -> None:
        self._operand, self._settings, self._starts = operand, settings, starts
        self.max_iter, self.n_init, self.wave_size = settings.max_iter, n_init, n_init

    @property
    def idle_share(self) -> float:  # type: ignore[override]
        """A few small models sweep as quickly as one, so a new graph would gain nothing."""
        first, (count, rank) = self._operands[0], self._wave.weights.shape
        swept = first.core if isinstance(first, SketchOperand) else first
        is_light = count <= _FEW and count * sweep_work(swept.shape, swept.nnz, rank) <= _LIGHT
        return 1 if first.capturable and is_light else 1 / 2

    def plan(self, rank: int) -> None:
        """Make the waves fit the memory, so that a job too large fails before any work."""
        self._needed = partial(bytes_needed, self._operand, rank, settings=self._settings)
        self.wave_size = self._operand.budget.reserve_wave(self.n_init, self._needed, REMEDY)

    def start(self, numbers: range) -> None:
        starts = [*islice(self._starts, len(numbers))]
        self._begin_wave(State.begin(self._operand, starts, self._settings))

    def take_up(self, rough: State) -> None:
        """Go on with one model of a rough copy of the operand."""
        trace = replace(rough.traces[0].copy(), converged=False, ended=False)
        wave = State(rough.weights.contiguous(), rough.in_float64().factors, [trace])
        wave.measure_in_float64(self._operand)
        self._begin_wave(wave)

    def _begin_wave(self, wave: State) -> None:
        self._wave = wave.with_factors(self._operand.shards.owned(wave.factors))
        self.statuses, self.n_iter = wave.traces, max(len(trace.gains) for trace in wave.traces)

    def _assignment(self) -> tuple[list[MttkrpOperand], Settings]:
        """Each model's operand, and the settings that they are swept with."""
        return [self._operand.local] * len(self.statuses), self._settings

    def stepper(self, graphs: Graphs) -> Step:
        self._operands, settings = self._assignment()
        if self.n_iter == 0 and settings.unimodal:
            self._ease(settings)
        return partial(self._step, self._sweeper(settings, graphs))

    def _ease(self, settings: Settings) -> None:
        """A peak stays near where it begins. So starts with no weights first sweep without one."""
        wave, stage = self._wave, eased(self._operand, settings)
        given = wave.weights.clone(), [factor.clone() for factor in wave.factors]
        is_given = given[0].any(1, keepdim=True)
        for mode in {*stage.nonnegative} & {*stage.modes}:
            wave.factors[mode].abs_()
        controls = np.full(
            (_EASING_SWEEPS, len(is_given), 2), (_EASING_RELAXATION, self._operand.noise**0.5)
        )
        controls[: run_length(stage.modes), :, 0] = 1
        with Graphs() as graphs:
            self._sweeper(stage, graphs).run(controls)
        gaps = [operand.missing for operand in self._operands if operand.missing]
        for mode, factor in enumerate(wave.factors):
            if mode in settings.unimodal:
                seen = torch.stack([gap.seen[mode] for gap in gaps])[:, None] if gaps else None
                rows = falling_from_peaks(factor, seen)
                wave.weights *= rows.norm(dim=2)
                factor.copy_(normalize(rows, dim=2))
            factor.copy_(given[1][mode].where(is_given[..., None], factor))
        wave.weights[:], wave.grams = given[0].where(is_given, wave.weights), None
        for model, loss in wave.measure(self._operands, [*range(len(is_given))], settings).items():
            wave.traces[model].anchor(loss)

    def _sweeper(self, settings: Settings, graphs: Graphs) -> Sweeper:
        if compiled.applies(self._operands, self._wave.weights.shape[1], settings):
            return compiled.sweeper_for(self._operands, self._wave, settings)
        return OperandSweeper(self._operands, self._wave, settings, graphs)

    def _step(self, sweeper: Sweeper, sweeps: int) -> None:
        traces, first, rank = self._wave.traces, self._operands[0], self._wave.weights.shape[1]
        # With missing cells the normal matrices are products too, and have their noise.
        least = max(4 * first.noise * (rank if first.missing else 1), 1e-12 * rank)
        controls = np.empty((sweeps, len(traces), 2))
        controls[:] = [(trace.relaxation, trace.damping(first.noise, least)) for trace in traces]
        if self.n_iter == 0:  # a start has no direction worth extrapolating
            controls[: run_length(self._settings.modes), :, 0] = 1
        norms = np.array([[operand.squared_norm or 1] for operand in self._operands])
        log = sweeper.run(controls).T / norms
        for trace, gains, penalties in zip(traces, *log.tolist(), strict=True):
            trace.advance(gains, penalties)
        self._check(sweeps)

    def _check(self, sweeps: int) -> None:
        operands, settings = self._operands, self._settings
        running = {model: trace for model, trace in enumerate(self._wave.traces) if not trace.ended}
        matters = settings.tol > 0 or settings.has_callback
        unsure = [
            m
            for m, t in running.items()
            if matters and t.is_uncertain(sweeps, settings.tol, operands[m].noise)
        ]
        measured = self._wave.measure(operands, unsure, settings)
        for model, trace in running.items():
            trace.check(sweeps, settings.tol, operands[model].noise, measured.get(model))
            trace.adapt(operands[model].noise)

    def finish(self, models: list[int]) -> Iterator[State]:
        wave = self._wave
        stale = [model for model in models if wave.traces[model].is_stale]
        for model, loss in wave.measure(self._operands, stale, self._settings).items():
            wave.traces[model].anchor(loss)
        return (self._joined(wave.select([model])) for model in models)

    def _joined(self, state: State) -> State:
        return state.with_factors(self._operand.shards.joined(state.factors))

    def loss(self, model: State) -> float:
        return model.loss

    def runner_up(self, model: State) -> State:
        return model.on("cpu") if self.wave_size < self.n_init else model

    def keep(self, models: list[int]) -> None:
        self._wave = self._wave.select(models)
        self.statuses = self._wave.traces

    def rel_error(self, results: Sequence[State]) -> float:
        running = [trace for trace in self._wave.traces if not trace.ended]
        return min(trace.rel_error for trace in running + [s.traces[0] for s in results[:1]])

    def state(self, results: Sequence[State]) -> dict[str, Any]:
        wave, ridge = self._joined(self._wave).record(), self._settings.ridge
        return {"ended": [state.record() for state in results], "wave": wave, "ridge": ridge}

    def resume(self, saved: dict[str, Any]) -> list[State]:
        self._operand.budget.require(self._needed(len(saved["wave"]["traces"])), REMEDY)
        self._begin_wave(State.of(saved["wave"]))
        self._starts = islice(self._starts, saved["begun"], None)
        results = [*map(State.of, saved["ended"])]
        return [*results[:1], *map(self.runner_up, results[1:])]
