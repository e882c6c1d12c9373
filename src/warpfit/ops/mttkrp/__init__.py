"""MTTKRPs on a dimension tree: one pass over the tensor serves several modes in a row."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from warpfit.ops.khatri_rao import khatri_rao
from warpfit.ops.mttkrp import config
from warpfit.ops.observed import Observed
from warpfit.ops.tiling import around
from warpfit.ops.ttm import ttm, ttm_around
from warpfit.ops.ttv import ttv
from warpfit.runtime.device import is_gpu
from warpfit.runtime.precision import Precision


def mttkrps(
    x: Tensor,
    factors: Sequence[Tensor],
    schedule: Sequence[int],
    precision: Precision,
    peak: float | None = None,
    observed: Observed | None = None,
) -> Iterator[Tensor]:
    """Yield the MTTKRP `(columns, size)` of each mode in `schedule`.

    `x` and the `factors (columns, size)` are contiguous. Between two yields the caller may
    change, in place, the factor of the mode just served. The options are those of `ttm`.
    """
    for one_pass in config.plan(x.shape, len(factors[0]), tuple(schedule)):
        partial = contract(x, factors, one_pass, precision, peak, observed)
        products = serve(partial, factors, one_pass)
        del partial  # so that it is freed before the next pass allocates
        yield from products


def contract(
    x: Tensor,
    factors: Sequence[Tensor],
    one_pass: config.Pass,
    precision: Precision,
    peak: float | None,
    observed: Observed | None,
) -> Tensor:
    """The partial result of a pass: the columns, by the modes that it keeps."""
    first, stop = one_pass.first, one_pass.stop
    view = x.view(around(x.shape, first, stop))
    if one_pass.around:
        matrix = khatri_rao([*factors[:first], *factors[stop:]])
        return ttm_around(view, matrix, precision, peak=peak, observed=observed)
    matrix = khatri_rao(factors[first:stop])
    if observed is None and is_gpu(x.device) and config.suits_cublas(x.shape, x.itemsize, first):
        return matrix @ (x.T if first else x)
    return ttm(view, matrix, precision, columns_first=True, peak=peak, observed=observed)


def serve(partial: Tensor, factors: Sequence[Tensor], one_pass: config.Pass) -> Iterator[Tensor]:
    """Yield the MTTKRPs that a pass serves."""
    schedule = one_pass.serves
    # A stack of partial results, and the modes that each keeps.
    branch = [(one_pass.kept(len(factors)), partial)]
    for position, mode in enumerate(schedule):
        # What was contracted with this mode's factor is about to go stale.
        while mode not in branch[-1][0]:
            branch.pop()
        # Contracting first the modes that are due last lets each partial serve longest.
        due = [*schedule[position:], *range(len(factors))]
        while len(branch[-1][0]) > 1:
            kept, partial = branch[-1]
            axis = kept.index(max(kept, key=due.index))
            sizes = around([factors[m].shape[1] for m in kept], axis, axis + 1)
            reduced = ttv(partial.reshape(-1, *sizes), factors[kept[axis]])
            branch.append((kept[:axis] + kept[axis + 1 :], reduced))
        yield branch[-1][1].reshape(factors[mode].shape)
