"""Tucker layers, and compressing a trained network."""

import os
from functools import partial
from statistics import mean, median

import torch
from torch import nn

import warpfit as wf
from benchmarks.digits import accuracy, by_gradients, dense_network, digits, epochs_of
from benchmarks.measure import Row, checked, distance, in_turn, kernel_ms, timed
from benchmarks.nes_peer import first_layer, parameters_of


def by_einsum(layer, x):
    """A side at a time. `first_layer` takes a mode at a time."""
    x = x.view(-1, *layer.in_shape)
    x = torch.einsum("smn,mi,nj->sij", x, layer.factor_0, layer.factor_1)
    x = torch.einsum("sij,klij->skl", x, layer.core)
    x = torch.einsum("skl,pk,ql->spq", x, layer.factor_2, layer.factor_3)
    return x.flatten(1) + layer.bias


@torch.no_grad()
def forward(batch, in_shape=(64, 64), out_shape=(64, 64), rank=38):
    layer = wf.nn.TuckerLinear(in_shape, out_shape, rank, device="cuda")
    dense = nn.Linear(layer.in_features, layer.out_features, device="cuda")
    x = torch.randn(batch, layer.in_features, device="cuda")
    exact = x.double() @ layer.to_dense().double().T + layer.bias
    peers = {
        "einsum by sides": partial(by_einsum, layer, x),
        "einsum by modes": partial(first_layer, x, *parameters_of([layer])),
    }
    error = checked(distance(layer(x), exact), 1e-5)
    checked(max(distance(peer(), exact) for peer in peers.values()), 1e-5)
    peers["nn.Linear"] = partial(dense, x)
    calls = {"ms": partial(layer, x), **peers}
    ratio = sum(map(torch.numel, dense.parameters())) / sum(map(torch.numel, layer.parameters()))
    return Row(
        f"TuckerLinear {layer.in_features} to {layer.out_features}, batch {batch}",
        kernel_ms(calls["ms"]),
        {name: kernel_ms(call) for name, call in peers.items()},
        error=error,
        note=f"{ratio:.2f} times smaller",
        cases={"from Python": in_turn(calls, 3, calls_in_a_row=50)},
    )


def train(network, epochs, lr):
    for epoch in epochs_of(by_gradients(network), digits()[0], epochs, lr):
        epoch()
    return accuracy(network, digits()[1])


def compressed():
    times, scores = [], []
    for seed in range(3):
        torch.manual_seed(seed)
        dense = train(network := dense_network(), 10, 3e-3)
        ms, (smaller, _) = timed(partial(wf.nn.compress, network, ratio=3))
        times.append(ms)
        scores.append((dense, accuracy(smaller, digits()[1]), train(smaller, 1, 1e-3)))
    names = "dense", "compressed", "fine-tuned"
    figures = dict(zip(names, map(mean, zip(*scores, strict=True)), strict=True))
    note = f"loses at most {100 * max(dense - tuned for dense, _, tuned in scores):.2f} points"
    return Row("compress 784-512-10 by 3", median(times), note=note, cases={"accuracy": figures})


GPU_WORKLOADS = {
    **{f"layer-{batch}": partial(forward, batch) for batch in (1, 64, 1024)},
    "layer-odd": partial(forward, 200, (50, 60), (90, 70), (30, 33, 45, 41)),
}
CPU_WORKLOADS = {}
if "WARPFIT_DATA" in os.environ:
    GPU_WORKLOADS["compress"] = compressed
