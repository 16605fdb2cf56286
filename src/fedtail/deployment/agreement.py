"""Agreeing with real sites on the columns, the classes and the scaling."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from fedtail.agreement.counts import CLASS_COUNTS, HELD_OUT_COUNTS, ClassCounts, HeldOutCounts
from fedtail.agreement.data_check import check_data
from fedtail.agreement.declared import declared_scaling, form_in_training
from fedtail.agreement.description import Description, describe, mask_notices, noisy_class_counts
from fedtail.agreement.patients import PATIENT_TABLE, Patients, PatientSums, sample_size_of
from fedtail.agreement.scaling import fit_preprocessing
from fedtail.agreement.site_doubts import ask_after_scaling
from fedtail.config.declared import DeclaredSchema
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.schema import Config
from fedtail.data import declaring
from fedtail.data.dataset import Array, Form
from fedtail.data.described_classes import only_described
from fedtail.data.join import united
from fedtail.data.patients.rare_text import nameable_subgroups
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.read.tables.label_marks import check_listed
from fedtail.data.split.census import ALL_SITES
from fedtail.data.targets import Target, target_of
from fedtail.deployment import patient_counts
from fedtail.deployment.consent import set_up_disclosure
from fedtail.deployment.outliers import oversized_site
from fedtail.deployment.outline import (
    IDENTITY,
    Consents,
    Outline,
    form_of,
    has_several_labels,
    named_outlines,
    policy_in,
)
from fedtail.deployment.patient_counts import (
    CLASS_NAMES,
    SMALL_CLASSES,
    CountPatients,
    SmallClasses,
    SubgroupValues,
)
from fedtail.deployment.remote import Exchanges, SitesInSetUp
from fedtail.deployment.setup_record import SetupRecord
from fedtail.deployment.terms import Terms
from fedtail.deployment.wire import Ready
from fedtail.errors import FedtailError, listing
from fedtail.events import texts
from fedtail.models.network import Network
from fedtail.privacy.key_roster import KeyRoster, check_cohort
from fedtail.runs.disclosure import sent_to
from fedtail.runs.refusals import check_multi_label
from fedtail.scoring.sample_size import notices_of_too_few_cases
from fedtail.sums.federation import Federation
from fedtail.sums.masks import Masks
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.statistic import HELD_OUT, Item, names_under, under
from fedtail.sums.total import Total

_SIDES = ("training", *HELD_OUT)
_FOUND_GROUPS = (
    "Some sites have several samples of one patient, or copies of a record. Each site keeps those "
    "on one side of its split, and its log says what it found. If a patient may visit several "
    "sites under one id, name that column with --group-column, so that the sites all agree."
)
_PATIENTS_AT_SEVERAL_SITES = (
    "Sites cannot see each other's patients. One who is at several sites is in the training rows "
    "of the model that scores them, which flatters the held-out site's figures."
)
_GROUPS_UNDER_A_MINIMUM = (
    "Warning: sums over a few groups would fall below a site's `min_count`. So the test samples "
    "are kept apart by group, but a method's inner folds and the intervals go by single samples."
)


class Negotiation:
    """The exchanges with real sites before any fit. Every site must answer each one."""

    def __init__(self, exchanges: Exchanges, run: str, names: Sequence[str]) -> None:
        self._exchanges = exchanges
        self._run = run
        self._names = names
        #: What each site has said that it allows.
        self.policies: dict[str, Policy] = {}
        self._sent = {IDENTITY.name: IDENTITY.meaning}
        self._notices: list[str] = []

    def agree_on_form(self, config: Config, network: Network) -> Form:
        """Return the form that every site's samples will take."""
        terms = Terms(run=self._run, config=config)
        with self._asking(terms, None) as federation:
            consents, outlined = federation.totals([Consents(), Outline()], self._names)
            told = consents.by_site.items()
            self.policies = {name: policy_in(reply, Disclosure()) for name, reply in told}
            if has_several_labels(outlined):
                check_multi_label(config, terms.method())
            outlines = named_outlines(outlined, is_masked=federation.masks is not None)
            form, self._notices = form_of(outlines, config.data, network)
        return replace(form, multi_label=has_several_labels(outlined))

    def agree_on_samples(self, config: Config, network: Network, form: Form) -> SetupRecord:
        """Return the classes, the counts and the preprocessing of samples in the agreed form."""
        terms, is_masked = Terms(run=self._run, config=config), bool(config.privacy.secure)
        with self._asking(terms, form) as federation:
            refusing = self._refusing(SMALL_CLASSES)
            # A masked total is over all sites or none.
            small = SmallClasses(
                except_at=tuple(self._names) if is_masked and refusing else refusing
            )
            listed, beyond_one = federation.totals([CountPatients(), small], self._names)
            patients = names_under(CLASS_NAMES, listed.names)
            patients += names_under(SMALL_CLASSES, beyond_one.names)
            form, of_columns = patient_counts.without_identifying(form, patients)
            left_out, of_classes = patient_counts.small_classes(patients, config.data)
            class_lists = patient_counts.class_lists(listed, is_masked, left_out)
            target = _target_of(list(class_lists.values()), config, form.multi_label)
            if form.multi_label:
                check_listed(config.data, [*target.classes, *left_out])
        self._notices += texts([*of_columns, *of_classes])

        seen = form_in_training(form, network, config.data)
        terms = terms.model_copy(update={"left_out": tuple(left_out)})
        with self._asking(terms, form, seen) as federation:
            description = describe(
                federation,
                self._names,
                seen,
                target,
                config,
                compares_sites=True,
                hiding_classes=self._refusing(CLASS_COUNTS),
                more=[SubgroupValues()] if config.data.subgroups else [],
            )
            _check_sizes(description, self._exchanges.options.size_ratio)
            if is_masked:
                self._notices += mask_notices(description, target.classes, config, seen)
            tallies = self._tallies(description, target, class_lists, config)
            preprocessing = fit_preprocessing(federation, description, seen, config, network)
            described = self._describe_patients(federation, form, preprocessing, target, config)

        is_grouped = patient_counts.is_grouped(patients)
        only_in_test = patient_counts.only_held_out_are_grouped(listed, config.data)
        has_minimum = any(policy.min_count for policy in self.policies.values())
        self._add_notices(config, is_grouped, has_minimum)
        counted = description.totals.get(SubgroupValues, Total())
        record = SetupRecord(
            run=self._run,
            form=form,
            preprocessing=preprocessing,
            classes=tuple(target.classes),
            **_counts_of(tallies, target, description),
            notices=[],
            subgroups=tuple(
                nameable_subgroups([patient_counts.subgroup_values(counted)], config.data)
            ),
            left_out=tuple(left_out),
            grouped=is_grouped and not (has_minimum or only_in_test),
            groups_only_in_test=only_in_test,
            has_minimum=has_minimum,
            sent=self._sent,
            patients=described,
        )
        findings = check_data(description, record.census(), form, config.data)
        size = sample_size_of(form, preprocessing, record.census(), config)
        findings += notices_of_too_few_cases(size)
        return record.model_copy(update={"notices": [*self._notices, *texts(findings)]})

    def agree_privately(
        self, config: Config, network: Network, schema: DeclaredSchema
    ) -> SetupRecord:
        """Return a private run's record, which holds only the schema and the noisy class counts."""
        form, classes = declaring.form_of(schema), len(schema.classes)
        preprocessing = declared_scaling(schema, network)
        with self._asking(Terms(run=self._run, config=config), form) as federation:
            list(federation.transport.exchange([Ready()], self._names, everyone=True))
            counts = noisy_class_counts(federation, self._names, classes).tolist()
        return SetupRecord(
            run=self._run,
            form=form,
            preprocessing=preprocessing,
            classes=schema.classes,
            counts={ALL_SITES: counts},
            held={},
            totals=counts,
            tested=[0] * classes,
            notices=[],
            sizes=dict.fromkeys(self._names),
            sent=self._sent,
        )

    def allowed_by_all(self, disclosure: Disclosure) -> list[str]:
        """Return the optional items that every site allows."""
        optional = [item for item in disclosure.items.values() if item.optional]
        return [item.name for item in optional if not self._refusing(item)]

    def check_allowed(self, disclosure: Disclosure, method: str) -> None:
        """Refuse a run that needs more of this data than some site allows."""
        reasons = []
        for name, policy in self.policies.items():
            lacking = [item for item in disclosure.needed if item not in (policy.allow or ())]
            if lacking:
                reasons.append(
                    f"The site {name} cannot take part: {method} discloses more of such data than "
                    f"its owner approved: {listing(lacking, 30)}."
                )
        if reasons:
            advice = "If the plan came from a sample, make it again from one like the sites' data."
            raise FedtailError(" ".join([*reasons, advice]))

    def _refusing(self, item: Item) -> tuple[str, ...]:
        return tuple(name for name, policy in self.policies.items() if not policy.allows(item))

    @contextmanager
    def _asking(
        self, terms: Terms, form: Form | None, seen: Form | None = None
    ) -> Iterator[Federation]:
        """Yield the sites under these terms. They are told if their answers rule the run out."""
        disclosure = set_up_disclosure(terms.config, seen)
        sites = SitesInSetUp(self._exchanges, terms, disclosure, self._names, form)
        masks = None
        if terms.config.privacy.secure:
            masks = Masks(sites, key_roster(self._exchanges.options))
        allowed = self.allowed_by_all(disclosure)
        federation = Federation(sites, disclosure, allowed=allowed, masks=masks)
        try:
            yield federation
        except FedtailError as error:
            sites.call_off(str(error))
            raise
        self._sent |= sent_to(federation)

    def _describe_patients(
        self,
        federation: Federation,
        form: Form,
        scaling: Preprocessing,
        target: Target,
        config: Config,
    ) -> Patients | None:
        """Return the record of the patients if all sites allow it. Their doubts come with it."""
        statistic = PatientSums.of(form, scaling, target.classes, config, len(self._names))
        asked = [statistic] if federation.allows(PATIENT_TABLE) else []
        doubts, totals = ask_after_scaling(federation, self._names, scaling, asked)
        self._notices += texts(doubts)
        return statistic.from_total(totals[0], form.columns) if asked else None

    def _tallies(
        self,
        description: Description,
        target: Target,
        class_lists: Mapping[str, Sequence[str]],
        config: Config,
    ) -> dict[str, dict[str, Array]]:
        """Return each site's tally on each side, or under masks those of all sites together."""
        training, held_out = description.totals[ClassCounts], description.totals[HeldOutCounts]
        if description.is_masked:
            sums = under(CLASS_COUNTS, training.sums) | under(HELD_OUT_COUNTS, held_out.sums)
            return {ALL_SITES: {side: sums[side].long().numpy() for side in _SIDES}}
        tallies, guessed = {}, []
        shown = training.shown(CLASS_COUNTS)
        for name, by_side in held_out.shown(HELD_OUT_COUNTS).items():
            site_tallies = {side: tally.numpy() for side, tally in by_side.items()}
            tallies[name] = site_tallies
            size = description.sizes[name]
            if name in shown:
                site_tallies["training"] = shown[name]["training"].numpy()
                if target.samples(site_tallies["training"]) != size:
                    raise FedtailError(
                        f"The site {name} cannot take part: it counts {size:,} training samples, "
                        "and another number of samples in its classes."
                    )
                continue
            _, (_, labels) = united(
                [target.classes, class_lists[name]], bool(config.data.exact_names)
            )
            site_tallies["training"] = _guessed_tally(
                target, site_tallies["validation"] + site_tallies["test"], labels, size
            )
            guessed += [name] if size else []
        if guessed:
            self._notices.append(
                f"Class counts are estimated from held-out samples for {listing(guessed)}."
            )
        return tallies

    def _add_notices(self, config: Config, is_grouped: bool, has_minimum: bool) -> None:
        """Tell of the groups that sites have found, and of their minimum counts."""
        if is_grouped and config.data.group_column is None:
            self._notices.append(_FOUND_GROUPS)
        if config.data.leaves_sites_out:
            self._notices.append(_PATIENTS_AT_SEVERAL_SITES)
        for name, policy in self.policies.items():
            if policy.min_count:
                self._notices.append(
                    f"{name} leaves out classes and categories of under {policy.min_count} "
                    "samples. Where it would hold out fewer of a class, it trains on them, and "
                    "adds nothing to that class's scores."
                )
        if is_grouped and has_minimum:
            self._notices.append(_GROUPS_UNDER_A_MINIMUM)


