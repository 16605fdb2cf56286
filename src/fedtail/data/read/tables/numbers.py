"""Numbers in either notation: 1,234.5 or 1.234,5."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtail.data.dataset import Array
from fedtail.data.read.tables.cells import Cells, Field, matching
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
        if not matching(bare, _PLAIN).all():
            for pattern, replacement in _DRESS:
                bare = pc.replace_substring_regex(bare, pattern, replacement)
        field.known["numbers"] = Numbers(bare, matching(bare, _POINT), matching(bare, _COMMA))
    found: Numbers = field.known["numbers"]
    return found


def to_numbers(cells: Cells, name: str, decimal: str | None) -> Array:
    """Return the value of each of a column's texts, or NaN where it is no number."""
    field = cells.fields[name]
    found = numbers_in(field)
    mark = decimal or _mark(cells, name)
    valid = found.point if mark == "." else found.comma
    thousands = "," if mark == "." else "."
    plain = pc.replace_substring(found.bare.filter(valid), thousands, "")
    values = np.full(len(valid), np.nan)
    values[valid] = pc.replace_substring(plain, mark, ".").cast(pa.float64()).to_numpy()
    values[pc.ends_with(field.texts, "%").to_numpy(zero_copy_only=False)] /= 100
    return values


def _mark(cells: Cells, name: str) -> str:
    """Return a column's decimal mark: from its own cells, or else from the rest of the file."""
    found = numbers_in(cells.fields[name])
    marks = found.marks()
    if len(marks) > 1:
        rarer = min(found.point & ~found.comma, found.comma & ~found.point, key=np.sum)
        raise FedtailError(
            f"{cells.example(name, rarer)} in {name!r} has another decimal mark than the rest of "
            "the column. Write them all one way."
        )
    if marks:
        return marks.pop()
    doubtful = found.point & found.comma & matching(found.bare, ".*[.,].*")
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
        f"{cells.example(name, doubtful)} in {name!r} could be a fraction or thousands. Say which "
        "mark is the decimal one: --set data.decimal=. or =,"
    )


def _marks_in_file(cells: Cells) -> set[str]:
    """Return the decimal marks that columns of mostly numbers can only be read with."""
    marks: set[str] = set()
    for field in cells.fields.values():
        numbers = numbers_in(field)
        if field.counts[numbers.either].sum() > len(cells.rows) / 2:
            marks |= numbers.marks()
    return marks
