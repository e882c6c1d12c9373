"""Centring and scaling, recurrence, and modules."""

import numpy as np
import pytest
import scipy.sparse as sp
import xarray as xr

import warpfit as wf
from benchmarks.analysis import planted_modules
from tests.helpers import LAYOUTS, dense_model, distance, low_rank

RNG = np.random.default_rng(0)
X = (low_rank(noise=0.05, draw="standard_normal") + RNG.normal(0, 9, 12)) * RNG.uniform(1, 9, 12)
FITS = [
    lambda x, **options: wf.cp(x, 3, **options),
    lambda x, **options: wf.tucker(x, 3, **options),
]


def named(x):
    return xr.DataArray(
        x, {"gene": [f"G{i}" for i in range(x.shape[2])]}, ["donor", "tissue", "gene"]
    )


@pytest.mark.parametrize("fit", FITS, ids=["cp", "tucker"])
@pytest.mark.parametrize("holes", [False, True])
def test_the_fit_is_that_of_standardised_data_and_gives_the_data_back(fit, holes, device, tmp_path):
    x = np.where(np.random.default_rng(0).random(X.shape) < 0.1 * holes, np.nan, X)
    before, model = x.copy(), fit(named(x), center="gene", scale="gene", device=device)
    center, scale = (f(x, (0, 1), keepdims=True) for f in (np.nanmean, np.nanstd))
    plain = fit((x - center) / scale, device=device)
    np.testing.assert_equal(x, before)
    assert model.rel_error == pytest.approx(plain.rel_error)
    wf.save(model, tmp_path / "m")
    for each in (model, wf.load(tmp_path / "m")):
        assert max(distance(each.center, center), distance(each.scale, scale)) < 1e-14
        assert distance(each.to_dense(), dense_model(plain) * scale + center) < 1e-8
        # New donors take the genes' means of the fit, and new genes their own.
        assert distance(each.transform(x[:2]), plain.transform((x[:2] - center) / scale)) < 1e-6
        expected = plain.transform(((x - center) / scale)[..., :2], 2)
        assert distance(each.transform(5 * x[..., :2] + 1, 2), expected) < 1e-6


def test_two_modes_and_every_form_of_the_data(device):
    centred = X - X.mean((1, 2), keepdims=True)
    scale = np.sqrt((centred**2).mean((0, 1), keepdims=True))
    expected = wf.tucker(centred / scale, 2, device=device).rel_error
    for form in [
        *LAYOUTS.values(),
        sp.coo_array,
        lambda x: 1e200 * x,
        lambda x: (1e20 * x).astype("f4"),
    ]:
        model = wf.tucker(form(X), 2, center=0, scale=-1, device=device)
        assert model.rel_error == pytest.approx(expected, 1e-5)
        assert (model.center.shape, model.scale.shape) == ((10, 1, 1), (1, 1, 12))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_and_hidden_cells_add_nothing(dtype, device):
    x, mask = X.copy(), np.ones(X.shape, bool)
    x[..., 0], x[..., 1], x[0, 0], mask[0, 0] = 0.1, 0, np.inf, False
    model = wf.cp(x, 3, mask=mask, center=2, scale=2, dtype=dtype, device=device)
    assert abs(model.factors[2][:2]).max() < 1e-6
    assert distance(model.to_dense()[mask], x[mask]) < 0.05


@pytest.mark.parametrize(
    ("x", "mode", "message"),
    [
        (named(X), "genes", r"center must be one of \['donor', 'tissue', 'gene'\] or a mode"),
        (X, "gene", "center must be a mode from 0 to 2"),
        (X, 3, "center must be from 0 to 2"),
        (X, True, "not True"),
    ],
)
def test_a_bad_mode(x, mode, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wf.cp(x, 2, center=mode)


@pytest.mark.parametrize("max_memory", [None, "120kB"])
def test_true_components_recur_and_spare_ones_do_not(max_memory, device, tmp_path):
    x = low_rank((15, 14, 13), 2, noise=0.2, draw="standard_normal")
    model = wf.cp(
        x, 3, n_init=10, ridge=1e-3, tol=1e-4, random_state=0, max_memory=max_memory, device=device
    )
    assert model.recurrence[0] >= 0.9
    assert 0.1 <= model.recurrence[2] <= 0.7
    assert (wf.cp(x, 2, n_init=5, random_state=0, device=device).recurrence == 1).all()
    wf.save(model, tmp_path / "m")
    assert (wf.load(tmp_path / "m").recurrence == model.recurrence).all()
    assert wf.cp(x, 2).recurrence is None


@pytest.mark.parametrize("noise", [0, 0.3])
def test_planted_modules_are_listed(noise, device):
    x, (_, _, genes) = planted_modules((40, 6, 600), 4, 25, noise, "cpu")
    model = wf.cp(named(x.numpy()), 4, center="gene", n_init=3, random_state=0, device=device)
    modules = wf.gene_modules(model, mode="gene")
    assert [*modules] == ["component", "gene", "loading", "z_score"]
    planted = [{f"G{i}" for i in column.nonzero()[:, 0].tolist()} for column in genes.T]
    for component, module in modules.groupby("component"):
        assert max(len(p & {*module.gene}) / len(p | {*module.gene}) for p in planted) > 0.85
        assert module.z_score.abs().is_monotonic_decreasing
        assert module.loading.iloc[0] == model.factors[2][int(module.gene.iloc[0][1:]), component]


def test_names_thresholds_and_other_models():
    model, names = wf.cp(X, 1), [*"abcdefghijkl"]
    every = wf.gene_modules(model, mode=2, genes=names, threshold=0).set_index("gene").loc[names]
    offsets = model.factors[2][:, 0] - np.median(model.factors[2])
    assert distance(every.z_score.to_numpy(), 0.6745 * offsets / np.median(abs(offsets))) < 1e-12
    assert len(wf.gene_modules(model, mode=-1)) == 5
    assert wf.gene_modules(wf.cp(np.ones((3, 4, 9)), 1), mode=2).empty
    nmf = wf.NMF(1).fit(named(abs(X))[0].to_pandas())
    assert wf.gene_modules(nmf, mode="feature").gene.str.startswith("G").all()
    with pytest.raises(ValueError, match="no factor for mode 0"):
        wf.gene_modules(nmf, mode=0)
    with pytest.raises(ValueError, match="genes must have 12 names"):
        wf.gene_modules(model, mode=2, genes=names[1:])
    with pytest.raises(TypeError, match="model must be"):
        wf.gene_modules(X, mode=2)


@pytest.mark.parametrize("size", [10, 100, 400])
def test_non_negative_modules_of_any_size_are_listed_and_their_noise_is_not(size):
    rng, model = np.random.default_rng(0), wf.NMF(2).fit(np.eye(2, 1000) + 1)
    model.components_ = rng.exponential(0.01, (2, 1000))
    model.components_[0, :size] = rng.uniform(0.5, 1.5, size)
    modules = wf.gene_modules(model, mode=1)
    assert {*range(size)} <= {*modules.gene[modules.component == 0]}
    assert len(modules) <= size + 3
