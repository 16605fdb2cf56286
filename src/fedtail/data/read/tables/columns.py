"""Deciding each column's type, from counts that add up over files and sites.

- Numbers: whole-number codes are numbers too, unless `data.categorical` lists the column or the
  file types it as categories.
- Booleans: `true`, `yes`, `t`, `y` and their opposites. In new rows, any other value counts as an
  empty cell, with a warning.
- Dates, durations and times of day.
- Categories: other text, and numbers with leading zeros. Up to six different numbers beside a
  common word, such as `1`, `2`, `3` and `other`, are categories. So are ranges, and limits such as
  `<5` in a column that has no exact value. An empty cell is a category of its own.

Identifiers, row counters, a saved index, free text, empty columns and columns with more than 1,000
categories are left out, with a notice. `data.keep` keeps a column that only looks like an
identifier or an index. A column without a name is data, unless it looks like a saved index or is
mostly empty.

`?`, `NA`, `N/A`, `NaN` and `null` are empty cells. In the label column, `NA` and `None` are class
names, except for `NA` among numbers.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa

from fedtail.config.mends import mend_flag
from fedtail.config.options import separated
from fedtail.config.schema import Data
from fedtail.data import limits
from fedtail.data.dataset import Array, Column
from fedtail.data.names import Finder, column_key
from fedtail.data.patients.headers import names_a_contact, names_a_person
from fedtail.data.read.tables.cells import Field, matching
from fedtail.data.read.tables.dates import dates_in, months_in, partial_dates_in, to_days
from fedtail.data.read.tables.measurements import measurements_in
from fedtail.data.read.tables.numbers import likely_values, numbers_in
from fedtail.data.read.tables.value_labels import names_categories
from fedtail.data.read.tables.words import BLANK, FALSE, MISSING, TRUE, words_for_gaps
from fedtail.errors import FedtailError, listing, nearest, unknown
from fedtail.events import Notice, texts

#: A column with up to this many distinct values never counts as an identifier.
FEW_VALUES = 20
_INDEX = re.compile(r"unnamed:\d+|indexlevel\d+|level\d+|index|idx|row(num(ber)?|no|name)?|#")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uu?id|guid|mrn|ssn)|patient|subject)|.*[a-z](Id|ID)")
_NUMBERED = re.compile(
    r"(patient|pat|pt|subject|subj|person|participant|encounter|admission|record|case|chart|account)"
    r"(id|nbr|no|nr|num|number|key|code|#)"
)
_HOW_TO_KEEP = "to use it anyway, add --set data.keep=COLUMN"
_IDENTIFIES = f"it looks like an identifier or free text; {_HOW_TO_KEEP}"
_TOO_MANY_CATEGORIES = f"more than {limits.CATEGORIES:,} categories"
#: This many whole numbers that all differ are unlikely to be measurements.
_MANY = 100
#: With more distinct numbers than this, a column is a measurement whatever words it also has.
_FEW_CODES = 6
#: The counts of a `Profile` that a site sends only if it allows column summaries.
OPTIONAL_COUNTS = ("typed", "padded")


@dataclass(frozen=True)
class Profile:
    """How many of a column's cells are of each kind. It holds none of their values."""

    filled: int
    #: Cells that are gaps among numbers or dates, and names among categories.
    blank: int
    numbers: int
    whole: int
    binary: int
    booleans: int
    dates: int
    #: Cells that count the rows: 1, 2, 3 and so on. Half count if they only nearly always rise.
    counting: int
    #: Distinct values, summed over files, and the most in any one.
    distinct: int
    widest: int
    #: Cells that the file types as categories, and numbers with a zero in front, as codes have.
    typed: int = 0
    padded: int = 0

    def __add__(self, other: "Profile") -> "Profile":
        counts = {name: count + getattr(other, name) for name, count in asdict(self).items()}
        counts["widest"] = max(self.widest, other.widest)
        return Profile(**counts)


def missing_in(field: Field, options: Data) -> Array:
    """Return which of a column's texts stand for an empty cell."""
    return marked(field, ["", *(options.missing_marks or _usual_marks(options))], options)


def _usual_marks(options: Data) -> Sequence[str]:
    """Return the marks that apply when none is given for all columns. An empty list means none."""
    return () if options.missing == () else MISSING


def marked(field: Field, marks: Sequence[str], options: Data) -> Array:
    """Return which texts are these marks. 9999 is 9999.0 too, and a day is any time of it."""
    found = field.among(marks)
    if options.marks_are_literal:
        return found
    for mark in marks:
        if re.fullmatch(r"[+-]?\d+(\.\d+)?", mark):
            found |= likely_values(field) == float(mark)
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", mark):
            (day,) = to_days(Field.of(pa.array([mark])), None)
            for order in ("day-first", "month-first"):
                found |= np.floor(to_days(field, order)) == day
    return found


