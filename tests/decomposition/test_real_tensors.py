"""Default fits of real tensors with missing cells."""

import numpy as np
import pytest
from tensorly import datasets

import warpfit as wf
from tests.data.test_checkpoints import after_deaths, kill_at  # noqa: F401
from tests.helpers import low_rank
from tests.large import difference

pytestmark = pytest.mark.filterwarnings("ignore:the CP model is degenerate", "ignore:along mode")
SEROLOGY = np.asarray(datasets.load_covid19_serology().tensor)


def kinetic():
    found = datasets.load_kinetic()
    return np.where(found.missing_values_position, np.nan, found.tensor)


def observed(x, share):
    return (np.random.default_rng(0).random(x.shape) < share) & np.isfinite(x)


def held_out_error(x, mask, model):
    hidden = ~mask & np.isfinite(x)
    return np.linalg.norm((model.to_dense() - x)[hidden]) / np.linalg.norm(x[hidden])


@pytest.mark.parametrize("seed", range(3))
def test_the_kinetic_fit_ends_below_the_non_negative_one(seed, device):
    model = wf.cp(kinetic(), 4, random_state=seed, device=device)
    assert (model.converged, model.ridge) == (True, 0)
    assert model.rel_error < 0.02884


def test_the_bounded_kinetic_fit(device):
    model = wf.cp(kinetic(), 4, nonnegative=True, random_state=0, device=device)
    assert model.rel_error == pytest.approx(0.02884, abs=1e-5)
    assert min(factor.min() for factor in model.factors) >= 0
    assert np.diff(model.history).max() <= 0


@pytest.mark.filterwarnings("ignore:CP did not converge")
@pytest.mark.parametrize("nonnegative", [False, True])
@pytest.mark.parametrize("share", [0.3, 0.1, 0.05])
@pytest.mark.parametrize(
    ("name", "rank", "limit"),
    [
        ("kinetic", 4, 0.04),
        ("serology", 3, 0.95),
        ("tensors/amino_acids", 3, 0.1),
        ("genes/tcell_activation", 3, 0.07),
        ("genes/ifn_beta_ms", 3, 1.1),  # a few cells hold most of its norm
    ],
)
def test_no_fit_runs_away_under_a_heavy_mask(name, rank, limit, share, nonnegative, request):
    if "/" in name:
        x = np.load(request.getfixturevalue("data") / f"{name}.npz")["x"]
    else:
        x = kinetic() if name == "kinetic" else SEROLOGY
    mask = observed(x, share)
    model = wf.cp(x, rank, mask=mask, nonnegative=nonnegative, random_state=0)
    assert held_out_error(x, mask, model) < limit


def test_a_fit_that_was_held_back_reports_its_ridge(device):
    mask = observed(SEROLOGY, 0.1)
    model = wf.cp(SEROLOGY, 3, mask=mask, random_state=0, device=device)
    assert held_out_error(SEROLOGY, mask, model) < 0.7
    again = wf.cp(SEROLOGY, 3, mask=mask, init=model, ridge=model.ridge, device=device)
    assert again.rel_error == pytest.approx(model.rel_error, 1e-3)
    assert again.n_iter == 6


def test_missing_cells_that_are_the_large_ones_bring_no_ridge():
    x = low_rank((20, 21, 22), 2, noise=0.01, draw="standard_normal")
    mask = abs(x) < np.quantile(abs(x), 0.9)
    model = wf.cp(x, 2, mask=mask, random_state=0)
    assert model.ridge == 0
    assert held_out_error(x, mask, model) < 0.02


def test_an_exact_model_may_be_large_in_a_missing_cell():
    model = wf.cp(np.array([[1, 2], [3, np.nan]]), 1)
    assert (model.to_dense()[1, 1], model.ridge) == (pytest.approx(6), 0)


def test_a_fit_that_is_held_back_resumes(kill_at, tmp_path):  # noqa: F811
    x = SEROLOGY[:60]

    def fit(**more):
        model = wf.cp(x, 3, mask=observed(x, 0.15), n_init=2, tol=1e-3, random_state=0, **more)
        assert model.ridge > 0
        return [model.to_dense(), model.history, model.recurrence, np.array(model.ridge)]

    found, _ = after_deaths(lambda: fit(checkpoint=tmp_path / "saved"), kill_at)
    assert difference(found, fit()) == 0


def test_the_command_says_when_it_chose_a_ridge(warpfit):
    np.save("x.npy", np.where(observed(SEROLOGY, 0.1), SEROLOGY, np.nan))
    status, out, _ = warpfit("cp", "x.npy", "-r", 3, "-o", "m")
    assert status == 0
    assert f"a ridge of {wf.load('m').ridge:.2g} keeps it from growing" in out
