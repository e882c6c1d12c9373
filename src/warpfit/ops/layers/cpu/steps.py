"""Back-propagation's passes, each bound once to NumPy's views of its matrices."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.cpu import loops, units
from warpfit.ops.layers.noise import uniform
from warpfit.ops.layers.passes import (
    MOMENTS,
    Activate,
    Compare,
    Differentiate,
    Load,
    Noise,
    Pass,
    Product,
    Schedule,
    Update,
)
from warpfit.ops.layers.sparse import FilledRows
from warpfit.ops.sparse_rows import SparseRows
from warpfit.ops.sparse_rows.cpu import transpose
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cpu.lanes import WIDTH
from warpfit.runtime.cpu.threads import share, threads_for

_TERMS_ON_ONE_THREAD = 1 << 18  # the most of a product that OpenBLAS does not share out
_CELLS_A_PIECE = 1 << 16  # of a gradient, which stays in the cache until it is used


class Step(NamedTuple):
    rows: np.ndarray
    shares: np.ndarray
    rate: float
    decay: float
    key: int


Bound = Callable[[Step], float | None]  # returns what the pass adds to the loss


def _with_padding(x: Tensor) -> np.ndarray:
    """The whole rows of a matrix's storage, which are contiguous."""
    return x.as_strided((len(x), x.stride(0)), (x.stride(0), 1)).numpy()


