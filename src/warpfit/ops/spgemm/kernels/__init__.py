"""Which kernels a pass has, with the macros that make them."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from warpfit.ops.spgemm import config
from warpfit.runtime.cuda import rtc
from warpfit.runtime.cuda.rtc import Entry
from warpfit.runtime.device import DeviceSpec

_FOLDER = Path(__file__).parent


class RowKernel(NamedTuple):
    """A kernel that computes the rows of several bins."""

    entry: Entry
    most_blocks: int


class Pass(NamedTuple):
    tally: Entry
    place: Entry
    long: RowKernel
    short: RowKernel
    overlapping: Entry  # the short rows' kernel, for when it follows the long rows'


class Kernels(NamedTuple):
    compare: Entry
    measure: Entry
    symbolic: Pass
    numeric: Pass
    joining: Pass  # the same for a b with many twins
    spec: DeviceSpec


def _module(name: str, spec: DeviceSpec, **macros: object) -> rtc.Module:
    plain = {"NUMERIC": 0, "SELECTING": 0, "JOINING": 0, "REAL": "float", "COMPLEX": 0}
    limits = {"MOST_BINS": config.MOST_BINS, "MANY_PRODUCTS": config.MANY_PRODUCTS}
    return rtc.module(_FOLDER / name, spec, **plain | limits | macros)


def _values(dtype: torch.dtype) -> dict[str, object]:
    real = "unsigned long long" if dtype == torch.int64 else rtc.C_TYPES[dtype.to_real()]
    return {"REAL": real, "COMPLEX": int(dtype.is_complex), "VALUE_BYTES": dtype.itemsize}


def _limits(plan: config.Pass) -> dict[str, object]:
    limits = (",".join(map(str, b.limits)) for b in plan.bins)
    return {
        "LIMITS": ",".join(f"{{{each}}}" for each in limits),
        "WORD_BYTES": plan.word_bytes,
        "OUTPUT_BYTES": plan.output_bytes,
    }


def _pass(plan: config.Pass, values: dict[str, object], spec: DeviceSpec, **macros: object) -> Pass:
    """The symbolic pass has no macros for `values`."""
    macros["NUMERIC"] = int(bool(values))
    binning = _module(
        "binning.cu",
        spec,
        **macros | _limits(plan),
        TEAMS=",".join(str(each.threads // b.team) for each in plan.launches for b in each.bins),
        SHORT_BINS=len(plan.launches[0].bins),
        THREADS=config.BINNING_THREADS,
    )
    row_kernels, first = [], 0
    for launch in plan.launches:
        # The longest rows start first, so that short ones fill the gaps at the end.
        numbered = [*enumerate(launch.bins, first)][::-1]
        first += len(numbered)
        module = _module(
            "product.cu",
            spec,
            **macros | values,
            BINS=",".join(f"Bin<{i},{b.accumulator}>" for i, b in numbered),
            THREADS=launch.threads,
            RESIDENT=launch.resident,
            SHARED=launch.shared,
        )
        entry = Entry(module, "product", launch.threads, launch.shared)
        most_blocks = launch.waves * launch.resident * spec.multiprocessors
        row_kernels.append(RowKernel(entry, most_blocks))
    tally, place = (Entry(binning, name, config.BINNING_THREADS) for name in ("tally", "place"))
    short, long = row_kernels
    return Pass(tally, place, long, short, short.entry._replace(pdl=spec.capability >= 90))


@cache
def kernels_for(
    dtype: torch.dtype,
    index: torch.dtype,
    out_index: torch.dtype,
    spec: DeviceSpec,
    selecting: bool = False,
) -> Kernels:
    """Each is compiled at its first launch."""
    types = {"INDEX": rtc.C_TYPES[index], "OUT_INDEX": rtc.C_TYPES[out_index]}
    threads = config.SCANNING_THREADS
    symbolic = config.symbolic(index.itemsize, spec)
    measure = _module(
        "measure.cu",
        spec,
        **types | _limits(symbolic),
        THREADS=threads,
        FEW_PRODUCTS=config.FEW_PRODUCTS,
        SORTED_SPAN=config.sorted_span(config.FEW_PRODUCTS),
    )
    numeric = config.numeric(dtype.itemsize, index.itemsize, spec, selecting)
    values = _values(dtype) | {"SELECTING": int(selecting)}
    return Kernels(
        Entry(_module("compare.cu", spec, **types, THREADS=threads), "compare", threads),
        Entry(measure, "measure", threads),
        _pass(symbolic, {}, spec, **types),
        _pass(numeric, values, spec, **types),
        _pass(numeric, values | {"JOINING": 1}, spec, **types),
        spec,
    )


@cache
def scatter_for(
    target: str, dtype: torch.dtype, index: torch.dtype, block: tuple[int, ...], spec: DeviceSpec
) -> tuple[Entry, Entry]:
    """What comes first, and the product. `block` is (down, depth, across)."""
    threads, sizes = config.SCATTERING_THREADS, zip(("DOWN", "DEPTH", "ACROSS"), block, strict=True)
    macros = _values(dtype) | dict(sizes)
    module = _module(
        "scatter.cu", spec, **macros, TARGET=target, INDEX=rtc.C_TYPES[index], THREADS=threads
    )
    first = "lay_out_cells" if target == "BLOCKS" else "check"
    return Entry(module, first, threads), Entry(module, "scatter", threads)


@cache
def compaction_for(dtype: torch.dtype, index: torch.dtype, spec: DeviceSpec) -> tuple[Entry, Entry]:
    threads = config.SCANNING_THREADS
    module = _module(
        "compact.cu", spec, **_values(dtype), INDEX=rtc.C_TYPES[index], THREADS=threads
    )
    return Entry(module, "count", threads), Entry(module, "compact", threads)