def key_roster(options: ServerOptions) -> KeyRoster:
    """Return the roster of a secure run."""
    check_cohort(len(options.sites))
    roster = KeyRoster.parse(options.roster or "{}")
    if roster.keys.keys() != set(options.sites):
        raise FedtailError(
            "A secure run needs every site's signing key. Admit them with fedtail deploy admit."
        )
    return roster


def _target_of(class_lists: Sequence[Sequence[str]], config: Config, multi_label: bool) -> Target:
    """Return the classes of all sites, each in its commonest spelling, and the described ones."""
    classes, _ = united(class_lists, bool(config.data.exact_names))
    if len(classes) < 2:
        raise FedtailError(
            f"The sites have only the class {classes[0]!r}. Training needs two or more."
        )
    described = only_described(classes, config, multi_label)
    return target_of(united([classes, described], exact=True)[0], multi_label)


def _check_sizes(description: Description, ratio: float) -> None:
    sizes = description.sizes
    if not any(sizes[name] for name in description.scaled_by):
        raise FedtailError("No site that takes part has any training samples.")
    site = oversized_site(sizes, ratio)
    if site is not None:
        raise FedtailError(
            f"The site {site} cannot take part: it counts {sizes[site]:,} training samples, over "
            f"{ratio:,g} times all the others together. If that is right, raise --size-ratio."
        )


