"""The ops of Tucker, of bounds and of sparse tensors, against float64."""

import numpy as np
import pytest
import scipy.optimize
import torch

from tests.helpers import DTYPES, TOLERANCE, distance, normal, wide
from warpfit.ops import gauss_jordan, nnls, sparse_mttkrp
from warpfit.ops.multilinear import mode_products, transposes
from warpfit.ops.observed import Observed
from warpfit.ops.orthonormalise import orthonormalise
from warpfit.ops.residual import tucker_residual
from warpfit.ops.row_step import row_step
from warpfit.ops.subspace_steps import subspace_steps
from warpfit.ops.ttm import ttm


def assert_orthonormal_span(rows, device):
    q = wide(orthonormalise(rows.to(device)))
    np.testing.assert_allclose(q @ q.T, np.eye(len(q)), atol=1e-14)
    # Each row lies in the span of the first so many, to its own precision.
    rebuilt = np.tril(wide(rows) @ q.T) @ q
    assert (np.abs(rebuilt - wide(rows)).max(1) <= 1e-13 * wide(rows.abs()).max(1)).all()


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (5, 5),
        (10, 100),
        (32, 256),
        (33, 257),
        (64, 64),
        (64, 1500),
        (65, 99),
        (130, 130),
        (3, 70_001),
    ],
)
@pytest.mark.also_emulated
def test_orthonormalise(shape, device):
    grading = torch.logspace(0, -40, shape[0], dtype=torch.float64)[:, None]
    assert_orthonormal_span(normal(*shape) * grading, device)


@pytest.mark.parametrize("size", [4, 700])
@pytest.mark.parametrize("value", [0, 1])
def test_orthonormalise_completes_dependent_rows(size, value, device):
    assert_orthonormal_span(torch.full((4, size), value, dtype=torch.float64), device)


@pytest.mark.parametrize("size", [70, 355])
@pytest.mark.parametrize("kind", ["zero", "equal", "few columns", "graded spectrum"])
@pytest.mark.also_emulated
def test_many_dependent_rows_are_completed_too(kind, size, device):
    spectrum = torch.logspace(0, -30, 70, dtype=torch.float64)
    rows = {
        "zero": torch.zeros(70, size).double(),
        "equal": torch.ones(70, size).double(),
        "few columns": normal(70, size) * (torch.arange(size) < 5),
        "graded spectrum": normal(70, 70, seed=1) * spectrum @ normal(70, size),
    }
    assert_orthonormal_span(rows[kind], device)


@pytest.mark.parametrize("n", [1, 31, 32, 33, 100])
@pytest.mark.also_emulated
def test_inverses_by_panels(n, device):
    rows = normal(2, n, 2 * n, device=device) * torch.logspace(-3, 3, n, device=device)[:, None]
    shifts = rows.new_tensor([[9, 0], [9, 1e-4]])[:, 1]
    shifted = wide(grams := rows @ rows.mT) + wide(shifts)[:, None, None] * np.eye(n)
    root = np.linalg.inv(np.linalg.cholesky(shifted))
    assert distance(gauss_jordan.inverse_root(grams, shifts), root) < 1e-12
    assert distance(gauss_jordan.inverse(grams, shifts), root.mT @ root) < 1e-12


def least_squares(rank, shared, device):
    basis = normal(2, 1 if shared else 5, 2 * rank + 3, rank, device=device)
    data = normal(2, 5, 2 * rank + 3, 1, device=device, seed=1)
    return basis, data, basis.mT @ basis, (basis.mT @ data)[..., 0]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("rank", [1, 7, 32, 33, 100])
def test_bounded_rows_match_scipy(rank, shared, device):
    basis, data, gram, target = least_squares(rank, shared, device)
    start = normal(2, 5, rank, device=device).abs()
    options = {"nonnegative": True, "relaxation": 1.0, "damping": 0.0, "passes": 500}
    rows, _ = row_step(gram, target, start, **options)
    for model, row in np.ndindex(2, 5):
        expected, _ = scipy.optimize.nnls(
            wide(basis[model, 0 if shared else row]), wide(data[model, row, :, 0])
        )
        np.testing.assert_allclose(wide(rows[model, row]), expected, atol=1e-9)


@pytest.mark.also_emulated
def test_nnls_makes_the_passes_of_its_reference(device):
    *_, gram, gradient = least_squares(40, False, device)
    arguments = (gram, gradient, gradient.abs() / 50, gram.diagonal(0, 2, 3).reciprocal(), 2)
    assert distance(nnls.nnls(*arguments), nnls.reference.nnls(*arguments, nnls.SETTLED)) < 1e-13


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_row_step_reports_its_gain(nonnegative, shared, device):
    basis, data, gram, target = least_squares(6, shared, device)
    start = normal(2, 5, 6, device=device).abs()
    rows, gain = row_step(gram, target, start, nonnegative=nonnegative, relaxation=1.8, damping=0.1)
    before, after = ((basis @ a[..., None] - data).square().sum((1, 2, 3)) for a in (start, rows))
    assert distance(gain, before - after) < 1e-13
    assert (gain > 0).all()
    assert (rows.min() >= 0) == nonnegative


