"""`tucker` on complete, dense data. test_incomplete.py has the rest."""

import numpy as np
import pytest
import scipy.sparse as sp
import tensorly as tl
import torch
import xarray as xr
from sklearn.exceptions import ConvergenceWarning
from tensorly.datasets import load_indian_pines

import warpfit as wf
from tests.helpers import LAYOUTS, dense_model, distance, low_rank, wide

X = low_rank(noise=0.05)


def graded(shape, decay, seed=0):
    """Singular values fall by `decay` from one to the next, along every mode."""
    rng = np.random.default_rng(seed)
    turns = [np.linalg.qr(rng.standard_normal((n, min(n, 40))))[0] for n in shape]
    core = rng.standard_normal([turn.shape[1] for turn in turns])
    return dense_model((core, [turn * decay ** np.arange(turn.shape[1]) for turn in turns]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "rank"),
    [
        ((30, 20), (4, 4)),
        ((20, 31, 42), (3, 5, 4)),
        ((9, 300, 8, 7), (2, 6, 3, 3)),
        ((4,) * 6, (2,) * 6),
    ],
)
def test_as_good_as_tensorly(shape, rank, dtype, device):
    x = graded(shape, 0.7).astype(dtype)
    model = wf.tucker(x, rank, device=device)
    assert (model.core.dtype, model.rank, model.shape, model.converged) == (
        dtype,
        rank,
        shape,
        True,
    )
    assert model.rel_error == pytest.approx(distance(tl.tucker_to_tensor(model), x), rel=1e-5)
    assert distance(model.to_dense(), dense_model(model)) < 1e-6
    peer = tl.decomposition.tucker(wide(x), rank, tol=1e-10)
    assert model.rel_error <= distance(dense_model(peer), x) * (1 + 1e-5)
    assert (np.diff(model.history) <= 1e-9).all()
    assert (len(model.history), model.history[-1]) == (model.n_iter, model.rel_error)


def test_standard_form(device):
    core, factors = wf.tucker(X, (3, 4, 5), device=device)
    for mode, factor in enumerate(factors):
        np.testing.assert_allclose(factor.T @ factor, np.eye(factor.shape[1]), atol=1e-14)
        assert (factor.max(0) >= -factor.min(0)).all()
        gram = tl.unfold(core, mode) @ tl.unfold(core, mode).T
        np.testing.assert_allclose(gram, np.diag(np.sort(gram.diagonal())[::-1]), atol=1e-10)


def test_history_and_callback_match_shorter_fits(device):
    def fit(sweeps, **more):
        return wf.tucker(
            X, 4, init="random", random_state=0, max_iter=sweeps, tol=0, device=device, **more
        )

    errors, seen = [fit(n).rel_error for n in range(1, 9)], []
    np.testing.assert_allclose(fit(8).history, errors, rtol=1e-9)
    assert fit(8, callback=lambda n, error: seen.append(error) or n == 3).n_iter == 3
    np.testing.assert_allclose(seen, errors[:3], rtol=1e-9)
    assert np.array_equal(fit(8).core, fit(8).core)


def test_indian_pines(device):
    model = wf.tucker(load_indian_pines().tensor, (20, 20, 10), device=device)
    assert model.rel_error < 0.05707 + 1e-5


def test_orl_faces(data, device):
    x = wf.read(data / "images/orl_faces.npz")
    assert wf.tucker(x, (40, 20, 20), device=device).rel_error < 0.15223 + 2e-5


@pytest.mark.parametrize(
    ("dtype", "bound"),
    [
        *[("float32", e) for e in (0.3, 2e-2, 1e-3, 1e-5)],
        *[("float64", e) for e in (0.1, 1e-6, 1e-12)],
    ],
)
@pytest.mark.parametrize("shape", [(30, 35, 40), (6, 1100, 9)])
def test_rel_error_is_kept_by_modest_ranks(shape, dtype, bound, device):
    x = graded(shape, 0.35).astype(dtype)
    model = wf.tucker(x, rel_error=bound, device=device)
    assert distance(dense_model(model), x) <= bound
    assert model.rel_error == pytest.approx(distance(dense_model(model), x), rel=1e-2)
    for mode, rank in enumerate(model.rank):  # no more than a plain HOSVD to half the bound keeps
        squares = np.linalg.svd(tl.unfold(wide(x), mode), compute_uv=False) ** 2
        assert rank <= (squares[::-1].cumsum() > (bound / 2) ** 2 / 3 * squares.sum()).sum()


