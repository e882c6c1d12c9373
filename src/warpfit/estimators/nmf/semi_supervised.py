from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.source import Source
from warpfit.data.inputs.sparse import is_sparse
from warpfit.data.inputs.wrappers import is_instance
from warpfit.decomposition.options import warn_of_unseen_slices
from warpfit.estimators.base import as_samples, legacy_generator
from warpfit.estimators.nmf.base import NMFBase
from warpfit.estimators.nmf.options import INITS, init_for, operand_of, settings_of, warn_unless
from warpfit.runtime.memory import working_on
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.runtime.warning import keeping_filters
from warpfit.solvers.driver import Driver
from warpfit.solvers.nmf.fit import Nmf
from warpfit.solvers.nmf.problem import Problem, Settings
from warpfit.solvers.subspace import unit_rows


@keeping_filters()
def _classes(y: Any, samples: int) -> dict[Any, np.ndarray]:
    """The rows of each class, in sorted order."""
    if y is None:
        raise ValueError("SemiSupervisedNMF requires y to be passed, but the target y is None")
    on_device = isinstance(y, torch.Tensor) or is_instance(y, "cupy", "ndarray")
    labels = column_or_1d(to_numpy(y) if on_device else np.asarray(y), warn=True)
    if any(label is None or (label == label) is not True for label in labels.tolist()):
        raise ValueError("y has a missing label. Give -1 to a sample that has no class")
    if len(labels) != samples:
        raise ValueError(f"y has {len(labels)} labels, but X has {samples} samples")
    labelled = np.flatnonzero((labels != -1) & (labels.astype(str) != "-1"))
    if not len(labelled):
        raise ValueError("y has no labelled sample: all are -1. Use NMF")
    check_classification_targets(labels[labelled])
    return {name: labelled[labels[labelled] == name] for name in np.unique(labels[labelled])}


def _rows(x: Any, rows: np.ndarray) -> Any:
    if isinstance(x, torch.Tensor):
        return x.index_select(0, torch.from_numpy(rows).to(x.device))
    return x[rows]


class SemiSupervisedNMF(NMFBase):
    """NMF of each class's samples alone. `transform` encodes any sample on all their components.

    A label of -1 leaves a sample out of the fit. The other parameters are those of `NMF`.

    Attributes:
        classes_: The sorted labels.
        components_: Of length 1: `n_components_per_class` rows for each class in turn.
    """

    _fitted = ("classes_", "components_", "n_components_", "n_features_in_", "n_iter_")

    def __init__(
        self,
        n_components_per_class: int = 2,
        *,
        init: str | None = None,
        solver: str = "cd",
        beta_loss: str | float = "frobenius",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        verbose: int = 0,
        step: float = 1.5,
        n_init: int = 1,
        dtype: Any = None,
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self.n_components_per_class, self.init, self.n_init = n_components_per_class, init, n_init
        self.solver, self.beta_loss, self.step = solver, beta_loss, step
        self.tol, self.max_iter, self.random_state = tol, max_iter, random_state
        self.dtype, self.precision, self.device, self.verbose = dtype, precision, device, verbose

    def _settings(self) -> Settings:
        return settings_of(self.solver, self.beta_loss, self.tol, self.max_iter, self.step)

    def fit(self, X: Any, y: Any) -> Self:
        """Learn components for each class of `y` in `X (samples, features)`."""
        settings, count = self._settings(), checks.starts(self.n_init)
        rank = checks.at_least(self.n_components_per_class, "n_components_per_class", 1)
        init, rng = checks.one_of(self.init, "init", INITS), legacy_generator(self.random_state)
        source, samples = self._source(X), as_samples(X)
        classes = _classes(y, source.shape[0])
        device = source.device_for(self.device, rank, settings.likely_sweeps)
        placement = source.placement(self.dtype, device, self.precision, None)
        bases, fits = [], []
        with working_on(device):
            # Checked whole, so that an error gives a place in X.
            warn_of_unseen_slices(operand_of(source, placement, rank, settings), source, [1])
            if is_sparse(samples):
                samples = (
                    samples.to_sparse_coo() if isinstance(X, torch.Tensor) else samples.tocsr()
                )
            with progress_bar("NMF classes", len(classes), self._progress) as update:
                for done, (name, rows) in enumerate(classes.items()):
                    update(done, "")
                    part = Source(_rows(samples, rows), None, f"class {name} of X")
                    problem = Problem(operand_of(part, placement, rank, settings), settings)
                    start = init_for(init, rank, part.shape)
                    (best,) = Driver().fit(Nmf(problem, rank, count, start, rng))
                    bases.append(unit_rows(best.factors[1])[0])
                    fits.append(best._replace(factors=[]))
        self._note_features(X, samples, reset=True)
        self.classes_, self.components_ = np.array([*classes]), torch.cat(bases).numpy(force=True)
        self.n_components_, self.n_iter_ = len(self.components_), max(f.n_iter for f in fits)
        warn_unless(all(fitted.converged for fitted in fits), settings)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
