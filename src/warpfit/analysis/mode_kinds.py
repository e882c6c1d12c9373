"""What a mode is, from its name, labels and loadings: a scale such as time, or a list of things."""

import re
from typing import Any

import numpy as np

from warpfit.data.inputs.scales import QUANTITIES, places_of, words
from warpfit.decomposition.mode import Mode, over_peaks

_FEATURES = words("gene|protein|probe|transcript|metabolite|var|word")
_SAMPLES = words("sample|patient|donor|subject|individual|mouse|cell|file|image|replicate|obs|id")
_FEW, _ENOUGH_TO_JUDGE = 30, 10
_MOST_GROUPS = 12


def label_text(label: Any) -> str:
    """As a reader wants it, without the last digits of a long fraction."""
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, "auto"))
    text = str(
        label.astype("timedelta64[us]").item() if isinstance(label, np.timedelta64) else label
    )
    text = text.removesuffix(".0") if isinstance(label, np.floating) else text
    return f"{float(text):.4g}" if re.fullmatch(r"-?\d{1,4}\.\d{7,}(e[-+]\d+)?", text) else text


def are_features(mode: Mode) -> bool:
    return bool(_FEATURES.search(mode.title))


def _is_smooth(loadings: np.ndarray) -> bool:
    """A noisy curve stays near its last value. A coarse one bends less than it moves."""
    centred = over_peaks(loadings)
    centred = centred - centred.mean(0)
    spread, moves, bends = ((np.diff(centred, n, 0) ** 2).mean(0) for n in range(3))
    smooth = (moves < 0.06 * spread) | ((moves < spread) & (bends < 1.5 * moves))
    return len(loadings) >= _ENOUGH_TO_JUDGE and smooth.mean() >= 0.5


def scale_of(mode: Mode) -> np.ndarray | None:
    """Each slice's place, if a line may join them."""
    if mode.sizes is not None:
        return None
    if (are_features(mode) or _SAMPLES.search(mode.title)) and not QUANTITIES.search(mode.title):
        return None
    places = places_of(mode.entries)
    if places is None or len(places) < 3 or len(np.unique(places)) < len(places):
        return None
    if places.dtype.kind in "mM":
        return places
    steps = np.diff(places.astype(float))
    is_ladder = (
        len(places) <= _FEW and (abs(steps) != 1).any() and abs(np.sign(steps).sum()) == len(steps)
    )
    if QUANTITIES.search(mode.title) or is_ladder or _is_smooth(mode.loadings[places.argsort()]):
        return places
    return None


def profiles_of(mode: Mode) -> list[tuple[np.ndarray, np.ndarray]] | None:
    """For PARAFAC2's rows, if a line may join those of a slice: each one's places and loadings."""
    if mode.sizes is None:
        return None
    cuts, longest = np.cumsum(mode.sizes)[:-1], mode.sizes.argmax()
    parts = np.split(mode.loadings, cuts)
    labels = None if mode.labels is None else np.split(mode.labels, cuts)[longest]
    if scale_of(Mode(1, mode.name, labels, parts[longest])) is None:
        return None
    places = None if mode.labels is None else places_of(mode.labels)
    # Labels that never repeat only number the rows of all slices.
    if places is None or places.dtype.kind in "mM" or len(np.unique(places)) == len(places):
        places = np.concatenate([*map(np.arange, mode.sizes)])
    return [*zip(np.split(places, cuts), parts, strict=True)]


def spans_decades(places: np.ndarray) -> bool:
    """Whether they lie more evenly on a logarithmic axis. A dose of zero may be among them."""
    if places.dtype.kind not in "iuf" or places.min() < 0:
        return False
    positive = np.sort(places[places > 0]).astype(float)
    if len(positive) < 3 or positive[-1] < 100 * positive[0]:
        return False
    plain, logged = (np.diff(values) for values in (positive, np.log(positive)))
    return bool(logged.std() / logged.mean() < plain.std() / plain.mean())


def is_grouping(values: np.ndarray) -> bool:
    return 1 < (count := len(np.unique(values))) <= _MOST_GROUPS and 2 * count <= len(values)


def grouping_of(mode: Mode) -> str | None:
    """The first coordinate that puts samples in a few groups."""
    found = (name for name, values in mode.coords.items() if is_grouping(values))
    return None if are_features(mode) else next(found, None)


def samples_of(modes: list[Mode]) -> Mode:
    """The likeliest mode."""
    return max(
        modes,
        key=lambda m: (bool(_SAMPLES.search(m.title)), not are_features(m), scale_of(m) is None),
    )
