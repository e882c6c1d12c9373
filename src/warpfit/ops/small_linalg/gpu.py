import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from warpfit.ops.layout import Layout, contiguous
from warpfit.ops.small_linalg import config
from warpfit.ops.small_linalg.jobs import BY_ROTATIONS, DETERMINANTS, MOST_SWEEPS, POSITIVE, Job
from warpfit.ops.staging import ELEMENTS, Staging, stride_arguments
from warpfit.ops.tiling import ceil_div
from warpfit.runtime.cuda import rtc
from warpfit.runtime.device import DeviceSpec, is_gpu

_ELIMINATION, _JACOBI = (Path(__file__).with_name(f"{n}.cu") for n in ("elimination", "jacobi"))

# It takes the addresses of the inputs, those of the results, and that of a `Failure`, or 0.
Launch = Callable[[Sequence[int], Sequence[int], int], None]


def _launcher(
    source: Path,
    name: str,
    plan: config.Plan,
    operands: dict[str, Staging],
    dtype: torch.dtype,
    device: torch.device,
    **macros: object,
) -> Callable[..., None]:
    macros |= {f"{letter}_STAGING": staging.template for letter, staging in operands.items()}
    sizes = {"GROUP": plan.group, "THREADS": plan.threads, "BATCH_AXES": len(plan.batch)}
    module = rtc.module(source, plan.spec, ELEMENT=ELEMENTS[dtype], **sizes, **macros)
    grid = (ceil_div(math.prod(plan.batch), plan.group),)
    launch = rtc.launcher(module, name, grid, (plan.threads,), plan.shared_memory, device.index)
    layout = stride_arguments(plan.batch, operands.values())
    return lambda *arguments: launch(*arguments, *layout)


def _columns(x: Layout, count: int) -> Layout:
    return x._replace(shape=(*x.shape[:-1], count))


def _elimination(
    job: Job,
    inputs: Sequence[Layout],
    dtype: torch.dtype,
    address_bits: int,
    device: torch.device,
    spec: DeviceSpec,
) -> Launch:
    (a, *sides), x, itemsize = inputs, contiguous(inputs[-1].shape), dtype.itemsize

    def launcher(staged: list[Layout], columns: int, bits: int) -> Callable[..., None]:
        plan = config.elimination_plan(staged, columns, dtype, bits, spec)
        first, *_ = stagings = plan.operands  # a stands in for the operands that a job lacks
        operands = {"A": first, "B": stagings[len(sides)], "X": stagings[-1]}
        kind = {"JOB": job.removesuffix("_positive").upper(), "POSITIVE": int(job in POSITIVE)}
        sizes = {"TEAM": plan.team, "SIDES": columns}
        return _launcher(_ELIMINATION, "eliminate", plan, operands, dtype, device, **kind, **sizes)

    if job == "cholesky" or job in DETERMINANTS:
        launch = launcher([a] if job in DETERMINANTS else [a, x], 0, address_bits)
        return lambda given, out, failure: launch(given[0], 0, out[0], out[-1], failure, 0)

    columns, parts = x.shape[-1], []
    for first in range(0, columns, most := config.columns_at_once(a.shape[-1], columns, dtype)):
        count = min(most, columns - first)
        b_offset, x_offset = (first * y.strides[-1] * itemsize for y in (inputs[-1], x))
        staged = [a, *(_columns(y, count) for y in (*sides, x))]
        launch = launcher(staged, count, address_bits | b_offset | x_offset)
        parts.append((launch, b_offset, x_offset, first))

    def run(given: Sequence[int], out: Sequence[int], failure: int) -> None:
        for launch, b_offset, x_offset, first in parts:
            launch(given[0], given[-1] + b_offset, out[0] + x_offset, 0, failure, first)

    return run


def _rotations(
    job: Job,
    inputs: Sequence[Layout],
    dtype: torch.dtype,
    address_bits: int,
    device: torch.device,
    spec: DeviceSpec,
) -> Launch:
    *batch, m, n = (a := inputs[0]).shape
    u, vh = contiguous((*batch, m, min(m, n))), contiguous((*batch, min(m, n), n))
    # A wide matrix's transpose has its singular vectors on the other sides.
    staged = [a, u, vh.transposed] if m >= n else [a.transposed, vh.transposed, u]
    plan = config.rotation_plan(staged[:2] if job == "eigh" else staged, dtype, address_bits, spec)
    operands = {"A": plan.operands[0], "U": plan.operands[1], "V": plan.operands[-1]}
    macros = {"SYMMETRIC": int(job == "eigh"), "SPLIT": plan.team // ceil_div(min(m, n), 2)}
    launch = _launcher(
        _JACOBI, "diagonalise", plan, operands, dtype, device, MOST_SWEEPS=MOST_SWEEPS, **macros
    )
    values, left, right = (0, 1, 1) if job == "eigh" else (1, 0, 2) if m >= n else (1, 2, 0)
    return lambda given, out, failure: launch(*given, out[values], out[left], out[right], failure)


class _Failure:
    """That of `failure.cuh`. It serves call after call, until a matrix fails."""

    def __init__(self, device: torch.device) -> None:
        alarm = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=is_gpu(device))
        self._record = torch.tensor([-1, alarm.data_ptr()], device=device)
        self._alarm, self.address = alarm.numpy(), self._record.data_ptr()

    def first(self) -> int | None:
        if is_gpu(self._record.device):
            torch.cuda.current_stream(self._record.device).synchronize()
        return int(self._record[0]) if self._alarm[0] else None


_spare: defaultdict[torch.device, list[_Failure]] = defaultdict(list)


def prepare(
    job: Job, inputs: Sequence[Layout], dtype: torch.dtype, device: torch.device, spec: DeviceSpec
) -> Callable[[Sequence[Tensor], Sequence[Tensor], bool], int | None]:
    method = _rotations if job in BY_ROTATIONS else _elimination
    launch_for = cache(partial(method, job, inputs, dtype, device=device, spec=spec))
    spare = _spare[device]

    def run(given: Sequence[Tensor], results: Sequence[Tensor], check: bool) -> int | None:
        addresses, out = [x.data_ptr() for x in given], [x.data_ptr() for x in results]
        launch = launch_for((addresses[0] | addresses[-1]) & 15)
        if not check:
            launch(addresses, out, 0)
            return None
        try:
            failure = spare.pop()
        except IndexError:
            failure = _Failure(device)
        launch(addresses, out, failure.address)
        if (first := failure.first()) is None:
            spare.append(failure)
        return first

    return run
