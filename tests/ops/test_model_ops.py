"""The ops behind constraints, Poisson CP and PARAFAC2, against float64 NumPy and SciPy."""

import numpy as np
import pytest
import torch
from scipy.optimize import nnls

from tests.helpers import DTYPES, dense, distance, einsum_mttkrp, normal, wide
from tests.shapes import best_unimodal, is_unimodal
from warpfit.ops import als_update, ragged
from warpfit.ops.als_update.models import Models
from warpfit.ops.beta_divergence import folded
from warpfit.ops.column_step import column_step
from warpfit.ops.column_step.rule import LEAST_CURVATURE, SMOOTH, SPARSE, UNIMODAL, Rule
from warpfit.ops.count_step import count_step, reference
from warpfit.ops.dispatch import forcing
from warpfit.ops.divergence import Divergence
from warpfit.ops.observed import Observed
from warpfit.ops.ragged.runs import Runs
from warpfit.ops.sparse_mttkrp import model_sums
from warpfit.solvers.parafac2.polar import by_newton_schulz

LIMIT = {torch.float32: 3e-6, torch.float64: 1e-10}


def fitted_column(target, weights, rule, device, steps=1):
    """Steps of one component from zero, and the target and weights of the last."""

    def placed(values):
        return torch.tensor(values, dtype=torch.float64, device=device)

    flat = placed(np.full((1, 1, len(target)), len(target) ** -0.5))
    parts = placed([[0]]), placed(np.ones((2, 1, 1, 1))), placed([[1, 0]])
    models = Models([flat], *parts, 0.0, placed(np.zeros((2, 1, 1))))
    product, gain = placed(target * weights)[None, None], placed([0])
    for _ in range(steps):
        before = wide(flat * models.weights)[0, 0]
        column_step(models, 0, product, gain, placed(weights).view(1, -1, 1, 1), rule)
    damped = weights + (least := LEAST_CURVATURE * weights.mean())
    return wide(flat * models.weights)[0, 0], (target * weights + before * least) / damped, damped


def targets(size):
    rng, places = np.random.default_rng(size), np.linspace(-2, 3, size)
    yield rng.standard_normal(size), rng.uniform(0.1, 1, size)
    yield np.exp(-(places**2)) + 0.1 * rng.standard_normal(size), np.ones(size)
    yield np.sin(4 * places) + places / 9, rng.uniform(0.1, 1, size) * (np.arange(size) % 5 < 4)


@pytest.mark.also_emulated
@pytest.mark.parametrize("size", [1, 2, 7, 32, 150])
@pytest.mark.parametrize("bounded", [False, True])
def test_a_unimodal_column_is_the_best_one(size, bounded, device):
    for target, weights in targets(size):
        found, *problem = fitted_column(target, weights, Rule(UNIMODAL, 0.0, bounded), device)
        assert is_unimodal(found)
        assert np.allclose(found, best_unimodal(*problem, 0 if bounded else -np.inf), 0, 1e-7)


@pytest.mark.also_emulated
@pytest.mark.parametrize("size", [1, 2, 7, 32, 150])
@pytest.mark.parametrize("strength", [0.3, 50.0])
def test_a_smooth_column_is_the_best_one(size, strength, device):
    for target, weights in targets(size):
        for bounded in (False, True):
            rule = Rule(SMOOTH, strength, bounded)
            found, goal, damped = fitted_column(target, weights, rule, device, 1 + 7 * bounded)
            system = np.vstack(
                [np.diag(damped**0.5), strength**0.5 * np.diff(np.eye(size), axis=0)]
            )
            side = np.append(damped**0.5 * goal, np.zeros(size - 1))
            expected = (nnls if bounded else np.linalg.lstsq)(system, side)[0]
            assert np.allclose(found, expected, 0, 1e-9)
            assert not bounded or (found.min() >= 0 and (found == 0).any() == (expected == 0).any())


@pytest.mark.also_emulated
def test_nan_stays_within_its_column(device):
    target, rule = np.where(np.arange(543) == 9, np.nan, 1), Rule(UNIMODAL, 0.0, False)
    assert fitted_column(target, np.ones(543), rule, device)[0].shape == (543,)


