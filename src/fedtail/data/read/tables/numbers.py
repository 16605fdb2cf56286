"""Numbers in either notation: 1,234.5 or 1.234,5.

The other cells settle which mark is the decimal one. Where none does, as with `1,234`, or `1.234`
in a file with semicolons, give `--set data.decimal=,` or `--set data.decimal=.`. A number that the
file stores as a number keeps its value under either setting, and a whole number keeps every digit.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, mask, matching
from fedtail.errors import FedtailError

_POINT = r"[+-]?((\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"
_COMMA = r"[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?|[+-]?(?i:inf|infinity)"
_PLAIN = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|"
_SPACE = r"[ \x{a0}\x{202f}\x{2009}'’]"

#: What a spreadsheet's formats put around a number, and what is left without it.
_DRESS = (
    ("−", "-"),
    (rf"^'|^=\x22|\x22$|{_SPACE}?[$€£¥%]{_SPACE}?", ""),
    (r"^\((\d.*)\)$", r"-\1"),
    *[(rf"^([+-]?\d{{1,3}}(?:\d{{3}})*){_SPACE}(\d{{3}}(?:$|\D.*))", r"\1\2")] * 4,
)


@dataclass(frozen=True)
class Numbers:
    """A column's texts without their dress, and which are numbers under each decimal mark."""

    bare: pa.Array
    point: Array
    comma: Array
    #: The value of each text that needs no pattern to tell what it is, and NaN for the others.
    #: Those are the numbers that the file stores as such, or else long, plain fractions.
    settled: Array

    @property
    def unsettled(self) -> Array:
        return np.isnan(self.settled)

    @property
    def either(self) -> Array:
        return self.point | self.comma

    def marks(self) -> set[str]:
        """Return the decimal marks that some cell can only be read with."""
        sure = {".": self.point & ~self.comma, ",": self.comma & ~self.point}
        return {mark for mark, cells in sure.items() if cells.any()}


def numbers_in(field: Field) -> Numbers:
    """Return which of a column's texts are numbers. It is worked out once."""
    if "numbers" not in field.known:
        bare = field.texts
        settled = _long_fractions(field) if field.values is None else field.values
        others = np.isnan(settled)
        if not matching(bare.filter(others), _PLAIN).all():
            for pattern, replacement in _DRESS:
                bare = pc.replace_substring_regex(bare, pattern, replacement)
        if field.labels:
            bare = pc.if_else(others, bare, pa.array(settled).cast(bare.type))
        point = matching(bare, _POINT, others) | ~others
        comma = matching(bare, _COMMA, others)
        if field.values is not None:
            comma |= ~others  # A stored number has no decimal mark, so it suits either.
        field.known["numbers"] = Numbers(bare, point, comma, settled)
    found: Numbers = field.known["numbers"]
    return found


def _long_fractions(field: Field) -> Array:
    """Return the value of each long, plain fraction, which saves most of the time for patterns.

    They are all NaN if any long text is not a plain number.
    """
    values = np.full(len(field.texts), np.nan)
    long = field.lengths > len("-123.456")
    with suppress(pa.ArrowInvalid):
        values[long] = field.texts.filter(long).cast(pa.float64()).to_numpy()
    has_exponent = mask(pc.match_substring(field.texts, "e")) | mask(
        pc.match_substring(field.texts, "E")
    )
    return np.where(has_exponent | (values == np.floor(values)), np.nan, values)


def likely_values(field: Field) -> Array:
    """Return the value of each text, with a decimal point wherever that can be read."""
    found = numbers_in(field)
    return np.where(found.point, _values(found, "."), _values(found, ","))


def to_numbers(cells: Cells, name: str, decimal: str | None, field: Field | None = None) -> Array:
    """Return the value of each of a column's texts, or NaN where it is no number.

    `field` stands for the column's own, with the same cells in other words.
    """
    field = field or cells.fields[name]
    found = numbers_in(field)
    values = _values(found, decimal or _mark(cells, name, found))
    values[mask(pc.ends_with(field.texts, "%")) & found.unsettled] /= 100
    return values


def _values(found: Numbers, mark: str) -> Array:
    """Return the value of each text under this decimal mark, or NaN."""
    suits_mark = found.point if mark == "." else found.comma
    valid = suits_mark & found.unsettled
    thousands = "," if mark == "." else "."
    plain = pc.replace_substring(found.bare.filter(valid), thousands, "")
    values = np.where(suits_mark, found.settled, np.nan)
    values[valid] = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy()
    return values


def _mark(cells: Cells, name: str, found: Numbers) -> str:
    """Return a column's decimal mark: from its own cells, or else from the rest of the file."""
    marks = found.marks()
    if len(marks) > 1:
        rarer = min(found.point & ~found.comma, found.comma & ~found.point, key=np.sum)
        raise FedtailError(
            f"{cells.example(name, rarer)} in {name!r} has another decimal mark than the rest of "
            "the column. Write them all one way."
        )
    if marks:
        return marks.pop()
    doubtful = found.point & found.comma & matching(found.bare, ".*[.,].*", found.unsettled)
    if not doubtful.any():
        return "."
    only_points = not (doubtful & matching(found.bare, ".*,.*")).any()
    if only_points and cells.separator is None:
        return "."

    marks = _marks_in_file(cells)
    if len(marks) == 1:
        return marks.pop()
    # Whoever writes 1.200 beside 987 is more likely marking thousands than padding decimals.
    grouped = matching(found.bare, r"-?\d{3}").any() and matching(found.bare, r".*\.\d\d0").any()
    if not marks and only_points and cells.separator != ";" and not grouped:
        return "."
    raise FedtailError(
        f"{cells.example(name, doubtful)} in {name!r} could have a decimal mark or a thousands "
        "separator. Say which mark is the decimal one: --set data.decimal=. or =,"
    )


def _marks_in_file(cells: Cells) -> set[str]:
    """Return the decimal marks that columns of mostly numbers can only be read with."""
    marks: set[str] = set()
    for field in cells.fields.values():
        numbers = numbers_in(field)
        if field.counts[numbers.either].sum() > len(cells.rows) / 2:
            marks |= numbers.marks()
    return marks
