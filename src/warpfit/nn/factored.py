"""What the Tucker layers share: their ranks, their initialisation, and n-mode products."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.decomposition.tucker import tucker
from warpfit.runtime.device import is_gpu

Ranks = tuple[int | None, ...]  # None leaves a mode whole, with no factor
Replacement = TypeVar("Replacement", bound=nn.Module)


def checked_ranks(rank: Any, shape: Sequence[int], modes: str) -> Ranks:
    """`modes` names the shape in errors."""
    is_list = isinstance(rank, Iterable) and not isinstance(rank, str)
    ranks = list(rank) if is_list else [rank] * len(shape)
    if len(ranks) != len(shape):
        raise ValueError(f"rank needs one entry for each of {modes}, {tuple(shape)}, but is {rank}")
    result = tuple(None if r is None else checks.at_least(r, "rank", 1) for r in ranks)
    if any(r and r > size for r, size in zip(result, shape, strict=True)):
        raise ValueError(f"rank {result} must be at most {modes}, {tuple(shape)}, in every mode")
    return result


def core_shape(ranks: Ranks, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(rank or size for rank, size in zip(ranks, shape, strict=True))


def weight_of(layer: Any, kind: Any) -> Tensor:
    if not isinstance(layer, kind):
        raise TypeError(f"layer must be a torch.nn.{kind.__name__}, not {type(layer).__name__}")
    if type(layer).forward is not kind.forward:
        raise TypeError(f"a {type(layer).__name__} has a forward of its own, which would be lost")
    if nn.parameter.is_lazy(layer.weight) or layer.weight.is_meta:
        raise ValueError("the layer has no weights yet. Load them, or call it once")
    if not layer.weight.is_floating_point():
        raise TypeError(f"the layer's weight must be real floats, not {layer.weight.dtype}")
    if not layer.weight.isfinite().all():
        raise ValueError("the layer's weight has NaN or infinity")
    return layer.weight.detach()


def linear_on(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A layer that shares their memory."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.detach(), weight.requires_grad)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), bias.requires_grad)
    return layer


def widened(x: Tensor) -> Tensor:
    """In float32 at least, and on a device that has float64."""
    device = x.device if is_gpu(x.device) else "cpu"
    return x.to(device, torch.promote_types(x.dtype, torch.float32))


def norm(x: Tensor) -> float:
    """It does not overflow."""
    peak = float(torch.linalg.vector_norm(x, torch.inf)) if x.numel() else 0
    return peak and peak * float(widened(x).div(peak).square_().sum()) ** 0.5


def decompose(weight: Tensor, ranks: Ranks) -> tuple[Tensor, list[Tensor]]:
    """The core, and a `(size, rank)` factor for each mode that has a rank."""
    if not any(ranks):
        return weight, []
    core, factors = tucker(weight, ranks, tol=1e-4, random_state=0, progress=False)
    return core, [factor for factor, rank in zip(factors, ranks, strict=True) if rank]


def materialise(layer: Any, new: Replacement) -> Replacement:
    """Allocate `new`, which is on the meta device, with the bias, device and flags of `layer`."""
    new.to_empty(device=layer.weight.device).train(layer.training)
    # A parametrized weight is computed, so its own flag depends on the mode.
    bias = getattr(layer, "bias", None)
    new.requires_grad_(any(p.requires_grad for p in layer.parameters() if p is not bias))
    if bias is not None and isinstance(new.bias, Tensor):
        new.bias.detach().copy_(bias.detach())
        new.bias.requires_grad_(bias.requires_grad)
    return new


@torch.no_grad()
def initialise(
    core: Tensor, factors: Iterable[Tensor], bias: Tensor | None, inputs: int, outputs: int
) -> None:
    """With orthonormal factors, the whole weight has the norm that PyTorch would give it."""
    for factor in factors:
        wide = torch.promote_types(factor.dtype, torch.float32)
        factor.copy_(nn.init.orthogonal_(torch.empty_like(factor, dtype=wide)))
    core.uniform_(-(bound := math.sqrt(outputs / core.numel())), bound)
    if bias is not None:
        bias.uniform_(-(inputs**-0.5), inputs**-0.5)


class ModeProduct(NamedTuple):
    """One n-mode product in a layer. It acts on the middle axis of a view `(-1, depth, after)`."""

    parameter: Tensor
    matrix: Tensor  # (columns, depth): a view of the parameter
    after: int

    def __call__(self, x: Tensor) -> Tensor:
        depth = self.matrix.shape[1]
        if self.after == 1:
            return nn.functional.linear(x.reshape(-1, depth), self.matrix)
        x = x.reshape(-1, depth, self.after)
        return torch.bmm(self.matrix.expand(x.shape[0], -1, -1), x)

    def transposed(self) -> "ModeProduct":
        return self._replace(matrix=self.matrix.T)

    def gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """The gradient of the contiguous parameter, from `grad`, that of the result for `x`."""
        sides = [(grad, self.matrix.shape[0]), (x, self.matrix.shape[1])]
        views = [t.view(-1, size, self.after) for t, size in sides]
        left, right = views if self.matrix.is_contiguous() else views[::-1]
        if self.after >= min(self.matrix.shape):  # the batch's products take less room than copies
            return torch.bmm(left, right.mT).sum(0)
        return left.mT.flatten(0, 1).T @ right.mT.flatten(0, 1)
