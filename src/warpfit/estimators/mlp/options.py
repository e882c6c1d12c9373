"""The parameters of `MLPClassifier` and `MLPRegressor`, checked."""

import math
from dataclasses import dataclass
from typing import Any

from warpfit.data.inputs import checks
from warpfit.estimators.base.network import HIDDEN_ACTIVATIONS, for_each_layer, hidden_widths
from warpfit.estimators.base.on_device import auto_or
from warpfit.ops.layers.passes import OptimiserSettings
from warpfit.solvers.networks.pretraining import STRATEGIES

_TINY = 1e-37  # a smaller epsilon would be zero in float32


@dataclass(frozen=True)
class MLPOptions:
    widths: list[int]
    activations: list[str]
    pretrain: list[str | None]
    pretrain_iter: int | None
    rule: OptimiserSettings  # "sum" for L-BFGS
    rate: float
    schedule: str
    power_t: float
    alpha: float
    dropout: float
    batch: int
    shuffle: bool
    max_iter: int
    max_fun: int
    tol: float
    patience: float
    early_stopping: bool
    validation_fraction: float

    def batch_for(self, count: int) -> int:
        return count if self.rule.kind == "sum" else min(self.batch, count)

    @property
    def remedy(self) -> str:
        """What to advise if the fit diverges."""
        if self.rule.kind == "sum":
            return "Scale X and y"
        return f"Use a learning rate below learning_rate_init={self.rate:g}, or scale X and y"


def _optimiser_settings(model: Any) -> OptimiserSettings:
    solver = checks.one_of(model.solver, "solver", ["adam", "sgd", "lbfgs"])
    nesterov = checks.flag(model.nesterovs_momentum, "nesterovs_momentum")
    betas = checks.below_one(model.beta_1, "beta_1"), checks.below_one(model.beta_2, "beta_2")
    if (momentum := checks.non_negative(model.momentum, "momentum")) > 1:
        raise ValueError(f"momentum must be from 0 to 1, not {momentum}")
    return {
        "adam": OptimiserSettings(
            "adam", *betas, max(checks.positive(model.epsilon, "epsilon"), _TINY)
        ),
        "sgd": OptimiserSettings("nesterov" if nesterov else "sgd", momentum),
        "lbfgs": OptimiserSettings("sum"),
    }[solver]


def checked_options(model: Any) -> MLPOptions:
    widths, rule = hidden_widths(model.hidden_layer_sizes), _optimiser_settings(model)
    stochastic, patience = rule.kind != "sum", model.n_iter_no_change
    schedule = checks.one_of(
        model.learning_rate, "learning_rate", ["constant", "invscaling", "adaptive"]
    )
    if (dropout := checks.below_one(model.dropout, "dropout")) and not stochastic:
        raise ValueError("solver='lbfgs' cannot take dropout. Use solver='adam'")
    if patience != math.inf:
        patience = checks.at_least(patience, "n_iter_no_change", 1)
    return MLPOptions(
        widths=widths,
        activations=for_each_layer(model.activation, "activation", HIDDEN_ACTIVATIONS, len(widths)),
        pretrain=for_each_layer(model.pretrain, "pretrain", STRATEGIES, len(widths)),
        pretrain_iter=auto_or(checks.at_least, model.pretrain_iter, "pretrain_iter", 1),
        rule=rule,
        rate=checks.positive(model.learning_rate_init, "learning_rate_init"),
        schedule=schedule if model.solver == "sgd" else "constant",
        power_t=checks.non_negative(model.power_t, "power_t"),
        alpha=checks.non_negative(model.alpha, "alpha"),
        dropout=dropout,
        batch=auto_or(checks.at_least, model.batch_size, "batch_size", 1) or 200,
        shuffle=checks.flag(model.shuffle, "shuffle") and stochastic,
        max_iter=checks.at_least(model.max_iter, "max_iter", 1),
        max_fun=checks.at_least(model.max_fun, "max_fun", 1),
        tol=checks.non_negative(model.tol, "tol"),
        patience=patience,
        early_stopping=checks.flag(model.early_stopping, "early_stopping") and stochastic,
        validation_fraction=checks.below_one(model.validation_fraction, "validation_fraction"),
    )
