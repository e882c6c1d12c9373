"""Full-batch epochs of many Multiple Back-Propagation networks, with robust adaptive steps."""

from collections.abc import Callable
from functools import partial

import numpy as np
from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.mbp import config, reference
from warpfit.ops.mbp.shape import PLANES, Patterns, Shape, Stopping
from warpfit.runtime.precision import Precision

# Between two looks from the host, which keeps Ctrl-C and a display alive.
_REFERENCE_TERMS, _MULTIPROCESSOR_TERMS = 1e9, 2e9
_MOST_EPOCHS = 512


def trainer(
    shape: Shape,
    data: Patterns,
    held_out: Patterns | None,
    stopping: Stopping,
    networks: int,
    precision: Precision,
) -> Callable[[Tensor, np.ndarray, int], Tensor]:
    """`run(state, progress, epochs)` trains at most that many networks in place, and waits.

    `state` is contiguous, and `progress` has a row for each network. One that has run out of
    patience stays as it is. The result is (networks, epochs, 2), and starts with the training and
    held-out losses of the epochs that each took.
    """
    if (spec := spec_for("mbp", data.inputs)) is None:
        return partial(reference.train, shape, data, held_out, stopping)
    from warpfit.ops.mbp import gpu

    return gpu.Trainer(shape, data, held_out, stopping, networks, precision, spec)


def epochs_at_once(shape: Shape, x: Tensor, networks: int) -> int:
    terms = networks * max(len(x) * shape.size, 1e6)
    if (spec := spec_for("mbp", x)) is None:
        epochs = _REFERENCE_TERMS / terms
    else:  # few chunks leave the GPU idle
        chunks = networks * config.plan(shape, len(x), x.itemsize, spec).chunks(len(x))
        busy = min(chunks, spec.multiprocessors)
        epochs = busy * _MULTIPROCESSOR_TERMS / (terms * spec.slowdown(x.itemsize))
    return min(max(int(epochs), 1), _MOST_EPOCHS)


def workspace(shape: Shape, x: Tensor, networks: int) -> int:
    """The bytes for that many networks, their state included, with `x` as all the inputs."""
    rows = config.tile_layout(shape).all_rows
    if (spec := spec_for("mbp", x)) is None:
        return (networks * len(PLANES) * shape.size + 2 * len(x) * rows) * x.itemsize
    plan = config.plan(shape, len(x), x.itemsize, spec)
    chunks = min(plan.chunks(len(x)) * plan.chunk_tiles, plan.resident * spec.multiprocessors)
    data = 3 * config.tile_layout(shape).tile_rows * len(x)
    blocks = 0 if plan.shared_units else min(networks * (chunks + 1), spec.multiprocessors)
    scratch = blocks * rows * (plan.tile + 4)
    return (networks * (2 * len(PLANES) + chunks) * shape.size + data + scratch) * x.itemsize
