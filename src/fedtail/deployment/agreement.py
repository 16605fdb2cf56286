"""Before round one: agreeing with the sites on the columns, the classes and the scaling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fedtail.config.declared import Schema
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.options import separated
from fedtail.config.schema import Config, Data
from fedtail.data import declaring
from fedtail.data.dataset import Array, Form
from fedtail.data.join import united
from fedtail.data.names import Finder, column_key, positions
from fedtail.data.patients.rare_text import nameable_subgroups
from fedtail.data.read.images.decode import Survey, common_form
from fedtail.data.read.reading import Reading, unlisted_mark
from fedtail.data.read.tables.columns import choose_columns, decide
from fedtail.data.read.tables.label_marks import check_listed
from fedtail.data.read.tables.mending import check_mends
from fedtail.data.split.census import ALL_SITES
from fedtail.data.targets import Target, target_of
from fedtail.deployment import patient_counts
from fedtail.deployment.outliers import oversized_site
from fedtail.deployment.pooled_outline import pooled_outlines
from fedtail.deployment.remote import Exchanges
from fedtail.deployment.set_up_checks import MixedOutline, SetUpChecks, SiteOutline, outline_in
from fedtail.deployment.setup_record import SetupRecord
from fedtail.deployment.terms import Terms
from fedtail.deployment.wire import (
    FIRST_GREETING,
    MULTI_LABEL,
    CountPatients,
    Letter,
    Outline,
    Ready,
    Stop,
    Subject,
    enclosed,
)
from fedtail.errors import FedtailError, listing
from fedtail.events import texts
from fedtail.federation.messages import (
    CLASS_COUNTS,
    CLASS_COUNTS_BY_SITE,
    HELD_OUT_COUNTS,
    SUBGROUP_COUNTS,
    Describe,
    Reply,
    Request,
)
from fedtail.federation.protected.masked import Greet, unwrapped
from fedtail.federation.protected.pooled_description import describe_securely
from fedtail.federation.protected.secure_clients import SecureClients, SlotsFor, scatter_slots
from fedtail.federation.set_up import CLASSES, MIN_COUNT, allowed_by_all
from fedtail.federation.totals import Clients, Total
from fedtail.models.network import Network
from fedtail.privacy.key_roster import KeyRoster, check_cohort
from fedtail.privacy.name_tables import NameCounts
from fedtail.runs.shared_inputs import largest_side
from fedtail.runs.start.data_check import check_data
from fedtail.runs.start.protected_start import (
    declared_scaling,
    form_in_training,
    headcount_slots,
    noisy_counts,
)
from fedtail.runs.start.server_setup import (
    check_multi_label,
    fit_preprocessing,
)

_SPLITS = ("validation", "test")
_FOUND_GROUPS = (
    "Some sites have several samples of one patient, or copies of a record. Each site keeps those "
    "on one side of its split, and its log says what it found. If a patient may visit several "
    "sites under one id, name that column with --group-column, so that the sites all agree."
)
_GROUPS_UNDER_A_MINIMUM = (
    "Warning: sums over a few groups would fall below a site's `min_count`. So the test samples "
    "are kept apart by group, but a method's inner folds and the intervals go by single samples."
)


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

    def secured(self, slots_for: SlotsFor = scatter_slots) -> SecureClients:
        """Return the sites under masks, in a session of their own."""
        return SecureClients(self, key_roster(self.exchanges.options), slots_for)

    def call_off(self, names: Sequence[str], reason: str) -> None:
        """Tell the sites why the run will not start."""
        self.exchanges.once(dict.fromkeys(names, self._letter(Stop(reason))), lambda _: None, 0)

    def _letter(self, request: Request) -> Letter:
        name = FIRST_GREETING if isinstance(request, Greet) else unwrapped(request).name
        subject = Subject(self.terms.run, 0, name)
        return Letter(subject, enclosed(request), self.terms.model_dump_json(), self.checks.form)


def agree_on_form(
    sites: SitesBeforeTraining, names: Sequence[str], network: Network
) -> tuple[Form, list[str]]:
    """Return the form that every site's samples will take, and notices."""
    if sites.terms.config.privacy.secure:
        outlines, multi_label = pooled_outlines(sites.secured())
    else:
        replies = sites.total(Outline(), names, everyone=True).contributors
        outlines = {name: outline_in(reply) for name, reply in replies.items()}
        multi_label = any(MULTI_LABEL in reply.described for reply in replies.values())
    try:
        if multi_label:
            check_multi_label(sites.terms.config, sites.terms.method())
        form, notices = form_of(outlines, sites.terms.config.data, network)
    except FedtailError as error:
        sites.call_off(names, str(error))
        raise
    return replace(form, multi_label=multi_label), notices


