"""What sites tell of their patients before any sum, so that no sum describes a single one.

A class of under five patients in all is left out before the first total is taken, since totals with
and without it would give its patients away by subtraction. `data.keep_small_classes` keeps it. A
patient at two sites counts twice. A site with a `min_count` withholds its number of patients in a
small class, and counts as having one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedtail.agreement.counts import IMPOSSIBLE, SetUpStatistic
from fedtail.agreement.description import lists_from_counts
from fedtail.config.schema import Data
from fedtail.data import limits, names
from fedtail.data.dataset import UNUSED, Dataset, Form
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.patients.ids import repeats
from fedtail.data.patients.rare_text import (
    identifying_columns,
    notice_of_identifying,
    notices_of_small_classes,
    patients_by_class,
)
from fedtail.data.subgroups import ValueCounts
from fedtail.deployment.at_site.site_data import site_data
from fedtail.errors import FedtailError, listing
from fedtail.evaluation.score import SUBGROUP_COUNTS
from fedtail.events import Notice
from fedtail.privacy.name_tables import NameCounts
from fedtail.sums.checks import counted
from fedtail.sums.site import Site
from fedtail.sums.statistic import Item, RejectedError, Reply, SideSizes, names_under
from fedtail.sums.total import Total

CLASS_NAMES = Item(
    "class names",
    "its classes' names, whether five patients have each, which columns hold text that five "
    "share, and whether some samples are one patient's",
    "a name and a mark for each class and column",
)
SMALL_CLASSES = Item(
    "patients of small classes",
    "for a class of which it has under five patients, how many",
    "a count for each such class",
    optional=True,
    whole_classes=True,
)
_CLASS, _PATIENTS, _COLUMN, _GROUPED = "class", "patients", "shared text", "grouped"
_TO_KEEP = "To keep them, add --set data.keep_small_classes=true to the server's options."


def _patients_by_class(dataset: Dataset) -> dict[str, int]:
    assert dataset.sides is not None
    counts = patients_by_class(dataset, np.flatnonzero(dataset.sides != UNUSED))
    return dict(zip(dataset.classes, counts.tolist(), strict=True))


@dataclass(frozen=True)
class CountPatients(SetUpStatistic):
    """A site's classes, each with 5 if it has that many patients and with 1 if it has fewer."""

    name = "count patients"
    items = (CLASS_NAMES,)

    def named_items(self) -> Sequence[Item]:
        return self.items

    def reply(self, site: Site) -> Reply:
        dataset, counts = site.raw.dataset, NameCounts()
        for name, patients in _patients_by_class(dataset).items():
            counts[_CLASS, name] = 1
            is_enough = patients >= FEWEST_PATIENTS
            counts[_PATIENTS, name] = FEWEST_PATIENTS if is_enough else min(patients, 1)
        identifying = identifying_columns(dataset, site.raw.options)
        for column in dataset.columns:
            if column.categories is not None and column.name not in identifying:
                counts[_COLUMN, column.name] = 1
        counts[_GROUPED, ""] = int(dataset.groups is not None)
        if site.raw.options.is_fold_of_sites:
            # A rehearsal gives every site its groups, also one that has each patient only once.
            counts[_GROUPED, ""] = int(dataset.groups is not None and repeats(dataset.groups))
        return Reply(site.name, names={(CLASS_NAMES.name, *at): n for at, n in (+counts).items()})

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        classes = _by_name(names_under(CLASS_NAMES, reply.names), _CLASS)
        counted(len(set(map(str.strip, classes))), len(classes), limits.CLASSES, "classes")
        if max(reply.names.values(), default=0) > FEWEST_PATIENTS:
            raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class SmallClasses(SetUpStatistic):
    """For each class with under five patients at a site: those beyond the first."""

    name = "small classes"
    items = (SMALL_CLASSES,)

    def named_items(self) -> Sequence[Item]:
        return self.items

    def reply(self, site: Site) -> Reply:
        counts: dict[tuple[str, ...], int] = {
            (SMALL_CLASSES.name, _PATIENTS, name): patients - 1
            for name, patients in _patients_by_class(site.raw.dataset).items()
            if 1 < patients < FEWEST_PATIENTS
        }
        return Reply(site.name, names=counts)

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        _by_name(names_under(SMALL_CLASSES, reply.names), _PATIENTS)
        if max(reply.names.values(), default=0) >= FEWEST_PATIENTS:
            raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class SubgroupValues(SetUpStatistic):
    """How many patients have each value of the columns that make subgroups."""

    name = "subgroup values"
    items = (SUBGROUP_COUNTS,)

    def named_items(self) -> Sequence[Item]:
        return self.items

    def reply(self, site: Site) -> Reply:
        reply = Reply(site.name)
        for column, by_value in site_data(site).subgroup_counts().items():
            reply.names[SUBGROUP_COUNTS.name, column] = 1
            for value, patients in by_value.items():
                reply.names[SUBGROUP_COUNTS.name, column, value] = patients
        return reply

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if any(len(path) not in (2, 3) for path in reply.names):
            raise RejectedError(IMPOSSIBLE)


