"""A small job for each kernel, whose result is compared with the reference's in float64.

`warpfit check` runs them all, and an AMD GPU runs one before a kernel's first use. The trial of
NAME is the function `try_NAME`. It returns a result in float32 if that is all its accuracy.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.dispatch import forcing
from warpfit.runtime.memory import working_on
from warpfit.trials import learning, products, solves
from warpfit.trials.draw import Draw, Trial

_CPU = torch.device("cpu")


class Outcome(NamedTuple):
    error: float  # relative to the largest cell of its result; NaN if there is no result
    failure: str = ""


def _trial_of(kernel: str) -> Trial:
    return (vars(products) | vars(solves) | vars(learning))[f"try_{kernel}"]


def _compare(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Outcome:
    if found.shape != expected.shape:
        return Outcome(math.nan, f"a result has shape {(*found.shape,)}, not {(*expected.shape,)}")
    inexact = [kind for kind in (dtype, found.dtype) if kind.is_floating_point or kind.is_complex]
    limit = max(torch.finfo(kind).eps for kind in inexact) ** 0.6 if len(inexact) == 2 else 0
    expected = expected.to(torch.promote_types(expected.dtype, torch.float64))
    error = float((found.to(expected) - expected).abs().max() / expected.abs().max())
    return Outcome(error, "" if error <= limit else f"its result is off by {error:.1e}")


def try_kernel(kernel: str, device: torch.device, dtype: torch.dtype) -> Outcome:
    """An error in building or launching the kernel is a failure too."""
    trial = _trial_of(kernel)
    with torch.no_grad(), working_on(device):
        with forcing("reference"):
            expected = trial(Draw(_CPU, dtype, for_reference=True))
        try:
            with forcing("kernel"):
                found = [part.cpu() for part in trial(Draw(device, dtype, for_reference=False))]
        except Exception as error:  # each compiler and driver has its own kinds
            return Outcome(math.nan, f"{type(error).__name__}: {' '.join(str(error).split())}")
    outcomes = [_compare(*pair, dtype) for pair in zip(found, expected, strict=True)]
    return max(outcomes, key=lambda outcome: (bool(outcome.failure), outcome.error))
