"""Trials of the kernels that solve, or that update a factor or a core."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import (
    als_update,
    column_step,
    core_step,
    count_step,
    fold_update,
    gauss_jordan,
    nmf_update,
    nnls,
    orthonormalise,
    ragged,
    row_step,
    small_linalg,
    subspace_steps,
)
from warpfit.ops.als_update.models import Models
from warpfit.ops.column_step.rule import SMOOTH, SPARSE, UNIMODAL, Rule
from warpfit.ops.fold_update.layout import Blocks
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate
from warpfit.ops.ragged.runs import Runs
from warpfit.trials.draw import Draw

_MODELS, _RANK, _SHAPE = 2, 7, (37, 24, 30)


def _least_squares(draw: Draw, shape: tuple[int, ...] = _SHAPE) -> tuple[Models, Tensor, Tensor]:
    """CP models, an MTTKRP of their first mode, and room for the gains."""
    factors = [draw.units(_MODELS, _RANK, size) for size in shape]
    grams = torch.stack([factor.double() @ factor.double().mT for factor in factors])
    weights = draw.positive(_MODELS, _RANK).double()
    models = Models(factors, weights, grams, weights.new_tensor([(1.5, 1e-9)] * _MODELS), 0.25)
    return models, draw.normal(*factors[0].shape), weights.new_empty(_MODELS)


def try_als_update(draw: Draw, shape: tuple[int, ...] = _SHAPE) -> list[Tensor]:
    models, product, gain = _least_squares(draw, shape)
    als_update.als_update(models, 0, product, gain)
    return [models.factors[0], models.weights, models.grams[0], gain]


def try_long_rows(draw: Draw) -> list[Tensor]:
    return try_als_update(draw, (50_000, *_SHAPE[1:]))


def try_gauss_jordan(draw: Draw) -> list[Tensor]:
    system = draw.normal_matrices(2, 70), draw.positive(2).double()
    return [gauss_jordan.inverse(*system), gauss_jordan.inverse_root(*system)]


def try_row_step(draw: Draw) -> list[Tensor]:
    models, product, gain = _least_squares(draw)
    normals = draw.normal_matrices(_MODELS, _SHAPE[0], _RANK)
    als_update.by_rows(models, 0, product, gain, normals.clone(), nonnegative=False)
    target, rows = product.mT.double(), draw.positive(*product.mT.shape).double()
    bounded = row_step.row_step(normals, target, rows, nonnegative=True, relaxation=1, damping=0)
    return [models.factors[0], models.weights, models.grams[0], gain, *bounded]


def try_column_step(draw: Draw) -> list[Tensor]:
    """The op's loop for a CPU stands in for a reference."""
    results = []
    for rule in (Rule(UNIMODAL, 0.0, True), Rule(SPARSE, 0.5, False), Rule(SMOOTH, 2.0, True)):
        models, product, gain = _least_squares(draw)
        models = replace(models, penalties=torch.stack([*map(rule.penalties, models.factors)]))
        # A GPU searches all unimodal columns at once, so the two agree only on uncoupled ones.
        uncoupled = draw.positive(_MODELS, _SHAPE[0], _RANK).double().diag_embed()
        models.weights.mul_(rule.kind != UNIMODAL)
        column_step.column_step(
            models, 0, product, gain, uncoupled if rule.kind == UNIMODAL else None, rule
        )
        results += [models.factors[0], models.weights, gain.to(draw.dtype)]
    return results


def try_count_step(draw: Draw) -> list[Tensor]:
    factor, previous, above, below = (draw.positive(_MODELS, _RANK, 90) for _ in range(4))
    count_step.count_step(factor, previous, above, below, draw.positive(_MODELS, 2))
    return [factor, previous]


def try_ragged(draw: Draw) -> list[Tensor]:
    z, runs = draw.normal(_MODELS, _RANK, 700), Runs(np.array([9, 600, 91]), draw.device)
    matrices = draw.normal(_MODELS, len(runs), _RANK, _RANK).double()
    return [ragged.grams(z, runs), ragged.products(z, matrices, runs)]


