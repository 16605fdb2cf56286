"""What leaving each client out does to each class, in words and tables."""

import math
from collections.abc import Sequence
from typing import Literal

from fedtail.analysis.run_facts import ranked_classes
from fedtail.config.options import option_in
from fedtail.errors import listing
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    NumberCell,
    Rounded,
    Table,
    count,
    percent,
)
from fedtail.scoring.intervals import margin_of
from fedtail.store.refit_file import Change, Refits
from fedtail.store.run_folder import REFITS
from fedtail.store.summary import Summary

_Measure = Literal["recall", "log_likelihood"]

_CLASSES_IN_A_TABLE = 6
#: A class depends on a client if it loses at least this share of its recall without it.
_DEPENDENCE = 0.5
#: So it does if it loses this much recall, and any change as large gets a sentence.
_NOTABLE_RECALL = 0.1
#: A smaller gain, in nats, is not worth a sentence however sure it is.
_NOTABLE_GAIN = 0.1
_MOST_SENTENCES = 8
#: Each measure's title, what its values are multiplied by, and their decimals.
_SHOWN: dict[_Measure, tuple[str, int, int]] = {
    "recall": ("recall without each site (points)", 100, 1),
    "log_likelihood": ("log-likelihood without each site (nats)", 1, 2),
}
_MEANING = (
    "Each change compares a fit with and a fit without that site, on the same test samples, the "
    "site's own included. Below zero, the class needs the site. ± gives 95% intervals for the "
    "choice of test samples, with groups kept whole. The sentences name only changes that hold "
    "after allowing for the number of sites and classes. If you exclude a site on this "
    "evidence, the test scores will flatter the result."
)


def refit_account(refits: Refits, summary: Summary) -> list[str | Table]:
    """Return the findings, the tables of the changes, and what they mean."""
    findings = [*_dependences(refits, summary), *_harms(refits, summary)]
    classes = [name for name in ranked_classes(summary["partition"]) if _is_tested(name, summary)]
    tables = [table for measure in _SHOWN for table in _tables(refits, classes, measure)]
    return [*findings, *tables, _MEANING]


def counted_dependences(summary: Summary) -> list[str]:
    """Return which classes depend on a single client, as far as the counts alone show it."""
    holders = _only_holders(summary)
    if not holders:
        return ["Every class in the training data is found at two sites or more."]
    return _shortened([_only_holder(name, client) + "." for name, client in holders.items()])


def _is_tested(name: str, summary: Summary) -> bool:
    return summary["final"] is not None and summary["final"]["per_class"][name]["support"] > 0


def _only_holders(summary: Summary) -> dict[str, str]:
    """Return, for each class that only one client trains on, that client."""
    partition = summary["partition"]
    excluded = option_in(summary["config"], "exclude.clients")
    only = {}
    for label, name in enumerate(partition["classes"]):
        holders = [client for client, held in partition["counts"].items() if held[label]]
        holders = [client for client in holders if client not in excluded]
        if len(holders) == 1:
            only[name] = holders[0]
    return only


def _only_holder(name: str, client: str) -> str:
    return f"{name} depends on {client} alone: no other site has training samples of it"


def _dependences(refits: Refits, summary: Summary) -> list[str]:
    """Return a sentence for each class that one client holds alone, or that needs one client."""
    holders = _only_holders(summary)
    sentences = []
    for name in reversed(ranked_classes(summary["partition"])):
        changes = {
            client: by_class[name].recall
            for client, by_class in refits.without.items()
            if name in by_class
        }
        if name in holders:
            sentence = _only_holder(name, holders[name])
            if holders[name] in changes:
                sentence += f", and without it {_recalls(name, changes[holders[name]], summary)}"
            sentences.append(sentence + ".")
            continue
        for client, change in changes.items():
            is_large = -change.mean >= min(_DEPENDENCE * _recall(name, summary), _NOTABLE_RECALL)
            if is_large and change.mean < 0 and _is_sure(change, refits):
                recalls = _recalls(name, change, summary)
                sentences.append(f"{name} depends on {client}: without it, {recalls}.")
    if sentences:
        return _shortened(sentences)
    name, client, loss = _largest_change(refits, sign=-1)
    if loss is None:
        return ["No class loses 10 points of recall without any one site."]
    return [
        f"{name} loses most without {client}: {_recalls(name, loss, summary)}. With so few test "
        "samples, that may be noise."
    ]


