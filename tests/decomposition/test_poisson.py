import numpy as np
import pytest
import scipy.sparse
import torch

import warpfit as wf
from tests.helpers import LAYOUTS, dense, distance, einsum_mttkrp, true_error, wide
from tests.shapes import counts, deviance

X, PLANTED = counts()
SEEN = np.random.default_rng(1).random(X.shape) > 0.25
SHORT = {"loss": "poisson", "init": "random", "random_state": 0, "max_iter": 20, "tol": 0}


@pytest.mark.parametrize("shape", [(40, 30), (20, 15, 25), (8, 9, 7, 10)])
@pytest.mark.parametrize("masked", [False, True])
def test_a_fit_is_stationary_and_reports_its_own_deviance(shape, masked, device):
    x = counts(shape, mean=3)[0]
    seen = np.random.default_rng(0).random(shape) > 0.2 * masked
    model = wf.cp(np.where(seen, x, -9), 3, loss="poisson", mask=seen, tol=1e-9, device=device)
    fitted = dense(*model)
    assert (model.loss, model.nonnegative) == ("poisson", tuple(range(len(shape))))
    assert model.deviance == pytest.approx(deviance(x, fitted, seen), rel=1e-10)
    assert model.rel_error == pytest.approx(distance(fitted * seen, x * seen))
    assert (len(model.history), model.history[-1]) == (model.n_iter, model.deviance)
    assert (np.diff(model.history) <= 0).all()
    assert (fitted * seen).sum() == pytest.approx((x * seen).sum())
    quotients = np.divide(x * seen, fitted, out=np.zeros(shape), where=x * seen > 0)
    for mode, factor in enumerate(model.factors):
        above, below = (einsum_mttkrp(cells, model.factors, mode) for cells in (quotients, seen))
        assert factor.min() >= 0
        assert abs(np.minimum(factor, 1 - above / below)).max() < 2e-3


@pytest.mark.parametrize("seed", range(2))
def test_low_counts_reach_pyttbs_likelihood_and_beat_least_squares(seed, device):
    pyttb = pytest.importorskip("pyttb")
    x, planted = counts((25, 25, 25), 4, mean=0.1, seed=seed)
    given = {"n_init": 4, "random_state": 0, "device": device}
    model = wf.cp(x.astype(np.uint8), 4, loss="poisson", **given)
    start = pyttb.ktensor([np.asfortranarray(factor) for factor in planted])
    theirs = pyttb.cp_apr(
        pyttb.tensor(np.asfortranarray(x)), 4, init=start, maxiters=15, printitn=0
    )[0]
    assert model.weights.dtype == np.float32
    assert model.deviance == pytest.approx(deviance(x, dense(*model)), rel=1e-5)
    assert model.deviance <= deviance(x, theirs.full().data) * (1 + 1e-5)
    squares = wf.cp(x, 4, nonnegative=True, **given)
    assert wf.match(model, planted).score > max(0.9, wf.match(squares, planted).score + 0.02)


@pytest.mark.parametrize("init", ["svd", "random"])
def test_faint_components_on_a_high_mean_are_told_apart(init, device):
    rng = np.random.default_rng(0)
    mean = dense(np.full(3, 1e5), [rng.lognormal(0, 0.04, (size, 3)) for size in (40, 30, 20)])
    x = rng.poisson(mean).astype(float)
    model = wf.cp(x, 3, loss="poisson", init=init, random_state=0, max_iter=5000, device=device)
    assert model.deviance < deviance(x, mean)


def stored(x, seen):
    return scipy.sparse.coo_array((x[seen], seen.nonzero()), x.shape)


@pytest.mark.parametrize("x", [X, X.sum(1)])
def test_every_kind_of_storage_gives_the_same_fit(x, device):
    seen = SEEN if x.ndim == 3 else SEEN[:, 0]
    given, holed = SHORT | {"device": device, "n_init": 2}, np.where(seen, x, np.nan)
    complete = [(scipy.sparse.coo_array(x), {}), (torch.tensor(x, device=device), {})]
    complete += [(LAYOUTS[name](x), {}) for name in ("Fortran", "permuted", "reversed")]
    incomplete = [(x, {"mask": seen}), (scipy.sparse.coo_array(x), {"mask": seen})]
    incomplete += [(stored(x, seen), {"mask": "stored"}), (scipy.sparse.coo_array(holed), {})]
    for plain, others in [(x, complete), (holed, incomplete)]:
        expected = wf.cp(plain, 3, **given)
        for data, own in others:
            model = wf.cp(data, 3, **given, **own)
            assert distance(dense(*model), dense(*expected)) < 1e-7
            assert model.deviance == pytest.approx(expected.deviance)


@pytest.mark.parametrize("kind", ["dense", "masked", "sparse"])
def test_streamed_counts(kind, device):
    x = counts((400, 30, 30), 2)[0]
    given = SHORT | {"device": device, "max_iter": 3, "mask": x != 3 if kind == "masked" else None}
    data = scipy.sparse.coo_array(x) if kind == "sparse" else x.astype(np.int16)
    models = [
        wf.cp(data, 2, dtype="float64", max_memory=limit, **given) for limit in (None, "2.5MB")
    ]
    assert distance(*(dense(*model) for model in models)) < 1e-9


