"""Training by forward passes alone: steps, and MNIST."""

import gc
import os
from copy import deepcopy
from functools import partial
from itertools import product
from statistics import mean, median

import torch
from torch import nn

import warpfit as wf
from benchmarks import nes_peer
from benchmarks.digits import BATCH, accuracy, by_gradients, dense_network, digits, each, epochs_of
from benchmarks.measure import Row, call_ms, checked, graphed, timed
from warpfit.nn.nes.node_perturbation import pairs_by_layer

TARGET, EPOCHS, SIGMA = 0.979, 25, 0.02
CHOSEN = {"population": 1024, "lr": 3e-3, "smoothing": 0.1}  # by `settings`


def tucker_network(in_shape=(28, 28), out_shape=(16, 32), rank=(16, 16, 16, 28), classes=10):
    """By default 3.33 times smaller than the dense one."""
    first = wf.nn.TuckerLinear(in_shape, out_shape, rank)
    return nn.Sequential(first, nn.ReLU(), nn.Linear(first.out_features, classes)).cuda()


def misalignment(network, estimate, x, y):
    """1 - the cosine between the sum of many estimates and float64's gradient."""
    each((exact := deepcopy(network).double())(x.double()), y).mean().backward()
    total = 0
    for _ in range(200):
        estimate()
        total = total + torch.cat([p.grad.flatten() for p in network.parameters()])
    gradient = torch.cat([p.grad.flatten() for p in exact.parameters()])
    return 1 - float(torch.cosine_similarity(total, gradient, 0))


def step_times(make, noise, population, batch):
    torch.manual_seed(0)
    theirs, sigma = deepcopy(ours := make()), 1e-3
    x = torch.rand(batch, ours[0].in_features, device="cuda")
    y = torch.arange(batch, device="cuda") % ours[2].out_features
    pairs = [
        len(s)
        for s in pairs_by_layer([ours[0].out_features, ours[2].out_features], population // 2)
    ]
    estimate = partial(getattr(nes_peer, f"on_{noise}"), theirs, x, y, pairs, sigma)
    optimiser = wf.nn.NES(ours, each, population=population, sigma=sigma, lr=0, noise=noise)
    step = partial(optimiser.step, x, y)
    # Both are noisy. Our cosine must be near the peer's.
    error, peer_error = misalignment(ours, step, x, y), misalignment(theirs, estimate, x, y)
    checked(error, 1 - 0.95 * (1 - peer_error))
    adam = torch.optim.Adam(theirs.parameters(), 1e-4, fused=True, capturable=True)
    optimiser.param_groups[0]["lr"] = 1e-4

    def peer():
        estimate()
        adam.step()

    eager = call_ms(peer, calls=20)
    peers = {"PyTorch": eager, "PyTorch graph": call_ms(graphed(peer), calls=20)}
    return call_ms(step, calls=20), peers, error


def step_row(noise):
    ms, peers, error = step_times(tucker_network, noise, 256, BATCH)
    odd = partial(tucker_network, (20, 15), (30, 25), (12, 9, 20, 14), 37)
    cases = {}
    for name, make, population, batch in [
        ("dense 784-512-10", dense_network, 256, BATCH),
        ("population 1,024", tucker_network, 1024, BATCH),
        ("300-750-37, population 500, batch 100", odd, 500, 100),
    ]:
        own, others, _ = step_times(make, noise, population, batch)
        cases[name] = {"ms": own, **others}
    title = f"NES step, noise on {noise}, population 256, batch {BATCH}"
    return Row(title, ms, peers, None, error, cases=cases)


def by_noise(network, population, smoothing):
    loss = partial(each, label_smoothing=smoothing)
    optimiser = wf.nn.NES(network, loss, population=population, sigma=SIGMA)

    def step(x, y, lr):
        optimiser.param_groups[0]["lr"] = lr
        optimiser.step(x, y)

    return step


def trained(seed, train, test, method, lr, **options):
    """The milliseconds so far and the accuracy, after each epoch."""
    gc.collect()  # an earlier run's graphs must not be freed while the peer records its own
    torch.manual_seed(seed)
    network, ms, curve = tucker_network(), 0, []
    for epoch in epochs_of(method(network, **options), train, EPOCHS, lr):
        ms += timed(epoch)[0]
        curve.append((ms, accuracy(network, test)))
    return curve


def settings():
    """On the first 50,000 training images, scored on the other 10,000."""
    (x, y), _ = digits()
    split, cases = [(x[:50_000], y[:50_000]), (x[50_000:], y[50_000:])], {}
    for values in product((256, 1024), (3e-3, 1e-2), (0, 0.1)):
        options = dict(zip(CHOSEN, values, strict=True))
        ms, score = trained(0, *split, by_noise, **options)[-1]
        cases[str(options)] = {"ms": ms, "accuracy": score}
    best = max(cases, key=lambda name: cases[name]["accuracy"])
    return Row("NES settings, on a validation split", cases[best]["ms"], note=best, cases=cases)


def mnist():
    same = {name: CHOSEN[name] for name in ("lr", "smoothing")}
    cases = {}
    for name, method, options in [("NES", by_noise, CHOSEN), ("PyTorch graph", by_gradients, same)]:
        curves = [trained(seed, *digits(), method, **options) for seed in range(3)]
        times, scores = zip(*(curve[-1] for curve in curves), strict=True)
        checked(1 - min(scores), 1 - TARGET)
        cases[name] = {
            "ms": median(times),
            "ms to 97.9 %": median(next(t for t, a in curve if a >= TARGET) for curve in curves),
            "first run's ms": times[0],
            **{"accuracy": mean(scores), "lowest": min(scores), "highest": max(scores)},
        }
    return Row(f"MNIST by NES, {EPOCHS} epochs", cases["NES"]["ms"], cases=cases)


GPU_WORKLOADS = {f"nes-{noise}": partial(step_row, noise) for noise in ("outputs", "weights")}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS |= {"nes-settings": settings, "nes-mnist": mnist}
