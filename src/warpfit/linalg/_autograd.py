"""The jobs as autograd, `torch.func` and `torch.compile` see them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from warpfit.linalg import _derivatives
from warpfit.linalg._calls import batch_of, perform
from warpfit.ops.small_linalg.jobs import Job, results_of
from warpfit.products.dispatch import is_watched, primals_of, traces_as_op, with_mapped_axis_first
from warpfit.products.gemm import watched_product


def call(job: Job, *inputs: Tensor, check: bool = False) -> Sequence[Tensor]:
    """For tensors of one type and device."""
    if torch.compiler.is_compiling():  # which cannot trace a function that has a `jvp`
        if traces_as_op():
            return torch.ops.warpfit.linalg(job, check, inputs)
        return torch.compiler.disable(call)(job, *inputs, check=check)
    if len(inputs) == 2 and torch._C._functorch.is_legacy_batchedtensor(inputs[1]):
        # `jacobian(vectorize=True)` maps a gradient in a way that only plain products can follow.
        a, b = inputs
        identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
        return [watched_product(call(job, a, identity)[0], b, 1)]
    if is_watched(*inputs):
        return _Job.apply(job, check, *inputs)
    return perform(job, check, *inputs)


class _Job(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, check: bool, *inputs: Tensor) -> tuple[Tensor, ...]:
        return (*torch.ops.warpfit.linalg(job, check, inputs),)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Sequence[Tensor]) -> None:
        ctx.job, _, *tensors = inputs
        ctx.count = len(tensors)
        ctx.save_for_backward(*tensors, *output)
        ctx.save_for_forward(*tensors, *output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, ctx.count
        return (
            None,
            None,
            *_derivatives.gradients(call, ctx.job, saved[:count], saved[count:], grads),
        )

    @staticmethod
    def jvp(ctx: Any, _job: None, _check: None, *changes: Tensor) -> tuple[Tensor, ...]:
        with primals_of(ctx.saved_tensors) as saved:
            inputs, results = saved[: ctx.count], saved[ctx.count :]
            return (*_derivatives.tangents(call, ctx.job, inputs, results, changes),)

    @staticmethod
    def vmap(info: Any, axes: tuple, job: Job, check: bool, *inputs: Tensor) -> tuple[tuple, int]:
        pairs = [*zip(inputs, axes[2:], strict=True)]
        batch_of(
            job, *(x.shape if axis is None else x.movedim(axis, 0).shape[1:] for x, axis in pairs)
        )
        return (*call(job, *with_mapped_axis_first(inputs, axes[2:]), check=check),), 0


def _blank_results(job: Job, check: bool, inputs: Sequence[Tensor]) -> list[Tensor]:
    a, b, batch = inputs[0], inputs[-1], batch_of(job, *(x.shape for x in inputs))
    kinds = results_of(job, a.shape[-2:], b.shape[-2:], a.dtype)
    return [a.new_empty((*batch, *shape), dtype=dtype) for shape, dtype in kinds]


def _save(ctx: Any, inputs: tuple, output: Sequence[Tensor]) -> None:
    _Job.setup_context(ctx, (*inputs[:2], *inputs[2]), output)


def _backward(ctx: Any, grads: Sequence[Tensor]) -> tuple:
    return None, None, [*_Job.backward(ctx, *grads)[2:]]


_OP = "warpfit::linalg"
torch.library.define(_OP, "(str job, bool check, Tensor[] inputs) -> Tensor[]")
torch.library.impl(_OP, "default", lambda job, check, inputs: perform(job, check, *inputs))
torch.library.register_fake(_OP, _blank_results)
torch.library.register_autograd(_OP, _backward, setup_context=_save)
