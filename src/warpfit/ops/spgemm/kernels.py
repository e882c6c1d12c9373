"""The launches of the CUDA kernels. They take addresses, since a small product is all host time."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from warpfit.ops.csr import Csr
from warpfit.ops.spgemm import config
from warpfit.ops.spgemm.config import Refinements
from warpfit.ops.tiling import ceil_div
from warpfit.runtime import nvrtc
from warpfit.runtime.device import Card

_FOLDER = Path(__file__).parent
_INDEX_TYPES = {torch.int32: "int", torch.int64: "long long"}
_THREADS = 256
_TILE = 1024
TUNE = dict(PROBE=0, MARK=0, BATCH=4)
WAVES = [4, 64]


class Checks:
    """The kernels of check.cu."""

    def __init__(self, index: torch.dtype, card: Card, device: int) -> None:
        self._module = nvrtc.module(
            _FOLDER / "check.cu", card.capability, INDEX=_INDEX_TYPES[index], THREADS=_THREADS
        )
        self._most_blocks, self._device = 8 * card.multiprocessors, device

    def _launch(self, name: str, size: int, x: Csr, y: Csr, *arguments: int) -> None:
        grid = (min(ceil_div(size, 4 * _THREADS), self._most_blocks),)
        launch = nvrtc.launcher(self._module, name, grid, (_THREADS,), 0, self._device)
        launch(*addresses(x), *addresses(y), *arguments)

    def check(self, a: Csr, b: Csr, faults: int) -> None:
        sizes = (*a.shape, b.shape[1], a.columns.numel(), b.columns.numel())
        self._launch("check", max(*sizes[:2], *sizes[3:]), a, b, faults, *sizes)

    def compare(self, x: Csr, y: Csr, differs: int) -> None:
        sizes = (x.shape[0], x.columns.numel())
        self._launch("compare", max(sizes), x, y, differs, *sizes)


class Pass:
    """The kernels of the numeric pass for values of `dtype`, or of the symbolic pass for None."""

    def __init__(
        self,
        dtype: torch.dtype | None,
        index: torch.dtype,
        out_index: torch.dtype,
        refinements: Refinements,
        card: Card,
        device: int,
    ) -> None:
        if dtype is None:
            plan = config.symbolic(index.itemsize, card, refinements.fine_bins)
        else:
            plan = config.numeric(dtype.itemsize, index.itemsize, card, refinements.fine_bins)
        common = {
            "INDEX": _INDEX_TYPES[index],
            "OUT_INDEX": _INDEX_TYPES[out_index],
            "NUMERIC": int(dtype is not None),
        }
        limits = (f"{{{b.entries},{b.products},{b.outputs},{b.span},{b.bitmap_bytes}}}" for b in plan.bins)
        self._binning = nvrtc.module(
            _FOLDER / "binning.cu",
            card.capability,
            **common,
            LIMITS=",".join(limits),
            WORD_BYTES=plan.word_bytes,
            OUTPUT_BYTES=plan.output_bytes,
            MANY_PRODUCTS=config.MANY_PRODUCTS,
            LOCAL_COUNTERS=int(refinements.local_counters),
            THREADS=_THREADS,
            TILE=_TILE,
        )
        self._products = []
        first = 0
        for launch in plan.launches:
            # The longest rows start first, so that short ones fill the gaps at the end.
            numbered = [*enumerate(launch.bins, first)][::-1]
            first += len(numbered)
            module = nvrtc.module(
                _FOLDER / "product.cu",
                card.capability,
                **common,
                REAL=nvrtc.C_TYPES[(dtype or torch.float32).to_real()],
                COMPLEX=int(dtype is not None and dtype.is_complex),
                BINS=",".join(f"Bin<{i},{b.accumulator}>" for i, b in numbered),
                THREADS=launch.threads,
                RESIDENT=launch.resident,
                SHARED=launch.shared,
                ADAPTIVE_LANES=int(refinements.adaptive_lanes),
                CHEAP_NUMERIC=int(refinements.cheap_numeric),
                **TUNE,
            )
            teams = [(i, launch.threads // b.team) for i, b in numbered]
            wave = launch.resident * card.multiprocessors
            self._products.append((module, (launch.threads,), launch.shared, teams, wave))
        self._card, self._device = card, device

    def measure(self, rows: int, mean_length: float, width: int, *addresses: int) -> None:
        each = config.rows_per_block(rows, int(rows * mean_length), _THREADS, self._card)
        grid = (ceil_div(rows, each),)
        launch = nvrtc.launcher(self._binning, "measure", grid, (_THREADS,), 0, self._device)
        launch(*addresses, rows, each, width)

    def sort_into_bins(self, rows: int, order: int, *addresses: int) -> None:
        tiles, module, device = ceil_div(rows, _TILE), self._binning, self._device
        grid = (min(tiles, 2 * self._card.multiprocessors),)
        nvrtc.launcher(module, "tally", grid, (_TILE,), 0, device)(*addresses, rows)
        nvrtc.launcher(module, "place", (tiles,), (_TILE,), 0, device)(*addresses, rows, order)

    def count(self, rows: int, *addresses: int) -> None:
        """The host has not seen the bins, so blocks stay and take rows until none is left."""
        for module, block, shared, _, wave in self._products:
            grid = (min(rows, wave * (WAVES[0] if block[0] < 1024 else 1)),)
            launch = nvrtc.launcher(module, "product", grid, block, shared, self._device)
            launch(*addresses, 0, 0, 0, 0, 0)

    def compute(self, sizes: Sequence[int], *addresses: int) -> None:
        for module, block, shared, teams, wave in self._products:
            if tasks := sum([-(-sizes[i] // count) for i, count in teams]):
                grid = (min(tasks, WAVES[1] * wave),)
                nvrtc.launcher(module, "product", grid, block, shared, self._device)(*addresses)


def addresses(x: Csr) -> tuple[int, int]:
    return x.pointers.data_ptr(), x.columns.data_ptr()


checks = cache(Checks)
pass_for = cache(Pass)
