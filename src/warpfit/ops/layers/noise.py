"""The random numbers of pass.cuh on the host, so that every device draws the same ones."""

import math

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.layers.passes import Noise

# MurmurHash3's finaliser: shift and xor, then multiply.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
_GOLDEN = 0x9E3779B9


def _mixed(bits: np.ndarray) -> np.ndarray:
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= np.uint32(factor)
    return bits


def uniform(shape: tuple[int, ...], key: int, stream: int) -> np.ndarray:
    """From 0 to 1, in float32, which holds them exactly."""
    bits = np.arange(math.prod(shape), dtype=np.uint32) * np.uint32(_GOLDEN)
    bits += _mixed(np.array([(key + stream) % 2**32], np.uint32))
    draws = (_mixed(bits) >> 9).view(np.int32).astype(np.float32)
    draws += 0.5
    draws *= 2.0**-23
    return draws.reshape(shape)


def with_noise(values: Tensor, noise: Noise, key: int) -> Tensor:
    if noise.kind == "none":
        return values
    draws = torch.from_numpy(uniform(values.shape, key, noise.stream)).to(values)
    if noise.kind == "drop":
        return draws.ge_(noise.level).mul_(values).mul_(noise.gain)
    if noise.kind == "bernoulli":
        return draws.lt_(values)
    return values.add(torch.erfinv(2 * draws - 1), alpha=noise.level * 2**0.5)
