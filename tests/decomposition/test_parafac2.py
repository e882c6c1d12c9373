import pickle
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
import xarray as xr
from anndata import AnnData
from tensorly.decomposition import parafac2 as tensorly_parafac2
from tensorly.parafac2_tensor import parafac2_to_slices

import warpfit as wf
from tests.helpers import distance, python, wide
from tests.shapes import ragged

SLICES, PLANTED = ragged()
MATRIX, SIZES = np.concatenate(SLICES), [*map(len, SLICES)]
GROUPS = np.repeat([f"s{k:02}" for k in range(len(SLICES))], SIZES)
GENES = [f"g{j}" for j in range(MATRIX.shape[1])]
SHORT = {"init": "random", "random_state": 0, "max_iter": 12, "tol": 0}


def without_the_loop():
    return patch("warpfit.solvers.parafac2.sweeps.is_small", lambda *_, **__: False)


PATHS = [nullcontext, without_the_loop]


def rebuilt(model):
    weights, (a, b, c), projections = model
    pairs = zip(projections, wide(a) * wide(weights), strict=True)
    return np.concatenate([wide(own) @ wide(b) * row @ wide(c).T for own, row in pairs])


def assert_sound(model, slices, limit=1e-11):
    for own in map(wide, model.projections):
        assert abs(own.T @ own - np.eye(model.rank)).max() < limit
    x = np.concatenate(slices)
    error = np.linalg.norm(rebuilt(model) - x) / (np.linalg.norm(x) or 1)
    assert model.rel_error == pytest.approx(error, abs=10 * limit)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "limit"), [("float32", 1e-6), ("float64", 1e-12)])
@pytest.mark.parametrize("seed", range(3))
def test_planted_slices_are_recovered(seed, dtype, limit, path, device):
    slices, planted = ragged(seed=seed)
    with path():
        model = wf.parafac2(slices, 3, dtype=dtype, device=device)
    assert wf.match(model, planted).score > 0.98
    assert all(part.dtype == dtype for part in (model.weights, *model.factors, *model.projections))
    assert (model.factors[0] > 0).all()
    assert_sound(model, slices, limit)


@pytest.mark.filterwarnings("ignore:.*degenerate")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("options", [{}, {"nonnegative": True}, {"ridge": 0.1}])
def test_the_history_is_that_of_shorter_fits(options, path, device):
    with path():
        given = SHORT | options | {"device": device}
        long, short = (wf.parafac2(SLICES, 3, **given | {"max_iter": n}) for n in (15, 6))
    assert long.history[5] == pytest.approx(short.rel_error, abs=1e-8)
    assert options.get("ridge") or (np.diff(long.history) < 1e-10).all()
    assert_sound(long, SLICES)


def test_tensorly_takes_the_result_and_fits_no_better(device):
    model = wf.parafac2(SLICES, 3, device=device)
    theirs = tensorly_parafac2(SLICES, 3, n_iter_max=60, random_state=0)
    assert distance(np.concatenate(parafac2_to_slices(model)), rebuilt(model)) < 1e-12
    assert distance(np.concatenate(model.to_dense()), rebuilt(model)) < 1e-12
    assert model.rel_error <= distance(rebuilt(theirs), MATRIX) + 1e-6
    again = wf.parafac2(SLICES, 3, init=theirs, device=device)
    assert again.history[0] <= distance(rebuilt(theirs), MATRIX) + 1e-9
    assert wf.match(again, theirs).score > 0.99


def test_every_form_of_the_slices_gives_the_same_fit(device):
    mixed = np.random.default_rng(0).permutation(len(MATRIX))
    padded = np.full((len(SLICES), max(SIZES), len(GENES)), np.nan)
    for cells, own in zip(padded, SLICES, strict=True):
        cells[: len(own)] = own
    frames = [pd.DataFrame(own, columns=GENES) for own in SLICES]
    expected = wf.parafac2(SLICES, 3, **SHORT, device=device)
    for slices, groups in [
        ([*map(scipy.sparse.csr_array, SLICES[:5]), *SLICES[5:]], None),
        ([torch.tensor(own, device=device) for own in SLICES], None),
        ([frames[0], *(frame[GENES[::-1]] for frame in frames[1:])], None),
        (dict(zip(np.unique(GROUPS), SLICES, strict=True)), None),
        (padded, None),
        (MATRIX, GROUPS),
        (MATRIX[mixed], GROUPS[mixed]),
        (
            torch.tensor(MATRIX[mixed], device=device),
            torch.tensor(np.arange(12).repeat(SIZES)[mixed]),
        ),
        (scipy.sparse.csc_array(MATRIX[mixed]), pd.Categorical(GROUPS[mixed])),
        (pd.DataFrame(MATRIX, columns=GENES).assign(sample=GROUPS), "sample"),
        (pd.DataFrame(MATRIX, pd.Index(GROUPS, name="sample")), "sample"),
    ]:
        model = wf.parafac2(slices, 3, groups=groups, **SHORT, device=device)
        assert model.rel_error == pytest.approx(expected.rel_error, abs=1e-8)
        assert distance(model.factors[0], expected.factors[0]) < 1e-6
        assert torch.is_tensor(model.projections[0]) == torch.is_tensor(
            slices[0] if isinstance(slices, list) else slices
        )


