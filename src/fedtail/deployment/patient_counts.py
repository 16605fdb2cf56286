"""What sites tell of their patients before any sum, so that no sum describes a single one.

A class is left out before the first total is taken, since totals with and without it would give
its patients away by subtraction.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.dataset import TRAIN, UNUSED, Dataset, Form
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.patients.rare_text import (
    identifying_columns,
    notice_of_identifying,
    notices_of_small_classes,
    patients_by_class,
)
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice
from fedtail.federation.messages import Reply
from fedtail.privacy.name_tables import NameCounts

_CLASS, _COLUMN, _GROUPED = "patients", "shared text", "grouped"
_TO_KEEP = "To keep them, add --set data.keep_small_classes=true to the server's options."


class SitePatients(BaseModel, frozen=True, extra="forbid", strict=True):
    """One site's reply to `CountPatients`."""

    #: Each class's patients, counted no further than the rule needs.
    patients: dict[str, Annotated[int, Field(ge=0, le=FEWEST_PATIENTS)]]
    #: The columns of categories that do not identify its patients.
    shared_text: list[str]
    #: Whether some of its samples are one patient's, or copies of one record.
    grouped: bool

    @classmethod
    def of(cls, dataset: Dataset, options: Data, tells_counts: bool) -> "SitePatients":
        """Return a site's reply. Unless it `tells_counts`, a class with too few patients has 1."""
        assert dataset.sides is not None
        counts = patients_by_class(dataset, np.flatnonzero(dataset.sides != UNUSED))
        counts = np.where(
            counts >= FEWEST_PATIENTS, FEWEST_PATIENTS, counts if tells_counts else counts > 0
        )
        identifying = identifying_columns(dataset, options)
        with_text = [column.name for column in dataset.columns if column.categories is not None]
        return cls(
            patients=dict(zip(dataset.classes, counts.tolist(), strict=True)),
            shared_text=[name for name in with_text if name not in identifying],
            grouped=dataset.groups is not None,
        )


def patient_counts(reply: Reply) -> NameCounts:
    """Return all that a reply to `CountPatients` says, in a form that adds up over sites."""
    told = SitePatients.model_validate(reply.described)
    counts = NameCounts()
    for name, patients in told.patients.items():
        counts[_CLASS, name] = patients
    for name in told.shared_text:
        counts[_COLUMN, name] = 1
    counts[_GROUPED,] = int(told.grouped)
    return +counts


def is_grouped(counts: NameCounts) -> bool:
    """Return whether any site has samples that belong together."""
    return counts[_GROUPED,] > 0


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
    by_spelling = {path[1]: count for path, count in counts.items() if path[0] == _CLASS}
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


def without_classes(dataset: Dataset, left_out: Collection[str]) -> Dataset:
    """Return a site's samples without these classes. With several labels, only their marks go."""
    is_kept = np.array([name not in left_out for name in dataset.classes])
    if is_kept.all():
        return dataset
    classes = [name for name in dataset.classes if name not in left_out]
    if dataset.target.multi_label:
        return replace(dataset, classes=classes, labels=dataset.labels[:, is_kept])
    sides = TRAIN if dataset.sides is None else dataset.sides
    sides = np.where(is_kept[dataset.labels], sides, UNUSED).astype(np.int8)
    # Nothing reads an unused row's label, so any class will do for it.
    labels = (is_kept.cumsum() - 1).clip(0)[dataset.labels]
    return replace(dataset, classes=classes, labels=labels, sides=sides)


def summed(replies: Iterable[Reply]) -> NameCounts:
    """Return the total of some sites' replies to `CountPatients`."""
    total = NameCounts()
    for reply in replies:
        total.update(patient_counts(reply))
    return total
