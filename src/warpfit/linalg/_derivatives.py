"""Each job's derivatives, in reverse and forward mode. They run on the same kernels.

As in PyTorch, a matrix of which one triangle is read has a Hermitian gradient, and must have a
Hermitian tangent.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from warpfit.ops.small_linalg.jobs import Job
from warpfit.products.gemm import watched_product
from warpfit.runtime.cuda.graph import is_capturing

Tensors = Sequence[Tensor]
Call = Callable[..., Tensors]  # takes a job and its inputs, and can be differentiated again
_MOST_BY_MINORS = 4  # rows. Minors are exact at any rank and order, but take n⁴ numbers.


def _product(*matrices: Tensor) -> Tensor:
    return reduce(lambda a, b: watched_product(a, b, 1), matrices)


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(dim1=-2, dim2=-1)


def _hermitian(x: Tensor) -> Tensor:
    return (x + x.mH) / 2


def _half_lower(x: Tensor) -> Tensor:
    return x.tril() - torch.diag_embed(_diagonal(x)) / 2


def _over(x: Tensor, y: Tensor) -> Tensor:
    """0 / 0 is 0: equal values do no harm to a loss that their vectors have no effect on."""
    return x / torch.where((x == 0) & (y == 0), 1, y)


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """x[i, j] / (values[j] − values[i]), off the diagonal."""
    return _over(x - torch.diag_embed(_diagonal(x)), values[..., None, :] - values[..., None])


def _can_look_at(x: Tensor) -> bool:
    """Whether its values may decide a branch. They may not in a trace, a map or a CUDA graph."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or is_capturing(x.device)
    )


def _cofactors_by_minors(call: Call, a: Tensor) -> Tensor:
    numbers = torch.arange(a.shape[-1], device=a.device)
    kept = numbers[:-1] + (numbers[:-1] >= numbers[:, None])  # for each row, the others
    minors = a[..., kept[:, None, :, None], kept[None, :, None, :]]
    return call("det", minors)[0] * (1 - (numbers + numbers[:, None]) % 2 * 2)


def _cofactors(call: Call, a: Tensor, det: Tensor) -> Tensor:
    """Their conjugates. Where the determinant is 0 or out of range, an inverse cannot give them."""
    if a.shape[-1] <= _MOST_BY_MINORS:
        return _cofactors_by_minors(call, a).conj() if a.shape[-1] else a
    by_inverse = det.conj()[..., None, None] * call("inv", a)[0].mH
    is_odd = (det.isinf() | (det.abs() < torch.finfo(a.dtype).tiny))[..., None, None]
    if _can_look_at(a) and not is_odd.any():
        return by_inverse
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    u, s, vh = call("svd", torch.where(is_odd, a.detach(), identity))
    others = torch.where(identity == 1, 1, s[..., None, :]).prod(-1)
    phase = (call("det", u)[0] * call("det", vh)[0]).conj()[..., None]
    # This is 0, with a derivative of NaN. That of the constants here would be a wrong 0.
    unknown = 0 * torch.where(is_odd, a - a.detach(), 1).sqrt()
    by_svd = _product(u * (phase * others)[..., None, :], vh) + unknown
    return torch.where(is_odd, by_svd, by_inverse)


def _svd_gradient(results: Tensors, grads: Tensors) -> Tensor:
    (u, s, vh), (u_grad, s_grad, vh_grad) = results, grads
    left, right = _product(u.mH, u_grad), _product(vh, vh_grad.mH)
    left_turn, right_turn = left - left.mH, right - right.mH
    sums = s[..., None, :] + s[..., None]
    core = _over_gaps(left_turn + right_turn, s) + _over(left_turn - right_turn, sums)
    grad = _product(u, core / 2 + torch.diag_embed(s_grad), vh)
    if u.shape[-2] > u.shape[-1]:
        return grad + _product(_over(u_grad - _product(u, left), s[..., None, :]), vh)
    if vh.shape[-1] > vh.shape[-2]:
        return grad + _product(u, _over(vh_grad - _product(right.mH, vh), s[..., None]))
    return grad


def _svd_tangents(results: Tensors, change: Tensor) -> Tensors:
    u, s, vh = results
    core = _product(u.mH, change, vh.mH)
    together = _over_gaps(_hermitian(core), s)
    apart = _over((core - core.mH) / 2, s[..., None, :] + s[..., None])
    u_change, vh_change = _product(u, together + apart), _product((together - apart).mH, vh)
    if u.shape[-2] > u.shape[-1]:
        u_change = u_change + _over(_product(change, vh.mH) - _product(u, core), s[..., None, :])
    if vh.shape[-1] > vh.shape[-2]:
        vh_change = vh_change + _over(_product(u.mH, change) - _product(core, vh), s[..., None])
    return u_change, _diagonal(core).real, vh_change


def gradients(call: Call, job: Job, inputs: Tensors, results: Tensors, grads: Tensors) -> Tensors:
    """Of the inputs, given those of the results."""
    a, x, grad = inputs[0], results[0], grads[0]
    match job:
        case "solve" | "solve_positive":
            (b_grad,) = call(job, a.mH if job == "solve" else a, grad)
            a_grad = -_product(b_grad, x.mH).sum_to_size(a.shape)
            a_grad = a_grad if job == "solve" else _hermitian(a_grad)
            return a_grad, b_grad.sum_to_size(inputs[1].shape)
        case "inv":
            return [-_product(x.mH, grad, x.mH)]
        case "det":
            return [grad[..., None, None] * _cofactors(call, a, x)]
        case "slogdet":
            scale = grads[1] + 1j * (x.conj() * grad).imag if a.is_complex() else grads[1]
            return [scale[..., None, None] * call("inv", a)[0].mH]
        case "cholesky":
            (half,) = call("solve", x.mH, _half_lower(_product(x.mH, grad)))
            return [_hermitian(call("solve", x.mH, half.mH)[0])]
        case "eigh":
            v, turn = results[1], _product(results[1].mH, grads[1])
            return [_product(v, _over_gaps((turn - turn.mH) / 2, x) + torch.diag_embed(grad), v.mH)]
    return [_svd_gradient(results, grads)]


def tangents(call: Call, job: Job, inputs: Tensors, results: Tensors, changes: Tensors) -> Tensors:
    """Of the results, given those of the inputs."""
    a, x, change = inputs[0], results[0], changes[0]
    match job:
        case "solve" | "solve_positive":
            return call(job, a, changes[1] - _product(change, x))
        case "inv":
            return [-_product(x, change, x)]
        case "det":
            return [(_cofactors(call, a, x).conj() * change).sum((-2, -1))]
        case "slogdet":
            trace = _diagonal(call("solve", a, change)[0]).sum(-1)
            return 1j * trace.imag * x if a.is_complex() else torch.zeros_like(x), trace.real
        case "cholesky":
            (half,) = call("solve", x, change)
            return [_product(x, _half_lower(call("solve", x, half.mH)[0]))]
        case "eigh":
            v, core = results[1], _product(results[1].mH, change, results[1])
            return _diagonal(core).real, _product(v, _over_gaps(core, x))
    return _svd_tangents(results, change)
