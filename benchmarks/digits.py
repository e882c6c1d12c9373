"""MNIST on the GPU, and the loop that trains a PyTorch module on it."""

from functools import cache, partial
from math import ceil

import torch
from torch import nn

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


def by_gradients(network, lr, smoothing=0):
    optimiser = torch.optim.Adam(network.parameters(), lr, fused=True)

    def step(x, y):
        optimiser.zero_grad()
        each(network(x), y, reduction="mean", label_smoothing=smoothing).backward()
        optimiser.step()

    return optimiser, step


def epochs_of(optimiser, step, data, epochs):
    """A function for each epoch. The rate falls along a cosine."""
    x, y = data
    steps = epochs * ceil(len(x) / BATCH)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)

    def epoch():
        order = torch.randperm(len(x), device=x.device)
        for batch in zip(x[order].split(BATCH), y[order].split(BATCH), strict=True):
            step(*batch)
            schedule.step()

    return [epoch] * epochs
