"""The workloads of data that is streamed or sharded, and of checkpoints."""

import json
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch

import warpfit as wf
from benchmarks.cp import describe, planted, true_error
from benchmarks.measure import Row, call_ms, checked, peak_bytes, sweep_ms, timed
from warpfit.data.operands import stream

SHORT, LONG = 2, 8


def on_host(x):
    """In NumPy's own memory, which is pageable."""
    array = np.empty(x.shape, np.float32)
    torch.from_numpy(array).copy_(x)
    return array


def pinned_bytes_per_ms():
    pinned = torch.empty(1 << 28, dtype=torch.uint8, pin_memory=True)
    return pinned.nbytes / call_ms(lambda: pinned.to("cuda", non_blocking=True))


@contextmanager
def counting_loads():
    """Yield a list that gets the bytes of each slab that is streamed."""
    sent, load = [], stream.Stream._load

    def counted(*arguments):
        slab = load(*arguments)
        sent.append(slab.x.nbytes)
        return slab

    with patch.object(stream.Stream, "_load", counted):
        yield sent


def streamed_sweep(fit, array, budget):
    """The figures of a sweep, and the error of the longer fit."""

    def run(sweeps):
        sent.clear()
        torch._C._cuda_clearCublasWorkspaces()  # which may hold on to a large block
        torch.cuda.empty_cache()
        before = torch.cuda.memory_allocated()
        call = partial(fit, array, max_iter=sweeps, max_memory=budget)
        ms, (peak, error) = timed(partial(peak_bytes, call))
        return ms, sum(sent), peak, torch.cuda.max_memory_reserved() - before, error

    with counting_loads() as sent:
        run(SHORT)
        pairs = [(run(SHORT), run(LONG)) for _ in range(2)]
    ms, size = (median(b[n] - a[n] for a, b in pairs) / (LONG - SHORT) for n in (0, 1))
    whole_ms, _, peak, reserved, error = pairs[-1][1]
    return {
        "sweep": ms,
        "streamed GB": size / 1e9,
        "GB/s": size / ms / 1e6,
        "peak GB": checked(peak, budget) / 1e9,
        "reserved GB": reserved / 1e9,
        f"whole call of {LONG} sweeps": whole_ms,
    }, error


def streamed(name, x, fits, budget=4 * 10**9):
    """Each of `fits` returns its error, which must be that of a fit of the data held whole."""
    array, cases, errors = on_host(x), {}, []
    for case, fit in fits.items():
        cases[case], error = streamed_sweep(fit, array, budget)
        errors.append(abs(error / fit(x, max_iter=LONG) - 1))
        cases[case]["held sweep"] = sweep_ms(lambda n, fit=fit: fit(x, max_iter=n), 6, 30, 1)
    first = next(iter(cases.values()))
    floor = 1e9 * first["streamed GB"] / pinned_bytes_per_ms()
    name = f"streamed sweep, {name}, {x.nbytes / 1e9:.1f} GB in {budget / 1e9:.0f} GB"
    return Row(name, first["sweep"], {}, floor, checked(max(errors), 1e-3), cases=cases)


def streamed_cp(shape, rank):
    x, fixed = planted(shape, rank), {"init": "random", "tol": 0, "random_state": 1}

    def fit(data, **options):
        return wf.cp(data, rank, **fixed, **options).rel_error

    def staged(data, **options):
        """As for a file that is larger than the host's memory, without the disk's time."""
        with patch.object(stream, "may_pin", return_value=False):
            return fit(data, **options)

    fits = {"one start": fit, "8 restarts": partial(fit, n_init=8), "one start, staged": staged}
    row = streamed(f"CP {describe(x, rank)}", x, fits)
    row.note = f"8 restarts take {row.cases['8 restarts']['sweep'] / row.ms:.2f}× one"
    return row


