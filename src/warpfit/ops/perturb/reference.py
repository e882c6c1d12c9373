from collections.abc import Iterator

import torch
from torch import Tensor

from warpfit.ops.gemv.reference import ACTIVATIONS
from warpfit.ops.perturb.noise import Noise, draws

_CELLS_AT_ONCE = 1 << 18  # which stay in a CPU's cache


def _blocks(noise: Noise, cells: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    step = max(_CELLS_AT_ONCE // max(cells, 1), 1)
    for first in range(0, len(noise.pairs), step):
        some = slice(first, first + step)
        yield some, draws(noise._replace(pairs=noise.pairs[some]), cells).to(like.dtype)


def spread(centre: Tensor, noise: Noise, activation: str) -> Tensor:
    cells = centre.shape[-1]
    sigma = noise.sigma[noise.start : noise.start + cells] if noise.sigma.ndim else noise.sigma
    out = centre.expand(2, len(noise.pairs), cells).clone(memory_format=torch.contiguous_format)
    for some, z in _blocks(noise, cells, centre):
        out[0, some] += z.mul_(sigma)
        out[1, some] -= z
    return ACTIVATIONS[activation](out)


def correlate(weights: Tensor, width: int, noise: Noise, squared: bool) -> Tensor:
    total = weights.new_zeros(weights.shape[1], width)
    for some, z in _blocks(noise, total.numel(), weights):
        z = z.square_().sub_(1) if squared else z
        total += z.view(-1, *total.shape).mul_(weights[some, :, None]).sum(0)
    return total


def through(
    centre: Tensor, noise: Noise, activation: str, weight: Tensor, bias: Tensor | None
) -> Tensor:
    rows = spread(centre, noise, activation).unflatten(2, (-1, weight.shape[1]))
    return torch.nn.functional.linear(rows, weight, bias).flatten(2)


def product(
    x: Tensor, matrix: Tensor, after: int, noise: Noise, bias: Tensor | None, activation: str
) -> Tensor:
    pairs, depth = len(noise.pairs), matrix.shape[1]
    flat = spread(matrix.as_strided((matrix.numel(),), (1,)), noise, "identity")
    matrices = flat.as_strided((2, pairs, *matrix.shape), (*flat.stride()[:2], *matrix.stride()))
    fibres = x.unflatten(-1, (-1, depth, after)).mT.flatten(-3, -2)
    out = (fibres @ matrices.mT).unflatten(2, (-1, after)).mT.reshape(2, pairs, -1).contiguous()
    if bias is not None:
        out.unflatten(2, (-1, bias.shape[-1])).add_(bias.unsqueeze(-2))
    return ACTIVATIONS[activation](out)
