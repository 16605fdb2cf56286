"""Before round one: agreeing with the sites on the columns, the classes and the scaling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel

from fedtail.config.schema import Config, Data
from fedtail.data.dataset import Array, Form
from fedtail.data.join import united
from fedtail.data.names import Finder
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.read.images.decode import Survey, common_form
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.columns import decide
from fedtail.data.read.tables.mending import check_mends
from fedtail.data.split.census import Census
from fedtail.data.subgroups import Subgrouping, subgroupings
from fedtail.deployment.outliers import oversized_site
from fedtail.deployment.remote import Exchanges
from fedtail.deployment.set_up_checks import SetUpChecks, SiteOutline, outline_in
from fedtail.deployment.terms import Terms
from fedtail.deployment.wire import Letter, Outline, Stop, Subject, enclosed
from fedtail.errors import FedtailError, listing
from fedtail.events import texts
from fedtail.federation.messages import (
    CLASS_COUNTS,
    HELD_OUT_COUNTS,
    SUBGROUP_COUNTS,
    Describe,
    Reply,
    Request,
)
from fedtail.federation.set_up import CLASSES, MIN_COUNT, allowed_by_all
from fedtail.federation.totals import Clients, Total
from fedtail.models.frozen import feature_columns
from fedtail.models.network import Network
from fedtail.runs.shared_inputs import largest_side
from fedtail.runs.start.data_check import check_data
from fedtail.runs.start.server_setup import fit_preprocessing, left_out_of_scaling

_SPLITS = ("validation", "test")


class SetupRecord(BaseModel, frozen=True):
    """What the sites told. The server keeps it, so that it can resume without asking again."""

    run: str
    form: Form
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    #: Training samples by site and class, and held-out samples by site and split.
    counts: dict[str, list[int]]
    held: dict[str, dict[str, int]]
    #: All samples by class, and the test ones.
    totals: list[int]
    tested: list[int]
    notices: list[str]
    #: The optional items that every site allows.
    allowed: tuple[str, ...] = ()
    subgroups: tuple[Subgrouping, ...] = ()

    def census(self) -> Census:
        """Return the sites' training counts."""
        validation = sum(sizes.get("validation", 0) for sizes in self.held.values())
        tested = np.array(self.tested)
        counts = np.array(list(self.counts.values()))
        return Census(self.classes, list(self.counts), counts, "natural", validation, tested)


@dataclass
class SitesBeforeTraining(Clients):
    """The sites during set-up, when every one must answer at the first try."""

    exchanges: Exchanges
    terms: Terms
    checks: SetUpChecks = field(default_factory=SetUpChecks)

    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        letters = dict.fromkeys(names, self._letter(request))
        found = self.exchanges.once(letters, partial(self.checks.check, request), len(letters))
        twins = self.exchanges.roster.duplicates()
        failed = found.failed | dict.fromkeys(twins, "more than one node gives that name")
        if failed:
            reasons = sorted(failed.items())
            raise FedtailError(
                " ".join(f"The site {name} cannot take part: {why}." for name, why in reasons)
            )
        return (found.good[name][0] for name in names)

    def call_off(self, names: Sequence[str], reason: str) -> None:
        """Tell the sites why the run will not start."""
        self.exchanges.once(dict.fromkeys(names, self._letter(Stop(reason))), lambda _: None, 0)

    def _letter(self, request: Request) -> Letter:
        subject = Subject(self.terms.run, 0, request.name)
        return Letter(subject, enclosed(request), self.terms.model_dump_json(), self.checks.form)


def agree_on_form(
    sites: SitesBeforeTraining, names: Sequence[str], network: Network
) -> tuple[Form, list[str]]:
    """Return the form that every site's samples will take, and notices."""
    replies = sites.total(Outline(), names, everyone=True).contributors
    outlines = {name: outline_in(reply) for name, reply in replies.items()}
    try:
        return form_of(outlines, sites.terms.config.data, network)
    except FedtailError as error:
        sites.call_off(names, str(error))
        raise


def form_of(outlines: Mapping[str, Any], options: Data, network: Network) -> tuple[Form, list[str]]:
    """Return the form that suits all these sites' outlines, and notices."""
    kinds = {name: _kind_of(outline) for name, outline in outlines.items()}
    if len(set(kinds.values())) > 1:
        holdings = listing(f"{name} has {kind}" for name, kind in kinds.items())
        raise FedtailError(f"The sites' data differs: {holdings}.")
    first = next(iter(outlines.values()))
    if isinstance(first, Form):
        return first, []
    if isinstance(first, Survey):
        reading = Reading(options, largest_side=largest_side(network))
        return common_form(outlines.values(), reading), []
    roles = filter(None, [options.label, options.group_column])
    check_mends(options.mends, [*roles, *(name for o in outlines.values() for name in o)], outlines)
    columns, notices = decide(outlines, options)
    finders = {name: Finder(profiles) for name, profiles in outlines.items()}
    for column in columns:
        lacking = [name for name, find in finders.items() if not find(column.name)]
        if lacking:
            raise FedtailError(
                f"The column {column.name!r} is missing at {listing(lacking)}. Add it there, empty "
                "if need be, or leave it out everywhere with data.ignore."
            )
    return Form("table", (len(columns),), columns, pixels=False), texts(notices)