def profile(field: Field, options: Data) -> Profile:
    """Return how many of a column's cells are of each kind."""
    filled = ~missing_in(field, options)
    if names_categories(field):
        field = replace(field, values=None)
    numbers = numbers_in(field)
    values = likely_values(field)
    is_number = numbers.either
    booleans = dates = blank = np.zeros(len(filled), bool)

    def cells_with(marked: Array) -> int:
        return int(field.counts[marked & filled].sum())

    if (filled & ~is_number).any():
        booleans = field.among([*TRUE, *FALSE]) & ~is_number
        is_number = is_number | measurements_in(field).count_as_numbers
        dates = dates_in(field) | months_in(field)
        if dates.any():
            dates |= partial_dates_in(field)
        is_value = filled & (is_number | dates)
        blank = _blank(field, is_value, filled & ~is_value & ~booleans)
    return Profile(
        filled=cells_with(filled),
        blank=cells_with(blank),
        numbers=cells_with(is_number),
        whole=cells_with(values == np.floor(values)),
        binary=cells_with((values == 0) | (values == 1)) if len(filled) < FEW_VALUES else 0,
        booleans=cells_with(booleans),
        dates=cells_with(dates),
        counting=_cells_that_count(field, values),
        distinct=int(filled.sum()),
        widest=int(filled.sum()),
        typed=cells_with(filled) if field.is_category else 0,
        padded=cells_with(matching(field.texts, r"0\d+(\.\d+)?", numbers.unsettled)),
    )


def _blank(field: Field, is_value: Array, unread: Array) -> Array:
    """Return which of the unread texts would be gaps if the column held numbers or dates."""
    blank: Array = field.among(BLANK) & unread
    if not is_value.any():
        return blank
    no_answers, repeated = words_for_gaps(field, unread & ~blank)
    is_rare = field.counts[repeated].sum() <= field.counts[is_value].sum() / 9
    if is_rare or is_value.sum() > max(_FEW_CODES, repeated.sum()):
        blank |= repeated
    blank |= no_answers
    return blank


def _cells_that_count(field: Field, values: Array) -> int:
    """Return `Profile.counting`. A saved index rises even after rows were dropped or appended."""
    if len(values) <= FEW_VALUES or not (values == np.floor(values)).all():
        return 0
    steps = np.diff(values[field.codes])
    if (steps == 1).all():
        return len(field.codes)
    return len(field.codes) // 2 if (steps > 0).mean() > 0.9 else 0


def decide(
    profiles: Mapping[str, Mapping[str, Profile]], options: Data
) -> tuple[list[Column], list[Notice]]:
    """Return what `choose_columns` does, or refuse data that has nothing to learn from."""
    columns, notices = choose_columns(profiles, options)
    if not (columns or options.text):
        problem = f"{listing(profiles, 3)} has no column to learn from."
        raise FedtailError(" ".join([problem, *texts(notices)]))
    return columns, notices


def choose_columns(
    profiles: Mapping[str, Mapping[str, Profile]], options: Data
) -> tuple[list[Column], list[Notice]]:
    """Return the input columns of some files or sites, and notices of those that are left out.

    They come in order of name, so that the order in a file does not change the model.
    """
    totals, notices = summed(profiles)
    ignored = named_columns(options.ignore, totals, "--ignore")
    kept = named_columns(options.keep, totals, "data.keep")
    categorical = named_columns(options.categorical, totals, "data.categorical")
    columns = []
    doubts = []
    left_out: dict[str, list[str]] = {}
    rows = max((counts.filled for counts in totals.values()), default=0)
    for name in sorted(totals, key=lambda name: (column_key(name), name)):
        counts = totals[name]
        kind = kind_of(counts)
        looks_coded = kind in ("number", "date") and name not in kept
        is_padded = looks_coded and kind == "number" and counts.padded > 0
        if name in categorical or is_padded or (looks_coded and counts.typed):
            kind = "category"
        if name in ignored:
            reason: str | None = "as asked"
        else:
            asked_for = name in kept or name in categorical
            reason = _reason_to_leave_out(name, kind, counts, asked_for, rows)
        if reason is None:
            categories = () if kind == "category" else None
            has_words = kind in ("number", "date") and counts.blank > 0
            columns.append(Column(name, categories, kind, has_words=has_words, text_only=False))
        else:
            left_out.setdefault(reason, []).append(repr(name))
        if name not in (*ignored, *kept, *categorical):
            doubts += _doubts(name, counts, reason, is_padded)
    for reason, names in left_out.items():
        notices.append(Notice(f"Left out {listing(names)}: {reason}."))
    return columns, [*notices, *map(Notice, doubts)]


def _doubts(name: str, counts: Profile, reason: str | None, is_padded: bool) -> list[str]:
    """Return what a user should know of a column that was left out for this reason, or used."""
    flag = shlex.quote(name)
    if reason is None and is_padded:
        return [
            f"{name!r} has leading zeros, so it is read as categories. To read it as numbers, "
            "list it in data.keep."
        ]
    if reason is None and counts.whole == counts.distinct == counts.filled >= _MANY:
        return [
            f"Warning: no two rows share a {name!r}. If it is an identifier, add --ignore {flag}."
        ]
    names_people = names_a_person(name, has_many_values=True) or names_a_contact(name)
    is_named_so = names_people or is_named_as_identifier(name)
    is_too_varied = reason in (_IDENTIFIES, _TOO_MANY_CATEGORIES)
    if is_too_varied and not is_named_so and counts.numbers < counts.filled / 2:
        return [f"If {name!r} is free text, add --text {flag} to learn from it."]
    return []


