"""Trials of the kernels behind distances, SVM, SOM and networks."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpfit.ops import distances, mbp, online_map, perturb, smo
from warpfit.ops.clusters import ClusterSums, squared_errors
from warpfit.ops.distances.points import Function, Points
from warpfit.ops.layers import Program
from warpfit.ops.layers.passes import OptimiserSettings
from warpfit.ops.layers.sparse import FilledRows, Inputs
from warpfit.ops.mbp.shape import (
    LAST_GRADIENT,
    PLANES,
    STEP,
    WEIGHTS,
    Patterns,
    Progress,
    Shape,
    Stopping,
)
from warpfit.ops.perturb.noise import Noise
from warpfit.ops.smo.duals import Duals, SetMatrices
from warpfit.ops.sparse_dots import sparse_dots
from warpfit.ops.sparse_rows import SparseRows
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer
from warpfit.solvers.networks.steps import Optimiser, Targets, backpropagation
from warpfit.trials.draw import Draw


def try_distances(draw: Draw) -> list[Tensor]:
    x, y = (distances.prepare(draw.normal(count, 20), "highest") for count in (300, 70))
    rbf = Function("rbf", draw.positive(70) / 20, x.norms.new_tensor([0.5, 3]))
    combined = distances.combine(x, y, rbf, draw.normal(70, 3))
    closer = distances.closer(x, draw.integers(300, 5), 40 * draw.positive(300))
    a, b = (distances.prepare(draw.normal(count, 12), "highest") for count in (300, 70))
    return [
        distances.nearest(x, y),
        distances.nearest(a, b),
        distances.pairwise(x, y),
        combined,
        closer,
    ]


def try_narrow_search(draw: Draw) -> list[Tensor]:
    x, y = (distances.prepare(draw.normal(count, 4), "highest") for count in (1500, 140))
    return [distances.nearest(x, y)]


def _sparse_rows(draw: Draw, count: int) -> SparseRows:
    return SparseRows.from_dense(draw.normal(count, 40).sub_(1).clamp_(0, 1))


def try_sparse_dots(draw: Draw) -> list[Tensor]:
    return [sparse_dots(_sparse_rows(draw, 5), _sparse_rows(draw, 2100).transposed)]


def try_cluster_sums(draw: Draw) -> list[Tensor]:
    x, weights, found = _sparse_rows(draw, 100), draw.positive(100).clamp_(max=1), []
    for rows, shares in [(x, None), (x.to_dense(), weights)]:
        sums = ClusterSums(Points(rows, x.to_dense().square().sum(1), "highest"), shares, 5)
        for _ in range(2):
            sums.assign(draw.integers(5, 100).int())
        found.append(sums.sums())
    return [*found, squared_errors(x.to_dense(), draw.normal(5, 40), sums.labels)]


def _duals(draw: Draw, size: int) -> Duals:
    labels, members = draw.normal(2, size).double().sign(), draw.placed(np.arange(size))
    bounds = labels.clamp(max=0), labels.clamp(min=0)
    return Duals(members.repeat(2, 1), torch.zeros_like(labels), labels, *bounds, members[:2] * 0)


def try_smo_sets(draw: Draw) -> list[Tensor]:
    """Near ties send the steps different ways, so it compares the optimum."""
    duals, kernel = _duals(draw, 150), draw.normal_matrices(2, 150).to(draw.dtype)
    for _ in range(2):
        smo.solve_sets(duals, duals.members, SetMatrices(kernel.flatten(0, 1)), 1e-9, 10**6)
    return [duals.beta.float()]


def try_smo_gradients(draw: Draw) -> list[Tensor]:
    duals, slots = _duals(draw, 150), draw.integers(41, 2, 50) - 1
    smo.update_gradients(duals, draw.normal(40, 150), slots, draw.normal(2, 50).double())
    return [duals.gradient]


def try_online_map(draw: Draw) -> list[Tensor]:
    units, x = draw.normal(30, 70), draw.normal(20, 70)
    online_map.online_map(units, draw.normal(30, 2), x, draw.positive(20, 2))
    return [units]


def _network(batch: int, form: Callable[[Tensor], Inputs], draw: Draw) -> list[Tensor]:
    x, generator = draw.positive(3 * batch, 100), np.random.RandomState(0)
    inputs = form(x * (x > 0.5))
    layers = [
        Layer.random(100, 50, "tanh", generator, x, by_inputs=isinstance(inputs, SparseRows)),
        Layer.random(50, 5, "softmax", generator, x),
    ]
    optimiser = Optimiser(OptimiserSettings("adam", 0.9, 0.999, 1e-3), 0.01, alpha=0.1)
    targets = Targets(draw.integers(5, len(x), 1).to(x), labels=True)
    program = Program(backpropagation(layers, inputs, targets, batch, optimiser), "highest")
    EpochRunner(program, optimiser, np.arange(len(x)), batch, generator.permutation, 0, None).run(
        last=True
    )
    return [layer.matrix for layer in layers]


try_online_layers = partial(_network, 1, Tensor.clone)


def try_batch_layers(draw: Draw) -> list[Tensor]:
    """From dense rows, by the entries of sparse ones, and from sparse ones that are made dense."""
    forms = Tensor.clone, SparseRows.from_dense, lambda x: FilledRows.of(SparseRows.from_dense(x))
    return [matrix for form in forms for matrix in _network(20, form, draw)]


def try_mbp(draw: Draw) -> list[Tensor]:
    shape = Shape((7, 9, 3), (True, False), missing=False, linear=False)
    data = Patterns(draw.normal(100, 7), draw.positive(100, 3))
    state = data.inputs.new_zeros(len(PLANES), 1, shape.size)
    parts = shape.parts(state[WEIGHTS, 0])
    for matrix in (*parts.main, *parts.space):
        if matrix is not None:
            matrix.copy_(draw.normal(*matrix.shape) / 2)
    state[STEP] = 0.7
    run = mbp.trainer(shape, data, None, Stopping(math.inf, 0.0), 1, "highest")
    return [run(state, np.array([Progress()]), 1)[..., 0], state[LAST_GRADIENT]]


def try_perturb(draw: Draw) -> list[Tensor]:
    """The noise is drawn in float32."""
    noise = Noise(draw.integers(99, 1).int(), draw.positive(30 * 12) / 8, range(5))
    spread = perturb.spread(draw.normal(300), noise, "tanh")
    product = perturb.product(draw.normal(20 * 30), draw.normal(12, 30), 1, noise, None, "relu")
    return [
        spread.float(),
        product.float(),
        perturb.correlate(draw.normal(5, 3), 10, noise).float(),
    ]
