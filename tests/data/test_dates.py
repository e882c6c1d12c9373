"""Dates and times as people type them."""

import pandas as pd
import pytest

from warpfit.data.inputs.dates import is_date, is_day_first, parse_dates


def read(*texts):
    def error_at(place, cause):
        return ValueError(f"{texts[place]} {cause}")

    return parse_dates(texts, is_day_first(texts, error_at), error_at)


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("2024-03-31", "2024-03-31"),
        ("2024/3/4", "2024-03-04"),
        ("2024.03.04 9:05", "2024-03-04 09:05"),
        ("2024-03", "2024-03-01"),
        ("2024-03-31T14:30:00.25Z", "2024-03-31 14:30:00.25Z"),
        ("2024-03-31 14:30:00+02:00", "2024-03-31 12:30Z"),
        ("2024-03-31 14:30:00 UTC", "2024-03-31 14:30Z"),
        ("31/03/2024 2:30\u202fPM", "2024-03-31 14:30"),
        ("3/31/24, 12:30 am", "2024-03-31 00:30"),
        ("31.03.85", "1985-03-31"),
        ("31. 3. 2024", "2024-03-31"),
        ("01/01/2024", "2024-01-01"),
        ("04-Mar-24", "2024-03-04"),
        ("04-Mar-69", "1969-03-04"),
        ("04MAR2024", "2024-03-04"),
        ("Sun, 31 Mar 2024 14:30:00 -0500", "2024-03-31 19:30Z"),
        ("Monday, March 4th, 2024", "2024-03-04"),
        ("Sept 2024", "2024-09-01"),
        ("2:30 pm", "1970-01-01 14:30"),
    ],
)
def test_a_form(text, meant):
    found = read(text, "")
    assert (is_date(text), found[0], found[1] is pd.NaT) == (True, pd.Timestamp(meant), True)


@pytest.mark.parametrize("text", ["2024", "1.2.10", "1/2", "May", "12MARKET34", "2019-20", "now"])
def test_what_is_no_date(text):
    assert not is_date(text)


def test_one_date_settles_the_order_of_all():
    assert read("03/04/2024", "13/04/2024", "2024-03-04").month.tolist() == [4, 4, 3]
    assert read("03/04/2024", "04/13/2024", "2024-03-04").month.tolist() == [3, 4, 3]


def test_a_zone_is_not_carried_to_the_next_time():
    assert read("2024-01-01 12:00+05:00", "2024-01-01 12:00").hour.tolist() == [7, 12]


@pytest.mark.parametrize(
    ("texts", "words"),
    [
        (["01/01/2024", "03/04/2024"], "03/04/2024 may have the day or the month first"),
        (["13/04/2024", "14/04/2024", "04/15/2024"], "04/15/2024 does not have the day first"),
        (["2024-02-28", "2023-02-29"], "2023-02-29 is not a date"),
        (["2024-02-28", "soon"], "soon is not a date"),
        (["2024-02-28", "2024-02-28 10:00 EST"], "EST is not a date"),
        (["2024-02-28", "10:00"], "10:00 has no date"),
        ([f"24/03/{day:02}" for day in range(1, 29)], "may start or end with its year"),
    ],
)
def test_what_is_doubtful_is_named(texts, words):
    with pytest.raises(ValueError, match=words):
        read(*texts)
