"""Shifted Cholesky QR, for more rows than Householder's kernel holds. It is nearly all products."""

import torch
from torch import Tensor

from warpfit.ops.gauss_jordan import inverse_root
from warpfit.ops.hashed import hashed_rows

_JITTER = 1e-14  # makes dependent rows independent, and bounds the condition number
_SHIFT = 1e-14  # for each row. It outweighs the rounding of the Gram matrix
_SHIFTED_ROUNDS = 3  # each takes a factor of about 1e5 off the condition number


def orthonormalise(rows: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=1e-150)
    count, size = rows.shape
    basis = hashed_rows(count, size, rows.device).mul_(_JITTER).addcdiv_(rows, lengths)
    shift = rows.new_full((1,), _SHIFT * count)
    for turn in range(_SHIFTED_ROUNDS + 1):
        if turn == _SHIFTED_ROUNDS:
            shift.zero_()
        basis = inverse_root((basis @ basis.T)[None], shift)[0] @ basis
    return basis
