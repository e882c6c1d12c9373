"""NMF's ops against float64 NumPy, with sizes on both sides of each kernel's switches."""

from dataclasses import replace

import numpy as np
import pytest
import scipy
import scipy.sparse as sp
import torch

from tests.helpers import DTYPES, H100, TOLERANCE, distance, wide
from tests.nmf import divergence_of, quotient_sums
from warpfit.ops import beta_divergence, nmf_update, spmm
from warpfit.ops.divergence import Divergence
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate, MovingFactor
from warpfit.ops.observed import Observed
from warpfit.ops.spmm.matrix import SparseMatrix


def positive(*shape, dtype, device, seed=0):
    values = np.random.default_rng([seed, *shape]).random(shape) + 0.01
    return torch.from_numpy(values).to(device, dtype)


def factors_for(shape, rank, models, dtype, device):
    return [
        positive(models, rank, size, dtype=dtype, device=device, seed=mode) / rank**0.5
        for mode, size in enumerate(shape)
    ]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "rank", "models", "beta", "missing"),
    [
        ((300, 132), 32, 1, 1, False),
        ((131, 70), 5, 3, 1, False),
        ((1, 1), 1, 1, 1, False),
        ((37, 601), 49, 2, 1, False),
        ((70, 44), 96, 1, 1, False),
        ((70, 44), 128, 1, 1, False),
        ((20, 30), 129, 1, 1, False),
        ((131, 171), 200, 2, 1, False),
        ((70, 44), 256, 1, 1, False),
        ((20, 30), 257, 1, 1, False),
        ((70, 68), 110, 1, 0.5, True),
        ((131, 68), 12, 2, 1, True),
        ((131, 68), 12, 1, 2, True),
        ((70, 68), 64, 1, 0, False),
        ((70, 68), 20, 1, 0.5, True),
        ((70, 68), 7, 1, 3, False),
        ((70, 68), 7, 1, -1, False),
    ],
)
def test_quotients_and_divergence(shape, rank, models, beta, missing, dtype, device):
    x = 4 * positive(*shape, dtype=dtype, device=device)
    if beta > 0:
        x[x < 0.5] = 0
    if missing:
        x[x > 3] = torch.nan
    factors, loss = factors_for(shape, rank, models, dtype, device), Divergence(beta, 0.25)
    observed = Observed(None) if missing else None
    pairs = [(wide(w).T, wide(h)) for w, h in zip(*factors, strict=True)]
    for axis in range(2):
        found = beta_divergence.gradient_parts(x, factors, axis, loss, "highest", observed)
        expected = np.array([quotient_sums(wide(x) / 4, *pair, beta, axis) for pair in pairs])
        for part in range(2):
            whole = found[part].sum(0).expand_as(factors[axis])
            assert distance(whole, expected[:, part]) < 2 * TOLERANCE[dtype]
    expected = np.array([divergence_of(wide(x) / 4, w @ h, beta) for w, h in pairs])
    assert (
        distance(beta_divergence.divergence(x, factors, loss, observed), expected)
        < 9 * TOLERANCE[dtype]
    )


@pytest.mark.parametrize("beta", [0, 1, 1.5, 2])
def test_a_small_divergence_does_not_cancel(beta, device):
    w, h = factors = factors_for((64, 48), 4, 1, torch.float32, device)
    model = wide(w[0]).T @ wide(h[0])
    x = torch.from_numpy(model * 1.001).to(w)
    found = beta_divergence.divergence(x, factors, Divergence(beta, 1.0))
    assert float(found) == pytest.approx(divergence_of(wide(x), model, beta), rel=2e-3)


