"""Clocks, the bandwidth floor, and the row that a workload reports."""

from dataclasses import dataclass, field
from functools import cache, partial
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
    parts_us: dict[str, list[float]] = field(default_factory=dict)  # ours, the peer's, the floor
    cases: dict[str, dict] = field(default_factory=dict)  # figures by name; times are in ms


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


def _repeat(call, calls):
    for _ in range(calls):
        call()


def call_ms(call, repeats=5, calls=1):
    """The median after a warm-up. Several `calls` in a row hide the time to launch the first."""
    call()
    return median(timed(partial(_repeat, call, calls))[0] for _ in range(repeats)) / calls


def in_turn(calls, repeats, rounds=9, calls_in_a_row=1):
    """The median of each call's `call_ms` over rounds, since a virtual host has slow spells."""
    times = [
        {name: call_ms(call, repeats, calls_in_a_row) for name, call in calls.items()}
        for _ in range(rounds)
    ]
    return {name: median(each[name] for each in times) for name in calls}


def peak_bytes(call):
    """The most GPU memory that `call` holds at once, its result included; and that result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return torch.cuda.max_memory_allocated() - before, result


def sweep_ms(fit, short, long, repeats=5):
    """The difference of two run lengths, which leaves out set-up. `fit` takes the sweeps."""
    fit(short)
    pairs = [[timed(partial(fit, sweeps))[0] for sweeps in (long, short)] for _ in range(repeats)]
    return median(longer - shorter for longer, shorter in pairs) / (long - short)


@cache
def bytes_per_ms():
    x = torch.rand(1 << 29, device="cuda")
    out = torch.empty_like(x)
    return 2 * x.nbytes / call_ms(lambda: torch.mul(x, 2, out=out), calls=10)


def read_ms(x):
    return x.nbytes / bytes_per_ms() if x.is_cuda else None


def graphed(step):
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def kernel_ms(call):
    """By graph replay, so that the host's time is left out."""
    calls = min(max(round(2 / call_ms(call, 1)), 2), 50)
    return call_ms(graphed(partial(_repeat, call, calls)), calls=3) / calls


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())
