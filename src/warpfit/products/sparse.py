"""Products of two sparse matrices."""

from typing import Any

import torch

from warpfit.data.inputs.sparse import Stored, as_sparse, sparse_like, to_csr
from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import multiply
from warpfit.ops.spgemm.plan import Plan
from warpfit.products.inputs import common_device, common_dtype
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import parse_budget, working_on

_HALVES = (torch.float16, torch.bfloat16)


def _stored(a: Any, b: Any) -> tuple[Stored, Stored]:
    x = as_sparse(a, "a")
    y = x if b is a else as_sparse(b, "b")
    if x.shape[1] != y.shape[0]:
        raise ValueError(
            f"a has {x.shape[1]} columns, but b has {y.shape[0]} rows: the shapes {x.shape} and "
            f"{y.shape} cannot be multiplied"
        )
    if max(x.shape) >= 2**31:
        raise ValueError(f"a must have fewer than 2**31 rows and columns, but has shape {x.shape}")
    return x, y


def _device(requested: str | torch.device | None, x: Stored, y: Stored) -> torch.device:
    if requested is not None and requested != "auto":
        return choose_device(requested)
    home = common_device([x.values, y.values])
    placed = isinstance(x.values, torch.Tensor) or isinstance(y.values, torch.Tensor)
    return home if requested is None else choose_device("auto", home if placed else None)


def _operands(x: Stored, y: Stored, device: torch.device) -> tuple[Csr, Csr, torch.dtype]:
    """Both as CSR of one type, and the type of their product."""
    dtype = common_dtype([x.values, y.values])
    working = torch.float32 if dtype in _HALVES else dtype
    index = torch.promote_types(x.index_type, y.index_type)
    a = to_csr(x, "a", working, index, device)
    b = a if y is x else to_csr(y, "b", working, index, device)
    if a.pointers.dtype != b.pointers.dtype:  # one had more entries than its indices could count
        a, b = a.indexed_by(torch.int64), b.indexed_by(torch.int64)
    return a, b, dtype


def _result(c: Csr, dtype: torch.dtype, template: Any) -> Any:
    if dtype in _HALVES and isinstance(template, torch.Tensor):
        c = c._replace(values=c.values.to(dtype))
    return sparse_like(c, template)


def spgemm(
    a: Any,
    b: Any,
    *,
    device: str | torch.device | None = None,
    max_memory: float | str | None = None,
) -> Any:
    """The product `a @ b` of two SciPy, torch or CuPy sparse matrices, in any format.

    The result is CSR of the same library as `a`, on its device, with sorted columns. Entries that
    cancel stay as stored zeros.

    Args:
        device: Where to compute. By default where the inputs are; "cuda" sends SciPy input to the
            GPU, and "auto" does so if there is one.
        max_memory: The most workspace, as bytes or a size such as "1GB". The result and converted
            copies of the inputs are not counted.
    """
    budget = parse_budget(max_memory)
    x, y = _stored(a, b)
    chosen = _device(device, x, y)
    with working_on(chosen):
        left, right, dtype = _operands(x, y, chosen)
        return _result(multiply(left, right, budget), dtype, a)


class SpGEMMPlan:
    """The pattern of `a @ b`, kept for matrices that differ from them only in their values.

    `plan(a2, b2)` returns what `spgemm(a2, b2)` would, sooner, and raises `ValueError` for other
    patterns. `device` is as in `spgemm`, and holds for every call.
    """

    def __init__(self, a: Any, b: Any, *, device: str | torch.device | None = None) -> None:
        x, y = _stored(a, b)
        self._device = _device(device, x, y)
        with working_on(self._device):
            self._plan = Plan(*_operands(x, y, self._device)[:2])

    def __call__(self, a: Any, b: Any) -> Any:
        x, y = _stored(a, b)
        with working_on(self._device):
            left, right, dtype = _operands(x, y, self._device)
            return _result(self._plan(left, right), dtype, a)
