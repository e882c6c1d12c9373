"""Put labelled input in the order of other modes and labels."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import scipy

from warpfit.data.inputs.arrays import as_array, is_sparse_of, transposed
from warpfit.data.inputs.labels import default_axes, labels_of, mode_title
from warpfit.data.inputs.spelling import places_among
from warpfit.data.inputs.wrappers import Labelled, Labels, Names, unwrapped
from warpfit.runtime.warning import warn

_MOST_NAMED = 5
_UNNAMED = re.compile(r"dim_\d+")  # by xarray


class Arrangement(NamedTuple):
    """For each wanted mode, the mode that the input has for it, and which slices to take."""

    modes: list[int]
    orders: list[np.ndarray | None]  # None keeps them as they are


def _modes(own: Names, wanted: Names) -> list[int]:
    """Those with no name in common fill the remaining places in order."""
    known = ["" if not name or _UNNAMED.fullmatch(name) else name for name in own]
    found = places_among([name or "" for name in wanted], known)
    found = [m if m >= 0 and known[m] and found.count(m) == 1 else -1 for m in found]
    others = (mode for mode in range(len(own)) if mode not in found)
    return [mode if mode >= 0 else next(others) for mode in found]


def _texts(labels: np.ndarray) -> list[str]:
    if labels.dtype.kind == "M":
        return np.datetime_as_string(labels, "auto").tolist()
    return labels.astype(str).tolist()


def _places(wanted: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Of each wanted label among the input's, or -1."""
    if len(own) == len(wanted) and {own.dtype.kind, wanted.dtype.kind} in ({"f"}, {"f", "i"}):
        # Two ways to compute a grid differ by rounding.
        ascending = np.sort(wanted)
        spacing = np.diff(ascending).min(initial=abs(ascending).max())
        if (abs(np.sort(own) - ascending) < spacing / 1000).all():
            return own.argsort()[wanted.argsort().argsort()]
    if own.dtype.kind == wanted.dtype.kind == "m":
        own, wanted = (part.astype(np.result_type(own, wanted)) for part in (own, wanted))
    return np.array(places_among(_texts(wanted), _texts(own)), int)


def _are_positions(labels: np.ndarray) -> bool:
    """As pandas and AnnData give an axis that has no labels."""
    return labels.dtype.kind in "iuU" and _texts(labels) == [*map(str, range(len(labels)))]


def _are_same(own: np.ndarray | None, wanted: np.ndarray | None) -> bool:
    """Or one side has none."""
    if own is None or wanted is None:
        return True
    return own.dtype.kind == wanted.dtype.kind and np.array_equal(
        own, wanted, equal_nan=own.dtype.kind in "fmM"
    )


def first_swap(own: np.ndarray | None, wanted: np.ndarray | None) -> tuple[Any, Any] | None:
    """Two wanted labels that the input has the other way round."""
    if own is None or wanted is None or _are_same(own, wanted) or len({*own.tolist()}) < len(own):
        return None
    shared = (places := _places(wanted, own))[places >= 0]
    falls = np.flatnonzero(np.diff(shared) < 0)
    return (own[shared[falls[0]]], own[shared[falls[0] + 1]]) if len(falls) else None


def _listed(labels: np.ndarray) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" * (len(labels) > _MOST_NAMED)
    return ", ".join(map(repr, _texts(labels[:_MOST_NAMED]))) + more


def order_of(own: Any, wanted: Any, subject: str, *, may_be_new: bool = False) -> np.ndarray | None:
    """Where each wanted label is, or None if nothing moves. `subject` starts an error.

    If they `may_be_new`, labels that are all different are taken in their order.
    """
    if own is None or wanted is None or _are_same(own, wanted := np.asarray(wanted)):
        return None
    if _texts(own) == _texts(wanted):
        return None
    places = _places(wanted, own)
    if np.array_equal(np.sort(places), np.arange(len(own))):
        return None if (np.diff(places) > 0).all() else places
    if (places < 0).all() and (may_be_new or _are_positions(own) or _are_positions(wanted)):
        return None
    matched = _texts(own[places[places >= 0]])
    unknown, absent = own[~np.isin(_texts(own), matched)], wanted[places < 0]
    faults = [f"has the unknown labels {_listed(unknown)}"] * bool(len(unknown))
    faults += [f"lacks the labels {_listed(absent)}"] * bool(len(absent))
    fault = ", and ".join(faults) or "has its labels in another order, and some repeat"
    remedy = "Give it the same labels, or pass plain arrays to go by position"
    raise ValueError(f"{subject} {fault}. {remedy}")


def arrangement_of(
    own: tuple[Names, Labels],
    wanted: tuple[Names, Labels],
    name: str,
    *,
    free: int | None = None,
    may_be_new: Collection[int] = (),
) -> Arrangement:
    """`name` is the argument's. Its slices along the `free` mode stay as they are."""
    modes = _modes(own[0], wanted[0])
    orders = [
        order_of(
            own[1][mode],
            None if place == free else wanted[1][place],
            f"along {mode_title(place, wanted[0])}, {name}",
            may_be_new=place in may_be_new,
        )
        for place, mode in enumerate(modes)
    ]
    return Arrangement(modes, orders)


def _rearranged(values: Any, arrangement: Arrangement, name: str) -> Any:
    modes, orders = arrangement
    if is_sparse_of(values, "scipy.sparse"):
        entries = values.tocoo()
        places = tuple(
            entries.coords[mode] if order is None else order.argsort()[entries.coords[mode]]
            for mode, order in zip(modes, orders, strict=True)
        )
        return scipy.sparse.coo_array((entries.data, places), [values.shape[m] for m in modes])
    values = transposed(values if np.ma.isMaskedArray(values) else as_array(values, name), modes)
    for axis, order in enumerate(orders):
        if order is not None:
            values = values[*[slice(None)] * axis, order]
    return values


def aligned(x: Any, wanted: tuple[Names, Labels], name: str, **options: Any) -> Any:
    """`x` itself if nothing moves. The options are those of `arrangement_of`."""
    names, labels = labels_of(x, len(wanted[0]))
    if len(names) != len(wanted[0]):  # which the caller refuses
        return x
    own = [None if mode in default_axes(x) else part for mode, part in enumerate(labels)]
    modes, orders = arrangement = arrangement_of((names, tuple(own)), wanted, name, **options)
    for place, mode in enumerate(modes):
        is_free, theirs = place == options.get("free"), wanted[1][place]
        if own[mode] is None and not is_free and first_swap(labels[mode], theirs):
            warn(
                f"along {mode_title(place, wanted[0])}, {name} has pandas's default index, so it "
                "goes by position, though the data has those numbers in another order"
            )
    if modes == sorted(modes) and all(order is None for order in orders):
        return x
    return Labelled(
        _rearranged(unwrapped(x, name), arrangement, name),
        tuple(names[mode] for mode in modes),
        tuple(
            labels[mode] if order is None else np.asarray(labels[mode])[order]
            for mode, order in zip(modes, orders, strict=True)
        ),
    )


def aligned_factor(
    matrix: Any, labels: np.ndarray | None, axis: int, name: str, *, may_be_new: bool = True
) -> Any:
    """Its slices along `axis` stand for `labels`."""
    wanted = (None, None), (labels, None) if axis == 0 else (None, labels)
    return aligned(matrix, wanted, name, may_be_new=[axis] * may_be_new)