@pytest.mark.parametrize("rows_rise", [False, True])
@pytest.mark.parametrize(
    ("count", "size", "columns", "others", "dtype", "index"),
    [
        *[(count, 9, 5, 2, torch.float32, torch.int32) for count in (1, 128, 129, 128**2 + 1)],
        (3000, 5000, 32, 2, torch.float32, torch.int64),
        (3000, 1, 1, 1, torch.float64, torch.int32),
        (1000, 40, 131, 3, torch.float64, torch.int64),
        (300, 7, 3, 10, torch.float32, torch.int32),
        (300, 7, 3, 11, torch.float32, torch.int32),
    ],
)
def test_sparse_mttkrp(count, size, columns, others, dtype, index, rows_rise, device):
    rng = np.random.default_rng(count)
    rows = (size * rng.random(count) ** 4).astype(int)
    rows, places = np.sort(rows) if rows_rise else rows, rng.integers(6, size=(others, count))
    values = normal(count, dtype=dtype, device=device)
    factors = [normal(columns, 6, dtype=dtype, device=device, seed=m).T for m in range(others)]
    expected = np.zeros((size, columns))
    terms = np.prod([wide(f)[p] for f, p in zip(factors, places, strict=True)], 0)
    np.add.at(expected, rows, wide(values)[:, None] * terms)
    rows, *places = (torch.tensor(part, dtype=index, device=device) for part in (rows, *places))
    arguments = (rows, places, values, factors, size)
    found = sparse_mttkrp.sparse_mttkrp(*arguments, rows_rise=rows_rise)
    for result in (found, sparse_mttkrp.reference.sparse_mttkrp(*arguments)):
        assert distance(result, expected) < 50 * torch.finfo(dtype).eps
    if rows_rise and others <= 10:
        assert found.equal(sparse_mttkrp.sparse_mttkrp(*arguments, rows_rise=True))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "ranks"),
    [
        ((9, 8), (2, 3)),
        ((20, 30, 40), (2, 9, 9)),
        ((20, 30, 40), (None, 4, 2)),
        ((20, 30, 40), (2, None, None)),
        ((2, 30, 40), (None, None, 30)),
        ((7, 6, 5, 9), (2, 2, None, 2)),
        ((300, 100, 50), (3, 60, 45)),
    ],
)
def test_tucker_residual(shape, ranks, dtype, device):
    x = normal(*shape, dtype=dtype, device=device)
    factors = [r and normal(r, n, device=device) / n for r, n in zip(ranks, shape, strict=True)]
    core = normal(*[r or n for r, n in zip(ranks, shape, strict=True)], device=device)
    model = wide(core)
    for mode, factor in enumerate(factors):
        if factor is not None:
            model = np.moveaxis(np.tensordot(model, wide(factor), (mode, 0)), -1, mode)
    assert distance(mode_products(core, transposes(factors)), model) < 1e-14
    expected = ((wide(x) - model) ** 2).sum()
    assert float(tucker_residual(x, core, factors)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("by_nan", "ones"), [(False, False), (False, True), (True, False), (True, True)]
)
@pytest.mark.parametrize(
    ("shape", "offset"),
    [((200, 72, 1), 0), ((3, 70, 132), 0), ((131, 37, 1), 0), ((2, 33, 66), 0), ((5, 8, 4), 1)],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_ttm_of_observed_cells(shape, offset, by_nan, ones, dtype, device):
    x, matrix = (
        normal(*shape, dtype=dtype, device=device),
        normal(9, shape[1], dtype=dtype, device=device) / 9,
    )
    mask = (normal(x.numel() + offset, device=device) > -0.5)[offset:].view(shape)
    expected = np.einsum("bda,cd->bca", wide(mask * (1 if ones else x)), wide(matrix))
    x[~mask] = torch.nan if by_nan else torch.inf
    found = ttm(x, matrix, "highest", peak=6.0, observed=Observed(None if by_nan else mask, ones))
    assert distance(found, expected) < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fibres", "size", "count"), [(1, 1, 1), (101, 100, 10), (3, 33, 7), (1024, 256, 32)]
)
def test_subspace_steps(fibres, size, count, dtype, device):
    y, start = (
        normal(size, fibres, dtype=dtype, device=device).T,
        normal(count, size, device=device),
    )
    found = subspace_steps(y, orthonormalise(start), 2, 0.5)
    basis, data = wide(found.basis), wide(y).T
    span = np.linalg.qr((wide(start) @ data @ data.T @ data @ data.T).T[:, :fibres])[0]
    assert distance(basis.T @ basis @ span, span) < 1e-12
    assert distance(basis @ basis.T, np.eye(count)) < 1e-14
    assert distance(found.projected, basis @ data) < 1e-14
    assert found.narrow.equal(found.basis.to(dtype))
    squares = [((rows @ data / 2) ** 2).sum() for rows in (wide(orthonormalise(start)), basis)]
    assert distance(found.squares, np.array(squares)) < 1e-14