def _entries(x: SparseRows, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    pointers = x.pointers.numpy()
    return pointers[rows], pointers[rows + 1], x.columns.numpy(), x.values.numpy()


def _drop(values: np.ndarray, noise: Noise, key: int) -> None:
    if noise.kind == "drop":
        values *= uniform(values.shape, key, noise.stream) >= values.dtype.type(noise.level)
        values *= noise.gain


def _load(work: Load) -> Bound:
    source, out = work.source, work.out.numpy()
    cells = (source.fill if isinstance(source, FilledRows) else source).numpy()
    places = np.arange(len(out))

    def run(step: Step) -> None:
        if isinstance(source, FilledRows):
            starts, stops, columns, values = _entries(source.sparse, step.rows)
            out[:] = cells
            for row, start, stop in zip(out, starts.tolist(), stops.tolist(), strict=True):
                row[columns[start:stop]] = values[start:stop]
        elif work.labels:
            out[:] = 0
            out[places, cells[step.rows, 0].astype(np.intp)] = 1
        else:
            out[:] = cells.take(step.rows, 0)
        _drop(out, work.noise, step.key)

    return run


def _multiplier(left: Tensor, right: Tensor, out: np.ndarray) -> Callable[[], object]:
    """NumPy is quicker to call, but its threads would contend with PyTorch's."""
    if out.size * len(right) <= _TERMS_ON_ONE_THREAD:
        return partial(np.matmul, left.numpy(), right.numpy(), out=out)
    return partial(torch.mm, left, right, out=torch.from_numpy(out))


def _product(work: Product, order: Literal["C", "F"] = "C") -> Callable[[Step], np.ndarray]:
    """A step's sums, in a buffer of the pass's own."""
    left, like = work.left, work.out.numpy()
    if isinstance(left, Tensor):
        multiply = _multiplier(left, work.right, sums := np.empty_like(like, order=order))

        def dense(step: Step) -> np.ndarray:
            multiply()
            return sums

        return dense
    right, sums = _with_padding(work.right), np.empty_like(like, order="C")

    def sparse(step: Step) -> np.ndarray:
        loops.multiply(*_entries(left.source, step.rows), right, sums)
        return sums

    return sparse


def _activate(work: Activate) -> Bound:
    product, out = _product(work), work.out.numpy()

    def run(step: Step) -> None:
        units.ACTIVATE[work.activation](sums := product(step))
        _drop(sums, work.noise, step.key)
        out[:] = sums

    return run


def _compare(work: Compare) -> Bound:
    # NumPy reduces short rows quickly only if they lie side by side.
    order: Literal["C", "F"] = "F" if work.out.shape[1] < len(work.out) else "C"
    product, out, targets = _product(work, order), work.out.numpy(), work.targets.numpy()

    def run(step: Step) -> float:
        sums, shares = product(step), step.shares[:, None]
        losses = units.compare(work.activation, sums, np.asarray(targets, order=order))
        np.multiply(sums, shares, out=out)
        losses *= shares
        return float(losses.sum()) * work.scale

    return run


def _differentiate(work: Differentiate) -> Bound:
    product, out, outputs = _product(work), work.out.numpy(), work.units.numpy()
    gain, derivative = work.noise.gain, units.DERIVATIVES[work.activation]

    def run(step: Step) -> None:
        _drop(sums := product(step), work.noise, step.key)
        np.multiply(sums, derivative(outputs if gain == 1 else outputs / gain), out=out)

    return run


def _gradient(work: Update, width: int) -> Callable[[Step], Callable[..., np.ndarray]]:
    """For a step, a function that gives some rows of the gradient. It may write them to `spare`."""
    left, (height, columns) = work.left, work.out.shape
    if isinstance(left, Tensor):
        whole = np.zeros((height, width), work.out.numpy().dtype)
        multiply = _multiplier(left, work.right, whole[:, :columns])

        def dense(step: Step) -> Callable[..., np.ndarray]:
            multiply()
            return lambda rows, spare: whole[rows]

        return dense
    right = _with_padding(work.right)

    def sparse(step: Step) -> Callable[..., np.ndarray]:
        pointers, *entries = transpose(*_entries(left.source, step.rows), height)

        def piece(rows: slice, spare: np.ndarray) -> np.ndarray:
            loops.multiply(pointers[:-1][rows], pointers[1:][rows], *entries, right, spare)
            return spare

        return piece

    return sparse


def _update(work: Update) -> Bound:
    rule, (height, columns) = work.rule, work.out.shape
    cells = [_with_padding(x) for x in (work.out, work.moments[0], work.moments[-1])]
    dtype, width = cells[0].dtype, ceil_div(columns, WIDTH) * WIDTH
    gradient, tall = _gradient(work, width), min(ceil_div(_CELLS_A_PIECE, width), height)
    decaying = np.zeros(width, dtype)
    decaying[:columns][work.decaying[1]] = 1
    settings = rule.momentum, 1 - rule.momentum, 1 - rule.beta_2, rule.epsilon
    kind, scalars = list(MOMENTS).index(rule.kind), np.array([0, 0, *settings], dtype)
    squares, threads = [0.0] * ceil_div(height, tall), threads_for(4 * height * width)

    def run(step: Step) -> float:
        scalars[:2] = step.rate, step.decay
        rows_of = gradient(step)

        def move(pieces: Iterable[int]) -> None:
            spare = np.empty((tall, width), dtype)
            for piece in pieces:
                rows = slice(piece * tall, (piece + 1) * tall)
                own = cells[0][rows], cells[1][rows], cells[2][rows]
                decay = decaying, work.penalised - rows.start
                squares[piece] = loops.move(kind, scalars, own, rows_of(rows, spare), *decay)

        if threads > 1:
            share(move, range(len(squares)), threads)
        else:
            move(range(len(squares)))
        return sum(squares) * step.decay / 2 if step.decay else 0.0

    return run


def _bind(work: Pass) -> Bound:
    match work:
        case Load():
            return _load(work)
        case Activate():
            return _activate(work)
        case Compare():
            return _compare(work)
        case Differentiate():
            return _differentiate(work)
        case Update():
            return _update(work)


class Trainer:
    """For passes whose only noise is dropout."""

    def __init__(self, passes: list[Pass]) -> None:
        self._dtype = passes[0].out.numpy().dtype
        # Each step loads its own batch first: there is no barrier for a load ahead to save.
        in_order = sorted(passes, key=lambda work: not (isinstance(work, Load) and work.ahead))
        self._passes = [_bind(work) for work in in_order]

    def __call__(self, schedule: Schedule) -> Tensor:
        scalars = (field.tolist() for field in (schedule.rates, schedule.decays, schedule.keys))
        steps = map(Step, schedule.rows, schedule.shares.astype(self._dtype), *scalars)
        total = 0.0
        with np.errstate(all="ignore"):  # the loss shows an overflow
            for step, count in zip(steps, schedule.counts.tolist(), strict=True):
                total += count * sum([run(step) or 0.0 for run in self._passes])
        return torch.tensor([total], dtype=torch.float64, device="cpu")
