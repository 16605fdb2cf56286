"""Tables in the formats of other programs: JSON Lines, Stata, SPSS, SAS and ARFF."""

import datetime as dt
import io
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fedtail.config.schema import Data
from fedtail.data.names import key
from fedtail.data.read.tables import arff
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.frames import from_frame
from fedtail.data.read.tables.value_labels import with_labels_of
from fedtail.errors import FedtailError, missing_extra


def read_other_format(raw: bytes, suffix: str, where: str, options: Data) -> Cells | None:
    """Return the table, or None if it is in none of these formats. ARFF is known by its content."""
    if arff.START.match(raw):
        suffix = ".arff"
    if suffix not in _READERS:
        return None
    title, read = _READERS[suffix]
    try:
        with warnings.catch_warnings(action="ignore"):
            return read(raw, where, options)
    except (FedtailError, MemoryError):
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, UnicodeError) or "encoding" in cause:
            cause += ". Name its encoding, as in --set data.encoding=windows-1252"
        raise FedtailError(f"{where} is not a readable {title} file: {cause}") from None


def _arff(raw: bytes, where: str, options: Data) -> Cells:
    return arff.read_arff(_text(raw, options), where)


def _json_lines(raw: bytes, where: str, options: Data) -> Cells:
    import pandas as pd

    records = []
    for number, line in enumerate(_text(raw, options).split("\n"), start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from None
    # As objects, whole numbers beside a null keep every digit.
    return from_frame(pd.DataFrame(records, dtype=object), where, options)


def _text(raw: bytes, options: Data) -> str:
    return io.TextIOWrapper(io.BytesIO(raw), options.encoding or "utf-8-sig").read()


def _stata(raw: bytes, where: str, options: Data) -> Cells:
    import pandas as pd

    with pd.read_stata(io.BytesIO(raw), convert_categoricals=False, iterator=True) as reader:
        frame = reader.read()
        label_sets = reader.value_labels()
        # pandas has no public way to tell which set of labels a variable has.
        set_names = dict(zip(frame.columns, reader._lbllist, strict=True))
    labels = {name: _by_code(label_sets.get(own, {})) for name, own in set_names.items()}
    return with_labels_of(from_frame(frame, where, options), labels)


def _read_stat(function: str, raw: bytes, where: str, options: Data, **keywords: bool) -> Cells:
    """Return the table in a file from SPSS or SAS."""
    try:
        import pyreadstat
    except ImportError:
        raise missing_extra("A file from SPSS or SAS", "statistics", "pyreadstat") from None
    read = partial(getattr(pyreadstat, function), encoding=options.encoding)
    frame, facts = read(io.BytesIO(raw), **keywords)
    labels = {name: _by_code(own) for name, own in facts.variable_value_labels.items()}
    for name, ranges in facts.missing_ranges.items():
        codes = {*frame[name].dropna(), *facts.variable_value_labels.get(name, ())}
        codes |= {span["lo"] for span in ranges if span["lo"] == span["hi"]}
        gaps = [code for code in codes if any(_is_within(code, span) for span in ranges)]
        labels[name] = labels.get(name, {}) | _by_code(dict.fromkeys(gaps, ""))
        if frame[name].dtype == object:  # Dates, whose missing codes only the library can tell.
            frame[name] = read(io.BytesIO(raw), usecols=[name])[0][name]
    cells = with_labels_of(from_frame(frame, where, options), labels)

    # The library makes a time of day of every duration, so 25 hours would be 1 hour.
    times = [name for name in frame.select_dtypes(object) if _holds_times(frame[name])]
    if not times:
        return cells
    seconds, _ = read(io.BytesIO(raw), usecols=times, disable_datetime_conversion=True)
    fields = dict(cells.fields)
    for name in times:
        rows = cells.rows - 1
        fields[name] = fields[name].changed(rows, fields[name].cells(), seconds[name].to_numpy())
    return replace(cells, fields=fields)


def _is_within(code: Any, span: Mapping[str, Any]) -> bool:
    return isinstance(code, type(span["lo"])) and bool(span["lo"] <= code <= span["hi"])


def _holds_times(series: Any) -> bool:
    return any(isinstance(cell, dt.time) for cell in series.dropna()[:1])


def _by_code(labels: Mapping[Any, str]) -> dict[str, str]:
    """Return value labels under the text of their codes, without any that only repeat the code."""
    written = {key(str(code)): label.strip() for code, label in labels.items()}
    return {code: label for code, label in written.items() if code != key(label)}


_SPSS = partial(_read_stat, "read_sav", user_missing=True)
_READERS: dict[str, tuple[str, Callable[[bytes, str, Data], Cells]]] = {
    ".arff": ("ARFF or KEEL", _arff),
    ".jsonl": ("JSON Lines", _json_lines),
    ".ndjson": ("JSON Lines", _json_lines),
    ".dta": ("Stata", _stata),
    ".sav": ("SPSS", _SPSS),
    ".zsav": ("SPSS", _SPSS),
    ".sas7bdat": ("SAS", partial(_read_stat, "read_sas7bdat")),
    ".xpt": ("SAS", partial(_read_stat, "read_xport")),
}
