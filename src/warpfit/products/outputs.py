"""Check that the user's array can take a product's result."""

from types import SimpleNamespace

import numpy as np
from torch import Tensor

from warpfit.ops.layout import Layout


def check_no_self_overlap(layout: Layout, name: str, remedy: str = "Pass a copy") -> None:
    """Refuse a layout unless each axis steps over all that the faster ones cover."""
    covered = 0
    for stride, size in sorted(zip(layout.strides, layout.shape, strict=True)):
        if size > 1 and stride <= covered and 0 not in layout.shape:
            raise ValueError(f"entries of {name} share memory, so they cannot be written. {remedy}")
        covered += (size - 1) * stride


def _addresses(start: Tensor, layout: Layout) -> np.ndarray:
    """An array at the same addresses, for NumPy to reason about. It must never be read."""
    interface = {
        "version": 3,
        "data": (start.data_ptr(), True),
        "typestr": f"|V{start.itemsize}",
        "shape": tuple(layout.shape),
        "strides": tuple(stride * start.itemsize for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class OverlapCheck:
    """Refuses an output that overlaps an input. Interleaved views of one buffer are fine."""

    def __init__(self, itemsize: int, name: str, output: Layout, **inputs: Layout) -> None:
        self._name, self._output = name, output
        # For each input, the distances from the output's address at which their spans meet.
        self._inputs = [
            (place, range(1 - itemsize * layout.span, itemsize * output.span), key, layout)
            for place, (key, layout) in enumerate(inputs.items())
            if layout.span and output.span
        ]

    def check(self, output: Tensor, *inputs: Tensor | None) -> None:
        start = output.data_ptr()
        for place, near, name, layout in self._inputs:
            x = inputs[place]
            if (
                x is not None
                and x.data_ptr() - start in near
                and np.shares_memory(_addresses(output, self._output), _addresses(x, layout))
            ):
                raise ValueError(f"{self._name} overlaps {name} in memory. Pass a copy of {name}")


def checked_copy(result: Tensor, out: Tensor | None) -> Tensor:
    """`out.copy_(result)` for traced calls, without its silent broadcasting and casting."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"out must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out has type {out.dtype}, but the result has type {result.dtype}")
    return out.copy_(result)
