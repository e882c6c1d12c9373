"""MNIST on the GPU, and the loop that trains a PyTorch module on it."""

from functools import cache, partial
from math import ceil, cos, pi

import torch
from torch import nn

from benchmarks.measure import graphed
from benchmarks.networks import mnist

BATCH = 256
each = partial(nn.functional.cross_entropy, reduction="none")


@cache
def digits():
    return [(torch.tensor(x).cuda(), torch.tensor(y).long().cuda()) for x, y in mnist()]


def dense_network():
    return nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10)).cuda()


@torch.no_grad()
def accuracy(network, data):
    return float((network(data[0]).argmax(1) == data[1]).double().mean())


def by_gradients(network, smoothing=0):
    """A step of Adam, replayed as a graph for each size of batch."""
    rate, graphs = torch.zeros((), device="cuda"), {}
    optimiser = torch.optim.Adam(network.parameters(), rate, fused=True, capturable=True)

    def plain_step(x, y):
        optimiser.zero_grad()
        each(network(x), y, reduction="mean", label_smoothing=smoothing).backward()
        optimiser.step()

    def step(x, y, lr):
        rate.fill_(lr)
        if len(x) in graphs:
            own_x, own_y, replay = graphs[len(x)]
            own_x.copy_(x)
            own_y.copy_(y)
            replay()
        else:  # `graphed` takes this step as its warm-up
            own = x.clone(), y.clone()
            graphs[len(x)] = *own, graphed(partial(plain_step, *own))

    return step


def epochs_of(step, data, epochs, lr):
    """A function for each epoch. The rate falls along a cosine."""
    x, y = data
    steps = epochs * ceil(len(x) / BATCH)
    rates = (lr * (1 + cos(pi * i / steps)) / 2 for i in range(steps))

    def epoch():
        order = torch.randperm(len(x), device=x.device)
        for batch in zip(x[order].split(BATCH), y[order].split(BATCH), rates, strict=False):
            step(*batch)

    return [epoch] * epochs
