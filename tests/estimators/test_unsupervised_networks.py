from itertools import product

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import expit, logsumexp
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeClassifier

import warpfit as wf
from tests.helpers import distance

DIGITS, LABELS = load_digits(return_X_y=True)
X = DIGITS[:800] / 16
STATES = np.array([*product([0.0, 1.0], repeat=6)])
PATTERNS = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1], [1, 0, 1, 0, 1, 0]], float)


def noisy_patterns(count=600):
    rng = np.random.default_rng(0)
    return abs(PATTERNS[rng.integers(3, size=count)] - (rng.random((count, 6)) < 0.03))


def log_weight(model, x):
    """Of visible states, with the hidden units summed out."""
    v = (x - model.mean_) / model.scale_
    hidden = np.logaddexp(0, v @ model.components_.T + model.intercept_hidden_).sum(-1)
    return (
        hidden + v @ model.intercept_visible_ - (model.visible_ == "gaussian") * (v**2).sum(-1) / 2
    )


def log_likelihood(model, x):
    return log_weight(model, x).mean() - logsumexp(log_weight(model, STATES))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gibbs_steps": 3},
        {"persistent": True},
        {"solver": "adam", "learning_rate": 0.02},
        {"solver": "adaptive", "batch_size": 600, "momentum": 0.7},
    ],
    ids=str,
)
def test_the_exact_likelihood_of_a_tiny_rbm_rises(options, device):
    x, long = noisy_patterns(), 200 if "batch_size" in options else 20
    model = wf.RBM(4, random_state=0, device=device, **options)
    found = [log_likelihood(model.set_params(n_iter=n).fit(x), x) for n in (1, long)]
    assert found[0] < found[1]
    assert found[1] > -2.7  # independent pixels give -3.9, and the truth -1.9


def test_partial_fit_raises_the_likelihood_and_takes_single_samples(device):
    x, model = noisy_patterns(), wf.RBM(4, persistent=True, random_state=0, device=device)
    first = log_likelihood(model.partial_fit(x), x)
    for _ in range(15):
        model.partial_fit(x).partial_fit(x[:1])
    assert log_likelihood(model, x) > max(first, -2.7)
    assert (model.n_iter_, model.h_samples_.shape) == (31, (10, 4))
    assert np.isfinite(wf.RBM(3, device=device).partial_fit(DIGITS[:1]).transform(DIGITS)).all()


def test_the_pseudo_likelihood_of_binary_units_is_exact(device):
    model = wf.RBM(4, n_iter=10, dtype="float64", random_state=0, device=device).fit(
        noisy_patterns()
    )
    own, flipped = log_weight(model, STATES), log_weight(model, abs(STATES[:, None] - np.eye(6)))
    expected = np.log(expit(own[:, None] - flipped)).sum(1)
    assert distance(model.score_samples(STATES), expected) < 1e-8


def test_the_pseudo_likelihood_of_gaussian_units_is_exact(device):
    x = (
        7
        + noisy_patterns()[:, :3] * [1, 30, 0.1]
        + np.random.default_rng(1).normal(0, 0.02, (600, 3))
    )
    model = wf.RBM(5, dtype="float64", n_iter=30, random_state=0, device=device).fit(x)

    def conditional(row, i):
        def ratio(value):
            return np.exp(
                log_weight(model, np.where(np.arange(3) == i, value, row)) - log_weight(model, row)
            )

        return -np.log(quad(ratio, *(model.mean_[i] + model.scale_[i] * np.array([-15, 15])))[0])

    expected = [sum(conditional(row, i) for i in range(3)) for row in x[:4]]
    assert model.score_samples(x[:4]) == pytest.approx(expected, abs=1e-6)


def test_gibbs_chains_reach_the_models_distribution(device):
    model = wf.RBM(3, n_iter=2, random_state=0, device=device).fit(noisy_patterns())
    start = np.zeros((20000, 6))
    assert (model.gibbs(start) != model.gibbs(start)).any()
    counts = np.bincount((model.gibbs(start, n_steps=100) @ 2 ** np.arange(5, -1, -1)).astype(int))
    weights = log_weight(model, STATES)
    assert abs(counts / 20000 - np.exp(weights - logsumexp(weights))).max() < 0.015


def test_bernoulli_units_refuse_values_from_0_to_16():
    for model in (wf.RBM, wf.DBN, wf.DenoisingAutoencoder):
        with pytest.raises(ValueError, match=r"runs from 0 to 16\. Scale X.*visible='gaussian'"):
            model(4, visible="bernoulli").fit(DIGITS)
    with pytest.raises(ValueError, match="runs from 0 to 16"):
        wf.RBM(4).partial_fit(X).partial_fit(DIGITS)


def test_very_sparse_binary_data_gives_features_that_vary(device):
    x = np.random.default_rng(0).random((1500, 600)) < 0.003
    features = wf.RBM(16, n_iter=10, random_state=0, device=device).fit(x).transform(x)
    assert features.std(0).min() > 1e-3
    assert 0.01 < features.mean() < 0.99


