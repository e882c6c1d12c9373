"""Dates and times as people type them."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from warpfit.runtime.warning import keeping_filters

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? "
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?"
_ZONE = r" ?(?:z|utc|gmt|[+-]\d\d(?::?\d\d)?)"
# The parsers make a date of almost anything, so only these forms reach them.
_FORMS = (
    r"\d{4}[-/.](?:0?[1-9]|1[0-2])[-/.]\d\d?",
    r"\d{4}-(?:0[1-9]|1[0-2])$",
    rf"\d\d?[-/]\d\d?[-/]{_YEAR}",
    r"\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d",  # but 1.2.10 is a version
    rf"{_DAY}[-/ ]?{_MONTH}[-/, ]*{_YEAR}",
    rf"{_MONTH}[- ]{_DAY}[-, ]+{_YEAR}",
    rf"{_MONTH}[- ]\d{{4}}$",
)
_DATE = re.compile(
    rf"(?:{_WEEKDAY})?(?P<date>{'|'.join(_FORMS)})(?P<time>(?:t|,? +){_TIME}(?P<zone>{_ZONE})?)?"
    rf"|{_TIME}",
    re.I,
)
_YEAR_LAST = re.compile(rf"(?:{_WEEKDAY})?(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{{2,4}})", re.I)
_FIRST_YEAR = 1969  # that two digits can mean, as in POSIX

# From the place of a text, and what is wrong with it.
ErrorAt = Callable[[int, str], ValueError]


def is_date(text: str) -> bool:
    """Whether it has the form of a date, a time of day, or both."""
    return _DATE.fullmatch(_spaced(text)) is not None


def _spaced(text: str) -> str:
    return " ".join(text.split())  # some programs put a narrow space before PM


def is_day_first(texts: Sequence[str], error_at: ErrorAt) -> bool | None:
    """Whether 03/04/2024 is in April, going by the other texts. None if it does not matter."""
    found = {i: m for i, text in enumerate(texts) if (m := _YEAR_LAST.match(_spaced(text)))}
    if not found:
        return None
    firsts, seconds, years = np.array([[*map(int, m.groups())] for m in found.values()]).T
    places = [*found]
    if years.max() <= 31 and seconds.max() <= 12 and len({*firsts}) < len({*years}) > 12:
        raise error_at(places[0], "may start or end with its year. Write years with four digits")
    if firsts.max() > 12 or seconds.max() > 12:
        return bool((firsts > 12).sum() >= (seconds > 12).sum())
    if (firsts == seconds).all():
        return None
    raise error_at(
        places[np.argmax(firsts != seconds)],
        "may have the day or the month first. Pass --day-first or --month-first to the command, "
        "or write it like 2024-12-31",
    )


def _unambiguous(form: re.Match[str], day_first: bool | None) -> str:
    """Or else empty. pandas would guess the century by today's date, and overrule `dayfirst`."""
    date, time = form["date"], form["time"] or ""
    if not date:
        return f"1970-01-01 {form[0]}"
    if date[:4].isdigit():
        return date + time
    if not date[-4:].isdigit():
        date = f"{date[:-2]}{_FIRST_YEAR + (int(date[-2:]) - _FIRST_YEAR) % 100}"
    if not (found := _YEAR_LAST.match(date)):
        return date + time
    day, month = found.group(1, 2) if day_first else found.group(2, 1)
    return f"{found[3]}-{month:0>2}-{day:0>2}{time}" if 1 <= int(month) <= 12 else ""


def parse_dates(
    texts: Sequence[str], day_first: bool | None, error_at: ErrorAt
) -> pd.DatetimeIndex:
    """An empty text gives NaT. If any has a time zone, the result is in UTC."""
    forms = [_DATE.fullmatch(_spaced(text)) for text in texts]
    plain = np.array([_unambiguous(form, day_first) if form else "" for form in forms], object)
    is_clock = np.array([bool(form and not form["date"]) for form in forms], bool)
    if 0 < is_clock.sum() < sum(map(bool, forms)):
        raise error_at(int(is_clock.argmax()), "has no date, though others do. Give it one")
    has_zone = np.array([bool(form and form["zone"]) for form in forms], bool)
    times = np.full(len(texts), "NaT", "datetime64[us]")
    with keeping_filters():
        # ISO's parser is far quicker. It would carry one text's zone over to a text with none.
        for style in ("ISO8601", "mixed"):
            for group in (has_zone, ~has_zone):
                left = group & np.isnat(times)
                parsed = pd.to_datetime(plain[left], format=style, utc=True, errors="coerce")
                times[left] = parsed.tz_localize(None)
    for place in np.flatnonzero(np.isnat(times)).tolist():
        if forms[place] and not plain[place]:
            order = "day" if day_first else "month"
            raise error_at(place, f"does not have the {order} first. Write it like 2024-12-31")
        if texts[place]:
            raise error_at(place, "is not a date. Write it like 2024-12-31, or leave it empty")
    return pd.DatetimeIndex(times, tz="UTC" if has_zone.any() else None)
