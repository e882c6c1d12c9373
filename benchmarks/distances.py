"""k-means, SVC, SOM and RBF networks."""

import os
from functools import partial
from importlib.util import find_spec

import numpy as np
import sklearn.cluster
import sklearn.svm
import torch
from sklearn.preprocessing import scale

import warpfit as wf
from benchmarks import distance_peers as peers
from benchmarks.mbp import accuracy, table
from benchmarks.measure import Row, call_ms, checked, distance, peak_bytes, read_ms, sweep_ms, timed
from benchmarks.networks import mnist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def type_name(dtype):
    return str(dtype).removeprefix("torch.")


def kmeans_round(dtype, shape=(2_000_000, 64), count=1024):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=dtype, device=DEVICE)

    def fit(rounds):
        model = wf.KMeans(count, init=x[:count], max_iter=rounds, tol=0, verbose=-1).fit(x)
        assert model.n_iter_ == rounds
        return model

    exact = peers.lloyd_round(x.double(), x[:count].double(), 1 << 16)
    error = checked(distance(exact.new_tensor(fit(1).cluster_centers_), exact), 1e-3)
    blocks = (partial(peers.lloyd_round, x, x[:count], 1 << p) for p in (13, 17, 19))
    others, whole = {"PyTorch": min(call_ms(block, 1) for block in blocks)}, {}
    ms, whole["ms"] = sweep_ms(fit, 5, 45), call_ms(partial(fit, 45), 3)
    if find_spec("flashlib") and dtype == torch.float32 and shape[1] >= 16:
        for name, values in {"flashlib": x, "flashlib, float16": x.half()}.items():
            rounds = partial(peers.flash_rounds, values, values[:count])
            others[name], whole[name] = sweep_ms(rounds, 5, 45, 3), call_ms(partial(rounds, 45), 1)
    title = f"k-means round, {shape[0]:,} × {shape[1]}, k = {count}, {type_name(dtype)}"
    return Row(title, ms, others, read_ms(x), error, cases={"a call of 45 rounds": whole})


def kmeans_start(shape=(1_000_000, 128), count=1024):
    """With the set-up, one round and the labels, since there is no fit without them."""
    torch.manual_seed(0)
    x = torch.randn(shape, device=DEVICE)
    ms = call_ms(partial(wf.KMeans(count, max_iter=1, random_state=0, verbose=-1).fit, x))
    return Row(f"k-means++ and one round, {shape[0]:,} × {shape[1]}, k = {count}", ms)


def kmeans_on_satellite(count, device):
    """From a start that has no ties, since rounding would break them differently."""
    x = table("satellite")[0] + np.random.default_rng(0).uniform(0, 1e-3, (6435, 36))
    ours = wf.KMeans(count, random_state=0, device=device)
    peer = sklearn.cluster.KMeans(count, random_state=0)
    ms, peer_ms = (call_ms(partial(model.fit, x), 15) for model in (ours, peer))
    error = checked(abs(ours.inertia_ / peer.inertia_ - 1), 1e-9)
    title = f"k-means fit, satellite, k = {count}, {device}"
    return Row(title, ms, {"scikit-learn": peer_ms}, None, error, f"{ours.n_iter_} rounds")


def svc_beside_libsvm(title, data, device, repeats):
    x, y, fresh = data()
    ours, peer = wf.SVC(C=10, device=device, verbose=-1), sklearn.svm.SVC(C=10)
    peer_ms = np.median([timed(partial(peer.fit, x, y))[0] for _ in range(repeats)])
    peer_predict_ms, labels = timed(partial(peer.predict, fresh))
    ms = call_ms(partial(ours.fit, x, y))
    found, wanted = (peers.dual_objectives(m, ours.kernel_["gamma"], device) for m in (ours, peer))
    error = checked(abs(found / wanted - 1).max(), 1e-3)
    unlike = checked(np.mean(ours.predict(fresh) != labels), 0.005)
    note = (
        f"{1 - unlike:.2%} of {len(fresh):,} predictions agree, and take "
        f"{call_ms(partial(ours.predict, fresh)):.3g} ms against {peer_predict_ms:.4g}"
    )
    return Row(f"SVC fit, {title}", ms, {"scikit-learn": float(peer_ms)}, None, error, note)


def some_of_mnist():
    (x, y), (fresh, _) = mnist()
    return x[:20_000].astype(float), y[:20_000], fresh[:2000].astype(float)


def satellite():
    x, y = table("satellite")
    return x.astype(float), y, x + np.random.default_rng(0).normal(0, 2, x.shape)


def svc_on_mnist(dtype):
    (x, y), test = mnist()
    model, x = wf.SVC(C=10, verbose=-1), x.astype(dtype)
    ms, (peak, _) = call_ms(partial(model.fit, x, y), 3), peak_bytes(partial(model.fit, x, y))
    wrong = checked(1 - model.score(*test), 0.017)
    note = f"test accuracy {1 - wrong:.2%}, {len(model.support_):,} vectors, {peak / 1e9:.1f} GB"
    return Row(f"SVC fit, 60,000 MNIST images, {dtype}", ms, note=note)


