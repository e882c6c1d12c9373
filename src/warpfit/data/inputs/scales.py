"""Labels that are places on a scale, such as times, doses and wavelengths."""

import re
from contextlib import suppress

import numpy as np


def words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({pattern})s?(?![a-z])", re.I)


QUANTITIES = words(
    "time|second|minute|hour|day|week|month|year|age|dose|concentration|temperature|depth|"
    "wavelength|wavenumber|nm|emission|excitation|frequency"
)
_MEASURE = re.compile(r"(\D*?)([-+]?\d[\d.,]*(?:e[-+]?\d+)?)(\D*)", re.I)


def _numbers(labels: np.ndarray) -> np.ndarray | None:
    """Of text such as 350, 2.5 nM or day 3. Codes like 007 and G12 are no numbers."""
    parts = [found.groups() for label in labels if (found := _MEASURE.fullmatch(label))]
    if len(parts) < len(labels) or len({(before, after) for before, _, after in parts}) > 1:
        return None
    texts = [text.replace(",", ".") for _, text, _ in parts]
    is_code = parts[0][0] and not QUANTITIES.search(parts[0][0])
    if is_code or any(text.count(".") > 1 or re.match(r"0\d", text) for text in texts):
        return None
    return np.array(texts, float)


def places_of(labels: np.ndarray) -> np.ndarray | None:
    """As finite numbers or times, if all of them are."""
    places: np.ndarray | None = labels
    if labels.dtype.kind == "U":
        places = _numbers(labels)
        if places is None and all(re.fullmatch(r"\d{4}-\d\d-\d\d([ T][\d:]+)?", t) for t in labels):
            with suppress(ValueError):
                places = labels.astype("datetime64[s]")
    return (
        places
        if places is not None and places.dtype.kind in "iufmM" and np.isfinite(places).all()
        else None
    )


def sorting_of(labels: np.ndarray | None) -> np.ndarray | None:
    """The order that sorts labels on a scale, unless they already rise or fall."""
    if labels is None or (places := places_of(np.asarray(labels))) is None:
        return None
    is_sorted = (places[1:] >= places[:-1]).all() or (places[1:] <= places[:-1]).all()
    return None if is_sorted else places.argsort(kind="stable")