@pytest.mark.also_emulated
@pytest.mark.parametrize("kind", [UNIMODAL, SMOOTH])
def test_a_column_too_long_for_shared_memory(kind, device):
    (target, weights), rule = [*targets(2100)][1], Rule(kind, 9.0 * (kind == SMOOTH), True)
    found = fitted_column(target, weights, rule, device)[0]
    with forcing("reference"):
        assert distance(found, fitted_column(target, weights, rule, device)[0]) < 1e-10


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rule", "rank", "masked"),
    [
        (Rule(UNIMODAL, 0.0, False), 3, True),
        (Rule(SMOOTH, 2.0, True), 5, False),
        (Rule(SPARSE, 0.7, False), 35, False),
        (Rule(SPARSE, 3.0, True), 2, True),
    ],
)
def test_the_gain_is_the_fall_of_the_penalised_loss(rule, rank, masked, dtype, device):
    """For a constrained mode, and for a free one beside it. The last mode is smooth."""
    shape, rng = (140, 6, 7), np.random.default_rng(rank)
    rules, x = [rule, Rule(0, 0.0, False), Rule(SMOOTH, 0.5, False)], rng.standard_normal(shape)
    seen = rng.random(shape) > 0.3 * masked
    rows = [torch.from_numpy(np.sort(rng.random((2, rank, n)))).to(device) for n in shape]
    factors = [(own / own.norm(dim=2, keepdim=True)).to(dtype) for own in rows]
    models = Models(
        factors,
        torch.from_numpy(rng.random((2, rank))).to(device),
        torch.stack([f.double() @ f.double().mT for f in factors]),
        rows[0].new_tensor([(1.0, 0), (1.8, 0)]),
        0.1,
        torch.stack([r.penalties(f) for r, f in zip(rules, factors, strict=True)]),
    )

    def losses():
        ridges = 0.1 + wide(sum(r.penalties(f) for r, f in zip(rules, factors, strict=True)))
        found = [dense(models.weights[m], [f[m].T for f in factors]) for m in range(2)]
        return (((x - found) * seen) ** 2).sum((1, 2, 3)) + (
            ridges * wide(models.weights) ** 2
        ).sum(1)

    for mode in (0, 1, 0):
        own = [[wide(f[m]).T for f in factors] for m in range(2)]
        product = np.stack([einsum_mttkrp(x * seen, each, mode).T for each in own])
        pairs = [[(f[:, :, None] * f[:, None]).reshape(len(f), -1) for f in each] for each in own]
        normals = np.stack([einsum_mttkrp(seen, each, mode) for each in pairs])
        row_grams = torch.from_numpy(normals).to(device).reshape(2, -1, rank, rank).contiguous()
        gain = rows[0].new_empty(2)
        given = torch.from_numpy(product).to(device, dtype).contiguous(), gain
        before = losses()
        if mode:
            als_update.by_rows(models, mode, *given, row_grams if masked else None, False)
        else:
            column_step(models, mode, *given, row_grams if masked else None, rule)
        assert (wide(gain) > 0).all()
        assert np.allclose(wide(gain), before - losses(), 0, LIMIT[dtype] * before.max())
        assert np.allclose(wide(models.penalties[0]), wide(rule.penalties(factors[0])))


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("denominators", [1, 70])
def test_count_step(denominators, dtype, device):
    shapes = [(3, 5, 70)] * 3 + [(3, 5, denominators)]
    parts = [normal(*shape, seed=n).abs().to(dtype) ** 4 for n, shape in enumerate(shapes)]
    parts[3][0, 0, 0], parts[2][1, :, 1] = 0, 0
    parts.append(torch.tensor([(0, 0), (0.5, 0.01), (0.9, 1)], dtype=dtype))
    found = [part.to(device, copy=True) for part in parts]
    count_step(*found)
    reference.count_step(*parts)
    assert parts[0].isfinite().all()
    assert all(np.allclose(wide(a), wide(b), 1e-5, 0) for a, b in zip(found, parts, strict=True))


