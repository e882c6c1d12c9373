"""The workloads of the sparse product: A·A in float64, as a whole call."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

import torch

import warpfit as wf
from benchmarks.matrices import GENERATED, LARGEST, REAL
from benchmarks.measure import Row, bytes_per_ms, call_ms, checked, distance, in_turn, peak_bytes
from benchmarks.spgemm_ablations import EDITS, without
from warpfit.ops import spgemm
from warpfit.ops.csr import Csr


def arrays(x):
    return x.crow_indices(), x.col_indices(), x.values()


def size_of(x):
    return sum(part.nbytes for part in arrays(x))


def real(name):
    return wf.read(Path(os.environ["WARPFIT_DATA"]) / f"sparse/{name}.npz")


def real_on_gpu(name):
    x = real(name)
    return torch.sparse_csr_tensor(
        x.indptr, x.indices, x.data, x.shape, device="cuda", check_invariants=True
    )


def error_by_vectors(c, a):
    """C·v against A·(A·v), which needs no second product."""
    v = torch.randn(a.shape[1], dtype=a.dtype, device=a.device)
    return distance(c @ v, a @ (a @ v))


def error_against(found, expected):
    """For the three arrays of two matrices; infinite if their patterns differ."""
    same = all(x.equal(y.to(x.dtype)) for x, y in zip(found[:2], expected[:2], strict=True))
    return distance(found[2], expected[2]) if same else float("inf")


def cupy_figures(a, c):
    import cupy
    from cupyx.scipy.sparse import csr_matrix

    x = csr_matrix(tuple(map(cupy.from_dlpack, arrays(a)[::-1])), a.shape)
    square = x @ x
    found = [torch.from_dlpack(part) for part in (square.indptr, square.indices, square.data)]
    figures = {"CuPy error": error_against(found, arrays(c)), "CuPy": call_ms(lambda: x @ x)}
    del square, found
    cupy.get_default_memory_pool().free_all_blocks()
    return figures


def square(a):
    peak, c = peak_bytes(lambda: wf.spgemm(a, a))
    repeats, calls = 3 if size_of(c) > 1e9 else 15, {"ours": lambda: wf.spgemm(a, a)}
    case = {
        "entries": c.values().numel(),
        "floor": (size_of(a) + size_of(c)) / bytes_per_ms(),
        "result MB": size_of(c) / 1e6,
        "peak": peak / size_of(c),
        "error": checked(error_by_vectors(c, a), 1e-13),
    }
    try:
        peak, theirs = peak_bytes(lambda: a @ a)
    except RuntimeError as error:
        failure = {"cuSPARSE fails": str(error).partition(" when")[0][:60]}
        return case | in_turn(calls, repeats) | failure
    checked(error_against(arrays(c), arrays(theirs)), 1e-13)
    plan, other = wf.SpGEMMPlan(a, a), (2 * a)
    checked(error_against(arrays(plan(other, other)), arrays(4 * theirs)), 1e-13)
    calls |= {"cuSPARSE": lambda: a @ a, "plan": lambda: plan(other, other)}
    case |= in_turn(calls, repeats) | {"cuSPARSE peak": peak / size_of(c)}
    return case | (cupy_figures(a, c) if find_spec("cupy") else {})


def summary(name, cases, peers):
    def mean(key):
        return geometric_mean(case[key] for case in cases.values())

    peers = [peer for peer in peers if all(peer in case for case in cases.values())]
    ratios = {n: case[peers[0]] / case["ours"] for n, case in cases.items()} if peers else {}
    least = min(ratios, key=ratios.get, default=None)
    return Row(
        name,
        mean("ours"),
        {peer: mean(peer) for peer in peers},
        error=max(case["error"] for case in cases.values()),
        note=f"least ratio {ratios[least]:.2f} ({least})" if least else "no peer finishes",
        cases=cases,
    )


def squares(name, makers):
    cases = {}
    for matrix, make in makers.items():
        cases[matrix] = square(make())
        torch.cuda.empty_cache()
    return summary(f"A·A, {name}", cases, ["cuSPARSE", "CuPy"])


def refinements(makers):
    """The time with each refinement off. It leaves out the public call's conversions."""
    cases = {}
    for name, make in makers.items():
        a = make()
        x = Csr(*arrays(a), tuple(a.shape))
        call = partial(spgemm.multiply, x, x)
        expected, case = call(), {"error": 0, "ours": call_ms(call, 41)}
        for off in EDITS:
            with without(off):
                case["error"] = max(case["error"], checked(error_against(call(), expected), 1e-13))
                case[f"no {off}"] = call_ms(call, 41)
        cases[name] = case
    return summary("A·A without each refinement", cases, [f"no {off}" for off in EDITS])


def on_cpu():
    def by_scipy(a):
        c = a @ a
        c.sort_indices()
        return c

    cases = {}
    for name in REAL:
        a = real(name)
        calls = {"ours": partial(wf.spgemm, a, a), "SciPy": partial(by_scipy, a)}
        ours, theirs = (call() for call in calls.values())
        cases[name] = in_turn(calls, 1, 7)
        cases[name]["error"] = checked(abs(ours - theirs).max() / abs(theirs).max(), 1e-13)
    return summary("A·A, 16 real matrices, CPU", cases, ["SciPy"])


HAS_DATA = "WARPFIT_DATA" in os.environ
REAL_ON_GPU = {name: partial(real_on_gpu, name) for name in REAL if HAS_DATA}
GPU_WORKLOADS = {
    "spgemm-generated": partial(squares, "six generated matrices", GENERATED),
    **({"spgemm-real": partial(squares, "16 real matrices", REAL_ON_GPU)} if HAS_DATA else {}),
    "spgemm-refinements": partial(refinements, GENERATED | REAL_ON_GPU),
    "spgemm-largest": partial(squares, "over 2³¹ products", LARGEST),
}
CPU_WORKLOADS = {"spgemm-cpu": on_cpu} if HAS_DATA else {}
