"""Which values a solver's data may have, and the unit that it is held in."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

USE_LESS = "Use less data, another device or dtype='float32'"


def exponent_for(peak: float, dtype: torch.dtype) -> int:
    """The power of two to divide by, so that sums of squares stay in range."""
    safe = torch.finfo(dtype).max ** 0.3
    return math.frexp(peak)[1] if peak > safe or 0 < peak < 1 / safe else 0


@dataclass(frozen=True)
class ValueChecks:
    name: str  # the argument's
    signed: bool
    dtype: torch.dtype
    # If float64 is narrowed to `dtype`: whether any observed cell was not zero before.
    had_values: Callable[[], bool] | None

    def exponent(self, peak: float) -> int:
        if self.had_values and peak < 1e-31 and (peak > 0 or self.had_values()):
            raise ValueError(
                f"the values of {self.name} are too small for float32. Scale them, or use float64"
            )
        return exponent_for(peak, self.dtype)

    def exponent_once_standard(self, peak: float) -> int:
        if peak > torch.finfo(self.dtype).max:
            raise ValueError(f"{self.name} overflows once it is centred and scaled")
        return exponent_for(peak, self.dtype)

    def infinite_at(self, place: list[int]) -> ValueError:
        kind = str(self.dtype).removeprefix("torch.")
        return ValueError(
            f"{self.name} has infinity, or a value too large for {kind}, at {place}. Replace or "
            "rescale it"
        )

    def negative_at(self, place: list[int], value: float) -> ValueError:
        return ValueError(  # scikit-learn's checks look for the first words
            f"Negative values in data: {self.name} has {value:.6g} at {place}, but must not be "
            "negative. Use values that are not centred, or clip them at 0"
        )
