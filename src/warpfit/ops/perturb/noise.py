"""Gaussian noise that is never stored: a draw is a hash of the step, the pair and the place."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# MurmurHash3's finaliser, and the golden ratio, as signed 32-bit numbers.
_FIRST, _SECOND, _GOLDEN = (n - 2**32 for n in (0x85EBCA6B, 0xC2B2AE35, 0x9E3779B9))


class Noise(NamedTuple):
    """Member (0, i) of a population gets `+ sigma * z[i]`, and member (1, i) the opposite."""

    key: Tensor  # one int32
    sigma: Tensor  # a scalar, or one for each place
    pairs: range
    start: int = 0  # the place of the first cell

    def at(self, start: int) -> "Noise":
        return Noise(self.key, self.sigma, self.pairs, start)


def _mixed(bits: Tensor) -> Tensor:
    bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF)).mul_(_FIRST)
    bits.bitwise_xor_((bits >> 13).bitwise_and_(0x7FFFF)).mul_(_SECOND)
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF))


def draws(noise: Noise, cells: int) -> Tensor:
    """The z of each pair, in float32: Box and Muller's transform of a hash's two halves."""
    pairs, places = (
        torch.arange(first, first + count, device=noise.key.device).int()
        for first, count in [(noise.pairs.start, len(noise.pairs)), (noise.start, cells)]
    )
    bits = _mixed(_mixed(_mixed(noise.key.clone()) + pairs)[:, None] + places.mul_(_GOLDEN))
    angle = (bits & 0xFFFF).float().mul_(math.tau / 2**16).sub_(math.pi)
    uniform = bits.bitwise_right_shift_(16).bitwise_and_(0xFFFF).float().add_(0.5).div_(2**16)
    return uniform.log_().mul_(-2).sqrt_().mul_(angle.cos_())
