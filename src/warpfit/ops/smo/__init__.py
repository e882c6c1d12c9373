"""The two halves of a round of sequential minimal optimisation."""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.smo import reference
from warpfit.ops.smo.duals import Duals, SetMatrices


def solve_sets(
    duals: Duals, sets: Tensor, matrices: SetMatrices, tol: float, most_steps: int
) -> Tensor:
    """Improve the variables `sets (problems, size)`, and return their changes.

    It updates `beta` and `steps`. Sets that are whole problems go all the way to `tol`, and update
    `gradient` too. A problem with a gap under `tol`, or that has made `most_steps`, does not move.
    """
    if (spec := spec_for("smo_sets", matrices.cells)) is not None:
        from warpfit.ops.smo import gpu

        return gpu.solve_sets(duals, sets, matrices, tol, most_steps, spec)
    from warpfit.ops.smo import cpu

    if sets.is_cpu:
        return cpu.solve_sets(duals, sets, matrices, tol, most_steps)
    cells, rows, columns = matrices
    if rows is not None and columns is not None:
        cells = cells[rows[..., None], columns[:, None]].flatten(0, 1)
    on_host = Duals(*(part.cpu() for part in duals))
    changes = cpu.solve_sets(on_host, sets.cpu(), SetMatrices(cells.cpu()), tol, most_steps)
    for part, changed in zip(duals, on_host, strict=True):
        part.copy_(changed)
    return changes.to(sets.device)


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
