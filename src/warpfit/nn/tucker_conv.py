import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from warpfit.data.inputs import checks
from warpfit.nn import factored

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_OPTIONS = "stride", "padding", "dilation", "groups", "padding_mode"
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _core_property(name: str) -> property:
    return property(
        lambda layer: getattr(layer.core, name), lambda layer, new: setattr(layer.core, name, new)
    )


class TuckerConv(nn.Module):
    """What the convolutions of one, two and three dimensions share."""

    _plain: ClassVar[type[Convolution]]
    kernel_size, stride, padding, dilation, padding_mode = map(
        _core_property, ["kernel_size", "stride", "padding", "dilation", "padding_mode"]
    )

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        rank: int | Sequence[int | None],
        *,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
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
        outer, inner = factored.core_shape(self.rank, shape)
        if math.gcd(*shape, outer, inner) % groups:
            raise ValueError(f"groups={groups} must divide the channels {shape} and rank {rank}")
        common: dict[str, Any] = {"groups": groups, "device": device, "dtype": dtype}
        plain = self._plain
        self.reduce = plain(shape[1], inner, 1, bias=False, **common) if self.rank[1] else None
        self.core = plain(
            *(inner, outer, kernel_size, stride, padding, dilation),
            bias=bias and not self.rank[0],
            padding_mode=padding_mode,
            **common,
        )
        self.expand = plain(outer, shape[0], 1, bias=bias, **common) if self.rank[0] else None
        self.reset_parameters()

    @property
    def bias(self) -> Tensor | None:
        """The bias, of shape `(out_channels,)`, or None."""
        return (self.expand or self.core).bias

    def _factors(self) -> list[Tensor]:
        """Views `(groups, channels, rank)` of the output and input factors, where they exist."""
        views = []
        if self.expand is not None:
            views.append(self.expand.weight.flatten(1).unflatten(0, (self.groups, -1)))
        if self.reduce is not None:
            views.append(self.reduce.weight.flatten(1).unflatten(0, (self.groups, -1)).mT)
        return views

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new random parameters from PyTorch's generator.

        The factors are orthonormal, and the core is uniform, with a scale that gives the whole
        weight about the norm of a new `torch.nn.Conv2d`'s.
        """
        inputs = self.in_channels // self.groups * math.prod(self.core.kernel_size)
        factors = [group for factor in self._factors() for group in factor]
        factored.initialise(self.core.weight, factors, self.bias, inputs, self.out_channels)

    @classmethod
    def _like(cls, layer: Any, rank: Any) -> Self:
        """With the options, bias and memory format of `layer`, and its weights still to be set."""
        options = {name: getattr(layer, name) for name in _OPTIONS}
        options |= {"bias": layer.bias is not None, "device": "meta", "dtype": layer.weight.dtype}
        new = cls(layer.in_channels, layer.out_channels, layer.kernel_size, rank, **options)
        if not layer.weight.is_contiguous() and (last := _CHANNELS_LAST.get(layer.weight.ndim)):
            new.to(memory_format=last)  # type: ignore[call-overload]
        return factored.materialise(layer, new)

    @torch.no_grad()
    def _assign(self, core: Tensor, factors: list[Tensor]) -> None:
        """Each has an axis of groups first. The factors are as `_factors` gives them."""
        self.core.weight.copy_(core.reshape(self.core.weight.shape))
        for view, values in zip(self._factors(), factors, strict=True):
            view.copy_(values)

    @classmethod
    def from_conv(cls, layer: Convolution, rank: int | Sequence[int | None]) -> Self:
        """Approximate a trained convolution, by `warpfit.tucker` on the weight of each group.

        At full rank the new layer gives the same output, up to rounding.

        Parameters
        ----------
        layer : torch.nn.Conv1d, torch.nn.Conv2d or torch.nn.Conv3d
            The layer to approximate, of as many dimensions as this class. It is not changed.
        rank : int or pair of (int or None)
            The output and input ranks, as for the class.

        Returns
        -------
        TuckerConv1d, TuckerConv2d or TuckerConv3d
            A new layer with the bias, options, type, device, training mode and `requires_grad` of
            `layer`.

        Raises
        ------
        TypeError
            If `layer` is not such a convolution, has a `forward` of its own, or is not real.
        ValueError
            If its weight is not loaded or not finite, or if the other arguments do not fit it.
        """
        weight = factored.weight_of(layer, cls._plain)
        new, groups = cls._like(layer, rank), layer.groups
        ranks = *(r and r // groups for r in new.rank), *[None] * (weight.ndim - 2)
        models = (factored.decompose(whole, ranks) for whole in weight.chunk(groups))
        cores, factors = zip(*models, strict=True)
        new._assign(torch.stack(cores), [*map(torch.stack, zip(*factors, strict=True))])
        return new

    def to_dense(self) -> Tensor:
        """Build the weight that PyTorch's convolution would need for the same output.

        Returns
        -------
        torch.Tensor
            Of shape `(out_channels, in_channels // groups, *kernel_size)`.
            Gradients flow through it.
        """
        whole, factors = self.core.weight.unflatten(0, (self.groups, -1)), self._factors()
        if self.expand is not None:
            whole = torch.einsum("gpq...,gop->goq...", whole, factors[0])
        if self.reduce is not None:
            whole = torch.einsum("goq...,giq->goi...", whole, factors[-1])
        return whole.flatten(0, 1)

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer.

        Parameters
        ----------
        input : torch.Tensor
            Of shape `(batch, in_channels, *sizes)`, or the same with no batch axis.

        Returns
        -------
        torch.Tensor
            With `out_channels` channels, and the sizes that PyTorch's convolution gives.
        """
        x = self.core(input if self.reduce is None else self.reduce(input))
        return x if self.expand is None else self.expand(x)


