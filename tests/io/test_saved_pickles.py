"""Pickles that release 0.1.0 wrote must load, and give what they gave then. Never rewrite them."""

import pickle
from functools import reduce
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from sklearn.base import clone

import warpfit as wf

FOLDER = Path(__file__).parents[1] / "saved" / "pickles-format-1"
METHODS = "predict", "predict_proba", "decision_function", "transform", "reconstruct"

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
    "ignore::sklearn.exceptions.ConvergenceWarning",
)


def of_estimator(model, given):
    x, y = given["x"], given["y" if hasattr(model, "classes_") else "target"]

    def answers():
        return [getattr(model, name)(x) for name in METHODS if hasattr(model, name)]

    assert clone(model).get_params().keys() == model.get_params().keys()
    yield from answers()
    could_go_on = hasattr(model, "partial_fit") and not isinstance(model, wf.KMeans)
    if could_go_on and not getattr(model, "early_stopping", False):
        model.partial_fit(x, y)
        yield from answers()
    if getattr(model, "warm_start", False):
        model.fit(x, y)
        yield from answers()
    if hasattr(model, "gibbs"):
        yield model.gibbs(x)
    if hasattr(model, "sample"):
        yield model.sample(3, n_steps=2, random_state=0)
    if hasattr(model, "results_"):
        yield pd.DataFrame(model.results_).select_dtypes("number")


def of_unfitted(model, given):
    yield model.fit(given["x"]).cluster_centers_


def of_tensor(model, given):
    yield from (model.to_dense(), model.rel_error, model.history, model.n_iter, model.rank)
    yield model.transform(given["tensor"])
    yield np.array([*map(str, model.mode_names)])
    yield from (labels.astype(str) for labels in model.labels if labels is not None)


def of_choice(choice, given):
    yield from (choice.rank, choice.reason, choice.table.select_dtypes("number"))
    for model in choice.models.values():
        yield model.to_dense() if isinstance(model, wf.CPModel) else model.transform(given["x"])


def of_consensus(result, given):
    yield from (result.components, result.usages, result.stability, result.labels, repr(result))
    yield wf.gene_modules(result, mode=1)["z_score"]


def of_table(model, given):
    yield model.predict(pd.DataFrame(given["x"], columns=[*"abcdef"]).assign(kind=given["kind"]))


def of_plan(plan, given):
    a = scipy.sparse.csr_array(given["x"] * (given["x"] > 0.6))
    yield plan(2 * a, a.T.tocsr()).toarray()


def of_nes(pair, given):
    module, optimiser = pair
    x, y = torch.tensor(given["x"]).float(), torch.tensor(given["y"])
    for _ in range(2):
        optimiser.step(x, y)
        yield module(x).detach()


def of_layer(module, given):
    x = torch.tensor(given["rows" if isinstance(module, wf.nn.TuckerLinear) else "images"])
    module(x).square().mean().backward()
    yield module(x).detach()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    yield module(x).detach()
    if hasattr(module, "to_dense"):
        yield module.to_dense().detach()


def outputs(path, loaded, given):
    """A file's name starts with its kind."""
    found = [
        np.asarray(x).copy() for x in globals()[f"of_{path.stem.split('-')[0]}"](loaded, given)
    ]
    return {f"{path.stem}/{i}": x.astype(str) if x.dtype == "O" else x for i, x in enumerate(found)}


def check(path, loaded):
    with np.load(FOLDER / "arrays.npz") as stored:
        found = outputs(path, loaded, stored)
        assert {*found} == {key for key in stored if key.startswith(f"{path.stem}/")}
        for key, value in found.items():
            if value.dtype.kind == "f":
                np.testing.assert_allclose(value, stored[key], 1e-3, 1e-4, err_msg=key, strict=True)
            else:
                np.testing.assert_array_equal(value, stored[key], err_msg=key)


def each(pattern):
    return pytest.mark.parametrize("path", sorted(FOLDER.glob(pattern)), ids=lambda path: path.stem)


@each("*-*.pkl")
def test_a_pickle_gives_what_it_gave(path):
    check(path, pickle.loads(path.read_bytes()))


@each("*.pt")
@pytest.mark.parametrize("weights_only", [False, True])
def test_a_whole_module_gives_what_it_gave(path, weights_only):
    plain = "Sequential", "ParameterList", "Conv2d", "Linear", "ReLU", "Flatten"
    allowed = [wf.nn.TuckerLinear, wf.nn.TuckerConv2d, *(getattr(torch.nn, n) for n in plain)]
    with torch.serialization.safe_globals(allowed):
        check(path, torch.load(path, weights_only=weights_only))


def test_references_to_public_names_find_them():
    for name, found in pickle.loads((FOLDER / "references.pkl").read_bytes()).items():
        assert found is reduce(getattr, name.split("."), wf), name


@pytest.mark.gpu
def test_a_plan_that_was_made_on_a_gpu():
    plan = pickle.loads((FOLDER.with_name("gpu-plan-format-1.pickle")).read_bytes())
    a = scipy.sparse.diags_array([1.0, 2.0, 3.0], offsets=[-1, 0, 2], shape=(9, 9), format="csr")
    assert np.array_equal(plan(2 * a, a).toarray(), 2 * (a @ a).toarray())
