"""What a deployment asks its sites to allow. The list follows from what the statistics declare."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from fedtail.agreement.counts import CLASS_COUNTS
from fedtail.agreement.description import description_disclosure
from fedtail.config.schema import Config
from fedtail.data.dataset import Dataset, Form
from fedtail.data.preprocessing import Preprocessing, moments_of
from fedtail.deployment.outline import IDENTITY, Consents, Outline
from fedtail.deployment.patient_counts import CountPatients, SmallClasses, SubgroupValues
from fedtail.deployment.terms import outside_code
from fedtail.methods.method import Method
from fedtail.models.network import Network
from fedtail.runs.disclosure import run_disclosure, session_disclosure
from fedtail.runs.setup import schema_for
from fedtail.runs.shared_inputs import with_patients
from fedtail.sums.examples import example_schema, example_schemas
from fedtail.sums.policy import Disclosure
from fedtail.sums.schema import Schema


def set_up_disclosure(config: Config, form: Form | None) -> Disclosure:
    """Return what sites tell before any fit, given the form of their samples in training.

    With no form, it is what they may tell of any kind of data.
    """
    forms = [form] if form else [schema.preprocessing.form for schema in example_schemas()]
    disclosure = _all_of(description_disclosure(config, each) for each in forms)
    if config.privacy.epsilon is None:
        subgroups = [SubgroupValues] if config.data.subgroups else []
        first = Disclosure.of([Consents, Outline, CountPatients, SmallClasses, *subgroups])
        disclosure = first | disclosure
    return Disclosure(items={IDENTITY.name: IDENTITY}) | disclosure | session_disclosure(config)


def whole_disclosure(config: Config, method: Method, schema: Schema) -> Disclosure:
    """Return all that a deployment asks for, on data with this schema."""
    set_up = set_up_disclosure(config, schema.preprocessing.form)
    return set_up | run_disclosure(config, method, schema)


def possible_schemas(config: Config, method: Method) -> list[Schema]:
    """Return an invented schema for each kind of data that the options leave open."""
    data = config.data
    kinds = ["table", "image", "signal"]
    if data.text:
        kinds = ["joined"]
    elif config.model.frozen:
        kinds = ["features", "joined"] if data.label else ["features"]
    elif data.label is not None or method.private:
        kinds = ["table"]
    names_one_column = data.label is not None and not set(data.label) & set("*?,")
    may_have_several = data.label_separator is not None or not names_one_column
    return list(example_schemas(kinds, may_have_several and not method.single_label_parts))


def schema_of_sample(sample: Dataset, config: Config, network: Network) -> Schema:
    """Return a schema like the one that sites with this data will agree on. Nothing is encoded."""
    sample = with_patients(sample, config)
    form, grouped = sample.form, sample.groups is not None
    if form.kind == "table" and not form.needs_encoding:
        rows = np.arange(len(sample.labels))
        scaling = Preprocessing.fit(form, moments_of(sample, rows))
        return schema_for(
            config, network, form, scaling, sample.target, {"": len(rows)}, None, grouped
        )
    kind: str = "features" if network.frozen else form.kind
    if form.needs_encoding:
        is_one_block = not form.columns and len(form.texts) + (form.image is not None) == 1
        kind = "features" if is_one_block else "joined"
    example = example_schema(kind, form.multi_label)
    inputs = replace(example.inputs, grouped=grouped)
    return replace(example, inputs=inputs, target=sample.target, sizes={"": len(sample.labels)})


def needed_whatever_the_data(config: Config, method: Method) -> list[str]:
    """Return the items that a site must allow for a method on any kind of data."""
    examples = example_schemas(multi_label=not method.single_label_parts and not method.private)
    # Few rows, each of another patient, need the least.
    schemas = [
        replace(each, inputs=replace(each.inputs, grouped=False), sizes={"site": 1})
        for each in examples
    ]
    first, *others = (whole_disclosure(config, method, schema).needed for schema in schemas)
    return [name for name in first if all(name in needed for needed in others)]


def consent_for(config: Config, method: Method, schemas: Sequence[Schema]) -> dict[str, Any]:
    """Return the entries of a site that agrees to all this run can use, and to no less privacy.

    Its `allow` entry has each item with the comment that the site's file gives it.
    """
    items = _all_of(whole_disclosure(config, method, schema) for schema in schemas).items.values()
    allow = {
        item.name: f"{'Optional' if item.optional else 'Needed'}: {item.meaning}."
        for item in items
        # A method that does without class counts is often chosen for that very reason.
        if not (item.name == CLASS_COUNTS.name and item.optional)
    }
    entries: dict[str, Any] = {"allow": allow, "code": outside_code(config)}
    if method.secure:
        entries["secure"] = True
    if method.private:
        entries["epsilon_limit"] = config.privacy.epsilon
        entries["delta"] = config.privacy.delta_in_force
    if method.private and config.data.named_group is not None:
        entries["group_column"] = config.data.named_group
    return entries


def _all_of(disclosures: Iterable[Disclosure]) -> Disclosure:
    return reduce(or_, disclosures)
