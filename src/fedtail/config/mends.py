"""The options that correct a table as it is read, at every site or at one.

    data.rename    COLUMN[@SITE]=NAME
    data.missing   COLUMN[@SITE]=MARK
    data.map       COLUMN[@SITE]:OLD=NEW
    data.rescale   COLUMN[@SITE]=FACTOR[,OFFSET]

They apply in that order. Each cell is changed only by the first correction that fits it, so two
values can be swapped. A cell with a value label can be named by its code or by its label. A
backslash keeps an `@`, `:` or `=` inside a name.

`data.missing=MARK`, without a column, replaces the usual marks for an empty cell in every column. A
real site can list corrections of its own in its site file.
"""

import math
import re
import shlex
from dataclasses import dataclass

#: The options in the order that they are applied, and how an item of each is written.
FORMS = {
    "rename": "COLUMN=NAME",
    "missing": "COLUMN=MARK",
    "map": "COLUMN:OLD=NEW",
    "rescale": "COLUMN=FACTOR or COLUMN=FACTOR,OFFSET",
}

_NAME = r"(?:\\.|[^\\@=])+"
_NAME_IN_MAP = r"(?:\\.|[^\\@:=])+"
_PLAIN = re.compile(rf"(?P<column>{_NAME})(?:@(?P<site>{_NAME}))?=(?P<value>.+)")
_MAP = re.compile(
    rf"(?P<column>{_NAME_IN_MAP})(?:@(?P<site>{_NAME_IN_MAP}))?"
    r":(?P<old>(?:\\.|[^\\=])*)=(?P<value>.*)"
)


@dataclass(frozen=True)
class Mend:
    """One item of one of the options."""

    option: str
    column: str
    #: None means every site.
    site: str | None
    value: str
    #: For `map`: the text that `value` replaces.
    old: str = ""

    @property
    def scaling(self) -> tuple[float, float]:
        """For `rescale`: the factor, and the offset that is added after it."""
        factor, _, offset = self.value.partition(",")
        return float(factor), float(offset or 0)


def parse_mend(option: str, item: str) -> Mend:
    """Return what an item says, or raise ValueError."""
    match = (_MAP if option == "map" else _PLAIN).fullmatch(item)
    problem = ValueError(f"should be written {FORMS[option]}, with @SITE after COLUMN for one site")
    if match is None:
        raise problem
    found = {name: _unescaped(text) for name, text in match.groupdict(default="").items()}
    mend = Mend(
        option, found["column"], found["site"] or None, found["value"], found.get("old", "")
    )
    if option == "rescale":
        try:
            factor, offset = mend.scaling
        except ValueError:
            raise problem from None
        if factor == 0 or not math.isfinite(factor + offset):
            raise problem
    return mend


def names_a_column(mark: str) -> bool:
    """Return whether an item of `data.missing` is for one column. `<=5` is a mark for all."""
    match = _PLAIN.fullmatch(mark)
    return match is not None and any(map(str.isalnum, match["column"]))


def mend_flag(option: str, column: str, value: str, site: str | None = None) -> str:
    """Return the flag that gives such an item, as a shell takes it. `map`'s value is OLD=NEW."""
    target = _escaped(column) if site is None else f"{_escaped(column)}@{_escaped(site)}"
    item = f"{target}:{value}" if option == "map" else f"{target}={value}"
    return "--set " + shlex.quote(f"data.{option}={item}")


def _escaped(name: str) -> str:
    """Return a name with backslashes. A bracket or quote at its start would be read as TOML."""
    return re.sub(r"""([\\@:=]|^[\["'])""", r"\\\1", name)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text).strip()
