"""Whether a site's replies before round one have the form and the counts that they must have."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import PositiveInt, TypeAdapter

from fedtail.data import limits
from fedtail.data.dataset import Form
from fedtail.data.read.images.decode import Survey
from fedtail.data.read.tables.columns import Profile
from fedtail.data.screening.channels import checked_columns
from fedtail.data.screening.value_bins import BINS
from fedtail.data.targets import target_of
from fedtail.deployment.checks import MOST_SAMPLES, check_form, check_keys, counted
from fedtail.deployment.masked_checks import check_masked
from fedtail.deployment.patient_counts import SitePatients
from fedtail.deployment.roster import NotFiniteError, RejectedError
from fedtail.deployment.wire import CountPatients, Outline, Ready
from fedtail.federation.messages import (
    CLASS_COUNTS,
    COLUMN_HISTOGRAMS,
    COLUMN_SUMMARIES,
    COLUMN_SUMS,
    HELD_OUT_COUNTS,
    SUBGROUP_COUNTS,
    Grouped,
    Headcount,
    Reply,
    Request,
    Scatter,
    finite,
    listed_values,
)
from fedtail.federation.protected.masked import Greet, Masked
from fedtail.federation.set_up import (
    ALLOWED,
    CATEGORIES,
    CATEGORY_COUNTS,
    CLASSES,
    LABEL_EVIDENCE,
    MIN_COUNT,
    SPREAD,
    USUAL_SUMS,
    VALUE_BINS,
)

_SPLITS = ("validation", "test")
_NAMES, _NAME_LISTS = TypeAdapter(list[str]), TypeAdapter(list[list[str]])
_COUNT_LISTS = TypeAdapter(list[list[int]])
_VALUE_COUNTS = TypeAdapter(dict[str, dict[str, PositiveInt]])
_IMPOSSIBLE = "its summary cannot be that of its samples"


@dataclass(frozen=True)
class MixedOutline:
    """A table's columns, and the sizes of the images that it lists."""

    columns: dict[str, Profile]
    images: Survey
    image_column: str


#: What a site tells of its data's shape: a fixed form, its images' sizes, its columns, or both.
SiteOutline = Form | Survey | dict[str, Profile] | MixedOutline


@dataclass
class SetUpChecks:
    """Checks replies against the form of the samples, once that is agreed."""

    form: Form | None = None
    #: The columns or channels in each site's sums, after any frozen encoders.
    channels: int = 0
    #: The number of a private run's classes.
    classes: int = 0

    def check(self, request: Request, replies: list[Reply]) -> None:
        """Raise `RejectedError` unless a site's one reply can be an honest client's."""
        (reply,) = replies
        if not finite(reply.tensors()):
            raise NotFiniteError
        if isinstance(request, Greet | Masked):
            check_masked(request, reply)
        elif isinstance(request, Ready):
            check_keys(reply.summed, {}, "reply")
        elif isinstance(request, Headcount):
            counts = torch.zeros(self.classes, dtype=torch.float64)
            _check_forms(reply.summed, {CLASS_COUNTS: {"training": counts}}, "count")
        elif isinstance(request, Outline):
            check_keys(reply.summed, {}, "outline")
            outline_in(reply)
        elif isinstance(request, CountPatients):
            check_keys(reply.summed, {}, "count of patients")
            SitePatients.model_validate(reply.described)
        elif isinstance(request, Scatter):
            self._check_scatter(request, reply)
        else:
            assert self.form is not None
            _check_counts(reply, self.form.multi_label)
            self._check_sums(reply)

    def _check_scatter(self, request: Scatter, reply: Reply) -> None:
        template = {COLUMN_SUMS: {"scatter": request.mean}}
        if request.usual is not None:
            template[COLUMN_HISTOGRAMS] = {USUAL_SUMS: self._by_column(4)}
        _check_forms(reply.summed, template, "scatter")
        if reply.summed[COLUMN_SUMS]["scatter"].min() < 0:
            raise RejectedError(_IMPOSSIBLE)

    def _check_sums(self, reply: Reply) -> None:
        if not reply.samples:
            check_keys(reply.summed, {}, "summary")
            return
        sent = reply.summed[COLUMN_SUMS]
        assert self.form is not None
        columns = len(checked_columns(self.form))
        template = {COLUMN_SUMS: {"values": torch.tensor(0), "sums": self._by_column(3)}}
        if CATEGORY_COUNTS in reply.described:
            bins = torch.zeros((), dtype=torch.int64).expand(columns * BINS)
            template[COLUMN_HISTOGRAMS] = {VALUE_BINS: bins}
        if COLUMN_SUMMARIES in reply.summed or COLUMN_SUMMARIES in reply.shown:
            template[COLUMN_SUMMARIES] = {LABEL_EVIDENCE: self._by_column(4)[:, :columns]}
            spread = reply.shown[COLUMN_SUMMARIES][SPREAD]
            check_form(spread, self._by_column(5)[:, :columns], "summary")
        _check_forms(reply.summed, template, "summary")

        values = counted(int(sent["values"]), reply.samples, 2**62, "values")
        count, _, graded = sent["sums"]
        if min(count.min(), graded.min()) < 0 or count.max() > values:
            raise RejectedError(_IMPOSSIBLE)
        categories = _NAME_LISTS.validate_python(reply.described[CATEGORIES])
        if len(categories) < len(self.form.columns):
            raise RejectedError("it does not list the categories of every column")
        if CATEGORY_COUNTS in reply.described:
            counts = _COUNT_LISTS.validate_python(reply.described[CATEGORY_COUNTS], strict=True)
            in_bins = listed_values(reply.summed[COLUMN_HISTOGRAMS][VALUE_BINS])
            if list(map(len, counts)) != list(map(len, categories)) or (in_bins < 0).any():
                raise RejectedError(_IMPOSSIBLE)

    def _by_column(self, rows: int) -> torch.Tensor:
        return torch.zeros(rows, self.channels, dtype=torch.float64)


