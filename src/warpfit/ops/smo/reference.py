from torch import Tensor

from warpfit.ops.smo.duals import Duals


def update_slopes(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    for slope, members, slot, change in zip(
        duals.slope, duals.members, slots, changes, strict=True
    ):
        slope -= change[slot >= 0] @ rows[slot[slot >= 0, None], members].double()
