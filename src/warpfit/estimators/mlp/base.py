"""How `MLPClassifier` and `MLPRegressor` are fitted. Random draws follow scikit-learn's."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import scipy.sparse
import torch
from sklearn.model_selection import train_test_split
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from warpfit.data.inputs.samples import Samples
from warpfit.data.inputs.sparse import as_sparse, to_csr
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.base.network import BaseNetwork, moments_on_host, restore_moments
from warpfit.estimators.base.on_device import require_shapes
from warpfit.estimators.base.targets import as_sample_weight
from warpfit.estimators.mlp.arguments import is_matrix, third_may_be
from warpfit.estimators.mlp.options import MLPOptions, checked_options
from warpfit.estimators.mlp.training import TrainingLoop, reset_history
from warpfit.ops.dispatch import runs_loops
from warpfit.ops.layers import Program
from warpfit.ops.layers.cpu.forward import forward
from warpfit.ops.sparse_rows import ENTRY_BYTES, Rows, SparseRows, stacked
from warpfit.runtime.device import choose_device
from warpfit.runtime.memory import require
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.driver import warn_of_no_convergence
from warpfit.solvers.networks import loss_checks
from warpfit.solvers.networks.epochs import EpochRunner
from warpfit.solvers.networks.layer import Layer, propagate
from warpfit.solvers.networks.memory import require_network_memory
from warpfit.solvers.networks.pretraining import pretrain
from warpfit.solvers.networks.steps import Optimiser, Targets, backpropagation
from warpfit.solvers.networks.unsupervised import loadable

_MODULES = {
    "identity": torch.nn.Identity,
    "logistic": torch.nn.Sigmoid,
    "tanh": torch.nn.Tanh,
    "relu": torch.nn.ReLU,
}
_RISE = 100  # of the loss, which counts as divergence in a later fit
_MERGED_ROWS = 200  # the default batch


def _row_keys(x: Rows, targets: Tensor) -> np.ndarray:
    """The bytes of each sample."""
    if isinstance(x, Tensor):
        table = torch.cat([x, targets], 1).numpy(force=True)
        return table.view(f"V{table[0].nbytes}")[:, 0]
    matrix = x.to_scipy()
    matrix.eliminate_zeros()
    entries = (np.split(part, matrix.indptr[1:-1]) for part in (matrix.indices, matrix.data))
    rows = zip(*entries, targets.numpy(force=True), strict=True)
    return np.array([b"".join(part.tobytes() for part in row) for row in rows], object)


def _merge_duplicates(
    x: Rows, targets: Targets, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """One row for each distinct sample that counts, in a fixed order, and each row's weight.

    A weight of 2 then gives what a repeat gives, where rounding would soon set them apart.
    """
    keys = _row_keys(x, targets.values)
    _, rows, kinds = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(rows[kinds], weights, len(x))
    return rows[totals[rows] > 0], totals


@dataclass(eq=False, repr=False, kw_only=True)
class BaseMLP(BaseNetwork):
    """The parameters and the fit that `MLPClassifier` and `MLPRegressor` share."""

    _fitted_attributes: ClassVar[tuple[str, ...]] = (
        *("coefs_", "intercepts_", "n_features_in_", "n_outputs_", "n_layers_", "out_activation_"),
        *("loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
        *("n_iter_", "t_", "_activations", "_moments", "_steps", "_rate_factor", "_idle_epochs"),
    )

    _keeps_sparse = True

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

    def _targets(self, y: Any, x: Rows, *, fresh: bool) -> Targets:
        """If `fresh`, it also sets `n_outputs_` and `out_activation_`."""
        raise NotImplementedError

    def _validation_score(
        self, outputs: Tensor, expected: Tensor, weights: np.ndarray | None
    ) -> float:
        raise NotImplementedError

    def _strata(self, targets: Targets) -> np.ndarray | None:
        return None

    @third_may_be("X_unlabeled", is_matrix)
    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, X_unlabeled: Any = None) -> Self:
        """Pre-train the hidden layers if `pretrain` is set, then train the whole network.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The class, or the value, of each sample. It may have a column for each of several
            values, or a column of 0 and 1 for each of several labels.
        sample_weight : array-like of shape (n_samples,), default=None
            How much each sample counts in the loss. None gives each a weight of 1.
        X_unlabeled : array-like or sparse matrix of shape (n_more, n_features), default=None
            More samples, which join `X` in the pre-training only. It needs `pretrain`. A matrix
            that is given by position after `y` is taken as this.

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
        x: Rows,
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
            raise ValueError("partial_fit does not support early_stopping=True. Set it to False")
        if unlabelled is not None and not (fresh and any(options.pretrain)):
            raise ValueError(
                "X_unlabeled is for the pre-training of a new model. Set pretrain='rbm' or "
                "'autoencoder'"
            )
        widths = [x.shape[1], *options.widths, self.n_outputs_]
        lbfgs = options.rule.kind == "sum"
        require_network_memory(widths, options.batch_for(len(x)), x, lbfgs=lbfgs)
        if fresh:
            layers = self._start(self._with_unlabelled(x, unlabelled), widths, options, generator)
            layers[0] = layers[0].arranged(by_inputs=isinstance(x, SparseRows))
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
            restore_moments(optimiser, self._moments, self._steps, layers)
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
            if lbfgs:
                converged = loop.run_lbfgs()
                self._moments: list[np.ndarray] = []
            else:
                converged = loop.run_epochs(limit, untrained=fresh and not one_epoch)
                self._moments = [moments_on_host(optimiser.moments[i]) for i in range(len(layers))]
        self._store_layers(layers)
        # No loss has seen the last step.
        if not all(np.isfinite(part).all() for part in (*self.coefs_, *self.intercepts_)):
            loss_checks.require_finite(math.nan, self.n_iter_, options.remedy)
        self._steps: int = optimiser.steps
        if options.tol and not (converged or one_epoch):
            limits = "max_iter and max_fun" if lbfgs else "max_iter"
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
        x: Rows,
        targets: Targets,
        weights: np.ndarray | None,
        rows: np.ndarray,
    ) -> Callable[[], float]:
        require(x.nbytes // len(x) * len(rows), x.device, "Use a smaller validation_fraction")
        inputs, expected = x[rows], targets.values[rows]
        chosen = None if weights is None else weights[rows]
        if chosen is not None and not chosen.any():
            raise ValueError("every sample held out for early stopping has a sample_weight of zero")
        return lambda: self._validation_score(propagate(layers, inputs), expected, chosen)

    def _with_unlabelled(self, x: Rows, unlabelled: Any) -> Rows:
        if unlabelled is None:
            return x
        given = as_samples(unlabelled, "X_unlabeled")
        more = Samples(given, "X_unlabeled", keep_sparse=True)
        if more.shape[1] != x.shape[1]:
            raise ValueError(f"X_unlabeled has {more.shape[1]} features, but X has {x.shape[1]}")
        if hasattr(unlabelled, "columns") or hasattr(unlabelled, "coords"):
            self._check_features(unlabelled, given, reset=False)
        parts = [x, more.rows(x.dtype, x.device)]
        size = sum(part.nbytes for part in parts)
        if any(isinstance(part, SparseRows) for part in parts):
            entries = sum(int(part.count_nonzero()) for part in parts if isinstance(part, Tensor))
            size += 2 * ENTRY_BYTES * entries
        require(size, x.device, "Use fewer rows")
        return stacked(parts)

    def _start(
        self, x: Rows, widths: list[int], options: MLPOptions, generator: np.random.RandomState
    ) -> list[Layer]:
        self._activations = options.activations
        # A layer's scale suits its units, and the output layer's those below it.
        gains = [2 if activation == "logistic" else 6 for activation in options.activations]
        gains += gains[-1:] or [6]
        activations = [*options.activations, self.out_activation_]
        # Pre-training makes each batch dense.
        sparse = isinstance(x, SparseRows) and not any(options.pretrain[:1])
        parts = enumerate(zip(pairwise(widths), activations, gains, strict=True))
        layers = [
            Layer.random(*sizes, activation, generator, x, gain, by_inputs=sparse and not i)
            for i, (sizes, activation, gain) in parts
        ]
        setting = options.pretrain_iter, generator, self.precision, self._progress
        pretrain(layers[:-1], options.pretrain, loadable(x), *setting)
        self.n_layers_ = len(layers) + 1
        reset_history(self)
        return layers

    def _resume(self, x: Rows, options: MLPOptions) -> list[Layer]:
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
                "The validation set is too small or too large: early stopping needs 2 samples to "
                f"validate on and 1 to train on, but validation_fraction is {share} and "
                f"n_samples={len(rows)}"
            )
        return train_test_split(
            rows, test_size=share, random_state=generator, stratify=self._strata(targets)
        )

    def _outputs(
        self, X: Any, output: str | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`output` replaces the last activation."""
        check_is_fitted(self)
        activations = [*self._activations, output or self.out_activation_]
        if (found := self._outputs_on_host(X, activations)) is not None:
            kind = str(dtype or self._fitted_dtype).removeprefix("torch.")
            return torch.from_numpy(found.astype(kind, copy=False))
        return self._map_blocks(
            X, lambda x: partial(propagate, self._layers(activations, x)), dtype
        )

    def _outputs_on_host(self, X: Any, activations: list[str]) -> np.ndarray | None:
        """The quick way for host arrays on a CPU, which copies neither weights nor data.

        None for torch and CuPy, and for values that need `_map_blocks` to say what is wrong.
        """
        if isinstance(X, Tensor) or not runs_loops(device := choose_device(self._device_after_fit)):
            return None
        given = as_samples(X)
        if not ((sparse := scipy.sparse.issparse(given)) or isinstance(given, np.ndarray)):
            return None
        self._check_features(X, given, reset=False)
        narrow = given.dtype == self.coefs_[0].dtype == np.float32
        dtype = torch.float32 if narrow else torch.float64
        if not sparse:
            blocks: Iterable[Any] = [given]
        elif (samples := self._samples(given)).stays_sparse:
            stored = as_sparse(given, "X")  # a product does not need its entries in order
            blocks = [to_csr(stored, "X", dtype, stored.index_type, device)]
        else:
            blocks = (x.to_dense().numpy() for x in samples.blocks(dtype, device))
        network = self.coefs_, self.intercepts_, activations, np.dtype("f4" if narrow else "f8")
        parts: list[Any] = [forward(x, *network) for x in blocks]
        return None if any(part is None for part in parts) else np.concatenate(parts)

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
