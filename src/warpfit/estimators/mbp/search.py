from collections.abc import Callable
from copy import copy
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from warpfit.data.inputs import checks
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.network import BaseNetwork, hidden_widths
from warpfit.estimators.base.on_device import require_shapes
from warpfit.estimators.base.targets import predicted_classes
from warpfit.estimators.mbp import MBPClassifier
from warpfit.ops.mbp.shape import Patterns, Shape
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.networks.population import (
    Candidate,
    PopulationTrainer,
    TrainedNetwork,
    scores,
    with_first_width,
)

_COLUMNS = {
    "generation": int,
    "width": int,
    "seed": int,
    "n_iter": int,
    "loss": float,
    "f_score": float,
}
_FIRST_SPREAD = 4  # widths from a quarter of the given one to four times it
_LEAST_GENERATION = 3  # a narrower network, the best so far, and a wider one


def _widths_around(centre: int, count: int, generation: int) -> list[int]:
    """Evenly spaced on a logarithmic scale, over half the range of the generation before."""
    places = (2 * np.arange(count) + 1) / count - 1
    return [max(round(centre * _FIRST_SPREAD ** (place / 2**generation)), 1) for place in places]


def _macro_f_scores(results: list[TrainedNetwork], held_out: Patterns) -> list[float]:
    """Over the classes that are present or predicted, as in scikit-learn."""
    truth = predicted_classes(held_out.targets).numpy(force=True)
    found = [predicted_classes(scores(r.shape, r.weights, held_out.inputs)) for r in results]
    count, means = max(held_out.targets.shape[1], 2), []
    for guess in torch.stack(found).numpy(force=True):
        right = np.bincount(truth[truth == guess], minlength=count)
        both = np.bincount(np.concatenate([truth, guess]), minlength=count)
        means.append(float(np.mean(2 * right[both > 0] / both[both > 0])))
    return means


