"""Matrices with the same columns and any numbers of rows, as one matrix: end to end."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warpfit.data.inputs.alignment import aligned
from warpfit.data.inputs.arrays import to_numpy, to_tensor
from warpfit.data.inputs.checked import CheckedInput
from warpfit.data.inputs.disk import in_memory
from warpfit.data.inputs.labels import coordinate, coords_of, default_axes, labels_along
from warpfit.data.inputs.wrappers import Labelled, Labels, Names, is_instance
from warpfit.runtime.memory import require

_MOST_NAMED = 8
_HOST = torch.device("cpu")
_NO_MISSING = "PARAFAC2 does not take missing cells, but {} has some. Fill them, or drop their rows"
_NAMES = ("slice", "row", "column")


@dataclass
class Slices:
    """Names, labels and coordinates are those of the slices, of all rows, and of the columns."""

    matrix: CheckedInput
    sizes: np.ndarray
    names: Names
    labels: Labels
    coords: tuple[dict[str, np.ndarray], ...]
    groups: np.ndarray | None = None  # for one matrix, the slice of each row as it was given

    def __post_init__(self) -> None:
        self.names = tuple(own or usual for own, usual in zip(self.names, _NAMES, strict=True))

    def _title(self, number: Any) -> str:
        return f"slice {number if self.labels[0] is None else self.labels[0][number].item()!r}"

    def missing_in(self, row: int) -> ValueError:
        number = int(np.cumsum(self.sizes).searchsorted(row, "right"))
        within = row - self.sizes[:number].sum() if self.labels[1] is None else self.labels[1][row]
        return ValueError(_NO_MISSING.format(f"row {within} of {self._title(number)}"))

    def require_rank(self, rank: int) -> None:
        if short := np.flatnonzero(self.sizes < rank).tolist():
            more = f", and so have {len(short) - 1:,} more" * (len(short) > 1)
            raise ValueError(
                f"{self._title(short[0])} has {self.sizes[short[0]]} rows, fewer than the rank of "
                f"{rank}{more}. Drop such slices, or use a rank of at most {self.sizes.min()}"
            )

    def rows_of(self, numbers: np.ndarray) -> np.ndarray:
        """Of some rising slices."""
        return np.flatnonzero(np.isin(np.arange(len(self.sizes)), numbers).repeat(self.sizes))

    def described_as(self, numbers: np.ndarray) -> "Slices":
        """With the sizes, labels and coordinates of only those slices. The matrix stays whole."""
        kept: tuple[Any, ...] = numbers, self.rows_of(numbers), slice(None)
        labels = [
            None if own is None else own[at] for own, at in zip(self.labels, kept, strict=True)
        ]
        coords = [
            {key: v[at] for key, v in own.items()}
            for own, at in zip(self.coords, kept, strict=True)
        ]
        labels[0] = numbers if labels[0] is None else labels[0]
        return Slices(self.matrix, self.sizes[numbers], self.names, (*labels,), (*coords,))

    def with_columns(self, order: np.ndarray) -> "Slices":
        """For their values alone."""
        return replace(self, matrix=_reordered(self.matrix, 1, order))


def _checked(x: Any, name: str) -> CheckedInput:
    if (source := CheckedInput(x, None, name)).mask is not None:
        raise ValueError(_NO_MISSING.format(name))
    if source.shards.mode is not None:
        raise ValueError("PARAFAC2 does not take sharded data. Use one process")
    return source


def _with_values(source: CheckedInput, values: Any) -> CheckedInput:
    """Results still take the kind of array that came in."""
    found = CheckedInput(values, None, source.name)
    found.original = source.original
    return found


def _entries(source: CheckedInput, device: torch.device) -> tuple[Tensor, Tensor]:
    dtype = source.dtype_for(None)
    if source.sparse is None:
        cells = to_tensor(in_memory(source.values), dtype, device).to_sparse()
        return cells.indices(), cells.values()
    places, values = source.sparse.place(source.name, dtype, device)
    return torch.stack(places).long(), values


def _sparse(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, tuple(shape), check_invariants=False)


def _reordered(source: CheckedInput, axis: int, order: np.ndarray) -> CheckedInput:
    if source.sparse is None:
        cells = in_memory(source.values)
        return _with_values(source, cells[:, order] if axis else cells[order])
    places, values = _entries(source, source.home or _HOST)
    places[axis] = torch.from_numpy(order.argsort()).to(places.device)[places[axis]]
    return _with_values(source, _sparse(places, values, source.shape))


def _stacked(parts: Sequence[CheckedInput]) -> Any:
    device = next((part.home for part in parts if part.home is not None), _HOST)
    shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
    if any(part.sparse is not None for part in parts):
        places, values = zip(*(_entries(part, device) for part in parts), strict=True)
        first = 0
        for part, own in zip(parts, places, strict=True):
            own[0], first = own[0] + first, first + part.shape[0]
        return _sparse(torch.cat(places, 1), torch.cat(values), shape)
    remedy = "The slices are copied end to end. Pass them as one matrix, with groups"
    require(math.prod(shape) * parts[0].values.dtype.itemsize, device, remedy)
    arrays = [in_memory(part.values) for part in parts]
    if any(isinstance(array, Tensor) for array in arrays):
        return torch.cat([torch.as_tensor(array, device=device).detach() for array in arrays])
    return np.concatenate(arrays)


def _require_one_width(parts: Sequence[CheckedInput]) -> None:
    for part in parts:
        if len(part.shape) != 2:
            raise ValueError(f"{part.name} must be a matrix, but has shape {part.shape}")
    if other := next((part for part in parts if part.shape[1] != parts[0].shape[1]), None):
        same_rows = len({part.shape[0] for part in parts}) == 1
        raise ValueError(
            f"slices must have the same columns, but {parts[0].name} has {parts[0].shape[1]} and "
            f"{other.name} has {other.shape[1]}"
            + ". They all have the same number of rows, so transpose them"
            * same_rows
        )


def _labels_from(keys: list[Any]) -> np.ndarray:
    are_numbers = all(isinstance(key, Real) for key in keys)
    return np.array(keys if are_numbers else [*map(str, keys)])


def _of_list(slices: Mapping[Any, Any] | Sequence[Any], name: str) -> Slices:
    named = dict(slices.items() if isinstance(slices, Mapping) else enumerate(slices))
    if not named:
        raise ValueError(f"{name} is empty")
    parts = [_checked(x, f"{name}[{key!r}]") for key, x in named.items()]
    _require_one_width(parts)
    first = parts[0]
    if first.labels[1] is not None:
        wanted = (None, None), (None, first.labels[1])
        parts[1:] = (
            _checked(aligned(p.original, wanted, p.name, free=0), p.name) for p in parts[1:]
        )
    rows = [None if 0 in default_axes(part.original) else part.labels[0] for part in parts]
    has_rows = all(own is not None for own in rows) and len({r.dtype.kind for r in rows}) == 1  # type: ignore[union-attr]
    tables = [part.coords[0] if part.coords else {} for part in parts]
    shared = [key for key in tables[0] if all(key in table for table in tables)]
    matrix = _with_values(first, _stacked(parts))
    matrix.name = f"{name}, end to end,"
    return Slices(
        matrix,
        np.array([part.shape[0] for part in parts]),
        (None, *first.names),
        (
            _labels_from([*named]) if isinstance(slices, Mapping) else None,
            np.concatenate(rows) if has_rows else None,  # type: ignore[arg-type]
            first.labels[1],
        ),
        (
            {},
            {key: np.concatenate([table[key] for table in tables]) for key in shared},
            first.coords[1] if first.coords else {},
        ),
    )


def _of_tensor(source: CheckedInput) -> Slices:
    """A row that is all NaN is padding."""
    (count, height, width), coords = source.shape, source.coords or ({}, {}, {})
    kept = np.ones(count * height, bool)
    if source.sparse is not None:
        (slices, rows, columns), values = _entries(source, source.home or _HOST)
        cells: Any = _sparse(
            torch.stack([slices * height + rows, columns]), values, (len(kept), width)
        )
    else:
        cells = in_memory(source.values).reshape(-1, width)
        doubtful = np.flatnonzero(to_numpy(cells[:, 0] != cells[:, 0]))
        kept[doubtful] = to_numpy((cells[doubtful] == cells[doubtful]).any(1))
        cells = cells if kept.all() else cells[np.flatnonzero(kept)]
    places = np.flatnonzero(kept) % height
    return Slices(
        _with_values(source, cells),
        kept.reshape(count, height).sum(1),
        source.names,
        (
            source.labels[0],
            None if (own := source.labels[1]) is None else own[places],
            source.labels[2],
        ),
        (coords[0], {key: values[places] for key, values in coords[1].items()}, coords[2]),
    )


def _column_of_groups(x: Any, groups: Any) -> tuple[Any, Any]:
    """The matrix, and a value for each of its rows."""
    if not isinstance(groups, str):
        if is_instance(groups, "pandas", "Series") and (rows := labels_along(x, 0)) is not None:
            own = Labelled(np.arange(len(groups))[:, None], (None, None), (groups.index, None))
            if not (0 in default_axes(groups.to_frame()) or 0 in default_axes(x)):
                order = aligned(own, ((None, None), (rows, None)), "groups").values[:, 0]
                return x, groups.iloc[order]
        return x, to_numpy(groups) if hasattr(groups, "__dlpack__") and not isinstance(
            groups, np.ndarray
        ) else groups
    if is_instance(x, "pandas", "DataFrame") and groups in x.columns:
        return x.drop(columns=groups), x[groups]
    if is_instance(x, "anndata", "AnnData") and groups in x.obs:
        return x, x.obs[groups]
    if is_instance(x, "pandas", "DataFrame") and groups == x.index.name:
        return x.reset_index(drop=True), x.index
    known = (coords_of(x) or [{}])[0]
    if groups not in known:
        names = [*known, *getattr(x, "columns", ())][:_MOST_NAMED]
        raise ValueError(
            f"groups must name a column or a coordinate, such as {names}, not {groups!r}"
        )
    return x, known[groups]


def _numbered(groups: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's slice, and the slices' labels: as they come, or sorted if their rows are mixed."""
    import pandas as pd

    if np.shape(groups) != (rows,):
        raise ValueError(
            f"groups must have a value for each of the {rows:,} rows, not shape {np.shape(groups)}"
        )
    numbers, labels = pd.factorize(column := pd.Series(groups))
    if (numbers < 0).any():
        raise ValueError(f"groups has no value for row {numbers.argmin()}. Give it one, or drop it")
    if (np.diff(numbers) < 0).any():
        numbers, labels = pd.factorize(column, sort=True)
    return numbers, coordinate(labels)


