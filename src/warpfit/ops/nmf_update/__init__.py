"""The update of one factor of NMF, in place, from its products with the data."""

from torch import Tensor

from warpfit.ops.dispatch import runs_loops, spec_for
from warpfit.ops.nmf_update import config, reference
from warpfit.ops.nmf_update.factor import Factor, FactorUpdate
from warpfit.ops.row_step import config as rows
from warpfit.ops.tiling import add_splits


def rescale(values: Tensor, numerator: Tensor, denominator: Tensor, rule: FactorUpdate) -> None:
    """The multiplicative update, from the two sums of `gradient_parts`."""
    if (spec := spec_for("nmf_update", values)) is None:
        reference.rescale(values, add_splits(numerator), add_splits(denominator), rule)
    else:
        from warpfit.ops.nmf_update import gpu

        gpu.rescale(values, numerator, denominator, rule, spec)


def least_squares(
    own: Factor,
    other: Factor,
    products: Tensor,
    scale: float,
    rule: FactorUpdate,
    row_grams: Tensor | None = None,
) -> None:
    """The update under the squared error of the data times `scale`.

    `products` are of the data and `other.units`. Where cells are missing, coordinate descent takes
    `row_grams (models, 1 or size, rank, rank)`: each slice's Gram matrix of those units.
    """
    if (spec := spec_for("nmf_update", products)) is not None:
        from warpfit.ops.nmf_update import gpu

        if row_grams is None and (plan := config.plan(products.shape, products.itemsize, spec)):
            gpu.least_squares(own, other, products, scale, rule, plan, spec)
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
    elif runs_loops(targets.device):
        from warpfit.ops.nmf_update import cpu

        cpu.descend(own, other.gram, targets, rule)
    else:
        reference.descend(own, other.gram[:, None], targets, rule)
    own.refresh()
