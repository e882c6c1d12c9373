"""The factors of any model, with their names and labels."""

from typing import Any, NamedTuple

import numpy as np

from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.labels import labels_along
from warpfit.decomposition.model import Decomposition


class Mode(NamedTuple):
    number: int
    name: str | None
    labels: np.ndarray | None
    loadings: np.ndarray  # (size, components)

    @property
    def title(self) -> str:
        return self.name or f"mode {self.number}"

    @property
    def entries(self) -> np.ndarray:
        """The labels, or else the positions."""
        return np.arange(len(self.loadings)) if self.labels is None else np.asarray(self.labels)


def modes_of(model: Any) -> list[Mode]:
    """The modes that have a factor. An `NMF` keeps only that of the features."""
    if isinstance(model, Decomposition):
        return [
            Mode(m, model.mode_names[m], model.labels[m], to_numpy(factor))
            for m, factor in enumerate(model.factors)
            if m not in getattr(model, "whole_modes", ())
        ]
    # These import scikit-learn, which takes a second, and which `warpfit cp` does not need.
    from warpfit.analysis.consensus import Consensus
    from warpfit.analysis.programs.result import GenePrograms
    from warpfit.estimators.nmf.base import BaseNMF

    if isinstance(model, GenePrograms):
        tables = enumerate([("cell", model.usages), ("gene", model.scores)])
        return [Mode(m, name, labels_along(t, 0), t.to_numpy()) for m, (name, t) in tables]
    if isinstance(model, Consensus):
        return [
            Mode(0, "sample", model.sample_names, to_numpy(model.usages)),
            Mode(1, "feature", model.feature_names, to_numpy(model.components).T),
        ]
    if isinstance(model, BaseNMF) and hasattr(model, "components_"):
        return [Mode(1, "feature", getattr(model, "feature_names_in_", None), model.components_.T)]
    raise TypeError(
        "model must be a CPModel or a TuckerModel, a consensus, gene programmes or a fitted NMF, "
        "not " + type(model).__name__
    )
