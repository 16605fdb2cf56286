"""Deciding what each column is, from counts that add up over files and sites."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import reduce

import numpy as np
import pyarrow as pa

from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.dataset import Array, Column
from fedtail.data.names import Finder, column_key
from fedtail.data.read.tables.cells import Field, matching
from fedtail.data.read.tables.dates import dates_in
from fedtail.data.read.tables.numbers import numbers_in
from fedtail.errors import FedtailError, listing, nearest, unknown

#: Ways to write an empty cell, unless `data.missing` gives others.
MISSING = ("?", "NA", "N/A", "NaN", "null", "#N/A", "<NA>", "NaT", r"\N")
#: These are empty cells too among numbers and dates. Among categories they are names.
BLANK = ("None", "-", "--", "–", "—", ".")
TRUE, FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")

#: A column with up to this many distinct values never counts as an identifier.
_FEW = 20
_INDEX = re.compile(r"unnamed:\d+|indexlevel\d+|level\d+|index|idx|row(num(ber)?|no|name)?|#")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uu?id|guid|mrn|ssn)|patient|subject)|.*[a-z](Id|ID)")


@dataclass(frozen=True)
class Profile:
    """How many of a column's cells are of each kind. It holds none of their values."""

    filled: int
    blank: int
    numbers: int
    whole: int
    binary: int
    booleans: int
    dates: int
    #: Cells that count the rows: 1, 2, 3 and so on.
    counting: int
    #: Distinct values, summed over files, and the most in any one.
    distinct: int
    widest: int

    def __add__(self, other: "Profile") -> "Profile":
        *sums, _ = map(sum, zip(astuple(self), astuple(other), strict=True))
        return Profile(*sums, max(self.widest, other.widest))  # type: ignore[call-arg]


def missing_in(field: Field, options: Data) -> Array:
    return field.among(["", *(MISSING if options.missing is None else options.missing)])


def profile(field: Field, options: Data) -> Profile:
    filled, found = ~missing_in(field, options), numbers_in(field)
    whole = matching(found.bare, r"-?\d{1,18}([.,]00?)?")
    rest = filled & ~found.either
    kinds = (
        filled,
        field.among(BLANK) if rest.any() else rest,
        found.either,
        whole,
        matching(found.bare, r"[01]([.,]0+)?") if len(field.texts) < _FEW else rest & False,
        field.among([*TRUE, *FALSE]) if rest.any() else rest,
        dates_in(field) if rest.any() else rest,
    )
    counting = (
        len(field.codes) == len(field.texts) > _FEW and matching(field.texts, r"\d{1,18}").all()
    )
    counting = counting and (np.diff(field.texts.cast(pa.int64()).to_numpy()) == 1).all()
    counts = [int(field.counts[kind & filled].sum()) for kind in kinds]
    return Profile(*counts, counts[0] * bool(counting), *[int(filled.sum())] * 2)  # type: ignore[call-arg]


def decide(
    profiles: Mapping[str, Mapping[str, Profile]], options: Data
) -> tuple[list[Column], list[str]]:
    """The input columns of some files or sites, and notices of those that are left out.

    They come in order of name, so that the order in a file does not change the model.
    """
    totals, notices = summed(profiles)
    ignored, kept, forced = (
        named_columns(given, totals, option)
        for option, given in (
            ("--ignore", options.ignore),
            ("data.keep", options.keep),
            ("data.categorical", options.categorical),
        )
    )
    columns, left_out = [], dict[str, list[str]]()
    for name in sorted(totals, key=lambda name: (column_key(name), name)):
        own = totals[name]
        kind = "category" if name in forced else _kind(own)
        if name in ignored:
            reason = "as asked"
        elif not own.filled:
            reason = "empty"
        elif name not in kept | forced and (reason := _identifies(name, kind, own)):
            reason += "; data.keep overrides this"
        elif kind == "category" and own.widest > limits.CATEGORIES:
            reason = f"more than {limits.CATEGORIES:,} categories"
        else:
            columns.append(Column(name, () if kind == "category" else None, kind))
            continue
        left_out.setdefault(reason, []).append(repr(name))
    notices += [f"Left out {listing(names)}: {reason}." for reason, names in left_out.items()]
    if not columns:
        where = listing(profiles, 3)
        raise FedtailError(f"{where} has no column to learn from. {' '.join(notices)}".strip())
    return columns, notices


def named_columns(given: Sequence[str], names: Iterable[str], option: str) -> set[str]:
    """The columns that an option lists. Items may be joined by commas."""
    known = list(names)
    find, chosen = Finder(known), set()
    for name in separated(given, find):
        if (found := find(name)) is None:
            raise FedtailError(f"For {option}: {unknown('input column', name, known)}")
        chosen.add(found)
    return chosen


def summed(profiles: Mapping[str, Mapping[str, Profile]]) -> tuple[dict[str, Profile], list[str]]:
    """Each column's profile over all files. One that a file lacks counts as empty there."""
    by_name: dict[str, dict[str, Profile]] = {}
    for where, own in profiles.items():
        find = Finder(by_name)
        for name, counts in own.items():
            by_name.setdefault(find(name) or name, {})[where] = counts
    notices = []
    for where in profiles:
        lacking = [name for name, holders in by_name.items() if where not in holders]
        unshared = [
            n for n, holders in by_name.items() if where in holders and len(holders) < len(profiles)
        ]
        for name in lacking:
            others = [n for n in unshared if not by_name[n].keys() & by_name[name].keys()]
            if close := nearest(name, others):
                raise FedtailError(
                    f"{where} has the column {close!r}, where {next(iter(by_name[name]))} has "
                    f"{name!r}. Give them one name, or add an empty column if they differ."
                )
        if lacking:
            notices.append(f"{where} lacks {listing(map(repr, lacking))}, so they count as empty.")
    return {name: reduce(Profile.__add__, own.values()) for name, own in by_name.items()}, notices


def _kind(own: Profile) -> str:
    """A few odd cells among numbers or dates are slips. Reading the column then names them."""
    filled = own.filled - own.blank
    if own.booleans and own.booleans + own.binary == filled:
        return "boolean"
    enough = filled * (0.5 if own.widest > _FEW else 0.9)
    if filled and max(own.numbers, own.dates) >= enough:
        return "date" if own.dates > own.numbers else "number"
    return "category"


def _identifies(name: str, kind: str, own: Profile) -> str:
    labels = kind == "category" or own.whole == own.numbers > 0
    index = _INDEX.fullmatch(column_key(name))
    if (
        index and ((labels and own.distinct == own.filled) or "unnamed" in index[0])
    ) or own.counting == own.filled:
        return "it looks like a saved row index"
    by_name = _IDENTIFIER.fullmatch(name) and (own.widest > _FEW or own.distinct == own.filled)
    mostly_distinct = own.widest > _FEW and own.distinct > own.filled / 2
    if (labels and by_name) or (kind == "category" and mostly_distinct):
        return "it looks like an identifier or free text"
    return ""