def form_of(outlines: Mapping[str, Any], options: Data, network: Network) -> tuple[Form, list[str]]:
    """Return the form that suits all these sites' outlines, and notices."""
    kinds = {name: _kind_of(outline) for name, outline in outlines.items()}
    if len(set(kinds.values())) > 1:
        holdings = listing(f"{name} has {kind}" for name, kind in kinds.items())
        raise FedtailError(f"The sites' data differs: {holdings}.")
    first = next(iter(outlines.values()))
    if isinstance(first, Form):
        return first, []
    reading = Reading(options, largest_side=largest_side(network))
    if isinstance(first, Survey):
        return common_form(outlines.values(), reading), []
    if not isinstance(first, MixedOutline):
        return _table_form(outlines, options)
    image = common_form([outline.images for outline in outlines.values()], reading)
    tables = {name: outline.columns for name, outline in outlines.items()}
    if not (options.text or choose_columns(tables, options)[0]):
        return image, []
    form, notices = _table_form(tables, options)
    return replace(form, image=image, image_column=first.image_column, white=image.white), notices


def _table_form(outlines: Mapping[str, Any], options: Data) -> tuple[Form, list[str]]:
    """Return the form of tables with these profiles of their columns, and notices."""
    free_text = sorted(separated(options.text or (), lambda _: False), key=column_key)
    roles = filter(None, [options.label, options.named_group, *free_text])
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
    return Form("table", (len(columns),), columns, pixels=False, texts=tuple(free_text)), texts(
        notices
    )


def _kind_of(outline: SiteOutline) -> str:
    if isinstance(outline, Form):
        return f"{outline.kind}s of shape {outline.shape}"
    if isinstance(outline, MixedOutline):
        return "a table with images"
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
    config = terms.config
    asked = SitesBeforeTraining(exchanges, terms, SetUpChecks(form))
    patients = _count_patients(asked, names)
    form, of_columns = patient_counts.without_identifying(form, patients)
    try:
        left_out, of_classes = patient_counts.small_classes(patients, config.data)
    except FedtailError as error:
        asked.call_off(names, str(error))
        raise
    terms = terms.model_copy(update={"left_out": tuple(left_out)})
    notices = [*notices, *texts([*of_columns, *of_classes])]
    is_grouped = patient_counts.is_grouped(patients)
    if is_grouped and config.data.group_column is None:
        notices.append(_FOUND_GROUPS)

    seen = form_in_training(form, network, config.data)
    sites = SitesBeforeTraining(exchanges, terms, SetUpChecks(form, seen.channels))
    clients: Clients = sites
    others = Total()
    if config.privacy.secure:
        clients = sites.secured()
        pooled = describe_securely(clients, seen, config)
        described, by_site = pooled.total, pooled.sites
        notices = [*notices, *pooled.notices]
        replies = described.contributors
    else:
        excluded = [name for name in names if name in config.exclude.clients]
        taking_part = [name for name in names if name not in excluded]
        described = sites.total(Describe(), taking_part, everyone=True)
        if excluded:
            others = sites.total(Describe(), excluded, everyone=True)
        by_site = described.contributors | others.contributors
        replies = {name: by_site[name] for name in names}
    _check_sizes(by_site, exchanges.options.size_ratio)
    target, counts, guessed = _tallies(list(replies.values()), config, form.multi_label)
    if form.multi_label:
        check_listed(config.data, [*target.classes, *left_out])
    if not described.samples:
        raise FedtailError("No site that takes part has any training samples.")
    if guessed:
        estimate = f"Class counts are estimated from held-out samples for {listing(guessed)}."
        notices = [*notices, estimate]
    notices = [*notices, *_minimum_notices(by_site)]
    has_minimum = any(MIN_COUNT in reply.described for reply in by_site.values())
    if is_grouped and has_minimum and config.data.named_group is None:
        notices.append(_GROUPS_UNDER_A_MINIMUM)

    held = {
        name: {
            split: int(target.samples(counts[split][row]))
            for split in _SPLITS
            if counts[split][row].any()
        }
        for row, name in enumerate(replies)
    }
    counted = [reply.described.get(SUBGROUP_COUNTS, {}) for reply in replies.values()]
    record = SetupRecord(
        run=terms.run,
        form=form,
        preprocessing=fit_preprocessing(clients, described, seen, config, network),
        classes=tuple(target.classes),
        counts=dict(zip(replies, counts["training"].tolist(), strict=True)),
        held=held,
        totals=np.sum(list(counts.values()), axis=(0, 1)).tolist(),
        tested=counts["test"].sum(axis=0).tolist(),
        notices=list(notices),
        allowed=tuple(allowed_by_all(described, others)),
        subgroups=tuple(nameable_subgroups(counted, config.data)),
        left_out=terms.left_out,
        grouped=is_grouped and not has_minimum,
        has_minimum=has_minimum,
    )
    if config.privacy.secure:
        record = _with_sites(record, {name: by_site[name] for name in names})
    findings = check_data(described, record.census(), form, config.data)
    return record.model_copy(update={"notices": [*notices, *texts(findings)]})


