"""The best W for a fixed H."""

from torch import Tensor

from warpfit.data.operand import Operand, row_grams
from warpfit.runtime.memory import require
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.loadings import solve_rows
from warpfit.solvers.nmf.fit import Fitted, fit
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.steps import bytes_needed
from warpfit.solvers.subspace import unit_rows


def least_squares_usages(problem: Problem, h: Tensor) -> Tensor:
    """W for the squared error, from one pass over the data. Both are in the problem's units."""
    operand, (l1, l2) = problem.operand, problem.penalties(0)
    units, lengths = unit_rows(h.double())
    targets = problem.product(units, 0).T * lengths - l1
    if operand.missing is None:
        normal = (units @ units.T)[None]
    else:
        factors = [h.new_zeros(1, len(h), len(targets)), units[None].to(h.dtype)]
        normal = next(row_grams(operand.missing, factors, [0]))[0]
    normal *= lengths * lengths[:, None]
    normal.diagonal(0, 1, 2).add_(l2)
    rows = solve_rows(normal, targets, True, operand.noise)
    return rows.where(targets > 0, 0).T.to(h.dtype).contiguous()


def encode(
    operand: Operand, settings: Settings, h: Tensor, progress: bool | None
) -> tuple[Problem, Fitted]:
    """A fit that keeps `h`, which is in the user's units, and the problem that has the fit's."""
    rank, remedy = len(h), "Transform fewer samples at a time"
    require(bytes_needed(operand, rank, 1, settings), operand.device, remedy)
    problem = Problem(operand, settings, h)
    scaled = problem.in_own_units(h, 1)
    if settings.beta == 2:
        fitted = Fitted(0, [least_squares_usages(problem, scaled), scaled], 1, True)
    else:
        level = problem.mean * operand.shape[1] / (float(scaled.sum()) or 1)
        values = [scaled.new_full((1, rank, operand.shape[0]), level), scaled[None]]
        with progress_bar("NMF iterations", settings.max_iter, progress) as update:
            [fitted] = fit(problem, values, lambda done: update(done, ""), modes=[0])
    return problem, fitted
