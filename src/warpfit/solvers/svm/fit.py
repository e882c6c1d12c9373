"""One class against one. Samples are sorted by class, and a pair's first class is the positive."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from warpfit.ops.smo.duals import Duals
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.kernel_space import KernelSpace
from warpfit.solvers.svm.cache import RowCache
from warpfit.solvers.svm.plan import plan_for
from warpfit.solvers.svm.rounds import kkt_violations, rounds


@dataclass
class PairSolutions:
    """The binary SVM of each pair of classes."""

    coefficients: Tensor  # (classes − 1, samples): against each other class in turn
    intercepts: Tensor  # this and the rest have one for each pair
    gaps: Tensor
    steps: Tensor

    def record(self, numbers: Tensor, pairs: Tensor, duals: Duals) -> None:
        problem, variable = duals.beta.nonzero(as_tuple=True)
        beta = duals.beta[problem, variable]
        against = torch.where(beta > 0, pairs[problem, 1] - 1, pairs[problem, 0])
        self.coefficients[against, duals.members[problem, variable]] = beta
        top, bottom = (violation.amax(1) for violation in kkt_violations(duals))
        free = (duals.low < duals.beta) & (duals.beta < duals.high)
        mean = (duals.gradient * free).sum(1) / free.sum(1)
        self.intercepts[numbers] = torch.where(free.any(1), mean, (top - bottom) / 2)
        self.gaps[numbers], self.steps[numbers] = top + bottom, duals.steps


def _duals(pairs: Tensor, sizes: Tensor, bounds: Tensor, length: int) -> Duals:
    starts, place = sizes.cumsum(0) - sizes, torch.arange(length, device=bounds.device)
    (first, second), (size, _) = starts[pairs].split(1, 1), sizes[pairs].split(1, 1)
    positive, inside = place < size, place < sizes[pairs].sum(1, keepdim=True)
    members = place + torch.where(positive, first, second - size)
    members.clamp_(max=len(bounds) - 1)
    limits = bounds[members] * inside
    return Duals(
        members,
        beta=torch.zeros_like(limits),
        gradient=2 * positive.double() - 1,
        low=-limits * ~positive,
        high=limits * positive,
        steps=torch.zeros_like(pairs[:, 0]),
    )


def fit_pairs(
    space: KernelSpace,
    sizes: np.ndarray,
    bounds: Tensor,
    *,
    tol: float,
    most_steps: int,
    cache_bytes: int | None,
    budget: int | None,
    progress: bool | None,
) -> PairSolutions:
    """`sizes` has each class's samples, and `bounds` each sample's C. An empty class never wins."""
    device, pairs = bounds.device, np.column_stack(np.triu_indices(len(sizes), 1))
    contested = np.flatnonzero(sizes[pairs].all(1))
    lengths = sizes[pairs[contested]].sum(1)
    plan = plan_for(space.centres, lengths, len(sizes), cache_bytes, budget)
    solutions = PairSolutions(
        bounds.new_zeros(len(sizes) - 1, len(bounds)),
        bounds.new_tensor(np.sign(sizes[pairs[:, 0]] - sizes[pairs[:, 1]])),
        bounds.new_zeros(len(pairs)),
        bounds.new_zeros(len(pairs), dtype=torch.int64),
    )
    cache, done = RowCache(space, plan.cache_rows), 0
    all_pairs, all_sizes = (torch.from_numpy(part).to(device) for part in (pairs, sizes))
    with progress_bar("SVC", len(contested), progress) as update:

        def tick() -> None:
            update(done, "pairs of classes")

        for group in plan.groups:
            numbers = torch.from_numpy(contested[group]).to(device)
            duals = _duals(all_pairs[numbers], all_sizes, bounds, lengths[group[0]])
            for which, solved in rounds(duals, space, cache, plan.set_size, tol, most_steps, tick):
                solutions.record(numbers[which], all_pairs[numbers[which]], solved)
                done += len(which)
        tick()
    return solutions
