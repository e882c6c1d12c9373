from dataclasses import dataclass

import torch

from warpfit.ops.dispatch import spec_on
from warpfit.ops.tiling import WARP, ceil_div, smallest_tile
from warpfit.runtime.device import DeviceSpec

PASSES = 8  # cheap beside a pass over the data, and enough to nearly solve most rows
TINY = 1e-290
LARGEST_RANK = 64  # a row's normal matrix must fit in shared memory


@dataclass(frozen=True)
class Plan:
    """For the kernels that include row_step.cuh."""

    spec: DeviceSpec
    lanes: int  # that share a row
    span: int  # components for each lane
    threads: int

    @property
    def macros(self) -> dict[str, float]:
        return {"LANES": self.lanes, "SPAN": self.span, "THREADS": self.threads, "TINY": TINY}

    def blocks(self, rows: int) -> int:
        return ceil_div(rows * self.lanes, self.threads)

    def shared_memory(self, rank: int) -> int:
        return 8 * rank * self.span * self.threads


def spec_for(rank: int, device: torch.device) -> DeviceSpec | None:
    return spec_on("row_step", device) if rank <= LARGEST_RANK else None


def plan(rank: int, spec: DeviceSpec) -> Plan:
    lanes = smallest_tile(rank, (8, 16, WARP, spec.warp))
    span = ceil_div(rank, lanes)
    return Plan(spec, lanes, span, threads=64 // span)


def is_long(shape: tuple[int, ...]) -> bool:
    """Whether solving each of `(models, rows, rank)` takes longer than a library call does."""
    return shape[0] * shape[1] * shape[2] ** 3 > 1 << 30
