"""An operand that does not fit on its device. A pass costs its copies, so passes are kept few."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import takewhile

import torch
from torch import Tensor

from warpfit.data.operands.cells import Slab
from warpfit.data.operands.dense import DenseOperand
from warpfit.data.operands.masked import MaskedOperand
from warpfit.data.operands.partitioned import Part, SlabbedOperand
from warpfit.data.operands.protocols import TtmOperand
from warpfit.data.operands.stream import Stream
from warpfit.ops import mttkrp
from warpfit.ops.mttkrp import config
from warpfit.ops.multilinear import Matrices, without
from warpfit.ops.observed import Observed
from warpfit.ops.residual import tucker_residual
from warpfit.runtime.device import is_gpu
from warpfit.runtime.memory import Budget
from warpfit.runtime.precision import Precision


class _StreamBudget(Budget):
    """Slabs stay on the device in what a solver has not asked for."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.device, stream.max_memory, stream.allocated)
        self._stream = stream

    def require(self, needed: int, remedy: str) -> None:
        self._stream.reserve(self.held - self._stream.allocated + needed)
        super().require(needed, remedy)

    @contextmanager
    def setting_aside(self, needed: int, remedy: str) -> Iterator[None]:
        with self._stream.reserving(), super().setting_aside(needed, remedy):
            yield

    def make_room(self, needed: int) -> bool:
        return self._stream.lend(needed)

    def after(self, taken: int, remedy: str) -> Budget:
        self.require(taken, remedy)
        rest = copy(self)
        rest.held += taken
        return rest


