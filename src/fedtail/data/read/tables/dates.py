"""Dates and times, as days since 1970 in UTC.

A two-digit year means 1930 to 2029. A partial date, such as `2016-04`, `UN-APR-2016` or `2016`,
means the middle of that month or year. If no date in a column settles whether `01/02/2024` begins
with the day, give `--set data.date_order=day-first` or `month-first`.
"""

import re
import warnings

import numpy as np
import pyarrow.compute as pc

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.errors import FedtailError

_CLOCK = r"[T ,]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?i:[ap]m)?|T\d\d"
_TIME = rf"(?:(?:{_CLOCK}) ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_YEAR_FIRST = rf"(\d{{4}})[-/.](0?[1-9]|1[0-2])[-/.](\d\d?)({_TIME})"
_DOTTED = rf"(?:\d\d?\.\d\d?\.\d{{4}}|\d\d\.\d\d\.\d\d){_TIME}"
_SLASHED = rf"\d\d?[-/]\d\d?[-/](?:\d\d){{1,2}}{_TIME}"
_NAMED = rf"(?:\d\d?[- ]{_MONTH}|{_MONTH} \d\d?),?[- ](?:\d\d){{1,2}}{_TIME}"
#: Trials' files fill the unknown parts of a date with UN, XX or zeros.
_UNKNOWN = r"(?i:unk?|uk|xx|nk|00)"
_YEAR = r"(?:1[89]|2[01])\d\d"
_MONTH_ALONE = (
    rf"{_YEAR}-(?:0[1-9]|1[0-2])(?:-{_UNKNOWN})?"
    rf"|(?:{_UNKNOWN}[-/ ])?(?:0[1-9]|1[0-2]|{_MONTH})[-/ ]{_YEAR}"
)
_YEAR_ALONE = rf"(?:{_UNKNOWN}[-/ ]){{0,2}}{_YEAR}(?:(?:-{_UNKNOWN}){{1,2}}|---\d\d)?"
_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_OVER_TWELVE = r"(?:1[3-9]|[23]\d)"
_SHORT_YEAR = r"^(\d\d?[-/. ]\w+\.?[-/. ]|[a-zA-Z.]+ \d\d?,? )({})($|[T ,].*)"


def dates_in(field: Field) -> Array:
    """Return which texts have the shape of a date."""
    return matching(field.texts, "|".join((_YEAR_FIRST, _DOTTED, _SLASHED, _NAMED)))


def months_in(field: Field) -> Array:
    """Return which texts give a year and a month, and no day."""
    return matching(field.texts, _MONTH_ALONE)


def partial_dates_in(field: Field) -> Array:
    """Return which texts give only a year, or a year and a month."""
    return matching(field.texts, f"{_MONTH_ALONE}|{_YEAR_ALONE}")


def middle_day(text: str) -> float:
    """Return the middle of the year or month that a partial date gives."""
    (year,) = re.findall(r"\d{4}", text)
    period = np.datetime64(year)
    if re.fullmatch(_MONTH_ALONE, text):
        rest = text.replace(year, "").lower()
        named = [number for number, name in enumerate(_MONTH_NAMES, start=1) if name in rest]
        month = max(named or map(int, re.findall(r"\d\d", rest)))
        period = np.datetime64(f"{year}-{month:02}")
    ends = np.array([period, period + 1]).astype("datetime64[D]")
    return float(ends.astype(np.int64).mean())


def has_short_years(field: Field) -> bool:
    """Return whether any date has a year of two digits."""
    return bool((matching(field.texts, _SHORT_YEAR.format(r"\d\d")) & dates_in(field)).any())


def date_order(cells: Cells, name: str, fallback: str | None) -> str | None:
    """Return `day-first` or `month-first` for dates such as 01/02/2024, or None for others."""
    texts = cells.fields[name].texts
    slashed = matching(texts, _SLASHED)
    if not slashed.any():
        return None
    orders = _orders(cells.fields[name])
    if not orders:
        orders = {order for other in cells.fields.values() for order in _orders(other)}
    if len(orders) == 1:
        return orders.pop()
    if fallback is not None and not orders:
        return fallback
    raise FedtailError(
        f"{cells.example(name, slashed)} in {name!r} could have the day or the month first. Say "
        "which: --set data.date_order=day-first or =month-first"
    )


def to_days(field: Field, order: str | None) -> Array:
    """Return the value of each of a column's texts, or NaN where it is no date."""
    import pandas as pd

    texts = field.texts
    for pattern, replacement in (
        # Two-digit years follow Excel: up to 29 is this century.
        (_SHORT_YEAR.format(r"[0-2]\d"), r"\120\2\3"),
        (_SHORT_YEAR.format(r"[3-9]\d"), r"\119\2\3"),
        (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),
        (r"^(\d\d?)[-/](\d\d?)[-/](\d{4})", r"\3-\2-\1" if order == "day-first" else r"\3-\1-\2"),
        (rf"^{_YEAR_FIRST}$", r"\1-\2-\3\4"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    days = np.full(len(texts), np.nan)
    left = matching(texts, f"{_YEAR_FIRST}|{_NAMED}") & dates_in(field)
    for form in ("ISO8601", "mixed"):  # The second is slow, so it gets only what is left.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            read = pd.to_datetime(
                texts.filter(left).to_pylist(), format=form, utc=True, errors="coerce"
            )
        micro = read.as_unit("us").tz_localize(None).to_numpy()
        days[left] = (micro - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        left &= np.isnan(days)
    return days


def _orders(field: Field) -> set[str]:
    """Return the orders that some date can only be read in, since it has a number over 12."""
    slashed = matching(field.texts, _SLASHED)
    orders = set()
    if (slashed & matching(field.texts, f"{_OVER_TWELVE}[-/].*")).any():
        orders.add("day-first")
    if (slashed & matching(field.texts, rf"\d+[-/]{_OVER_TWELVE}[-/].*")).any():
        orders.add("month-first")
    return orders