def _kind_of(outline: SiteOutline) -> str:
    if isinstance(outline, Form):
        return f"{outline.kind}s of shape {outline.shape}"
    return "image files" if isinstance(outline, Survey) else "a table"


def agree_on_samples(
    exchanges: Exchanges,
    terms: Terms,
    names: Sequence[str],
    form: Form,
    network: Network,
    notices: Sequence[str],
) -> SetupRecord:
    """Return the classes, the counts and the preprocessing of samples in the agreed form."""
    channels = None if network.frozen else form.shape[-1 if form.kind == "image" else 0]
    checks = SetUpChecks(form, channels)
    sites = SitesBeforeTraining(exchanges, terms, checks)
    excluded = [name for name in names if name in left_out_of_scaling(terms.config)]
    taking_part = [name for name in names if name not in excluded]
    described = sites.total(Describe(), taking_part, everyone=True)
    others = sites.total(Describe(), excluded, everyone=True) if excluded else Total()
    replies = described.contributors | others.contributors
    _check_sizes(replies, exchanges.options.size_ratio)
    classes, counts, guessed = _class_counts([replies[name] for name in names], terms.config)
    if checks.channels is None or not described.samples:
        raise FedtailError("No site that takes part has any training samples.")
    if guessed:
        estimate = f"Class counts are estimated from held-out samples for {listing(guessed)}."
        notices = [*notices, estimate]
    notices = [*notices, *_minimum_notices(replies)]

    seen = form
    if network.frozen:
        columns = feature_columns(checks.channels)
        seen = Form("table", (checks.channels,), columns, form.white, pixels=False)
    held = {
        name: {
            split: int(counts[split][row].sum()) for split in _SPLITS if counts[split][row].any()
        }
        for row, name in enumerate(names)
    }
    counted = [reply.described.get(SUBGROUP_COUNTS, {}) for reply in replies.values()]
    record = SetupRecord(
        run=terms.run,
        form=form,
        preprocessing=fit_preprocessing(sites, described, seen, terms.config, network),
        classes=tuple(classes),
        counts=dict(zip(names, counts["training"].tolist(), strict=True)),
        held=held,
        totals=np.sum(list(counts.values()), axis=(0, 1)).tolist(),
        tested=counts["test"].sum(axis=0).tolist(),
        notices=list(notices),
        allowed=tuple(allowed_by_all(described, others)),
        subgroups=tuple(subgroupings(counted, terms.config.data)),
    )
    findings = check_data(described, record.census(), form.columns, terms.config.data)
    return record.model_copy(update={"notices": [*notices, *findings]})


def _check_sizes(replies: Mapping[str, Reply], ratio: float) -> None:
    sizes = {name: reply.samples for name, reply in replies.items()}
    site = oversized_site(sizes, ratio)
    if site is not None:
        raise FedtailError(
            f"The site {site} cannot take part: it counts {sizes[site]:,} training samples, over "
            f"{ratio:,g} times all the others together. If that is right, raise --size-ratio."
        )


def _minimum_notices(replies: Mapping[str, Reply]) -> list[str]:
    return [
        f"{name} leaves out classes and categories of under {reply.described[MIN_COUNT]} samples."
        for name, reply in replies.items()
        if MIN_COUNT in reply.described
    ]


def _class_counts(
    replies: Sequence[Reply], config: Config
) -> tuple[list[str], dict[str, Array], list[str]]:
    """Return all classes, each side's counts by site and class, and the sites that are guessed."""
    lists = [reply.described[CLASSES] for reply in replies]
    classes, positions = united(lists, bool(config.data.exact_names))
    if len(classes) < 2:
        raise FedtailError(
            f"The sites have only the class {classes[0]!r}. Training needs two or more."
        )
    shape = len(replies), len(classes)
    counts = {side: np.zeros(shape, np.int64) for side in ("training", *_SPLITS)}
    guessed = []
    for row, (reply, labels) in enumerate(zip(replies, positions, strict=True)):
        for side, told in (
            reply.shown[HELD_OUT_COUNTS] | reply.shown.get(CLASS_COUNTS, {})
        ).items():
            counts[side][row, labels] = told.numpy()
        if reply.samples and CLASS_COUNTS not in reply.shown:
            guessed.append(reply.client)
            evidence = (counts["validation"][row] + counts["test"][row]).astype(float)
            evidence[labels] += 0.5
            running = (evidence.cumsum() / evidence.sum() * reply.samples).round()
            counts["training"][row] = np.diff(running, prepend=0)
    return classes, counts, guessed
