"""Who a run's patients are: the flow of rows, the sums for their table, and the sample size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NotRequired, Self

import numpy as np
import torch
from typing_extensions import TypedDict

from fedtail.agreement.counts import IMPOSSIBLE, SetUpStatistic
from fedtail.agreement.patient_table import Division, PatientTable, patient_table
from fedtail.config.schema import Config
from fedtail.data.dataset import TRAIN, UNUSED, Column, Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.census import Census
from fedtail.data.split.row_flow import FLOW_STEPS, RowFlow, count_flow, flow_of, sides_in_use
from fedtail.data.targets import target_of
from fedtail.data.variables import Grouping, Variable, VariableSums, sum_variables, variables_of
from fedtail.scoring.sample_size import SampleSize
from fedtail.sums.raw_data import RawData
from fedtail.sums.site import Site
from fedtail.sums.statistic import (
    Entry,
    Item,
    Layout,
    RejectedError,
    Reply,
    SideSizes,
    Tensors,
)
from fedtail.sums.total import Total

PATIENT_TABLE = Item(
    "patient table",
    "how many rows it left out and why; and for all its rows, its held-out ones and each class, "
    "each column's counts and summed values, which can describe single patients",
    "a few numbers for each class and each column or category",
    optional=True,
)
_FLOW = PATIENT_TABLE.key("flow")
#: The keys of the fields of `VariableSums`.
_SUMS = _PATIENTS, _COUNTS, _MOMENTS = tuple(map(PATIENT_TABLE.key, ("ids", "counts", "moments")))
#: With more classes or sites than this, the table has no column for each.
MOST_CLASSES, MOST_SITES = 10, 50
_NO_SITE = "(no site)"


class Patients(TypedDict):
    """What a summary keeps of a run's rows and patients."""

    flow: RowFlow
    table: PatientTable
    #: Whether the data came with test rows. A deployment's server is not told.
    has_own_test_set: NotRequired[bool]


def describes_patients(config: Config) -> bool:
    """Return whether a run has a record of its patients. A private one and a fold's have none."""
    return config.privacy.epsilon is None and config.data.fold is None


