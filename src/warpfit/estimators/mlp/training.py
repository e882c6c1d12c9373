"""An MLP's epochs: its history, learning rate and stopping, which follow scikit-learn's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from warpfit.estimators.mlp.options import MLPOptions
from warpfit.solvers.networks import lbfgs
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer
from warpfit.solvers.networks.loss_checks import require_finite, warn_if_diverged

_LEAST_RATE = 1e-6


def reset_history(model: Any) -> None:
    model.t_, model.loss_curve_ = 0, []
    model.best_loss_ = model.validation_scores_ = model.best_validation_score_ = None
    model._moments, model._steps, model._rate_factor, model._idle_epochs = [], 0, 1.0, 0


@dataclass
class TrainingLoop:
    """It writes the history to `model`, and changes no list that was there."""

    model: Any
    options: MLPOptions
    layers: list[Layer]
    epochs: EpochRunner
    samples: int  # of an epoch
    score: Callable[[], float] | None  # on held-out samples
    report: Callable[[int, str], None]

    def run_lbfgs(self) -> bool:
        """Whether it converged."""
        model, options = self.model, self.options
        limits = {"maxiter": options.max_iter, "maxfun": options.max_fun, "gtol": options.tol}
        curve, converged = lbfgs.minimise(self.layers, self.epochs, self.report, **limits)
        model.loss_ = require_finite(curve[-1], len(curve), options.remedy)
        model.n_iter_, model.loss_curve_ = len(curve) - 1, model.loss_curve_ + curve[1:]
        return converged

    def run_epochs(self, limit: int, *, untrained: bool) -> bool:
        """Whether it stopped within `limit` epochs."""
        model, options, epochs = self.model, self.options, self.epochs
        model.loss_curve_, model.best_validation_score_ = [*model.loss_curve_], None
        model.validation_scores_ = [*(model.validation_scores_ or [])] if self.score else None
        model._rate_factor = 1.0 if options.schedule == "constant" else model._rate_factor
        before, best, stopped = epochs.probe() if untrained else 0.0, list[Tensor](), False
        for epoch in range(1, limit + 1):
            epochs.optimiser.rate = options.rate * model._rate_factor
            loss = require_finite(epochs.run(last=epoch == limit), epoch, options.remedy)
            model.n_iter_, model.loss_, model.t_ = epoch, loss, model.t_ + self.samples
            model.loss_curve_.append(loss)
            gain, note = self._record_improvement(), f"loss {loss:.5g}"
            if self.score:
                best = [layer.matrix.clone() for layer in self.layers] if gain > 0 else best
                note += f", validation {model.validation_scores_[-1]:.4f}"
            self.report(epoch, note)
            model._idle_epochs = 0 if gain >= options.tol else model._idle_epochs + 1
            if stopped := self._should_stop():
                break
        if before:
            warn_if_diverged(before, epochs.probe(), model.loss_curve_, options.remedy)
        for layer, matrix in zip(self.layers, best, strict=False):
            layer.matrix.copy_(matrix)
        return stopped

    def _record_improvement(self) -> float:
        """Record the epoch's loss or validation score. Returns how much it beats the best by."""
        model = self.model
        if self.score is None:
            best = math.inf if model.best_loss_ is None else model.best_loss_
            model.best_loss_ = min(best, model.loss_)
            return best - model.loss_
        best = -math.inf if model.best_validation_score_ is None else model.best_validation_score_
        model.validation_scores_.append(found := self.score())
        model.best_validation_score_ = max(best, found)
        return found - best

    def _should_stop(self) -> bool:
        """It also advances the schedule of the learning rate."""
        model, options = self.model, self.options
        if options.schedule == "invscaling":
            model._rate_factor = (model.t_ + 1) ** -options.power_t
        if model._idle_epochs <= options.patience:
            return False
        if options.schedule != "adaptive" or options.rate * model._rate_factor <= _LEAST_RATE:
            return True
        model._rate_factor, model._idle_epochs = model._rate_factor / 5, 0
        return False