def test_quotients_of_an_unaligned_matrix_with_a_mask_and_at_low_precision(device):
    x = positive(1 + 40 * 36, dtype=torch.float32, device=device)[1:].view(40, 36)
    factors, loss = factors_for(x.shape, 9, 1, x.dtype, device), Divergence(1, 1.0)
    w, h = (wide(factor[0]) for factor in factors)
    for mask, precision, limit in [
        (None, "highest", 1e-6),
        (x > 0.3, "highest", 1e-6),
        (None, "fast", 1e-3),
    ]:
        observed = None if mask is None else Observed(mask)
        cells = wide(x if mask is None else x.where(mask, torch.nan))
        above, _ = beta_divergence.gradient_parts(x, factors, 1, loss, precision, observed)
        assert distance(above.sum(0)[0], quotient_sums(cells, w.T, h, 1, 1)[0]) < limit


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", ["planned", "staged", "wide", "reference"])
@pytest.mark.parametrize(("rank", "models"), [(1, 1), (7, 3), (20, 1), (50, 2), (130, 1), (256, 1)])
def test_sparse_products(rank, models, layout, dtype, device, monkeypatch):
    dense = wide(positive(75, 230, dtype=dtype, device="cpu"))
    dense[dense < np.linspace(0, 1.1, 75)[:, None]] = 0  # rows from full to empty
    stored, index = sp.coo_array(dense), torch.int64 if rank == 7 else torch.int32
    rows, columns = (torch.from_numpy(part).to(device, index) for part in stored.coords)
    x = SparseMatrix(rows, columns, torch.from_numpy(stored.data).to(device, dtype), dense.shape)
    own, other = factors_for(dense.shape, rank, models, dtype, device)
    planned = spmm.config.plan
    forced = {
        "staged": {"staged": True, "width": 30, "turns": 2},
        "wide": {"staged": False, "width": 100, "turns": 32, "threads": 64},
    }
    monkeypatch.setattr(
        spmm.config, "plan", lambda *a: replace(planned(*a), **forced.get(layout, {}))
    )
    run = spmm.reference.spmm if layout == "reference" else spmm.spmm

    cells, w, h = dense / 2, wide(own), wide(other)
    ratios = cells / (w.mT @ h)
    expected = {
        "plain": h @ cells.T,
        "quotient": h @ ratios.mT,
        "loss": (cells * (np.log(np.where(cells > 0, ratios, 1)) - 1)).sum((1, 2)),
    }
    for term, sums in expected.items():
        assert distance(run(x, own, other, term, 0.5), sums) < 5 * TOLERANCE[dtype]


@pytest.mark.parametrize("term", ["plain", "quotient"])
def test_a_long_sparse_row_among_short_ones_adds_up(term, device):
    count = 1_000_000
    columns, ones = torch.arange(count, device=device), torch.ones(1, 20, count, device=device)
    x = SparseMatrix(0 * columns, columns, ones[0, 0] * 0.1, (count, count))
    sums = spmm.spmm(x, ones / 20, ones, term)
    assert float(sums[0, 0, 0]) == pytest.approx(count / 10, rel=1e-5)


def test_sparse_plans_stage_only_what_repays_it():
    def plan(rows, depth, fill):
        return spmm.config.plan((rows, depth), int(rows * depth * fill), 80, 1, H100)

    cells, text = plan(100_000, 30_000, 0.05), plan(1_000_000, 100_000, 0.001)
    assert cells.staged
    assert 80 * cells.width <= H100.shared_memory
    assert (text.staged, text.width) == (False, 100_000)


def descended(w, gram, targets, rule):
    """Coordinate descent on the columns of `w`, then the stretch where it gains enough.

    Either of the two results is right for a column.
    """
    gram, targets, new = gram + rule.l2 * np.eye(len(gram)), targets - rule.l1, w.copy()
    for k in [*range(len(w))] * rule.passes:
        new[k] = np.maximum(new[k] + (targets[k] - gram[k] @ new) / gram[k, k], 0)

    def gain(point):
        return ((point - w) * (2 * targets - gram @ (point + w))).sum(0)

    stretched = np.maximum(w + rule.step * (new - w), 0)
    clip = stretched - (w + rule.step * (new - w))
    # The kernels may take a bound for the clipping's square term.
    unsure = (np.sqrt(np.diag(gram)) @ clip) ** 2 - (clip * (gram @ clip)).sum(0)
    margin = gain(stretched) - rule.step * (2 - rule.step) / 2 * gain(new)
    return [np.where(margin >= least, stretched, new) * (targets > 0) for least in (0, unsure)]