def cells_in_any_order():
    order = np.random.default_rng(0).permutation(len(MATRIX))
    obs = pd.DataFrame({"sample": GROUPS, "status": np.where(GROUPS < "s06", "ill", "well")})
    obs = obs.assign(depth=np.arange(len(obs)) / 2).set_axis([f"c{i}" for i in obs.index])
    return AnnData(scipy.sparse.csr_matrix(MATRIX), obs, pd.DataFrame(index=GENES))[order].copy()


def test_labels_reach_the_model_its_file_and_its_diagnosis(tmp_path, device):
    adata = cells_in_any_order()
    fitted = wf.parafac2(adata, 3, groups="sample", center="var", scale=2, device=device)
    wf.save(fitted, tmp_path / "model")
    for model in (fitted, wf.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        samples, cells, genes = map(model.loadings, ["sample", "obs", "var"])
        assert [*samples.columns[3:]] == ["status"]
        assert [*genes.index] == GENES
        cells = cells.loc[adata.obs_names]
        assert [*cells["sample"]] == [*adata.obs["sample"]]
        scores = cells.iloc[:, :3].to_numpy() * samples.loc[cells["sample"]].iloc[:, :3].to_numpy()
        residuals = (
            adata.X.toarray()
            - model.center
            - scores * model.weights @ model.factors[2].T * model.scale
        )
        squares = pd.Series(((residuals / model.scale) ** 2).mean(1), cells["sample"])
        table = wf.diagnose(model, adata, mode="sample", device=device)
        assert np.allclose(table["residual"] ** 2, squares.groupby(level=0).mean())
        assert table.attrs["explained_variance"] == pytest.approx(model.explained_variance)


@pytest.mark.parametrize("options", [{}, {"nonnegative": ["a"], "ridge": 0.05, "center": 2}])
def test_new_slices_get_the_loadings_of_the_fit(options, device):
    frames = [pd.DataFrame(own, columns=GENES) for own in SLICES]
    model = wf.parafac2(frames, 3, tol=1e-12, device=device, **options)
    new = [frame[GENES[::-1]] for frame in frames[2:5]]
    loadings, projections = model.transform(new, projections=True, device=device)
    assert distance(loadings, model.factors[0][2:5]) < 1e-4
    assert distance(projections[1], model.projections[3]) < 1e-4
    assert (
        distance(model.transform(scipy.sparse.csr_array(MATRIX), groups=GROUPS), model.factors[0])
        < 1e-4
    )


def test_slices_in_another_order_are_not_diagnosed_in_silence():
    named = {name: own[:8] for name, own in zip("cab", SLICES, strict=False)}
    model = wf.parafac2(named, 1)
    assert [*wf.diagnose(model, named, mode="slice").index] == [*"cab"]
    with pytest.raises(ValueError, match="along 'slice', x is in another order"):
        wf.diagnose(model, dict(sorted(named.items())), mode=0)


def test_a_dict_needs_no_pandas(tmp_path):
    python("import warpfit; warpfit.parafac2({'a': [[1.0, 2.0]], 'b': [[2.0, 4.0]]}, 1)", tmp_path)


def test_bounds_hold_exactly(device):
    model = wf.parafac2(SLICES, 3, nonnegative=True, n_init=3, **SHORT, device=device)
    assert model.nonnegative == (0, 2)
    assert model.factors[0].min() >= 0 == model.factors[2].min()
    assert model.recurrence.shape == (3,)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_slices_that_lack_a_component_or_are_empty(scale, path, device):
    weights, (a, b, c), projections = PLANTED
    a = a * (np.arange(12)[:, None] != [0, 1, 1]) * (np.arange(12) != 5)[:, None]
    slices = [scale * own for own in parafac2_to_slices((weights, [a, b, c], projections))]
    with path():
        model = wf.parafac2(slices, 3, nonnegative=[0], device=device)
    assert model.rel_error < 1e-5
    assert wf.match(model, [a, b, c], modes=[0, 2]).score > 0.9999
    assert_sound(model, slices, 1e-10)


@pytest.mark.filterwarnings("ignore:.*degenerate")
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "slices", [np.zeros((2, 4, 5)), np.ones((3, 4, 5)), SLICES[:1], MATRIX[None, :, :2]]
)
def test_data_of_too_low_a_rank(slices, path, device):
    with path():
        assert_sound(wf.parafac2(slices, 3, random_state=0, device=device), slices, 1e-9)


