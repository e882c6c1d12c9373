"""Put labelled input in the order of other modes and labels."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import scipy

from warpfit.data.arrays import as_array, is_sparse_of, transposed
from warpfit.data.labels import labels_of, mode_title
from warpfit.data.spelling import places_among
from warpfit.data.wrappers import Labelled, Labels, Names, unwrapped

_MOST_NAMED = 5
_UNNAMED = re.compile(r"dim_\d+")  # by xarray


class Arrangement(NamedTuple):
    """For each wanted mode, the mode that the input has for it, and which slices to take."""

    modes: list[int]
    orders: list[np.ndarray | None]  # None keeps them as they are


def _modes(own: Names, wanted: Names) -> list[int]:
    """Those with no name in common fill the remaining places in order."""
    common = {
        name
        for name in own
        if name and own.count(name) == wanted.count(name) == 1 and not _UNNAMED.fullmatch(name)
    }
    others = (mode for mode, name in enumerate(own) if name not in common)
    return [own.index(name) if name in common else next(others) for name in wanted]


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
    """As pandas gives an axis that has no labels."""
    return labels.dtype.kind in "iu" and np.array_equal(labels, np.arange(len(labels)))


def _listed(labels: np.ndarray) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" * (len(labels) > _MOST_NAMED)
    return ", ".join(map(repr, _texts(labels[:_MOST_NAMED]))) + more


def order_of(own: Any, wanted: Any, subject: str, *, may_be_new: bool = False) -> np.ndarray | None:
    """Where each wanted label is, or None if nothing moves. `subject` starts an error.

    If they `may_be_new`, labels that are all different are taken in their order.
    """
    if own is None or wanted is None:
        return None
    own, wanted = np.asarray(own), np.asarray(wanted)
    if _texts(own) == _texts(wanted):
        return None
    places = _places(wanted, own)
    if np.array_equal(np.sort(places), np.arange(len(own))):
        return None if (np.diff(places) > 0).all() else places
    if _are_positions(own) or _are_positions(wanted) or (may_be_new and (places < 0).all()):
        return None
    matched = _texts(own[places[places >= 0]])
    unknown, absent = own[~np.isin(_texts(own), matched)], wanted[places < 0]
    faults = [f"has the unknown labels {_listed(unknown)}"] * bool(len(unknown))
    faults += [f"lacks the labels {_listed(absent)}"] * bool(len(absent))
    fault = ", and ".join(faults) or "has its labels in another order, and some repeat"
    raise ValueError(f"{subject} {fault}. Give it the same labels, or none to go by position")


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
    names, labels = own = labels_of(x, len(wanted[0]))
    if len(names) != len(wanted[0]):  # which the caller refuses
        return x
    modes, orders = arrangement = arrangement_of(own, wanted, name, **options)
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


def aligned_factor(matrix: Any, labels: np.ndarray | None, axis: int, name: str) -> Any:
    """Its slices along `axis` stand for `labels`. Those of other data keep their order."""
    wanted = (None, None), (labels, None) if axis == 0 else (None, labels)
    return aligned(matrix, wanted, name, may_be_new=[axis])