def poisson_terms(x, factors, mode):
    """For each model: the MTTKRP of the quotients, and each slice's divergence."""
    for m in range(len(factors[0])):
        own = [wide(factor[m]).T for factor in factors]
        model = dense(np.ones(own[0].shape[1]), own)
        cells = np.nan_to_num(x * np.log(np.where(x > 0, x, 1) / model) - x + model)
        sums = np.moveaxis(cells, mode, 0).reshape(x.shape[mode], -1).sum(1)
        yield einsum_mttkrp(np.nan_to_num(x / model), own, mode).T, sums, model


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "rank"), [((9, 30, 11), 10), ((3, 4, 5, 6), 1), ((40, 20), 70)])
def test_sparse_quotients(shape, rank, dtype, device):
    x = np.random.default_rng(0).poisson(0.4, shape).astype(float)
    factors = [normal(2, rank, n, dtype=dtype, device=device).abs() + 0.1 for n in shape]
    for mode in range(len(shape)):
        places = np.array(x.nonzero())
        places = np.ascontiguousarray(places[:, places[mode].argsort(kind="stable")])
        entries = (
            torch.from_numpy(places).to(device),
            torch.from_numpy(x[*places]).to(device, dtype),
        )
        quotients, losses = (
            model_sums(*entries, factors, mode, t, 3.0) for t in ("quotient", "loss")
        )
        for m, (expected, sums, model) in enumerate(poisson_terms(3 * x, factors, mode)):
            assert distance(quotients[m], expected) < LIMIT[dtype]
            sizes = np.moveaxis(model, mode, 0).reshape(shape[mode], -1).sum(1)
            assert distance(losses[m, 0], sums - sizes) < LIMIT[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(20, 21, 22), (300, 3, 4), (4, 5, 6, 7), (2, 200, 1)])
@pytest.mark.parametrize("holes", [False, True])
def test_dense_quotients(shape, holes, dtype, device):
    rng, loss, observed = (
        np.random.default_rng(0),
        Divergence(1, 1.0),
        Observed(None) if holes else None,
    )
    x = np.where(rng.random(shape) < 0.2 * holes, np.nan, rng.poisson(2, shape))
    cells = torch.from_numpy(x).to(device, dtype)
    factors = [normal(2, 5, n, dtype=dtype, device=device).abs() + 0.1 for n in shape]
    totals = folded.divergence(cells, factors, loss, observed)
    for mode in range(len(shape)):
        above, below = folded.gradient_parts(cells, factors, mode, loss, "highest", observed)
        slices = folded.slice_divergences(cells, factors, mode, loss, observed)
        for m, (expected, sums, _) in enumerate(poisson_terms(x, factors, mode)):
            sizes = einsum_mttkrp(x == x, [factor[m].T for factor in factors], mode).T
            assert distance(above.sum(0)[m], expected) < LIMIT[dtype]
            assert distance(below.sum(0)[m].expand(sizes.shape), sizes) < LIMIT[dtype]
            assert distance(slices[m], sums) < LIMIT[dtype]
            assert float(totals[m]) == pytest.approx(sums.sum(), rel=LIMIT[dtype])


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rank", "sizes"), [(1, [1, 3]), (8, [129, 8, 600]), (41, [70, 41])])
def test_ragged_products(rank, sizes, dtype, device):
    z, runs = (
        normal(2, rank, sum(sizes), dtype=dtype, device=device),
        Runs(np.array(sizes), torch.device(device)),
    )
    matrices, parts = (
        normal(2, len(sizes), rank, rank, device=device),
        np.split(wide(z), runs.starts[1:-1], 2),
    )
    assert distance(ragged.grams(z, runs), np.stack([p @ p.mT for p in parts], 1)) < 1e-14
    expected = np.concatenate([wide(matrices[:, k]).mT @ p for k, p in enumerate(parts)], 2)
    assert distance(ragged.products(z, matrices, runs), expected) < LIMIT[dtype]


def test_polar_factors_from_products_alone():
    left, _, right = torch.linalg.svd(normal(2, 3, 40, 40))
    values = torch.logspace(0, -9, 40, dtype=torch.float64) * 1e30
    assert distance(by_newton_schulz(left * values @ right), left @ right) < 1e-6
    assert not by_newton_schulz(torch.zeros(1, 1, 3, 3, dtype=torch.float64)).any()