def multiplied(w, above, below, rule):
    ratio = (above / (below + rule.l1 + rule.l2 * w)) ** rule.power
    stretched = np.maximum(1 + rule.step * (ratio - 1), np.minimum(ratio, 1e-4))
    return np.maximum(w * stretched, rule.least) * (w > 0) * (above > 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "rule",
    [FactorUpdate(0.5, 0.25, 1.8, passes=3), FactorUpdate(0.5, 0.25, 1.9, least=0.01)],
    ids=["descent", "additive"],
)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 1),
        (2, 3, 70),
        (1, 20, 301),
        (1, 49, 90),
        (1, 128, 30),
        (1, 129, 9),
        (2, 193, 131),
        (1, 256, 36),
        (1, 301, 1),
        (3, 10, 3001),
        (1, 32, 9000),
        (1, 49, 8500),
        (1, 100, 8500),
        (300, 6, 700),
    ],
)
def test_least_squares(shape, rule, dtype, device):
    models, rank, size = shape
    values, other = factors_for((size, 2 * rank + 3), rank, models, dtype, device)
    values[values < 0.1 / rank**0.5], other = 0, (other * rank**0.5) ** 4
    x = positive(2 * rank + 3, size, dtype=dtype, device=device) ** 3 * rank**0.5
    x[:, 5:6] = 0
    own, other, old = Factor.of(values), Factor.of(other), wide(values).copy()
    nmf_update.least_squares(own, other, other.units @ x, 4.0, rule)

    grams, targets = wide(other.values) @ wide(other.values).mT, 4 * wide(other.values) @ wide(x)
    if rule.passes:
        expected = [descended(*model, rule) for model in zip(old, grams, targets, strict=True)]
        gradients = targets - rule.l1 - grams @ old - rule.l2 * old
        free = np.where(old > 0, abs(gradients), gradients.clip(0)).sum((1, 2))
        assert distance(own.gradient_norms, np.stack([free, targets.sum((1, 2))], 1)) < 1e-5
    else:
        expected = multiplied(old, targets, grams @ old, rule)[:, None]
    new = wide(values)
    # Rounding may tip a row's choice of step.
    wrong = abs(new[:, None] - expected).max(2).min(1) > 200 * TOLERANCE[dtype] * np.max(expected)
    assert wrong.mean() < 1e-3
    assert (new >= 0).all()
    assert not new[..., 5:6].any()
    np.testing.assert_allclose(wide(own.gram), new @ new.mT, rtol=9 * TOLERANCE[dtype])
    np.testing.assert_allclose(
        wide(own.units * own.lengths[..., None]), new, rtol=9 * TOLERANCE[dtype]
    )


@pytest.mark.also_emulated
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("multiprocessors", [1, 2, 3])  # which give tiles of 128, 64 and 32 rows
def test_descent_in_blocks_at_every_height(multiprocessors, dtype, device, monkeypatch):
    planned = nmf_update.config.block_plan
    monkeypatch.setattr(
        nmf_update.config,
        "block_plan",
        lambda shape, size, spec: planned(
            shape, size, replace(spec, multiprocessors=multiprocessors)
        ),
    )
    test_least_squares((1, 197, 199), FactorUpdate(0.5, 0.25, 1.8, passes=2), dtype, device)


@pytest.mark.parametrize("passes", [0, 3])
@pytest.mark.parametrize(("models", "rank"), [(2, 193), (1, 300)])
def test_updates_of_high_rank_descend_to_the_least_squares_solution(models, rank, passes, device):
    values, other = factors_for((9, 3 * rank), rank, models, torch.float64, device)
    x, other = positive(3 * rank, 9, dtype=values.dtype, device=device), (other * rank**0.5) ** 16
    own, other, rule = Factor.of(values), Factor.of(other), FactorUpdate(0, 0, 1.5, passes)
    losses, violations = [], []
    for _ in range(100):
        nmf_update.least_squares(own, other, other.units @ x, 1.0, rule)
        losses.append(wide((other.values.mT @ values - x).square().sum((1, 2))))
        violations.append(wide(own.gradient_norms[:, 0] / own.gradient_norms[:, 1]))
    assert (np.diff(losses, axis=0) <= 1e-12 * losses[0]).all()
    assert distance(own.gram, values @ values.mT) < 1e-12
    if passes:
        best = [[scipy.optimize.nnls(h.T, y)[0] for y in wide(x).T] for h in wide(other.values)]
        assert distance(values.mT, np.array(best)) < 2e-3
        assert violations[-1].max() < 1e-3 < violations[0].min()