def named_columns(given: Sequence[str], names: Iterable[str], option: str) -> set[str]:
    """Return the columns that an option lists. Items may be joined by commas."""
    known = list(names)
    find = Finder(known)
    chosen = set()
    for name in separated(given, find):
        found = find(name)
        if found is None:
            raise FedtailError(f"For {option}: {unknown('input column', name, known)}")
        chosen.add(found)
    return chosen


def summed(
    profiles: Mapping[str, Mapping[str, Profile]],
) -> tuple[dict[str, Profile], list[Notice]]:
    """Return each column's profile over all files. One that a file lacks counts as empty there."""
    by_name: dict[str, dict[str, Profile]] = {}
    for where, file_profiles in profiles.items():
        find = Finder(by_name)
        for name, counts in file_profiles.items():
            by_name.setdefault(find(name) or name, {})[where] = counts
    notices = []
    for where in profiles:
        lacking = [name for name, holders in by_name.items() if where not in holders]
        for name in lacking:
            _refuse_misspelling(name, where, by_name)
        if lacking:
            text = f"{where} lacks {listing(map(repr, lacking))}, so they count as empty."
            notices.append(Notice(text))
    totals = {name: reduce(Profile.__add__, holders.values()) for name, holders in by_name.items()}
    return totals, notices


def _refuse_misspelling(
    name: str, where: str, by_name: Mapping[str, Mapping[str, Profile]]
) -> None:
    """Refuse a file that lacks a column, and has a similar one that no file has beside it."""
    candidates = [
        other
        for other, holders in by_name.items()
        if where in holders and holders.keys().isdisjoint(by_name[name])
    ]
    close = nearest(name, candidates)
    if close:
        raise FedtailError(
            f"{where} has the column {close!r}, where {next(iter(by_name[name]))} has "
            f"{name!r}. If they are the same, add {mend_flag('rename', close, name)}. If not, "
            f"give {where} an empty column {name!r}."
        )


def kind_of(counts: Profile) -> str:
    """Return a column's type.

    A few odd cells among numbers or dates are slips, which reading the column then names.
    """
    filled = counts.filled - counts.blank
    if counts.booleans and counts.booleans + counts.binary == filled:
        return "boolean"
    enough = filled * (0.5 if counts.widest > FEW_VALUES else 0.9)
    if filled and max(counts.numbers, counts.dates) >= enough:
        return "date" if counts.dates > counts.numbers else "number"
    return "category"


def _reason_to_leave_out(
    name: str, kind: str, counts: Profile, asked_for: bool, rows: int
) -> str | None:
    """Return why a column should not be learned from, or None if it should."""
    if not counts.filled:
        return "empty"
    if not asked_for and column_key(name).startswith("unnamed:") and counts.filled < rows / 2:
        return f"it has no header and few cells; {_HOW_TO_KEEP}"
    if not asked_for and _is_row_index(name, kind, counts):
        return f"it looks like a saved row index; {_HOW_TO_KEEP}"
    if not asked_for and _is_identifier(name, kind, counts):
        return _IDENTIFIES
    if kind == "category" and counts.widest > limits.CATEGORIES:
        return _TOO_MANY_CATEGORIES
    return None


def _is_row_index(name: str, kind: str, counts: Profile) -> bool:
    """Return whether a column counts the rows, or is named and filled as an index is."""
    if counts.counting == counts.filled:
        return True
    key = column_key(name)
    if not _INDEX.fullmatch(key):
        return False
    if not _could_name_rows(kind, counts):
        return False
    if key.startswith("unnamed"):
        return counts.counting > 0 or counts.distinct > 0.6 * counts.filled
    return counts.distinct == counts.filled


def _is_identifier(name: str, kind: str, counts: Profile) -> bool:
    """Return whether a column is mostly distinct text, or is named and filled as an ID is."""
    many = counts.widest > FEW_VALUES
    if kind == "category" and many and counts.distinct > counts.filled / 2:
        return True
    holds_contacts = names_a_contact(name) and (kind == "category" or counts.widest > _MANY)
    if names_a_person(name, many) or (many and holds_contacts):
        return _could_name_rows(kind, counts)
    if not is_named_as_identifier(name):
        return False
    return _could_name_rows(kind, counts) and (many or counts.distinct == counts.filled)


def is_named_as_identifier(name: str) -> bool:
    """Return whether a column is named as identifiers are, such as `patient_id` or `Subject No`."""
    if _IDENTIFIER.fullmatch(name):
        return True
    return bool(_NUMBERED.fullmatch(re.sub(r"[-.]", "", column_key(name))))


def _could_name_rows(kind: str, counts: Profile) -> bool:
    """Return whether a column holds text or whole numbers, and so is no measurement."""
    return kind == "category" or counts.whole == counts.numbers > 0