def _counts_of(
    tallies: Mapping[str, Mapping[str, Array]], target: Target, description: Description
) -> dict[str, Any]:
    """Return the fields of a `SetupRecord` that count samples."""
    counts = {
        name: by_side["training"].astype(np.int64).tolist() for name, by_side in tallies.items()
    }
    every = [tally for by_side in tallies.values() for tally in by_side.values()]
    return {
        "counts": counts,
        "held": {
            name: {
                side: int(target.samples(by_side[side])) for side in HELD_OUT if by_side[side].any()
            }
            for name, by_side in tallies.items()
        },
        "totals": np.sum(every, axis=0).astype(np.int64).tolist(),
        "tested": np.sum([by_side["test"] for by_side in tallies.values()], axis=0).tolist(),
        "sizes": description.sizes if description.is_masked else None,
    }


def _guessed_tally(target: Target, held_out: Array, classes: Array, samples: int) -> Array:
    """Return a tally of so many samples in the mix of a site's held-out ones, of these classes."""
    if not samples:
        return np.zeros_like(held_out)
    evidence = held_out.astype(float)
    evidence[classes] += 0.5
    if target.multi_label:
        evidence[classes + len(target)] += 0.5
        evidence[-1] += 1
        return np.asarray(np.floor(evidence / evidence[-1] * samples))
    running = (evidence.cumsum() / evidence.sum() * samples).round()
    return np.asarray(np.diff(running, prepend=0))