@pytest.mark.parametrize("shape", [(3, 5, 70), (2, 15, 1001), (1, 49, 90), (2, 200, 33)])
def test_a_move_is_the_same_descent(shape, device):
    (models, rank, size), rule = shape, FactorUpdate(0, 0, 1.8, passes=3)
    values, other = factors_for((size, 200), rank, models, torch.float32, device)
    x, other = positive(200, size, dtype=values.dtype, device=device) ** 3, Factor.of(other**4)
    nmf_update.least_squares(plain := Factor.of(values.clone()), other, other.units @ x, 4.0, rule)
    old, moves = values.clone(), values.new_empty(shape, dtype=torch.bfloat16)
    own = MovingFactor(values, moves, *Factor.of(values)[2:])
    nmf_update.move(own, other.gram, other.values @ x, 4.0, rule)
    assert distance(own.values, plain.values) < 1e-4
    assert distance(own.gram, plain.gram) < 1e-4
    assert distance(own.gradient_norms, plain.gradient_norms) < 1e-5
    assert moves.equal((values - old).bfloat16())


@pytest.mark.parametrize(("rank", "by_rows"), [(3, False), (3, True), (200, False)])
def test_descent_leaves_the_partner_of_a_zero_component(rank, by_rows, device):
    values, other = factors_for((9, 8), rank, 1, torch.float32, device)
    other[0, 1] = 0
    own, other, old = Factor.of(values), Factor.of(other), values.clone()
    products = other.units @ positive(8, 9, dtype=values.dtype, device=device)
    grams = (other.units @ other.units.mT).double().repeat(1, 9, 1, 1) if by_rows else None
    nmf_update.least_squares(own, other, products, 1.0, FactorUpdate(0.1, 0, 1.8, 3), grams)
    assert values[0, 1].equal(old[0, 1])
    assert values.isfinite().all()
    assert not other.units[0, 1].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size_below", [1, 300])
@pytest.mark.parametrize("parts", [1, 4, 32])
def test_rescale(parts, size_below, dtype, device):
    values, above = (positive(2, 3, 300, dtype=dtype, device=device, seed=i) for i in range(2))
    below = positive(2, 3, size_below, dtype=dtype, device=device, seed=2)
    values[0, 0, 0] = above[1, 1, 1] = 0
    above[0, 0, 0] = torch.finfo(dtype).max  # its ratio overflows
    rule = FactorUpdate(0.1, 0.2, 1.5, power=0.5, least=0.05)
    expected = multiplied(wide(values), wide(above).clip(max=9), wide(below), rule)
    above = (above / parts).repeat(parts, 1, 1, 1)
    below = below[None] if size_below == 1 else (below / parts).repeat(parts, 1, 1, 1)
    nmf_update.rescale(values, above, below, rule)
    assert distance(values, expected) < TOLERANCE[dtype]
    assert values[0, 0, 0] == values[1, 1, 1] == 0


@pytest.mark.gpu
def test_quotients_past_2_to_the_31():
    x = torch.rand(70_001, 31_000, device="cuda")
    factors, loss = factors_for(x.shape, 8, 1, x.dtype, "cuda"), Divergence(1, 1.0)
    w, h = (wide(factor[0]) for factor in factors)
    ends = [(wide(x[-9:]), w.T[-9:], h), (wide(x[:, -9:]), w.T, h[:, -9:])]
    for axis, end in enumerate(ends):
        above, _ = beta_divergence.gradient_parts(x, factors, axis, loss, "highest")
        assert distance(above.sum(0)[0, :, -9:], quotient_sums(*end, 1, axis)[0]) < 2e-6


@pytest.mark.parametrize("beta", [0, 1])
def test_the_update_of_one_long_sample_adds_all_its_parts(beta, device):
    x = positive(1, 3000, dtype=torch.float64, device=device)
    factors = factors_for(x.shape, 3, 1, x.dtype, device)
    w, h = (wide(factor[0]).copy() for factor in factors)
    above, below = quotient_sums(wide(x), w.T, h, beta, 0)
    sums = beta_divergence.gradient_parts(x, factors, 0, Divergence(beta, 1.0), "highest")
    nmf_update.rescale(factors[0], *sums, FactorUpdate(0, 0, 1))
    assert distance(factors[0][0], w * above / below) < TOLERANCE[x.dtype]