@dataclass(eq=False, repr=False)
class MBPSearch(ClassifierMixin, BaseNetwork):
    """A search for a good `MBPClassifier`: GPUMLib's Autonomous Training System.

    It trains networks in generations, on one validation split, and each network has its own seed.
    The first generation spreads the width of the first hidden layer from a quarter of the given one
    to four times it. Each later one centres on the best so far, with half the spread on a
    logarithmic scale. The best macro F-score wins, and then the lower loss.

    Parameters
    ----------
    n_networks : int, default=128
        The number of networks to train in all.
    n_generations : int, default=4
        The generations that they are shared out over. There are fewer if that would leave under
        three networks in each.
    hidden_layer_sizes : int or sequence of int, default=(16,)
        The search starts around the first width. The other layers stay as they are given.
    selective : bool or list of bool, default=True
        True makes the first hidden layer selective, and False is plain back-propagation. A list has
        a choice for each hidden layer.
    max_iter : int, default=2000
        The most epochs for each network.
    validation_fraction : float, default=0.2
        The share of each class that is held out, to stop the networks and to compare them.
    n_iter_no_change : int, default=50
        A network stops after this many epochs without a fall of `tol` in its held-out RMS error.
        The count begins once its training loss is 5 % below that of a constant prediction.
    tol : float, default=5e-4
        The least fall that counts, in scaled units. With 0 there is no warning at `max_iter`.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=None
        Seeds the validation split and the first weights. An int gives the same start on every
        device, and the same result on the same device.
    verbose : int, default=0
        1 shows a progress bar, 0 shows one only for a long fit at a terminal, and -1 never does.
    dtype : {"float32", "float64"} or None, default="float32"
        The type to compute in. None keeps float64, takes float64 for integers that float32 would
        round, and makes all else float32.
    precision : {"highest", "high", "fast"}, default="highest"
        "fast" trains with TF32 products on a GPU, which keep about half of float32's digits. "high"
        is the same as "highest".
    device : str or torch.device, default="auto"
        "cpu", "cuda" or "cuda:N". "auto" is where a torch or CuPy input lives, and for other input
        the GPU if there is one. A model that was fitted on a GPU also predicts without one.

    Attributes
    ----------
    best_estimator_ : MBPClassifier
        The winning network, as it was trained. It is not fitted again with the held-out samples.
    best_index_ : int
        The winner's row in `results_`.
    best_score_ : float
        The winner's macro F-score on the held-out samples. As the best of many, it is optimistic.
    results_ : pandas.DataFrame
        A row for each network, with its `generation`, `width`, `seed` and `n_iter`, and its
        held-out `loss` and `f_score`.
    n_iter_ : int
        The epochs that the winner ran.
    classes_ : ndarray of shape (n_classes,)
        The class labels, sorted.
    n_features_in_ : int
        The number of features in the training data.
    feature_names_in_ : ndarray of shape (n_features,)
        The features' names. It exists only if the training data's columns were named by text.

    Warns
    -----
    ConvergenceWarning
        If the winner reached `max_iter`.

    See Also
    --------
    MBPClassifier : The network, its handling of NaN, and its limits.

    Notes
    -----
    A GPU trains a whole generation at once, or in groups if the memory is short. A CPU trains the
    networks in turn.

    References
    ----------
    N. Lopes and B. Ribeiro (2011). GPUMLib: an efficient open-source GPU machine learning library.

    Examples
    --------
    >>> import warpfit as wf
    >>> from sklearn.datasets import load_wine
    >>> x, y = load_wine(return_X_y=True)
    >>> search = wf.MBPSearch(3, max_iter=30, tol=0, random_state=0).fit(x, y)
    >>> search.results_["width"].tolist()
    [6, 16, 40]
    >>> search.best_score_ > 0.9
    True
    """

    _fitted_attributes = (
        *("best_estimator_", "best_index_", "best_score_", "n_features_in_", "classes_", "_table"),
    )
    _allows_nan = True

    n_networks: int = 128
    _: KW_ONLY
    n_generations: int = 4
    hidden_layer_sizes: Any = (16,)
    selective: Any = True
    max_iter: int = 2000
    validation_fraction: float = 0.2
    n_iter_no_change: int = 50
    tol: float = 5e-4
    random_state: Any = None
    verbose: int = 0
    dtype: Any = "float32"
    precision: Precision = "highest"
    device: str | torch.device = "auto"

    def fit(self, X: Any, y: Any) -> Self:
        """Train the generations, and keep the best network.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            The training data: NumPy, SciPy sparse, pandas, torch or CuPy. NaN is a missing value.
        y : array-like of shape (n_samples,)
            The class of each sample, as a number or a text.

        Returns
        -------
        self
            The fitted estimator.
        """
        total = checks.at_least(self.n_networks, "n_networks", 1)
        generator = legacy_generator(self.random_state)
        rounds = checks.at_least(self.n_generations, "n_generations", 1)
        rounds = min(rounds, max(total // _LEAST_GENERATION, 1))
        hidden_widths(self.hidden_layer_sizes, least=1)
        names = set(MBPClassifier._get_param_names()) & set(MBPSearch._get_param_names())
        model = MBPClassifier(**{name: getattr(self, name) for name in names})
        with (
            self._fitting(X, fresh=True) as x,
            progress_bar("MBPSearch", total, self._progress) as report,
        ):
            shape, trainer = model._prepare_training(x, *model._targets(y, x), generator)
            sizes = [len(part) for part in np.array_split(range(total), rounds)]
            best = self._search(shape, trainer, sizes, generator, report)
            for name in ("n_features_in_", "feature_names_in_"):
                if hasattr(self, name):
                    setattr(model, name, getattr(self, name))
            model.set_params(hidden_layer_sizes=best.shape.widths[1:-1])._store_best(best, [best])
            self.best_estimator_, self.classes_ = model, model.classes_
        return self

    def _search(
        self,
        shape: Shape,
        trainer: PopulationTrainer,
        sizes: list[int],
        generator: np.random.RandomState,
        report: Callable[[int, str], None],
    ) -> TrainedNetwork:
        assert trainer.held_out is not None
        rows: list[tuple[float, ...]] = []
        results: list[TrainedNetwork] = []

        def report_generation(size: int, done: float, note: str) -> None:
            report(len(rows) + int(done * size), note)

        for generation, size in enumerate(sizes):
            widths = _widths_around(shape.widths[1], size, generation)
            pairs = list(zip(widths, generator.randint(2**31, size=size).tolist(), strict=True))
            candidates = [Candidate(with_first_width(shape, width), seed) for width, seed in pairs]
            trained = trainer.train(candidates, partial(report_generation, size))
            outcomes = zip(pairs, trained, _macro_f_scores(trained, trainer.held_out), strict=True)
            rows += [(generation, *pair, r.epochs, r.loss, score) for pair, r, score in outcomes]
            results += trained
            self.best_index_ = max(range(len(rows)), key=lambda i: (rows[i][-1], -results[i].loss))
            shape = results[self.best_index_].shape
        self._table, self.best_score_ = np.array(rows), rows[self.best_index_][-1]
        return results[self.best_index_]

    @property
    def results_(self) -> pd.DataFrame:
        """A row for each network tried. `loss` and `f_score` are on the validation split."""
        check_is_fitted(self)
        return pd.DataFrame(self._table, columns=[*_COLUMNS]).astype(_COLUMNS)

    @property
    def n_iter_(self) -> int:
        """The epochs of the best network."""
        return self.best_estimator_.n_iter_

    def _best_on_device(self) -> MBPClassifier:
        """`best_estimator_`, on the device that this estimator is set to now."""
        check_is_fitted(self)
        return copy(self.best_estimator_).set_params(device=self.device)

    def predict(self, X: Any) -> np.ndarray:
        """Predict the likeliest class of each sample, by `best_estimator_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        ndarray of shape (n_samples,)
            One of `classes_` for each sample.
        """
        return self._best_on_device().predict(X)

    def predict_proba(self, X: Any) -> Any:
        """Estimate the probability of each class, by `best_estimator_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples with the features of the training data.

        Returns
        -------
        array of shape (n_samples, n_classes)
            The sigmoid outputs, scaled to a sum of 1, with a column for each of `classes_`. A torch
            or CuPy array for such input, and otherwise NumPy.
        """
        return self._best_on_device().predict_proba(X)

    def _check_fitted_shapes(self) -> None:
        require_shapes("the table", [self._table], [(len(self._table), len(_COLUMNS))])
