"""Numbers with a limit or a unit, ages, and durations.

- `<5`, `>200` and `90+` are read as 1% beyond the limit, which keeps their order: 4.95, 202 and
  90.9.
- `<=5` and `90 or older` are read as the limit itself.
- `72 kg` is read as 72. The model stores the unit, and refuses new rows in another unit. A column
  with a mix of units is read as categories.
- DICOM's ages `060Y` and `006M` are read as 60 and 0.5 years.
- Times of day and durations, such as `06:30` and `26:00:30`, are read as seconds.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.numbers import numbers_in, to_numbers
from fedtail.data.read.tables.words import NO_ANSWER

#: A letter of most scripts, or a sign such as °. Arrow and Python have no common name for these.
_LETTER = "[a-z°µ\u00d8-\u1fff\u2100-\u214f\u3040-\ud7ff]"
_UNIT = f"[ \u00a0]?/?{_LETTER}[^ +]*(?: {_LETTER}[^ +]*){{0,2}}?"
_MEASUREMENT = (
    r"(?i)(?:(?P<below><|less than|under|below)|(?P<above>>|more than|greater than|over|above)"
    r"|[<>]=|=[<>]|[≤≥]|at least|at most|up to)? ?"
    r"(?P<number>[-+−]?[\d.,]*\d%?)"
    f"(?P<unit>{_UNIT})??"
    r"(?: ?(?P<plus>\+)| (?:or|and) (?:more|older|over|above|higher|less|fewer|younger|under))?"
)
#: DICOM writes an age as three digits and a letter for days, weeks, months or years.
_AGE = r"\d{3}[DWMY]"
_YEARS_IN = {"D": 1 / 365.25, "W": 7 / 365.25, "M": 1 / 12, "Y": 1.0}
#: A titre such as 1:40 is no time, so hours without seconds need two digits.
_TIME = r"\d+:[0-5]\d:[0-5]\d(\.\d+)?|[0-2]\d:[0-5]\d"
#: A value beyond a limit is taken to lie this share of the limit beyond it.
_BEYOND = 0.01
#: No cell has this unit. Under it none is inferred from a column, and a cell with one is not read.
NO_UNIT = "+"


@dataclass(frozen=True)
class Measurements:
    """A column's texts, taken apart. Each array has an entry for each text."""

    #: The column with only the number of each measurement.
    bare: Field
    #: -1 or 1 for a value that is below or above its number, and otherwise 0.
    side: Array
    #: The column's unit, the texts that have it, and those that have any unit.
    unit: str | None
    has_unit: Array
    has_suffix: Array
    #: The texts that speak for a column of numbers. Limits alone, as in `<50` and `>=50`, name
    #: categories, and so do numbers with several units.
    count_as_numbers: Array


def to_measurements(cells: Cells, name: str, decimal: str | None, unit: str | None = None) -> Array:
    """Return the value of each of a column's texts, or NaN. A censored value keeps its order."""
    field = cells.fields[name]
    found = measurements_in(field, unit)
    values = to_numbers(cells, name, decimal, found.bare)
    censored = found.side != 0
    limits = values[censored]
    values[censored] += found.side[censored] * _BEYOND * np.where(limits == 0, 1, np.abs(limits))
    if field.labels:
        values[matching(field.texts, NO_ANSWER)] = np.nan
    return values


def measurements_in(field: Field, unit: str | None = None) -> Measurements:
    """Return a column's measurements in this unit, or in its own. They are worked out once."""
    key = f"measurements in {unit}"
    if key not in field.known:
        field.known[key] = _taken_apart(field, unit)
    found: Measurements = field.known[key]
    return found


def _taken_apart(field: Field, unit: str | None) -> Measurements:
    is_plain = numbers_in(field).either
    is_age_or_time = matching(field.texts, f"{_AGE}|{_TIME}", ~is_plain)
    candidates = matching(field.texts, _MEASUREMENT, ~is_plain & ~is_age_or_time)
    side = np.zeros(len(is_plain), np.int8)
    has_unit, has_suffix = np.zeros((2, len(is_plain)), bool)
    if not (candidates.any() or is_age_or_time.any()):
        return Measurements(field, side, unit, has_unit, has_suffix, is_plain)

    texts = field.texts.to_pylist()
    values = field.stored_numbers()
    for index in np.flatnonzero(is_age_or_time):
        values[index] = _age_or_seconds(texts[index])
    matches = {at: re.fullmatch(_MEASUREMENT, texts[at]) for at in np.flatnonzero(candidates)}
    parts = {index: match for index, match in matches.items() if match}
    suffixes = [match["unit"] for match in parts.values() if match["unit"]]
    unit = unit or _own_unit(suffixes, bool(is_plain.any()))
    for index, match in parts.items():
        has_suffix[index] = bool(match["unit"])
        has_unit[index] = has_suffix[index] and _unit_key(match["unit"]) == _unit_key(unit or "")
        if has_unit[index] or not has_suffix[index]:
            texts[index] = match["number"]
            side[index] = bool(match["above"] or match["plus"]) - bool(match["below"])

    bare = replace(field, texts=pa.array(texts, field.texts.type), values=values)
    has_one_unit = field.counts[has_unit].sum() >= 0.9 * field.counts[has_suffix].sum()
    has_exact_values = (is_plain | is_age_or_time | (has_unit & (side == 0))).any()
    counted = numbers_in(bare).either if has_one_unit and has_exact_values else is_plain
    return Measurements(bare, side, unit, has_unit, has_suffix, counted)


def _own_unit(suffixes: list[str], has_plain_numbers: bool) -> str | None:
    """Return the commonest suffix of a column's distinct numbers, unless it may be a slip.

    The letter in `3O` or in the stage `3a` is no unit.
    """
    if not suffixes:
        return None
    ((commonest, count),) = Counter(map(_unit_key, suffixes)).most_common(1)
    written = next(suffix for suffix in suffixes if _unit_key(suffix) == commonest)
    if count > 3 or (len(written) > 1 and not has_plain_numbers):
        return written.strip()
    return None


def _unit_key(unit: str) -> str:
    """Return a key under which ` Years` and `year` are one unit. `ms` and `m` are two."""
    key = "".join(unit.split()).casefold().rstrip(".")
    return key.removesuffix("s") if len(key) > 2 else key


def _age_or_seconds(text: str) -> float:
    """Return a DICOM age in years, or a time in seconds."""
    if ":" not in text:
        return int(text[:-1]) * _YEARS_IN[text[-1]]
    parts = map(float, text.split(":"))
    return sum(part * seconds for part, seconds in zip(parts, (3600, 60, 1), strict=False))
