"""Weka's ARFF files, with full or sparse rows, and KEEL's variant of them."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fedtail.data import limits
from fedtail.data.read.tables.cells import Cells, Field, named_cells
from fedtail.data.read.tables.numbers import likely_values, numbers_in
from fedtail.errors import FedtailError

START = re.compile(rb"(\xef\xbb\xbf)?(\s*%.*\n)*\s*@relation\b", re.IGNORECASE)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_DATA = re.compile(r"^\s*@data\b.*", re.IGNORECASE | re.MULTILINE)
_ATTRIBUTE = re.compile(rf"^\s*@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.I | re.MULTILINE)
_BEFORE_REMARK = re.compile(rf"(?:{_QUOTED}|[^%])*")
_WEIGHT = re.compile(r"[,\s]\s*\{[\d.]+\}$")
_VALUE = re.compile(rf"(?:^|,)\s*({_QUOTED}|[^,]*)\s*")
_WORD = re.compile(rf"{_QUOTED}|[^\s,]+")
_SPARSE_VALUE = re.compile(rf"(\d+)\s+({_QUOTED}|[^,}}]+)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


@dataclass(frozen=True)
class _Attribute:
    name: str
    #: Its type as written, such as `numeric` or `{yes, no}`.
    type: str

    @property
    def is_nominal(self) -> bool:
        return self.type.startswith("{")

    @property
    def default(self) -> str:
        """Return what a sparse row means by leaving it out: 0, or the first nominal value."""
        return str(_VALUE.findall(self.type[1:].rpartition("}")[0])[0]) if self.is_nominal else "0"


def read_arff(text: str, where: str) -> Cells:
    """Return the rows under `@data`. Nominal attributes are categories."""
    attributes, rows = _attributes_and_rows(text, where)
    misfits = [str(at) for at, row in enumerate(rows, start=1) if len(row) != len(attributes)]
    if misfits:
        raise ValueError(f"these rows lack {len(attributes)} values: {', '.join(misfits[:12])}")
    fields = [
        _field([row[index] for row in rows], attribute)
        for index, attribute in enumerate(attributes)
    ]
    names = [attribute.name for attribute in attributes]
    return named_cells(where, np.arange(1, len(rows) + 1), names, fields)


def arff_records(text: str, where: str) -> tuple[list[str], dict[int, list[str]]]:
    """Return the attributes' names, and each row's cells by its number. A misfit has no cells."""
    attributes, rows = _attributes_and_rows(text, where)
    records = {
        number: list(map(_cell, row)) if len(row) == len(attributes) else []
        for number, row in enumerate(rows, start=1)
    }
    return [attribute.name for attribute in attributes], records


def _attributes_and_rows(text: str, where: str) -> tuple[list[_Attribute], list[list[str]]]:
    """Return the attributes, and each row's values as they are written."""
    data = _DATA.search(text)
    if data is None:
        raise FedtailError(f"{where} is not a readable ARFF or KEEL file: it has no @data line")
    declared = _ATTRIBUTE.findall(text, endpos=data.start())
    attributes = [_Attribute(_unquoted(name), kind) for name, kind in declared]
    lines = [line for line in map(_content, text[data.end() :].split("\n")) if line]
    limits.check(len(attributes), limits.COLUMNS, "columns", where)
    limits.check(8 * len(lines) * len(attributes), limits.FILE_BYTES, "bytes when unpacked", where)
    defaults = [attribute.default for attribute in attributes]
    return attributes, [_values(line, defaults) for line in lines]


def _content(line: str) -> str:
    """Return a line of data without its remark and its weight."""
    if "%" in line:
        line = _BEFORE_REMARK.findall(line)[0]
    line = line.strip()
    return _WEIGHT.sub("", line) if line.endswith("}") else line


def _values(line: str, defaults: list[str]) -> list[str]:
    """Return a row's values, still in their quotes, or none if it names a column past the last."""
    if line.startswith("{"):
        values = list(defaults)
        for index, value in _SPARSE_VALUE.findall(line):
            position = float(index)  # Unlike `int`, this takes any number of digits.
            if position >= len(values):
                return []
            values[int(position)] = value
        return values
    values = _VALUE.findall(line) if "'" in line or '"' in line else line.split(",")
    # Weka takes any run of commas, spaces and tabs as one separator.
    return values if len(values) == len(defaults) else _WORD.findall(line)


def _field(values: list[str], attribute: _Attribute) -> Field:
    written = Field.of(pa.array(values, pa.large_string()), attribute.is_nominal)
    field = written.changed(written.codes, list(map(_cell, written.texts.tolist())))
    if not attribute.type.lower().startswith(("numeric", "real", "integer")):
        return field
    return replace(field, values=np.where(numbers_in(field).point, likely_values(field), np.nan))


def _cell(written: str) -> str:
    """Return a value's text, which is empty if the value is missing."""
    text = written.strip()
    return "" if text in ("?", "<null>") else _unquoted(text)


def _unquoted(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text)
