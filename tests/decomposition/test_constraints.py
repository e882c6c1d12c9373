import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import scipy.sparse
import xarray as xr
from tensorly.decomposition import constrained_parafac

import warpfit as wf
from tests.helpers import dense, distance, einsum_mttkrp, true_error, wide, without_small_fits
from tests.shapes import best_unimodal, is_unimodal, peaks
from warpfit.constraints import L1, Smooth, Unimodal
from warpfit.ops.dispatch import forcing

X, PLANTED = peaks()
SEEN = np.random.default_rng(1).random(X.shape) > 0.25
TIGHT = {"tol": 0, "max_iter": 300}
PATHS = [nullcontext, without_small_fits]


def penalty(constraint, factor):
    """For each column, as the classes define it."""
    if isinstance(constraint, L1):
        return constraint.strength * abs(factor).sum(0) ** 2 / len(factor)
    return getattr(constraint, "strength", 0) * (np.diff(factor, axis=0) ** 2).sum(0)


def slopes(x, seen, model, mode):
    """A mode's factor times the weights, and half the loss's gradient but for its own penalty."""
    scaled, others = model.factors[mode] * model.weights, model.constraints.keys() - {mode}
    ridges = model.ridge + sum(penalty(model.constraints[m], model.factors[m]) for m in others)
    misfit = einsum_mttkrp((dense(*model) - x) * seen, model.factors, mode)
    return scaled, misfit + np.mean(seen) * ridges * scaled


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("masked", "bounded"), [(False, False), (True, True)])
def test_penalised_fits_meet_their_optimality_conditions(masked, bounded, path, device):
    x, seen = X - 0.1, SEEN if masked else np.ones(X.shape, bool)
    constraints, share = {0: Smooth(3), 1: L1(0.6)}, seen.mean()
    with path():
        given = {"mask": seen, "nonnegative": [0, 1] * bounded, "ridge": 0.01, "device": device}
        model = wf.cp(x, 3, constraints=constraints, **given, **TIGHT)
    assert model.rel_error == pytest.approx(distance(dense(*model) * seen, x * seen), abs=1e-10)
    assert abs(slopes(x, seen, model, 2)[1]).max() < 1e-7

    a, slope = slopes(x, seen, model, 0)
    steps = np.diff(np.eye(len(a)), axis=0)
    slope += 3 * share * steps.T @ steps @ a
    assert abs(slope[a != 0]).max() < 1e-7
    assert (a == 0).any() == bounded == (a >= 0).all()
    assert (slope[a == 0] > 0).all()

    b, slope = slopes(x, seen, model, 1)
    threshold = 0.6 * share * abs(b).mean(0)
    assert abs((slope + threshold * np.sign(b))[b != 0]).max() < 1e-7
    assert (b == 0).any()
    assert ((-slope if bounded else abs(slope)) <= threshold)[b == 0].all()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("masked", "bounded"), [(False, False), (True, True)])
def test_each_unimodal_column_is_the_best_given_the_rest(masked, bounded, path, device):
    seen = SEEN if masked else np.ones(X.shape, bool)
    with path():
        given = {"mask": seen, "nonnegative": bounded, "device": device}
        model = wf.cp(X, 3, constraints={0: Unimodal()}, **given, **TIGHT)
    assert is_unimodal(model.factors[0])
    assert (model.factors[0].min() >= 0) == bounded
    assert (np.diff(model.history) < 1e-12).all()
    a, slope = slopes(X, seen, model, 0)
    weights = einsum_mttkrp(seen, [factor**2 for factor in model.factors], 0)
    for column, target, own in zip(a.T, (a - slope / weights).T, weights.T, strict=True):
        assert distance(best_unimodal(target, own, 0 if bounded else -np.inf), column) < 1e-6


@pytest.mark.also_emulated
def test_searching_all_columns_at_once_reaches_the_same_fit(device):
    """The CPU's loop takes them in turn."""
    given = {"constraints": {0: Unimodal()}, "nonnegative": True, "init": PLANTED, "tol": 1e-9}
    with forcing("reference"):
        expected = wf.cp(X, 3, **given, device="cpu")
    with without_small_fits():
        model = wf.cp(X, 3, **given, device=device)
    assert model.rel_error == pytest.approx(expected.rel_error, rel=1e-7)
    assert model.n_iter <= 2 * expected.n_iter


@pytest.mark.parametrize("seed", range(3))
def test_unimodal_fits_are_no_worse_than_tensorly(seed, device):
    x, planted = peaks(noise=0.1 + 0.2 * seed, seed=seed)
    model = wf.cp(x, 3, constraints={0: Unimodal()}, dtype="float32", device=device)
    theirs = constrained_parafac(x, 3, n_iter_max=30, unimodality={0: True}, random_state=0)
    assert model.rel_error <= true_error(x, theirs)
    assert is_unimodal(model.factors[0])
    assert wf.match(model, planted).score > 0.95


@pytest.mark.parametrize("max_iter", [1, 7])
def test_constraints_hold_however_short_the_fit(max_iter, device):
    x, everywhere = (
        np.random.default_rng(0).normal(size=(9, 8, 7)),
        dict.fromkeys(range(3), Unimodal()),
    )
    given = {"max_iter": max_iter, "tol": 0, "random_state": 0, "device": device}
    for init in ("svd", "random", wf.cp(x, 2, tol=0, max_iter=5)):
        model = wf.cp(x, 2, constraints=everywhere, nonnegative=[1], init=init, n_init=2, **given)
        assert all(map(is_unimodal, model.factors))
        assert model.factors[1].min() >= 0
        assert model.history[-1] == pytest.approx(true_error(x, model))