def test_time_and_memory_follow_the_entries(device):
    places = np.random.default_rng(0).integers(50, size=(4, 300)) * 199
    x = scipy.sparse.coo_array((np.ones(300), tuple(places)), (10_000,) * 4)
    model = wf.cp(x.astype(np.float32), 2, **SHORT, device=device)
    at_entries = np.prod([wide(f)[own] for f, own in zip(model.factors, places, strict=True)], 0)
    assert model.deviance == pytest.approx(-2 * np.log(at_entries @ model.weights).sum(), rel=1e-5)
    assert np.count_nonzero(model.factors[0].any(1)) == len({*places[0]})


@pytest.mark.parametrize("scale", [1e-9, 1e3, 1e20])
def test_the_scale_of_the_data_changes_only_the_units(scale, device):
    expected, model = (
        wf.cp(x.astype(np.float32), 3, **SHORT, device=device) for x in (X, X * scale)
    )
    assert distance(dense(*model) / scale, dense(*expected)) < 1e-3
    assert model.deviance / scale == pytest.approx(expected.deviance, rel=1e-5)


@pytest.mark.parametrize("x", [np.zeros((4, 5, 6)), np.ones((4, 5, 6)), np.eye(2)[None]])
def test_exact_data_converges(x, device):
    model = wf.cp(x, 3, loss="poisson", random_state=0, device=device)
    assert model.deviance < 1e-6
    assert np.allclose(model.to_dense(), x, atol=1e-4)


def test_a_loading_that_starts_at_zero_grows_back(device):
    best = wf.cp(X, 3, loss="poisson", init=PLANTED, device=device)
    start = [factor * (factor < factor.max(0)) for factor in best.factors]
    model = wf.cp(X, 3, loss="poisson", init=(best.weights, start), device=device)
    assert model.deviance == pytest.approx(best.deviance, rel=1e-4)


def test_fixed_modes_and_new_slices(device):
    model = wf.cp(X, 3, loss="poisson", tol=1e-10, device=device)
    again = wf.cp(X, 3, loss="poisson", init=PLANTED, fixed_modes=[1, 2], device=device)
    assert np.array_equal(again.factors[1], PLANTED[1])
    assert again.deviance == pytest.approx(deviance(X, dense(*again)))
    for data in (X[:5], scipy.sparse.coo_array(X[:5])):
        assert distance(model.transform(data, device=device), model.factors[0][:5]) < 1e-3
    with pytest.raises(ValueError, match="Negative values in data: new"):
        model.transform(-X)


def test_restarts_in_waves_callbacks_and_checkpoints(tmp_path, device):
    given = SHORT | {"n_init": 5, "max_iter": 40, "device": device}
    whole, seen = wf.cp(X, 3, **given), []
    assert whole.recurrence.shape == (3,)
    assert wf.cp(X, 3, max_memory="700kB", **given).deviance == pytest.approx(whole.deviance)
    given["checkpoint"] = tmp_path / "state"
    part = wf.cp(X, 3, callback=lambda *told: seen.append(told) or told[0] == 20, **given)
    assert seen[-1] == (20, pytest.approx(part.deviance, rel=1e-2))  # the end rescales it
    assert distance(dense(*wf.cp(X, 3, **given)), dense(*whole)) < 1e-9


def test_ranks_halves_and_outliers(device):
    x, given = (
        counts(mean=2)[0],
        {"loss": "poisson", "n_init": 4, "random_state": 0, "device": device},
    )
    choice = wf.select_rank(x, [2, 3, 4], **given)
    model, null = choice.models[3], deviance(x, x.mean())
    assert choice.rank == 3
    assert choice.table["train_error"][3] == pytest.approx((model.deviance / null) ** 0.5, rel=1e-4)
    assert wf.split_half(x, 3, **given).score > 0.95

    x[7] = np.random.default_rng(0).permutation(x[7].ravel() * 3).reshape(x[7].shape)
    expected = [deviance(*pair) for pair in zip(x, dense(*model), strict=True)]
    for data in (x, scipy.sparse.coo_array(x)):
        table = wf.diagnose(model, data, mode=0, device=device)
        assert np.allclose(table["residual"] ** 2 * table["observed"], expected)
        assert table["outlier"][7]


def test_a_saved_model_is_the_same(tmp_path):
    wf.save(model := wf.cp(X, 3, **SHORT), tmp_path / "model")
    loaded = wf.load(tmp_path / "model")
    assert (loaded.loss, loaded.deviance) == ("poisson", model.deviance)
    assert loaded.rel_error == pytest.approx(true_error(X, loaded))
    assert "deviance=" in repr(loaded)
    assert wf.plot.convergence(loaded).axes[0].get_ylabel() == "deviance"


@pytest.mark.parametrize(
    ("x", "options", "words"),
    [
        (X - 1, {}, r"x has -1 at \[0, 0, \d+\], but must not be negative"),
        (scipy.sparse.coo_array(-X), {}, "must not be negative"),
        (X, {"loss": "kl"}, "loss must be 'squared' or 'poisson'"),
        (X, {"ridge": 0.1, "scale": 0}, "loss='poisson' cannot go with ridge or scale"),
        (X, {"center": 0}, "cannot go with center"),
        (X, {"constraints": {0: wf.constraints.L1(1)}}, "cannot go with constraints"),
        (X, {"init": [-factor for factor in PLANTED], "fixed_modes": [0]}, "non-negative"),
    ],
)
def test_refusals(x, options, words):
    with pytest.raises(ValueError, match=words):
        wf.cp(x, 3, **{"loss": "poisson"} | options)


def test_umls(data, device):
    x = wf.read(data / "tensors/umls.tns.gz")
    model = wf.cp(x, 10, loss="poisson", device=device)
    assert model.deviance / 2 + x.nnz < 15_047  # pyttb's negative log-likelihood from its seed 0
