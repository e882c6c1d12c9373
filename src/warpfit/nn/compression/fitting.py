"""The layer of each size that best keeps a layer's outputs, or with no data its weight.

With L Lᵀ the inputs' moment, the outputs' error is ‖(W − Ŵ) L‖. So it is W L that is truncated.
"""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.linalg import cholesky, solve_triangular

from warpfit.nn.compression import rank_selection
from warpfit.nn.compression.layers import Factored, blank
from warpfit.nn.compression.moments import UNSEEN_ROWS, Moments, by_groups
from warpfit.nn.compression.rank_selection import Candidate, truncations
from warpfit.nn.factored import norm, widened
from warpfit.nn.tucker_conv import TUCKER_CONVOLUTIONS
from warpfit.nn.tucker_linear import TuckerLinear

_LOOKUPS = 5  # how much more they count than a typical direction of a tied head
_BLOCK = 8192  # rows of a tall weight that are in float64 at a time


class Fit(Protocol):
    @property
    def candidates(self) -> list[Candidate]: ...

    def layer_for(self, candidate: Candidate) -> Factored: ...

    def unseen_error(self, new: Factored) -> float:
        """The root mean square that inputs unlike the data would add to its outputs' error."""
        return 0


def _eigenbasis(gram: Tensor) -> tuple[Tensor, Tensor]:
    """Largest first."""
    values, vectors = torch.linalg.eigh(gram)
    return values.flip(-1).clamp(min=0), vectors.flip(-1)


def _normalised(weight: Tensor) -> tuple[Tensor, float]:
    scale = float(weight.abs().max()) or 1.0
    return weight.double() / scale, scale


def _components(weight: Tensor, root: Tensor, shares: Tensor | None) -> tuple[Tensor, ...]:
    """`left @ right` is `weight`, with components in order of `energy`. `root` is L.

    `shares` weigh the rows. One of the two factors has components of length 1.
    """
    if shares is None and weight.shape[1] <= weight.shape[2]:
        scaled, scale = _normalised(weight)
        whitened = scaled @ root
        energy, left = _eigenbasis(whitened @ whitened.mT)
        return left.to(weight.dtype), (left.mT @ scaled * scale).to(weight.dtype), energy
    scale, gram = float(weight.abs().max()) or 1.0, torch.zeros_like(root)
    for start in range(0, weight.shape[1], _BLOCK):
        rows = weight[:, start : start + _BLOCK].double() / scale
        weighed = rows if shares is None else rows * shares[start : start + _BLOCK, None]
        gram.baddbmm_(weighed.mT, rows)
    energy, basis = _eigenbasis(root.mT @ gram @ root)
    right = solve_triangular(root, basis.mT, upper=False, left=False)
    lengths = right.norm(dim=2, keepdim=True)
    mixing = root @ basis * lengths.mT
    left = torch.cat(
        [(rows.double() @ mixing).to(weight.dtype) for rows in weight.split(_BLOCK, 1)], 1
    )
    return left, (right / lengths).to(weight.dtype), energy


class KeepingNorm(Fit):
    """For a linear layer or a convolution, with no data."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    @property
    def candidates(self) -> list[Candidate]:
        if isinstance(self._layer, nn.Linear):
            return rank_selection.linear_candidates(self._layer.weight)
        return rank_selection.convolution_candidates(self._layer.weight, self._layer.groups)

    def layer_for(self, candidate: Candidate) -> Factored:
        if candidate.shapes:
            return TuckerLinear.from_linear(self._layer, *candidate.shapes, candidate.ranks)
        return TUCKER_CONVOLUTIONS[type(self._layer)].from_conv(self._layer, candidate.ranks)


class LowRankTable(Fit):
    """For an embedding, whose rows count by their `shares`, and the inputs of a tied `head`."""

    def __init__(
        self, layer: Any, shares: Tensor | None = None, head: Moments | None = None
    ) -> None:
        self._layer, weight = layer, by_groups(layer)
        metric = torch.eye(weight.shape[2], dtype=torch.float64, device=weight.device)[None]
        if head:
            moment = head.metric(centred=False)
            metric = _LOOKUPS * torch.linalg.eigvalsh(moment).median() * metric + moment
        self._core, right, energy = _components(weight, cholesky(metric), shares)
        self._factor = right.mT
        self._candidates = truncations(energy.T, (*weight.mT.shape, 1), whole=1)

    @property
    def candidates(self) -> list[Candidate]:
        return self._candidates

    def layer_for(self, candidate: Candidate) -> Factored:
        new, rank = blank(self._layer, None, candidate.ranks), candidate.ranks[0]
        new._assign(self._core[..., :rank], [self._factor[..., :rank]])
        return new

    def unseen_error(self, new: Factored) -> float:
        lost = widened(self._layer.weight) - widened(new.to_dense())
        return norm(lost) * (UNSEEN_ROWS / lost.numel()) ** 0.5


class LowRank:
    """Two products, which mix a layer's inputs and then expand them to its outputs."""

    def __init__(self, layer: Any, moments: Moments, shares: Tensor | None = None) -> None:
        self._layer, weight = layer, by_groups(layer)
        metric = moments.metric(centred=layer.bias is not None)
        if moments.of_outputs:
            self._energy, left = _eigenbasis(metric)
            self._left = left.to(weight.dtype)
            self._right = self._left.mT @ weight
        else:
            self._left, self._right, self._energy = _components(weight, cholesky(metric), shares)

    @property
    def candidates(self) -> list[Candidate]:
        groups, outputs, inputs = *self._left.shape[:2], self._right.shape[2]
        if not isinstance(self._layer, nn.Linear):
            return truncations(self._energy.sum(0)[:, None], (groups, outputs, inputs, 1), whole=1)
        plain = truncations(self._energy, (1, inputs, outputs, 1), ((inputs,), (outputs,)), whole=0)
        # A weight that has such a structure of its own is better kept folded.
        return plain + rank_selection.linear_candidates(self._layer.weight, least_modes=4)

    def layer_for(self, candidate: Candidate) -> Factored:
        if len(candidate.ranks) > 2:
            return KeepingNorm(self._layer).layer_for(candidate)
        rank = max(r or 0 for r in candidate.ranks) // len(self._left)
        new = blank(self._layer, candidate.shapes, candidate.ranks)
        new._assign(self._right[:, :rank], [self._left[..., :rank]])
        return new