def _count_patients(sites: SitesBeforeTraining, names: Sequence[str]) -> NameCounts:
    """Return the total of the sites' replies to `CountPatients`."""
    request = CountPatients()
    if not sites.terms.config.privacy.secure:
        return patient_counts.summed(sites.replies(request, names, everyone=True))
    clients = sites.secured()
    _, table = clients.survey(request)
    return clients.counted(request, [], table)[1]


def _with_sites(record: SetupRecord, clear: Mapping[str, Reply]) -> SetupRecord:
    """Return a secure run's record with the sites' sizes, and class counts if all show them."""
    sizes = {name: reply.samples for name, reply in clear.items()}
    all_show = all(CLASS_COUNTS_BY_SITE in reply.described for reply in clear.values())
    if record.form.multi_label or not all_show:
        return record.model_copy(update={"sizes": sizes})
    counts = {}
    for name, reply in clear.items():
        told = reply.described[CLASS_COUNTS_BY_SITE]
        labels = positions(told, record.classes)
        by_class = np.bincount(labels, list(told.values()), len(record.classes))
        counts[name] = by_class.astype(int).tolist()
    return record.model_copy(update={"sizes": sizes, "counts": counts})


def agree_privately(
    exchanges: Exchanges, terms: Terms, names: Sequence[str], schema: Schema, network: Network
) -> SetupRecord:
    """Return a private run's record, which holds only the schema and the noisy class counts."""
    form, classes = declaring.form_of(schema), len(schema.classes)
    preprocessing = declared_scaling(schema, network)
    sites = SitesBeforeTraining(exchanges, terms, SetUpChecks(form, classes=classes))
    sites.total(Ready(), names, everyone=True)
    is_secure = terms.config.privacy.secure
    clients = sites.secured(partial(headcount_slots, classes)) if is_secure else sites
    counts = noisy_counts(clients, names).tolist()
    return SetupRecord(
        run=terms.run,
        form=form,
        preprocessing=preprocessing,
        classes=schema.classes,
        counts={ALL_SITES: counts},
        held={},
        totals=counts,
        tested=[0] * classes,
        notices=[],
        sizes=dict.fromkeys(names),
    )


def key_roster(options: ServerOptions) -> KeyRoster:
    """Return the roster of a secure run."""
    check_cohort(len(options.sites))
    roster = KeyRoster.parse(options.roster or "{}")
    if roster.keys.keys() != set(options.sites):
        raise FedtailError(
            "A secure run needs every site's signing key. Admit them with fedtail deploy admit."
        )
    return roster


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


def _tallies(
    replies: Sequence[Reply], config: Config, multi_label: bool
) -> tuple[Target, dict[str, Array], list[str]]:
    """Return the target, each side's tallies by site, and the sites whose tally is guessed."""
    lists = [reply.described[CLASSES] for reply in replies]
    classes, places = united(lists, bool(config.data.exact_names))
    if len(classes) < 2:
        raise FedtailError(
            f"The sites have only the class {classes[0]!r}. Training needs two or more."
        )
    target = target_of(classes, multi_label)
    shape = len(replies), target.tally_size
    counts = {side: np.zeros(shape, np.int64) for side in ("training", *_SPLITS)}
    guessed = []
    for row, (reply, labels) in enumerate(zip(replies, places, strict=True)):
        for side, told in (
            reply.shown[HELD_OUT_COUNTS] | reply.shown.get(CLASS_COUNTS, {})
        ).items():
            counts[side][row] = target.placed(told.numpy(), labels, unlisted_mark(config.data))
        if reply.samples and CLASS_COUNTS not in reply.shown:
            guessed.append(reply.client)
            held_out = counts["validation"][row] + counts["test"][row]
            counts["training"][row] = _guessed_tally(target, held_out, labels, reply.samples)
    return target, counts, guessed


def _guessed_tally(target: Target, held_out: Array, classes: Array, samples: int) -> Array:
    """Return a tally of so many samples in the mix of a site's held-out ones, of these classes."""
    evidence = held_out.astype(float)
    evidence[classes] += 0.5
    if target.multi_label:
        evidence[classes + len(target)] += 0.5
        evidence[-1] += 1
        return np.asarray(np.floor(evidence / evidence[-1] * samples))
    running = (evidence.cumsum() / evidence.sum() * samples).round()
    return np.asarray(np.diff(running, prepend=0))
