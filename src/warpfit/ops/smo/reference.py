from torch import Tensor

from warpfit.ops.smo.duals import Duals


def update_gradients(duals: Duals, rows: Tensor, slots: Tensor, changes: Tensor) -> None:
    for gradient, members, slot, change in zip(
        duals.gradient, duals.members, slots, changes, strict=True
    ):
        gradient -= change[slot >= 0] @ rows[slot[slot >= 0, None], members].double()