def streamed_others(shape, rank):
    x, fixed = planted(shape, rank).abs_(), {"tol": 0, "random_state": 1}

    def tucker(data, **options):
        return wf.tucker(data, rank, init="random", **fixed, **options).rel_error

    def nmf(data, **options):
        matrix = data.reshape(-1, 20 * shape[-1])
        return wf.NMF(rank, init="random", **fixed, **options).fit(matrix).reconstruction_err_

    return streamed(f"Tucker and NMF {describe(x, rank)}", x, {"Tucker": tucker, "NMF": nmf})


# The kernel counts a map's pages apart from anonymous ones, and can drop them at any time.
_MAPPED_FIT = """
import json, re, sys, threading, time, numpy
from warpfit import cp, save

def anonymous():
    return 1024 * int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while True:
        seen.append(anonymous())
        time.sleep(0.002)

path, rank, dtype = sys.argv[1:]
x, seen = numpy.load(path, mmap_mode="r"), [anonymous()]
threading.Thread(target=watch, daemon=True).start()
began = time.perf_counter()
model = cp(x, int(rank), max_iter=12, tol=0, dtype=dtype, device="cpu", max_memory="256MB")
print(json.dumps([1000 * (time.perf_counter() - began), (max(seen) - seen[0]) / 1e6]))
save(model, path + ".wf")
"""


def mapped(shape, rank):
    """In a new process, so that no memory that was freed before can be used again."""
    x, cases, errors = planted(shape, rank, device="cpu"), {}, []
    with TemporaryDirectory() as folder:
        np.save(path := f"{folder}/x.npy", x.numpy())
        for case, dtype in (("as stored", "float32"), ("converted to float64", "float64")):
            command = [sys.executable, "-W", "ignore", "-c", _MAPPED_FIT, path, str(rank), dtype]
            ms, growth = json.loads(subprocess.check_output(command))
            model = wf.load(f"{path}.wf")
            errors.append(abs(model.rel_error - true_error(x, model)))
            cases[case] = {"whole call of 12 sweeps": ms, "anonymous growth, MB": growth}
    name = f"memory map, CP {describe(x, rank)}, {x.nbytes / 1e9:.1f} GB in 256 MB, CPU"
    ms = cases["as stored"]["whole call of 12 sweeps"]
    return Row(name, ms, error=checked(max(errors), 1e-6), cases=cases)


def sharded(processes, device):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={processes}", "--local-addr=127.0.0.1"]
    output = subprocess.check_output([*command, "-m", "benchmarks.sharded", device])
    cases = json.loads(output.splitlines()[-1])
    error = checked(max(figures.pop("error") for figures in cases.values()), 1e-4)
    name = f"sharded sweep, {processes} × {'NCCL' if device == 'cuda' else 'Gloo, CPU'}"
    return Row(name, next(iter(cases.values()))["sweep"], error=error, cases=cases)


def checkpointed(shape, rank, sweeps):
    x = planted(shape, rank)
    fit = partial(wf.cp, x, rank, init="random", max_iter=sweeps, tol=0, random_state=1)
    with TemporaryDirectory() as folder:
        path = Path(folder, "fit")
        ours = call_ms(lambda: (path.unlink(missing_ok=True), fit(checkpoint=path)), 3)
        note = f"the file has {path.stat().st_size / 1e3:.0f} kB"
    name = f"{sweeps} sweeps with a checkpoint, {describe(x, rank)}"
    return Row(name, ours, {"without": call_ms(fit, 3)}, note=note)


GPU_WORKLOADS = {
    "streamed-cp": partial(streamed_cp, (1600,) * 3, 32),
    "streamed-others": partial(streamed_others, (1600,) * 3, 32),
    "sharded-nccl": partial(sharded, 1, "cuda"),
    "checkpoint": partial(checkpointed, (1000,) * 3, 32, 600),
}
CPU_WORKLOADS = {
    "mapped-cpu": partial(mapped, (800,) * 3, 16),
    "sharded-gloo": partial(sharded, 2, "cpu"),
}
