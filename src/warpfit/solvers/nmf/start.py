"""Starting factors `(rank, size)`, in a problem's units. Every device gets the same ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.arrays import to_tensor
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.runtime.cpu.threads import for_each
from warpfit.solvers.nmf.problem import Problem
from warpfit.solvers.subspace import eigenpairs, scramble, unit_rows

_OVERSAMPLING = 10
_ITERATIONS = (4, 3)  # the second lot only where the singular values fall slowly
_SLOW_FALL = 0.75
_NEGLIGIBLE = 1e-6
# Samples after which a start of W may repeat. Its first update forgets all but its scale.
PERIOD = 512


def _singular_triplets(problem: Problem, rank: int) -> tuple[Tensor, list[Tensor]]:
    """The leading values, and both modes' vectors as rows, by subspace iteration."""
    shape = problem.operand.shape
    short = int(shape[1] <= shape[0])

    def across(rows: Tensor, mode: int) -> Tensor:
        return orthonormalise(unit_rows(problem.product(rows, mode))[0])

    basis = scramble(min(rank + _OVERSAMPLING, shape[short]), shape[short], 0)
    image = problem.product(across(basis, 1 - short), short)
    for iterations in _ITERATIONS:
        for _ in range(iterations):
            basis = across(orthonormalise(unit_rows(image)[0]), 1 - short)
            image = problem.product(basis, short)
        squares, turn = eigenpairs((image @ image.T).cpu())
        if len(basis) == shape[short] or squares[-1] <= _SLOW_FALL**2 * squares[rank - 1]:
            break
    turn = turn[:rank].to(image.device)
    vectors, values = unit_rows(turn @ image)
    # The start takes their roots, which would enlarge rounding noise.
    values = values.where(values > 8 * problem.operand.noise * values[0], 0)
    pair = [turn @ basis, vectors]
    return values / problem.observed_share, pair if short else pair[::-1]


def nndsvd(problem: Problem, rank: int, method: str, rng: np.random.RandomState) -> list[Tensor]:
    """Each singular pair's larger one-signed part (Boutsidis and Gallopoulos).

    Zeros are filled as scikit-learn would fill them if the data's largest value were 1. Its own
    fill changes the result with the data's unit.
    """
    values, vectors = _singular_triplets(problem, rank)
    sides = [[unit_rows((sign * rows).clamp(min=0)) for rows in vectors] for sign in (1, -1)]
    upper, lower = (left[1] * right[1] for left, right in sides)
    weights = (values * torch.maximum(upper, lower)).sqrt()[:, None]
    unit = math.sqrt(problem.operand.extremes[1] * problem.loss.scale) or 1

    def filled(factor: Tensor) -> Tensor:
        fill: Tensor | float = 0 if method == "nndsvd" else problem.mean / unit
        if method == "nndsvdar":
            draws = torch.from_numpy(np.abs(rng.standard_normal(factor.shape)) / 100)
            fill = fill * draws.to(factor.device)
        return factor.where(factor >= _NEGLIGIBLE * unit, fill)

    larger = (upper > lower)[:, None]
    return [filled(weights * a.where(larger, b)) for (a, _), (b, _) in zip(*sides, strict=True)]


def random_start(problem: Problem, rank: int, rng: np.random.RandomState) -> list[Tensor]:
    """The one that scikit-learn draws."""
    samples, features = problem.operand.shape
    h, w = rng.standard_normal((rank, features)), rng.standard_normal((samples, rank))
    return [torch.from_numpy(f).abs_().mul_(math.sqrt(problem.mean / rank)) for f in (w.T, h)]


def random_starts(
    problem: Problem, rank: int, seeds: Sequence[int], period: int | None = None
) -> list[Tensor]:
    """The same kind side by side, `(models, rank, size)`, from quicker generators on threads.

    W has at most `period` samples.
    """
    operand, (samples, features) = problem.operand, problem.operand.shape
    sizes = min(samples, period or samples), features
    draws = [np.empty((len(seeds), rank, size), np.float32) for size in sizes]

    def work(model: int) -> None:
        rng = np.random.default_rng(seeds[model])
        for factor in draws:
            rng.standard_normal(out=factor[model], dtype=np.float32)

    for_each(work, range(len(seeds)), torch.get_num_threads())
    placed = (to_tensor(factor, operand.dtype, operand.device) for factor in draws)
    return [factor.abs_().mul_(math.sqrt(problem.mean / rank)) for factor in placed]


def repeated(pattern: Tensor, first: int, count: int) -> Tensor:
    """So many samples of a start of W, which repeats `pattern` along its last axis."""
    places = torch.arange(first, first + count, device=pattern.device)
    return pattern.index_select(-1, places % pattern.shape[-1])


def first_start(
    problem: Problem, rank: int, init: str | list[Tensor], rng: np.random.RandomState
) -> list[Tensor]:
    """By the method that `init` names, or from the user's factors."""
    if init == "random":
        return random_start(problem, rank, rng)
    if isinstance(init, str):
        return nndsvd(problem, rank, init, rng)
    return [problem.in_own_units(factor, mode) for mode, factor in enumerate(init)]