@pytest.mark.parametrize(("slices", "rank"), [(300, 2), (3, 34)])
def test_many_slices_and_a_high_rank(slices, rank, device):
    slices, planted = ragged(slices, 40, rank, rows=(rank, rank + 9))
    with without_the_loop():
        model = wf.parafac2(slices, rank, **SHORT | {"init": planted}, device=device)
    assert model.history[0] < distance(rebuilt(planted), np.concatenate(slices))
    assert (np.diff(model.history) < 1e-9).all()
    assert_sound(model, slices)


def test_streamed_slices_and_starts_in_waves(device):
    slices = [own.astype(np.float32) for own in ragged(20, 600, 2, rows=(30, 60))[0]]
    given = SHORT | {"n_init": 3, "dtype": "float64", "max_iter": 4, "device": device}
    with without_the_loop():
        whole, streamed = (wf.parafac2(slices, 2, max_memory=m, **given) for m in (None, "2MB"))
    assert distance(rebuilt(streamed), rebuilt(whole)) < 1e-8


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
def test_ranks_and_halves(kind, device):
    given = {
        "model": "parafac2",
        "groups": GROUPS,
        "n_init": 4,
        "random_state": 0,
        "device": device,
    }
    choice = wf.select_rank(kind(MATRIX), [2, 3, 4], **given)
    assert choice.rank == 3
    assert 0.1 < choice.table["held_out_error"][3] < 0.2
    assert_sound(choice.models[3], SLICES)
    halves = wf.split_half(kind(MATRIX), 3, **given)
    assert halves.score > 0.98
    assert_sound(halves.models[1], [SLICES[k] for k in halves.halves[1]])
    assert len(wf.plot.split_half(halves).axes) == 2


def test_figures():
    times = np.linspace(0, 1, 40)[:, None]
    profiles = [
        np.exp(-(((times - [0.3, 0.6] - k / 50) / 0.08) ** 2)) * [1, k + 1] for k in range(5)
    ]
    x = xr.DataArray(np.array(profiles) @ PLANTED[1][2].T[:2], dims=["run", "time", "mass"])
    model = wf.parafac2(x.assign_coords(time=times[:, 0]), 2, nonnegative=[0], tol=1e-4)
    axes = wf.plot.factors(model, modes="time").axes
    assert [len(each.lines) for each in axes] == [6, 6]  # a curve a run, and the zero line
    assert axes[0].lines[0].get_xdata().max() == 1
    data = wf.plot.residuals(model, x, mode="run", at=3).axes[0].collections[0].get_array()
    assert np.allclose(data, x[3])


@pytest.mark.parametrize(
    ("slices", "options", "words"),
    [
        ({"a": MATRIX, "b": MATRIX[:2]}, {}, "slice 'b' has 2 rows, fewer than the rank of 3"),
        (
            [MATRIX, MATRIX[1:, 1:]],
            {},
            r"same columns, but slices\[0\] has 15 and slices\[1\] has 14$",
        ),
        ([own.T for own in SLICES], {}, "transpose them"),
        ([], {}, "slices is empty"),
        ([MATRIX, MATRIX[:0]], {}, r"slices\[1\] is empty"),
        ([MATRIX[None]], {}, "must be a matrix"),
        (MATRIX, {}, "one matrix with groups"),
        (MATRIX, {"groups": GROUPS[1:]}, "a value for each of the"),
        (MATRIX, {"groups": [None, *GROUPS[1:]]}, "no value for row 0"),
        (MATRIX, {"groups": "sample"}, "groups must name"),
        (
            [MATRIX, np.where(np.eye(9, 15, 12), np.nan, 1)[::-1]],
            {},
            "but row 6 of slice 1 has some",
        ),
        (pd.DataFrame({"Sample": GROUPS}), {"groups": "sample"}, r"such as \['Sample'\]"),
        ([np.ma.masked_greater(MATRIX, 1)], {}, "does not take missing cells"),
        ([np.where(MATRIX > 1, np.inf, MATRIX)], {}, "infinity"),
        (SLICES, {"nonnegative": ["b"]}, "cannot bound b"),
        (SLICES, {"center": 0}, "only the columns"),
        (SLICES[1:], {"init": PLANTED}, r"init's factor a must have shape \(11, 3\)"),
    ],
)
def test_refusals(slices, options, words):
    with pytest.raises(ValueError, match=words):
        wf.parafac2(slices, 3, **options)


def test_bike_trips(data, device):
    cities = dict(np.load(data / "tensors/bike_trips.npz"))
    model = wf.parafac2(cities, 4, device=device)
    assert model.rel_error < 0.56445
    assert [*model.loadings(0).index] == [*cities]
