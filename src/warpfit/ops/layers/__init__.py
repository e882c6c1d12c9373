"""Training steps of layered networks. See passes.py for how a step is described."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.layers import gpu, reference
from warpfit.ops.layers.passes import CLEAN, Phases, Product, Schedule, Update, is_sparse
from warpfit.ops.layers.sparse import SparseBatch
from warpfit.runtime.precision import Precision

_TERMS_AT_ONCE = 1e10  # with no kernel, between two reports of progress


def _trainer(phases: Phases, precision: Precision) -> gpu.Trainer | None:
    passes = [work for phase in phases for work in phase]
    updates, like = [work for work in passes if isinstance(work, Update)], passes[0].out
    if all(update.left.shape[1] == 1 for update in updates) and not any(map(is_sparse, passes)):
        spec = spec_for("online_layers", like)
        if spec and (trainer := gpu.online(passes, updates, spec)):
            return trainer
    spec = spec_for("batch_layers", like)
    return gpu.in_batches(phases, updates[0], precision, spec) if spec else None


def _terms(work: Product) -> float:
    """The multiplications of a pass, with as many more as its other work is worth."""
    left, (rows, columns) = work.left, work.out.shape
    entries = left.entries if isinstance(left, SparseBatch) else rows * left.shape[1]
    return max((entries + 32 * rows) * columns, 1e6)


class Program:
    """`run` takes the steps of a schedule, and returns the parts of their summed loss.

    It does not wait for the device. At most `steps_at_once` steps keep a call short. All updates
    must have the same kind of rule.
    """

    run: Callable[[Schedule], Tensor]

    def __init__(self, phases: Phases, precision: Precision) -> None:
        self._phases = phases  # the kernels hold only addresses
        passes = [work for phase in phases for work in phase]
        self.noises = {getattr(work, "noise", CLEAN).kind for work in passes} - {"none"}
        if trainer := _trainer(phases, precision):
            self.run, self.steps_at_once = trainer, trainer.steps_a_launch
            return
        terms = sum(_terms(work) for work in passes if isinstance(work, Product))
        self.steps_at_once = max(int(_TERMS_AT_ONCE / terms), 1)
        if runs_loops(passes[0].out.device) and self.noises <= {"drop"}:
            from warpfit.ops.layers.cpu.steps import Trainer

            self.run = Trainer(passes)
        else:
            self.run = partial(reference.train, phases)
