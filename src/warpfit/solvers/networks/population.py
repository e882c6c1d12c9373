"""Train many Multiple Back-Propagation networks side by side."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import mbp
from warpfit.ops.mbp import shape as layout
from warpfit.ops.mbp.reference import forward
from warpfit.ops.mbp.shape import Parts, Patterns, Progress, Shape, Stopping
from warpfit.runtime.memory import most_at_once, require
from warpfit.runtime.precision import Precision

_CELLS_AT_ONCE = 1 << 24
_DEAD_BIAS = -1e4  # a bias whose unit gives exactly 0, and so never learns
_BEST, _IDLE = map(Progress._fields.index, ("best_held_loss", "idle"))


class Candidate(NamedTuple):
    """Those that train together may differ in the first hidden width alone."""

    shape: Shape
    seed: int


class TrainedNetwork(NamedTuple):
    shape: Shape
    weights: Tensor  # at the best held-out loss, on the host
    loss: float  # that best
    stopped: bool
    epochs: int
    histories: list[tuple[Tensor, int]]  # of losses, left on the device, and its row in each

    def losses(self) -> np.ndarray:
        """(epochs, 2): on the training patterns, and on those held out."""
        whole = torch.cat([history[row] for history, row in self.histories])
        return whole[: self.epochs].numpy(force=True)


def views(parts: Parts) -> list[Tensor]:
    return [view for view in (*parts.main, *parts.space, parts.selectors) if view is not None]


def _shared_weights(narrow: Parts, wide: Parts) -> list[tuple[Tensor, Tensor]]:
    """Pairs of views of the same weights in both. The biases are the last row of each matrix."""
    pairs = []
    for own, other in zip(views(narrow), views(wide), strict=True):
        rows, columns = own.shape
        pairs += [(own[:-1], other[: rows - 1, :columns]), (own[-1], other[-1, :columns])]
    return pairs


def _initial_bound(shape: Shape, terms: int) -> float:
    """The largest initial weight of a unit with `terms` inputs.

    A tiny network on few inputs learns sharp borders best from large ones. In others they saturate.
    """
    tiny = shape.widths[0] + shape.widths[-1] <= 8 and max(shape.widths) <= 32
    return 1 if tiny else min(math.sqrt(3 / terms), 1)


def _start(candidate: Candidate, widest: Shape, weights: Tensor) -> None:
    """Draw its initial weights. The units that only the `widest` network has are made dead."""
    rng, shape = np.random.default_rng(candidate.seed), candidate.shape
    own = shape.parts(weights if shape == widest else weights.new_zeros(shape.size))
    for view in views(own):
        bound = _initial_bound(shape, len(view))
        view.copy_(torch.from_numpy(rng.uniform(-bound, bound, view.shape)))
    if shape == widest:
        return
    parts = widest.parts(weights)
    parts.main[0][-1] = _DEAD_BIAS
    for source, target in _shared_weights(own, parts):
        target.copy_(source)


def _zero_unused_inputs(parts: Parts, blank: Tensor, absent: Tensor) -> None:
    """Weights on inputs that are always 0 or NaN never learn, so they must not act later."""
    if parts.selectors is not None:
        parts.selectors[::2, blank], parts.selectors[:, absent] = 0, 0
        return
    for matrix in (parts.main[0], *parts.space):
        if matrix is not None:
            matrix[:-1][blank] = 0


def _narrowed(weights: Tensor, widest: Shape, shape: Shape) -> Tensor:
    if shape == widest:
        return weights
    result = weights.new_zeros(shape.size)
    for target, source in _shared_weights(shape.parts(result), widest.parts(weights)):
        target.copy_(source)
    return result


def scores(shape: Shape, weights: Tensor, x: Tensor) -> Tensor:
    """The outputs before their activation."""
    parts, rows = shape.parts(weights.to(x)), max(_CELLS_AT_ONCE // sum(shape.widths), 1)
    return torch.cat([forward(parts, block).scores for block in x.split(rows)])


def with_first_width(shape: Shape, width: int) -> Shape:
    return replace(shape, widths=(shape.widths[0], width, *shape.widths[2:]))


@dataclass
class PopulationTrainer:
    """What every network is trained on, and for how long."""

    data: Patterns
    held_out: Patterns | None
    stopping: Stopping
    max_epochs: int
    precision: Precision = "highest"

    def train(
        self, candidates: Sequence[Candidate], report: Callable[[float, str], None]
    ) -> list[TrainedNetwork]:
        """As many at once as the memory allows. `report` gets the share that is done."""
        widest = max((c.shape for c in candidates), key=lambda shape: shape.widths)
        x = self.data.inputs
        require(mbp.workspace(widest, x, 1), x.device, "Use narrower layers or fewer samples")
        group = most_at_once(len(candidates), lambda n: mbp.workspace(widest, x, n), x.device)
        results: list[TrainedNetwork] = []

        def report_group(epochs: int, note: str) -> None:
            size = min(group, len(candidates) - len(results))
            report((len(results) + size * epochs / self.max_epochs) / len(candidates), note)

        for first in range(0, len(candidates), group):
            results += self._train_group(candidates[first : first + group], widest, report_group)
        return results

    def _train_group(
        self, candidates: Sequence[Candidate], widest: Shape, report: Callable[[int, str], None]
    ) -> list[TrainedNetwork]:
        x, count = self.data.inputs, len(candidates)
        starts = torch.zeros(count, widest.size, dtype=x.dtype, device="cpu")
        blank, absent = ~(x.abs() > 0).any(0).cpu(), x.isnan().all(0).cpu()
        for candidate, weights in zip(candidates, starts, strict=True):
            _start(candidate, widest, weights)
            if blank.any():
                _zero_unused_inputs(widest.parts(weights), blank, absent)
        state = x.new_zeros(len(layout.PLANES), count, widest.size)
        state[layout.WEIGHTS], state[layout.STEP] = starts, layout.FIRST_STEP
        run = mbp.trainer(widest, self.data, self.held_out, self.stopping, count, self.precision)

        active, progress, done = np.arange(count), np.array([Progress()] * count), 0
        histories: list[list[tuple[Tensor, int]]] = [[] for _ in candidates]
        results: dict[int, TrainedNetwork] = {}
        while len(active):
            epochs = min(mbp.epochs_at_once(widest, x, len(active)), self.max_epochs - done)
            history, done = run(state, progress, epochs), done + epochs
            for row, network in enumerate(active.tolist()):
                histories[network].append((history, row))
            report(done, f"loss {progress[:, _BEST].min():.5g}")
            stopped = progress[:, _IDLE] >= self.stopping.patience
            if not (finished := stopped | (done == self.max_epochs)).any():
                continue
            kept = state[layout.KEPT].cpu()
            for i in finished.nonzero()[0]:
                network, now = active[i], Progress(*progress[i].tolist())
                shape = candidates[network].shape
                weights = _narrowed(kept[i], widest, shape)
                outcome = now.best_held_loss, bool(stopped[i]), int(now.epochs), histories[network]
                results[network] = TrainedNetwork(shape, weights, *outcome)
            active, progress = active[~finished], progress[~finished]
            state = state[:, torch.from_numpy(~finished)].contiguous()
        return [results[network] for network in range(count)]
