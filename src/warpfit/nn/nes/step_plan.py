"""The buffers and CUDA graphs of a step of NES, for batches of one shape."""

from typing import Any

from warpfit.nn.nes.node_perturbation import NodePerturbation
from warpfit.nn.nes.updates import AdamUpdate, NaturalGradientUpdate, unflatten
from warpfit.nn.nes.weight_perturbation import ModuleWeightPerturbation, StackWeightPerturbation
from warpfit.ops import perturb
from warpfit.ops.dispatch import can_capture
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.cuda.graph import Readback, Replay
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import most_at_once, require

# A step calls `prepare`, then `members` and `losses` for each chunk of pairs, and then `gradient`.
GradientEstimator = NodePerturbation | StackWeightPerturbation | ModuleWeightPerturbation
MAX_CACHED_PLANS = 4  # each holds its graphs' memory

# Larger passes are no quicker. On a CPU they only fall out of the cache.
_GPU_BUDGET, _CPU_BUDGET = 4 << 30, 128 << 20


class StepPlan:
    """A stack whose population fits in one pass replays three graphs: forward, estimate, update.

    The user's loss may be any Python, so it runs between the first two.
    """

    def __init__(
        self,
        estimator: GradientEstimator,
        noise: Noise,
        update: AdamUpdate | NaturalGradientUpdate,
        x: Any,
        budget: int | None,
    ) -> None:
        self._estimator, self._noise, self._update = estimator, noise, update
        like, pairs = noise.sigma, len(noise.pairs)
        pair_bytes, device = 2 * estimator.elements_per_member() * like.itemsize, like.device
        require(pair_bytes, device, "Use smaller batches", budget)
        limit = budget or (_GPU_BUDGET if is_gpu(device) else _CPU_BUDGET)
        at_once = most_at_once(pairs, lambda count: count * pair_bytes, device, limit)
        self._chunks = [noise.pairs[first : first + at_once] for first in range(0, pairs, at_once)]
        losses = like.new_empty(2, pairs, len(x) if isinstance(estimator, NodePerturbation) else 1)
        self._losses, self._chunk_losses = losses, losses.split(at_once, 1)
        workspace = pairs * pair_bytes
        small = at_once == pairs and workspace * MAX_CACHED_PLANS <= limit
        is_stack = not isinstance(estimator, ModuleWeightPerturbation)
        self._captured = capture = (
            small and is_stack and perturb.has_kernels(like) and can_capture(device)
        )
        self._x: Any = x.clone() if capture else None
        self._mean = Readback(like.dtype, capture=capture)
        self._run_forward = Replay(self._forward, device, capture=capture, workspace=workspace)
        self._run_estimate = Replay(self._estimate, device, capture=capture)
        self._run_update = Replay(self._apply_update, device, capture=capture)
        self._gradients = unflatten(update.gradient, update.parameters)

    def _forward(self) -> None:
        self._estimator.prepare(self._x)
        if self._captured:
            self._outputs = self._estimator.members(self._noise)

    def _losses_of(self, pairs: range, y: Any) -> Any:
        noise = self._noise._replace(pairs=pairs)
        members = self._outputs if self._captured else self._estimator.members(noise)
        return self._estimator.losses(members, y)

    def _estimate(self) -> None:
        mean = self._losses.mean(2).mean()  # a single reduction would run on one thread block
        if isinstance(self._estimator, NodePerturbation):
            # A loss may hide a NaN in x, as accuracy does, but here it would reach the gradients.
            mean.add_(self._x.sum(), alpha=0)
        self._mean.send(mean)
        self._gradient = self._estimator.gradient(self._losses, self._noise)

    def _apply_update(self) -> None:
        if isinstance(self._estimator, ModuleWeightPerturbation):
            self._estimator.update_statistics()
        self._update(self._gradient, self._losses)

    def evaluate(self, x: Any, y: Any, key: int) -> float:
        """The mean loss of the population. It changes nothing in the module."""
        self._noise.key.fill_(key % 2**32 - 2**31)
        self._x = self._x.copy_(x) if self._captured else x
        self._run_forward()
        for pairs, losses in zip(self._chunks, self._chunk_losses, strict=True):
            losses.copy_(self._losses_of(pairs, y).view_as(losses))
        self._run_estimate()
        return self._mean.read()

    def update(self, lr: float, step: int) -> None:
        self._update.set_rate(lr, step)
        self._run_update()
        for parameter, gradient in zip(self._update.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def close(self) -> None:
        for replay in (self._run_update, self._run_estimate, self._run_forward):
            replay.close()
        vars(self).clear()  # its replays refer back to it