def _check_forms(found: Grouped, template: Grouped, what: str) -> None:
    check_keys(found, template, what)
    for group, tensors in template.items():
        check_keys(found[group], tensors, what)
        for key, tensor in tensors.items():
            check_form(found[group][key], tensor, what)


def _check_counts(reply: Reply, multi_label: bool) -> None:
    size = counted(reply.samples, 0, MOST_SAMPLES, "samples")
    classes = _NAMES.validate_python(reply.described[CLASSES])
    _NAMES.validate_python(reply.described.get(ALLOWED, []))
    counted(reply.described.get(MIN_COUNT, 1), 1, MOST_SAMPLES, "as its minimum")
    _VALUE_COUNTS.validate_python(reply.described.get(SUBGROUP_COUNTS, {}), strict=True)
    counted(len(set(map(str.strip, classes))), len(classes), limits.CLASSES, "classes")
    held_out = reply.shown[HELD_OUT_COUNTS]
    if not held_out.keys() <= set(_SPLITS):
        raise RejectedError("it names a split that there is not")
    target = target_of(classes, multi_label)
    for counts in (*held_out.values(), *reply.shown.get(CLASS_COUNTS, {}).values()):
        check_form(counts, torch.zeros(target.tally_size, dtype=torch.int64), "class counts")
        counted(int(counts.min()), 0, MOST_SAMPLES, "samples")
        counted(int(counts.max()), 0, MOST_SAMPLES, "samples")
        if (target.unknown(counts.numpy()) < 0).any():
            raise RejectedError(_IMPOSSIBLE)
    if CLASS_COUNTS in reply.shown:
        in_classes = int(target.samples(reply.shown[CLASS_COUNTS]["training"].numpy()))
        counted(in_classes, size, size, "samples in its classes")


def outline_in(reply: Reply) -> SiteOutline:
    """Return what a reply to `Outline` says."""
    described = reply.described
    if "form" in described:
        return Form.of(described["form"])
    if "columns" not in described:
        return Survey(**described["images"])
    columns = {str(name): _profile(cells) for name, cells in described["columns"].items()}
    if "images" not in described:
        return columns
    return MixedOutline(columns, Survey(**described["images"]), str(described["image column"]))


def _profile(cells: Mapping[str, Any]) -> Profile:
    return Profile(**{key: counted(n, 0, MOST_SAMPLES, "cells") for key, n in cells.items()})
