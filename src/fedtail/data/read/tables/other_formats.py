"""Tables that another library reads: ARFF and KEEL, JSON Lines, Stata, SPSS and SAS."""

import io
import re
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from fedtail.config.schema import Data
from fedtail.data.read.tables.cells import Cells
from fedtail.data.read.tables.frames import from_frame
from fedtail.errors import FedtailError, first_line, missing_extra

_ARFF_START = re.compile(rb"(\xef\xbb\xbf)?(\s*%.*\n)*\s*@relation\b", re.IGNORECASE)
_ARFF_DATA = re.compile(r"^\s*@data\b.*", re.IGNORECASE | re.MULTILINE)
_ARFF_ATTRIBUTE = re.compile(
    r"""^\s*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\{?)""", re.IGNORECASE | re.MULTILINE
)


def read_other_format(raw: bytes, suffix: str, where: str, options: Data) -> Cells | None:
    """Return the table, or None if it is in none of these formats. ARFF is known by its content."""
    if _ARFF_START.match(raw):
        suffix = ".arff"
    if suffix not in _READERS:
        return None
    title, read = _READERS[suffix]
    try:
        with warnings.catch_warnings(action="ignore"):
            frame = read(io.BytesIO(raw), options.encoding)
    except (FedtailError, MemoryError):
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise FedtailError(f"{where} is not a readable {title} file: {first_line(error)}") from None
    return from_frame(frame, where, options)


def _arff(stream: io.BytesIO, encoding: str | None) -> Any:
    """Return the rows under `@data`, which are CSV. Nominal attributes are categories."""
    import pandas as pd

    text = stream.read().decode(encoding or "utf-8-sig")
    data = _ARFF_DATA.search(text)
    if data is None:
        raise ValueError("it has no @data line")
    rows = text[data.end() :]
    if re.search(r"^\s*\{", rows, re.MULTILINE):
        raise ValueError("its rows are in the sparse form. Save them in full")
    attributes = _ARFF_ATTRIBUTE.findall(text, endpos=data.start())
    frame = pd.read_csv(
        io.StringIO(rows),
        header=None,
        dtype=str,
        na_values=["?", "<null>"],
        keep_default_na=False,
        quotechar="'" if rows.count("'") > rows.count('"') else '"',
        escapechar="\\",
        comment="%",
        skipinitialspace=True,
    )
    frame.columns = [name.strip("'\"") for name, _ in attributes]
    nominal = [name.strip("'\"") for name, brace in attributes if brace]
    return frame.astype(dict.fromkeys(nominal, "category"))


def _json_lines(stream: io.BytesIO, encoding: str | None) -> Any:
    import pandas as pd

    return pd.read_json(
        stream,
        lines=True,
        dtype=False,
        convert_dates=False,
        precise_float=True,
        encoding=encoding or "utf-8-sig",
    )


def _stata(stream: io.BytesIO, encoding: str | None) -> Any:
    """Return the rows with their value labels. A number may have labels for a few values only."""
    import pandas as pd

    frame = pd.read_stata(stream)
    return frame.astype(dict.fromkeys(frame.select_dtypes("category"), object))


def _read_stat(function: str, stream: io.BytesIO, encoding: str | None, **options: bool) -> Any:
    try:
        import pyreadstat
    except ImportError:
        raise missing_extra("A file from SPSS or SAS", "statistics", "pyreadstat") from None
    frame, _ = getattr(pyreadstat, function)(stream, encoding=encoding, **options)
    return frame


_SPSS = partial(_read_stat, "read_sav", apply_value_formats=True, formats_as_category=False)
_READERS: dict[str, tuple[str, Callable[[io.BytesIO, str | None], Any]]] = {
    ".arff": ("ARFF or KEEL", _arff),
    ".jsonl": ("JSON Lines", _json_lines),
    ".ndjson": ("JSON Lines", _json_lines),
    ".dta": ("Stata", _stata),
    ".sav": ("SPSS", _SPSS),
    ".zsav": ("SPSS", _SPSS),
    ".sas7bdat": ("SAS", partial(_read_stat, "read_sas7bdat")),
    ".xpt": ("SAS", partial(_read_stat, "read_xport")),
}
