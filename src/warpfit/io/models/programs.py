"""The result of `gene_programs` in a file, with all its starts."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from warpfit.analysis.programs.counts import Counts
from warpfit.analysis.programs.result import GenePrograms, program_names
from warpfit.analysis.programs.selection import Statistics
from warpfit.analysis.programs.starts import Starts
from warpfit.data.inputs.disk_matrix import checked_sparse
from warpfit.io.models import labels

_ARRAYS = ("usages", "scores", "spectra", "stability", "carriers")
_COLUMNS = ("stability", "error", "doubtful")
_CSR = ("data", "indices", "indptr")


def _encoded(index: pd.Index) -> Any:
    return len(index) if isinstance(index, pd.RangeIndex) else labels.encode(index)


def _decoded(entry: Any) -> pd.Index:
    return pd.RangeIndex(entry) if isinstance(entry, int) else pd.Index(labels.decode(entry))


def serialise(kind: str, result: GenePrograms) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    starts = result._starts
    arrays = {name: getattr(result, name).to_numpy() for name in _ARRAYS}
    arrays |= {"labels": result._labels, "places": starts.places} | starts.statistics._asdict()
    arrays |= {f"starts.{k}": components for k, components in starts.components.items()}
    arrays |= {f"table.{name}": starts.table[name].to_numpy() for name in _COLUMNS}
    if starts.counts and starts.owns_counts:
        arrays |= {f"counts.{part}": getattr(starts.counts.matrix, part) for part in _CSR}
    details = {"cells": _encoded(starts.cells), "genes": _encoded(starts.symbols)}
    return arrays, details | {"k": [*starts.components], "threshold": result.density_threshold}


def _starts(arrays: dict[str, Any], details: dict[str, Any]) -> Starts:
    cells, genes, ranks = _decoded(details["cells"]), _decoded(details["genes"]), details["k"]
    components, places = {k: arrays[f"starts.{k}"] for k in ranks}, arrays["places"]
    statistics = Statistics(*(arrays[name] for name in Statistics._fields))
    if (
        any(found.shape[1:] != (k, len(places)) for k, found in components.items())
        or [part.shape for part in statistics] != [cells.shape, *[genes.shape] * 3]
        or any(arrays[f"table.{name}"].shape != (len(ranks),) for name in _COLUMNS)
        or not 0 <= places.min() <= places.max() < len(genes)
    ):
        raise ValueError("its starts do not match its cells and genes")
    columns = {name: arrays[f"table.{name}"] for name in _COLUMNS}
    table, counts = pd.DataFrame(columns, pd.Index(ranks, name="k")), None
    if has_counts := "counts.data" in arrays:
        parts = tuple(arrays[f"counts.{part}"] for part in _CSR)
        matrix = checked_sparse(scipy.sparse.csr_array(parts, (len(cells), len(genes))))
        counts = Counts(matrix, cells, genes)
    return Starts(components, table, cells, genes, places, statistics, counts, has_counts)


def deserialise(kind: str, arrays: dict[str, Any], details: dict[str, Any]) -> GenePrograms:
    starts, names = _starts(arrays, details), program_names(len(arrays["stability"]))
    if len(arrays["labels"]) != starts.components[len(names)].any(2).sum():
        raise ValueError("its clusters do not match its starts")
    return GenePrograms(
        usages=pd.DataFrame(arrays["usages"], starts.cells, names),
        scores=pd.DataFrame(arrays["scores"], starts.genes, names),
        spectra=pd.DataFrame(arrays["spectra"], starts.genes, names),
        stability=pd.Series(arrays["stability"], names, name="stability"),
        carriers=pd.Series(arrays["carriers"], names, name="carriers"),
        density_threshold=details["threshold"],
        _labels=arrays["labels"],
        _starts=starts,
    )