@pytest.mark.parametrize("rank", [(None, 3, 3), (3, None, None), (2, 3, None)])
def test_none_leaves_a_mode_alone(rank, device):
    model = wf.tucker(X, rank, device=device)
    for mode in model.whole_modes:
        assert np.array_equal(model.factors[mode], np.eye(X.shape[mode]))
        assert (
            distance(model.transform(X.take([4, 1], mode), mode), model.core.take([4, 1], mode))
            < 1e-13
        )
    assert model.whole_modes == tuple(m for m in range(3) if rank[m] is None)
    assert model.rel_error == pytest.approx(distance(tl.tucker_to_tensor(model), X))
    assert model.rel_error == pytest.approx(
        wf.tucker(X, model.rank, device=device).rel_error, rel=1e-5
    )


@pytest.mark.parametrize(("dtype", "floor"), [("float32", 1e-5), ("float64", 1e-13)])
@pytest.mark.parametrize("rank", [4, 6, (4, 4, 20)])
def test_exact_rank_reaches_the_floor(rank, dtype, floor, device):
    x = low_rank((30, 30, 30), 4).astype(dtype)
    model = wf.tucker(x, rank, device=device)
    assert model.rel_error == pytest.approx(distance(dense_model(model), x), rel=0.5)
    assert model.rel_error < floor


@pytest.mark.parametrize(
    "options", [{"rank": 2}, {"rel_error": 0.1}, {"rank": 2, "nonnegative": True}]
)
@pytest.mark.parametrize("value", [0, 1])
def test_constant_data(value, options, device):
    model = wf.tucker(np.full((2, 3, 4), value), device=device, **options)
    np.testing.assert_allclose(model.to_dense(), value, atol=1e-5)
    assert model.rel_error <= 1e-5 * value


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scale", [1e-9, 1e3, 1e20])
def test_the_unit_does_not_matter(scale, dtype, device):
    plain, scaled = (wf.tucker((X * s).astype(dtype), 3, device=device) for s in (1, scale))
    assert abs(plain.n_iter - scaled.n_iter) <= 1
    assert distance(wide(scaled.to_dense()) / scale, plain.to_dense()) < 1e-4


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, device):
    found, expected = (wf.tucker(x, (2, 3, 3), device=device) for x in (LAYOUTS[layout](X), X))
    assert distance(found.core, expected.core) < 1e-9


def test_kinds_and_labels(device):
    model = wf.tucker(torch.tensor(X, device=device, requires_grad=True), (None, 3, 3))
    assert {part.device.type for part in (model.core, *model.factors, model.to_dense())} == {device}
    labelled = wf.tucker(xr.DataArray(X, {"day": range(10)}, ["day", "a", "b"]), 3)
    assert (labelled.mode_names, labelled.labels[0].tolist()) == (("day", "a", "b"), [*range(10)])
    assert len(wf.plot.factors(model).axes) == 6


