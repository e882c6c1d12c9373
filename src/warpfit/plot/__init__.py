"""Figures of models. Each function returns a Matplotlib figure."""

from warpfit.plot._factors import factors

__all__ = ["factors"]
