import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits

import warpfit as wf
from tests.helpers import blobs, distance

X, _ = blobs(400, 4, 5, spread=0.5)
TOPOLOGIES = ["rectangular", "hexagonal"]


def grid_distances(shape, topology):
    places = [
        (row, column) if topology == "rectangular" else (row * 3**0.5 / 2, column + row % 2 / 2)
        for row, column in np.ndindex(shape)
    ]
    return cdist(places, places)


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("shape", [(3, 5), (1, 6), (4, 1)])
def test_batch_epochs_and_errors_are_their_definitions(shape, topology, device):
    units, apart = X[: np.prod(shape)], grid_distances(shape, topology)
    model = wf.SOM(
        shape, topology=topology, init=units.reshape(*shape, 4), max_iter=5, device=device
    )
    for radius in np.geomspace(max(shape) / 2, 0.2, 5):
        near = np.exp(-(apart**2) / (2 * radius**2))[:, cdist(X, units).argmin(1)]
        units = near @ X / near.sum(1, keepdims=True)
    assert distance(model.fit(X).weights_, units.reshape(*shape, 4)) < 1e-12
    best, second = cdist(X, units).argsort(1).T[:2]
    assert (model.predict(X) == best).all()
    assert (model.labels_ == best).all()
    assert model.quantization_error(X) == pytest.approx(cdist(X, units).min(1).mean())
    assert model.topographic_error(X) == np.mean(apart[best, second] > 1.42)


def test_the_online_rule_does_not_depend_on_the_batches(device):
    whole, parts = (wf.SOM((3, 3), init=X[:9], device=device) for _ in "ab")
    for part in np.split(X, [1, 2, 150]):
        parts.partial_fit(part)
    assert distance(parts.weights_, whole.partial_fit(X).weights_) < 1e-10
    assert parts.n_samples_seen_ == len(X)


def test_an_online_step_pulls_the_neighbourhood(device):
    model = wf.SOM((2, 4), init=X[:8], device=device).partial_fit(X[9:10])
    apart = grid_distances((2, 4), "rectangular")[cdist(X[9:10], X[:8]).argmin(), :, None]
    assert (
        distance(model.cluster_centers_, X[:8] + np.exp(-(apart**2) / 8) * (X[9] - X[:8]) / 2)
        < 1e-12
    )


def test_a_map_unfolds_from_one_sample_and_keeps_its_order(device):
    square = np.random.default_rng(0).random((3000, 2))
    model = wf.SOM((6, 6), final_sigma=0.6, device=device, random_state=0)
    model.partial_fit(square[:1])
    for fit in (model.partial_fit, model.fit, model.partial_fit):
        assert fit(square).topographic_error(square) < 0.03
        assert model.quantization_error(square) < 0.08


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_the_quantisation_error_is_no_worse_than_minisoms(topology, device):
    minisom = pytest.importorskip("minisom")
    x, peer = load_digits().data, minisom.MiniSom(8, 8, 64, topology=topology, random_seed=0)
    peer.random_weights_init(x)
    peer.train(x, 5 * len(x), random_order=True)
    model = wf.SOM((8, 8), topology=topology, random_state=0, device=device).fit(x)
    assert model.quantization_error(x) <= peer.quantization_error(x)


def test_units_that_coincide_give_a_sample_one_label_in_any_batch(device):
    x = X[:20].astype(np.float32)
    model = wf.SOM(random_state=0, device=device).fit(x)
    assert [model.predict(row[None])[0] for row in x] == model.labels_.tolist()


def test_units_that_no_sample_reaches_stay_finite(device):
    model = wf.SOM((1, 90), sigma=0.3, device=device).fit(X[:2])
    assert np.isfinite(model.weights_).all()
    assert model.quantization_error(X[:2]) < 0.01


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": 5}, r"shape must be \(rows, columns\)"),
        ({"shape": (0, 3)}, "each side of shape must be at least 1"),
        ({"topology": "hex"}, "topology must be 'rectangular' or 'hexagonal'"),
        ({"sigma": 0.1}, "must be at least final_sigma"),
        ({"init": X}, r"init must have shape \(100, 4\)"),
        ({"learning_rate": 2}, "learning_rate must be at most 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        wf.SOM(**options).partial_fit(X)