@pytest.mark.parametrize("constraint", [Unimodal(), L1(0.5), Smooth(5)])
def test_the_scale_and_the_storage_of_the_data_change_nothing(constraint, device):
    given = {"constraints": {0: constraint}, "max_iter": 30, "tol": 0, "device": device}
    expected = wf.cp(X, 3, **given).to_dense()
    for scale in (1e-9, 1e20):
        assert (
            distance(wf.cp(X * scale, 3, dtype="float32", **given).to_dense() / scale, expected)
            < 1e-3
        )
    assert distance(wf.cp(scipy.sparse.coo_array(X), 3, **given).to_dense(), expected) < 1e-6
    assert not wf.cp(0 * X, 2, **given).weights.any()


def test_a_fit_goes_on_from_its_model_or_its_checkpoint(tmp_path, device):
    given = {"constraints": {0: Unimodal(), 1: L1(0.2)}, "device": device, "random_state": 0}
    whole = wf.cp(X, 3, **given, **TIGHT)
    assert wf.cp(X, 3, init=whole, **given).history[0] == pytest.approx(whole.rel_error)
    given |= {"checkpoint": tmp_path / "state"} | TIGHT
    assert wf.cp(X, 3, callback=lambda *_: True, **given).n_iter == 6
    assert distance(wf.cp(X, 3, **given).to_dense(), whole.to_dense()) < 1e-7
    with pytest.raises(ValueError, match="other settings: its constraints"):
        wf.cp(X, 3, **given | {"constraints": None})


def test_a_smooth_mode_fills_in_a_slice_that_was_not_observed(device):
    x = X.copy()
    x[15] = np.nan
    before, filled, after = wf.cp(x, 3, constraints={0: Smooth(1)}, device=device).factors[0][14:17]
    assert np.allclose(filled, (before + after) / 2, atol=1e-3)


def test_slices_that_were_not_observed_do_not_cut_a_unimodal_start(device):
    x = np.where(np.arange(len(X))[:, None, None] % 3, X, np.nan)
    model = wf.cp(x, 3, constraints={0: Unimodal()}, max_iter=2, tol=0, device=device)
    assert is_unimodal(model.factors[0])
    assert model.rel_error < 0.2


def test_a_strength_of_zero_is_no_constraint():
    assert np.array_equal(wf.cp(X, 2, constraints={0: L1(0)}).weights, wf.cp(X, 2).weights)


def test_a_model_keeps_its_constraints(tmp_path, device):
    x = xr.DataArray(X, dims=["time", "gene", "sample"])
    model = wf.cp(x, 3, constraints={"gene": L1(0.3), "time": Smooth(2)}, device=device, **TIGHT)
    wf.save(model, tmp_path / "model")
    for copy in (wf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert copy.constraints == {0: Smooth(2), 1: L1(0.3)}
        assert distance(copy.transform(x, "sample"), model.factors[2]) < 1e-6
    with pytest.raises(ValueError, match=r"along mode 0, whose constraint Smooth"):
        model.transform(x, "time")


def test_ranks_and_halves_keep_the_constraints(device):
    given = {"constraints": {0: Unimodal()}, "n_init": 4, "random_state": 0, "device": device}
    choice = wf.select_rank(X, [2, 3, 4], nonnegative=True, **given)
    halves = wf.split_half(X, 3, mode=1, **given)
    assert choice.rank == 3
    assert halves.score > 0.95
    assert all(is_unimodal(wide(m.factors[0])) for m in (*choice.models.values(), *halves.models))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: L1(-1), ValueError, "strength must be finite and not negative"),
        (lambda: Smooth("1"), TypeError, "strength must be a number"),
        (lambda: Smooth(1e12), ValueError, "at most"),
        (lambda: wf.cp(X, 2, constraints=Unimodal()), TypeError, "dict by mode"),
        (lambda: wf.cp(X, 2, constraints={0: Unimodal}), TypeError, r"must be Unimodal\(\)"),
        (lambda: wf.cp(X, 2, constraints={3: L1(1)}), ValueError, "each mode in constraints"),
        (lambda: wf.cp(X, 2, constraints={0: [L1(1), Smooth(1)]}), ValueError, "only one"),
        (lambda: wf.cp(X, 2, constraints={2: L1(1), -1: Smooth(1)}), ValueError, "only one"),
        (
            lambda: wf.cp(X, 3, constraints={0: L1(1)}, init=PLANTED, fixed_modes=[0]),
            ValueError,
            "both",
        ),
        (
            lambda: wf.cp(xr.DataArray(X[:3], {"dim_0": [1, 3, 2]}), 1, constraints={0: Smooth(1)}),
            ValueError,
            "neither rise nor fall",
        ),
        (lambda: wf.split_half(X, 2, constraints={0: Smooth(1)}), ValueError, "Split another"),
        (
            lambda: wf.select_rank(X, [1], model="tucker", constraints={0: L1(1)}),
            ValueError,
            "constraints",
        ),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
