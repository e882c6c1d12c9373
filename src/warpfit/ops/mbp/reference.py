"""Multiple Back-Propagation in plain PyTorch.

Networks are trained in turn: a batched product would round differently for each number of them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.reference import adaptive_step
from warpfit.ops.mbp import shape as layout
from warpfit.ops.mbp.shape import Parts, Patterns, Progress, Shape, Stopping

_through_sigmoid = torch.ops.aten.sigmoid_backward.default


class Trace(NamedTuple):
    """What the way back needs."""

    units: list[Tensor]  # each layer's inputs
    space_inputs: Tensor
    activations: list[Tensor]
    importances: list[Tensor | None]
    scores: Tensor


def _affine(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.addmm(matrix[-1], x, matrix[:-1])


def forward(parts: Parts, x: Tensor) -> Trace:
    main = space = x
    if parts.selectors is not None:
        pairs = parts.selectors.split(2)
        main, space = (
            torch.addcmul(bias, x, weight).tanh_().nan_to_num_(0) for weight, bias in pairs
        )
    units, activations, importances = [main], [], []
    for matrix, space_matrix in zip(parts.main[:-1], parts.space, strict=False):
        activation = _affine(units[-1], matrix).sigmoid_()
        importance = None if space_matrix is None else _affine(space, space_matrix).sigmoid_()
        units.append(activation if importance is None else activation * importance)
        activations.append(activation)
        importances.append(importance)
    return Trace(units, space, activations, importances, _affine(units[-1], parts.main[-1]))


def _errors(shape: Shape, trace: Trace, targets: Tensor) -> tuple[Tensor, float]:
    errors = (trace.scores if shape.linear else trace.scores.sigmoid_()) - targets
    return errors, float(errors.square().sum()) / (2 * len(targets))


def _write_gradient(gradient: Tensor, inputs: Tensor, deltas: Tensor) -> None:
    torch.mm(inputs.T, deltas, out=gradient[:-1])
    torch.sum(deltas, 0, out=gradient[-1])


def _write_selectors(gradient: Tensor, x: Tensor, selected: Tensor, arriving: Tensor) -> None:
    deltas = (arriving * (1 - selected.square())).masked_fill_(x.isnan(), 0)
    gradient[0], gradient[1] = (deltas * x).nansum(0), deltas.sum(0)


def loss_and_gradient(shape: Shape, parts: Parts, gradients: Parts, data: Patterns) -> float:
    trace = forward(parts, data.inputs)
    errors, loss = _errors(shape, trace, data.targets)
    deltas = (errors if shape.linear else _through_sigmoid(errors, trace.scores)).div_(len(errors))
    at_space = torch.zeros_like(data.inputs) if shape.missing else None
    for i in range(len(parts.main) - 1, 0, -1):
        _write_gradient(gradients.main[i], trace.units[i], deltas)
        arriving, activation = deltas @ parts.main[i][:-1].T, trace.activations[i - 1]
        importance = trace.importances[i - 1]
        space, gradient = parts.space[i - 1], gradients.space[i - 1]
        if importance is not None and space is not None and gradient is not None:
            space_deltas = _through_sigmoid(arriving * activation, importance)
            _write_gradient(gradient, trace.space_inputs, space_deltas)
            if at_space is not None:
                at_space.addmm_(space_deltas, space[:-1].T)
            arriving.mul_(importance)
        deltas = _through_sigmoid(arriving, activation)
    _write_gradient(gradients.main[0], trace.units[0], deltas)
    if gradients.selectors is not None and at_space is not None:
        at_main = deltas @ parts.main[0][:-1].T
        _write_selectors(gradients.selectors[:2], data.inputs, trace.units[0], at_main)
        _write_selectors(gradients.selectors[2:], data.inputs, trace.space_inputs, at_space)
    return loss


def _advance(
    state: list[Tensor], gradient: Tensor, before: Progress, loss: float, held: float
) -> None:
    weights, velocity, last, step, saved, saved_gradient, kept = state
    if held < before.best_held_loss:
        kept.copy_(weights)
    if loss < before.best_loss:
        saved.copy_(weights)
        saved_gradient.copy_(gradient)
    elif not loss < layout.SETBACK * before.best_loss:
        gradient = saved_gradient
        weights.copy_(saved)
        step.mul_(0.5)
        velocity.zero_()
        last.zero_()
    adaptive_step(weights, velocity, last, step, gradient, layout.MOMENTUM)


def _after(before: Progress, loss: float, held: float, outputs: int, stop: Stopping) -> Progress:
    error = math.sqrt(2 * held / outputs)
    going = error < before.mark - stop.tol or before.best_loss > stop.plateau
    mark, idle = (error, 0) if going else (before.mark, before.idle + 1)
    best = min(before.best_loss, loss), min(before.best_held_loss, held)
    return Progress(before.epochs + 1, *best, mark, idle)


def train(
    shape: Shape,
    data: Patterns,
    held_out: Patterns | None,
    stopping: Stopping,
    state: Tensor,
    progress: np.ndarray,
    epochs: int,
) -> Tensor:
    gradient, history = torch.zeros_like(state[0, 0]), np.empty((len(progress), epochs, 2))
    gradients = shape.parts(gradient)
    for network, losses in enumerate(history):
        planes, now = list(state[:, network]), Progress(*progress[network].tolist())
        parts = shape.parts(planes[layout.WEIGHTS])
        for epoch in range(epochs):
            if now.idle >= stopping.patience:
                break
            held = loss = loss_and_gradient(shape, parts, gradients, data)
            if held_out is not None:
                _, held = _errors(shape, forward(parts, held_out.inputs), held_out.targets)
            _advance(planes, gradient, now, loss, held)
            now = _after(now, loss, held, shape.widths[-1], stopping)
            losses[epoch] = loss, held
        progress[network] = now
    return torch.from_numpy(history)