@pytest.mark.parametrize("nonnegative", [False, True])
def test_going_on_from_a_model(nonnegative, device):
    options = {"nonnegative": nonnegative, "max_iter": 5, "tol": 0, "device": device}
    first = wf.tucker(X, 3, init="random", **options)
    before = first.to_dense()
    for init in (first, tuple(first), tl.tucker_tensor.TuckerTensor(tuple(first))):
        assert wf.tucker(X, 3, init=init, **options).history[0] <= first.rel_error + 1e-12
    assert wf.tucker(X, 3, init=first.factors, **options).rel_error < 1.5 * first.rel_error
    assert np.array_equal(first.to_dense(), before)


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="Tucker did not converge"):
        assert not wf.tucker(X, 5, init="random", max_iter=1).converged


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x": np.ones((300, 300, 5)), "rank": (10, 10, 6)}, ValueError, "rank of mode 2 is 6"),
        ({"rank": (2, 0, 2)}, ValueError, "rank of mode 1 must be at least 1"),
        ({"rank": 0.5}, TypeError, "whole number"),
        ({"rank": (2, 2)}, ValueError, "rank has 2 entries"),
        ({"rank": [None] * 3}, ValueError, "nothing to fit"),
        ({"rank": None}, ValueError, "either rank or rel_error"),
        ({"rel_error": 0.1}, ValueError, "either rank or rel_error"),
        ({"rank": None, "rel_error": 1}, ValueError, "between 0 and 1"),
        ({"rank": None, "rel_error": 1e-7, "dtype": "float32"}, ValueError, "must be at least"),
        ({"rank": None, "rel_error": 0.1, "nonnegative": True}, ValueError, "cannot go with"),
        ({"rank": None, "rel_error": 0.1, "mask": X < 1}, ValueError, "missing cells"),
        ({"x": torch.tensor(X).to_sparse(), "mask": "stored"}, ValueError, "Use cp"),
        ({"x": np.ones((3, 0))}, ValueError, "empty"),
        ({"x": np.full((3, 3), np.inf)}, ValueError, "infinity"),
        ({"x": np.full((9, 9, 9), 3e38, "f")}, ValueError, "core is too large"),
        ({"init": [np.ones((n, 3)) for n in X.shape]}, ValueError, r"must have shape \(10, 2\)"),
        ({"max_memory": "1kB"}, MemoryError, "needs at least"),
        ({"x": np.ones((10**6, 2)), "rank": (None, 1)}, MemoryError, "identity matrix"),
    ],
)
def test_refusals(arguments, error, words):
    with pytest.raises(error, match=words):
        wf.tucker(**{"x": X, "rank": 2} | arguments)


def test_a_hopeless_rank_search_ends_early():
    rng, size = np.random.default_rng(0), 15_000
    x = sp.coo_array((np.ones(size), [rng.permutation(size) for _ in range(3)]))
    with pytest.raises(ValueError, match="a rank above 2048"):
        wf.tucker(x, rel_error=0.5)
    with pytest.raises(MemoryError, match="needs at least"):
        wf.tucker(x, rel_error=0.99, max_memory="10MB")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("share", [1, 0.8])
def test_transform_with_more_rank_than_the_core_can_use(share, dtype):
    mask = np.random.default_rng(0).random(X.shape) < share
    model = wf.tucker(X.astype(dtype), (6, 2, 2), mask=mask, max_iter=50, tol=0)
    loadings = model.transform(X, mask=mask)
    assert np.abs(loadings).max() < 1
    assert (
        distance(dense_model((model.core, [loadings, *model.factors[1:]])), model.to_dense()) < 0.01
    )


def test_missing_cells_beside_whole_modes(device):
    model, mask = wf.tucker(X, (None, None, 3)), np.random.default_rng(0).random(X.shape) < 0.8
    for hidden, given in [(np.nan, None), (1e3, mask)]:
        new = np.where(mask, model.to_dense(), hidden)
        assert distance(model.transform(new, 2, mask=given, device=device), model.factors[2]) < 1e-9
    mask[4] = False
    with pytest.warns(UserWarning, match="in slice 4"):
        again = wf.tucker(
            X, (None, None, 3), mask=mask, init=model, max_iter=2, tol=0, device=device
        )
    assert not again.core[4].any()


def test_chosen_ranks_have_no_idle_slice_and_suit_both_forms():
    x = graded((12, 9, 30), 0.8)
    for bound in (0.97, 0.93, 0.5):
        model = wf.tucker(x, rel_error=bound)
        assert max(model.rank) ** 2 <= model.core.size
        assert model.rel_error == pytest.approx(distance(model.to_dense(), x))
        assert wf.tucker(sp.coo_array(x), rel_error=bound).rank == model.rank