@pytest.mark.parametrize("kind", [wf.RBM, wf.DBN, wf.DenoisingAutoencoder])
@pytest.mark.parametrize(("scale", "shift"), [(1e-9, -1e-4), (1e3, 1e7), (1e20, 0)])
def test_gaussian_units_do_not_depend_on_the_unit(kind, scale, shift, device):
    def features(x):
        model = kind(
            6, visible="gaussian", n_iter=2, dtype="float64", random_state=0, device=device
        )
        return model.fit_transform(x)

    assert distance(features(scale * X[:100] + shift), features(X[:100])) < 1e-6


@pytest.mark.parametrize("x", [X, DIGITS[:800]], ids=["bernoulli", "gaussian"])
@pytest.mark.parametrize(
    "model",
    [
        wf.RBM(48, n_iter=10),
        wf.DBN((48, 32), n_iter=10),
        wf.DenoisingAutoencoder((48, 24), n_iter=6),
    ],
    ids=str,
)
def test_features_tell_the_digits_apart(model, x, device):
    features = model.set_params(random_state=0, device=device).fit_transform(x)
    assert RidgeClassifier(1e-3).fit(features, LABELS[:800]).score(features, LABELS[:800]) > 0.88
    assert len(model.get_feature_names_out()) == features.shape[1]


def test_a_dbn_samples_what_it_was_shown(device):
    model = wf.DBN((12, 8), n_iter=30, persistent=True, random_state=0, device=device)
    samples = model.fit(noisy_patterns()).sample(300, n_steps=100)
    nearest = abs(samples.round()[:, None] - PATTERNS).sum(2)
    assert (nearest.min(1) == 0).mean() > 0.8
    assert len(set(nearest.argmin(1))) > 1
    assert (samples == model.sample(300, n_steps=100)).all()
    assert (samples != model.sample(300, n_steps=100, random_state=1)).any()


@pytest.mark.parametrize(
    "options",
    [{}, {"tied": False}, {"hidden_layer_sizes": (64, 48), "activation": ["relu", "tanh"]}],
    ids=str,
)
def test_an_autoencoder_restores_masked_pixels(options, device):
    model = (
        wf.DenoisingAutoencoder(64, n_iter=20, random_state=0, device=device)
        .set_params(**options)
        .fit(X)
    )
    clean = DIGITS[800:] / 16
    masked = clean * (np.random.default_rng(0).random(clean.shape) > 0.3)
    assert distance(model.reconstruct(masked), clean) < 0.75 * distance(masked, clean)


def test_an_autoencoder_removes_gaussian_noise_in_the_datas_units(device):
    rng = np.random.default_rng(0)
    clean = 100 + rng.normal(size=(800, 2)) @ rng.normal(0, 10, (2, 20))
    noisy = clean + 0.3 * clean.std(0) * rng.normal(size=clean.shape)
    model = wf.DenoisingAutoencoder(16, n_iter=20, random_state=0, device=device).fit(clean)
    assert np.std(model.reconstruct(noisy) - clean) < 0.6 * np.std(noisy - clean)


def test_divergence_names_the_learning_rate(device):
    with pytest.raises(ValueError, match=r"diverged.*learning_rate below 5"):
        wf.RBM(50, learning_rate=5, device=device).fit(DIGITS)
    with pytest.warns(ConvergenceWarning, match=r"diverged.*learning_rate below 30"):
        wf.DenoisingAutoencoder(50, learning_rate=30, n_iter=2, random_state=0, device=device).fit(
            X
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (wf.RBM(0), "n_components must be at least 1"),
        (wf.RBM(visible="binary"), "visible must be"),
        (wf.RBM(gibbs_steps=0), "gibbs_steps"),
        (wf.RBM(learning_rate=-1), "learning_rate"),
        (wf.DBN(()), "at least one layer"),
        (wf.DenoisingAutoencoder(noise_level=1), "noise_level must be from 0 to below 1"),
        (wf.DenoisingAutoencoder(solver="adaptive"), "solver must be 'adam' or 'sgd'"),
    ],
)
def test_bad_options_are_named(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X)


def test_defaults_learn_from_a_small_table(device):
    x, y = load_iris(return_X_y=True)
    features = wf.RBM(32, random_state=0, device=device).fit_transform(x)
    assert features.std(0).mean() > 0.03
    assert RidgeClassifier(1e-3).fit(features, y).score(features, y) > 0.9


def test_no_code_unit_starts_dead():
    x = load_iris().data / 10
    for seed in range(6):
        assert wf.DenoisingAutoencoder(2, n_iter=3, random_state=seed).fit_transform(x).std(0).all()


def test_a_bernoulli_model_remarks_on_data_of_another_scale():
    model = wf.RBM(4, n_iter=1).fit(X)
    model.transform(1.2 * X)
    with pytest.warns(UserWarning, match="runs from 0 to 16, but the model learnt from 0 to 1"):
        model.transform(DIGITS)
    with pytest.raises(ValueError, match="visible cannot change"):
        model.set_params(visible="gaussian").partial_fit(DIGITS)
