"""How float32 products use the tensor cores."""

from typing import Literal

import torch

Precision = Literal["highest", "high", "fast"]

_DOT_PRECISION = {"highest": "tf32x3", "high": "bf16x3", "fast": "tf32"}


def check_precision(precision: Precision) -> None:
    if not isinstance(precision, str) or precision not in _DOT_PRECISION:
        raise ValueError(f"precision must be 'highest', 'high' or 'fast', not {precision!r}")


def dot_precision(precision: Precision, dtype: torch.dtype) -> str:
    """The `input_precision` of Triton's dot."""
    return _DOT_PRECISION[precision] if dtype == torch.float32 else "ieee"


def rounding_noise(precision: Precision, dtype: torch.dtype) -> float:
    """The relative error of a solver's products, for which "high" is the same as "highest"."""
    coarse = precision == "fast" and dtype == torch.float32
    return torch.finfo(torch.float16 if coarse else dtype).eps
