import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from warpfit.data.inputs import checks
from warpfit.nn import factored
from warpfit.nn.factored import ModeProduct
from warpfit.ops.kron_matmul import layer as kron_layer
from warpfit.ops.multilinear import mode_products
from warpfit.products.dispatch import can_bypass_dispatcher
from warpfit.runtime.device import KERNEL_DTYPES, is_gpu

_PARTS = itemgetter("core", "factor_0", "factor_1", "factor_2", "factor_3", "bias")


def _checked_shape(shape: Any, name: str) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    if not sizes:
        raise ValueError(f"{name} must have at least one mode")
    return tuple(checks.at_least(size, f"each size in {name}", 1) for size in sizes)


class TuckerLinear(nn.Module):
    """A linear layer whose weight is a Tucker model.

    Like `torch.nn.Linear`, it maps `(..., in_features)` to `(..., out_features)`. The weight is
    folded to a tensor of shape `in_shape + out_shape`, and held as a small core and a factor for
    each mode. The input is multiplied by those in turn, so the whole weight is never built.

    Parameters
    ----------
    in_shape : int or sequence of int
        How the input features are folded, such as `(28, 28)` for 784. An int is a single mode.
    out_shape : int or sequence of int
        How the output features are folded.
    rank : int or sequence of (int or None)
        The size of the core along each mode of `in_shape + out_shape`, or one number for all. None
        leaves a mode whole, with no factor. No rank may exceed the size of its mode.
    bias : bool, default=True
        Whether to add a trained bias to the output.
    device : str or torch.device, default=None
        Where the parameters are made. None is PyTorch's default device.
    dtype : torch.dtype, default=None
        The type of the parameters. None is PyTorch's default type.

    Attributes
    ----------
    core : torch.nn.Parameter
        The core. Its output modes come first, as in the weight of `torch.nn.Linear`.
    factor_0, factor_1, ... : torch.nn.Parameter or None
        The factor of each mode of `in_shape + out_shape`, in that order, of shape `(size, rank)`.
        It is None for a mode that is left whole.
    bias : torch.nn.Parameter or None
        Of shape `(out_features,)`.
    in_shape, out_shape : tuple of int
        The two foldings.
    in_features, out_features : int
        The products of `in_shape` and of `out_shape`.
    rank : tuple of (int or None)
        The rank of each mode.

    Notes
    -----
    It is an ordinary module: autograd, `state_dict`, autocast, `torch.compile` and `torch.export`
    work. `torch.jit.script` and `torch.fx.symbolic_trace` are not supported.

    It runs warpfit's kernel on a GPU under `torch.no_grad()`, in float32 or float64, if each side
    has two modes with ranks and at most 16,384 features. Other calls use PyTorch's products.
    Fewer parameters are not always quicker: a small layer's time is that of its kernel launches.
    The kernel makes one for a lone sample, and three for a batch.

    See Also
    --------
    TuckerConv2d : The same for a convolution.
    compress : Choose the foldings and ranks for a whole network.

    References
    ----------
    Liu, X.-Y., Zhang, Z., Wang, Z., Lu, H., Wang, X. and Walid, A. (2022). High-performance tensor
    learning primitives using GPU tensor cores. IEEE Transactions on Computers.

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> _ = torch.manual_seed(0)
    >>> layer = wf.nn.TuckerLinear((28, 28), (16, 32), rank=8)
    >>> sum(p.numel() for p in layer.parameters())  # torch.nn.Linear(784, 512) has 401,920
    5440
    >>> x = torch.rand(5, 784)
    >>> torch.allclose(layer(x), x @ layer.to_dense().T + layer.bias, atol=1e-5)
    True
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
        self._kept = factored.core_shape(self.rank, shape)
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
        """Draw new random parameters from PyTorch's generator.

        The factors are orthonormal, and the core is uniform, with a scale that gives the whole
        weight about the norm of a new `torch.nn.Linear`'s.
        """
        factors = [factor for factor in self._factors() if factor is not None]
        factored.initialise(self.core, factors, self.bias, self.in_features, self.out_features)

    @classmethod
    def _like(cls, layer: Any, in_shape: Any, out_shape: Any, rank: Any) -> Self:
        """With the bias of `layer`, and its weights still to be set."""
        weight, has_bias = layer.weight, layer.bias is not None
        new = cls(in_shape, out_shape, rank, bias=has_bias, device="meta", dtype=weight.dtype)
        if weight.shape != (new.out_features, new.in_features):
            raise ValueError(
                f"in_shape {new.in_shape} and out_shape {new.out_shape} must multiply to the "
                f"layer's {weight.shape[1]} inputs and {len(weight)} outputs"
            )
        return factored.materialise(layer, new)

    @torch.no_grad()
    def _assign(self, core: Tensor, factors: list[Tensor]) -> None:
        self.core.copy_(core.reshape(self.core.shape))
        own = [factor for factor in self._factors() if factor is not None]
        for parameter, factor in zip(own, factors, strict=True):
            parameter.copy_(factor.reshape(parameter.shape))

    @classmethod
    def from_linear(
        cls,
        layer: nn.Linear,
        in_shape: int | Sequence[int],
        out_shape: int | Sequence[int],
        rank: int | Sequence[int | None],
    ) -> Self:
        """Approximate a trained linear layer, by `warpfit.tucker` on its weight.

        At full rank the new layer gives the same output, up to rounding.

        Parameters
        ----------
        layer : torch.nn.Linear
            The layer to approximate. It is not changed.
        in_shape : int or sequence of int
            How to fold the inputs. The sizes must multiply to `layer.in_features`.
        out_shape : int or sequence of int
            How to fold the outputs. The sizes must multiply to `layer.out_features`.
        rank : int or sequence of (int or None)
            The rank of each mode, as for the class.

        Returns
        -------
        TuckerLinear
            A new layer with the bias, type, device, training mode and `requires_grad` of `layer`.

        Raises
        ------
        TypeError
            If `layer` is not a `torch.nn.Linear`, has a `forward` of its own, or is not real.
        ValueError
            If its weight is not loaded or not finite, or if the other arguments do not fit it.
        """
        weight = factored.weight_of(layer, nn.Linear)
        new = cls._like(layer, in_shape, out_shape, rank)
        core, factors = factored.decompose(weight.T.reshape(new.in_shape + new.out_shape), new.rank)
        new._assign(core.reshape(new._core_matrix().T.shape).T, factors)
        return new

    def to_dense(self) -> Tensor:
        """Build the weight that `torch.nn.Linear` would need for the same output.

        Returns
        -------
        torch.Tensor
            Of shape `(out_features, in_features)`. Gradients flow through it.
        """
        factors, split = self._factors(), len(self.in_shape)
        whole = mode_products(self.core, factors[split:] + factors[:split])
        return whole.reshape(self.out_features, self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer.

        Parameters
        ----------
        input : torch.Tensor
            Of shape `(..., in_features)`. The features are one flat axis, not `in_shape`.

        Returns
        -------
        torch.Tensor
            Of shape `(..., out_features)`.
        """
        x = input  # named as in nn.Linear, for callers who use the keyword
        if self._two_by_two and not torch.compiler.is_compiling():
            try:
                parts = x, *_PARTS(self._parameters)  # ten times quicker than as attributes
            except KeyError:  # one is pruned or parametrized
                parts = x, self.core, *self._factors(), self.bias
            parts = parts[:-1] if parts[-1] is None else parts
            if can_bypass_dispatcher(parts):
                run = _kernels(
                    x.shape, self.in_shape, self.out_shape, self._kept, x.dtype, x.device
                )
                if run:
                    return run(*map(Tensor.contiguous, parts))
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input's last axis must have {self.in_features} features, but its shape is "
                f"{tuple(x.shape)}. Flatten the axes of in_shape"
            )
        if len(self.rank) == 2:
            (first, last), bias = self._factors(), self.bias
            x = linear(x if first is None else x @ first, self.core, bias if last is None else None)
            return x if last is None else linear(x, last, bias)
        for product in self._mode_products():
            x = product(x)
        y, bias = x.reshape(*input.shape[:-1], self.out_features), self.bias
        return y if bias is None else y + bias.to(y.dtype)  # autocast's type stays

    def _factors(self) -> list[Any]:
        return [getattr(self, name) for name in self._names]

    def _core_matrix(self) -> Tensor:
        return self.core.reshape(math.prod(self._kept[len(self.in_shape) :]), -1)

    def _mode_products(self) -> list[ModeProduct]:
        """The first mode's products are batched, so they go where the tensor is smallest."""
        factors, split = self._factors(), len(self.in_shape)
        reductions = [
            ModeProduct(factors[mode], factors[mode].T, math.prod(self._kept[mode + 1 : split]))
            for mode in reversed(range(split))
            if self.rank[mode]
        ]
        expansions = [
            ModeProduct(factors[mode], factors[mode], math.prod(self._kept[mode + 1 :]))
            for mode in range(split, len(factors))
            if self.rank[mode]
        ]
        return [*reductions, ModeProduct(self.core, self._core_matrix(), 1), *expansions]

    def extra_repr(self) -> str:
        """Describe the layer for `repr`.

        Returns
        -------
        str
            The foldings, the ranks, and whether there is a bias.
        """
        return f"{self.in_shape}, {self.out_shape}, rank={self.rank}, bias={self.bias is not None}"


@lru_cache(maxsize=1024)
def _kernels(
    given: torch.Size,
    in_shape: Any,
    out_shape: Any,
    kept: Any,
    dtype: torch.dtype,
    device: torch.device,
) -> kron_layer.Layer | None:
    """For an input of the `given` shape. A lone sample's time is the host's, so this is cached."""
    if is_gpu(device) and dtype in KERNEL_DTYPES and given[-1:] == (math.prod(in_shape),):
        return kron_layer.prepare(given[:-1], in_shape + out_shape, kept, dtype, device)
    return None
