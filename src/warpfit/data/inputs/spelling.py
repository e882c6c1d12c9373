"""Texts that may be two spellings of one label."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from unicodedata import normalize

from warpfit.runtime.warning import warn

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)(e[+-]?\d{1,3})?")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_DATE = re.compile(r"(\d{1,4}[-/. ]+(\d\d?|[a-z]{3,9})|[a-z]{3,9} \d\d?)[-/., ]+\d{1,4}\b", re.I)
_LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")
_MOST_NAMED = 3


def tidy(text: str) -> str:
    """Without what a reader cannot see: spaces around it, and how its accents are encoded."""
    return normalize("NFC", text.strip())


def gist(text: str) -> Hashable:
    """The same for any letter case, spacing or final stop, and for equal numbers and ISO dates."""
    plain = " ".join(normalize("NFKC", text).casefold().split()).removesuffix(".")
    if _NUMBER.fullmatch(plain):
        return Decimal(plain.replace(",", "."))
    if _ISO_DATE.match(plain):
        with suppress(ValueError):
            return datetime.fromisoformat(plain.upper())
    return _LEADING_ZEROS.sub("", plain)


def _is_fraction(key: Hashable) -> bool:
    return isinstance(key, Decimal) and key != key.to_integral_value()


def places_among(
    texts: Iterable[str], known: Sequence[str], *, are_codes: bool = False
) -> list[int]:
    """Of each text, or else of its only other spelling there, or else -1.

    Codes such as 1.1 and 1.10 are no spellings of one number.
    """
    exact = {text: place for place, text in enumerate(known)}
    gists = [*map(gist, known)]
    counts = Counter(gists)
    loose = {key: place for place, key in enumerate(gists) if counts[key] == 1}
    if are_codes:
        loose = {k: place for k, place in loose.items() if not _is_fraction(k)}
    return [exact[text] if text in exact else loose.get(gist(text), -1) for text in texts]


def _repeats(texts: Sequence[str], keys: Iterable[Hashable]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for text, key in zip(texts, keys, strict=True):
        groups.setdefault(key, []).append(text)
    return [group for group in groups.values() if group[1:]]


def _date(text: str, day_first: bool) -> Hashable:
    from pandas import to_datetime  # slow to import

    try:
        return to_datetime(text, format="mixed", dayfirst=day_first and not text[:4].isdigit())
    except (ValueError, OverflowError):
        return text


def twins(texts: Sequence[str]) -> list[list[str]]:
    """The groups among distinct texts."""
    found = _repeats(texts, map(gist, texts))
    dates = [text for text in texts if _DATE.match(text)]
    # Parsing is slow, and dates of one form are no twins.
    if len({re.sub(r"\w+", "", date) for date in dates}) > 1:
        for day_first in (False, True):
            found = found or _repeats(dates, (_date(date, day_first) for date in dates))
    return found


def warn_of_twins(texts: Sequence[str], column: str) -> None:
    if found := twins(texts):
        named = "; ".join(" and ".join(map(repr, group)) for group in found[:_MOST_NAMED])
        warn(
            f"column {column!r} has {named}{' and more' * (len(found) > _MOST_NAMED)}, which are "
            "kept apart. If they mean the same, spell them alike"
        )
