"""The factors of any model, with their names and labels."""

from typing import Any

import numpy as np

from warpfit.data.inputs.arrays import to_numpy
from warpfit.data.inputs.labels import labels_along
from warpfit.decomposition.cp_model import CPModel
from warpfit.decomposition.mode import Mode
from warpfit.decomposition.model import Decomposition


def modes_of(model: Any) -> list[Mode]:
    """The modes that have a factor. An `NMF` keeps only that of the features."""
    if isinstance(model, Decomposition):
        whole = getattr(model, "whole_modes", ())
        return [model._mode(mode) for mode in range(len(model.factors)) if mode not in whole]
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
        "model must be a CPModel or a TuckerModel, a Parafac2Model, a consensus, gene programmes "
        "or a fitted NMF, not " + type(model).__name__
    )


def as_cp(modes: list[Mode]) -> CPModel:
    """The sum of the outer products of these loadings, such as NMF's W and H. It has no history."""
    return CPModel(
        weights=np.ones(modes[0].loadings.shape[1]),
        factors=[mode.loadings for mode in modes],
        rel_error=np.nan,
        history=np.empty(0),
        n_iter=0,
        converged=True,
        mode_names=tuple(mode.name for mode in modes),
        labels=tuple(mode.labels for mode in modes),
        coords=tuple(dict(mode.coords) for mode in modes),
    )
