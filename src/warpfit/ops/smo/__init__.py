"""The two halves of a round of sequential minimal optimisation."""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.smo import reference
from warpfit.ops.smo.duals import Duals


def solve_sets(duals: Duals, sets: Tensor, kernel: Tensor, tol: float, most_steps: int) -> Tensor:
    """Improve the variables `sets (problems, size)`, whose matrices are `kernel`.

    Returns their changes. It updates `beta` and `steps`, but not `gradient`. A problem whose gap is
    under `tol`, or that has made `most_steps`, does not move.
    """
    if (spec := spec_for("smo_sets", kernel)) is not None:
        from warpfit.ops.smo import gpu

        return gpu.solve_sets(duals, sets, kernel, tol, most_steps, spec)
    from warpfit.ops.smo import cpu

    on_host = Duals(*(part.cpu() for part in duals))
    changes = cpu.solve_sets(on_host, sets.cpu(), kernel.cpu(), tol, most_steps)
    duals.beta.copy_(on_host.beta)
    duals.steps.copy_(on_host.steps)
    return changes.to(kernel.device)


def update_gradients(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    """Subtract each change times its kernel row, `rows[slot]`. A negative slot is skipped."""
    if spec_for("smo_gradients", rows) is not None:
        from warpfit.ops.smo import gradients

        gradients.update_gradients(duals, rows, slots, changes)
    elif runs_loops(rows.device):
        from warpfit.ops.smo import cpu

        cpu.update_gradients(duals, rows, slots, changes)
    else:
        reference.update_gradients(duals, rows, slots, changes)
