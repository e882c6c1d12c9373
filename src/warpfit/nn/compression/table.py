"""The table that `compress` returns, and reading it back."""

import csv
import json
import math
import re
from collections.abc import Iterator
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from torch import Tensor

from warpfit.nn.compression.layers import Layers, size_of
from warpfit.nn.compression.rank_selection import Folding
from warpfit.nn.factored import Ranks, norm, widened
from warpfit.nn.tucker_embedding import TiedHead

_COLUMNS = "layer", "in_shape", "out_shape", "rank", "size", "new_size", "rel_error", "note"
_NUMBER = r"\d+([.]\d+)?"


class Form(NamedTuple):
    """What a layer became."""

    layer: str
    shapes: Folding
    ranks: Ranks


def _rel_error(weight: Tensor, found: Tensor) -> float:
    return norm(widened(found) - widened(weight)) / (norm(weight) or 1)


def table_of(
    layers: Layers, new: dict[str, Any], notes: dict[str, str], errors: dict[str, float] | None
) -> pd.DataFrame:
    """`errors` are those of the new layers' outputs. A tied weight counts only once."""
    # Without data, an attention that stays is listed by the one layer that it really has.
    changed = {layers.owner(name) for name in new}
    listed = {
        name: layer
        for name, layer in layers.items()
        if errors is not None
        or name not in layers.projections
        or name.endswith("out_proj")
        or layers.owner(name) in changed
    }
    weights = (name for name in new if layers.tied_with(name)[0] == name)
    rel_errors = {name: _rel_error(layers[name].weight, new[name].to_dense()) for name in weights}
    rows: list[tuple[Any, ...]] = []
    for name, layer in listed.items():
        repeated = 0 if layers.tied_with(name)[0] == name else layer.weight.numel()
        size = size_of(layer) - repeated
        if (now := new.get(name)) is None:
            note = notes[name] or "it would not gain enough"
            rows.append((name, None, None, None, size, size, 0.0, note))
            continue
        shapes = getattr(now, "in_shape", None), getattr(now, "out_shape", None)
        rank = now.embedding.rank if isinstance(now, TiedHead) else now.rank
        error = rel_errors[layers.tied_with(name)[0]]
        rows.append((name, *shapes, rank, size, size if repeated else size_of(now), error, ""))
    table = pd.DataFrame(rows, columns=[*_COLUMNS])
    if errors is not None:
        table["output_error"] = [errors.get(name, 0.0) for name in listed]
    return table


def _from_json(content: Any) -> pd.DataFrame:
    """In any of pandas' orientations that name the columns."""
    if not isinstance(content, dict):
        return pd.DataFrame(content)
    if "data" in content:
        return pd.DataFrame(content["data"], columns=content.get("columns"))
    return pd.DataFrame.from_dict(content, orient="columns" if "layer" in content else "index")


def _read(source: Any) -> pd.DataFrame:
    if isinstance(source, dict) and any(isinstance(value, Tensor) for value in source.values()):
        raise TypeError("table is a state_dict. Give compress's table, and then load_state_dict")
    if isinstance(source, (pd.DataFrame, dict, list)):
        return source if isinstance(source, pd.DataFrame) else _from_json(source)
    if not isinstance(source, (str, PathLike)):
        raise TypeError(f"table must be a DataFrame or a file's path, not {type(source).__name__}")
    is_text = isinstance(source, str) and (source.startswith(("{", "[{")) or "\n" in source)
    try:
        text = str(source) if is_text else Path(source).read_text(encoding="utf-8-sig")
        if text.lstrip().startswith(("{", "[")):
            return _from_json(json.loads(text))
        # As text, since the layers "2.1" and "2.10" are not one number.
        return pd.read_csv(StringIO(text), sep=None, engine="python", dtype=str, na_filter=False)
    except (ValueError, csv.Error) as error:
        name = "table" if is_text else source
        raise ValueError(
            f"{name} is neither .safetensors, nor JSON or CSV in UTF-8 ({error})"
        ) from None


def _numbers(cell: Any, name: str) -> tuple[Any, ...]:
    """From a number, a tuple or a list, or the text of one. An empty cell has none."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if (text := str(cell).strip()) in ("", "None", "nan", "<NA>"):
        return ()
    words = [word.strip() for word in text.strip("()[]").removesuffix(",").split(",")]
    found = [re.fullmatch(r"(\d+)(?:[.]0)?|None|null|nan", word) for word in words]
    if not all(found) or text.count("(") != text.count(")"):
        raise ValueError(f"the table has {cell!r} for layer {name!r}, which is no shape or rank")
    return tuple(each[1] and int(each[1]) for each in found if each)


def _names(known: list[str], cells: list[Any]) -> Iterator[str]:
    """pandas may have read the names as numbers. Those that it made equal are taken in order."""
    numeric = [name for name in known if re.fullmatch(_NUMBER, name)]
    for row, cell in enumerate(cells):
        text = "" if pd.isna(cell) else str(cell).strip()
        if not re.fullmatch(_NUMBER, text) or (isinstance(cell, str) and text in known):
            yield text
            continue
        same = [name for name in numeric if math.isclose(float(name), float(text))]
        if len(same) > 1 and len(same) != cells.count(cell):
            raise ValueError(
                f"the table's layer {cell} could be any of {same}. Give its file's path"
            )
        yield same[cells[:row].count(cell) % len(same)] if same else str(cell)


def forms_in_table(known: list[str], source: Any) -> Iterator[Form]:
    """Those of the layers that changed, which must be `known`."""
    table = _read(source).rename(columns=lambda column: str(column).strip().lower())
    if missing := [column for column in _COLUMNS[:4] if column not in table]:
        raise ValueError(f"table must be compress's, header first, but has no columns {missing}")
    if known and table.empty:
        raise ValueError("the table has no rows")
    rows = table[[*_COLUMNS[1:4]]].itertuples(index=False)
    for name, cells in zip(_names(known, table["layer"].tolist()), rows, strict=True):
        in_shape, out_shape, ranks = (_numbers(cell, name) for cell in cells)
        if ranks and name not in known:
            raise ValueError(f"the module has no layer {name!r}. Give the one that was compressed")
        if ranks:
            yield Form(name, (in_shape, out_shape) if in_shape else None, ranks)
