"""Training steps of layered networks. See passes.py for how a step is described."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from warpfit.ops.layers import reference
from warpfit.ops.layers.passes import Phases, Product, Schedule
from warpfit.runtime.device import spec_for
from warpfit.runtime.precision import Precision

_TERMS_AT_ONCE = 1e10  # of the reference, between two reports of progress


class Program:
    """`run` takes the steps of a schedule, and returns the parts of their summed loss.

    It does not wait for the device. At most `steps_at_once` steps keep a call short. All updates
    must have the same kind of rule.
    """

    run: Callable[[Schedule], Tensor]

    def __init__(self, phases: Phases, precision: Precision) -> None:
        self._phases = phases  # the kernels hold only addresses
        if (spec := spec_for(phases[0][0].out)) is None:
            products = [work for phase in phases for work in phase if isinstance(work, Product)]
            terms = sum(max(work.out.numel() * (work.left.shape[1] + 32), 1e6) for work in products)
            self.run = partial(reference.train, phases)
            self.steps_at_once = max(int(_TERMS_AT_ONCE / terms), 1)
        else:
            from warpfit.ops.layers import gpu

            self.run = trainer = gpu.trainer(phases, precision, spec)
            self.steps_at_once = trainer.steps_a_launch
