"""How `MLPClassifier` and `MLPRegressor` are fitted. Random draws follow scikit-learn's."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs.samples import Samples
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.base.dense import on_host, require_shapes
from warpfit.estimators.base.network import BaseNetwork, restore_moments
from warpfit.estimators.base.targets import as_sample_weight
from warpfit.estimators.mlp.options import MLPOptions, checked_options
from warpfit.estimators.mlp.training import TrainingLoop, reset_history
from warpfit.ops.layers import Program
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.driver import warn_of_no_convergence
from warpfit.solvers.networks import loss_checks
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer, propagate, require_network_memory
from warpfit.solvers.networks.pretraining import pretrain
from warpfit.solvers.networks.steps import Optimiser, Targets, backpropagation

_MODULES = {
    "identity": torch.nn.Identity,
    "logistic": torch.nn.Sigmoid,
    "tanh": torch.nn.Tanh,
    "relu": torch.nn.ReLU,
}
_RISE = 100  # of the loss, which counts as divergence in a later fit
_MERGED_ROWS = 200  # the default batch


def _merge_duplicates(
    x: Tensor, targets: Targets, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """One row for each distinct sample that counts, in a fixed order, and each row's weight.

    A weight of 2 then gives what a repeat gives, where rounding would soon set them apart.
    """
    table = torch.cat([x, targets.values], 1).numpy(force=True)
    whole_rows = table.view(f"V{table[0].nbytes}")[:, 0]
    _, rows, kinds = np.unique(whole_rows, return_index=True, return_inverse=True)
    totals = np.bincount(rows[kinds], weights, len(x))
    return rows[totals[rows] > 0], totals


@dataclass(eq=False, repr=False)
class BaseMLP(BaseNetwork):
    """The parameters and the fit that `MLPClassifier` and `MLPRegressor` share."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("coefs_", "intercepts_", "n_features_in_", "n_outputs_", "n_layers_", "out_activation_"),
        *("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
        *("n_iter_", "t_", "_activations", "_moments", "_steps", "_rate_factor", "_idle_epochs"),
    )

    hidden_layer_sizes: Any = (100,)
    _: KW_ONLY
    activation: Any = "relu"
    solver: str = "adam"
    alpha: float = 1e-4
    batch_size: int | str = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    tol: float = 1e-4
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: float = 0.0
    pretrain: Any = None
    pretrain_iter: int | str = "auto"
    random_state: Any = None
    verbose: int = 0
    dtype: Any = "float32"
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def _targets(self, y: Any, x: Tensor, *, fresh: bool) -> Targets:
        """If `fresh`, it also sets `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _validation_score(
        self, outputs: Tensor, expected: Tensor, weights: np.ndarray | None
    ) -> float:
        raise NotImplementedError

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return None

    def fit(self, X: Any, y: Any, X_unlabeled: Any = None, *, sample_weight: Any = None) -> Self:
        """Pre-train the hidden layers if `pretrain` is set, then train the whole network.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class, or the value, of each sample. It may have a column for each of several
            values, or a column of 0 and 1 for each of several labels.
        X_unlabeled : array-like or sparse matrix of shape (n_more, n_features), default=None
            More samples, which join `X` in the pre-training only. It needs `pretrain`.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts in the loss. None gives each a weight of 1.

        Returns
        -------
        self
            The fitted estimator.
        """
        fresh = not (self.warm_start and hasattr(self, "coefs_"))
        with self._fitting(X, fresh=fresh) as x:
            self._fit(x, self._targets(y, x, fresh=fresh), sample_weight, X_unlabeled, fresh=fresh)
        return self

    def _fit(
        self,
        x: Tensor,
        targets: Targets,
        sample_weight: Any,
        unlabelled: Any = None,
        *,
        fresh: bool,
        one_epoch: bool = False,
    ) -> None:
        options, generator = checked_options(self), legacy_generator(self.random_state)
        weights = as_sample_weight(sample_weight, len(x))
        if one_epoch and options.early_stopping:
            raise ValueError("partial_fit cannot stop early. Set early_stopping=False")
        if unlabelled is not None and not (fresh and any(options.pretrain)):
            raise ValueError(
                "X_unlabeled is for the pre-training of a new model. Set pretrain='rbm' or "
                "'autoencoder'. If these are weights, pass them as sample_weight="
            )
        widths = [x.shape[1], *options.widths, self.n_outputs_]
        require_network_memory(widths, options.batch_for(len(x)), x)
        if fresh:
            layers = self._start(self._with_unlabelled(x, unlabelled), widths, options, generator)
        else:
            layers = self._resume(x, options)

        rows, score = np.arange(len(x)), None
        if options.early_stopping:
            rows, held_out = self._split(rows, targets, options, generator)
            score = self._validator(layers, x, targets, weights, held_out)
        samples = len(rows)
        one_small_batch = len(x) <= min(options.batch_for(len(x)), _MERGED_ROWS)
        if one_small_batch and not (one_epoch or score or options.dropout):
            rows, weights = _merge_duplicates(x, targets, weights)
        optimiser, batch = Optimiser(options.rule, 1.0, options.alpha), options.batch_for(len(rows))
        if one_epoch:
            restore_moments(optimiser, self._moments, self._steps, x)
        else:
            self._rate_factor, self._idle_epochs, self.best_loss_ = 1.0, 0, None
        phases = backpropagation(layers, x, targets, batch, optimiser, dropout=options.dropout)
        seed = int(generator.randint(2**31)) if options.dropout else 0
        shuffle = generator.permutation if options.shuffle else None
        program = Program(phases, self.precision)
        epochs = EpochRunner(program, optimiser, rows, batch, shuffle, seed, weights)

        name, limit = type(self).__name__, 1 if one_epoch else options.max_iter
        with progress_bar(name, limit, False if one_epoch else self._progress) as report:
            loop = TrainingLoop(self, options, layers, epochs, samples, score, report)
            if options.rule.kind == "sum":
                converged = loop.run_lbfgs()
                self._moments: list[np.ndarray] = []
            else:
                converged = loop.run_epochs(limit, untrained=fresh and not one_epoch)
                self._moments = [on_host(optimiser.moments[i]) for i in range(len(layers))]
        # No loss has seen the last step.
        if not torch.stack([layer.matrix.isfinite().all() for layer in layers]).all():
            loss_checks.require_finite(math.nan, self.n_iter_, options.remedy)
        self._store_layers(layers)
        self._steps: int = optimiser.steps
        if options.tol and not (converged or one_epoch):
            limits = "max_iter and max_fun" if options.rule.kind == "sum" else "max_iter"
            remedy = f"Raise {limits} or tol, or scale the data"
            warn_of_no_convergence(name, self.n_iter_, "iterations", remedy)
        if self.loss_curve_ and not fresh:
            self._warn_if_loss_rose(targets, options.remedy)

    def _warn_if_loss_rose(self, targets: Targets, remedy: str) -> None:
        """A trained network has no untrained loss to go by. The targets' size stands in for it."""
        first, level = self.loss_curve_[0], self.loss_ / _RISE
        if level > first and level > float(targets.values.square().mean()):
            loss_checks.warn_of_rise(first, self.loss_, remedy)

    def _validator(
        self,
        layers: list[Layer],
        x: Tensor,
        targets: Targets,
        weights: np.ndarray | None,
        rows: np.ndarray,
    ) -> Callable[[], float]:
        inputs, expected = x[rows], targets.values[rows]
        chosen = None if weights is None else weights[rows]
        if chosen is not None and not chosen.any():
            raise ValueError("every sample held out for early stopping has a sample_weight of zero")
        return lambda: self._validation_score(propagate(layers, inputs), expected, chosen)

    def _with_unlabelled(self, x: Tensor, unlabelled: Any) -> Tensor:
        if unlabelled is None:
            return x
        more = Samples(given := as_samples(unlabelled, "X_unlabeled"), "X_unlabeled")
        if more.shape[1] != x.shape[1]:
            raise ValueError(f"X_unlabeled has {more.shape[1]} features, but X has {x.shape[1]}")
        if hasattr(unlabelled, "columns") or hasattr(unlabelled, "coords"):
            self._check_features(unlabelled, given, reset=False)
        require(x.nbytes + 2 * math.prod(more.shape) * x.itemsize, x.device, "Use fewer rows")
        return torch.cat([x, more.place(x.dtype, x.device)])

    def _start(
        self, x: Tensor, widths: list[int], options: MLPOptions, generator: np.random.RandomState
    ) -> list[Layer]:
        self._activations = options.activations
        # A layer's scale suits its units, and the output layer's those below it.
        gains = [2 if activation == "logistic" else 6 for activation in options.activations]
        gains += gains[-1:] or [6]
        activations = [*options.activations, self.out_activation_]
        layers = [
            Layer.random(*sizes, activation, generator, x, gain)
            for sizes, activation, gain in zip(pairwise(widths), activations, gains, strict=True)
        ]
        setting = options.pretrain_iter, generator, self.precision, self._progress
        pretrain(layers[:-1], options.pretrain, x, *setting)
        self.n_layers_ = len(layers) + 1
        reset_history(self)
        return layers

    def _resume(self, x: Tensor, options: MLPOptions) -> list[Layer]:
        widths = [len(bias) for bias in self.intercepts_[:-1]]
        if (widths, self._activations) != (options.widths, options.activations):
            raise ValueError(
                f"the fitted hidden layers are {widths} with {self._activations}, so "
                "hidden_layer_sizes and activation cannot change. Fit afresh"
            )
        return self._layers([*self._activations, self.out_activation_], x)

    def _split(
        self,
        rows: np.ndarray,
        targets: Targets,
        options: MLPOptions,
        generator: np.random.RandomState,
    ) -> list[np.ndarray]:
        share = options.validation_fraction
        if not 2 <= math.ceil(share * len(rows)) < len(rows):
            raise ValueError(
                f"early stopping needs 2 samples to validate on and 1 to train on, but "
                f"validation_fraction is {share} and n_samples={len(rows)}"
            )
        return train_test_split(
            rows, test_size=share, random_state=generator, stratify=self._strata(targets)
        )

    def _network(self, template: Tensor, output: str | None = None) -> Callable[[Tensor], Tensor]:
        activations = [*self._activations, output or self.out_activation_]
        return partial(propagate, self._layers(activations, template))

    def to_torch(self) -> torch.nn.Sequential:
        """Copy the fitted network into a PyTorch module.

        Returns
        -------
        torch.nn.Sequential
            The network, on the CPU and in evaluation mode. It ends with a linear layer, so it gives
            a classifier's logits, or the logarithm of the mean for `loss="poisson"`. Two classes
            have one logit.
        """
        check_is_fitted(self)
        modules: list[torch.nn.Module] = []
        for i, (weights, bias) in enumerate(zip(self.coefs_, self.intercepts_, strict=True)):
            linear = torch.nn.Linear(len(weights), len(bias), device="meta")  # draws nothing
            values = {"weight": torch.tensor(weights).T.contiguous(), "bias": torch.tensor(bias)}
            linear.load_state_dict(values, assign=True)
            modules.append(linear)
            if i < len(self._activations):
                modules.append(_MODULES[self._activations[i]]())
                modules += [torch.nn.Dropout(self.dropout)] if self.dropout else []
        return torch.nn.Sequential(*modules).eval()

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        outputs = len(self.intercepts_[-1])
        if len(self._activations) + 1 != len(self.coefs_) or self.n_outputs_ != outputs:
            raise ValueError("the activations or the outputs do not match the layers")
        if self._moments:
            count = len(self._moments[0])
            shapes = [(count, weights.shape[1], len(weights) + 1) for weights in self.coefs_]
            require_shapes("the moments", self._moments, shapes)
