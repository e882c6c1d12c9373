"""The kernels that draw their own noise, against float64 products of the stored noise."""

import numpy as np
import pytest
import torch
from scipy import stats

from tests.helpers import DTYPES, distance, normal
from warpfit.ops import perturb
from warpfit.ops.perturb.noise import Noise, draws

ACTIVATE = {
    "identity": torch.clone,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
LIMIT = {torch.float32: 2e-6, torch.float64: 1e-13}
SIGNS = torch.tensor([1.0, -1.0]).double()[:, None, None]


def noise_of(sigma, pairs=range(3, 8), start=7, key=-12345):
    return Noise(torch.tensor([key], dtype=torch.int32, device=sigma.device), sigma, pairs, start)


def stored(noise, cells):
    """The z that this device draws."""
    one = noise.sigma.new_ones(())
    return perturb.spread(one.new_zeros(cells), noise._replace(sigma=one))[0].cpu().double()


def test_the_noise_is_standard_normal_and_independent():
    z, later = (draws(noise_of(torch.ones(()), range(400), key=k), 500).numpy() for k in (1, 2))
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    for a, b in [(z[1:], z[:-1]), (z[:, 1:], z[:, :-1]), (z, later), (z[1:], later[:-1])]:
        for power in (1, 2):
            assert abs(np.corrcoef(a.ravel() ** power, b.ravel() ** power)[0, 1]) < 0.01
    assert np.linalg.norm(z, 2) < 1.03 * (400**0.5 + 500**0.5)


@pytest.mark.parametrize("start", [0, 2**31 - 100, 2**32 + 5])
def test_every_device_draws_the_same_noise(start, device):
    found = stored(noise_of(torch.ones((), device=device), start=start), 1500)
    assert distance(found, draws(noise_of(torch.ones(()), start=start), 1500)) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("cells", "activation"), [(1, "tanh"), (1030, "relu"), (48, "sigmoid")])
def test_spread(cells, activation, dtype, device):
    centre, sigma = normal(cells), normal(cells + 7).abs()
    noise = noise_of(sigma.to(device, dtype))
    expected = ACTIVATE[activation](centre + SIGNS * sigma[7:] * stored(noise, cells))
    assert (
        distance(perturb.spread(centre.to(noise.sigma), noise, activation), expected) < LIMIT[dtype]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("pairs", "rows", "width", "squared"), [(1, 1, 1, False), (70, 3, 10, False), (9, 2, 300, True)]
)
def test_correlate(pairs, rows, width, squared, dtype, device):
    weights, noise = normal(pairs, rows), noise_of(torch.ones((), device=device), range(pairs))
    z = stored(noise, rows * width).view(pairs, rows, width)
    expected = torch.einsum("pr,prw->rw", weights, z * z - 1 if squared else z)
    found = perturb.correlate(weights.to(device, dtype), width, noise, squared=squared)
    assert distance(found, expected) < LIMIT[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "activation"),
    [(1, 1, 1, "tanh"), (30, 96, 10, "relu"), (7, 45, 64, "sigmoid")],
)
def test_through(rows, inputs, outputs, activation, dtype, device):
    centre, weight = normal(rows * inputs), normal(outputs, inputs)
    bias = None if rows == 7 else normal(outputs)
    noise = noise_of(torch.tensor(0.25, dtype=dtype, device=device))
    noisy = ACTIVATE[activation](centre + SIGNS * 0.25 * stored(noise, rows * inputs))
    expected = torch.nn.functional.linear(noisy.view(2, 5, rows, inputs), weight, bias).flatten(2)
    centre, weight, bias = (x if x is None else x.to(noise.sigma) for x in (centre, weight, bias))
    assert (
        distance(perturb.through(centre, noise, activation, weight, bias), expected) < LIMIT[dtype]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lead", [(), (2, 5)], ids=["shared", "own"])
@pytest.mark.parametrize(
    ("before", "depth", "after", "columns", "transposed", "units"),
    [
        (1, 1, 1, 1, False, 1),
        (130, 70, 1, 75, False, 75),
        (6, 28, 12, 5, True, 120),
        (9, 7, 1, 3, True, 0),
    ],
)
def test_product(lead, before, depth, after, columns, transposed, units, dtype, device):
    x, sigma = normal(*lead, before * depth * after), normal(depth * columns + 7).abs() / 8
    matrix = normal(depth, columns) if transposed else normal(columns, depth)
    bias, noise = normal(2, 5, units) if units else None, noise_of(sigma.to(device, dtype))
    shifts = SIGNS * sigma[7:] * stored(noise, matrix.numel())
    matrices = matrix + shifts.view(2, 5, *matrix.shape)
    matrix, matrices = (matrix.T, matrices.mT) if transposed else (matrix, matrices)
    expected = (matrices[:, :, None] @ x.view(*lead, before, depth, after)).flatten(2)
    if units:
        expected = (expected.view(2, 5, -1, units) + bias[:, :, None]).flatten(2).relu()
    x, matrix, bias = (t if t is None else t.to(noise.sigma) for t in (x, matrix, bias))
    found = perturb.product(x, matrix, after, noise, bias, "relu" if units else "identity")
    assert distance(found, expected) < LIMIT[dtype]