def _largest_change(refits: Refits, sign: int) -> tuple[str, str, Change | None]:
    """Return the class and client of the largest gain or loss in recall, with it if notable."""
    largest: tuple[str, str, Change | None] = "", "", None
    to_reach = _NOTABLE_RECALL
    for client, by_class in refits.without.items():
        for name, changes in by_class.items():
            if sign * changes.recall.mean >= to_reach:
                largest = name, client, changes.recall
                to_reach = sign * changes.recall.mean
    return largest


def _harms(refits: Refits, summary: Summary) -> list[str]:
    """Return a sentence for each class that is clearly better off without some client."""
    holders = _only_holders(summary)
    gains = []
    for client, by_class in refits.without.items():
        lost = [name for name, holder in holders.items() if holder == client]
        for name, changes in by_class.items():
            gain = changes.log_likelihood
            if gain.mean < _NOTABLE_GAIN or not _is_sure(gain, refits):
                continue
            sentence = (
                f"{name} does better without {client}: {_recalls(name, changes.recall, summary)}, "
                f"and its log-likelihood rises by {gain.mean:.2f}."
            )
            if lost:
                sentence += f" That may be only because {listing(lost, 3)} is then no rival."
            else:
                sentence += " Check how that site labels this class and those like it."
            gains.append((gain.mean, sentence))
    sentences = [sentence for _, sentence in sorted(gains, reverse=True)]
    if sentences:
        return _shortened(sentences)
    name, client, rise = _largest_change(refits, sign=1)
    if rise is None:
        return ["No class clearly does better without any one site."]
    return [
        f"{name} gains most without {client}: {_recalls(name, rise, summary)}. Its log-likelihood "
        "does not clearly rise, so that may be noise or a moved threshold."
    ]


def _recall(name: str, summary: Summary) -> float:
    assert summary["final"] is not None
    return summary["final"]["per_class"][name]["recall"] or 0.0


def _recalls(name: str, change: Change, summary: Summary) -> str:
    before = _recall(name, summary)
    after = max(0.0, before + change.mean)
    return f"its recall goes from {percent(before)}% to {percent(after)}%"


def _is_sure(change: Change, refits: Refits) -> bool:
    """Return whether zero lies outside an interval that is widened for all the comparisons."""
    comparisons = sum(map(len, refits.without.values()))
    if change.error is None:
        return False
    return abs(change.mean) > margin_of(change.error, change.units, comparisons)


def _shortened(sentences: list[str]) -> list[str]:
    more = len(sentences) - _MOST_SENTENCES
    if more <= 0:
        return sentences
    return [*sentences[:_MOST_SENTENCES], f"And {count(more, 'more such finding')}."]


def _tables(refits: Refits, classes: Sequence[str], measure: _Measure) -> list[Table]:
    """Return a measure's changes, with a row for each client and a few classes to a table."""
    title, scale, decimals = _SHOWN[measure]
    shown = classes[-MANY_CLASSES:]
    width = math.ceil(len(shown) / math.ceil(len(shown) / _CLASSES_IN_A_TABLE))
    starts = range(0, len(shown), width)
    tables = []
    for number, start in enumerate(starts, start=1):
        names = shown[start : start + width]
        rows = []
        for client, by_class in refits.without.items():
            cells = [_cell(getattr(by_class[name], measure), scale, decimals) for name in names]
            rows.append([client, *cells])
        notes = []
        if len(shown) < len(classes) and number == len(starts):
            notes.append(f"The {len(shown)} rarest of {len(classes)} classes. See {REFITS}.")
        key = f"refits-{measure.replace('_', '-')}-{number}"
        tables.append(Table(key, f"Change in {title}", ["Without", *names], rows, notes))
    return tables


def _cell(change: Change | None, scale: int, decimals: int) -> NumberCell:
    if change is None:
        return NOTHING
    mean = Rounded(scale * change.mean, decimals, signed=True)
    if change.error is None:
        return NumberCell(str(mean), mean)
    margin = Rounded(scale * margin_of(change.error, change.units), decimals)
    return NumberCell(f"{mean} ±{margin}", mean, margin=margin)
