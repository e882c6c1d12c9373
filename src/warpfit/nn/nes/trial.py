"""One step of NES for batches of one shape."""

from typing import Any

from warpfit.nn.nes.batching import Loss
from warpfit.nn.nes.on_outputs import OnOutputs
from warpfit.nn.nes.on_weights import OnAnyWeights, OnStackWeights
from warpfit.nn.nes.rules import Adam, Natural
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.graph import Replay
from warpfit.runtime.memory import most_at_once, require

Estimator = OnOutputs | OnStackWeights | OnAnyWeights
MOST_TRIALS = 4  # that are kept, each with its graphs' memory

# Larger passes are no quicker. On a CPU they only fall out of the cache.
_USUAL_BYTES = {"cuda": 4 << 30, "cpu": 128 << 20}


class Trial:
    """A stack whose population fits in one pass has two graphs, with the user's loss between."""

    def __init__(
        self,
        estimator: Estimator,
        loss: Loss,
        noise: Noise,
        rule: Adam | Natural,
        x: Any,
        budget: int | None,
    ) -> None:
        self._estimator, self._loss, self._noise, self._rule = estimator, loss, noise, rule
        like, pairs = noise.sigma, len(noise.pairs)
        each, device = 2 * estimator.cells_for_a_member() * like.itemsize, like.device
        require(each, device, "Use smaller batches", budget)
        limit = budget or _USUAL_BYTES.get(device.type, _USUAL_BYTES["cpu"])
        at_once = most_at_once(pairs, lambda count: count * each, device, limit)
        self._parts = [noise.pairs[first : first + at_once] for first in range(0, pairs, at_once)]
        self._losses = like.new_empty(2, pairs, len(x) if isinstance(estimator, OnOutputs) else 1)
        small = at_once == pairs and pairs * each * MOST_TRIALS <= limit
        ours = (
            like.is_cuda and perturb.has_kernels(like) and not isinstance(estimator, OnAnyWeights)
        )
        self._x: Any = x.clone() if small and ours else None
        self._forward = Replay(self._run, device, capture=True, workspace=pairs * each)
        self._update = Replay(self._learn, device, capture=small and ours)
        self._gradients = rule.views(rule.gradient)

    def _run(self) -> None:
        self._estimator.prepare(self._x)
        self._outputs = self._estimator.outputs(self._noise)

    def _learn(self) -> None:
        if isinstance(self._estimator, OnAnyWeights):
            self._estimator.update_statistics()
        self._rule(self._estimator.gradient(self._losses, self._noise), self._losses)

    def _score(self, outputs: Any, y: Any, pairs: range) -> None:
        if isinstance(self._estimator, OnOutputs):
            found = self._loss.of_samples(outputs, y)
        else:
            found = self._loss.of_members(outputs, y, 2 * len(pairs), self._losses)
        self._losses[:, pairs.start : pairs.stop] = found.view(2, len(pairs), -1)

    def evaluate(self, x: Any, y: Any, key: int) -> float:
        """The mean loss of the population. It changes nothing in the module."""
        self._noise.key.fill_(key % 2**32 - 2**31)
        if self._x is not None:
            self._x.copy_(x)
            self._forward()
            self._score(self._outputs, y, self._noise.pairs)
        else:
            self._estimator.prepare(x)
            for pairs in self._parts:
                self._score(self._estimator.outputs(self._noise._replace(pairs=pairs)), y, pairs)
        mean = self._losses.mean()
        # A loss may hide a bad input, as accuracy does, but here it would reach the gradients.
        return float(
            mean.add_(x.sum(), alpha=0) if isinstance(self._estimator, OnOutputs) else mean
        )

    def update(self, lr: float, step: int) -> None:
        self._rule.set_rate(lr, step)
        self._update()
        for parameter, gradient in zip(self._rule.parameters, self._gradients, strict=True):
            parameter.grad = gradient

    def close(self) -> None:
        self._update.close()
        self._forward.close()
        vars(self).clear()  # its replays refer back to it
