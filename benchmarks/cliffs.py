"""Sweeps of random jobs, to find those that are furthest from their floor."""

import math
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from unittest.mock import patch

import numpy as np
import torch

import warpfit as wf
from benchmarks.measure import Row, bytes_per_ms, call_ms, timed
from warpfit.solvers.driver import Driver

_CELLS, _LONGEST, _MOST_RANK, _SHOWN = 2e8, 2_000_000, 300, 8
_MISSING = 0.1
_OPTIONS = {
    "cp": ["plain", "plain", "non-negative", "missing", "ridge", "8 starts", "Fortran order"],
    "tucker": ["plain", "plain", "non-negative", "missing", "Fortran order"],
    "nmf": ["plain", "plain", "multiplicative", "Kullback-Leibler", "missing", "8 starts"],
}


@dataclass(frozen=True)
class Job:
    method: str
    shape: tuple[int, ...]
    rank: int
    dtype: torch.dtype = torch.float32
    option: str = "plain"

    def __str__(self):
        kind, sizes = str(self.dtype).removeprefix("torch."), "x".join(map(str, self.shape))
        return f"{self.method} {sizes} rank {self.rank}, {kind}, {self.option}"

    @property
    def ranks(self):
        """Of Tucker, which halves a mode at least."""
        return [min(self.rank, size // 2) for size in self.shape]

    @property
    def n_init(self):
        return 8 if self.option == "8 starts" else 1

    def data(self):
        x = torch.rand(self.shape, dtype=self.dtype, device="cuda")
        if self.option == "missing":
            x.masked_fill_(torch.rand_like(x) < _MISSING, torch.nan)
        flipped = [*range(x.ndim)][::-1]
        return x.permute(flipped).contiguous().permute(flipped) if "Fortran" in self.option else x

    def fit(self, x, checks):
        """For so many checks of convergence, or as many sweeps as those of CP would take."""
        fixed = {"init": "random", "tol": 0, "random_state": 0}
        if self.method == "nmf":
            is_kl = self.option == "Kullback-Leibler"
            own = {"beta_loss": "kullback-leibler"} if is_kl else {}
            own["solver"] = "mu" if is_kl or self.option == "multiplicative" else "cd"
            return wf.NMF(self.rank, max_iter=10 * checks, n_init=self.n_init, **own, **fixed).fit(
                x
            )
        fixed |= {"max_iter": 6 * checks, "nonnegative": self.option == "non-negative"}
        if self.method == "tucker":
            return wf.tucker(x, self.ranks, **fixed)
        return wf.cp(
            x, self.rank, n_init=self.n_init, ridge=1e-3 * (self.option == "ridge"), **fixed
        )


def random_jobs(count, seed=0):
    """Each has about as many cells, shared out at random among two to five modes."""
    rng, jobs = np.random.default_rng(seed), []
    while len(jobs) < count:
        method = str(rng.choice(["cp", "cp", "tucker", "nmf"]))
        order = 2 if method == "nmf" else rng.choice([3, 3, 3, 4, 4, 5])
        shape = tuple(int(size) for size in _CELLS ** rng.dirichlet(np.full(order, 3)))
        rank = int(2 * (_MOST_RANK / 2) ** rng.random())
        dtype = torch.float64 if rng.random() < 1 / 3 else torch.float32
        job = Job(method, shape, rank, dtype, str(rng.choice(_OPTIONS[method])))
        numbers = job.n_init * rank * sum(shape)
        if method == "tucker":
            numbers = math.prod(job.ranks) + np.dot(job.ranks, shape)
        # A model that is not much smaller than its data is nobody's job.
        if min(shape) >= 4 and max(shape) <= _LONGEST and 10 * numbers <= _CELLS:
            jobs.append(job)
    return jobs


@cache
def _multiplications_per_ms(dtype):
    """As accurate as the type, which for float32 takes three products in float16."""
    wide = dtype == torch.float64
    a = torch.randn(4096, 4096, dtype=dtype if wide else torch.float16, device="cuda")
    return len(a) ** 3 / call_ms(lambda: a @ a, calls=5) / (1 if wide else 3)


def floor_ms(job):
    """Two passes, each bound by the memory or by the tensor cores."""
    trips, columns = 1, job.rank * job.n_init * (2 if job.option == "Kullback-Leibler" else 1)
    if job.method == "tucker":  # a pass's product is written and read, and so are filled cells
        columns, kept = min(job.ranks), min(np.divide(job.ranks, job.shape))
        trips += 2 * kept + (job.option == "missing")
    elif job.option == "missing":  # each missing cell has a term in a normal matrix of each mode
        columns += _MISSING * len(job.shape) / 2 * job.rank**2 / 2
    reads = trips * job.dtype.itemsize / bytes_per_ms()
    each = max(reads, columns / _multiplications_per_ms(job.dtype))
    return float(2 * math.prod(job.shape) * each)


def sweep_ms(job, checks=4):
    """Timed between the checks, since a long mode's start takes far longer than its sweeps."""
    times, wave = [], Driver._wave

    def timing(driver, method, after_check):
        def stepper(graphs, stepper=method.stepper):
            step = stepper(graphs)
            return lambda count: times.append(timed(partial(step, count))[0] / count)

        with patch.object(method, "stepper", stepper):
            yield from wave(driver, method, after_check)

    with patch.object(Driver, "_wave", timing):
        job.fit(job.data(), checks)
    return median(times[len(times) // 2 :])


def compared(name, jobs):
    cases = {str(job): {"sweep": sweep_ms(job), "floor": floor_ms(job)} for job in jobs}
    ratios = {case: figures["sweep"] / figures["floor"] for case, figures in cases.items()}
    worst = sorted(ratios, key=ratios.get, reverse=True)
    note = f"median {median(ratios.values()):.1f}× the floor. Furthest: "
    note += "; ".join(f"{case}: {ratios[case]:.1f}×" for case in worst[:_SHOWN])
    total = [sum(figures[key] for figures in cases.values()) for key in ("sweep", "floor")]
    return Row(
        name, total[0], {}, total[1], None, note, cases={case: cases[case] for case in worst}
    )


STEPS = [
    *(Job("cp", (600,) * 3, rank) for rank in (128, 129, 500)),
    *(Job("cp", shape, 32) for shape in [(30, 10**6, 30), (10**6, 30, 30)]),
    *(Job("cp", (600,) * 3, rank, option="non-negative") for rank in (64, 65, 129)),
    *(Job("tucker", (600,) * 3, rank) for rank in (64, 65, 129)),
    *(Job("nmf", (50_000, 5_000), rank) for rank in (128, 129, 192, 193, 256)),
    *(Job("nmf", (50_000, 5_000), r, option="Kullback-Leibler") for r in (128, 129, 256)),
    *(Job("tucker", shape, 14) for shape in [(30, 10**6, 30), (10**6, 30, 30)]),
    *(Job("nmf", shape, 32) for shape in [(10**6, 900), (900, 10**6)]),
]
GPU_WORKLOADS = {
    "cliffs": partial(compared, "a sweep of each of 60 random jobs", random_jobs(60)),
    "cliffs-steps": partial(
        compared, "a sweep on each side of a kernel's limit, and with long modes", STEPS
    ),
}
CPU_WORKLOADS = {}
