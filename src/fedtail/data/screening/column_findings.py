"""Warnings about whole columns: outliers, missing-value codes, and inputs that reveal the label.

- A missing-value code, such as 9999, −1, 0 or 9999-12-31, is reported if it stands apart from the
  column's other values. So is a 9 in five rows or more, among whole numbers from 0 to 5.
- Other outliers are reported if they lie beyond a gap of three times the range of the other values.
- An input reveals the label if, with the rows sorted by that input, the label changes at most 2% as
  often as it would by chance. Columns that form a one-hot code together with the label are reported
  too.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from fedtail.config.mends import mend_flag
from fedtail.data.dataset import Array, Column
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.screening.column_summaries import (
    CHANGES,
    CHANGES_BY_CHANCE,
    SIBLING_ROWS,
    TWO_CLASS_ROWS,
)
from fedtail.data.screening.usual_values import UsualValues
from fedtail.data.screening.value_bins import Histogram
from fedtail.errors import listing
from fedtail.events import Notice

#: An input gives the label away if it leaves no more than this share of the label's changes.
_CHANGES_LEFT = 0.02
_ENOUGH_EVIDENCE = 15
#: In a column of fewer bins, gaps are usual, unless they are this many times the rest's range.
_SPREAD_BINS, _VAST_GAP = 8, 100
_LAST_DAY = 3e6
_HIGHEST_GRADE = 5


def shown(value: float, column: Column, exact: bool = False) -> str:
    """Return a value as a message gives it: a date, or a number of three digits unless `exact`."""
    if column.type == "date" and abs(value) < _LAST_DAY:
        return str(np.datetime64(int(value), "D"))
    if exact:
        return f"{value + 0:.10g}"
    return f"{float(f'{value:.3g}') + 0:,.10g}"


def stray_findings(columns: Sequence[Column], usual: Sequence[UsualValues | None]) -> list[Notice]:
    """Return a warning for each likely mark of a missing value, and one for other strays."""
    marked: dict[str, list[tuple[Column, int]]] = {}
    far = []
    for column, values in zip(columns, usual, strict=True):
        if values is None:
            continue
        for strays in (values.below, values.above):
            marks = {place: strays.mark(place) for place in range(len(strays))}
            for place, mark in marks.items():
                if mark is not None:
                    text = shown(mark, column, exact=True)
                    marked.setdefault(text, []).append((column, int(strays.counts[place])))
            if None in marks.values() and _are_doubtful(column, strays, values.body):
                far.append(_far_values(column, strays, values.body))
        if _ends_in_nine_for_unknown(values.body):
            marked.setdefault("9", []).append((column, int(values.body.counts[-1])))
    findings = [_mark_finding(text, found) for text, found in marked.items()]
    if far:
        text = (
            "Warning: some values lie far from all the others: {}. They are left out of the "
            "scaling. Correct any typing errors. If a value means missing, add "
            "--set data.missing=COLUMN=VALUE."
        )
        counted, quoted = (text.format(listing(places, 6)) for places in zip(*far, strict=True))
        findings.append(Notice(counted, with_cells=quoted))
    return findings


def _ends_in_nine_for_unknown(body: Histogram) -> bool:
    """Return whether a column is a short scale with a 9, which is too near it to be an outlier."""
    grades = body[:-1]
    if not len(grades) or body.mark(-1) != 9 or body.counts[-1] < FEWEST_PATIENTS:
        return False
    whole = np.ceil(grades.lows)
    return bool((whole <= grades.highs).all() and whole[0] >= 0 and whole[-1] <= _HIGHEST_GRADE)


def _are_doubtful(column: Column, strays: Histogram, body: Histogram) -> bool:
    """Return whether values beyond a wide gap are worth a warning."""
    gap = max(strays.lows[0] - body.highs[-1], body.lows[0] - strays.highs[-1])
    is_telling = len(body) >= _SPREAD_BINS or gap > _VAST_GAP * body.width
    return column.type == "date" or (len(strays) <= len(body) and is_telling)


def _mark_finding(mark: str, found: Sequence[tuple[Column, int]]) -> Notice:
    """Return the warning of one mark. In a few rows it may be someone's true value, so a cell."""
    places = listing((f"{column.name!r} ({_rows(rows)})" for column, rows in found), 8)
    others = ", and the same for each other column" if len(found) > 1 else ""

    def warning(subject: str, value: str) -> str:
        flag = mend_flag("missing", found[0][0].name, value)
        return (
            f"Warning: {subject} stands apart from the other values in {places}. If it marks a "
            f"missing value, add {flag}{others}. Until then it counts as a measurement."
        )

    if sum(rows for _, rows in found) >= FEWEST_PATIENTS:
        return Notice(warning(mark, mark))
    return Notice(warning("one value", "VALUE"), with_cells=warning(mark, mark))


def _far_values(column: Column, strays: Histogram, body: Histogram) -> tuple[str, str]:
    """Return the column with its number of far values, and the same with where they lie."""
    farthest = strays.highs[-1] if strays.lows[0] > body.lows[0] else strays.lows[0]
    rest = f"{shown(body.lows[0], column)} to {shown(body.highs[-1], column)}"
    counted = f"{column.name!r} ({_rows(int(strays.counts.sum()))}"
    return f"{counted})", f"{counted} out to about {shown(farthest, column)}, the rest {rest})"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def giveaway_findings(columns: Sequence[Column], evidence: Array) -> list[str]:
    """Return warnings of inputs that give the label away, from the summed `label_evidence`."""
    names = np.array([column.name for column in columns], object)
    by_chance = evidence[CHANGES_BY_CHANCE]
    alone = (by_chance >= _ENOUGH_EVIDENCE) & (evidence[CHANGES] <= _CHANGES_LEFT * by_chance)
    findings = []
    if alone.any():
        findings.append(
            f"Warning: the label can be read off {listing(map(repr, names[alone]))}. If such an "
            "input is known only after the outcome, it makes the scores meaningless. In that case, "
            f"add --ignore {shlex.quote(names[alone][0])}."
        )
    rows = evidence[TWO_CLASS_ROWS, 0]
    siblings = evidence[SIBLING_ROWS] > 0
    is_everywhere = rows >= _ENOUGH_EVIDENCE and evidence[SIBLING_ROWS].max() >= 0.8 * rows
    if is_everywhere and (siblings & ~alone).sum() > 1:
        findings.append(
            f"Warning: {listing(map(repr, names[siblings]))} give the label away, since each row "
            "has a 1 in exactly one of them or in the label. To make one class of each, list them "
            "all with commas in --label. Otherwise --ignore them."
        )
    return findings
