import numpy as np
import pytest
import torch

from tests.helpers import DTYPES, TOLERANCE, distance, normal, wide
from warpfit.ops.als_update import als_update
from warpfit.ops.als_update.models import Models


def make_models(count, rank, size, dtype, device, ridge=0.0, damping=1e-12):
    sizes = (size, rank + 3, rank + 5)
    factors = [normal(count, rank, n, device=device, seed=m) for m, n in enumerate(sizes)]
    factors = [torch.nn.functional.normalize(f, dim=2).to(dtype) for f in factors]
    return Models(
        factors=factors,
        weights=normal(count, rank, device=device).abs(),
        grams=torch.stack([f.double() @ f.double().mT for f in factors]),
        controls=torch.tensor([(r, damping) for r in np.linspace(1, 1.9, count)], device=device),
        ridge=ridge,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "rank", "size"),
    [
        *[(2, rank, 37) for rank in (1, 16, 17, 32, 33, 64, 65, 128, 129, 300)],
        (1, 3, 1),
        (1, 3, 20_000),  # blocks take several tiles, and a component has several chunks
        *[(40, rank, 2001) for rank in (5, 32, 33, 65)],  # long beside their share of a GPU
        (1, 17, 100_000),
        (600, 2, 40),  # more models than blocks fit the GPU
    ],
)
def test_update_is_the_relaxed_least_squares_step(count, rank, size, dtype, device):
    models = make_models(count, rank, size, dtype, device, ridge=0.25)
    product = normal(count, rank, size, dtype=dtype, device=device, seed=9)
    normal_matrix = wide(models.grams[1] * models.grams[2]) + 0.25 * np.eye(rank)
    old = wide(models.factors[0]) * wide(models.weights)[..., None]
    best = np.linalg.solve(normal_matrix, wide(product))
    new = old + wide(models.controls)[:, :1, None] * (best - old)

    def loss(a):
        return np.sum(a * (normal_matrix @ a - 2 * wide(product)), (1, 2))

    gain = models.weights.new_empty(count)
    als_update(models, 0, product, gain)
    lengths = np.linalg.norm(new, axis=2)
    unit = new / lengths[..., None]
    assert distance(models.weights, lengths) < 1e-10
    assert distance(models.factors[0], unit) < max(TOLERANCE[dtype], 1e-10)
    assert distance(models.grams[0], unit @ unit.mT) < 1e-10
    assert distance(gain, loss(old) - loss(new)) < 1e-10


@pytest.mark.parametrize("rank", [2, 40, 128, 200])
def test_singular_normal_matrix_gives_the_least_change(rank, device):
    models = make_models(1, rank, 20, torch.float64, device, damping=1e-12 * rank)
    models.grams.fill_(1)
    models.weights.zero_()
    target = normal(1, 1, 20, device=device)
    als_update(models, 0, target.repeat(1, rank, 1), models.weights.new_empty(1))
    scaled = models.factors[0] * models.weights[..., None]
    assert distance(scaled.sum(1, keepdim=True), target) < 1e-3
    assert models.weights.max() < 1.1 * target.norm() / rank


def test_vanished_component_is_zero_and_not_nan(device):
    models = make_models(1, 3, 20, torch.float32, device)
    models.weights.zero_()
    gain = models.weights.new_empty(1)
    als_update(models, 0, torch.zeros_like(models.factors[0]), gain)
    assert not any(
        part.any() for part in (models.weights, models.factors[0], models.grams[0], gain)
    )
