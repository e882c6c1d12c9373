"""From checked input to its operand."""

import torch

from warpfit.data.inputs.arrays import float_type
from warpfit.data.inputs.checked import CheckedInput, Placement
from warpfit.data.operands.make.dense import DenseBuilder, Workspace
from warpfit.data.operands.make.sparse import SparseBuilder, in_smaller_form
from warpfit.data.operands.make.standardisation import Standardisation
from warpfit.data.operands.make.values import ValueChecks
from warpfit.data.operands.protocols import Held

_IN_FLOAT64 = Placement(torch.float64, torch.device("cpu"))


def make_operand(
    source: CheckedInput,
    placement: Placement,
    standard: Standardisation | None = None,
    workspace: Workspace | None = None,
    columns: int = 0,
) -> Held:
    """`standard` centres and scales the data, and learns whatever it does not know yet.

    The data is streamed if it does not fit beside a solver's `workspace`. If MTTKRPs of many
    `columns` are nearly all of the job, sparse data may be held or streamed in dense tiles.
    """

    def had_values() -> bool:
        return make_operand(source, _IN_FLOAT64, None, lambda _: 0).squared_norm > 0

    was_sparse = source.sparse is not None
    if standard:
        source = in_smaller_form(source, placement)
    narrowed = (float_type(source.values), placement.dtype) == (torch.float64, torch.float32)
    checks = ValueChecks(
        source.name, source.signed, placement.dtype, had_values if narrowed else None
    )
    operand: Held
    if source.sparse is None:
        operand = DenseBuilder(source, placement, checks).operand(standard, workspace)
    else:
        operand = SparseBuilder(source, placement, checks, columns).operand(standard, workspace)
    if was_sparse and standard and standard.center is not None:
        # Dense cells are rounded once they are centred. Entries and an offset beside them are not.
        operand.leeway = 100 * torch.finfo(operand.dtype).eps
    if operand.missing and not operand.squared_norm and not operand.missing.seen[0].any():
        raise ValueError(f"{source.name} has no observed cell: all are missing")
    return operand
