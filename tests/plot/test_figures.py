"""`wf.plot`: each figure holds the model's numbers and labels."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import xarray as xr
from matplotlib.figure import Figure

import warpfit as wf
from tests.helpers import low_rank
from warpfit.analysis.modes import as_cp
from warpfit.decomposition.mode import Mode

LABELLED = xr.DataArray(
    low_rank(noise=0.05),
    {
        "gène": ["=1+1", "NA", "007", "<b>", "$x^$", " a ", "", "β", "a\nb", '"'],
        "day": pd.date_range("2020-01-01", periods=11),
        "nm": np.linspace(250, 300, 12),
    },
)


@pytest.fixture(scope="module")
def choice():
    x = low_rank((8, 9, 5), 2, noise=0.05, draw="standard_normal")
    x = xr.DataArray(x, {"time": ["0", "2", "4", "8", "24"]}, ["gene", "donor", "time"])
    return wf.select_rank(x, [1, 2], n_init=2, random_state=0)


def test_rank_choice_draws_the_held_out_errors(choice):
    line = wf.plot.rank_choice(choice).axes[0].lines[1]
    assert np.array_equal(line.get_ydata(), choice.table["held_out_error"])


def test_convergence_draws_the_history(choice):
    line = wf.plot.convergence(choice.models[2]).axes[0].lines[0]
    assert np.array_equal(line.get_ydata(), choice.models[2].history)


def test_consensus_draws_the_stability():
    result = wf.consensus_nmf(low_rank((20, 9), 2), 2, n_init=3, random_state=0)
    bars = wf.plot.consensus(result).axes[1].patches
    assert [bar.get_width() for bar in bars] == [*result.stability]


def test_numbers_in_text_labels_are_the_axis(choice):
    curves = wf.plot.factors(choice.models[2], modes="time").axes[0].lines[:2]
    assert curves[0].get_xdata().tolist() == [0, 2, 4, 8, 24]
    assert np.array_equal([curve.get_ydata() for curve in curves], choice.models[2].factors[2].T)


def test_every_bar_has_its_label_as_text(tmp_path):
    figure = wf.plot.factors(wf.cp(LABELLED, 2))
    figure.savefig(tmp_path / "figure.png")  # fails if "$x^$" is taken for mathematics
    genes, _, days, wavelengths = figure.axes
    texts = [tick.get_text().replace("\\$", "$") for tick in genes.get_yticklabels()]
    assert texts == [label.replace("\n", " ") for label in LABELLED["gène"].values]
    assert days.lines[0].get_xdata()[0] == np.datetime64("2020-01-01")
    assert (wavelengths.get_xlabel(), wavelengths.lines[0].get_xdata()[0]) == ("nm", 250)


SMOOTH, ROUGH = np.sin(np.arange(60) / 6), np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize(
    ("name", "labels", "loadings", "scale"),
    [
        (None, None, SMOOTH, "linear"),
        (None, None, ROUGH, None),
        (None, None, np.repeat([1.0, 0, 0, 0], 15), None),
        ("gene", None, SMOOTH, None),
        ("patient_id", np.arange(60) * 7, SMOOTH, None),
        ("day", np.arange(5), ROUGH[:5], "linear"),
        ("lane", np.arange(5), ROUGH[:5], None),
        ("lane", np.array(["01", "02", "04"]), ROUGH[:3], None),
        ("x", np.array(["G1", "G2", "G7"]), ROUGH[:3], None),
        ("x", np.array(["0,1 nM", "1 nM", "10 nM", "100 nM"]), ROUGH[:4], "log"),
        ("x", np.array(["1 nM", "10 nM", "100 µM"]), ROUGH[:3], None),
        ("x", np.array(["2020-01-01", "2020-02-01", "2020-06-01"]), ROUGH[:3], "linear"),
        ("dose", np.array([0, 0.1, 1, 10, 100]), ROUGH[:5], "symlog"),
        ("time", np.arange(1, 601, 10), ROUGH, "linear"),
    ],
)
def test_only_a_scale_gets_a_line(name, labels, loadings, scale):
    model = as_cp([Mode(0, name, labels, loadings[:, None]), Mode(1, None, None, np.ones((2, 1)))])
    (axes,) = wf.plot.factors(model, modes=0).axes
    is_joined = [line.get_linestyle() == "-" and len(line.get_xdata()) > 2 for line in axes.lines]
    assert (axes.get_xscale() if any(is_joined) else None) == scale


@pytest.fixture(scope="module")
def study():
    """Its data and its model."""
    cells = low_rank((50, 80, 6), 3, noise=0.05, draw="standard_normal")
    about = {"status": ("patient", ["well", "ill"] * 25), "age": ("patient", np.arange(50.0))}
    x = xr.DataArray(
        cells, {"gene": [f"G{i}" for i in range(80)]} | about, ["patient", "gene", "t"]
    )
    return x, wf.cp(x, 3, random_state=0)


def test_top_genes_are_named_and_samples_grouped(study):
    model = study[1]
    patients, genes = wf.plot.factors(model, modes=[0, "gene"], components=1).axes
    assert {text.get_text() for text in genes.texts} == {
        *model.loadings(1)["component_1"].abs().nlargest(6).index
    }
    assert [tick.get_text() for tick in patients.get_xticklabels()] == ["well", "ill"]
    medians = [segment[0, 1] for segment in patients.collections[0].get_segments()]
    assert medians == [np.median(model.factors[0][first::2, 1]) for first in (0, 1)]
    (by_age,) = wf.plot.factors(model, modes=0, components=[2], by="age").axes
    assert by_age.lines[0].get_xdata().tolist() == [*range(50)]
    for wrong in ({"by": "sex"}, {"components": [3]}, {"modes": ["time"]}):
        with pytest.raises(ValueError, match="must be"):
            wf.plot.factors(model, **wrong)


def test_plots_go_where_they_are_told(study, choice):
    x, model = study
    table, figure = wf.diagnose(model, x, mode=0), Figure(layout="constrained")
    one, divided, *three = figure.subplots(1, 5)
    assert wf.plot.outliers(table, by="status", ax=one) is figure
    assert one.collections[1].get_offsets().tolist() == table[1::2].iloc[:, :2].to_numpy().tolist()
    wf.plot.convergence(model, ax=divided)
    wf.plot.factors(model, modes="gene", ax=three)
    assert (len(figure.axes), figure.get_suptitle(), len(three[2].texts)) == (6, "", 6)
    part = (whole := Figure()).subfigures(2)[1]
    assert (wf.plot.rank_choice(choice, ax=part), len(part.axes)) == (whole, 3)
    with pytest.raises(ValueError, match="has 2 panels, but ax has 3"):
        wf.plot.convergence(model, ax=three)


@pytest.mark.parametrize("form", [np.asarray, sp.coo_array])
@pytest.mark.parametrize(
    "fit", [partial(wf.cp, rank=2, center=1), partial(wf.tucker, rank=(None, 2, 2))]
)
def test_a_slices_data_model_and_residual(fit, form):
    x, mask = LABELLED.values, np.random.default_rng(0).random(LABELLED.shape) < 0.9
    model = fit(x, mask=mask, tol=0, max_iter=5)
    panels = wf.plot.residuals(model, form(x), mode=0, at=4, mask=mask).axes[:3]
    data, fitted = np.where(mask, x, np.nan)[4], model.to_dense()[4]
    for axes, cells in zip(panels, (data, fitted, data - fitted), strict=True):
        np.testing.assert_allclose(axes.collections[0].get_array().filled(np.nan), cells)
    with pytest.raises(ValueError, match="at must be a label along mode 0"):
        wf.plot.residuals(model, x, mode=0, at="A")


def test_a_repeated_label_needs_a_position(study):
    x = study[0].assign_coords(patient=["a", "b"] * 25)
    draw = partial(wf.plot.residuals, wf.cp(x, 3, random_state=0), x, mode=0)
    with pytest.raises(ValueError, match=r"'b' labels the slices \[1, 3"):
        draw(at="b")
    assert np.array_equal(draw(at=5).axes[0].collections[0].get_array(), x[5])


@pytest.mark.parametrize("values", [np.arange(50.0), pd.date_range("2020", periods=50)])
def test_a_sample_with_no_value_to_colour_by_is_drawn(values, study, tmp_path):
    table = wf.diagnose(*study[::-1], mode=0).assign(by=pd.Series(values)[4:])
    (figure := wf.plot.outliers(table, by="by")).savefig(tmp_path / "figure.png")
    assert np.ma.count(figure.axes[0].collections[0].get_offsets()) == 2 * 50


def test_halves_and_cores(study):
    result = wf.split_half(study[0], 3, n_init=2, random_state=0)
    *_, bars = wf.plot.split_half(result, modes=["gene"], components=[0, 2]).axes
    assert [bar.get_width() for bar in bars.patches] == [*result.congruence[[0, 2]]]
    for shape in [(5, 6), (5, 6, 7), (3, 4, 5, 6)]:
        model = wf.tucker(low_rank(shape), 2, tol=0, max_iter=2)
        largest = wf.plot.core(model).axes[0].patches[0].get_width()
        assert largest == pytest.approx(100 * (model.core**2).max() / (model.core**2).sum())


@pytest.mark.parametrize(
    "name", ["rank_choice", "convergence", "consensus", "factors", "outliers", "split_half", "core"]
)
def test_data_in_place_of_a_result_is_refused(name):
    with pytest.raises(TypeError, match="must"):
        getattr(wf.plot, name)(LABELLED)
