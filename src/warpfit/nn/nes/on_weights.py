"""Noise on the weights: for a stack, where it is never stored, and for any module."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from warpfit.nn.nes.batching import InTurn, Refusal
from warpfit.nn.nes.stack import Stack
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise


class OnWeights:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters, self._sizes = parameters, [p.numel() for p in parameters]
        self._starts = dict(zip(parameters, [0, *accumulate(self._sizes)], strict=False))

    def gradient(self, losses: Tensor, noise: Noise) -> Tensor:
        """Flat, from `losses (2, pairs, 1)`."""
        weights = (losses[0] - losses[1]).div_(losses.numel())
        return perturb.correlate(weights, len(noise.sigma), noise)[0].div_(noise.sigma)


class OnStackWeights(OnWeights):
    """All of the stack's parameters must be among those that are trained."""

    def __init__(self, stack: Stack, parameters: list[Tensor], samples: int) -> None:
        super().__init__(parameters)
        self._stack, self._samples = stack, samples

    def cells_for_a_member(self) -> int:
        """The most that are held at once, with room for the loss."""
        widest = max(block.layer.out_features for block in self._stack.blocks)
        widest = max(widest, self._stack.blocks[0].layer.in_features)
        matrices = 0 if perturb.has_kernels(self._parameters[0]) else 2 * max(self._sizes)
        return 4 * self._samples * widest + matrices

    def prepare(self, x: Tensor) -> None:
        self._rows = self._stack.rows(x).view(-1)
        self._masks = [block.draw_masks(len(x), x) for block in self._stack.blocks]

    def outputs(self, noise: Noise) -> Tensor:
        values = self._rows
        for block, masks in zip(self._stack.blocks, self._masks, strict=True):
            stages, bias = block.stages(), block.layer.bias
            biases = None if bias is None else perturb.spread(bias, noise.at(self._starts[bias]))
            for stage in stages:
                ending = (biases, block.activation) if stage is stages[-1] else (None, "identity")
                own = noise.at(self._starts[stage.parameter])
                values = perturb.product(values, stage.matrix, stage.after, own, *ending)
            values = block.finish(values, masks)
        return values.view(2 * len(noise.pairs), self._samples, -1)


class _Allocations(TorchDispatchMode):
    """Adds up the bytes of all results, which is more than are held at once."""

    bytes = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.bytes += sum(
                x.numel() * x.itemsize for x in tree_leaves(result) if isinstance(x, Tensor)
            )
        return result


def _copied(x: Any) -> Any:
    """A module may work on its input in place."""
    return x.clone() if isinstance(x, Tensor) else x


class OnAnyWeights(OnWeights):
    def __init__(self, module: nn.Module, parameters: list[Tensor], x: Any) -> None:
        super().__init__(parameters)
        self._module, self._refusal = module, Refusal()
        # PyTorch's own tying of weights fails to restore a layer that is used twice.
        self._slots: dict[str, Tensor] = {
            name: parameter
            for prefix, part in module.named_modules()
            for name, parameter in part.named_parameters(prefix, False, remove_duplicate=False)
            if parameter in self._starts
        }
        with _Allocations() as allocations:
            functional_call(module, self._buffers(), (_copied(x),), tie_weights=False)
        self._working_bytes = allocations.bytes

    def _buffers(self) -> dict[str, Tensor]:
        """Copies, so that no member leaves its statistics behind."""
        return {name: buffer.clone() for name, buffer in self._module.named_buffers()}

    def cells_for_a_member(self) -> int:
        """Batched operations often copy their operands first."""
        return 2 * (sum(self._sizes) + self._working_bytes // self._parameters[0].itemsize + 1)

    def prepare(self, x: Any) -> None:
        self._x, self._centre = x, torch.cat([p.flatten() for p in self._parameters])
        self._seed = int(torch.randint(2**62, (), device="cpu"))

    def _call(self, weights: Tensor, buffers: dict[str, Tensor]) -> Any:
        """Every call draws the same dropout, which would otherwise swamp a pair's difference."""
        parts = dict(zip(self._parameters, weights.split(self._sizes), strict=True))
        own = buffers | {name: parts[p].view(p.shape) for name, p in self._slots.items()}
        device = self._centre.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(self._seed)
            if device.type == "cuda":
                torch.cuda.manual_seed(self._seed)
            return functional_call(self._module, own, (_copied(self._x),), tie_weights=False)

    def outputs(self, noise: Noise) -> Any:
        members = perturb.spread(self._centre, noise).flatten(0, 1)
        with self._refusal as batched:
            if batched:
                # Counters, such as batch normalisation's, are read as numbers, so they stay single.
                buffers = self._buffers()
                axes = {name: 0 if b.is_floating_point() else None for name, b in buffers.items()}
                for name in (name for name, axis in axes.items() if axis == 0):
                    buffers[name] = buffers[name].expand(len(members), *buffers[name].shape).clone()
                return vmap(self._call, (0, axes or None), randomness="same")(members, buffers)
        return InTurn(self._call(weights, self._buffers()) for weights in members)

    def update_statistics(self) -> None:
        """Such as batch normalisation's, at the weights with no noise."""
        if any(part.training and part._buffers for part in self._module.modules()):
            self._module(_copied(self._x))