@dataclass(frozen=True)
class PatientSums(SetUpStatistic):
    """The flow of a real site's rows, and each variable's sums over those that the run uses.

    A simulation uses `from_rows` instead, since some of its rows are at no site.
    """

    name = "patient sums"
    items = (PATIENT_TABLE,)

    variables: list[Variable]
    classes: tuple[str, ...]
    multi_label: bool
    #: The sites whose training rows the run does without.
    excluded: tuple[str, ...] = ()
    #: Whether each site also shows its own sums over all its rows, for a column of its own.
    by_site: bool = False

    @classmethod
    def of(
        cls, form: Form, scaling: Preprocessing, classes: Sequence[str], config: Config, sites: int
    ) -> Self:
        """Return the statistic for samples that are read in this form, at so many real sites."""
        variables = variables_of(form, scaling, target_of(classes, form.multi_label))
        by_site = 1 < sites <= MOST_SITES and not config.privacy.secure
        return cls(variables, tuple(classes), form.multi_label, config.exclude.clients, by_site)

    def treats_alike(self, sites: Collection[str]) -> bool:
        return super().treats_alike(sites) and not self.excluded

    def layout(self) -> Layout:
        return {_FLOW: Entry((len(FLOW_STEPS),), torch.int32), **self._layout(len(self._groups))}

    def shown_layout(self) -> Layout:
        return self._layout(1) if self.by_site else {}

    def reply(self, site: Site) -> Reply:
        sums, layout = self._sums(site.raw), self.layout()
        flow = count_flow(site.raw.split, self.excluded)
        arrays = zip(layout, (flow, sums.patients, sums.counts, sums.moments), strict=True)
        summed = {key: torch.tensor(array, dtype=layout[key].dtype) for key, array in arrays}
        shown = {key: summed[key][..., :1].clone() for key in self.shown_layout()}
        return Reply(site.name, summed, shown)

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        read, *fates = reply.summed[_FLOW].tolist()
        is_negative = any((tensor < 0).any() for tensor in reply.tensors())
        differs = any(not t.equal(reply.summed[key][..., :1]) for key, t in reply.shown.items())
        if read != sum(fates) or is_negative or differs:
            raise RejectedError(IMPOSSIBLE)

    def from_total(self, total: Total, columns: Sequence[Column]) -> Patients:
        """Return the record of real sites' patients."""
        by_site = {name: reply.shown for name, reply in total.by_site.items() if reply.shown}
        parts: list[Tensors] = [total.sums, *by_site.values()]
        joined = (np.concatenate([part[key].numpy() for part in parts], axis=-1) for key in _SUMS)
        table = self._table(columns, VariableSums(*joined), list(by_site))
        return {"flow": flow_of(total.sums[_FLOW].numpy()), "table": table}

    def from_rows(self, raw: RawData, columns: Sequence[Column]) -> Patients:
        """Return the record of the rows in this process: a simulation's, or one site's own."""
        sites = [*raw.split.clients, _NO_SITE] if self.by_site else []
        table = self._table(columns, self._sums(raw, len(sites)), sites)
        return {"flow": flow_of(count_flow(raw.split, self.excluded)), "table": table}

    @property
    def _is_by_outcome(self) -> bool:
        return not self.multi_label and len(self.classes) <= MOST_CLASSES

    @property
    def _groups(self) -> list[tuple[Division, str]]:
        """The groups of rows that are summed, whatever the site."""
        groups: list[tuple[Division, str]] = [("all", "All")]
        groups += [("side", "Training"), ("side", "Held out")]
        if self._is_by_outcome:
            groups += [("outcome", name) for name in self.classes]
        return groups

    def _layout(self, groups: int) -> Layout:
        levels = sum(variable.levels for variable in self.variables)
        with_means = sum(variable.limits is not None for variable in self.variables)
        return {
            _PATIENTS: Entry((groups,), torch.int32),
            _COUNTS: Entry((2, levels, groups), torch.int32),
            _MOMENTS: Entry((with_means, 3, groups)),
        }

    def _sums(self, raw: RawData, sites: int = 0) -> VariableSums:
        """Return the sums over the `_groups`, and then over so many sites. The last is no site."""
        sides = sides_in_use(raw.split, self.excluded)
        rows = np.flatnonzero(sides != UNUSED)
        labels = raw.labels_by(target_of(self.classes, self.multi_label), rows)
        groupings = [Grouping(np.zeros_like(rows), 1), Grouping((sides[rows] != TRAIN) * 1, 2)]
        if self._is_by_outcome:
            groupings.append(Grouping(labels, len(self.classes)))
        if sites:
            groupings.append(Grouping(raw.split.owners[rows] % sites, sites))
        return sum_variables(self.variables, raw.dataset, rows, labels, groupings)

    def _table(
        self, columns: Sequence[Column], sums: VariableSums, sites: Sequence[str]
    ) -> PatientTable:
        groups = self._groups
        groups += [("site", name) for name in sites]
        return patient_table(self.variables, columns, self.classes, groups, sums)


def sample_size_of(
    form: Form, scaling: Preprocessing, census: Census, config: Config
) -> SampleSize | None:
    """Return what a table's sample size is judged by. Features and private runs have none."""
    if form.kind != "table" or form.needs_encoding or config.privacy.epsilon is not None:
        return None
    taking_part = [name for name in census.clients if name not in config.exclude.clients]
    tally = census.tallies_of(taking_part).sum(axis=0).round().astype(np.int64)
    target = census.target
    counted = zip(
        target.cases(tally).tolist(), target.others(tally).tolist(), target.classes, strict=True
    )
    judged = [(name, cases, others) for cases, others, name in sorted(counted) if cases and others]
    if len(judged) == 2 and not target.multi_label:
        judged = judged[:1]
    of_columns = sum(column.width - (column.categories is not None) for column in scaling.columns)
    return {
        "parameters": of_columns + scaling.flags,
        "cases": {name: cases for name, cases, _ in judged},
        "rows": {name: cases + others for name, cases, others in judged},
    }
