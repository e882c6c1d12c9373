"""For code that NumPy and PyTorch both run. On small arrays NumPy takes a third of the time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def library_and_views(*tensors: Tensor) -> tuple[Any, list[Any]]:
    """NumPy and arrays on the same memory, or for tensors on a GPU, PyTorch and the tensors."""
    if tensors[0].is_cpu:
        return np, [tensor.numpy() for tensor in tensors]
    return torch, [*tensors]