class ChannelTucker:
    """A convolution on fewer channels at both ends.

    The input channels are turned to an ordered basis, as if a patch's cells were uncorrelated. In
    that basis the first columns of W L are the regression on the first channels, since L is
    triangular. So one factorisation gives the best kernel, and its error, for every rank.
    """

    def __init__(self, layer: Any, moments: Moments) -> None:
        self._layer = layer
        weight, self._scale = _normalised(by_groups(layer))
        groups, outputs, width = weight.shape
        channels, self._cells = layer.weight.shape[1], width // layer.weight.shape[1]
        by_cells = channels, self._cells
        metric = moments.metric(centred=layer.bias is not None).view(groups, *by_cells, *by_cells)
        root = cholesky(metric.diagonal(dim1=2, dim2=4).mean(3))
        rows = weight.unflatten(2, by_cells).mT.flatten(1, 2) @ root
        basis = _eigenbasis(rows.mT @ rows)[1]
        self._reduce = solve_triangular(root.mT, basis, upper=True)
        for _ in range(2):  # its rows, and then its columns
            turned = self._reduce.mT @ metric.reshape(groups, channels, -1)
            metric = turned.view(groups, width, width).mT
        root = cholesky(metric)
        self._whitened = (rows @ basis).unflatten(1, (outputs, -1)).mT.flatten(2) @ root
        self._root = root.to(torch.promote_types(layer.weight.dtype, torch.float32))
        core = _eigenbasis(self._whitened @ self._whitened.mT)[1].mT @ self._whitened
        energy = core.unflatten(2, by_cells).square().sum((0, 3))
        self.candidates = truncations(energy, (groups, outputs, *by_cells))

    def layer_for(self, candidate: Candidate) -> Factored:
        outer, inner = (rank and rank // len(self._root) for rank in candidate.ranks)
        reduce, factors = self._reduce[..., :inner], []
        width = reduce.shape[2] * self._cells
        core, root = self._whitened[..., :width], self._root[:, :width, :width].double()
        if outer:
            factors.append(_eigenbasis(core @ core.mT)[1][..., :outer])
            core = factors[0].mT @ core
        core = solve_triangular(root, core, upper=False, left=False) * self._scale
        if inner:
            orthonormal, reduce = torch.linalg.qr(reduce)
            factors.append(orthonormal)
        new = blank(self._layer, None, candidate.ranks)
        new._assign(reduce[:, None] @ core.unflatten(2, (-1, self._cells)), factors)
        return new


class KeepingOutputs(Fit):
    """For a linear layer or a convolution. Its bias makes up for what is lost of the mean input."""

    def __init__(self, layer: Any, moments: Moments, shares: Tensor | None) -> None:
        self._layer, self._mean = layer, moments.mean()
        has_kernel = layer.weight[0, 0].numel() > 1 and not moments.of_outputs
        self._fit = ChannelTucker(layer, moments) if has_kernel else LowRank(layer, moments, shares)
        self._ridge_root = moments.ridge_root

    @property
    def candidates(self) -> list[Candidate]:
        return self._fit.candidates

    def _lost(self, new: Factored) -> Tensor:
        weight = by_groups(self._layer)
        return weight - widened(new.to_dense()).reshape(weight.shape)

    def layer_for(self, candidate: Candidate) -> Factored:
        new = self._fit.layer_for(candidate)
        if isinstance(bias := new.bias, Tensor):
            lost = self._lost(new)
            bias += (lost @ self._mean.to(lost.dtype)).flatten().to(bias)
        return new

    def unseen_error(self, new: Factored) -> float:
        lost = self._lost(new)
        return norm(lost * self._ridge_root.to(lost.dtype)) / len(self._layer.weight) ** 0.5
