"""Numbers that are as good as random, made on any device with the same bits."""

import torch
from torch import Tensor

_MIXERS = 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85  # odd, so each product is a permutation


def hashed_rows(count: int, size: int, device: torch.device) -> Tensor:
    """In float64, with a length of about 1."""
    bits = torch.arange(1, count * size + 1, device=device).mul_(_MIXERS[0])
    bits = bits.bitwise_xor_(bits >> 29).mul_(_MIXERS[1])
    return bits.double().mul_(2.0**-63 * (3 / size) ** 0.5).view(count, size)
