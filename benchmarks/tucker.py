"""The workloads of Tucker."""

from functools import partial
from statistics import median

import numpy as np
import tensorly as tl
import torch
from tensorly.datasets import load_indian_pines
from tensorly.decomposition import tucker as tensorly_tucker
from tensorly.tenalg import multi_mode_dot

import warpfit as wf
from benchmarks.cp import describe
from benchmarks.measure import Row, call_ms, checked, read_ms, sweep_ms, timed


def planted(shape, rank):
    """A Gaussian core and factors, plus Gaussian noise of a tenth of their tensor's norm."""
    torch.manual_seed(0)
    x = torch.randn([rank] * len(shape), device="cuda")
    for size in shape:
        x = torch.tensordot(x, torch.randn(rank, size, device="cuda"), ([0], [0]))
    return x.add_(torch.randn_like(x), alpha=0.1 * float(x.std()))


def true_error(x, model):
    x = torch.as_tensor(x)
    core, first, *others = (torch.as_tensor(p).to(x.device).double() for p in (model[0], *model[1]))
    with tl.backend_context("pytorch"):
        rest = multi_mode_dot(core, others, range(1, x.ndim)).flatten(1)
    squares = rest.new_zeros(2)
    for slab, rows in zip(x.split(16), first.split(16), strict=True):
        slab = slab.flatten(1).double()
        squares += torch.stack([(slab - rows @ rest).square().sum(), slab.square().sum()])
    return float(squares[0] / squares[1]) ** 0.5


def by_tensorly(x, ranks, **options):
    with tl.backend_context("pytorch" if isinstance(x, torch.Tensor) else "numpy"):
        return tensorly_tucker(x, ranks, **options)


# Its default SVD is refused by cuSOLVER on very wide unfoldings, so it also gets these.
VARIANTS = {
    "TensorLy": {},
    "TensorLy, randomized_svd": {"svd": "randomized_svd", "random_state": 0},
    "TensorLy, random start": {"init": "random", "random_state": 0},
}


def sweep(shape, rank):
    x = planted(shape, rank)

    def fit(sweeps):
        return wf.tucker(x, rank, init="random", max_iter=sweeps, tol=0, random_state=1)

    def theirs(sweeps):
        return by_tensorly(x, model.rank, init=tuple(model), n_iter_max=sweeps, tol=0)

    model = fit(12)
    error = checked(abs(model.rel_error - true_error(x, model)), 1e-6)
    name, note = f"Tucker sweep, {describe(x, rank)}", f"relative error {model.rel_error:.4f}"
    peers_ms = {"TensorLy": sweep_ms(theirs, 1, 3, 1)}
    return Row(name, sweep_ms(fit, 12, 72, 3), peers_ms, 2 * read_ms(x), error, note)


def whole_call(name, x, ranks, repeats, variants):
    """With the default stopping on both sides. Our error must be no higher."""
    fit = partial(wf.tucker, x, ranks, device=str(x.device))
    model, peers_ms = fit(), {}
    notes = [f"error {model.rel_error:.6f} in {model.n_iter} sweeps"]
    for peer in variants:
        call = partial(by_tensorly, x, ranks, **VARIANTS[peer])
        try:
            their_error = true_error(x, call())
        except (torch.linalg.LinAlgError, torch.OutOfMemoryError) as error:
            notes.append(f"{peer} fails ({type(error).__name__})")
            continue
        checked(model.rel_error - their_error, 1e-7)
        peers_ms[peer] = median(timed(call)[0] for _ in range(repeats))
        notes.append(f"{peer} {their_error:.6f}")
    error = checked(abs(model.rel_error - true_error(x, model)), 1e-6)
    ours = call_ms(fit, 4 * repeats + 1)
    return Row(f"Tucker call, {name}", ours, peers_ms, None, error, "; ".join(notes))


def planted_call(shape, rank):
    x = planted(shape, rank)
    return whole_call(
        describe(x, rank), x, [rank] * x.ndim, 7 if x.numel() < 10**7 else 1, VARIANTS
    )


def indian_pines():
    x = np.ascontiguousarray(load_indian_pines().tensor, float)
    return whole_call("Indian Pines (20, 20, 10), CPU", x, [20, 20, 10], 3, ["TensorLy"])


GPU_WORKLOADS = {
    "tucker-1000-r32": partial(sweep, (1000,) * 3, 32),
    "tucker-160x4-r16": partial(sweep, (160,) * 4, 16),
    "tucker-call-100": partial(planted_call, (100,) * 3, 10),
    "tucker-call-500": partial(planted_call, (500,) * 3, 32),
    "tucker-call-1000": partial(planted_call, (1000,) * 3, 32),
    "tucker-call-160x4": partial(planted_call, (160,) * 4, 16),
}
CPU_WORKLOADS = {"tucker-cpu": indian_pines}
