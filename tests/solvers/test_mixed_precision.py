"""Fits on a made-up GPU that is slow in float64."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import warpfit as wf
from tests.helpers import RTX_3060, dense_model, distance, low_rank, without_small_fits
from warpfit.ops import beta_divergence, gram, residual, ttm
from warpfit.runtime import device as devices
from warpfit.solvers import mixed_precision

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")

EXACT, NOISY = (low_rank((20, 18, 16), 3, noise=noise) for noise in (0, 0.01))
HOLES = np.where(np.random.default_rng(0).random(EXACT.shape) < 0.2, np.nan, 0)
MATRIX = abs(low_rank((90, 60), 3, noise=0.05))


@pytest.fixture
def slowly(monkeypatch):
    """Runs a job there. Gives its result, and on a CPU its passes over `x` by their type."""
    cells = Counter()

    def count(module, name, typed=0):
        def counted(*arguments):
            cells[arguments[typed].dtype] += arguments[0].numel()
            return plain(*arguments)

        plain = getattr(module.reference, name)
        monkeypatch.setattr(module.reference, name, counted)

    count(ttm, "ttm"), count(gram, "gram"), count(residual, "residual", typed=1)
    count(beta_divergence, "gradient_parts"), count(beta_divergence, "divergence")
    monkeypatch.setattr(mixed_precision, "_LEAST_CELLS", 0)

    def run(job, x, **options):
        cells.clear()
        with monkeypatch.context() as patch:
            if options.get("device") == "cuda":
                patch.setattr(mixed_precision, "has_slow_float64", lambda device: True)
            else:
                patch.setattr(devices, "platform_of", lambda device: devices.Platform(RTX_3060))
            result = job(x, **options)
        return result, cells[torch.float32] / x.size, cells[torch.float64] / x.size

    with without_small_fits():
        yield run


def fit_nmf(x, **options):
    return wf.NMF(3, random_state=0, **options).fit(x)


CP, TUCKER = (partial(fit, rank=3, random_state=0) for fit in (wf.cp, wf.tucker))


def true_error(x, model):
    return np.sqrt(np.nansum((x - dense_model(model)) ** 2) / np.nansum(x**2))


@pytest.mark.parametrize(
    ("fit", "x", "options"),
    [
        (CP, NOISY, {}),
        (CP, NOISY, {"n_init": 4, "ridge": 1e-4}),
        (CP, NOISY + HOLES, {"nonnegative": True}),
        (TUCKER, NOISY, {"init": "random"}),
        (TUCKER, NOISY + HOLES, {}),
        (TUCKER, NOISY, {"nonnegative": True, "max_iter": 40}),
        (wf.tucker, NOISY, {"rel_error": 0.05}),
    ],
)
def test_a_float64_fit_sweeps_in_float32(fit, x, options, slowly, device):
    model, narrow, wide = slowly(fit, x, device=device, **options)
    assert model.factors[0].dtype == np.float64
    assert model.rel_error == pytest.approx(fit(x, **options).rel_error, rel=1e-4)
    assert model.rel_error == pytest.approx(true_error(x, model), rel=1e-10)
    assert (len(model.history), model.history[-1]) == (model.n_iter, model.rel_error)
    assert device == "cuda" or (narrow > 0 and wide <= 15)


@pytest.mark.parametrize("fit", [CP, TUCKER])
@pytest.mark.parametrize("x", [EXACT, EXACT + HOLES], ids=["whole", "holed"])
@pytest.mark.parametrize("options", [{}, {"tol": 0, "max_iter": 300}])
def test_it_ends_as_accurate_as_float64(fit, x, options, slowly, device):
    model, narrow, _ = slowly(fit, x, device=device, **options)
    assert true_error(x, model) < 1e-13
    assert model.n_iter == 300 if options else model.converged
    assert device == "cuda" or narrow > 0


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_init": 3, "alpha_W": 1e-3},
        {"solver": "mu", "beta_loss": 1},
        {"solver": "mu", "tol": 0},
    ],
)
def test_nmf_iterates_in_float32(options, slowly, device):
    model, narrow, wide = slowly(fit_nmf, MATRIX, device=device, **options)
    expected = fit_nmf(MATRIX, **options)
    assert model.components_.dtype == np.float64
    assert model.reconstruction_err_ == pytest.approx(expected.reconstruction_err_, rel=1e-3)
    assert abs(model.n_iter_ - expected.n_iter_) <= 20
    assert device == "cuda" or (narrow > 50 and wide <= 12)


def test_nmf_goes_on_where_float32_stalls(slowly, device):
    x = np.kron(np.eye(3), np.ones((30, 20))) * low_rank((90, 60), 1) + 0.1 * low_rank((90, 60), 1)
    model, *_ = slowly(fit_nmf, x, tol=1e-13, max_iter=2000, device=device)
    assert model.reconstruction_err_ < 1e-11 * np.linalg.norm(x)


def test_the_last_two_iterations_do_not_pass_for_ten(slowly):
    options = {"solver": "mu", "tol": 2e-3, "max_iter": 40, "init": "random"}
    for run in (fit_nmf, partial(slowly, fit_nmf)):
        with pytest.warns(UserWarning, match="did not converge"):
            run(MATRIX, **options)


def test_consensus_and_rank_choice(slowly, device):
    consensus = partial(wf.consensus_nmf, n_components=3, n_init=4, random_state=0)
    found, narrow, wide = slowly(consensus, MATRIX, device=device)
    assert distance(found.components, consensus(MATRIX).components) < 0.01
    assert device == "cuda" or wide < narrow / 5

    select = partial(wf.select_rank, ranks=[2, 3], n_init=2, random_state=0)
    choice, narrow, wide = slowly(select, NOISY, device=device)
    assert distance(choice.table.held_out_error, select(NOISY).table.held_out_error) < 1e-3
    assert choice.table.train_error[3] == pytest.approx(true_error(NOISY, choice.models[3]), 1e-10)
    assert device == "cuda" or wide < narrow / 5


@pytest.mark.parametrize(
    ("fit", "x", "options"), [(CP, EXACT, {"n_init": 8}), (TUCKER, NOISY + HOLES, {})]
)
def test_a_float32_fit_makes_few_float64_passes(fit, x, options, slowly, device):
    model, _, wide = slowly(fit, x := x.astype("f4"), device=device, **options)
    assert model.converged
    assert model.rel_error == pytest.approx(true_error(x, model), rel=1e-4, abs=1e-7)
    assert device == "cuda" or 1 <= wide <= 2


@pytest.mark.parametrize("fit", [CP, TUCKER])
def test_a_callback_sees_one_fit_and_may_stop_it(fit, slowly):
    seen = []
    model, *_ = slowly(fit, NOISY + HOLES, callback=lambda n_iter, error: seen.append(n_iter))
    assert seen == sorted({*seen})
    assert seen[-1] == model.n_iter
    model, *_ = slowly(fit, NOISY + HOLES, callback=lambda *_: True)
    assert model.n_iter == seen[0]
    assert model.rel_error == pytest.approx(true_error(NOISY + HOLES, model), rel=1e-10)


@pytest.mark.parametrize("loud", [1, low_rank(EXACT.shape, 1)], ids=["offset", "component"])
def test_components_too_faint_for_float32_are_found(loud, slowly, device):
    x = NOISY + 1e7 * loud
    model, *_ = slowly(CP, x, rank=4, device=device)
    assert model.rel_error < 1.01 * CP(x, rank=4, device=device).rel_error

    select = partial(wf.select_rank, ranks=[1, 4], n_init=2, random_state=0, device=device)
    choice, *_ = slowly(select, x, device=device)
    assert choice.table.train_error[4] < 1.01 * select(x).table.train_error[4]


@pytest.mark.parametrize(("mean", "seed"), [(1e3, 1), (1e3, 3), (1e4, 5), (1e5, 2)])
def test_the_start_has_components_too_faint_for_a_float32_gram_matrix(mean, seed, slowly, device):
    signal = low_rank((60, 61, 62), 3, noise=0.01, seed=seed, draw="standard_normal")
    model, *_ = slowly(CP, signal + mean, rank=4, device=device)
    assert distance(model.to_dense() - mean, signal) < 0.011


@pytest.mark.parametrize(
    "job",
    [
        partial(wf.select_rank, NOISY, [2, 3], n_init=2, n_folds=40, max_iter=5),
        partial(wf.consensus_nmf, MATRIX, 3, n_init=4, max_iter=5),
    ],
    ids=["select_rank", "consensus_nmf"],
)
def test_the_copy_never_takes_memory_that_the_job_needs(job, slowly):
    def fits(limit, run=lambda job, x: job(x)):
        try:
            run(lambda _: job(max_memory=int(limit), random_state=0), NOISY)
        except MemoryError:
            return False
        return True

    least = next(limit for limit in 5e4 * 1.1 ** np.arange(100) if fits(limit))
    assert all(fits(least * factor, slowly) for factor in (1, 1.05, 1.1, 1.2, 1.4, 2, 3))


def test_some_fits_stay_in_float64(slowly, tmp_path):
    for x, options in [
        (NOISY * 1e40, {}),
        (NOISY + 1e6, {}),
        (NOISY, {"init": CP(NOISY)}),
        (NOISY, {"checkpoint": tmp_path / "checkpoint"}),
        (NOISY, {"max_iter": 2}),
    ]:
        assert slowly(CP, x, **options)[1] == 0
    assert slowly(fit_nmf, MATRIX + 1e-50, solver="mu", beta_loss=0)[1] == 0