class StreamedOperand(SlabbedOperand):
    """Its workspaces are the least that it needs. Memory beyond what solvers `require` goes first
    to partial results that spare passes, and then to slabs that stay."""

    def __init__(
        self, stream: Stream, modes: list[int], precision: Precision, peak: float, incomplete: bool
    ) -> None:
        super().__init__(modes[stream.axis], modes, precision, incomplete)
        self._stream, self.dtype, self.device = stream, stream.dtype, stream.device
        self._peak: float | None = peak
        self._filling: tuple[Tensor, Matrices] | None = None  # a model for the missing cells
        self._hiding: Callable[[Slab], Slab] | None = None  # of more cells
        self.shape = tuple(stream.shape[modes.index(mode)] for mode in range(len(modes)))
        self.budget = _StreamBudget(stream)
        self._cutting = config.Slabs(stream.axis, stream.step, is_gpu(self.device))
        self.slowdown = self._cutting.slowdown
        blank = torch.empty((), dtype=self.dtype, device=self.device)
        self._samples = [self._operand(blank.expand(shape), None) for shape in stream.slab_shapes]
        self.noise, size = self._samples[0].noise, self.shape[self.cut]
        self.slab_sizes = [min(stream.step, size - first) for first in range(0, size, stream.step)]
        self.pass_bytes = math.prod(self.shape) * self.dtype.itemsize

    def _operand(self, x: Tensor, mask: Tensor | None) -> DenseOperand:
        setting = (x, self.modes, self.precision, self._peak)
        if not self._incomplete:
            return DenseOperand(*setting)
        slab = MaskedOperand(*setting, mask)
        slab.may_copy = False  # all the room is planned for
        return slab

    def _part(self, slab: Slab) -> tuple[int, Part]:
        first = slab.window[self._stream.axis].start
        return first, self._part_at(self._operand(slab.x, slab.mask), first)

    def parts(self) -> Iterator[tuple[int, Part]]:
        return map(self._part, self._slabs())

    def _slabs(self) -> Iterator[Slab]:
        for slab in map(self._hiding, self._stream) if self._hiding else self._stream:
            if self._filling is not None:
                core, factors = self._part(slab)[1].model(*self._filling)
                stored = core.permute(self.modes), [factors[mode] for mode in self.modes]
                cells = torch.empty_like(slab.x)
                tucker_residual(slab.x, *stored, Observed(slab.mask), cells)
                slab = Slab(slab.window, cells, None)
            yield slab

    def _stored(self, modes: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.modes.index, modes))

    def _contracted(self, factors: Sequence[Tensor], one_pass: config.Pass, ones: bool) -> Tensor:
        """The partial result of a pass, `(columns, *kept axes)`."""
        kept = one_pass.kept(len(self.shape))
        out = factors[0].new_zeros(len(factors[0]), *(self._stream.shape[a] for a in kept))
        for window, x, mask in self._slabs():
            observed = Observed(mask, ones) if self._incomplete else None
            own = [factor[:, part] for factor, part in zip(factors, window, strict=True)]
            target = out[:, *(window[a] for a in kept)]
            # With no more columns than this, a product is no larger than the slab.
            step = one_pass.depth(x.shape)
            for column in range(0, len(out), step):
                some = slice(column, column + step)
                rows = [factor[some].contiguous() for factor in own]
                peak = 1.0 if ones else self._peak
                product = mttkrp.contract(x, rows, one_pass, self.precision, peak, observed)
                target[some].add_(product.view(target[some].shape))
                del product
        return out

    def _mttkrps(
        self, factors: Sequence[Tensor], schedule: Sequence[int], ones: bool
    ) -> Iterator[Tensor]:
        stream, columns = self._stream, [factors[mode].flatten(0, 1) for mode in self.modes]
        # With missing cells, solvers draw on two of these generators at once.
        element = self.dtype.itemsize * (2 if self._incomplete else 1)
        setting = (stream.shape, len(columns[0]), self._cutting)
        for one_pass in config.plan_in_slabs(
            *setting, self._stored(schedule), stream.lendable // element
        ):
            if len(one_pass.serves) == 1:
                yield self._mttkrp(factors, self.modes[one_pass.serves[0]], ones=ones)
                continue
            stream.lend(element * config.held_in_slabs(*setting, one_pass))
            products = mttkrp.serve(self._contracted(columns, one_pass, ones), columns, one_pass)
            yield from (product.view(*factors[0].shape[:2], -1) for product in products)

    def mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(factors, schedule, ones=False)

    def mask_mttkrps(self, factors: Sequence[Tensor], schedule: Sequence[int]) -> Iterator[Tensor]:
        return self._mttkrps(factors, schedule, ones=True)

    def ttm_chains(self, matrices: Matrices, schedule: Sequence[int]) -> Iterator[Tensor]:
        due = [*schedule]
        while due:
            # The product along one mode serves all the turns before that mode's own.
            runs = {
                mode: ([*takewhile(mode.__ne__, due)], matrix)
                for mode, matrix in enumerate(matrices)
                if matrix is not None
            }
            for mode in sorted(runs, key=lambda mode: -len(runs[mode][0])):
                run, matrix = runs[mode]
                if len(run) > 1 and self.budget.make_room(self._bytes_along(mode, len(matrix))):
                    partial = self._along(mode, matrix)
                    for turn in run:
                        yield partial.ttm_chain(without(without(matrices, mode), turn))
                    del partial, due[: len(run)]
                    break
            else:
                yield self.ttm_chain(without(matrices, due.pop(0)))

    def masked_by(self, mask_of: Callable[[int, int], Tensor]) -> "StreamedOperand":
        """With more cells missing. From a slab's first slice and its size comes a new mask."""

        def hiding(slab: Slab) -> Slab:
            mask = mask_of(slab.window[axis].start, slab.x.shape[axis])
            if self._incomplete:
                mask &= Observed(slab.mask).where(slab.x, (slice(None),))
            return slab._replace(mask=mask)

        assert self._peak is not None
        fewer = StreamedOperand(self._stream, self.modes, self.precision, self._peak, True)
        axis, fewer._hiding = self._stream.axis, hiding
        return fewer

    def filled(self, core: Tensor, factors: Matrices) -> TtmOperand:
        whole = copy(self)
        whole._incomplete, whole._peak, whole._filling = False, None, (core, [*factors])
        vars(whole).pop("squared_norm", None)
        return whole
