"""The type that a sparse product is summed in, and whether its integers stay exact."""

import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from warpfit.data.inputs.arrays import float_type, is_sparse_of, to_tensor
from warpfit.data.inputs.checks import named_dtype
from warpfit.data.inputs.sparse import CUPY
from warpfit.ops import csr, spgemm
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm.selection import Selection, check_all
from warpfit.products.inputs import common_dtype
from warpfit.products.sparse.factors import Factors
from warpfit.runtime.warning import warn

_NAMES = ("float32", "float64", "complex64", "complex128", "int64", "bool")
# A sum of ones is never rounded to zero, so float32 serves booleans.
_SUMMED_IN_FLOAT32 = (torch.float16, torch.bfloat16, torch.bool)


def result_type(factors: Factors, dtype: Any, template: Any) -> torch.dtype:
    common = common_dtype([factors.a.values, factors.b.values])
    if dtype is None:
        return common if isinstance(template, Tensor) else working_type(common)
    chosen = named_dtype(dtype, _NAMES)
    if common.is_complex and not (chosen.is_complex or chosen == torch.bool):
        raise TypeError(f"dtype={dtype!r} would drop the imaginary parts. Pass a complex type")
    if chosen == torch.int64 and is_sparse_of(template, CUPY):
        raise TypeError("CuPy has no sparse matrices of int64. Pass a as a torch or SciPy matrix")
    return chosen


def working_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _SUMMED_IN_FLOAT32 else dtype


def threshold_in(dtype: torch.dtype, threshold: Any) -> float:
    """The value of that type that others are compared with."""
    if not isinstance(threshold, Real):
        raise TypeError(f"threshold must be a real number, not {threshold!r}")
    value = int(threshold) if isinstance(threshold, Integral) else float(threshold)
    if value != value:
        raise ValueError("threshold must be a number, not NaN")
    if dtype == torch.int64:
        return math.floor(min(max(value, -(2**63)), 2**63 - 1))
    return float(torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype))


def _sizes(factors: Factors) -> Factors:
    return factors.mapped(lambda values: to_tensor(values, torch.float64, factors.device).abs())


def _may_reach(limit: float, sizes: Factors) -> bool:
    """By cheap bounds on every partial sum. Half the limit leaves room for their own rounding."""
    if float(sizes.a.values.sum()) * float(sizes.b.values.sum()) < limit / 2:
        return False
    a, b, _ = sizes.as_csr(torch.float64)
    check_all(a, b)
    row_sums = torch.segment_reduce(a.values, "sum", offsets=a.pointers)
    return float(row_sums.max()) * float(csr.ordered(b).values.max()) >= limit / 2


def check_int64(factors: Factors, budget: int | None) -> None:
    """Raise unless the values are whole, and no sum can overflow."""
    for name, x in (("a", factors.a), ("b", factors.b)):
        if float_type(x.values) is not None:
            values = to_tensor(x.values, torch.float64, factors.device)
            if len(broken := values[values.frac() != 0]):
                raise ValueError(
                    f"dtype='int64' needs whole numbers, but {name} has {float(broken[0])}. Round "
                    "it, or leave dtype out"
                )
    if not _may_reach(2.0**63, sizes := _sizes(factors)):
        return
    a, b, mask = sizes.as_csr(torch.float64)
    sums = spgemm.multiply(a, b, budget, Selection(mask, top_k=1)).values
    rounding = 1 + (len(a.columns) + len(b.columns)) * 2.0**-52
    if len(sums) and float(sums.max()) * rounding >= 2.0**63:
        raise OverflowError(
            f"the terms of an entry add up to {float(sums.max()):.3g} in size, and int64 ends at "
            "9.22e+18. Pass dtype='float64' for a rounded product"
        )


def warn_of_lost_digits(factors: Factors, c: Csr, ranking: Selection, budget: int | None) -> None:
    """If `c` is a product of integers in float64 that differs from the exact one."""
    if float_type(factors.a.values) or float_type(factors.b.values):
        return
    if not _may_reach(2.0**53, _sizes(factors)):
        return
    if len(c.values) and float(c.values.abs().max()) >= 2.0**63:
        finding = "are too large for int64, and may have lost digits. dtype float64 accepts that"
    else:
        # Sums that wrap around still end right, if the end is in range.
        a, b, mask = factors.as_csr(torch.int64)
        floor = None if ranking.threshold is None else threshold_in(torch.int64, ranking.threshold)
        exact = spgemm.multiply(a, b, budget, Selection(mask, ranking.top_k, floor))
        if csr.same_pattern(exact, c) and exact.values.equal(c.values.long()):
            return
        finding = "have lost digits, since float64 keeps 53 bits. dtype int64 keeps them exact"
    warn(f"the product's integers {finding}", RuntimeWarning)
