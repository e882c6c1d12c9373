"""The workloads of CP and its products."""

import subprocess
import sys
from functools import partial
from statistics import median

import torch

import warpfit as wf
from benchmarks import peers
from benchmarks.measure import (
    Row,
    call_ms,
    checked,
    distance,
    graphed,
    peak_bytes,
    read_ms,
    sweep_ms,
    timed,
)


def planted(shape, rank, dtype=torch.float32, device="cuda", seed=0):
    """Gaussian factors, plus Gaussian noise of a tenth of their tensor's norm."""
    torch.manual_seed(seed)
    first, *others = (torch.randn(size, rank, dtype=dtype, device=device) for size in shape)
    x = (first @ peers.khatri_rao(others).T).view(shape)
    return x.add_(torch.randn_like(x), alpha=0.1 * float(x.std()))


def true_error(x, model):
    weights, first, *others = (
        torch.as_tensor(p).to(x.device).double() for p in (model[0], *model[1])
    )
    rest = peers.khatri_rao(others)
    squares, step = x.new_zeros(2, dtype=torch.float64), max(2**25 // len(rest), 1)
    for slab, rows in zip(x.flatten(1).split(step), (first * weights).split(step), strict=True):
        squares += torch.stack(
            [(slab - rows @ rest.T).square().sum(), slab.double().square().sum()]
        )
    return float(squares[0] / squares[1]) ** 0.5


def describe(x, rank):
    sizes = f"{x.shape[0]}^{x.ndim}" if len(set(x.shape)) == 1 else "x".join(map(str, x.shape))
    return f"{sizes} rank {rank}" + ", float64" * (x.dtype == torch.float64)


def sweep(shape, rank, n_init=1, dtype=torch.float32, device="cuda"):
    x = planted(shape, rank, dtype, device)
    small = x.numel() < 10**7
    is_quick = x.is_cuda and (x.nbytes < 1e9 or max(shape) > 10**5)  # beside its start

    def fit(sweeps):
        return wf.cp(x, rank, init="random", n_init=n_init, max_iter=sweeps, tol=0, random_state=1)

    short, long = (60, 660) if small else (12, 312 if is_quick else 72)
    model = fit(long)
    error = checked(abs(model.rel_error - true_error(x, model)), 1e-6)
    if n_init == 1:  # the history comes from the sweeps' own products, so it is wrong if they are
        error = max(error, checked(abs(model.history[0] - true_error(x, fit(1))), 1e-5))
    ours = sweep_ms(fit, short, long)
    careful = peers.torch_sweep(x, rank)
    others = {
        "TensorLy": sweep_ms(partial(peers.tensorly_sweeps, x, rank), 2, 42 if small else 8, 3),
        "PyTorch": call_ms(careful, calls=5),
    }
    if small and x.is_cuda:
        others["PyTorch graph"] = call_ms(graphed(careful), calls=100)
    note = f"whole call of {long} sweeps {call_ms(lambda: fit(long), 1):.1f} ms"
    if x.is_cuda:
        peak, _ = peak_bytes(lambda: wf.cp(x, rank, n_init=n_init, max_iter=12, tol=0))
        note += f"; extra memory {peak / x.nbytes:.1%}"
    name = f"sweep, {describe(x, rank)}" + f", {n_init} restarts" * (n_init > 1)
    floor = 2 * read_ms(x) if x.is_cuda else None
    peers_ms = {peer: n_init * ms for peer, ms in others.items()}
    return Row(name + ", CPU" * (not x.is_cuda), ours, peers_ms, floor, error, note)


def whole_call(shape, rank):
    ours, theirs = [], []
    for seed in (0, 0, 1, 2, 3, 4):  # the first is the warm-up
        x = planted(shape, rank, seed=seed)
        array = x.cpu().numpy()
        ms, model = timed(partial(wf.cp, array, rank, random_state=seed))
        ours.append((ms, true_error(x, model), model.rel_error))
        ms, model = timed(partial(peers.tensorly_default, array, rank, seed))
        theirs.append((ms, true_error(x, model)))
    error = checked(max(abs(true - reported) for _, true, reported in ours), 1e-6)
    (our_ms, our_errors, _), (their_ms, their_errors) = (
        zip(*ours[1:], strict=True),
        zip(*theirs[1:], strict=True),
    )
    note = "; ".join(
        f"{who} error median {median(errors):.4f}, worst {max(errors):.4f}"
        for who, errors in (("our", our_errors), ("TensorLy's", their_errors))
    )
    name = f"default call from NumPy, {describe(x, rank)}"
    return Row(name, median(our_ms), {"TensorLy": median(their_ms)}, None, error, note)


def mttkrp(shape, rank):
    """The mean over the three modes."""
    x = torch.randn(shape, device="cuda")
    factors = peers.random_factors(x, rank)
    wide = x.double(), [factor.double() for factor in factors]
    errors = []
    for mode in range(3):
        expected = peers.torch_mttkrp(*wide, mode)
        errors.append(distance(wf.mttkrp(x, factors, mode), expected))
    ours, theirs = (
        call_ms(lambda product=product: [product(x, factors, mode) for mode in range(3)], calls=3)
        / 3
        for product in (wf.mttkrp, peers.torch_mttkrp)
    )
    name = f"wf.mttkrp, {describe(x, rank)}"
    return Row(name, ours, {"PyTorch": theirs}, read_ms(x), checked(max(errors), 2e-6))


_FIRST_FIT = """
import time, numpy
from warpfit import cp
x = numpy.random.default_rng(0).random((30, 40, 50), dtype="float32")
began = time.perf_counter()
cp(x, 3, max_iter=60, tol=0, device="cuda")
print(1000 * (time.perf_counter() - began))
"""


def first_fit():
    command = [sys.executable, "-W", "ignore", "-c", _FIRST_FIT]
    _, warm = (float(subprocess.check_output(command)) for _ in range(2))
    return Row("first small fit in a new process, warm disk cache", warm)


GPU_WORKLOADS = {
    "cp-1000-r8": partial(sweep, (1000,) * 3, 8),
    "cp-1000-r32": partial(sweep, (1000,) * 3, 32),
    "cp-160x4-r16": partial(sweep, (160,) * 4, 16),
    "cp-1200-r120": partial(sweep, (1200,) * 3, 120),
    "cp-500-r32": partial(sweep, (500,) * 3, 32),
    "cp-100-r10": partial(sweep, (100,) * 3, 10),
    "cp-restarts": partial(sweep, (1000,) * 3, 8, n_init=16),
    "cp-float64": partial(sweep, (800,) * 3, 32, dtype=torch.float64),
    "cp-odd": partial(sweep, (701, 999, 1103), 21),
    "cp-flat": partial(sweep, (20_000, 49, 503), 12),
    "cp-600-r128": partial(sweep, (600,) * 3, 128),
    "cp-600-r129": partial(sweep, (600,) * 3, 129),
    "cp-600-r500": partial(sweep, (600,) * 3, 500),
    "cp-long-first": partial(sweep, (10**6, 30, 30), 32),
    "cp-long-middle": partial(sweep, (30, 10**6, 30), 32),
    "cp-call": partial(whole_call, (500,) * 3, 32),
    "cp-first-fit": first_fit,
    "mttkrp": partial(mttkrp, (1000,) * 3, 32),
}
CPU_WORKLOADS = {
    "cp-cpu": partial(sweep, (300,) * 3, 16, device="cpu"),
    "cp-cpu-tiny": partial(sweep, (52, 27, 7), 5, device="cpu"),
}
