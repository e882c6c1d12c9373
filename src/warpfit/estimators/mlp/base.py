"""How `MLPClassifier` and `MLPRegressor` are fitted. Random draws follow scikit-learn's."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs.samples import Samples
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.base.dense import on_host, require_shapes
from warpfit.estimators.base.network import Network, restore_moments
from warpfit.estimators.base.targets import weights_of
from warpfit.estimators.mlp.descent import Descent, forget
from warpfit.estimators.mlp.options import Options, options_of
from warpfit.ops.layers import Program
from warpfit.runtime.memory import require
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.networks import health
from warpfit.solvers.networks.epochs import Epochs
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.pretraining import pretrain
from warpfit.solvers.networks.steps import Optimiser, Targets, backpropagation

_MODULES = {
    "identity": torch.nn.Identity,
    "logistic": torch.nn.Sigmoid,
    "tanh": torch.nn.Tanh,
    "relu": torch.nn.ReLU,
}
_RISE = 100
_MERGED_ROWS = 200  # the default batch


def _merged(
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


class Perceptron(Network):
    _fitted: ClassVar[tuple[str, ...]] = (
        *("coefs_", "intercepts_", "n_features_in_", "n_outputs_", "n_layers_", "out_activation_"),
        *("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
        *("n_iter_", "t_", "_activations", "_moments", "_steps", "_rate_factor", "_idle_epochs"),
    )
    dropout: float
    warm_start: bool
    n_outputs_: int
    out_activation_: str
    n_iter_: int
    loss_: float
    loss_curve_: list[float]
    _moments: list[np.ndarray]
    _steps: int

    def _targets(self, y: Any, x: Tensor, *, fresh: bool) -> Targets:
        """If `fresh`, it also sets `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _validation_score(
        self, outputs: Tensor, wanted: Tensor, weights: np.ndarray | None
    ) -> float:
        raise NotImplementedError

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return None

    def fit(self, X: Any, y: Any, X_unlabeled: Any = None, *, sample_weight: Any = None) -> Self:
        """Pre-train if asked, with the rows of `X_unlabeled` too, then train on `X` and `y`."""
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
        once: bool = False,
    ) -> None:
        options, generator = options_of(self), legacy_generator(self.random_state)
        weights = weights_of(sample_weight, len(x))
        if once and options.early_stopping:
            raise ValueError("partial_fit cannot stop early. Set early_stopping=False")
        if unlabelled is not None and not (fresh and any(options.pretrain)):
            raise ValueError(
                "X_unlabeled is for the pre-training of a new model. Set pretrain='rbm' or "
                "'autoencoder'. If these are weights, pass them as sample_weight="
            )
        widths = [x.shape[1], *options.widths, self.n_outputs_]
        health.require_room(widths, options.batch_for(len(x)), x)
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
        if one_small_batch and not (once or score or options.dropout):
            rows, weights = _merged(x, targets, weights)
        optimiser, batch = Optimiser(options.rule, 1.0, options.alpha), options.batch_for(len(rows))
        if once:
            restore_moments(optimiser, self._moments, self._steps, x)
        else:
            self._rate_factor, self._idle_epochs, self.best_loss_ = 1.0, 0, None
        phases = backpropagation(layers, x, targets, batch, optimiser, dropout=options.dropout)
        seed = int(generator.randint(2**31)) if options.dropout else 0
        shuffle = generator.permutation if options.shuffle else None
        program = Program(phases, self.precision)
        epochs = Epochs(program, optimiser, rows, batch, shuffle, seed, weights)

        name, limit = type(self).__name__, 1 if once else options.max_iter
        with progress_bar(name, limit, False if once else self._progress) as report:
            descent = Descent(self, options, layers, epochs, samples, score, report)
            if options.rule.kind == "sum":
                converged, self._moments = descent.by_lbfgs(), []
            else:
                converged = descent.by_steps(limit, untrained=fresh and not once)
                self._moments = [on_host(optimiser.moments[i]) for i in range(len(layers))]
        # No loss has seen the last step.
        if not torch.stack([layer.matrix.isfinite().all() for layer in layers]).all():
            health.require_finite(math.nan, self.n_iter_, options.remedy)
        self._keep_layers(layers)
        self._steps = optimiser.steps
        if options.tol and not (converged or once):
            limits = "max_iter and max_fun" if options.rule.kind == "sum" else "max_iter"
            message = f"{name} did not converge in {self.n_iter_} iterations. Raise {limits} or tol"
            warnings.warn(f"{message}, or scale the data", ConvergenceWarning, stacklevel=3)
        if self.loss_curve_ and not fresh:
            self._warn_if_undone(targets, options.remedy)

    def _warn_if_undone(self, targets: Targets, remedy: str) -> None:
        """A trained network has no untrained loss to go by. The targets' size stands in for it."""
        first, level = self.loss_curve_[0], self.loss_ / _RISE
        if level > first and level > float(targets.values.square().mean()):
            health.warn_of_rise(first, self.loss_, remedy)

    def _validator(
        self,
        layers: list[Layer],
        x: Tensor,
        targets: Targets,
        weights: np.ndarray | None,
        rows: np.ndarray,
    ) -> Callable[[], float]:
        inputs, wanted = x[rows], targets.values[rows]
        chosen = None if weights is None else weights[rows]
        if chosen is not None and not chosen.any():
            raise ValueError("every sample held out for early stopping has a sample_weight of zero")
        return lambda: self._validation_score(propagate(layers, inputs), wanted, chosen)

    def _with_unlabelled(self, x: Tensor, unlabelled: Any) -> Tensor:
        if unlabelled is None:
            return x
        more = Samples(given := as_samples(unlabelled, "X_unlabeled"), "X_unlabeled")
        if more.shape[1] != x.shape[1]:
            raise ValueError(f"X_unlabeled has {more.shape[1]} features, but X has {x.shape[1]}")
        if hasattr(unlabelled, "columns") or hasattr(unlabelled, "coords"):
            self._note_features(unlabelled, given, reset=False)
        require(x.nbytes + 2 * math.prod(more.shape) * x.itemsize, x.device, "Use fewer rows")
        return torch.cat([x, more.place(x.dtype, x.device)])

    def _start(
        self, x: Tensor, widths: list[int], options: Options, generator: np.random.RandomState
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
        forget(self)
        return layers

    def _resume(self, x: Tensor, options: Options) -> list[Layer]:
        widths = [len(bias) for bias in self.intercepts_[:-1]]
        if (widths, self._activations) != (options.widths, options.activations):
            raise ValueError(
                f"the fitted hidden layers are {widths} with {self._activations}, so "
                "hidden_layer_sizes and activation cannot change. Fit afresh"
            )
        return self._layers([*self._activations, self.out_activation_], x)

    def _split(
        self, rows: np.ndarray, targets: Targets, options: Options, generator: np.random.RandomState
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

    def _network(self, output: str, template: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(propagate, self._layers([*self._activations, output], template))

    def to_torch(self) -> torch.nn.Sequential:
        """A copy of the network on the CPU, in evaluation mode, that ends with a linear layer.

        So it gives logits for a classifier, and the logarithm of the mean for Poisson's loss.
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
