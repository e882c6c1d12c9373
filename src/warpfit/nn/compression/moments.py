"""Running sums over a layer's inputs, whose size does not depend on how much data there is."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from warpfit.nn.factored import widened

_WIDEST = 5000  # inputs; a wider layer's moments are those of its outputs, if they are fewer
_PATCHES = 256  # of a sample; neighbouring ones say much the same
UNSEEN_ROWS = 0.2  # of the weight of an embedding's rows
_RIDGE, _LEAST_RIDGE = 0.2, 0.01  # with as many rows as features, and with very many
_ROUNDING = {torch.float32: 1e-5, torch.float64: 1e-12}  # of a sum, and ample
_ROWS, _COLUMNS = 4096, 768  # of a block of the sums


def by_groups(layer: Any) -> Tensor:
    """Its weight as `(groups, outputs, inputs)`. A convolution's inputs are a patch."""
    return widened(layer.weight.detach()).flatten(1).unflatten(0, (getattr(layer, "groups", 1), -1))


def _patches(layer: Any, x: Tensor, generator: torch.Generator) -> Tensor:
    """Some of those that a convolution sees, as rows."""
    x = x if x.ndim == layer.weight.ndim else x[None]
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = nn.functional.pad(x, layer._reversed_padding_repeated_twice, mode)
    steps = zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(steps, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    x = x.movedim(1, layer.weight.ndim - 1)
    places = x.shape[: layer.weight.ndim - 1]
    if (count := math.prod(places)) > (most := max(_ROWS, _PATCHES * len(x))):
        chosen = torch.randint(count, (most,), generator=generator, device="cpu").to(x.device)
        x = x[torch.unravel_index(chosen, places)]
    return x.reshape(-1, layer.groups * layer.weight[0].numel())


def _unexplained(moment: Tensor, count: int) -> float:
    """The share of a feature's variance that up to `count` others do not predict."""
    order = np.random.default_rng(0).permutation(moment.shape[1])
    some = torch.from_numpy(order[: max(count, 1)]).to(moment.device)
    part = moment[:, some][:, :, some]
    pivots = torch.linalg.cholesky(part).diagonal(dim1=1, dim2=2).square()
    last = slice(3 * len(some) // 4, None)
    return float(pivots[:, last].sum() / part.diagonal(dim1=1, dim2=2)[:, last].sum())


class Moments:
    """The mean and covariance of each group's inputs, or of their products if `of_outputs`."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.rows, self.device = layer, 0, widened(layer.weight[:0]).device
        self.groups, self._inputs = getattr(layer, "groups", 1), layer.weight[0].numel()
        outputs = len(layer.weight) // self.groups
        self.of_outputs = self._inputs > max(_WIDEST, outputs)
        self.width = outputs if self.of_outputs else self._inputs
        self.nbytes = self.groups * self.width**2 * max(layer.weight.itemsize, 4)
        self._generator = torch.Generator().manual_seed(0)
        self.ridge_root: Tensor
        self._miss_sums: Any = 0
        self._miss_products: Any = 0

    def add(self, x: Tensor, misses: Tensor | None = None) -> None:
        """`misses` are what a linear layer's outputs lack, for `regression`."""
        if not isinstance(self.layer, nn.Linear):
            x = _patches(self.layer, x, self._generator)
        x = x.reshape(-1, self.groups, self._inputs)
        for start in range(0, len(x), _ROWS):
            features = self._add_block(widened(x[start : start + _ROWS]).transpose(0, 1))
            if misses is not None:
                block = widened(misses.reshape(1, len(x), -1)[:, start : start + _ROWS])
                self._miss_sums += block.sum(1, keepdim=True)
                self._miss_products += block.mT @ features

    def _add_block(self, x: Tensor) -> Tensor:
        if not self.rows:
            self._input_sums = x.new_zeros(self.groups, 1, self._inputs, dtype=torch.float64)
        self._input_sums += x.sum(1, keepdim=True)
        if self.of_outputs:
            x = x @ by_groups(self.layer).mT
        if not self.rows:
            # Near the mean and of size 1, so that float32 neither cancels nor overflows.
            self._origin, self._unit = x.mean(1, keepdim=True), float(x.abs().max()) or 1.0
            self._sums = torch.zeros_like(self._origin)
            self._products = x.new_zeros(self.groups, self.width, self.width)
        x = (x - self._origin).div_(self._unit)
        self._sums += x.sum(1, keepdim=True)
        for start in range(0, self.width, _COLUMNS):  # only the upper triangle
            band = x[..., start : start + _COLUMNS].mT
            self._products[:, start : start + _COLUMNS, start:].baddbmm_(band, x[..., start:])
        self.rows += x.shape[1]
        return x

    def is_finite(self) -> bool:
        return not self.rows or bool(self._products.diagonal(dim1=1, dim2=2).isfinite().all())

    def mean(self) -> Tensor:
        """Of the inputs, as `(groups, inputs, 1)`."""
        return self._input_sums.mT / self.rows

    def metric(self, *, centred: bool) -> Tensor:
        """The covariance or the second moment, in float64 and in its own units.

        A ridge keeps the directions that the data happened not to show. It grows with what the
        features leave unexplained of each other, and falls with the rows. A value is in as many
        patches as a kernel has cells, so that many patches count as one row. It also sets
        `ridge_root`, in the units of the inputs.
        """
        upper, shift = self._products.double() / self.rows, self._sums.double() / self.rows
        moment = upper.triu().add_(upper.triu(1).mT).baddbmm_(shift.mT, shift, alpha=-1)
        mean = self._origin.double() / self._unit + shift
        variances = moment.diagonal(dim1=1, dim2=2).clamp_(min=0)
        floor = 1e-4 * float(variances.mean()) + 1e-9 * float(mean.square().mean()) or 1.0
        scales = variances + variances.median() + floor
        rounding = self.width**0.5 * _ROUNDING[self._products.dtype]
        variances += rounding * (scales + shift[:, 0].square())
        rows = self.rows / self.layer.weight[0, 0].numel()
        share = _unexplained(moment, int(min(rows / 4, 512)))
        ridge = share * (_LEAST_RIDGE + _RIDGE * self.width / rows) * scales
        variances += ridge
        self.ridge_root = ridge.sqrt()[:, None] * self._unit
        if self.of_outputs:  # that of white inputs which would give the same
            self.ridge_root = self.ridge_root.norm() / (by_groups(self.layer).double().norm() or 1)
        return moment if centred else moment.baddbmm_(mean.mT, mean)

    def regression(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that predict the misses from the inputs."""
        centred = self.layer.bias is not None
        products, misses = (x.double() / self.rows for x in (self._miss_products, self._miss_sums))
        about = self._sums.double() / self.rows if centred else -self._origin.double() / self._unit
        root = torch.linalg.cholesky(self.metric(centred=centred))
        weight = torch.cholesky_solve((products - misses.mT @ about).mT, root).mT / self._unit
        if self.of_outputs:
            weight = weight @ by_groups(self.layer).double()
        return weight[0], (misses.mT - weight @ self.mean()).flatten()


class Usage:
    """How much each row of an embedding or a head counts: lookups, and predicted probabilities."""

    def __init__(self, weight: Tensor) -> None:
        self._counts = widened(weight[:1]).new_zeros(len(weight), dtype=torch.float64)
        self._predicted = torch.zeros_like(self._counts)

    def add(self, indices: Tensor) -> None:
        indices = indices.flatten().to(self._counts.device)
        self._counts += indices.bincount(minlength=len(self._counts))

    def add_scores(self, logits: Tensor) -> None:
        for block in logits.split(256):
            self._predicted += widened(block).softmax(1).nan_to_num_().sum(0).to(self._counts)

    def shares(self) -> Tensor:
        """They sum to 1. Part is spread evenly, for the words and positions that the data lacks."""
        seen = self._counts + self._predicted
        return (1 - UNSEEN_ROWS) * seen / seen.sum().clamp(min=1) + UNSEEN_ROWS / len(seen)
