"""`random_state` takes, and refuses, the same values everywhere."""

import inspect
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.base import clone

import warpfit as wf

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X, Y, TENSOR = RNG.random((30, 6)), np.arange(30) % 2, RNG.random((6, 5, 4))
ESTIMATORS = {
    type(model).__name__: model.set_params(device="cpu")
    for model in [
        wf.NMF(2, init="random", max_iter=3),
        wf.SemiSupervisedNMF(2, init="random", max_iter=3),
        wf.KMeans(5, max_iter=1),
        wf.SOM((2, 3), max_iter=1, sigma=0.2),
        wf.SVC(probability=True),
        wf.SVR(),
        wf.RBFClassifier(4),
        wf.RBFRegressor(4),
        wf.MLPClassifier(3, max_iter=2),
        wf.MLPRegressor(3, max_iter=2),
        wf.RBM(3, n_iter=1),
        wf.DBN((3, 2), n_iter=1),
        wf.DenoisingAutoencoder(3, activation="tanh", n_iter=1),
        wf.MBPClassifier(3, max_iter=2),
        wf.MBPRegressor(3, max_iter=2),
        wf.MBPSearch(2, max_iter=2),
    ]
}


def unfitted(name, seed):
    return clone(ESTIMATORS[name]).set_params(random_state=seed)


def output(model):
    methods = "transform", "decision_function", "predict_proba", "predict"
    return next(getattr(model, name)(X) for name in methods if hasattr(model, name))


def fit(name, seed):
    return output(unfitted(name, seed).fit(X, Y))


def first_partial_fit(name, seed):
    classes = {"classes": [0, 1]} if name.endswith("Classifier") else {}
    return output(unfitted(name, seed).partial_fit(X, Y, **classes))


def later_partial_fit(name, seed):
    return output(unfitted(name, 0).fit(X, Y).set_params(random_state=seed).partial_fit(X, Y))


def decomposition(function, rank, seed):
    return function(TENSOR, rank, init="random", max_iter=2, random_state=seed).factors[0]


def select_rank(seed):
    return wf.select_rank(TENSOR, [1, 2], max_iter=2, random_state=seed).table.to_numpy(float)


def split_half(seed):
    return (
        wf.split_half(TENSOR, 1, n_init=2, max_iter=2, tol=0, random_state=seed).models[0].weights
    )


def consensus_nmf(seed):
    return wf.consensus_nmf(X, 2, n_init=4, max_iter=5, random_state=seed).components


def gene_programs(seed):
    counts = np.ceil(30 * X)
    return wf.gene_programs(counts, 2, n_init=4, max_iter=5, random_state=seed).usages.to_numpy()


def nes(seed):
    module = torch.nn.Linear(6, 1, bias=False).double()
    torch.nn.init.zeros_(module.weight)
    optimiser = wf.nn.NES(module, torch.nn.functional.mse_loss, population=4, random_state=seed)
    for _ in range(2):
        optimiser.step(torch.tensor(X), torch.tensor(X[:, :1]))
    return module.weight.numpy(force=True)


INCREMENTAL = [name for name, model in ESTIMATORS.items() if hasattr(model, "partial_fit")]
# Each takes a random_state, and returns an array.
CALLS = {
    "cp": partial(decomposition, wf.cp, 2),
    "tucker": partial(decomposition, wf.tucker, (2, 2, 2)),
    "cp of counts": partial(decomposition, partial(wf.cp, loss="poisson"), 2),
    "parafac2": lambda seed: wf.parafac2(TENSOR, 1, init="random", max_iter=2, random_state=seed)[
        1
    ][2],
    "select_rank": select_rank,
    "split_half": split_half,
    "consensus_nmf": consensus_nmf,
    "gene_programs": gene_programs,
    "NES": nes,
    **{name: partial(fit, name) for name in ESTIMATORS},
    **{f"{name}.partial_fit": partial(first_partial_fit, name) for name in INCREMENTAL},
    **{f"{name}.partial_fit again": partial(later_partial_fit, name) for name in INCREMENTAL},
    "SOM with init": lambda seed: output(unfitted("SOM", seed).set_params(init=X[:6]).fit(X)),
    "RBM.gibbs": lambda seed: unfitted("RBM", seed).fit(X).gibbs(X),
    "DBN.sample": lambda seed: unfitted("DBN", 0).fit(X).sample(9, n_steps=1, random_state=seed),
    "DBN.sample by default": lambda seed: unfitted("DBN", seed).fit(X).sample(9, n_steps=1),
}
GENERATORS = [np.random.default_rng, np.random.RandomState]


def test_every_public_name_with_a_random_state_is_covered():
    public = {name: getattr(module, name) for module in (wf, wf.nn) for name in module.__all__}
    for name, kind in [*public.items()]:
        if inspect.isclass(kind):
            methods = inspect.getmembers(kind, inspect.isfunction)
            public |= {f"{name}.{m}": method for m, method in methods if not m.startswith("_")}
    seeded = {
        name
        for name, member in public.items()
        if callable(member) and "random_state" in inspect.signature(member).parameters
    }
    assert seeded - CALLS.keys() == set()


@pytest.mark.parametrize("name", CALLS)
def test_each_kind_of_seed_is_taken_and_repeats_its_result(name):
    call = CALLS[name]
    assert np.isfinite(call(None)).any()
    np.testing.assert_array_equal(call(3), call(np.uint8(3)))
    np.testing.assert_array_equal(call(2**40), call(np.int64(2**40)))
    for generator in GENERATORS:
        np.testing.assert_array_equal(call(generator(3)), call(generator(3)))


@pytest.mark.parametrize("name", CALLS)
def test_other_values_are_refused_in_the_same_words(name):
    for seed in (-1, 1.0, True, "0", [1, 2], np.random, np.random.PCG64(0), torch.Generator()):
        kind = ValueError if seed == -1 else TypeError
        with pytest.raises(kind, match="random_state must be") as expected:
            CALLS["cp"](seed)
        with pytest.raises(kind) as found:
            CALLS[name](seed)
        assert str(found.value) == str(expected.value)


def test_a_seed_beyond_32_bits_is_not_cut_short():
    assert (fit("MLPRegressor", 2**32 + 3) != fit("MLPRegressor", 3)).any()


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_that_holds_a_generator_saves_and_pickles(name, generator, tmp_path):
    model = unfitted(name, generator(0)).fit(X, Y)
    wf.save(model, tmp_path / "model.safetensors")
    for copy in (wf.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(output(copy), output(model))
