import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn import factored
from warpfit.nn.factored import Stage
from warpfit.ops import gemv, kron_matmul
from warpfit.ops.layout import contiguous
from warpfit.ops.multilinear import mode_products
from warpfit.products.routes import is_bare
from warpfit.runtime.device import KERNEL_DTYPES


def _checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    if not sizes:
        raise ValueError(f"{name} must have at least one mode")
    return tuple(checks.at_least(size, f"each size in {name}", 1) for size in sizes)


class TuckerLinear(nn.Module):
    """A linear layer whose weight, folded to `in_shape + out_shape`, is a Tucker model.

    Like `torch.nn.Linear`, it maps `(..., in_features)` to `(..., out_features)`. These are the
    products of the shapes. See docs/layers.md.

    Args:
        rank: One for all modes, or for each of `in_shape + out_shape`. None leaves a mode whole.
    """

    def __init__(
        self,
        in_shape: int | Sequence[int],
        out_shape: int | Sequence[int],
        rank: int | Sequence[int | None],
        *,
        bias: bool = True,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_shape = _checked_shape(in_shape, "in_shape")
        self.out_shape = _checked_shape(out_shape, "out_shape")
        self.in_features, self.out_features = math.prod(self.in_shape), math.prod(self.out_shape)
        shape, split = self.in_shape + self.out_shape, len(self.in_shape)
        self.rank = factored.checked_ranks(rank, shape, "in_shape + out_shape")
        self._kept = factored.kept_sizes(self.rank, shape)
        self._names = [f"factor_{mode}" for mode in range(len(shape))]
        self._two_by_two = split == len(self.out_shape) == 2 and all(self.rank)

        def parameter(*sizes: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(sizes, device=device, dtype=dtype))

        # The outputs' modes come first, as in nn.Linear. cuBLAS is quicker that way.
        self.core = parameter(*self._kept[split:], *self._kept[:split])
        for name, size, kept in zip(self._names, shape, self.rank, strict=True):
            self.register_parameter(name, parameter(size, kept) if kept else None)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter(self.out_features) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        factors = [factor for factor in self._factors() if factor is not None]
        factored.start_randomly(self.core, factors, self.bias, self.in_features, self.out_features)

    @classmethod
    def from_linear(
        cls,
        layer: nn.Linear,
        in_shape: int | Sequence[int],
        out_shape: int | Sequence[int],
        rank: int | Sequence[int | None],
    ) -> Self:
        """The nearest layer of that rank, by `wf.tucker`. `layer` is not changed."""
        weight = factored.weight_of(layer, nn.Linear)
        has_bias = layer.bias is not None
        new = cls(in_shape, out_shape, rank, bias=has_bias, device="meta", dtype=weight.dtype)
        if weight.shape != (new.out_features, new.in_features):
            raise ValueError(
                f"in_shape {new.in_shape} and out_shape {new.out_shape} must multiply to the "
                f"layer's {weight.shape[1]} inputs and {len(weight)} outputs"
            )
        folded = weight.T.reshape(new.in_shape + new.out_shape)
        core, factors = factored.decomposed(folded, new.rank)
        factored.in_place_of(layer, new)
        with torch.no_grad():
            new._core_matrix().copy_(core.reshape(new._core_matrix().T.shape).T)
            own = [factor for factor in new._factors() if factor is not None]
            for parameter, factor in zip(own, factors, strict=True):
                parameter.copy_(factor)
        return new

    def to_dense(self) -> Tensor:
        """The weight that `torch.nn.Linear` would need: `(out_features, in_features)`."""
        factors, split = self._factors(), len(self.in_shape)
        whole = mode_products(self.core, factors[split:] + factors[:split])
        return whole.reshape(self.out_features, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        x = input  # named as in nn.Linear, for callers who use the keyword
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input's last axis must have {self.in_features} features, but its shape is "
                f"{tuple(x.shape)}. Flatten the axes of in_shape"
            )
        bias = self.bias
        if self._two_by_two and x.is_cuda:
            parts = [x, self.core, *self._factors(), *([] if bias is None else [bias])]
            if is_bare(parts) and x.dtype in KERNEL_DTYPES:
                return self._by_kernels(*[part.contiguous() for part in parts])
        y = x
        for stage in self._stages():
            y = stage(y)
        y = y.reshape(*x.shape[:-1], self.out_features)
        return y if bias is None else y + bias.to(y.dtype)  # autocast's type stays

    def _by_kernels(self, x: Tensor, core: Tensor, *others: Tensor) -> Tensor:
        count, shape = x.numel() // self.in_features, self.in_shape + self.out_shape
        reduce, mix, expand = _kernels(count, shape, self._kept, x.dtype, x.device)
        reduced = reduce(x, others[0], others[1], None)
        if mix is None:
            mixed = nn.functional.linear(reduced, core.view(-1, reduced.shape[1]))
        else:
            mix(core, reduced, None, mixed := x.new_empty(self._kept[2] * self._kept[3]))
        y = expand(mixed, others[2], others[3], others[4] if len(others) > 4 else None)
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def _factors(self) -> list[Any]:
        return [getattr(self, name) for name in self._names]

    def _core_matrix(self) -> Tensor:
        return self.core.reshape(math.prod(self._kept[len(self.in_shape) :]), -1)

    def _stages(self) -> list[Stage]:
        """The first mode's products are batched, so they go where the tensor is smallest."""
        factors, split = self._factors(), len(self.in_shape)
        inward = [
            Stage(factors[mode], factors[mode].T, math.prod(self._kept[mode + 1 : split]))
            for mode in reversed(range(split))
            if self.rank[mode]
        ]
        outward = [
            Stage(factors[mode], factors[mode], math.prod(self._kept[mode + 1 :]))
            for mode in range(split, len(factors))
            if self.rank[mode]
        ]
        return [*inward, Stage(self.core, self._core_matrix(), 1), *outward]

    def extra_repr(self) -> str:
        return f"{self.in_shape}, {self.out_shape}, rank={self.rank}, bias={self.bias is not None}"


@lru_cache(maxsize=1024)
def _kernels(
    count: int, shape: Any, kept: Any, dtype: torch.dtype, device: torch.device
) -> tuple[kron_matmul.Product, gemv.Product | None, kron_matmul.Product]:
    core = contiguous((kept[2] * kept[3], kept[0] * kept[1]))
    return (
        kron_matmul.prepare(count, shape[:2], kept[:2], True, dtype, device),
        gemv.prepare(core, "identity", dtype, device) if count == 1 else None,
        kron_matmul.prepare(count, kept[2:], shape[2:], False, dtype, device),
    )
