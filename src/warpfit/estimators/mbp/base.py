"""What the Multiple Back-Propagation estimators share."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs import checks
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.network import BaseNetwork, for_each_layer, hidden_widths
from warpfit.estimators.base.on_device import on_host, require_shapes
from warpfit.estimators.base.targets import stratified_holdout
from warpfit.ops.mbp.shape import Patterns, Shape, Stopping
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.runtime.warning import warn
from warpfit.solvers.driver import warn_of_no_convergence
from warpfit.solvers.networks import population
from warpfit.solvers.networks.population import Candidate, PopulationTrainer, TrainedNetwork
from warpfit.solvers.networks.unsupervised import Scaling

_PLATEAU = 0.95  # of the loss of a constant prediction


def to_unit_range(x: Tensor) -> Scaling:
    """Each column from -1 to 1. One that is constant, or all NaN, is not stretched."""
    least, most = x.nan_to_num(math.inf).amin(0) / 2, x.nan_to_num(-math.inf).amax(0) / 2
    return Scaling((least + most).nan_to_num(0), (most - least).where(most > least, 1))


def _held_out(strata: np.ndarray, share: float, generator: np.random.RandomState) -> np.ndarray:
    held = stratified_holdout(strata, share, generator)
    if not held.any():
        raise ValueError(
            f"validation_fraction={share} of n_samples={len(strata)} leaves none to validate on. "
            "Raise it, or give more samples"
        )
    return held


def _split_biases(matrices: list[Tensor]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    return [on_host(m[:-1]) for m in matrices], [on_host(m[-1]) for m in matrices]


@dataclass(eq=False, repr=False)
class BaseMBP(BaseNetwork):
    """The parameters and the fit that `MBPClassifier` and `MBPRegressor` share."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("coefs_", "intercepts_", "selective_", "space_coefs_", "space_intercepts_"),
        *("input_coefs_", "input_intercepts_", "n_features_in_", "center_", "scale_", "mean_"),
        *("n_iter_", "loss_curve_", "validation_curve_", "init_losses_"),
    )
    _allows_nan = True
    _linear_outputs: ClassVar[bool] = False

    hidden_layer_sizes: Any = (16,)
    _: KW_ONLY
    selective: Any = True
    n_init: int = 1
    max_iter: int = 2000
    early_stopping: bool = True
    validation_fraction: float = 0.2
    n_iter_no_change: int = 50
    tol: float = 5e-4
    random_state: Any = None
    verbose: int = 0
    dtype: Any = "float32"
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def _hidden_layers(self) -> tuple[list[int], list[bool]]:
        widths = hidden_widths(self.hidden_layer_sizes)
        chosen = for_each_layer(self.selective, "selective", [False, True], len(widths))
        first_only = np.ndim(self.selective) == 0
        return widths, [bool(choice) and not (first_only and i) for i, choice in enumerate(chosen)]

    def _prepare_training(
        self, x: Tensor, targets: Tensor, strata: np.ndarray, generator: np.random.RandomState
    ) -> tuple[Shape, PopulationTrainer]:
        """The network's shape, and the scaled and split data. It also stores the scaling."""
        widths, selective = self._hidden_layers()
        epochs = checks.at_least(self.max_iter, "max_iter", 1)
        patience = checks.at_least(self.n_iter_no_change, "n_iter_no_change", 1)
        tol = checks.non_negative(self.tol, "tol")
        stops = checks.flag(self.early_stopping, "early_stopping")
        share = checks.below_one(self.validation_fraction, "validation_fraction")
        require(2 * x.nbytes, x.device, "Use fewer samples")
        scaling = to_unit_range(x)
        x = scaling.transform(x)
        self.center_, self.scale_ = map(on_host, scaling)
        self.mean_ = on_host(scaling.inverse_transform(x.nanmean(0).nan_to_num()))
        all_widths = x.shape[1], *widths, targets.shape[1]
        shape = Shape(all_widths, (*selective, False), bool(x.isnan().any()), self._linear_outputs)
        if not stops:
            never = Stopping(math.inf, tol)
            return shape, PopulationTrainer(
                Patterns(x, targets), None, never, epochs, self.precision
            )
        held = torch.from_numpy(_held_out(strata, share, generator)).to(x.device)
        training, held_out = (Patterns(x[rows], targets[rows]) for rows in (~held, held))
        # Networks soon learn the targets' means, and may then idle long before they learn more.
        baseline_loss = float(training.targets.var(0, correction=0).sum()) / 2
        stopping = Stopping(patience, tol, _PLATEAU * baseline_loss or math.inf)
        return shape, PopulationTrainer(training, held_out, stopping, epochs, self.precision)

    def _fit(self, x: Tensor, targets: Tensor, strata: np.ndarray) -> None:
        count = checks.starts(self.n_init)
        generator = legacy_generator(self.random_state)
        shape, trainer = self._prepare_training(x, targets, strata, generator)
        seeds = generator.randint(2**31, size=count).tolist()
        candidates = [Candidate(shape, seed) for seed in seeds]
        with progress_bar(type(self).__name__, self.max_iter, self._progress) as report:
            results = trainer.train(
                candidates, lambda done, note: report(round(done * self.max_iter), note)
            )
        self._store_best(min(results, key=lambda result: result.loss), results)

    def _store_best(self, best: TrainedNetwork, results: list[TrainedNetwork]) -> None:
        parts = best.shape.parts(best.weights)
        space = [matrix for matrix in parts.space if matrix is not None]
        self.selective_ = list(best.shape.selective[:-1])
        self.coefs_, self.intercepts_ = _split_biases(parts.main)
        self.space_coefs_, self.space_intercepts_ = _split_biases(space)
        self.input_coefs_, self.input_intercepts_ = (
            None if parts.selectors is None else on_host(parts.selectors[i::2]) for i in range(2)
        )
        self.n_iter_, self.init_losses_ = best.epochs, np.array([r.loss for r in results])
        self.loss_curve_, held = best.losses().T.copy()
        self.validation_curve_ = held if self.early_stopping else None
        if self.early_stopping and self.tol and not best.stopped:
            warn_of_no_convergence(type(self).__name__, self.n_iter_, "iterations")

    def _shape(self) -> Shape:
        widths = self.n_features_in_, *map(len, self.intercepts_)
        missing = self.input_coefs_ is not None
        return Shape(widths, (*self.selective_, False), missing, self._linear_outputs)

    def _matrices(self) -> list[np.ndarray]:
        """The weights with their biases, in the order of `population.views`."""
        weights, biases = self.coefs_ + self.space_coefs_, self.intercepts_ + self.space_intercepts_
        matrices = [np.vstack(pair) for pair in zip(weights, biases, strict=True)]
        if self.input_coefs_ is not None and self.input_intercepts_ is not None:
            matrices.append(np.hstack([self.input_coefs_, self.input_intercepts_]).reshape(4, -1))
        return matrices

    def _network(self, template: Tensor) -> Callable[[Tensor], Tensor]:
        shape = self._shape()
        weights = torch.zeros(shape.size, dtype=template.dtype, device="cpu")
        views = population.views(shape.parts(weights))
        for view, matrix in zip(views, self._matrices(), strict=True):
            view.copy_(torch.from_numpy(matrix))
        scores = partial(population.scores, shape, weights.to(template))
        scaling = Scaling(template.new_tensor(self.center_), template.new_tensor(self.scale_))

        def network(x: Tensor) -> Tensor:
            if not shape.missing and (absent := x.isnan()).any():
                warn("X has NaN, but the training data had none. The training means stand in")
                x = torch.where(absent, x.new_tensor(self.mean_), x)
            return scores(scaling.transform(x))

        return network

    def _check_fitted_shapes(self) -> None:
        super()._check_fitted_shapes()
        shape = self._shape()
        if len(shape.selective) != len(self.coefs_):
            raise ValueError("selective_ does not match the layers")
        views = population.views(shape.parts(torch.empty(shape.size, device="meta")))
        require_shapes("the weights", self._matrices(), [tuple(view.shape) for view in views])
        scaling = [self.center_, self.scale_, self.mean_]
        require_shapes("the scaling", scaling, [(self.n_features_in_,)] * 3)
