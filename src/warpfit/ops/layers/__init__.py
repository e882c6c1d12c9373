"""Training steps of layered networks. See passes.py for how a step is described."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from warpfit.ops.dispatch import spec_for
from warpfit.ops.layers import gpu, reference
from warpfit.ops.layers.passes import Phases, Product, Schedule, Update
from warpfit.runtime.precision import Precision

_TERMS_AT_ONCE = 1e10  # of the reference, between two reports of progress


def _trainer(phases: Phases, precision: Precision) -> gpu.Trainer | None:
    passes = [work for phase in phases for work in phase]
    updates, like = [work for work in passes if isinstance(work, Update)], passes[0].out
    if all(update.left.shape[1] == 1 for update in updates):
        spec = spec_for("online_layers", like)
        if spec and (trainer := gpu.online(passes, updates, spec)):
            return trainer
    spec = spec_for("batch_layers", like)
    return gpu.in_batches(phases, updates[0], precision, spec) if spec else None


class Program:
    """`run` takes the steps of a schedule, and returns the parts of their summed loss.

    It does not wait for the device. At most `steps_at_once` steps keep a call short. All updates
    must have the same kind of rule.
    """

    run: Callable[[Schedule], Tensor]

    def __init__(self, phases: Phases, precision: Precision) -> None:
        self._phases = phases  # the kernels hold only addresses
        if (trainer := _trainer(phases, precision)) is None:
            products = [work for phase in phases for work in phase if isinstance(work, Product)]
            terms = sum(max(work.out.numel() * (work.left.shape[1] + 32), 1e6) for work in products)
            self.run = partial(reference.train, phases)
            self.steps_at_once = max(int(_TERMS_AT_ONCE / terms), 1)
        else:
            self.run, self.steps_at_once = trainer, trainer.steps_a_launch
