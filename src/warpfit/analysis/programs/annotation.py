"""Programmes in an AnnData, where scanpy's tools would put them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from warpfit.analysis.programs.counts import examples, places_among
from warpfit.runtime.warning import warn


def _rows_for(wanted: pd.Index, fitted: pd.Index, kind: str) -> np.ndarray:
    """The place among the `fitted` of each cell or gene that is `wanted`, or -1."""
    if isinstance(fitted, pd.RangeIndex):
        if len(wanted) != len(fitted):
            raise ValueError(
                f"the fitted {kind}s have no names, so adata must have the same {len(fitted)}, not "
                f"{len(wanted)}"
            )
        return np.arange(len(fitted))
    if (fitted := fitted.astype(str)).equals(wanted):
        return np.arange(len(fitted))
    if kind == "cell" and not (fitted.is_unique and wanted.is_unique):
        raise ValueError("cell names repeat, so adata must have the same cells in the same order")
    if (unknown := (rows := places_among(fitted, wanted)) < 0).all():
        raise ValueError(
            f"adata has none of the fitted {kind}s, such as {examples(fitted)}. For new cells, use "
            "transform"
        )
    if unknown.any():
        warn(
            f"{unknown.sum()} {kind}s match none that was fitted, and get NaN: "
            + examples(wanted[unknown])
        )
    return rows


def _taken(table: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    return np.where(rows[:, None] < 0, np.nan, table.to_numpy()[rows])


def annotate(result: Any, adata: Any, key: str) -> None:
    before = adata.uns.get(key, {})
    is_ours = isinstance(before, Mapping) and "density_threshold" in before
    if not is_ours and (key in adata.uns or key in adata.obs):
        raise ValueError(f"adata has its own {key!r} in obs or uns. Rename it, or give key_added")
    cells = _rows_for(adata.obs_names, result.usages.index, "cell")
    genes = _rows_for(adata.var_names, result._starts.symbols, "gene")
    usages = _taken(result.usages, cells)
    names = [f"{key}_{number}" for number in range(result.n_components)]
    main = np.where(usages.sum(1) > 0, usages.argmax(1), -1)

    adata.obsm[f"X_{key}"] = usages  # first, since it makes a view a whole AnnData
    adata.varm[f"{key}_scores"] = _taken(result.scores, genes)
    adata.varm[f"{key}_spectra"] = _taken(result.spectra, genes)
    earlier = range(result.n_components, before.get("n_components", 0))
    obs = adata.obs.drop(columns=[f"{key}_{number}" for number in earlier], errors="ignore")
    columns = dict(zip(names, usages.T, strict=True))
    adata.obs = obs.assign(**columns, **{key: pd.Categorical.from_codes(main, names)})
    adata.var[f"{key}_gene"] = result.scores.index.isin(result.genes)[genes] & (genes >= 0)
    adata.uns[key] = {
        "n_components": result.n_components,
        "density_threshold": result.density_threshold,
        "stability": result.stability.to_numpy(),
        "carriers": result.carriers.to_numpy(),
        "table": result.table.reset_index().rename(index=str),
    }
