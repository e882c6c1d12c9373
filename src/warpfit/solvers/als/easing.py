"""Easier fits than the one that is asked for, which lead a start towards it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from warpfit.data.operands.protocols import Operand
from warpfit.solvers.als.settings import Settings
from warpfit.solvers.als.updates import updates_for

_NOISE_BELOW_ZERO = 0.05  # of the peak: data that goes no lower counts as non-negative


def eased(operand: Operand, settings: Settings) -> Settings:
    """With no constraint but bounds: on every mode if the data is non-negative.

    That keeps components from growing while they cancel each other, which is slow to undo. A bound
    also stands in for unimodality, since it too makes a column point upwards.
    """
    (least, peak), order = operand.extremes, len(operand.shape)
    is_positive = order > 2 and -least < _NOISE_BELOW_ZERO * peak
    bounded = [m for m, update in enumerate(settings.updates) if is_positive or update.keeps_signs]
    return replace(settings, updates=updates_for(order, bounded))


def falling_from_peaks(rows: Tensor, seen: Tensor | None = None) -> Tensor:
    """The highest unimodal rows with the same peaks that are not above these where `seen`."""
    places, peaks = torch.arange(rows.shape[-1], device=rows.device), rows.argmax(-1, keepdim=True)
    rows = rows if seen is None else rows.where(seen, rows.gather(-1, peaks))
    after = rows.where(places >= peaks, math.inf).cummin(-1).values
    before = rows.where(places <= peaks, math.inf).flip(-1).cummin(-1).values.flip(-1)
    return torch.minimum(before, after)
