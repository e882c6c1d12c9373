"""Full-batch training by SciPy's L-BFGS, on the kernels' gradients."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np
import scipy.optimize
import torch
from torch import Tensor

from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer, copy_to

_STALLED = 2  # SciPy's status for a line search that found no lower point


def _flat(matrices: list[Tensor]) -> np.ndarray:
    return np.concatenate([matrix.numpy(force=True) for matrix in matrices], None, dtype=float)


def minimise(
    layers: list[Layer], epochs: EpochRunner, report: Callable[[int, str], None], **options: float
) -> tuple[list[float], bool]:
    """The first loss and each iteration's, and whether it converged within the limits in `options`.

    An epoch must be one step of the rule "sum" at rate 1.
    """
    matrices = [layer.matrix[:-1] for layer in layers]
    gradients = [epochs.optimiser.moments[i][0] for i in range(len(layers))]
    cuts = [0, *accumulate(matrix.numel() for matrix in matrices)]
    curve: list[float] = []  # of the iterations
    tried: list[float] = []  # of every evaluation

    def assign(point: np.ndarray) -> None:
        for matrix, (first, stop) in zip(matrices, pairwise(cuts), strict=True):
            copy_to(matrix, point[first:stop].reshape(matrix.shape))

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        assign(point)
        torch._foreach_zero_(gradients)
        tried.append(epochs.run(last=True))
        return tried[-1], _flat(gradients)

    def record(intermediate_result: scipy.optimize.OptimizeResult) -> None:
        curve.append(float(intermediate_result.fun))
        report(len(curve), f"loss {curve[-1]:.5g}")

    result = scipy.optimize.minimize(
        loss_and_gradient,
        _flat(matrices),
        method="L-BFGS-B",
        jac=True,
        callback=record,
        options=options,
    )
    assign(result.x)
    curve.insert(0, tried[0])
    # A search that rounding ends, among equal losses, has converged. One that overflows has not.
    if result.status == _STALLED:
        return curve, bool(np.allclose(tried[-3:], curve[-1], rtol=1e-3))
    return curve, result.success and bool(np.isfinite(tried[-3:]).all())
