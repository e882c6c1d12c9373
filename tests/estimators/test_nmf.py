"""`NMF` against scikit-learn and float64 references."""

import warnings
from functools import partial

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse as sp
from sklearn.decomposition import NMF as ScikitNMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

import warpfit as wf
from tests.helpers import distance
from tests.nmf import RULES, divergence_of, planted, quotient_sums

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = planted(noise=0.05)
START = {"W": planted(60, 4, seed=1) + 0.1, "H": planted(4, 40, seed=2) + 0.1}
PENALTIES = {"alpha_W": 0.002, "alpha_H": 0.004, "l1_ratio": 0.3}


def copied(start):
    return {name: factor.copy() for name, factor in start.items()}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [wf.NMF, wf.SemiSupervisedNMF])
def test_check_estimator(kind, device):
    results = check_estimator(kind(device=device), on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


def test_it_has_every_parameter_of_scikit_learn_with_its_default():
    assert ScikitNMF().get_params().items() <= wf.NMF().get_params().items()


@pytest.mark.parametrize("penalties", [{}, PENALTIES], ids=["plain", "penalised"])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("beta_loss", ["frobenius", "kullback-leibler", "itakura-saito", 0.5, 3])
def test_multiplicative_iterates_are_scikit_learns(beta_loss, form, penalties, device):
    x = 7 * (X if beta_loss == "itakura-saito" else X * (X > 0.2))
    options = {"init": "custom", "solver": "mu", "beta_loss": beta_loss, "tol": 0, "max_iter": 12}
    ours, theirs = wf.NMF(device=device, **options, **penalties), ScikitNMF(**options, **penalties)
    w = ours.fit_transform(form(x), **START)
    assert distance(w, theirs.fit_transform(x, **copied(START))) < 1e-9
    assert distance(ours.components_, theirs.components_) < 1e-9
    assert ours.reconstruction_err_ == pytest.approx(theirs.reconstruction_err_, rel=1e-9)
    assert (ours.n_iter_, ours.n_components_) == (12, 4)


@pytest.mark.parametrize("beta_loss", [2, 1])
def test_a_seed_and_a_tolerance_mean_what_they_do_in_scikit_learn(beta_loss, device):
    options = {"init": "random", "solver": "mu", "beta_loss": beta_loss, "random_state": 3}
    options |= {"tol": 1e-3}
    ours, theirs = wf.NMF(4, device=device, **options).fit(X), ScikitNMF(4, **options).fit(X)
    assert ours.n_iter_ == theirs.n_iter_ < 200
    assert distance(ours.components_, theirs.components_) < 1e-9
    assert ours.reconstruction_err_ <= theirs.reconstruction_err_


@pytest.mark.parametrize("init", ["nndsvd", "nndsvda", "nndsvdar"])
@pytest.mark.parametrize("x", [X, X.T], ids=["tall", "wide"])
def test_svd_starts_are_scikit_learns_on_data_up_to_1(init, x, device):
    options = {"init": init, "solver": "mu", "tol": 0, "max_iter": 1, "random_state": 0}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*zeros")
        ours = wf.NMF(4, device=device, **options).fit(x / x.max())
        theirs = ScikitNMF(4, **options).fit(x / x.max())
    assert distance(ours.components_, theirs.components_) < (0.02 if init == "nndsvdar" else 1e-6)


@pytest.mark.parametrize("shuffle", [False, True])
def test_descent_ends_at_scikit_learns_penalised_optimum(shuffle, device):
    options = {"init": "custom", "tol": 1e-9, "max_iter": 5000, **PENALTIES}
    ours = wf.NMF(shuffle=shuffle, random_state=0, device=device, **options)
    theirs = ScikitNMF(**options)
    start = {"W": theirs.fit_transform(X, **copied(START)) + 0.05, "H": theirs.components_ + 0.05}
    w = ours.fit_transform(X, **start)
    assert distance(w + 0.05, start["W"]) < 1e-5
    assert distance(ours.components_, theirs.components_) < 1e-5
    assert ours.n_iter_ < theirs.n_iter_


@pytest.mark.parametrize("missing", [False, True])
def test_descent_never_raises_the_error(missing, device):
    x = np.where(missing & (planted(seed=5) > 1), np.nan, X)
    fit = partial(wf.NMF, 6, tol=0, device=device)
    errors = [fit(max_iter=n).fit(x).reconstruction_err_ for n in range(1, 12)]
    assert (np.diff(errors) < 0).all()


@pytest.mark.parametrize("beta", [2, 1])
@pytest.mark.parametrize("step", [1, 1.5])
@pytest.mark.parametrize("missing", [False, True])
def test_the_additive_rule(beta, step, missing, device):
    w, h = START.values()
    x = np.where(
        missing & (planted(seed=5) > 1), np.nan, w @ h * (0.8 + X / 4)
    )  # far from the floor
    for _ in range(5):
        above, below = quotient_sums(x, w, h, beta, 0)
        w = w + step * w / below.T * (above - below).T
        above, below = quotient_sums(x, w, h, beta, 1)
        h = h + step * h / below * (above - below)
    options = {"solver": "additive", "step": step, "beta_loss": beta, "tol": 0, "max_iter": 5}
    model = wf.NMF(init="custom", device=device, **options)
    assert distance(model.fit_transform(x, **START), w) < 1e-12
    assert distance(model.components_, h) < 1e-12


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_missing_cells_are_left_out_and_predicted(rule, dtype, device):
    whole = planted() + 0.1
    hidden = np.random.default_rng(0).random(whole.shape) < 0.2
    x = np.where(hidden, np.nan, whole)
    model = wf.NMF(5, max_iter=400, tol=1e-5, dtype=dtype, device=device, **rule)
    filled = model.inverse_transform(model.fit_transform(x)).astype(float)
    assert distance(filled[hidden], whole[hidden]) < 0.06
    error = np.sqrt(2 * divergence_of(x, filled, rule.get("beta_loss", 2)))
    assert model.reconstruction_err_ == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_transform_agrees_with_the_fit(rule, device):
    model = wf.NMF(4, device=device, **rule, **PENALTIES)
    w = model.fit_transform(X)
    assert distance(model.transform(X), w) < 1e-6
    assert distance(model.transform(X[:7]), w[:7]) < 5e-3
    narrow = model.transform(X.astype("float32"))
    assert narrow.dtype == "float32"
    assert distance(narrow, w) < 1e-3


def test_transform_solves_least_squares_on_the_observed_cells(device):
    model, new = wf.NMF(4, device=device).fit(X), planted(9, seed=4, noise=0.1)
    before = model.components_.copy()
    for x in (new, np.where(planted(9, seed=5) > 1, np.nan, new)):
        expected = [scipy.optimize.nnls(before.T[row == row], row[row == row])[0] for row in x]
        assert distance(model.transform(x), np.array(expected)) < 1e-5
    assert np.array_equal(model.components_, before)


@pytest.mark.parametrize("rule", RULES[:3], ids=str)
def test_restarts_keep_the_best_whatever_fits_at_once(rule, device, monkeypatch):
    x = np.random.default_rng(0).random((30, 24)) ** 4
    fit = partial(wf.NMF, 6, random_state=0, device=device, **rule)
    one, many = fit().fit(x), fit(n_init=9).fit(x)
    assert many.reconstruction_err_ < one.reconstruction_err_
    assert np.array_equal(fit(n_init=9).fit(x).components_, many.components_)
    monkeypatch.setattr("warpfit.solvers.nmf.fit._LARGEST_WAVE", 4)
    assert distance(fit(n_init=9).fit(x).components_, many.components_) < 1e-6


def test_descent_gives_a_component_the_same_length_in_both_factors(device):
    w = (model := wf.NMF(20, tol=0, max_iter=20, device=device)).fit_transform(X + 3)
    assert distance(np.linalg.norm(w, axis=0), np.linalg.norm(model.components_, axis=1)) < 1e-12


def test_a_rank_past_the_kernels(device):
    x = planted(150, 140, 5, noise=0.1)
    for rule in RULES[:3]:
        short, long = (
            wf.NMF(130, tol=0, max_iter=n, device=device, **rule).fit(x) for n in (3, 12)
        )
        assert long.reconstruction_err_ < short.reconstruction_err_


def test_the_warning_when_iterations_run_out(device):
    for count in (2, 5):
        with pytest.warns(ConvergenceWarning, match=f"in {count} iterations"):
            wf.NMF(4, max_iter=count, device=device).fit(X)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert wf.NMF(4, max_iter=5, tol=0, device=device).fit(X).n_iter_ == 5
        # The start is the optimum already, so its slopes are rounding noise.
        assert wf.NMF(1, dtype="float32", device=device).fit(X).n_iter_ <= 30


@pytest.mark.parametrize("rule", RULES[:3], ids=str)
def test_components_that_a_penalty_kills_are_zero_in_both_factors(rule, device):
    fit = partial(wf.NMF, 12, l1_ratio=1, device=device, **rule)
    w = (model := fit(alpha_W=0.05)).fit_transform(X)
    assert 0 < w.any(0).sum() < 12
    assert np.array_equal(w.any(0), model.components_.any(1))
    if "beta_loss" not in rule:  # a divergence from zero is infinite
        with pytest.warns(UserWarning, match="made every component zero"):
            assert not fit(alpha_W=1e6).fit(X).components_.any()


def test_a_small_divergence_of_sparse_float32_data(device):
    w, h = planted(60, 4, seed=1), planted(4, 40, seed=2)
    x = sp.csr_array((w @ h * (1 + 1e-3 * X)).astype("float32"))
    model = wf.NMF(init="custom", solver="mu", beta_loss=1, tol=0, max_iter=1, device=device)
    fitted = model.fit_transform(x, W=w, H=h).astype(float) @ model.components_
    error = np.sqrt(2 * divergence_of(x.toarray().astype(float), fitted, 1))
    assert model.reconstruction_err_ == pytest.approx(error, rel=1e-4)


@pytest.mark.parametrize("solver", ["mu", "additive"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_huge_cell_does_not_spoil_the_rest(solver, dtype, device):
    x = X.copy()
    x[0, 0] = 1e7
    model = wf.NMF(5, solver=solver, dtype=dtype, device=device).fit(x)
    assert model.reconstruction_err_ < 2 * np.linalg.norm(X)


@pytest.mark.parametrize("solver", ["mu", "additive"])
def test_zeros_of_a_start_stay_zero(solver, device):
    start = copied(START)
    start["H"][:, 0] = start["W"][1] = 0
    model = wf.NMF(init="custom", solver=solver, tol=0, max_iter=5, device=device)
    w = model.fit_transform(X, **start)
    assert (w[1].any(), model.components_[:, 0].any(), w[0].all()) == (False, False, True)


def test_a_beta_that_narrowly_misses_1(device):
    fit = partial(wf.NMF, 4, solver="mu", max_iter=20, dtype="float32", device=device)
    near, exact = (fit(beta_loss=beta).fit(X) for beta in (np.arange(0.5, 2, 0.1)[5], 1))
    assert near.reconstruction_err_ == exact.reconstruction_err_ > 0


def test_a_short_last_interval_is_not_convergence():
    x = np.random.default_rng(0).random((200, 80))
    with pytest.warns(ConvergenceWarning):
        wf.NMF(10, solver="mu", max_iter=71).fit(x)


def test_known_components_and_other_habits_of_scikit_learn(device):
    model, (w, h) = wf.NMF(4, device=device), START.values()
    model.components_ = h
    assert distance(model.transform(w @ h), w) < 1e-6
    assert distance(model.inverse_transform(sp.csr_array(w)), w @ h) < 1e-15
    assert distance(model.inverse_transform(w[0]), w[0] @ h) < 1e-15
    with pytest.raises(ValueError, match=r"components_ must have shape \(4, 39\)"):
        model.transform(X[:, 1:])


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_sums_over_many_samples_do_not_drift(form, device):
    x = np.tile(np.float32([0.1, 0.7, 1.3]), (1_000_000, 1))
    model = wf.NMF(1, tol=0, max_iter=2, device=device).fit(form(x))
    assert model.reconstruction_err_ < 5e-4 * np.linalg.norm(x[0]) * 1000


@pytest.mark.gpu
def test_descent_at_a_rank_past_the_registers():
    x = np.random.default_rng(0).random((700, 600), np.float32)
    on_cpu, on_gpu = (wf.NMF(520, tol=0, max_iter=6, device=d).fit(x) for d in ("cpu", "cuda"))
    assert on_gpu.reconstruction_err_ == pytest.approx(on_cpu.reconstruction_err_, rel=5e-3)


def test_cbcl_faces(data, device):
    x = np.load(data / "images/cbcl_faces.npz")["x"].reshape(2429, -1)
    model = wf.NMF(49, device=device)
    error = distance(model.fit_transform(x) @ model.components_, x)
    assert error < 0.083
    assert model.reconstruction_err_ == pytest.approx(error * np.linalg.norm(x), rel=1e-5)
