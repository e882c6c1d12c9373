"""The ragged slices of PARAFAC2, from several files or arrays, or from one with groups of rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from warpfit.data.inputs.slices import Slices, as_slices
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.arrays import is_table, read_labelled, reading_table
from warpfit.io.paths import ReadOptions, extension_of, reading
from warpfit.io.stack import labels_of_files


def _with_obs(path: Path, options: ReadOptions, columns: Sequence[str]) -> Labelled:
    from warpfit.io.formats.hdf5 import obs_column

    data = read_labelled([path], options, lazy=True)
    if extension_of(path) != ".h5ad" or data.names != ("obs", "var"):
        raise ValueError(
            f"--groups needs a table, or an .h5ad file of cells x genes, but {path} is neither"
        )
    with reading(path):
        known = {name: np.array(obs_column(path, name)[0]) for name in columns}
    if (absent := known[columns[0]] == "nan").any():
        raise ValueError(f"in {path}, cell {absent.argmax()} has no {columns[0]}")
    return data._replace(coords=(known, {}))


def read_slices(
    paths: Sequence[Path],
    options: ReadOptions,
    keys: Sequence[str],
    groups: str | None,
    about: Sequence[str],
) -> Slices:
    """`groups` names the column of each row's slice, and `about` others that describe the rows."""
    if groups is None and about:
        raise ValueError("--about goes with --groups")
    if paths[1:] and keys[1:]:
        raise ValueError("give either several files or several keys, one for each slice")
    options = replace(options, key=keys[0] if keys else None)
    if groups is not None:
        if paths[1:] or keys[1:] or options.modes:
            raise ValueError("--groups is for one matrix, whose rows it puts in slices")
        if not is_table(paths[0], options):
            return as_slices(_with_obs(paths[0], options, [groups, *about]), groups, paths[0].name)
        from warpfit.io.tables.grouped import grouped_rows

        with reading_table(paths[0], options) as table:
            data = grouped_rows(table, groups, about)
        return as_slices(data, next(iter(data.coords[0])), paths[0].name)
    if paths[1:]:
        named = zip(labels_of_files(paths).tolist(), paths, strict=True)
        return as_slices({name: read_labelled([path], options) for name, path in named}, None)
    if keys[1:]:
        return as_slices(
            {key: read_labelled(paths, replace(options, key=key)) for key in keys}, None
        )
    if (data := read_labelled(paths, options)).values.ndim != 3:
        raise ValueError(
            f"{paths[0]} holds one array of shape {data.values.shape}. Say which slice each row is "
            "in with --groups COLUMN, or give a file or a --key for each slice"
        )
    return as_slices(data, None, paths[0].name)
