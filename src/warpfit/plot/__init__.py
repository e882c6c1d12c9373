"""Figures of models. Each function returns a Matplotlib figure."""

from warpfit.plot._diagnostics import consensus, convergence, rank_choice
from warpfit.plot._factors import factors
from warpfit.plot._u_matrix import u_matrix

__all__ = ["consensus", "convergence", "factors", "rank_choice", "u_matrix"]
