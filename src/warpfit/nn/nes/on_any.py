"""Noise on the weights of any module, whose members run under `vmap` or in turn."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_map_only

from warpfit.nn.nes.batching import Loss, Refusal
from warpfit.nn.nes.on_weights import OnWeights
from warpfit.nn.nes.rules import views
from warpfit.nn.nes.watching import Allocations, KeptAttributes, Substitution
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise


def _slots(module: nn.Module, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Each place once. PyTorch's own tying fails to restore a layer that is used twice."""
    for prefix, part in module.named_modules():
        yield from getattr(part, f"named_{kind}")(prefix, recurse=False, remove_duplicate=False)


def _copied(x: Any) -> Any:
    """A module may work on its input in place."""
    return tree_map_only(Tensor, torch.clone, x)


class OnAnyWeights(OnWeights):
    def __init__(
        self, module: nn.Module, parameters: list[Tensor], loss: Loss, x: Any, y: Any
    ) -> None:
        super().__init__(parameters)
        self._module, self._loss, self._refusal = module, loss, Refusal()
        trained = {name: p for name, p in _slots(module, "parameters") if p in self._starts}
        self._swapped = trained | dict(_slots(module, "buffers"))
        self._own_buffers = list(module.buffers())
        self.prepare(x)
        with Allocations() as allocations, KeptAttributes(module) as attributes:
            output = self._output(self._centre, self._buffers())
            reads = loss.reads(parameters, output, y)
        self._working_bytes, self._has_state = allocations.bytes, attributes.changed
        # Then the loss must run within its member's call, to see that member's values.
        self._together = reads or attributes.changed

    def cells_for_a_member(self) -> int:
        """Batched operations often copy their operands first."""
        return 2 * (sum(self._sizes) + self._working_bytes // self._parameters[0].itemsize + 1)

    def prepare(self, x: Any) -> None:
        self._x, self._centre = x, torch.cat([p.flatten() for p in self._parameters])
        self._seed = int(torch.randint(2**62, (), device="cpu"))

    def _buffers(self, *members: int) -> list[Tensor]:
        """Copies, so that no member leaves its statistics behind. Counters stay single."""
        return [
            (b.expand(*members, *b.shape) if members and b.is_floating_point() else b).clone()
            for b in self._own_buffers
        ]

    def _views(self, weights: Tensor) -> dict[Tensor, Tensor]:
        return dict(zip(self._parameters, views(weights, self._parameters), strict=True))

    def _output(self, weights: Tensor, buffers: list[Tensor]) -> Any:
        """Every call draws the same dropout, which would otherwise swamp a pair's difference."""
        copies = zip(self._own_buffers, buffers, strict=True)
        values, device = self._views(weights) | dict(copies), weights.device
        own = {name: values[t] for name, t in self._swapped.items()}
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(self._seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(self._seed)
            return functional_call(self._module, own, (_copied(self._x),), tie_weights=False)

    def _score(self, weights: Tensor, buffers: list[Tensor], y: Any) -> Tensor:
        with KeptAttributes(self._module):
            output = self._output(weights, buffers)
            with Substitution(self._views(weights)) if self._together else nullcontext():
                return self._loss.mean(output, y, weights)

    def losses(self, noise: Noise, y: Any) -> Tensor:
        members = perturb.spread(self._centre, noise).flatten(0, 1)
        with self._refusal as batched, KeptAttributes(self._module):
            if batched:
                buffers = self._buffers(len(members))
                axes = 0, [0 if b.is_floating_point() else None for b in buffers]
                if self._together:
                    return vmap(self._score, axes, randomness="same")(members, buffers, y=y)
                outputs = vmap(self._output, axes, randomness="same")(members, buffers)
                return self._loss.of_members(outputs, y, len(members), members)
        return torch.stack([self._score(weights, self._buffers(), y) for weights in members])

    def update_statistics(self) -> None:
        """Such as batch normalisation's, at the weights with no noise."""
        if self._has_state or any(m.training and m._buffers for m in self._module.modules()):
            self._module(_copied(self._x))
