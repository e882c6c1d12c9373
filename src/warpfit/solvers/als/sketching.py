"""Whether a fit gains by a sketch of its data, and the passes that make one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from warpfit.data.operands.pattern import Pattern
from warpfit.data.operands.protocols import Operand, TtmOperand
from warpfit.data.operands.sketch import SketchOperand
from warpfit.ops.hashed import hashed_rows
from warpfit.ops.multilinear import Matrices, mode_products, unfold
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.runtime.device import is_gpu
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.subspace import eigenpairs
from warpfit.solvers.tucker.hooi import STEPS, Hooi

Widths = list[int | None]  # of each mode's basis, or None for a mode that is left alone

_SWEEPS = 2  # of HOOI. They take three passes over a tensor of three modes
_SPARE = 8  # the least directions beyond the rank
_LEAST_MAX_ITER = 24
_USUAL_SWEEPS, _FEW_SWEEPS = 48, 18  # of a fit to the data itself
_MOST_WASTE = 0.15  # of a short fit's time, on a sketch that turns out to be of no use
_MOST_MISSED = 0.01  # of the squared norm within the sketch, and of that outside it


class _Costs(NamedTuple):
    """In the time of one multiplication of a pass."""

    read: float  # a cell, from the device's memory
    row: float  # one multiplication in float64, on a factor or a chain
    sweep: float  # the launches or calls of one
    sketch: float  # the same for making a sketch


_ON_GPU, _ON_CPU = _Costs(32, 6, 6e9, 3e11), _Costs(4, 2, 3e7, 1e8)


def widths_for(shape: Sequence[int], rank: int, repeats: Sequence[int] | None = None) -> Widths:
    """A mode has so many `repeats` of each direction, if blocks of cells are held out."""
    wanted = [rank * count + max(_SPARE, rank // 2) for count in repeats or [1] * len(shape)]
    return [own if 4 * own <= 3 * size else None for own, size in zip(wanted, shape, strict=True)]


def applies(operand: Operand, settings: Settings) -> bool:
    """Only a fit that runs until it converges may choose where its sweeps are made."""
    return (
        operand.nnz is None
        and operand.missing is None
        and operand.squared_norm > 0
        and sum(size > 1 for size in operand.shape) > 2
        and settings.tol > 0
        and settings.max_iter >= _LEAST_MAX_ITER
        and not settings.is_constrained
    )


def pays(operand: Operand, widths: Widths, rank: int, columns: int) -> bool:
    """For models of up to that rank, with so many components in all."""
    pairs = [(width, size) for width, size in zip(widths, operand.shape, strict=True) if width]
    if not pairs:
        return False
    costs, group = _ON_GPU if is_gpu(operand.device) else _ON_CPU, operand.shards.group
    cells, read = math.prod(operand.shape) / group.size, costs.read * operand.slowdown
    core = math.prod(width or size for width, size in zip(widths, operand.shape, strict=True))
    updates = costs.sweep + 3 * costs.row * sum(operand.shape) * rank * columns
    direct = 1.5 * cells * (columns + read) + updates
    projections = costs.sweep + 2 * columns * sum(width * size for width, size in pairs)
    sketched = 1.5 * core * (columns + costs.read) + updates + projections
    chains = (2 * STEPS + 1) * costs.row * core * sum(size for _, size in pairs)
    first_look = 2 * cells * (max(width for width, _ in pairs) + read) + chains + costs.sketch / 2
    whole = _SWEEPS * first_look + _USUAL_SWEEPS * sketched + 4 * direct
    start = 8 * cells * (rank + _SPARE + read)
    is_safe = first_look <= _MOST_WASTE * (start + _FEW_SWEEPS * direct)
    return not group.any(not (is_safe and 2 * whole <= start + _USUAL_SWEEPS * direct))


def largest_of_noise(shape: Sequence[int]) -> float:
    """A bound on the squared weight of a component of white noise, whose variance is 1."""
    return sum(map(math.sqrt, shape)) ** 2


def _serves(core: Tensor, widths: Widths, ranks: Sequence[int], operand: Operand) -> bool:
    """Whether models of these rising ranks would be nearly the same on the sketch as on the data.

    A factor could gain from at most `rank` directions that were left out, and from each no more
    than from the weakest that was kept. So those must be faint, and hold little but white noise.
    Spare components fit noise, which is nearly all outside, so they must not be the most.
    """
    unfolded = {mode: unfold(core, mode) for mode, width in enumerate(widths) if width}
    grams = {mode: rows @ rows.T for mode, rows in unfolded.items()}
    spectra = {mode: torch.linalg.eigvalsh(gram.cpu()).numpy() for mode, gram in grams.items()}
    inside, whole = float(next(iter(spectra.values())).sum()), operand.squared_norm
    outside = max(whole - inside, 2 * operand.noise * whole)  # any less is lost in that difference
    rounding = max(100 * operand.noise**2, 1e-14) * whole
    variance = outside / (math.prod(operand.shape) - core.numel())
    lone = variance * largest_of_noise(operand.shape)
    missed, beyond_noise, signals = 0.0, 0.0, 0
    for mode, squares in spectra.items():
        of_noise = variance * largest_of_noise([operand.shape[mode], unfolded[mode].shape[1]])
        missed += ranks[-1] * float(squares[0])
        beyond_noise += ranks[-1] * max(float(squares[0]) - of_noise - rounding, 0)
        signals = max(signals, int((squares > 2 * of_noise + lone + rounding).sum()))
    is_faint = missed <= _MOST_MISSED * inside and beyond_noise <= _MOST_MISSED * outside
    return not operand.shards.group.any(not (is_faint and 2 * signals > ranks[0]))


def _by_class(
    core: Tensor, bases: Matrices, pattern: Pattern
) -> tuple[Tensor, list[Tensor | None]]:
    """With directions that each lie in one class, so that the held-out cells are exactly zero.

    A fit would otherwise gain without bound by growing there.
    """
    split, classes = [*bases], [*pattern.classes]
    for mode, basis in enumerate(bases):
        if basis is None:
            continue
        present, parts, rows = classes[mode].unique(), [], unfold(core, mode)
        squares, directions = eigenpairs(rows @ rows.T)
        weighted = squares.clamp(min=0).sqrt()[:, None] * directions @ basis
        for members in classes[mode] == present[:, None]:
            own = weighted[:, members]
            leading = eigenpairs(own @ own.T)[1][: min(len(basis) // len(present), own.shape[1])]
            parts.append(basis.new_zeros(len(leading), len(members)))
            parts[-1][:, members] = orthonormalise(normalize(leading @ own, eps=1e-300))
        split[mode] = torch.cat(parts)
        classes[mode] = torch.cat([c.expand(len(p)) for c, p in zip(present, parts, strict=True)])
    turns = [
        None if old is None or new is None else new @ old.T
        for old, new in zip(bases, split, strict=True)
    ]
    kept = pattern._replace(classes=classes).mask(range(core.ndim))
    return mode_products(core, turns) * kept, split


def sketch_of(
    operand: TtmOperand, widths: Widths, ranks: Sequence[int] = (), pattern: Pattern | None = None
) -> SketchOperand | None:
    """By HOOI from fixed random bases. None if the sketch would not serve some `ranks`.

    It allocates what Tucker's sweeps do.
    """
    drawn = [
        normalize(hashed_rows(width, size, operand.device)) if width else None
        for width, size in zip(widths, operand.shape, strict=True)
    ]
    hooi = Hooi(drawn, operand.squared_norm)
    for _ in hooi.sweeps(operand, _SWEEPS):
        if ranks and not _serves(hooi.core, widths, ranks, operand):
            return None
    core, bases = hooi.core, operand.shards.joined(hooi.factors)
    if pattern is not None:
        core, bases = _by_class(core, bases, pattern)
    outside = operand.squared_norm - float(core.square().sum())
    is_blurred = outside < max(100 * operand.noise, 1e-9) * operand.squared_norm
    if operand.shards.group.any(is_blurred):
        outside = operand.tucker_residual(core, bases)
    return SketchOperand(operand, core, bases, outside, pattern)
