"""`wf.plot`: each figure holds the model's numbers and labels."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import warpfit as wf
from tests.helpers import low_rank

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
    line = wf.plot.factors(choice.models[2]).axes[2].lines[1]
    assert line.get_xdata().tolist() == [0, 2, 4, 8, 24]


def test_labels_reach_the_figure_as_text(tmp_path):
    figure = wf.plot.factors(wf.cp(LABELLED, 2))
    figure.savefig(tmp_path / "figure.png")  # fails if "$x^$" is taken for mathematics
    genes, days, wavelengths = figure.axes[-3:]
    assert [tick.get_text() for tick in genes.get_xticklabels()] == [*LABELLED["gène"].values]
    assert days.get_xticklabels()[0].get_text() == "2020-01-01"
    assert (wavelengths.get_xlabel(), wavelengths.lines[-1].get_xdata()[0]) == ("nm", 250)


@pytest.mark.parametrize("name", ["rank_choice", "convergence", "consensus", "factors"])
def test_data_in_place_of_a_result_is_refused(name):
    with pytest.raises(TypeError, match="must"):
        getattr(wf.plot, name)(LABELLED)
