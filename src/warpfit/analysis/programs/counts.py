"""Cells × genes of raw counts, with their names. They are read a block of cells at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from warpfit.data.inputs import checks
from warpfit.data.inputs.arrays import shared, to_numpy
from warpfit.data.inputs.coordinates import as_coordinates
from warpfit.data.inputs.disk import DiskArray
from warpfit.data.inputs.disk_matrix import DiskMatrix, contents_of
from warpfit.data.inputs.labels import default_axes, labels_of, made_unique
from warpfit.data.inputs.wrappers import Labelled, is_instance
from warpfit.ops import csr
from warpfit.runtime.cpu.threads import in_order
from warpfit.runtime.warning import warn

Result = TypeVar("Result")

_ENTRIES_A_BLOCK = 1 << 19
_MOST_BLOCKS = 16  # that are read as one, to suit a file's chunks
_BARCODE = re.compile(r"[ACGT]{12}")
_EXAMPLES = 3
_LARGEST_LOGARITHM = 21  # of a million, to base 2


def examples(names: Any) -> str:
    listed = ", ".join(map(str, names[:_EXAMPLES]))
    return listed + " and others" * (len(names) > _EXAMPLES)


def _layer_of(counts: Any, layer: str | None) -> Any:
    if not is_instance(counts, "anndata", "AnnData"):
        if layer is not None:
            raise ValueError("layer is only for an AnnData. Leave it out")
        return counts
    if layer is not None and layer not in counts.layers:
        raise ValueError(f"counts has no layer {layer!r}. Its layers are {[*counts.layers]}")
    if (values := counts.X if layer is None else counts.layers[layer]) is None:
        raise ValueError(f"counts has no X. Give one of its layers: {[*counts.layers]}")
    return values


def _by_rows(values: Any, name: str) -> Any:
    """As a matrix on the host or the disk whose rows are quick to slice."""
    if isinstance(values := contents_of(values, name), DiskMatrix):
        return values if values.format == "csr" else values[:].tocsr()
    if isinstance(values, DiskArray):
        return values
    if (sparse := as_coordinates(values, name)) is None:
        return to_numpy(checks.as_matrix(values, name))
    checks.refuse_complex(sparse.values, name)
    if scipy.sparse.issparse(values) and values.format == "csr":
        pointers, columns = (torch.as_tensor(shared(a)) for a in (values.indptr, values.indices))
        csr.check_pointers(pointers, len(columns), name)
        csr.check_indices(columns, values.shape[1], name, "column")
        return values
    # Repeated entries add up in float64, where a narrow type would overflow.
    places, entries = sparse.place(name, torch.float64, torch.device("cpu"))
    indices = tuple(place.numpy() for place in places)
    return scipy.sparse.coo_array((entries.numpy(), indices), sparse.shape).tocsr()


def unique_index(names: pd.Index) -> pd.Index:
    return names if names.is_unique else pd.Index(made_unique([*map(str, names)]))


def places_among(known: pd.Index, wanted: pd.Index) -> np.ndarray:
    """Of each wanted gene, or -1. Only their turn tells repeats apart, so all must be there."""
    known, wanted = known.astype(str), wanted.astype(str)
    unique_known, unique_wanted = unique_index(known), unique_index(wanted)
    unmatched = known[~unique_known.isin(unique_wanted)].append(
        wanted[~unique_wanted.isin(unique_known)]
    )
    return np.where(wanted.isin(unmatched), -1, unique_known.get_indexer(unique_wanted))


@dataclass(frozen=True)
class Counts:
    """Cells or genes with no names have a `RangeIndex`."""

    matrix: Any
    cells: pd.Index
    symbols: pd.Index  # the genes' names as they were given, with any repeats
    name: str = "counts"  # of the argument, for errors

    @classmethod
    def of(cls, counts: Any, layer: str | None, name: str = "counts") -> Self:
        if isinstance(counts, (str, PathLike)):
            raise TypeError(f"{name} is a path. Read it with anndata.read_h5ad or warpfit.read")
        if is_instance(counts, "anndata", "Raw"):
            labels = tuple(np.asarray(names, str) for names in (counts.obs_names, counts.var_names))
            counts = Labelled(counts.X, ("obs", "var"), labels)
        matrix = _by_rows(_layer_of(counts, layer), name)
        if matrix.ndim != 2 or 0 in matrix.shape:
            raise ValueError(f"{name} must be cells x genes, but has shape {matrix.shape}")
        checks.refuse_complex(matrix, name)
        named, numbered = labels_of(counts, 2)[1], default_axes(counts)
        cells, genes = (
            pd.RangeIndex(size) if names is None or axis in numbered else pd.Index(names)
            for axis, (names, size) in enumerate(zip(named, matrix.shape, strict=True))
        )
        if all(_BARCODE.search(str(gene)) for gene in genes[:100]):
            raise ValueError(
                f"the columns of {name} are barcodes, such as {genes[0]}, but must be genes. "
                "Transpose it"
            )
        if len(repeated := genes[genes.duplicated()].unique()):
            warn(
                f"{name} repeats the gene names {examples(repeated)}. Repeats get -1, -2 and so on"
            )
        return cls(matrix, cells, genes, name)

    @cached_property
    def genes(self) -> pd.Index:
        return unique_index(self.symbols)

    @property
    def entries(self) -> int:
        """Those stored."""
        return getattr(self.matrix, "nnz", len(self.cells) * len(self.genes))

    def _block(self, rows: slice) -> Any:
        if isinstance(self.matrix, (np.ndarray, DiskArray)):
            return scipy.sparse.csr_array(np.asarray(self.matrix[rows,], float))
        block = scipy.sparse.csr_array(self.matrix[rows], dtype=float)
        block.sum_duplicates()
        block.eliminate_zeros()
        return block

    def map(self, work: Callable[[slice, Any], Result]) -> Iterator[Result]:
        """`work` gets some cells, and their counts as float64 CSR with no repeat and no zero."""
        step = max(_ENTRIES_A_BLOCK * len(self.cells) // max(self.entries, 1), 1)
        if isinstance(self.matrix, DiskArray):  # or a chunk would be unpacked for every block
            step = self.matrix.slices_to_read(0, step, _MOST_BLOCKS * step)
        runs = [slice(first, first + step) for first in range(0, len(self.cells), step)]
        return in_order(lambda rows: work(rows, self._block(rows)), runs)

    def copied(self) -> Self:
        """In memory, and in the narrowest type that holds them."""

        def narrowed(_: slice, block: Any) -> Any:
            values = block.data
            kinds = np.min_scalar_type(int(min(values.max(initial=0), 2**31))), "f4", "f8"
            with np.errstate(over="ignore", invalid="ignore"):
                return block.astype(next(k for k in kinds if (values.astype(k) == values).all()))

        return replace(self, matrix=scipy.sparse.vstack([*self.map(narrowed)], "csr"))

    def checked_map(self, work: Callable[[slice, Any], Result]) -> Iterator[Result]:
        """`map`, with an error for what cannot be raw counts."""

        def checked(rows: slice, block: Any) -> tuple[float, bool, Result]:
            values = block.data
            if (bad := ~((values >= 0) & (values < np.inf))).any():
                raise self._bad_entry(rows, block, bad.argmax())
            return values.max(initial=0), bool((values != values.round()).any()), work(rows, block)

        peak, has_fractions = 0.0, False
        for most, fractions, result in self.map(checked):
            peak, has_fractions = max(peak, most), has_fractions or fractions
            yield result
        # Some aligners estimate fractions of counts, but most fractions come from a transform.
        if has_fractions and peak < _LARGEST_LOGARITHM:
            raise self._not_raw(
                f"fractions and no value above {peak:.3g}, so it seems logged or scaled"
            )
        if has_fractions:
            warn(
                f"{self.name} has fractions. That suits estimated counts, but normalised or scaled "
                "data gives other programmes than the raw counts"
            )

    def _bad_entry(self, rows: slice, block: Any, entry: int) -> ValueError:
        cell = self.cells[rows.start + block.indptr.searchsorted(entry, "right") - 1]
        place = f"{block.data[entry]:g} for cell {cell} and gene {self.genes[block.indices[entry]]}"
        if block.data[entry] < 0:
            return self._not_raw(f"{place}, so it seems centred and scaled")
        return ValueError(f"{self.name} has {place}. Replace it, or leave out that cell")

    def _not_raw(self, evidence: str) -> ValueError:
        return ValueError(
            f"{self.name} has {evidence}. Give the raw counts, which an AnnData often keeps in a "
            "layer (layer='counts', --layer counts) or in .raw (adata.raw, --key raw/X)"
        )
