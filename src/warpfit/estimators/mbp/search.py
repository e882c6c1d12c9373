from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from warpfit.data.inputs import checks
from warpfit.estimators.base import legacy_generator
from warpfit.estimators.base.dense import require_shapes
from warpfit.estimators.base.network import Network, widths_of
from warpfit.estimators.base.targets import chosen_classes
from warpfit.estimators.mbp import MBPClassifier
from warpfit.ops.mbp.shape import Patterns, Shape
from warpfit.runtime.precision import Precision
from warpfit.runtime.progress import progress_bar
from warpfit.solvers.networks.population import (
    Candidate,
    Trained,
    TrainingState,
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
    """Even on a logarithmic scale, over half the range of the generation before."""
    places = (2 * np.arange(count) + 1) / count - 1
    return [max(round(centre * _FIRST_SPREAD ** (place / 2**generation)), 1) for place in places]


def _macro_f_scores(results: list[Trained], held_out: Patterns) -> list[float]:
    """Over the classes that are present or predicted, as in scikit-learn."""
    truth = chosen_classes(held_out.targets).numpy(force=True)
    found = [chosen_classes(scores(r.shape, r.weights, held_out.inputs)) for r in results]
    count, means = max(held_out.targets.shape[1], 2), []
    for guess in torch.stack(found).numpy(force=True):
        right = np.bincount(truth[truth == guess], minlength=count)
        both = np.bincount(np.concatenate([truth, guess]), minlength=count)
        means.append(float(np.mean(2 * right[both > 0] / both[both > 0])))
    return means


class MBPSearch(ClassifierMixin, Network):
    """The Autonomous Training System: it looks for a good `MBPClassifier` among many.

    Each generation tries widths of the first hidden layer around the best so far, all at once. The
    best macro F-score on a validation split wins. See docs/mbp.md.

    Args:
        n_networks: How many are trained in all.
        n_generations: The rounds that they are shared out over, with at least three in each.
        hidden_layer_sizes: Its first width is where the search starts. The others stay.

    The other parameters are those of `MBPClassifier`.
    """

    _fitted = (
        *("best_estimator_", "best_index_", "best_score_", "n_features_in_", "classes_", "_table"),
    )
    _allows_nan = True
    n_networks: int
    n_generations: int
    hidden_layer_sizes: Any

    def __init__(
        self,
        n_networks: int = 128,
        *,
        n_generations: int = 4,
        hidden_layer_sizes: Any = (16,),
        selective: Any = True,
        max_iter: int = 2000,
        validation_fraction: float = 0.2,
        n_iter_no_change: int = 50,
        tol: float = 5e-4,
        random_state: Any = None,
        verbose: int = 0,
        dtype: Any = "float32",
        precision: Precision = "highest",
        device: str | torch.device = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def fit(self, X: Any, y: Any) -> Self:
        """Search on `X (samples, features)` and a class for each sample."""
        total = checks.at_least(self.n_networks, "n_networks", 1)
        generator = legacy_generator(self.random_state)
        rounds = checks.at_least(self.n_generations, "n_generations", 1)
        rounds = min(rounds, max(total // _LEAST_GENERATION, 1))
        widths_of(self.hidden_layer_sizes, least=1)
        names = set(MBPClassifier._get_param_names()) & set(MBPSearch._get_param_names())
        model = MBPClassifier(**{name: getattr(self, name) for name in names})
        with (
            self._fitting(X, fresh=True) as x,
            progress_bar("MBPSearch", total, self._progress) as report,
        ):
            shape, course = model._course(x, *model._targets(y, x), generator)
            sizes = [len(part) for part in np.array_split(range(total), rounds)]
            best = self._search(shape, course, sizes, generator, report)
            for name in ("n_features_in_", "feature_names_in_"):
                if hasattr(self, name):
                    setattr(model, name, getattr(self, name))
            model.set_params(hidden_layer_sizes=best.shape.widths[1:-1])._keep(best, [best])
            self.best_estimator_, self.classes_ = model, model.classes_
        return self

    def _search(
        self,
        shape: Shape,
        course: TrainingState,
        sizes: list[int],
        generator: np.random.RandomState,
        report: Callable[[int, str], None],
    ) -> Trained:
        assert course.held_out is not None
        rows: list[tuple[float, ...]] = []
        results: list[Trained] = []

        def report_generation(size: int, done: float, note: str) -> None:
            report(len(rows) + int(done * size), note)

        for generation, size in enumerate(sizes):
            widths = _widths_around(shape.widths[1], size, generation)
            pairs = list(zip(widths, generator.randint(2**31, size=size).tolist(), strict=True))
            candidates = [Candidate(with_first_width(shape, width), seed) for width, seed in pairs]
            trained = course.train(candidates, partial(report_generation, size))
            outcomes = zip(pairs, trained, _macro_f_scores(trained, course.held_out), strict=True)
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

    def _best(self) -> MBPClassifier:
        """On the device that this estimator is set to now."""
        check_is_fitted(self)
        return copy(self.best_estimator_).set_params(device=self.device)

    def predict(self, X: Any) -> np.ndarray:
        """As `best_estimator_` does."""
        return self._best().predict(X)

    def predict_proba(self, X: Any) -> Any:
        """As `best_estimator_` does."""
        return self._best().predict_proba(X)

    def _check_fitted_shapes(self) -> None:
        require_shapes("the table", [self._table], [(len(self._table), len(_COLUMNS))])
