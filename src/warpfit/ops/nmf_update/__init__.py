"""The update of one factor of NMF, in place, from its products with the data."""

from collections.abc import Iterable

import torch
from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.nmf_update import config, reference
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate, MovingFactor
from warpfit.ops.row_step import config as rows
from warpfit.ops.tiling import add_splits
from warpfit.runtime.cuda import rtc


def rescale(values: Tensor, numerator: Tensor, denominator: Tensor, rule: FactorUpdate) -> None:
    """The multiplicative update, from the two sums of `gradient_parts`."""
    if (spec := spec_for("nmf_update", values)) is None:
        reference.rescale(values, add_splits(numerator), add_splits(denominator), rule)
    else:
        from warpfit.ops.nmf_update import gpu

        gpu.rescale(values, numerator, denominator, rule, spec)


def _descend(
    own: Factor | MovingFactor, normal: Tensor, targets: Tensor, rule: FactorUpdate
) -> None:
    if (spec := spec_for("nmf_update", targets)) is None:
        return reference.descend(own, normal[:, None], targets, rule)
    from warpfit.ops.nmf_update import gpu

    plan = config.block_plan(targets.shape, targets.itemsize, spec)
    return gpu.in_blocks(own, normal, targets, rule, plan, spec)


def least_squares(
    own: Factor,
    other: Factor,
    products: Tensor,
    scale: float,
    rule: FactorUpdate,
    row_grams: Tensor | None = None,
    *,
    crowded: bool = False,
) -> None:
    """The update under the squared error of the data times `scale`.

    `products` are of the data and `other.units`. Where cells are missing, coordinate descent takes
    `row_grams (models, 1 or size, rank, rank)`: each slice's Gram matrix of those units. `crowded`
    is as in `config.plan`.
    """
    if (spec := spec_for("nmf_update", products)) is not None:
        from warpfit.ops.nmf_update import gpu

        plan = config.plan(products.shape, products.itemsize, spec, crowded)
        if row_grams is None and plan:
            gpu.least_squares(own, other.gram, products, scale, rule, plan, spec)
            return
        if row_grams is not None and products.shape[1] <= rows.LARGEST_RANK:
            teams = rows.plan(products.shape[1], spec)
            gpu.by_rows(own, other, products, scale, rule, row_grams, teams, spec)
            return
    lengths = other.lengths[..., None]
    targets = products * (lengths * scale).to(products.dtype)
    if row_grams is not None:
        reference.descend(own, row_grams.mul_((lengths * lengths.mT)[:, None]), targets, rule)
    elif not rule.passes:
        rescale(own.values, targets[None], (other.gram.to(targets.dtype) @ own.values)[None], rule)
    elif spec is None and runs_loops(targets.device):
        from warpfit.ops.nmf_update import cpu

        cpu.descend(own, other.gram, targets, rule)
    else:
        _descend(own, other.gram, targets, rule)
    own.refresh()


def move(
    own: MovingFactor, other_gram: Tensor, products: Tensor, scale: float, rule: FactorUpdate
) -> None:
    """Coordinate descent, from the products of the data and the other factor's values."""
    spec = spec_for("nmf_update", products)
    if spec and (plan := config.plan(products.shape, products.itemsize, spec, crowded=True)):
        from warpfit.ops.nmf_update import gpu

        gpu.least_squares(own, other_gram, products, scale, rule, plan, spec)
        return
    before = own.values.clone()
    _descend(own, other_gram, products * scale, rule)
    own.moves.copy_(own.values - before)
    torch.bmm(wide := own.values.double(), wide.mT, out=own.gram)


def compile_descents(ranks: Iterable[int], like: Tensor, *, moves: bool) -> None:
    """Build the crowded kernels of these ranks at the same time, which shortens a first run."""
    if (spec := spec_for("nmf_update", like)) is not None:
        from warpfit.ops.nmf_update import gpu

        plans = filter(None, (config.plan((1, r, 1), like.itemsize, spec, True) for r in ranks))
        rtc.compile_all(
            {gpu.module_for(plan, like.dtype, spec, descends=True, moves=moves) for plan in plans}
        )
