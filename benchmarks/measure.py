"""Clocks, the bandwidth floor, and the row that a workload reports."""

from dataclasses import dataclass, field
from functools import cache
from statistics import median
from time import perf_counter

import torch


@dataclass
class Row:
    workload: str
    ms: float
    peers_ms: dict[str, float] = field(default_factory=dict)
    floor_ms: float | None = None
    error: float | None = None  # against a float64 reference
    note: str = ""


def checked(error, limit):
    """A result that is wrong has no time."""
    if not error <= limit:
        raise AssertionError(f"wrong result: error {error:.3g} is over {limit:.3g}")
    return error


def timed(call):
    """The milliseconds that `call` takes, all its GPU work included, and its result."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    began = perf_counter()
    result = call()
    wait()
    return 1000 * (perf_counter() - began), result


def call_ms(call, repeats=5, calls=1):
    """The median after a warm-up. Several `calls` in a row hide the time to launch the first."""

    def several():
        for _ in range(calls):
            call()

    call()
    return median(timed(several)[0] for _ in range(repeats)) / calls


def sweep_ms(fit, short, long, repeats=5):
    """The difference of two run lengths, which leaves out set-up. `fit` takes the sweeps."""
    longer, shorter = (call_ms(lambda n=n: fit(n), repeats) for n in (long, short))
    return (longer - shorter) / (long - short)


@cache
def bytes_per_ms():
    x = torch.rand(1 << 29, device="cuda")
    out = torch.empty_like(x)
    return 2 * x.nbytes / call_ms(lambda: torch.mul(x, 2, out=out), calls=10)


def read_ms(x):
    return x.nbytes / bytes_per_ms() if x.is_cuda else None
