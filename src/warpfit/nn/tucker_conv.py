import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn import factored

_OPTIONS = "stride", "padding", "dilation", "groups", "padding_mode"


def _of_the_core(name: str) -> property:
    return property(
        lambda layer: getattr(layer.core, name), lambda layer, new: setattr(layer.core, name, new)
    )


class TuckerConv2d(nn.Module):
    """A convolution as three: 1 × 1 to fewer channels, the kernel on those, and 1 × 1 back.

    The options are those of `torch.nn.Conv2d`. See docs/layers.md.

    Args:
        rank: The `(out, in)` channels of the middle one, which `groups` must divide, or one number
            for both. None leaves out the 1 × 1 convolution on that side.
    """

    kernel_size, stride, padding, dilation, padding_mode = map(
        _of_the_core, ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        rank: int | Sequence[int | None],
        *,
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = checks.at_least(in_channels, "in_channels", 1)
        self.out_channels = checks.at_least(out_channels, "out_channels", 1)
        self.groups = checks.at_least(groups, "groups", 1)
        shape = self.out_channels, self.in_channels
        self.rank = factored.checked_ranks(rank, shape, "(out_channels, in_channels)")
        outer, inner = factored.kept_sizes(self.rank, shape)
        if math.gcd(*shape, outer, inner) % groups:
            raise ValueError(f"groups={groups} must divide the channels {shape} and rank {rank}")
        common: dict[str, Any] = {"groups": groups, "device": device, "dtype": dtype}
        self.reduce = nn.Conv2d(shape[1], inner, 1, bias=False, **common) if self.rank[1] else None
        self.core = nn.Conv2d(
            *(inner, outer, kernel_size, stride, padding, dilation),
            bias=bias and not self.rank[0],
            padding_mode=padding_mode,
            **common,
        )
        self.expand = nn.Conv2d(outer, shape[0], 1, bias=bias, **common) if self.rank[0] else None
        self.reset_parameters()

    @property
    def bias(self) -> Tensor | None:
        return (self.expand or self.core).bias

    def _factors(self) -> list[Tensor]:
        """Views `(groups, channels, rank)`, of those that there are: the outputs', the inputs'."""
        views = []
        if self.expand is not None:
            views.append(self.expand.weight[:, :, 0, 0].unflatten(0, (self.groups, -1)))
        if self.reduce is not None:
            views.append(self.reduce.weight[:, :, 0, 0].unflatten(0, (self.groups, -1)).mT)
        return views

    @torch.no_grad()
    def reset_parameters(self) -> None:
        inputs = self.in_channels // self.groups * math.prod(self.core.kernel_size)
        factors = [group for factor in self._factors() for group in factor]
        factored.start_randomly(self.core.weight, factors, self.bias, inputs, self.out_channels)

    @classmethod
    def from_conv(cls, layer: nn.Conv2d, rank: int | Sequence[int | None]) -> Self:
        """The nearest layer of that rank, by `wf.tucker` on each group. `layer` is not changed."""
        weight, groups = factored.weight_of(layer, nn.Conv2d), layer.groups
        sizes: Any = weight.shape[1] * groups, len(weight), tuple(weight.shape[2:])
        options = {name: getattr(layer, name) for name in _OPTIONS}
        options |= {"bias": layer.bias is not None, "device": "meta", "dtype": weight.dtype}
        new = factored.in_place_of(layer, cls(sizes[0], sizes[1], sizes[2], rank, **options))
        ranks = *(r and r // groups for r in new.rank), None, None
        with torch.no_grad():
            parts = new.core.weight.unflatten(0, (groups, -1)), *new._factors()
            for group, whole in enumerate(weight.chunk(groups)):
                core, factors = factored.decomposed(whole, ranks)
                for part, values in zip(parts, (core, *factors), strict=True):
                    part[group] = values
        return new

    def to_dense(self) -> Tensor:
        """The weight that `torch.nn.Conv2d` would need."""
        whole, factors = self.core.weight.unflatten(0, (self.groups, -1)), self._factors()
        if self.expand is not None:
            whole = torch.einsum("gpqhw,gop->goqhw", whole, factors[0])
        if self.reduce is not None:
            whole = torch.einsum("goqhw,giq->goihw", whole, factors[-1])
        return whole.flatten(0, 1)

    def forward(self, input: Tensor) -> Tensor:
        x = self.core(input if self.reduce is None else self.reduce(input))
        return x if self.expand is None else self.expand(x)
