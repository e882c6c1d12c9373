"""Copy eight matrices between a strided stack and vectors, of which each matrix has one lane."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from torch import Tensor

from warpfit.ops.layout import Layout, lines_of
from warpfit.runtime.cpu.lanes import WIDTH, emit_prefetch
from warpfit.runtime.cpu.tracing import DOUBLES, Symbol, Trace, number_of

_PLACES = ir.IntType(32)
_CACHE_LINE, _AHEAD = 64, 4096  # bytes. The processor's own prefetching stops at each page.


class Form(NamedTuple):
    """What is compiled in of a stack. Its batch and its strides are not."""

    rows: int
    columns: int
    parts: int  # of an element: 2 if it is complex
    by_rows: bool
    unbroken: int  # 1 if its lines are, and 2 if its matrices are
    conjugated: bool
    batch_axes: int


def described(layout: Layout, start: Tensor) -> tuple[Form, tuple[np.ndarray, np.ndarray]]:
    """And a loop's argument: the real numbers; and the batch's sizes, and all the strides."""
    lines, parts, axes = lines_of(layout), 2 if start.is_complex() else 1, len(layout.shape) - 2
    unbroken = (lines.step == 1) * (1 + (lines.stride == lines.length))
    rows, columns = layout.shape[-2:]
    form = Form(rows, columns, parts, lines.are_rows, unbroken, layout.conjugated, axes)
    strides = (parts * step for step in (*layout.strides[:-2], lines.stride, lines.step))
    return form, (layout.buffer(start), np.array([*layout.shape[:-2], *strides], np.int64))


def _shuffled(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, places: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(x, y, ir.VectorType(_PLACES, len(places))([*places]))


def _transposed(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Of eight, by exchanging ever smaller blocks across the diagonal."""
    for gap in (4, 2, 1):
        low = [lane + (WIDTH - gap) * bool(lane & gap) for lane in range(WIDTH)]
        for i in (i for i in range(WIDTH) if not i & gap):
            pair = vectors[i], vectors[i + gap]
            vectors[i] = _shuffled(builder, *pair, low)
            vectors[i + gap] = _shuffled(builder, *pair, [place + gap for place in low])
    return vectors


class Stack:
    """A loop's argument, as `described` gives it."""

    def __init__(
        self, trace: Trace, form: Form, data: ir.Value, real: ir.Type, numbers: list[Symbol]
    ) -> None:
        self._trace, self._form, self._data, self._real = trace, form, data, real
        self._sizes, self._strides = numbers[: form.batch_axes], numbers[form.batch_axes :]
        self._real_bytes = 8 if real == DOUBLES.element else 4
        self._starts: list[Symbol] = []

    def seek(self, first: Symbol, stop: Symbol) -> None:
        """Go to the matrices from `first` on. Lanes past `stop` repeat the last one."""
        self._starts = []
        for lane in range(WIDTH):
            index, start = (stop > first + lane).choose(first + lane, stop - 1), 0
            for axis in reversed(range(1, self._form.batch_axes)):
                start += index % self._sizes[axis] * self._strides[axis]
                index //= self._sizes[axis]
            self._starts.append(start + index * self._strides[0])

    def _runs(self) -> Iterator[tuple[list[tuple], list[ir.Value]]]:
        """Up to eight neighbouring reals: their elements' places, and each lane's address."""
        form, trace = self._form, self._trace
        lines, length = (form.rows, form.columns)[:: 1 if form.by_rows else -1]
        joined = lines if form.unbroken == 2 and trace.unrolled else 1  # lines that are one run
        most = WIDTH // form.parts if form.unbroken else 1
        line_stride, step = self._strides[-2], form.parts if form.unbroken else self._strides[-1]
        ahead = _PLACES(_AHEAD // self._real_bytes)
        for line in trace.range(0, lines // joined):
            for first in range(0, joined * length, most):
                along = range(first, min(first + most, joined * length))
                places = [(line + k // length, k % length) for k in along]
                offsets = (start + line * line_stride + first * step for start in self._starts)
                addresses = [trace.builder.gep(self._data, [offset.code]) for offset in offsets]
                if form.unbroken and first * step * self._real_bytes % _CACHE_LINE == 0:
                    for address in addresses:
                        emit_prefetch(trace.builder, trace.builder.gep(address, [ahead]))
                yield [p if form.by_rows else p[::-1] for p in places], addresses

    def _as_vector(self, address: ir.Value, count: int) -> ir.Value:
        kind = ir.VectorType(self._real, count)
        return self._trace.builder.bitcast(address, kind.as_pointer())

    def read(self) -> Iterator[tuple[Any, Any, Any]]:
        """Each cell's row, column and value."""
        builder, parts = self._trace.builder, self._form.parts
        for places, addresses in self._runs():
            count = parts * len(places)
            runs = [builder.load(self._as_vector(at, count), align=1) for at in addresses]
            padded = [min(lane, count) for lane in range(WIDTH)]
            vectors = [_shuffled(builder, run, run.type(ir.Undefined), padded) for run in runs]
            reals = [
                Symbol(builder, builder.fpext(x, DOUBLES)) for x in _transposed(builder, vectors)
            ]
            for k, (row, column) in enumerate(places):
                value = number_of(reals[k * parts : (k + 1) * parts])
                yield row, column, value.conjugate() if self._form.conjugated else value

    def write(self, value_at: Any) -> None:
        """From a function of the row and the column."""
        builder, kind = self._trace.builder, ir.VectorType(self._real, WIDTH)
        for places, addresses in self._runs():
            reals = [part.code for place in places for part in value_at(*place).parts()]
            vectors = [builder.fptrunc(x, kind) for x in reals]
            runs = _transposed(builder, vectors + [kind(ir.Undefined)] * (WIDTH - len(reals)))
            for run, address in zip(runs, addresses, strict=True):
                piece = _shuffled(builder, run, run, range(len(reals)))
                builder.store(piece, self._as_vector(address, len(reals)), align=1)
