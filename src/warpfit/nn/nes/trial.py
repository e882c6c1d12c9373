"""One step of NES for batches of one shape."""

from typing import Any

from warpfit.nn.nes.batching import Loss
from warpfit.nn.nes.on_any import OnAnyWeights
from warpfit.nn.nes.on_outputs import OnOutputs
from warpfit.nn.nes.on_weights import OnStackWeights
from warpfit.nn.nes.rules import Adam, Natural, views
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.cuda.graph import Readback, Replay
from warpfit.runtime.memory import most_at_once, require

Estimator = OnOutputs | OnStackWeights | OnAnyWeights
MOST_TRIALS = 4  # that are kept, each with its graphs' memory

# Larger passes are no quicker. On a CPU they only fall out of the cache.
_USUAL_BYTES = {"cuda": 4 << 30, "cpu": 128 << 20}


class Trial:
    """A stack whose population fits in one pass replays graphs. The user's loss is in none."""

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
        losses = like.new_empty(2, pairs, len(x) if isinstance(estimator, OnOutputs) else 1)
        self._losses, self._slots = losses, losses.split(at_once, 1)
        small = at_once == pairs and pairs * each * MOST_TRIALS <= limit
        ours = perturb.has_kernels(like) and not isinstance(estimator, OnAnyWeights)
        self._captured = capture = small and ours and like.is_cuda
        self._x: Any = x.clone() if capture else None
        self._mean = Readback(like.dtype, capture=capture)
        self._forward = Replay(self._run, device, capture=capture, workspace=pairs * each)
        self._estimate = Replay(self._sum_up, device, capture=capture)
        self._update = Replay(self._learn, device, capture=capture)
        self._gradients = views(rule.gradient, rule.parameters)

    def _run(self) -> None:
        self._estimator.prepare(self._x)
        if self._captured and not isinstance(self._estimator, OnAnyWeights):
            self._outputs = self._estimator.outputs(self._noise)

    def _score(self, pairs: range, y: Any) -> Any:
        noise = self._noise._replace(pairs=pairs)
        if isinstance(self._estimator, OnAnyWeights):
            return self._estimator.losses(noise, y)
        outputs = self._outputs if self._captured else self._estimator.outputs(noise)
        if isinstance(self._estimator, OnOutputs):
            return self._loss.of_samples(outputs, y)
        return self._loss.of_members(outputs, y, 2 * len(pairs), self._losses)

    def _sum_up(self) -> None:
        mean = self._losses.mean(2).mean()  # one reduction would keep to one block
        if isinstance(self._estimator, OnOutputs):
            # A loss may hide a bad input, as accuracy does, but here it would reach the gradients.
            mean.add_(self._x.sum(), alpha=0)
        self._mean.send(mean)
        self._gradient = self._estimator.gradient(self._losses, self._noise)

    def _learn(self) -> None:
        if isinstance(self._estimator, OnAnyWeights):
            self._estimator.update_statistics()
        self._rule(self._gradient, self._losses)

    def evaluate(self, x: Any, y: Any, key: int) -> float:
        """The mean loss of the population. It changes nothing in the module."""
        self._noise.key.fill_(key % 2**32 - 2**31)
        self._x = self._x.copy_(x) if self._captured else x
        self._forward()
        for pairs, slot in zip(self._parts, self._slots, strict=True):
            slot.copy_(self._score(pairs, y).view_as(slot))
        self._estimate()
        return self._mean.read()

    def update(self, lr: float, step: int) -> None:
        self._rule.set_rate(lr, step)
        self._update()
        for parameter, gradient in zip(self._rule.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def close(self) -> None:
        for replay in (self._update, self._estimate, self._forward):
            replay.close()
        vars(self).clear()  # its replays refer back to it
