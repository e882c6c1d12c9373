"""Multiple Back-Propagation against autograd and its rules, for each kind of plan."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers import DTYPES, distance, normal
from warpfit.ops import mbp
from warpfit.ops.mbp import config
from warpfit.ops.mbp import shape as layout
from warpfit.ops.mbp.shape import Patterns, Shape, Stopping
from warpfit.solvers.networks import population
from warpfit.solvers.networks.population import (
    Candidate,
    PopulationTrainer,
    views,
    with_first_width,
)

NEVER = Stopping(math.inf, 0.0)
SHAPES = [
    Shape((60, 16, 1), (True, False), False, False),
    Shape((7, 9, 5, 3), (True, True, False), True, False),
    Shape((8, 4, 12, 4), (False, True, False), True, True),
    Shape((3, 6, 2), (False, False), True, False),
    Shape((1, 1, 1), (True, False), False, True),
    Shape((33, 7), (False,), True, True),
]


def patterns(shape, count, dtype=torch.float64, device="cpu", seed=0):
    x = normal(count, shape.widths[0], seed=seed).tanh()
    targets = (x @ normal(shape.widths[0], shape.widths[-1], seed=7)).sigmoid()
    if shape.missing:
        x[normal(*x.shape, seed=seed + 1) > 0.8] = math.nan
    return Patterns(*(part.float().to(device, dtype) for part in (x, targets)))


def plain_loss(shape, weights, data):
    """Straight from the equations."""
    parts, present = shape.parts(weights), ~data.inputs.isnan()
    units = space = x = data.inputs.nan_to_num()
    if shape.missing:
        w, b, space_w, space_b = parts.selectors
        units, space = (w * x + b).tanh() * present, (space_w * x + space_b).tanh() * present
    for matrix, space_matrix in zip(parts.main, parts.space, strict=True):
        units = (scores := units @ matrix[:-1] + matrix[-1]).sigmoid()
        if space_matrix is not None:
            units = units * (space @ space_matrix[:-1] + space_matrix[-1]).sigmoid()
    return ((scores if shape.linear else units) - data.targets).square().sum(1).mean() / 2


def loss_and_gradient(shape, weights, data):
    loss = plain_loss(shape, weights := weights.clone().requires_grad_(), data)
    return loss.item(), torch.autograd.grad(loss, weights)[0]


def start(shape, seed=0):
    population._start(Candidate(shape, seed), shape, weights := torch.zeros(shape.size).double())
    return weights.float().double()


def run(shape, data, held_out, epochs, seeds=(0,)):
    state = data.inputs.new_zeros(len(layout.PLANES), len(seeds), shape.size)
    state[layout.WEIGHTS], state[layout.STEP] = torch.stack([start(shape, s) for s in seeds]), 0.7
    progress = np.array([layout.Progress()] * len(seeds))
    history = mbp.trainer(shape, data, held_out, NEVER, len(seeds), "highest")(
        state, progress, epochs
    )
    return state, history.numpy(force=True).swapaxes(0, 1)


def assert_gradients(shape, count, dtype, device, seeds=(0, 1)):
    data, held_out = (
        patterns(shape, count, dtype, device),
        patterns(shape, count // 3 + 1, dtype, device, 5),
    )
    state, history = run(shape, data, held_out, 1, seeds)
    limit = 1e-12 if dtype == torch.float64 else 2e-5
    for i, seed in enumerate(seeds):
        loss, gradient = loss_and_gradient(shape, start(shape, seed), patterns(shape, count))
        held = plain_loss(shape, start(shape, seed), patterns(shape, count // 3 + 1, seed=5))
        assert history[0, i, :2] == pytest.approx([loss, held.item()], rel=limit)
        found = state[layout.LAST_GRADIENT, i].cpu()
        assert distance(found, gradient) < limit  # the padding too
        for pair in zip(views(shape.parts(found)), views(shape.parts(gradient)), strict=True):
            assert distance(*pair) < 10 * limit


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("count", [2, 81, 113])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_equal_autograd(shape, count, dtype, device):
    assert_gradients(shape, count, dtype, device)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "forced",
    [
        {"chunk_tiles": 1, "ways": 32},
        {"tile": 32, "chunk_tiles": 2, "ways": 2},
        {"chunk_tiles": 100},
        {"shared_weights": False},
        {"shared_weights": False, "shared_units": False, "chunk_tiles": 3},
    ],
    ids=str,
)
def test_each_kind_of_plan(forced, dtype, monkeypatch):
    plan = config.plan
    monkeypatch.setattr(
        config, "plan", lambda *a: replace(plan(*a), shared=160 << 10, resident=1, **forced)
    )
    for shape in SHAPES[1:4]:
        assert_gradients(shape, 700, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "count", "networks"),
    [
        (Shape((54, 128, 7), (True, False), False, False), 40_000, 1),
        (Shape((36, 64, 6), (True, False), True, False), 6435, 3),
        (Shape((100, 200, 3), (True, False), False, True), 100, 2),
        (Shape((900, 300, 50, 2), (True, False, False), True, False), 90, 2),
        (SHAPES[0], 208, 50),
        (SHAPES[3], 40, 600),
    ],
)
def test_planned_sizes(shape, count, networks):
    assert_gradients(shape, count, torch.float32, "cuda", range(networks))


@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_steps_follow_the_rules(shape, device):
    data, held_out = patterns(shape, 50), patterns(shape, 9, seed=5)
    weights, losses, setbacks, visited = start(shape), [], 0, []
    step, velocity, last, best = torch.full_like(weights, 0.7), 0, 0, math.inf
    for _ in range(60):
        loss, gradient = loss_and_gradient(shape, weights, data)
        losses.append(loss)
        visited.append((plain_loss(shape, weights, held_out).item(), weights))
        if loss < best:
            best, saved = loss, weights
        elif math.sqrt(loss) >= 1.001 * math.sqrt(best):
            weights, step, velocity, last, setbacks = saved, step / 2, 0, 0, setbacks + 1
            _, gradient = loss_and_gradient(shape, weights, data)
        step = torch.where(last * gradient > 0, 1.2 * step, 0.8 * step).clamp(1e-6, 10)
        velocity, last = 0.7 * velocity - gradient, gradient
        weights = weights + step * velocity
    assert setbacks

    state, history = run(
        shape, *(Patterns(*(t.to(device) for t in p)) for p in (data, held_out)), 60
    )
    assert history[:, 0, 0] == pytest.approx(losses, rel=1e-8)
    assert distance(state[layout.WEIGHTS, 0], weights) < 1e-8
    assert distance(state[layout.KEPT, 0], min(visited, key=lambda pair: pair[0])[1]) < 1e-8


def trained(candidates, device, count=90, dtype=torch.float32, epochs=150, plateau=math.inf):
    shape = candidates[0].shape
    sets = patterns(shape, count, dtype, device), patterns(shape, 20, dtype, device, 5)
    return PopulationTrainer(*sets, Stopping(8, 1e-3, plateau), epochs).train(
        candidates, lambda *_: None
    )


def test_a_network_among_others_equals_itself_alone(device, monkeypatch):
    candidates = [Candidate(SHAPES[1], seed) for seed in range(5 if device == "cpu" else 300)]
    together = trained(candidates, device)
    assert len({result.epochs for result in together}) > 1  # they stop at different times
    monkeypatch.setattr(mbp, "_MOST_EPOCHS", 7)
    monkeypatch.setattr(population, "most_at_once", lambda *_: 2)
    for result, apart in zip(together[-3:], trained(candidates[-3:], device), strict=True):
        assert result.weights.equal(apart.weights)
        assert (result.losses() == apart.losses()).all()


def test_a_narrow_network_among_wide_ones_is_unchanged(device):
    candidates = [Candidate(with_first_width(SHAPES[1], width), 3) for width in (2, 13, 8)]
    for candidate, result in zip(
        candidates, trained(candidates, device, 40, torch.float64, 25), strict=True
    ):
        (alone,) = trained([candidate], device, 40, torch.float64, 25)
        assert distance(result.weights, alone.weights) < 1e-9


def test_patience_counts_from_the_last_fall_by_tol(device):
    (result,) = trained([Candidate(SHAPES[3], 0)], device, epochs=2000)
    errors, mark, marked = np.sqrt(result.losses()[:, 1]), math.inf, 0  # of 2 outputs
    for epoch, error in enumerate(errors):
        if error < mark - 1e-3:
            mark, marked = error, epoch
    assert (result.stopped, len(errors)) == (True, marked + 9)


def test_no_epoch_is_idle_on_the_plateau(device):
    (free,) = trained(candidates := [Candidate(SHAPES[3], 0)], device, epochs=2000)
    (held,) = trained(candidates, device, epochs=free.epochs + 20, plateau=0.0)
    assert (free.stopped, held.stopped, held.epochs) == (True, False, free.epochs + 20)
