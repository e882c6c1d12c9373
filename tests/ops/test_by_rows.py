"""The ops behind missing cells and bounds, against sums over the cells and their references."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import DTYPES, TOLERANCE, distance, normal, wide
from tests.ops.test_als_update import make_models
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands import masked
from warpfit.data.operands.make import make_operand
from warpfit.ops import als_update, core_step, nmf_update, row_step
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate

RANKS = [1, 7, 8, 9, 16, 20, 32, 33, 49, 64]


def mask_of(shape, kind):
    rng = np.random.default_rng(0)
    if isinstance(kind, float):
        return rng.random(shape) > kind
    if kind == "uneven":  # some slices mark their missing cells, and others their observed ones
        return (np.linspace(0, 1, shape[0]) > rng.random(shape).T).T
    varying = [1 if mode in kind else size for mode, size in enumerate(shape)]
    mask = rng.random(varying) > 0.3
    mask.flat[[0, -1]] = False, True
    return np.broadcast_to(mask, shape).copy()


def summed_over_cells(mask, factors, mode):
    terms = [mask.astype(float), [*range(mask.ndim)]]
    for m, factor in enumerate(map(wide, factors)):
        if m != mode:
            terms += [factor[:, :, None] * factor[:, None], [20, 21, 22, m]]
    return np.einsum(*terms, [20, mode, 21, 22], optimize=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "kind", "rank"),
    [
        *[((9, 70, 33), 0.2, rank) for rank in RANKS],
        ((5, 6, 7), 0.9, 3),
        ((40, 64, 32), 0.001, 3),
        ((30, 5, 41), "uneven", 4),
        ((50, 9000), 0.45, 20),  # long lists, in several splits
        ((3, 4, 5, 6, 7), 0.3, 2),
        ((4, 1, 9), 0.3, 2),
        ((8, 9, 10), (1,), 5),  # whole fibres
        ((6, 7, 8, 9), (0, 3), 3),
        ((8, 9, 10), (0, 2), 2),  # whole slices
        ((8, 9), (0,), 2),
        ((9, 8, 7), 0.2, 65),
        ((30, 41), 0.1, 130),
    ],
)
def test_row_grams_are_sums_over_the_observed_cells(shape, kind, rank, dtype, device, monkeypatch):
    monkeypatch.setattr(masked, "_CELLS_A_MARK", 0)
    mask, modes = mask_of(shape, kind), range(len(shape))
    factors = [normal(2, rank, n, device=device, seed=m) for m, n in enumerate(shape)]
    factors = [torch.nn.functional.normalize(f, dim=2).to(dtype) for f in factors]
    for given in [(np.ones(shape), mask), (np.asfortranarray(np.where(mask, 1, np.nan)), None)]:
        operand = make_operand(CheckedInput(*given), Placement(dtype, torch.device(device)))
        for mode, found in zip(modes, operand.row_grams(factors, modes), strict=True):
            expected = summed_over_cells(mask, factors, mode)
            assert abs(wide(found) - expected).max() < 2 * TOLERANCE[dtype]
            assert not wide(found.expand(expected.shape))[expected == 0].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "rank"), [((6, 45), 2), ((6, 70, 64), 2), ((6, 150, 133), 20)])
def test_row_grams_are_accurate_where_a_component_lies_in_missing_cells(
    shape, rank, dtype, device, monkeypatch
):
    monkeypatch.setattr(masked, "_CELLS_A_MARK", 0)
    mask, factors = mask_of(shape, 0.1), [normal(2, rank, n, device=device) for n in shape]
    mask[:3, 0], factors[1][1, -1, 0] = False, 3e4 if dtype == torch.float32 else 1e9
    factors = [torch.nn.functional.normalize(f, dim=2).to(dtype) for f in factors]
    operand = make_operand(
        CheckedInput(np.ones(shape), mask), Placement(dtype, torch.device(device))
    )
    found, expected = (
        wide(next(operand.row_grams(factors, [0]))),
        summed_over_cells(mask, factors, 0),
    )
    sizes = np.sqrt(expected.diagonal(0, 2, 3))[..., None]
    assert abs((found - expected) / sizes / sizes.mT).max() < 10 * TOLERANCE[dtype]


def test_a_feature_far_larger_than_the_rest_may_be_missing(device):
    rng = np.random.default_rng(0)
    x = ((rng.random((200, 1)) + 0.1) * (rng.random(20) + 0.1) * [1e4, *[1] * 19]).astype("f4")
    holed, model = x.copy(), wf.NMF(1, max_iter=10, tol=0, device=device).fit(x)
    holed[:20, 0] = np.nan
    assert distance(model.transform(holed), model.transform(x)) < 1e-5


def test_a_mask_of_whole_fibres_is_marked_once_for_them_all(device):
    x = np.where(mask_of((8, 9, 40), (2,)), 1.0, np.nan)
    marks = make_operand(
        CheckedInput(x, None), Placement(torch.float64, torch.device(device))
    ).marks
    assert [tuple(m.words.shape) for m in marks] == [(8, 1, 1), (9, 1, 1), (1, 8, 1)]


def normal_matrices(count, size, rank, device):
    basis = normal(count, size, rank, 2 * rank + 3, device=device, seed=5)
    return basis @ basis.mT / (2 * rank + 3)


@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.also_emulated
def test_row_step_follows_its_reference(rank, shared, nonnegative, device):
    grams = normal_matrices(3, 1 if shared else 11, rank, device)
    target, rows = normal(3, 11, rank, device=device), normal(3, 11, rank, device=device, seed=1)
    target[1, 4] = 0
    rule = {"nonnegative": nonnegative, "relaxation": 1.7, "damping": 1e-3}
    found = row_step.row_step(grams, target, rows.abs(), **rule)
    expected = row_step.reference.row_step(grams, target, rows.abs(), **rule)
    assert max(map(distance, found, expected)) < 1e-11
    assert found[0][1, 4].any() != nonnegative


def test_many_rows_take_the_steps_that_few_do():
    inputs = normal_matrices(2, 600, 7, "cpu"), normal(2, 600, 7), normal(2, 600, 7, seed=1)
    rule = {"nonnegative": False, "relaxation": 1.7, "damping": 1e-3}
    few = row_step.row_step(*(x[:, -9:] for x in inputs), **rule)[0]
    assert distance(row_step.row_step(*inputs, **rule)[0][:, -9:], few) < 1e-12


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("grams", "nonnegative"), [(0, True), (1, False), ("own", True), ("own", False)]
)
@pytest.mark.parametrize(
    ("count", "rank", "size"), [(2, 1, 1), (3, 7, 37), (2, 16, 5), (1, 33, 70), (1, 3, 20_000)]
)
def test_an_update_by_rows_follows_its_reference(
    count, rank, size, grams, nonnegative, dtype, device
):
    found = make_models(count, rank, size, dtype, device, ridge=0.25)
    found.factors[0].abs_().mul_(0.75)  # shorter than 1, as in a shard
    product = normal(count, rank, size, dtype=dtype, device=device, seed=9)
    product[0, -1] = -99 if nonnegative else 1  # under the bound, this component falls to zero
    grams = normal_matrices(count, 1 if grams == 1 else size, rank, device) if grams else None
    expected, gains = deepcopy(found), found.weights.new_empty(2, count)
    als_update.by_rows(found, 0, product, gains[0], deepcopy(grams), nonnegative)
    als_update.reference.by_rows(expected, 0, product, gains[1], grams, nonnegative)

    assert distance(*gains) < 1e-7
    for part in (lambda m: m.weights, lambda m: m.factors[0], lambda m: m.grams[0]):
        np.testing.assert_allclose(wide(part(found)), wide(part(expected)), 1e-6, 1e-6)
    assert (found.factors[0] == 0).equal(expected.factors[0] == 0)
    assert (found.weights[0, -1] == 0) == nonnegative


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 70), (1, 20, 9001), (3, 49, 9)])
def test_descent_by_rows_follows_its_reference(shape, dtype, device):
    (models, rank, size), rule = shape, FactorUpdate(0.1, 0.25, 1.8, passes=3)
    values, other = (normal(models, rank, n, device=device).abs().to(dtype) for n in (size, 99))
    found, expected, other = Factor.of(values), Factor.of(values.clone()), Factor.of(other)
    grams = normal_matrices(models, size, rank, device)
    products = normal(*shape, dtype=dtype, device=device, seed=1) + 9
    nmf_update.least_squares(found, other, products, 4.0, rule, grams.clone())

    lengths = other.lengths[..., None]
    normals = grams * (lengths * lengths.mT)[:, None]
    nmf_update.reference.descend(expected, normals, 4 * products * lengths, rule)
    expected.refresh()
    assert max(map(distance, found, expected)) < 100 * TOLERANCE[dtype]


@pytest.mark.parametrize("shape", [(1, 1), (3, 4, 2), (40, 3), (11, 12, 13), (2, 3, 2, 3, 2)])
@pytest.mark.also_emulated
def test_core_step_follows_its_reference(shape, device):
    core, gradient = normal(*shape, device=device).abs(), normal(*shape, device=device, seed=1)
    normals = [None, *(normal_matrices(1, 1, n, device)[0, 0].abs() for n in shape[1:])]
    found = core_step.core_step(core, gradient, normals)
    assert distance(found, core_step.reference.core_step(core, gradient, normals)) < 1e-13
    assert (core + found >= 0).all()