def _of_groups(x: Any, groups: Any, name: str) -> Slices:
    x, column = _column_of_groups(x, groups)
    if len((source := _checked(x, name)).shape) != 2:
        raise ValueError(f"with groups, {name} must be one matrix, but has shape {source.shape}")
    numbers, labels = _numbered(column, source.shape[0])
    order, sizes = numbers.argsort(kind="stable"), np.bincount(numbers)
    matrix = _reordered(source, 0, order) if (np.diff(numbers) < 0).any() else source
    title = groups if isinstance(groups, str) else getattr(groups, "name", None)
    known, of_columns = source.coords or ({}, {})
    of_rows = {key: values[order] for key, values in known.items() if key != title}
    firsts = {key: values[np.cumsum(sizes) - sizes] for key, values in of_rows.items()}
    constant = {
        key: own
        for key, own in firsts.items()
        if np.array_equal(own.repeat(sizes), of_rows[key], equal_nan=own.dtype.kind in "fmM")
    }
    return Slices(
        matrix,
        sizes,
        (None if title is None else str(title), *source.names),
        (labels, order if (rows := source.labels[0]) is None else rows[order], source.labels[1]),
        (constant, of_rows, of_columns),
        numbers,
    )


def as_slices(x: Any, groups: Any, name: str = "slices") -> Slices:
    if isinstance(x, Slices):  # from the command
        return x
    if is_instance(x, "pandas.core.groupby", "DataFrameGroupBy"):
        raise TypeError(
            f"{name} must be the DataFrame itself, with groups= the column to group it by"
        )
    is_list = isinstance(x, (Mapping, list, tuple)) and not isinstance(x, Labelled)
    if groups is not None:
        return _of_groups(x, groups, name)
    if is_list or (isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1):
        return _of_list(x, name)
    if len((source := _checked(x, name)).shape) != 3:
        raise ValueError(
            f"{name} must be a list of matrices, or one matrix with groups to say which slice each "
            f"row is in, but has shape {source.shape}"
        )
    return _of_tensor(source)