def svc_on_overlap(dtype, count=200_000):
    """Two unit Gaussians whose means are 2 apart, so that 16 % of the samples must be wrong."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, count)
    x = (rng.standard_normal((count, 50)) + 2 / 50**0.5 * y[:, None]).astype(dtype)
    model = wf.SVC(verbose=-1).fit(x[:5000], y[:5000])
    ms, (peak, _) = timed(lambda: peak_bytes(partial(model.fit, x, y)))
    gap = checked(peers.optimality_gap(model, x, y, DEVICE), 1.1 * model.tol)
    note = f"{checked(peak, 4e9) / 1e9:.2f} GB, {len(model.support_):,} vectors, gap {gap:.1e}"
    return Row(f"SVC fit, two overlapping classes, {count:,} × 50, {dtype}", ms, note=note)


def som_epoch(side=32):
    x = torch.tensor(mnist()[0][0], device=DEVICE)
    start, places = x[: side**2], torch.cartesian_prod(*[torch.arange(side)] * 2).to(x)
    squares = torch.cdist(places, places).square().round()

    def fit(epochs):
        return wf.SOM((side, side), init=start, max_iter=epochs, verbose=-1).fit(x)

    exact = peers.som_epoch(x.double(), start.double(), squares.double(), side / 2)
    error = checked(distance(exact.new_tensor(fit(1).cluster_centers_), exact), 1e-4)
    units = x.new_tensor(fit(50).cluster_centers_)
    peer = call_ms(partial(peers.som_epoch, x, units, squares, 2.0), calls=10)
    online = call_ms(partial(wf.SOM((side, side)).partial_fit, x), 1) * 1000 / len(x)
    note = f"partial_fit takes {online:.1f} µs a sample"
    title = f"SOM epoch, {side} × {side}, MNIST"
    return Row(title, sweep_ms(fit, 20, 120, 3), {"PyTorch": peer}, read_ms(x), error, note)


def som_on_satellite():
    from minisom import MiniSom

    x = scale(table("satellite")[0].astype(float))
    ours, peer = wf.SOM(random_state=0, device="cpu"), MiniSom(10, 10, 36, random_seed=0)
    peer.random_weights_init(x)
    peer_ms, _ = timed(partial(peer.train, x, 5 * len(x), random_order=True))
    ms = call_ms(partial(ours.fit, x))
    errors = [(m.quantization_error(x), m.topographic_error(x)) for m in (ours, peer)]
    checked(errors[0][0], errors[1][0])
    note = "quantisation and topographic errors {:.3f}, {:.3f}; MiniSom's {:.3f}, {:.3f}"
    return Row(
        "SOM fit, 10 × 10, satellite",
        ms,
        {"MiniSom": peer_ms},
        note=note.format(*errors[0], *errors[1]),
    )


def rbf_on_mnist(count=2000, **options):
    (x, y), (fresh, answers) = ([torch.tensor(a, device=DEVICE) for a in part] for part in mnist())
    model = wf.RBFClassifier(count, random_state=0, verbose=-1, **options)
    ms = call_ms(partial(model.fit, x, y))
    peer = partial(peers.rbf_fit, x, y.long(), count, model.n_iter_)
    right = model.score(fresh, answers.cpu())
    peer_right = (peer()(fresh) == answers).double().mean()
    checked(float(peer_right) - right, 0.005)
    note = f"{model.n_iter_} rounds each; test accuracy {right:.2%} against {peer_right:.2%}"
    return Row(f"RBF fit, {count:,} centres, MNIST", ms, {"PyTorch": call_ms(peer, 3)}, note=note)


def rbf_on_satellite():
    data = table("satellite")
    ms, right = timed(
        lambda: accuracy(lambda seed: wf.RBFClassifier(150, random_state=seed), *data)
    )
    checked(1 - right, 0.12)
    return Row("RBF, 150 centres, satellite, a fold", ms / 30, note=f"accuracy {right:.2%}")


GPU_WORKLOADS = {
    "kmeans": partial(kmeans_round, torch.float32),
    "kmeans-f64": partial(kmeans_round, torch.float64),
    "kmeans-deep": partial(kmeans_round, torch.float32, (1_000_000, 768), 4096),
    "kmeans-16": partial(kmeans_round, torch.float32, (10_000_000, 16), 64),
    "kmeans-3": partial(kmeans_round, torch.float32, (10_000_000, 3), 64),
    "kmeans++": kmeans_start,
    "svc-overlap": partial(svc_on_overlap, "float64"),
    "svc-overlap-f32": partial(svc_on_overlap, "float32"),
}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS |= {
        "kmeans-small": partial(kmeans_on_satellite, 6, "cuda"),
        "svc-20000": partial(svc_beside_libsvm, "20,000 MNIST images", some_of_mnist, "cuda", 1),
        "svc-small": partial(svc_beside_libsvm, "satellite, cuda", satellite, "cuda", 3),
        "svc-60000": partial(svc_on_mnist, "float64"),
        "svc-60000-f32": partial(svc_on_mnist, "float32"),
        "som": som_epoch,
        "rbf": rbf_on_mnist,
        "rbf-converged": partial(rbf_on_mnist, max_iter=300),
    }
    CPU_WORKLOADS |= {
        "som-quality": som_on_satellite,
        "rbf-accuracy": rbf_on_satellite,
    }