def try_nnls(draw: Draw) -> list[Tensor]:
    normal, gradient = draw.normal_matrices(2, 1, 70), draw.normal(2, 9, 70).double()
    return [nnls.nnls(normal, gradient, gradient.abs() / 2, 1 / normal.diagonal(0, 2, 3), 2)]


def try_fold_update(draw: Draw) -> list[Tensor]:
    models, product, gain = _least_squares(draw)
    thirds = [factor.double().tensor_split(3, 2) for factor in models.factors]  # the classes
    blocks = Blocks(
        orders=[draw.placed(np.arange(size)) for size in _SHAPE],
        starts=draw.placed(np.cumsum([[0, *(t.shape[2] for t in mode)] for mode in thirds], 1)),
        seen=gain.new_tensor([(0, 1, 1), (1, 0, 1)]),
        ranks=draw.placed(np.full(_MODELS, _RANK)),
        grams=torch.stack([torch.stack([t @ t.mT for t in mode], 1) for mode in thirds]),
    )
    if draw.for_reference:  # the op has none of its own, but means this
        classes = torch.arange(3)
        seen = blocks.seen[:, (classes[:, None, None] + classes[:, None] + classes) % 3]
        normals = torch.einsum("mabc,mbrs,mcrs->mars", seen, *blocks.grams[1:])
        row_grams = normals.repeat_interleave(blocks.starts[0].diff(), 1)
        als_update.by_rows(models, 0, product, gain, row_grams, nonnegative=False)
    else:
        fold_update.fold_update(models, blocks, 0, product, gain, nonnegative=False)
        models.grams[0] = blocks.grams[0].sum(1)
    return [models.factors[0], models.weights, models.grams[0], gain]


def try_orthonormalise(draw: Draw) -> list[Tensor]:
    rows = draw.units(9, 700).double()
    basis = orthonormalise.orthonormalise(rows)
    return [basis * (basis * rows).sum(1, keepdim=True).sign()]


def try_subspace_steps(draw: Draw) -> list[Tensor]:
    found = subspace_steps.subspace_steps(draw.normal(50, 70), draw.units(6, 70).double(), 2, 0.02)
    return [found.basis.T @ found.basis, found.squares]


def try_core_step(draw: Draw) -> list[Tensor]:
    core, gradient = draw.positive(4, 7, 5).double(), draw.normal(4, 7, 5).double()
    normals = [draw.normal_matrices(size).abs() for size in core.shape]
    return [core_step.core_step(core, gradient, [*normals])]


def try_nmf_update(draw: Draw) -> list[Tensor]:
    results = list[Tensor]()
    descent, multiplicative = FactorUpdate(0.01, 0.25, 1, passes=3), FactorUpdate(0.01, 0.25, 1)
    for rank, rule, row_grams in [
        (_RANK, descent, None),
        (200, descent._replace(l2=50.0), None),  # in blocks, and well-conditioned
        (_RANK, descent, draw.normal_matrices(_MODELS, 300, _RANK)),
        (_RANK, multiplicative, None),
    ]:
        other = Factor.of(draw.units(_MODELS, rank, 50).abs())
        own, products = (
            Factor.of(draw.positive(_MODELS, rank, 300)),
            draw.positive(_MODELS, rank, 300),
        )
        nmf_update.least_squares(own, other, products, 4.0, rule, row_grams)
        results += own[:3]
    values, parts = draw.positive(_MODELS, _RANK, 300), draw.positive(2, 9, _MODELS, _RANK, 300)
    nmf_update.rescale(values, parts[0], parts[1], multiplicative)
    return [*results, values]


def try_elimination(draw: Draw) -> list[Tensor]:
    """For a lone lane, and for a team. The diagonal is too small to give the pivots."""
    results = []
    for n in (3, 11):
        a = draw.normal(40, n, n) + draw.placed(4.0 * n * np.roll(np.eye(n), 1, 0))
        results += small_linalg.run_once("solve", a, draw.normal(40, n, 2))
    return results + small_linalg.run_once("det", a)


def try_jacobi(draw: Draw) -> list[Tensor]:
    u, s, vh = small_linalg.run_once("svd", draw.normal(12, 9, 5))
    return [s, (u * s[:, None]) @ vh, small_linalg.run_once("eigh", draw.normal(12, 6, 6))[0]]
