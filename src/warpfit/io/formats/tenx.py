"""10x Genomics' counts from Cell Ranger, as genes × cells: a folder of three files, or HDF5."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from warpfit.data.inputs.disk_matrix import checked_sparse
from warpfit.data.inputs.labels import made_unique
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.formats import hdf5, matrix_market
from warpfit.io.paths import ReadOptions, import_optional, open_text, reading, uncompressed
from warpfit.runtime.warning import warn

_MATRIX = "matrix.mtx"


class Counts(NamedTuple):
    values: Any  # cells × genes
    barcodes: list[str]
    symbols: list[str]
    annotations: dict[str, list[str]]  # named as in scanpy

    def labelled(self) -> Labelled:
        sizes = len(self.barcodes), *map(len, (self.symbols, *self.annotations.values()))
        if sizes[0] != self.values.shape[0] or {*sizes[1:]} != {self.values.shape[1]}:
            raise ValueError(
                f"it has {sizes[0]} barcodes and {sizes[1]} features, but its matrix has "
                f"{self.values.shape[0]} and {self.values.shape[1]}"
            )
        if len(kinds := Counter(self.annotations.get("feature_types", ()))) > 1:
            warn(f"its features are of several types, which are all kept: {dict(kinds)}")
        names = made_unique(self.symbols)
        return Labelled(self.values, ("obs", "var"), (np.array(self.barcodes), np.array(names)))

    def as_anndata(self) -> Any:
        anndata = import_optional("anndata", "anndata", "an AnnData")
        values, _, (cells, genes), _ = self.labelled()
        obs, var = {"obs_names": cells}, {"var_names": genes} | self.annotations
        return anndata.AnnData(scipy.sparse.csr_matrix(values), obs, var)


def _sibling(matrix: Path, *names: str) -> Path | None:
    """The first of `names` beside `matrix`. GEO puts a sample's name before each file's."""
    prefix = uncompressed(matrix).name.removesuffix(_MATRIX)
    paths = (matrix.with_name(prefix + name + end) for name in names for end in ("", ".gz"))
    return next(filter(Path.is_file, paths), None)


def _columns(path: Path, options: ReadOptions) -> list[list[str]]:
    with reading(path), open_text(path, options.encoding) as text:
        rows = [line.rstrip("\n").split("\t") for line in text if line.strip()]
    return [[*column] for column in zip(*rows, strict=False)] or [[]]


def _in_folder(folder: Path, options: ReadOptions) -> Counts:
    """The key is what stands before the files' names."""
    paths = sorted(folder.glob(f"*{_MATRIX}*"), reverse=True)
    found = {
        n.removesuffix(_MATRIX): p for p in paths if (n := uncompressed(p).name).endswith(".mtx")
    }
    if not found:
        raise ValueError(
            f"it is a folder, but has no {_MATRIX} as one from 10x does. To stack the files in it, "
            "name them all"
        )
    if (matrix := found.get(options.key or (min(found) if len(found) == 1 else "/"))) is None:
        raise ValueError(f"choose one of its samples with --key or key=: {sorted(found)}")
    cells, genes = _sibling(matrix, "barcodes.tsv"), _sibling(matrix, "features.tsv", "genes.tsv")
    if cells is None or genes is None:
        raise ValueError(
            f"beside {matrix.name} it needs barcodes.tsv, and features.tsv or genes.tsv"
        )
    ids, *more = _columns(genes, options)
    about = dict(zip(("gene_ids", "feature_types"), [ids, *more[1:]], strict=False))
    with reading(matrix):
        values = matrix_market.load(matrix, ReadOptions(encoding=options.encoding), False).values
    barcodes = _columns(cells, options)[0]
    return Counts(scipy.sparse.csr_array(values.T), barcodes, more[0] if more else ids, about)


def _in_hdf5(path: Path, key: str | None) -> Counts | None:
    """Version 2 has a group for each genome, which the key names. Version 3 has one group."""
    with hdf5.open_file(path) as file:
        parts = {"barcodes", "data", "indices", "indptr", "shape"}
        groups = [n for n in file if hasattr(node := file.get(n), "keys") and parts <= {*node}]
        if not groups or (key not in (None, *groups) and key in file):
            return None
        if key not in groups and (key or groups[1:]):
            remedy = f"Choose with --key or key=: {groups}" if groups[1:] else "Leave out the key"
            raise ValueError(
                f"it has {f'no matrix {key!r}' if key else 'several genomes'}. {remedy}"
            )
        group = file[key or groups[0]]
        symbols, about = "gene_names", {"gene_ids": "genes"}
        if "features" in group:
            symbols, about = "features/name", {"gene_ids": "features/id"}
            about |= {"feature_types": "features/feature_type", "genome": "features/genome"}
        arrays = tuple(hdf5.read_dataset(group[name]) for name in ("data", "indices", "indptr"))
        shape = tuple(hdf5.read_dataset(group["shape"])[::-1])
        return Counts(
            checked_sparse(scipy.sparse.csr_array(arrays, shape)),
            hdf5.read_strings(group["barcodes"]),
            hdf5.read_strings(group[symbols]),
            {
                column: hdf5.read_strings(group[name])
                for column, name in about.items()
                if name in group
            },
        )


def counts_in(path: Path, options: ReadOptions) -> Counts | None:
    """None for HDF5 of another kind."""
    return _in_folder(path, options) if path.is_dir() else _in_hdf5(path, options.key)


def with_names(matrix: Path, data: Labelled, options: ReadOptions) -> Labelled:
    """Label a matrix.mtx from the files beside it. Read alone, it stays genes × cells."""
    cells, genes = _sibling(matrix, "barcodes.tsv"), _sibling(matrix, "features.tsv", "genes.tsv")
    if cells is None or genes is None or not scipy.sparse.issparse(data.values):
        return data
    try:
        barcodes, symbols = _columns(cells, options)[0], _columns(genes, options)[:2][-1]
        named = Counts(data.values.T, barcodes, symbols, {}).labelled().transposed()
    except ValueError:  # they are not its names
        return data
    return named._replace(values=data.values)
