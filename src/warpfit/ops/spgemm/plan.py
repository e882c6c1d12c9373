"""A product whose symbolic work is kept, for new values on the same patterns."""

from collections.abc import Callable
from functools import partial

from warpfit.ops import csr, spgemm
from warpfit.ops.csr import Csr
from warpfit.ops.dispatch import runs_loops


def _ordered(x: Csr, name: str) -> Csr:
    csr.check(x, name)
    return csr.ordered(x)


def _afresh(own_a: Csr, own_b: Csr, a: Csr, b: Csr) -> Csr | None:
    same = csr.same_pattern(a, own_a) and csr.same_pattern(b, own_b)
    return spgemm.multiply(a, b) if same else None


def _numeric_pass(a: Csr, b: Csr, c: Csr) -> Callable[[Csr, Csr], Csr | None]:
    if not (spgemm.is_empty(a, b) or spgemm.is_wide(b)):
        if (spec := spgemm.spec_for(a)) is not None:
            from warpfit.ops.spgemm import gpu

            if not gpu.lies_in_few_rows(a, b, c, spec):
                return gpu.NumericPass(a, b, c, spec)
        elif runs_loops(a.values.device):
            from warpfit.ops.spgemm import cpu

            return cpu.NumericPass(a, b, c)

    return partial(_afresh, a, b)


class Plan:
    def __init__(self, a: Csr, b: Csr) -> None:
        a, b = _ordered(a, "a"), _ordered(b, "b")
        c = spgemm.multiply(a, b)
        self._a = csr.own_pattern(a)
        self._b = self._a if csr.same_pattern(a, b) else csr.own_pattern(b)
        self._repeat = _numeric_pass(self._a, self._b, c._replace(values=self._a.values))

    def __call__(self, a: Csr, b: Csr) -> Csr:
        own_a, own_b = self._a, self._b
        alike = csr.same_sizes(a, own_a) and csr.same_sizes(b, own_b)
        if alike and (c := self._repeat(a, b)) is not None:
            return c
        # The same patterns may be stored in another order, or with other indices.
        a, b = _ordered(a, "a"), _ordered(b, "b")
        a, b = a.indexed_by(own_a.pointers.dtype), b.indexed_by(own_a.pointers.dtype)
        for x, own, name in ((a, own_a, "a"), (b, own_b, "b")):
            if not csr.same_pattern(x, own):
                raise ValueError(
                    f"{name} has another pattern than the plan's: {_difference(x, own)}. Make a "
                    "new plan, or keep every place stored, in CSR, even where its value is zero"
                )
        c = self._repeat(a, b)
        assert c is not None
        return c


def _difference(x: Csr, own: Csr) -> str:
    if x.shape != own.shape:
        return f"its shape is {x.shape}, not {own.shape}"
    if len(x.columns) != len(own.columns):
        return f"it has {len(x.columns):,} entries, not {len(own.columns):,}"
    return "its entries are in other places"