class TuckerConv2d(TuckerConv):
    """A two-dimensional convolution whose weight is a Tucker model over its channels.

    It is three convolutions: 1 × 1 to fewer channels, the kernel on those, and 1 × 1 to the output
    channels. The options mean what they mean in `torch.nn.Conv2d`.

    Parameters
    ----------
    in_channels : int
        The channels of the input.
    out_channels : int
        The channels of the output.
    kernel_size : int or pair of int
        The height and width of the kernel.
    rank : int or pair of (int or None)
        The `(out, in)` channels of the middle convolution, or one number for both. They may not
        exceed `(out_channels, in_channels)`. None leaves out the 1 × 1 convolution on that side.
    stride : int or pair of int, default=1
        The step between positions of the kernel.
    padding : int, pair of int, "valid" or "same", default=0
        The cells added at each edge of the input.
    dilation : int or pair of int, default=1
        The spacing of the kernel's cells.
    groups : int, default=1
        The number of separate groups of channels. It must divide both numbers of channels and both
        ranks.
    bias : bool, default=True
        Whether to add a trained bias to the output.
    padding_mode : {"zeros", "reflect", "replicate", "circular"}, default="zeros"
        What the added cells hold.
    device : str or torch.device, default=None
        Where the parameters are made. None is PyTorch's default device.
    dtype : torch.dtype, default=None
        The type of the parameters. None is PyTorch's default type.

    Attributes
    ----------
    reduce : torch.nn.Conv2d or None
        The first 1 × 1 convolution. It is None if the input rank is None.
    core : torch.nn.Conv2d
        The convolution with the kernel, on few channels.
    expand : torch.nn.Conv2d or None
        The last 1 × 1 convolution. It is None if the output rank is None.
    bias : torch.nn.Parameter or None
        Of shape `(out_channels,)`. It belongs to the last of the convolutions.
    rank : pair of (int or None)
        The output and input ranks.
    in_channels, out_channels, groups : int
        As given.
    kernel_size, stride, padding, dilation, padding_mode : tuple or str
        Those of `core`. Setting one sets it there.

    Notes
    -----
    It is an ordinary module: autograd, `state_dict`, autocast, `torch.compile` and `torch.export`
    work. `torch.jit.script` and `torch.fx.symbolic_trace` are not supported. All three convolutions
    are PyTorch's own.

    See Also
    --------
    TuckerConv1d, TuckerConv3d : The same in one and in three dimensions.
    TuckerLinear : The same for a linear layer.
    compress : Choose the ranks for a whole network.

    References
    ----------
    Kim, Y.-D., Park, E., Yoo, S., Choi, T., Yang, L. and Shin, D. (2016). Compression of deep
    convolutional neural networks for fast and low power mobile applications. ICLR.
    https://arxiv.org/abs/1511.06530

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> _ = torch.manual_seed(0)
    >>> layer = wf.nn.TuckerConv2d(32, 64, 3, rank=(16, 8), padding=1)
    >>> sum(p.numel() for p in layer.parameters())  # torch.nn.Conv2d(32, 64, 3) has 18,496
    2496
    >>> x = torch.rand(2, 32, 10, 10)
    >>> dense = torch.nn.functional.conv2d(x, layer.to_dense(), layer.bias, padding=1)
    >>> torch.allclose(layer(x), dense, atol=1e-5)
    True
    """

    _plain = nn.Conv2d


class TuckerConv1d(TuckerConv):
    """`TuckerConv2d` in one dimension, in place of `torch.nn.Conv1d`.

    Parameters
    ----------
    in_channels, out_channels, kernel_size
        As in `torch.nn.Conv1d`.
    rank : int or pair of (int or None)
        The `(out, in)` channels of the middle convolution, as in `TuckerConv2d`.
    stride, padding, dilation, groups, bias, padding_mode, device, dtype
        As in `torch.nn.Conv1d`.

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> wf.nn.TuckerConv1d(32, 64, 3, rank=(16, 8))(torch.rand(2, 32, 10)).shape
    torch.Size([2, 64, 8])
    """

    _plain = nn.Conv1d


class TuckerConv3d(TuckerConv):
    """`TuckerConv2d` in three dimensions, in place of `torch.nn.Conv3d`.

    Parameters
    ----------
    in_channels, out_channels, kernel_size
        As in `torch.nn.Conv3d`.
    rank : int or pair of (int or None)
        The `(out, in)` channels of the middle convolution, as in `TuckerConv2d`.
    stride, padding, dilation, groups, bias, padding_mode, device, dtype
        As in `torch.nn.Conv3d`.

    Examples
    --------
    >>> import torch
    >>> import warpfit as wf
    >>> wf.nn.TuckerConv3d(32, 64, 3, rank=(16, 8))(torch.rand(2, 32, 5, 5, 5)).shape
    torch.Size([2, 64, 3, 3, 3])
    """

    _plain = nn.Conv3d


TUCKER_CONVOLUTIONS = {kind._plain: kind for kind in (TuckerConv1d, TuckerConv2d, TuckerConv3d)}
