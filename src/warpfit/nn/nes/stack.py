"""Recognise a module that is a plain stack of dense and Tucker layers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from warpfit.nn.factored import ModeProduct
from warpfit.nn.hooks import has_hooks
from warpfit.nn.tucker_linear import TuckerLinear
from warpfit.ops.gemv.reference import ACTIVATIONS

_FUSED = {nn.ReLU: "relu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_ELEMENTWISE = {*_FUSED, nn.GELU, nn.SiLU, nn.ELU, nn.LeakyReLU, nn.Softplus, nn.Hardtanh}
_ROWWISE = {nn.Softmax, nn.LogSoftmax}


@dataclass
class Block:
    """A layer, the activation that kernels apply for it, and the other modules before the next."""

    layer: Any
    activation: str = "identity"
    others: list[nn.Module] = field(default_factory=list)

    def products(self) -> list[ModeProduct]:
        if isinstance(self.layer, TuckerLinear):
            return self.layer._mode_products()
        return [ModeProduct(self.layer.weight, self.layer.weight, 1)]

    def activate(self, values: Tensor) -> Tensor:
        """In place."""
        return ACTIVATIONS[self.activation](values)

    def draw_masks(self, samples: int, like: Tensor) -> list[Tensor | None]:
        """For each of `others` that is a dropout. The whole population shares a sample's mask."""
        shape = samples, self.layer.out_features
        return [m(like.new_ones(shape)) if type(m) is nn.Dropout else None for m in self.others]

    def apply_others(self, values: Tensor, masks: list[Tensor | None]) -> Tensor:
        """`others`, on values whose last axis is the samples' rows laid end to end."""
        for module, mask in zip(self.others, masks, strict=True):
            if mask is None:
                values = module(values.view(-1, self.layer.out_features)).view(values.shape)
            else:
                values = values * mask.view(-1)
        return values


@dataclass
class Stack:
    head: list[nn.Module]  # what comes before the first layer
    blocks: list[Block]

    def trained(self) -> list[int]:
        """The blocks that have a parameter to train."""
        layers = enumerate(block.layer for block in self.blocks)
        return [i for i, layer in layers if any(p.requires_grad for p in layer.parameters())]

    def rows(self, x: Tensor) -> Tensor:
        for module in self.head:
            x = module(x.clone() if getattr(module, "inplace", False) else x)
        return x.contiguous()

    def random_outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Two different batches, within the range of the last activations, as a loss may demand."""
        last, generator = self.blocks[-1], torch.Generator(x.device).manual_seed(0)
        draws = x.new_empty(2, len(x) * last.layer.out_features).normal_(generator=generator)
        values = last.activate(torch.stack([draws[0], 3 * draws[1] + 1]))
        rows, others = last.apply_others(values, last.draw_masks(len(x), x)).view(2, len(x), -1)
        return rows, others

    def signature(self) -> tuple[Any, ...]:
        """All that a captured CUDA graph depends on, apart from the values of the parameters."""
        others = [*self.head, *(module for block in self.blocks for module in block.others)]
        parameters = (p for block in self.blocks for p in block.layer._parameters.values())
        return (
            *((module, module.extra_repr()) for module in others),
            *((block.layer, block.activation, len(block.others)) for block in self.blocks),
            *((p.data_ptr(), p.requires_grad) for p in parameters if p is not None),
        )


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    if (
        isinstance(module, nn.Sequential)
        and type(module).forward is nn.Sequential.forward
        and not has_hooks(module)
    ):
        for child in module:
            yield from _leaves(child)
    else:
        yield module


def _is_samplewise(module: Any) -> bool:
    kind = type(module)
    return (
        kind in _ELEMENTWISE or kind is nn.Dropout or (kind in _ROWWISE and module.dim in (1, -1))
    )


def _accepts(layer: Any, x: Tensor, width: int | None) -> bool:
    dtype, device = x.dtype, x.device
    for p in layer._parameters.values():
        if p is not None and not (p.dtype is dtype and p.device == device and p.is_contiguous()):
            return False
    return layer.in_features == width and layer.out_features > 0


def as_stack(module: nn.Module, x: Any) -> Stack | None:
    """None unless the module is a stack that gives one row for each sample of `x`."""
    if type(x) is not torch.Tensor or x.ndim < 2 or x.layout != torch.strided:
        return None
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None
    stack, width = Stack([], []), x.shape[1] if x.ndim == 2 else None
    for leaf in _leaves(module):
        last = stack.blocks[-1] if stack.blocks else None
        if has_hooks(leaf):
            return None
        if type(leaf) is nn.Identity or (type(leaf) is nn.Dropout and not leaf.training):
            continue
        if type(leaf) is nn.Flatten and (leaf.start_dim, leaf.end_dim) == (1, -1):
            width = width or x.numel() // len(x)
            stack.head += [] if last else [leaf]
        elif type(leaf) in (nn.Linear, TuckerLinear) and _accepts(leaf, x, width):
            stack.blocks.append(Block(leaf))
            width = stack.blocks[-1].layer.out_features
        elif last and type(leaf) in _FUSED and last.activation == "identity" and not last.others:
            last.activation = _FUSED[type(leaf)]
        elif _is_samplewise(leaf):
            (last.others if last else stack.head).append(leaf)
        else:
            return None
    return stack if stack.blocks else None