def subgroup_values(total: Total) -> ValueCounts:
    """Return the total of `SubgroupValues` by column, and then by value."""
    by_column: dict[str, dict[str, int]] = {}
    for (column, *value), patients in names_under(SUBGROUP_COUNTS, total.names).items():
        by_column.setdefault(column, {}).update(dict.fromkeys(value, patients))
    return by_column


def _by_name(counts: Mapping[tuple[str, ...], int], kind: str) -> dict[str, int]:
    return {name: count for (found, name), count in counts.items() if found == kind}


def class_lists(total: Total, is_masked: bool, left_out: Collection[str]) -> dict[str, list[str]]:
    """Return each site's classes in its own order, or under masks lists with the same spellings."""
    if is_masked:
        lists = lists_from_counts(_by_name(names_under(CLASS_NAMES, total.names), _CLASS))
        by_site = {str(rank): listed for rank, listed in enumerate(lists)}
    else:
        replies = total.by_site.items()
        by_site = {n: list(_by_name(names_under(CLASS_NAMES, r.names), _CLASS)) for n, r in replies}
    return {n: [name for name in listed if name not in left_out] for n, listed in by_site.items()}


def is_grouped(counts: NameCounts) -> bool:
    """Return whether any site has samples that belong together."""
    return counts[_GROUPED, ""] > 0


def only_held_out_are_grouped(total: Total, options: Data) -> bool:
    """Return whether a fold of sites has groups at the sites that it holds out, and at no other."""
    if not options.is_fold_of_sites or options.named_group is not None:
        return False
    told = {name: names_under(CLASS_NAMES, reply.names) for name, reply in total.by_site.items()}
    grouped = {name for name, counts in told.items() if is_grouped(counts)}
    return bool(grouped) and grouped <= set(options.test_clients)


def without_identifying(form: Form, counts: NameCounts) -> tuple[Form, list[Notice]]:
    """Return the form less the columns that identify patients at every site, and a notice."""
    left_out = [
        column.name
        for column in form.columns
        if column.categories is not None and not counts[_COLUMN, column.name]
    ]
    kept = [column for column in form.columns if column.name not in left_out]
    if not left_out or not (kept or form.needs_encoding):
        return form, []
    return replace(form, columns=kept, shape=(len(kept),)), [notice_of_identifying(left_out)]


def small_classes(counts: NameCounts, options: Data) -> tuple[list[str], list[Notice]]:
    """Return every spelling of the classes to leave out, and a notice."""
    by_spelling = _by_name(counts, _PATIENTS)
    spelling = names.unify(by_spelling, bool(options.exact_names))
    patients = dict.fromkeys(names.ordered_names(spelling.values()), 0)
    for written, count in by_spelling.items():
        patients[spelling[written]] += count
    if options.keep_small_classes:
        return [], notices_of_small_classes(patients)
    small = [name for name, count in patients.items() if count < FEWEST_PATIENTS]
    if not small:
        return [], []
    reason = f"under {FEWEST_PATIENTS} patients have, since the model would describe them"
    if len(patients) - len(small) < 2 <= len(patients):
        raise FedtailError(
            f"Training needs two classes, and a deployment leaves out those that {reason}: "
            f"{listing(small)}. {_TO_KEEP}"
        )
    notice = Notice(f"Left out the classes that {reason}: {listing(small, 50)}. {_TO_KEEP}")
    return [written for written in by_spelling if spelling[written] in small], [notice]
