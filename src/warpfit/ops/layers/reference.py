"""Training steps in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warpfit.ops.layers.noise import with_noise
from warpfit.ops.layers.passes import (
    Activate,
    Compare,
    Differentiate,
    Load,
    OptimiserSettings,
    Pass,
    Phases,
    Schedule,
    Update,
)

# Each may overwrite its argument.
ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda scores: scores,
    "logistic": Tensor.sigmoid_,
    "tanh": Tensor.tanh_,
    "relu": Tensor.relu_,
    "exp": Tensor.exp_,
    "softmax": lambda scores: scores.softmax(1),
}
# From the units' outputs.
_DERIVATIVES: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.ones_like,
    "logistic": lambda y: y * (1 - y),
    "tanh": lambda y: 1 - y * y,
    "relu": Tensor.sign,
}
# From scores and targets. The gradient of each is the activation's output less the target.
_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda z, t: (z - t).square_().mul_(0.5),
    "logistic": lambda z, t: torch.nn.functional.softplus(z, threshold=40).sub_(t * z),
    "exp": lambda z, t: t.xlogy(t) - t * z - t + z.exp(),
    "softmax": lambda z, t: z.log_softmax(1).mul_(t).neg_(),
}


class Step(NamedTuple):
    rows: Tensor
    shares: Tensor
    rate: float
    decay: float
    key: int


def _load(load: Load, step: Step) -> None:
    source = load.source
    rows = (
        source.index_select(0, step.rows)
        if isinstance(source, Tensor)
        else source[step.rows].to_dense()
    )
    if load.labels:
        load.out.zero_().scatter_(1, rows.long(), 1)
    else:
        load.out.copy_(with_noise(rows, load.noise, step.key))


def adaptive_step(
    weights: Tensor, velocity: Tensor, last: Tensor, size: Tensor, gradient: Tensor, momentum: float
) -> None:
    """A weight's step size grows while its gradient keeps its sign."""
    kept = last.sign_().mul_(gradient) > 0
    torch.where(kept, 1.2 * size, 0.8 * size, out=size).clamp_(1e-6, 10)
    last.copy_(gradient)
    weights.addcmul_(velocity.mul_(momentum).sub_(gradient), size)


def _move(
    weights: Tensor, moments: Tensor, gradient: Tensor, rule: OptimiserSettings, rate: float
) -> None:
    first = moments[0]
    if rule.kind == "sum":
        first.add_(gradient, alpha=rate)
    elif rule.kind == "adam":
        first.lerp_(gradient, 1 - rule.momentum)
        moments[1].lerp_(gradient.square_(), 1 - rule.beta_2)
        spread = torch.sqrt(moments[1], out=gradient).add_(rule.epsilon)
        weights.addcdiv_(first, spread, value=-rate)
    elif rule.kind == "adaptive":
        _, last, size = moments
        adaptive_step(
            weights, first, last, size.masked_fill_(size == 0, rate), gradient, rule.momentum
        )
    else:
        first.mul_(rule.momentum).sub_(gradient, alpha=rate)
        if rule.kind == "nesterov":
            weights.add_(first, alpha=rule.momentum).sub_(gradient, alpha=rate)
        else:
            weights.add_(first)


def _update(update: Update, gradient: Tensor, step: Step) -> Tensor | float:
    penalty: Tensor | float = 0.0
    if step.decay:
        decaying = update.out[update.decaying]
        penalty = torch.linalg.vector_norm(decaying, dim=1).square().sum() * (step.decay / 2)
        gradient[update.decaying].add_(decaying, alpha=step.decay)
    _move(update.out, update.moments, gradient, update.rule, step.rate)
    return penalty


def _apply(work: Pass, step: Step, following: Step) -> Tensor | float:
    """What the pass adds to the loss."""
    if isinstance(work, Load):
        _load(work, following if work.ahead else step)
        return 0.0
    left = work.left
    sums = (left if isinstance(left, Tensor) else left.stacked(left.source[step.rows])) @ work.right
    match work:
        case Activate():
            units = ACTIVATE[work.activation](sums)
            if work.weighted is not None:
                work.weighted[:, -1:] = work.sign * step.shares
                torch.mul(units, work.weighted[:, -1:].clone(), out=work.weighted[:, :-1])
            work.out.copy_(with_noise(units, work.noise, step.key))
        case Compare():
            losses = _LOSSES[work.activation](sums, work.targets).mul_(step.shares)
            torch.mul(ACTIVATE[work.activation](sums).sub_(work.targets), step.shares, out=work.out)
            return losses.sum() * work.scale
        case Differentiate():
            units = work.units if work.noise.gain == 1 else work.units / work.noise.gain
            derivatives = _DERIVATIVES[work.activation](units)
            torch.mul(with_noise(sums, work.noise, step.key), derivatives, out=work.out)
        case Update():
            return _update(work, sums, step)
    return 0.0


def train(phases: Phases, schedule: Schedule) -> Tensor:
    passes = [work for phase in phases for work in phase]
    like = passes[0].out
    rows = torch.from_numpy(schedule.rows).to(like.device)
    shares = torch.from_numpy(schedule.shares).to(like)[..., None]

    def step_at(i: int) -> Step:
        scalars = float(schedule.rates[i]), float(schedule.decays[i]), int(schedule.keys[i])
        return Step(rows[i], shares[i], *scalars)

    step, total = step_at(0), like.new_zeros(1, dtype=torch.float64)
    for work in passes:
        if isinstance(work, Load) and work.ahead:
            _load(work, step)
    for i, count in enumerate(schedule.counts):
        following = step_at(min(i + 1, len(rows) - 1))
        losses = [_apply(work, step, following) for work in passes]
        total += sum(loss for loss in losses if isinstance(loss, Tensor)) * float(count)
        step = following
    return total
