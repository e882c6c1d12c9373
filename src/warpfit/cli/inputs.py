"""A command's data and its mask."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from warpfit.cli.options import names_in
from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.scales import sorting_of
from warpfit.data.inputs.wrappers import Labelled
from warpfit.io.arrays import is_table, read_labelled, reading_table
from warpfit.io.paths import ReadOptions


def reading_options(given: dict[str, Any]) -> ReadOptions:
    """From a command's arguments, by name."""
    modes = names_in([given["modes"]]) if given.get("modes") else None
    own = {name: given.get(name) for name in ("key", "value", "sep", "decimal")}
    return ReadOptions(**own, modes=modes, encoding=given["encoding"])


def read_matrix(path: Path, reading: ReadOptions, transpose: bool) -> Labelled:
    data = read_labelled([path], reading, lazy=True)
    if data.values.ndim != 2:
        raise ValueError(f"{path} must hold a matrix, but its array has shape {data.values.shape}")
    return data.transposed() if transpose else data


def read_mask(path: Path, of_data: ReadOptions) -> Labelled:
    """A table is read as the data's was, but may have its own separator and column of values."""
    options = ReadOptions(encoding=of_data.encoding)
    if not is_table(path, options):
        return read_labelled([path], options, lazy=True)
    from warpfit.io.tables.delimited import SEPARATORS

    if of_data.sep is not None and of_data.sep not in SEPARATORS:
        options = replace(options, sep=of_data.sep)
    if of_data.modes and of_data.value:
        with reading_table(path, options) as table:
            if all(map(table.has, of_data.modes)):
                modes = table.places(of_data.modes)
                others = [name for i, name in enumerate(table.header) if name and i not in modes]
                value = others[0] if len(others) == 1 else of_data.value
                options = replace(options, modes=of_data.modes, value=value)
    mask = read_labelled([path], options)
    return mask._replace(values=np.nan_to_num(mask.values)) if options.modes else mask


def sorted_along(data: Labelled, mode: int) -> Labelled:
    """If its labels are numbers or times. A long table has them as they first appear."""
    if (labels := data.labels[mode]) is None or (order := sorting_of(labels)) is None:
        return data
    wanted = (*data.labels[:mode], labels[order], *data.labels[mode + 1 :])
    coords = [*data.coords]
    if coords:
        coords[mode] = {name: values[order] for name, values in coords[mode].items()}
    return aligned(data, (data.names, wanted), "the data")._replace(coords=tuple(coords))
