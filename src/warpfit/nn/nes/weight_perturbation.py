"""Weight perturbation: each member of the population is the module with noise on its weights."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils._pytree import tree_map_only

from warpfit.nn.nes.batching import Loss, Refusal
from warpfit.nn.nes.stack import Stack
from warpfit.nn.nes.tracing import AllocationCounter, AttributeRestorer, TensorSubstitution
from warpfit.nn.nes.updates import unflatten
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise
from warpfit.runtime.device import is_gpu


class WeightPerturbation:
    def __init__(self, parameters: list[Tensor], loss: Loss) -> None:
        self._parameters, self._loss = parameters, loss
        self._sizes = [p.numel() for p in parameters]
        self._offsets = dict(zip(parameters, [0, *accumulate(self._sizes)], strict=False))

    def gradient(self, losses: Tensor, noise: Noise) -> Tensor:
        """The estimate as one vector, from `losses (2, pairs, 1)`."""
        weights = (losses[0] - losses[1]).div_(losses.numel())
        return perturb.correlate(weights, len(noise.sigma), noise)[0].div_(noise.sigma)


class StackWeightPerturbation(WeightPerturbation):
    """For a stack whose parameters are all trained. Kernels draw the noise where they use it."""

    def __init__(self, stack: Stack, parameters: list[Tensor], loss: Loss, samples: int) -> None:
        super().__init__(parameters, loss)
        self._stack, self._samples = stack, samples

    def elements_per_member(self) -> int:
        """At the peak, with room for the loss."""
        widest = max(block.layer.out_features for block in self._stack.blocks)
        widest = max(widest, self._stack.blocks[0].layer.in_features)
        matrices = 0 if perturb.has_kernels(self._parameters[0]) else 2 * max(self._sizes)
        return 4 * self._samples * widest + matrices

    def prepare(self, x: Tensor) -> None:
        self._rows = self._stack.rows(x).view(-1)
        self._masks = [block.draw_masks(len(x), x) for block in self._stack.blocks]

    def members(self, noise: Noise) -> Tensor:
        """The outputs, `(members, samples, features)`."""
        values = self._rows
        for block, masks in zip(self._stack.blocks, self._masks, strict=True):
            products, bias = block.products(), block.layer.bias
            biases = None if bias is None else perturb.spread(bias, noise.at(self._offsets[bias]))
            for product in products:
                is_last = product is products[-1]
                epilogue = (biases, block.activation) if is_last else (None, "identity")
                own = noise.at(self._offsets[product.parameter])
                values = perturb.product(values, product.matrix, product.after, own, *epilogue)
            values = block.apply_others(values, masks)
        return values.view(2 * len(noise.pairs), self._samples, -1)

    def losses(self, outputs: Tensor, y: Any) -> Tensor:
        return self._loss.per_member(outputs, y, outputs)


def _named_tensors(module: nn.Module, kind: str) -> Iterator[tuple[str, Tensor]]:
    """Each attribute once. PyTorch's weight tying fails to restore a layer that is used twice."""
    for prefix, part in module.named_modules():
        yield from getattr(part, f"named_{kind}")(prefix, recurse=False, remove_duplicate=False)


def _copied(x: Any) -> Any:
    """A module may work on its input in place."""
    return tree_map_only(Tensor, torch.clone, x)


class ModuleWeightPerturbation(WeightPerturbation):
    """For any module. The members run under `vmap`, or in turn if the module refuses that."""

    def __init__(
        self, module: nn.Module, parameters: list[Tensor], loss: Loss, x: Any, y: Any
    ) -> None:
        super().__init__(parameters, loss)
        self._module, self._refusal = module, Refusal()
        trained = {
            name: p for name, p in _named_tensors(module, "parameters") if p in self._offsets
        }
        self._swapped = trained | dict(_named_tensors(module, "buffers"))
        self._own_buffers = list(module.buffers())
        self.prepare(x)
        with AllocationCounter() as allocations, AttributeRestorer(module) as attributes:
            output = self._output(self._centre, self._buffers())
            reads = loss.reads(parameters, output, y)
        self._working_bytes, self._has_state = allocations.bytes, attributes.changed
        # A loss that reads weights or stored attributes must run within its member's call.
        self._loss_needs_member = reads or attributes.changed

    def elements_per_member(self) -> int:
        """Batched operations often copy their operands first."""
        return 2 * (sum(self._sizes) + self._working_bytes // self._parameters[0].itemsize + 1)

    def prepare(self, x: Any) -> None:
        self._x, self._centre = x, torch.cat([p.flatten() for p in self._parameters])
        self._seed = int(torch.randint(2**62, (), device="cpu"))

    def _buffers(self, *members: int) -> list[Tensor]:
        """Copies, so that no member leaves its statistics behind. Counters are not batched."""
        return [
            (b.expand(*members, *b.shape) if members and b.is_floating_point() else b).clone()
            for b in self._own_buffers
        ]

    def _by_parameter(self, weights: Tensor) -> dict[Tensor, Tensor]:
        return dict(zip(self._parameters, unflatten(weights, self._parameters), strict=True))

    def _output(self, weights: Tensor, buffers: list[Tensor]) -> Any:
        """Every call draws the same dropout, which would otherwise swamp a pair's difference."""
        copies = zip(self._own_buffers, buffers, strict=True)
        values, device = self._by_parameter(weights) | dict(copies), weights.device
        own = {name: values[t] for name, t in self._swapped.items()}
        with torch.random.fork_rng([device] if is_gpu(device) else []):
            torch.default_generator.manual_seed(self._seed)
            if is_gpu(device):
                torch.cuda.manual_seed(self._seed)
            return functional_call(self._module, own, (_copied(self._x),), tie_weights=False)

    def _member_loss(self, weights: Tensor, buffers: list[Tensor], y: Any) -> Tensor:
        with AttributeRestorer(self._module):
            output = self._output(weights, buffers)
            with (
                TensorSubstitution(self._by_parameter(weights))
                if self._loss_needs_member
                else nullcontext()
            ):
                return self._loss.mean(output, y, weights)

    def members(self, noise: Noise) -> Tensor:
        """The weights, `(members, size)`. The module runs in `losses`, together with the loss."""
        return perturb.spread(self._centre, noise).flatten(0, 1)

    def losses(self, weights: Tensor, y: Any) -> Tensor:
        with self._refusal as batched, AttributeRestorer(self._module):
            if batched:
                buffers = self._buffers(len(weights))
                axes = 0, [0 if b.is_floating_point() else None for b in buffers]
                if self._loss_needs_member:
                    return vmap(self._member_loss, axes, randomness="same")(weights, buffers, y=y)
                outputs = vmap(self._output, axes, randomness="same")(weights, buffers)
                return self._loss.per_member(outputs, y, weights)
        return torch.stack([self._member_loss(member, self._buffers(), y) for member in weights])

    def update_statistics(self) -> None:
        """One pass with no noise, for state such as batch normalisation's running statistics."""
        if self._has_state or any(m.training and m._buffers for m in self._module.modules()):
            self._module(_copied(self._x))
