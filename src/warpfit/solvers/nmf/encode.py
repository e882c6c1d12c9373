"""The best W for a fixed H. Factors are `(rank, size)`, in a problem's units."""

from functools import partial

from torch import Tensor

from warpfit.data.operands.protocols import NmfOperand
from warpfit.ops import nmf_update
from warpfit.ops.nnls import SETTLED
from warpfit.runtime.cuda.graph import Graphs
from warpfit.solvers.driver import Driver, Method, Status, Step
from warpfit.solvers.loadings import solve_rows
from warpfit.solvers.mixed_precision import FINISHING_STEPS
from warpfit.solvers.nmf.fit import Fitted
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.nmf.steps import bytes_needed, multiplicative_rule
from warpfit.solvers.nmf.stopping import CHECK_INTERVAL
from warpfit.solvers.subspace import unit_rows

_MOMENTUM = 0.85
_EVEN_SHARE = 0.02  # of a multiplicative start, since a zero would stay zero
_ROUGH = 1e-5  # how far that start must settle
_LEAST_NOISE = 1e-7  # it damps the start, so rounding does not choose among equally good W


def _least_squares(problem: Problem, h: Tensor, l1: float, l2: float, settled: float) -> Tensor:
    """From one pass over the data."""
    operand, (units, lengths) = problem.operand, unit_rows(h.double())
    targets = problem.product(units, 0).T * lengths - l1
    if operand.missing is None:
        normal = (units @ units.T)[None]
    else:
        factors = [h.new_zeros(1, len(h), len(targets)), units[None].to(h.dtype)]
        normal = next(operand.missing.row_grams(factors, [0]))[0]
    normal *= lengths * lengths[:, None]
    normal.diagonal(0, 1, 2).add_(l2)
    rows = solve_rows(normal, targets, True, max(operand.noise, _LEAST_NOISE), settled)
    return rows.where(targets > 0, 0).T.to(h.dtype).contiguous()


def _multiplicative_start(problem: Problem, h: Tensor) -> Tensor:
    """Least squares, where one pass gives it, and a little of every component."""
    sums = h.sum(1, keepdim=True)
    even = (problem.slice_sums / len(h) / sums).where(sums > 0, 0).to(h.dtype)
    if problem.operand.missing:
        return even / problem.observed_share
    return _least_squares(problem, h, 0, 0, _ROUGH).lerp_(even, _EVEN_SHARE)


class _MultiplicativeUsages(Method[Fitted]):
    """The plain rule crawls. With H fixed, momentum is safe, and spares most updates."""

    title, check_interval = "NMF usages", CHECK_INTERVAL

    def __init__(self, problem: Problem, h: Tensor, w: Tensor) -> None:
        self._problem, self._h, self.max_iter = problem, h[None], problem.settings.max_iter
        self._rule = multiplicative_rule(problem, 0)
        self._w = problem.operand.shards.own(w, 0)[None]

    def stepper(self, graphs: Graphs) -> Step:
        problem, operand, w, h = self._problem, self._problem.operand.local, self._w, self._h
        ahead, tol = w.clone(), problem.settings.tol
        first = last = problem.errors([w, h])[0]

        def update() -> None:
            sums = operand.gradient_parts([ahead, h], 0, problem.loss)
            nmf_update.rescale(ahead, *sums, self._rule)
            ratio = (ahead / w).nan_to_num_(1).clamp_(0.5, 2)
            w.copy_(ahead)
            ahead.mul_(ratio.pow_(_MOMENTUM))

        def step(count: int) -> None:
            nonlocal last
            for _ in range(count):
                replay()
            if count == CHECK_INTERVAL:
                before, last = last, problem.errors([w, h])[0]
                self.statuses[0].converged = tol > 0 and abs(before - last) <= tol * first

        replay = graphs.replay(update, operand.device, capture=operand.capturable)
        return step

    def finish(self, models: list[int]) -> list[Fitted]:
        w = self._problem.operand.shards.whole(self._w[0], 0)
        factors = [w.masked_fill_(w <= self._rule.least, 0), self._h[0]]
        return [Fitted(0, factors, self.n_iter, self.statuses[0].converged)]


def usages(problem: Problem, h: Tensor, progress: bool | None) -> Fitted:
    settings = problem.settings
    if settings.beta == 2 and not (problem.operand.missing and settings.solver != "cd"):
        settled = max((settings.tol / 100) ** 2, SETTLED)
        return Fitted(0, [_least_squares(problem, h, *problem.penalties(0), settled), h], 1, True)
    driver = Driver(progress, group=problem.operand.shards.group)
    rough = problem.rough(partial(bytes_needed, problem.operand, len(h), 1, settings))
    swept, swept_h = (rough, h.float()) if rough else (problem, h)
    method = _MultiplicativeUsages(swept, swept_h, _multiplicative_start(swept, swept_h))
    (fitted,) = driver.fit(method)
    if rough is None:
        return fitted
    method = _MultiplicativeUsages(problem, h, fitted.factors[0].double())
    method.n_iter, method.statuses = fitted.n_iter, [Status()]
    if is_settled := fitted.converged and rough.settings.tol == settings.tol:
        method.max_iter = fitted.n_iter + FINISHING_STEPS
    final = driver.go_on(method, 0)
    return final._replace(converged=is_settled or final.converged)


def polished(problem: Problem, fitted: Fitted, progress: bool | None) -> tuple[list[Tensor], float]:
    """A fit's factors, with W as `encode` would find it unless that is worse; their divergence."""
    own = (fitted.factors, problem.divergence(fitted.factors))
    if not (tol := problem.settings.tol):
        return own
    factors = usages(problem, fitted.factors[1], progress).factors
    found = (factors, problem.divergence(factors))
    slack = (10 * problem.operand.noise * problem.loss.scale) ** 2 * problem.operand.squared_norm
    good = problem.objective(*found) <= (1 + tol) * problem.objective(*own) + slack
    return found if good else own


def encode(
    operand: NmfOperand, settings: Settings, h: Tensor, progress: bool | None
) -> tuple[Problem, Fitted]:
    """A fit that keeps `h`, which is in the user's units, and the problem that has the fit's."""
    remedy = "Transform fewer samples at a time"
    operand.budget.require(bytes_needed(operand, len(h), 1, settings), remedy)
    problem = Problem(operand, settings, h)
    return problem, usages(problem, problem.in_own_units(h, 1), progress)
