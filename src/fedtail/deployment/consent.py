"""Making a run's plan. Its list of items follows from what the statistics declare."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from importlib.metadata import version
from operator import or_
from typing import Any

import numpy as np

from fedtail.agreement.counts import CLASS_COUNTS
from fedtail.agreement.description import description_disclosure
from fedtail.agreement.patients import PATIENT_TABLE, PatientSums, describes_patients
from fedtail.config.deployment_options import ServerOptions
from fedtail.config.schema import Config
from fedtail.data.dataset import Dataset, Form
from fedtail.data.preprocessing import Preprocessing, moments_of
from fedtail.deployment.outline import IDENTITY, Consents, Outline
from fedtail.deployment.patient_counts import CountPatients, SmallClasses, SubgroupValues
from fedtail.deployment.plan import Plan, PlannedItem
from fedtail.deployment.spec import DeploymentSpec
from fedtail.deployment.terms import outside_code
from fedtail.errors import FedtailError
from fedtail.methods.method import Method
from fedtail.models.joined_features import pretrained_digests
from fedtail.models.network import Network
from fedtail.privacy.key_roster import KeyRoster
from fedtail.runs.disclosure import run_disclosure, session_disclosure
from fedtail.runs.setup import schema_for
from fedtail.runs.shared_inputs import with_patients
from fedtail.site_models import TRAINING_RISK_SUMS
from fedtail.sums.examples import example_schema, example_schemas
from fedtail.sums.policy import Disclosure
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Item, Level

_KINDS = {"table": "tables", "image": "images", "signal": "signals", "features": "encoded features"}
#: Numbers of training rows below and above any at which a method changes what it asks.
_FEW_ROWS, _MANY_ROWS = 1, 10_000_000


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
    if describes_patients(config):
        disclosure |= Disclosure.of([PatientSums])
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
    elif method.private:
        kinds = ["table"]
    names_one_column = data.label is not None and not set(data.label) & set("*?,")
    may_have_several = data.label_separator is not None or not names_one_column
    several = may_have_several and not method.single_label_parts and not method.private
    return list(example_schemas(kinds, several))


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
    if kind == "image":
        # What `direct` asks of images depends on their size and colours.
        height, width, channels = form.shape
        inputs = replace(inputs, shape=(channels, height, width))
    return replace(example, inputs=inputs, target=sample.target, sizes={"": len(sample.labels)})


def at_both_extremes(schemas: Iterable[Schema]) -> list[Schema]:
    """Return each schema with few rows, each of another patient, and with many that repeat."""
    return [
        replace(schema, inputs=replace(schema.inputs, grouped=repeats), sizes={"site": rows})
        for schema in schemas
        for repeats, rows in ((False, _FEW_ROWS), (True, _MANY_ROWS))
    ]


def needed_whatever_the_data(config: Config, method: Method) -> list[str]:
    """Return the items that a site must allow for a method on any kind of data."""
    several = not method.single_label_parts and not method.private
    schemas = at_both_extremes(example_schemas(multi_label=several))
    first, *others = (whole_disclosure(config, method, schema).needed for schema in schemas)
    return [name for name in first if all(name in needed for needed in others)]


def planned_item(item: Item) -> PlannedItem:
    """Return an item as a plan describes it."""
    is_clear = item.level is Level.CLEAR
    return PlannedItem(name=item.name, meaning=item.meaning, size=item.size, is_clear=is_clear)


def make_plan(
    spec: DeploymentSpec,
    schemas: Sequence[Schema] = (),
    columns: Sequence[str] | None = None,
    asks_class_counts: bool = False,
) -> Plan:
    """Return a run's plan without its sites, for data with one of these schemas or else for any.

    A method that does without class counts is often chosen for that very reason. So the plan lists
    them only if the method needs them, or `asks_class_counts` is set. The same goes for the table
    of patients and the training risk sums, which count each class too.
    """
    method, (config, network) = spec.point.method, spec.configured()
    schemas = schemas or at_both_extremes(possible_schemas(config, method))
    items: dict[str, Item] = {}
    sent_for: dict[str, list[Schema]] = defaultdict(list)
    for schema in schemas:
        disclosure = whole_disclosure(config, method, schema)
        hides_classes = CLASS_COUNTS.name in disclosure.optional and not asks_class_counts
        by_class = CLASS_COUNTS.name, PATIENT_TABLE.name, TRAINING_RISK_SUMS.name
        left_out = by_class if hides_classes else ()
        for item in disclosure.items.values():
            if item.name not in left_out:
                items[item.name] = item
                sent_for[item.name].append(schema)
    return Plan(
        version=version("fedtail"),
        configs=_configs_of(spec),
        columns=None if columns is None else tuple(columns),
        items=tuple(
            planned_item(item).model_copy(update={"only_for": _condition(sent_for[name], schemas)})
            for name, item in items.items()
        ),
        code=tuple(outside_code(config)),
        pretrained=pretrained_digests(config.data, network, method.teacher),
    )


def current_plan(spec: DeploymentSpec, options: ServerOptions) -> Plan:
    """Return the plan that a server offers. It is made anew if the options or fedtail changed."""
    plan = None if options.plan is None else Plan.parse(options.plan)
    if plan is None:
        plan = make_plan(spec)
    elif plan.version != version("fedtail") or not all(map(plan.covers, _configs_of(spec))):
        plan = make_plan(spec, columns=plan.columns)
    return plan.with_sites(options.sites, KeyRoster.parse(options.roster or "{}").keys)


def site_entries(plan: Plan) -> dict[str, Any]:
    """Return the entries of a site's file that let it take part, with no less privacy."""
    config = plan.config
    entries: dict[str, Any] = {"secure": True, "code": list(plan.code)}
    if config.privacy.epsilon is not None:
        entries["epsilon_limit"] = config.privacy.epsilon
        entries["delta"] = config.privacy.delta_in_force
        if config.data.named_group is not None:
            entries["group_column"] = config.data.named_group
    return entries


def _configs_of(spec: DeploymentSpec) -> tuple[Config, ...]:
    """Return the run's options for each kind of data, without repeats and with a table's last."""
    configs = [spec.configured("table")[0]]
    for kind in ("image", "signal"):
        # Options such as a perceptron's widths do not suit the usual network for this kind.
        with suppress(FedtailError):
            config, _ = spec.configured(kind)
            if config not in configs:
                configs.insert(0, config)
    return tuple(configs)


def _condition(sent_for: Sequence[Schema], possible: Sequence[Schema]) -> str:
    """Return in words what sets the data for which an item is sent apart from other data."""
    conditions = []
    for describe in (_kind_of_data, _kind_of_labels, _kind_of_rows):
        words = list(dict.fromkeys(map(describe, sent_for)))
        if len(words) < len(set(map(describe, possible))):
            conditions.append(" or ".join(words))
    return ", with ".join(conditions)


def _kind_of_data(schema: Schema) -> str:
    return _KINDS[schema.inputs.kind]


def _kind_of_labels(schema: Schema) -> str:
    return "several labels" if schema.target.multi_label else "one label"


def _kind_of_rows(schema: Schema) -> str:
    return "repeated patients or many rows" if schema.inputs.grouped else "few rows"


def _all_of(disclosures: Iterable[Disclosure]) -> Disclosure:
    return reduce(or_, disclosures)
