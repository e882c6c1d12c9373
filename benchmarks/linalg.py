"""`wf.linalg` beside PyTorch and NumPy, and a Kalman step that is built from it."""

import runpy
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from statistics import geometric_mean, mean, median
from unittest.mock import patch

import numpy as np
import torch

import warpfit as wf
from benchmarks.measure import Row, bytes_per_ms, call_ms, checked, distance, graphed, timed

BYTES, CPU_BYTES = 128 << 20, 16 << 20
SOLVES, SPECTRA = ("solve", "inv", "cholesky", "det"), ("eigh", "svd")
# PyTorch's quickest forms, which check nothing.
PYTORCH = {
    "solve": torch.linalg.solve_ex,
    "inv": torch.linalg.inv_ex,
    "cholesky": torch.linalg.cholesky_ex,
    "det": torch.linalg.det,
    "eigh": torch.linalg.eigh,
    "svd": partial(torch.linalg.svd, full_matrices=False),
}
MOST_FOR_CUSOLVER = 30_000  # matrices of an eigenproblem, where it refuses more


def inputs_of(job, n, dtype, device, size):
    torch.manual_seed(n)
    a = torch.randn(size // (dtype.itemsize * n * n), n, n, dtype=dtype, device=device)
    if job in ("cholesky", "eigh"):
        a = a + a.mT
        a.diagonal(0, 1, 2).add_(8 * n**0.5 + 8 if job == "cholesky" else 0)
    return (a, torch.randn_like(a[..., :1]).contiguous()) if job == "solve" else (a,)


def error_of(job, inputs, result):
    """On a sample that includes the last matrix. It is the backward error, except for `det`."""

    def sample(x):
        return x[(len(x) - 1) % 97 :: 97].cpu().double()

    a, *b = map(sample, inputs)
    x, *more = map(sample, result if job in SPECTRA else [result])
    norm = torch.linalg.matrix_norm
    if job in ("solve", "inv"):
        sides = b[0] if b else torch.eye(a.shape[-1])
        return float((norm(a @ x - sides) / (norm(a) * norm(x))).max())
    if job == "det":
        return float(((x / a.det() - 1).abs() / torch.linalg.cond(a)).max())
    if job == "cholesky":
        return distance(x @ x.mT, a)
    left, values, right = (x, *more) if job == "svd" else (more[0], x, more[0].mT)
    return distance(left * values[:, None] @ right, a)


def pytorch_ms(job, inputs):
    if job in SOLVES:
        return call_ms(partial(PYTORCH[job], *inputs), 3)
    (a,), some = inputs, inputs[0][:MOST_FOR_CUSOLVER]
    in_parts = call_ms(partial(PYTORCH[job], some), 1) * len(a) / len(some)
    try:
        return min(in_parts, timed(partial(PYTORCH[job], a))[0])
    except RuntimeError:
        return in_parts


def on_gpu(job, n, dtype):
    inputs = inputs_of(job, n, dtype, "cuda", BYTES)
    ours = partial(getattr(wf.linalg, job), *inputs)
    result = ours(check=False)
    moved = sum(x.nbytes for x in (*inputs, *(result if job in SPECTRA else [result])))
    return {
        "ms": call_ms(partial(ours, check=False), 3, calls=20 if job in SOLVES else 2),
        "one checked call": call_ms(ours, 5 if job in SOLVES else 1),
        "PyTorch": pytorch_ms(job, inputs),
        "floor": moved / bytes_per_ms(),
        "error": checked(error_of(job, inputs, result), 20 * torch.finfo(dtype).eps),
    }


def on_cpu(job, n, dtype):
    inputs = inputs_of(job, n, dtype, "cpu", CPU_BYTES // (4 if job in SPECTRA else 1))
    options = {"full_matrices": False} if job == "svd" else {}
    calls = {
        "ms": partial(getattr(wf.linalg, job), *(x.numpy() for x in inputs)),
        "PyTorch": partial(PYTORCH[job], *inputs),
        "NumPy": partial(getattr(np.linalg, job), *(x.numpy() for x in inputs), **options),
    }
    error = error_of(job, inputs, getattr(wf.linalg, job)(*inputs))
    # In rounds: a virtual machine's first use of fresh memory would slow whoever goes first.
    rounds = [[timed(call)[0] for call in calls.values()] for _ in range(11)]
    figures = dict(zip(calls, map(median, zip(*rounds, strict=True)), strict=True))
    return figures | {"error": checked(error, 20 * torch.finfo(dtype).eps)}


def group(measure, jobs, sizes, dtype):
    cases = {f"{job} {n}": measure(job, n, dtype) for job in jobs for n in sizes}
    peers = [peer for peer in ("PyTorch", "NumPy") if peer in next(iter(cases.values()))]
    means = {key: geometric_mean(case[key] for case in cases.values()) for key in ("ms", *peers)}
    ratios = {name: min(map(case.get, peers)) / case["ms"] for name, case in cases.items()}
    note = f"least ratio {min(ratios.values()):.2f} ({min(ratios, key=ratios.get)})"
    if measure is on_gpu:
        note += f"; bandwidth mean {mean(c['floor'] / c['ms'] for c in cases.values()):.0%}"
    title = f"{', '.join(jobs)}, n from {sizes[0]} to {sizes[-1]}, {str(dtype)[6:]}"
    error = max(case["error"] for case in cases.values())
    return Row(title, means.pop("ms"), means, None, error, note, cases=cases)


def kalman(count):
    """The example's step. On a GPU, ours is replayed as a graph too."""
    path = Path(__file__).parents[1] / "examples/kalman.py"
    with patch.object(sys, "argv", [path.name, str(count), "2"]), redirect_stdout(StringIO()):
        names = runpy.run_path(str(path))
    state = names["start"], names["uncertainty"], names["readings"][0]
    steps = {name: partial(names["step"], *state, *way) for name, way in names["WAYS"].items()}
    ours, *peers = (step()[1] for step in steps.values())
    error = checked(max(distance(ours, theirs) for theirs in peers), 1e-4)
    times = {name: call_ms(step, calls=3) for name, step in steps.items()}
    cases = {"eager": dict(times)}
    if ours.is_cuda:
        cases["in a graph"] = {"warpfit": call_ms(graphed(steps["warpfit"]), calls=3)}
    title = f"a Kalman step of {count:,} filters, 6 states and 3 readings, {ours.device.type}"
    return Row(title, times.pop("warpfit"), times, None, error, cases=cases)


_GROUPS = {
    "small": (SOLVES, range(2, 7)),
    "middle": (SOLVES, range(7, 17)),
    "large": (SOLVES, range(17, 33)),
    "spectra": (SPECTRA, range(2, 17)),
    "spectra-32": (SPECTRA, [32]),
}
_TYPES = {"": torch.float32, "-float64": torch.float64}
GPU_WORKLOADS = {
    f"linalg-{name}{suffix}": partial(group, on_gpu, *cases, dtype)
    for suffix, dtype in _TYPES.items()
    for name, cases in _GROUPS.items()
} | {"kalman": partial(kalman, 1_000_000), "kalman-50000": partial(kalman, 50_000)}
CPU_WORKLOADS = {
    f"linalg-cpu-{name}{suffix}": partial(group, on_cpu, SOLVES + SPECTRA, sizes, dtype)
    for suffix, dtype in _TYPES.items()
    for name, sizes in {"small": range(2, 9), "large": (16, 32)}.items()
}
if not torch.cuda.is_available():
    CPU_WORKLOADS["kalman-cpu"] = partial(kalman, 50_000)
