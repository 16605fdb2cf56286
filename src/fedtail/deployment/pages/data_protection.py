"""The page for a data-protection officer: a run's plan, and after the run what was really sent.

`deploy pin` shows a site's owner the same words. This imports no torch.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedtail import files
from fedtail.config.declared import DeclaredColumn, read_schema
from fedtail.config.mends import FORMS
from fedtail.config.schema import Config
from fedtail.deployment.plan import Plan, PlannedItem
from fedtail.errors import listing
from fedtail.report.document import Document, Item, Section
from fedtail.report.formats.html import page_without_figures
from fedtail.report.tables.table import Table, byte_size, count

PAGE = "data_protection.html"
#: The options that the page explains in sentences of their own, or that say nothing of the data.
_EXPLAINED = {"source", "label", "text", "text_model", "group_column", "subgroups", "folds"}
_REHEARSAL = "This is a rehearsal: one machine holds all the rows, and plays every site."
_RULES = (
    "A category is named only if five patients at one site have it. Columns of names, addresses, "
    "contacts and ids are left out. Numbers are scaled by their means and deviations over all "
    "sites."
)
_MASKS = (
    "Each site masks its numbers, and the masks cancel only in the sum over all {sites} sites. So "
    "the server learns totals, and no site's share of them. The exceptions are listed first."
)
_NO_MASKS = (
    "There are no masks, so the server sees each site's own sums. For a class that few of a site's "
    "patients have, those can give these patients' values exactly."
)
_NO_MASKS_WITH_NOISE = "There are no masks, so the server sees each site's own sums, with noise."
_RECEIVED = (
    "Each site receives the other sites' names and numbers of training samples, the names of the "
    "classes and categories, the scaling, and the model while it is fitted. At the end it gets the "
    "model, and writes a report of that model's scores on its own rows. The report stays there."
)
_RECEIVED_TO_SCORE = (
    "Each site receives the models' files, and the total number of scored rows in each class. With "
    "two models, it also gets the total of each one's score histograms. It writes a report of the "
    "scores on its own rows, which stays there."
)
_REPEATED = (
    "The operator can repeat this evaluation for as long as the plan is approved. The difference "
    "between two evaluations describes the rows that were added between them."
)
_STORED_SCORES = (
    "The server keeps the scores and the logs. Each site keeps its rows, the models, their "
    "predictions, and sent.csv, which lists every item that left it. To withdraw, a site stops "
    "fedtail and empties “plan” in its file."
)
_TOTALS_OF_ONE = (
    "A total can still describe one patient, such as a count of one in a histogram or deep in a "
    "tree. Without differential privacy, no model is proof against inference about its patients."
)
_TRUST = (
    "The masks trust the server to follow the protocol. Sites that collude with it learn the total "
    "over the others. Two runs whose sites differ reveal those sites' sums by subtraction."
)
_NO_REVIEW = "No cryptographer has reviewed the protocol."
_STORED = (
    "The server keeps the model, its scores and the logs. Each site keeps its rows, its split, its "
    "predictions, keyed hashes of its rows, any offsets that fit the model to its own patients, "
    "and sent.csv, which lists every item that left it."
)
_WITHDRAWAL = (
    "To withdraw, a site stops fedtail, empties “plan” in its file, and asks the operator to "
    "revoke it. The operator is then told which models hold its data. Only training again takes "
    "its data out of a model."
)


@dataclass(frozen=True)
class Sent:
    """What really left in a finished run, from one site or from all of them."""

    #: Who sent it: a site's name, or "the sites".
    sender: str
    #: The day on which the run ended.
    date: str
    #: The name of each item.
    items: Sequence[str]
    bytes_up: int
    bytes_down: int


def write_page(folder: Path, document: Document) -> Path:
    """Write the page into a folder, and return its path."""
    files.make_folder(folder)
    files.write(folder / PAGE, page_without_figures(document))
    return folder / PAGE


def planned_document(plan: Plan, own_columns: Sequence[str] | None = None) -> Document:
    """Return the page before a run. At a site, `own_columns` are those that its file offers."""
    leaving = Section("What may leave a site", [_level(plan), *_item_tables(plan, plan.items)])
    finding = f"{_purpose(plan, has_ended=False)} {_in_short(plan)}"
    return _document("Data protection: the plan", finding, plan, leaving, own_columns)


def record_document(plan: Plan, sent: Sent, columns: Sequence[str] | None) -> Document:
    """Return the page after a run, given the columns that its model has."""
    planned = {item.name: item for item in plan.items}
    unplanned = [name for name in sent.items if name not in planned]
    unsent = [name for name in planned if name not in sent.items]
    items = [
        planned[name].model_copy(update={"only_for": ""}) for name in sent.items if name in planned
    ]
    traffic = (
        f"In all, {byte_size(sent.bytes_up)} left {sent.sender}, and "
        f"{byte_size(sent.bytes_down)} came from the server."
    )
    passages: list[Item] = [_level(plan), traffic, *_item_tables(plan, items)]
    if unsent:
        passages.append(f"In the plan, but never sent: {_all_of(unsent)}.")
    outcome = "Nothing left that the plan does not list."
    if unplanned:
        outcome = f"These left too, and the plan does not list them: {_all_of(unplanned)}."
    finding = f"{_purpose(plan, has_ended=True)} The run ended on {sent.date}. {_in_short(plan)}"
    leaving = Section(f"What left {sent.sender}", passages)
    plan_with_columns = plan if columns is None else plan.model_copy(update={"columns": columns})
    title = "Data protection: what was sent"
    return _document(title, f"{finding} {outcome}", plan_with_columns, leaving, None, plan.digest)


def _document(
    title: str,
    finding: str,
    plan: Plan,
    leaving: Section,
    own_columns: Sequence[str] | None,
    digest: str | None = None,
) -> Document:
    sections = [
        Section("The data", _data_items(plan, own_columns)),
        Section("The method", _method_items(plan)),
        leaving,
        Section("What a site receives", [_RECEIVED]),
        Section("What this does not protect", _limits(plan)),
        Section("Storage and withdrawal", [_STORED, _WITHDRAWAL]),
    ]
    if plan.models:
        sections = [
            Section("The models", _model_items(plan)),
            leaving,
            Section("What a site receives", [_RECEIVED_TO_SCORE]),
            Section("What this does not protect", [_REPEATED, *_limits(plan)]),
            Section("Storage and withdrawal", [_STORED_SCORES]),
        ]
    identity = f"The plan's hash is {digest or plan.digest}."
    if plan.lacking_keys:
        identity = (
            f"This is a draft. It gets its hash with the keys of {_all_of(plan.lacking_keys)}."
        )
    if plan.config.data.rehearsed is not None:
        finding = f"{_REHEARSAL} {finding}"
    return Document(title, finding, identity, sections)


def _purpose(plan: Plan, has_ended: bool) -> str:
    label = plan.config.data.label
    target = "each sample's class" if label is None else f"“{label}”"
    sites = f"The sites {_all_of(plan.sites)}"
    if not plan.models:
        return (
            f"{sites} {'trained' if has_ended else 'would train'} one model that predicts {target}."
        )
    verb, models = (
        "scored" if has_ended else "would score",
        count(len(plan.models), "finished model"),
    )
    return f"{sites} {verb} {models} of {target} on their own rows, with no training."


def _model_items(plan: Plan) -> list[Item]:
    """Return each model of an evaluation, and how rows are read for it."""
    items: list[Item] = []
    for number, model in enumerate(plan.models, start=1):
        text = (
            f"Model {number} is the file with the SHA-256 {model.digest}. Its method is "
            f"{model.method}, and its classes are {_all_of(model.classes)}."
        )
        if model.columns:
            text += f" Its inputs are these columns, and no others: {_all_of(model.columns)}."
        if model.group_column is not None:
            text += (
                f" Rows that share “{model.group_column}” count as one patient's, unless a site's "
                "“columns” list leaves that out."
            )
        if model.corrections:
            text += f" It makes these corrections: {_all_of(model.corrections)}."
        if model.code:
            text += f" A site must list this under “code”, and load it: {_all_of(model.code)}."
        items.append(text)
    items.append(
        "A model's file holds numbers and names, and no code. A site leaves out the rows that it "
        "knows to have trained a model, with all other rows of those patients."
    )
    group = plan.config.data.named_group
    if group is not None:
        items.append(f"Rows that share “{group}” are one patient's.")
    return [*items, _options_table(plan.config)]


def _in_short(plan: Plan) -> str:
    learned = "totals over all sites" if plan.is_masked else "each site's own sums"
    text = f"Rows stay at their sites, and the server learns {learned}"
    if plan.config.privacy.epsilon is None:
        return f"{text}."
    return f"{text}, with the noise of differential privacy."


def _level(plan: Plan) -> str:
    if plan.is_masked:
        return f"Level of disclosure: totals. {_MASKS.format(sites=len(plan.sites))}"
    is_private = plan.config.privacy.epsilon is not None
    return f"Level of disclosure: by site. {_NO_MASKS_WITH_NOISE if is_private else _NO_MASKS}"


def _data_items(plan: Plan, own_columns: Sequence[str] | None) -> list[Item]:
    """Return which columns the run uses, and by which rules."""
    data, declared = plan.config.data, plan.config.privacy.declared
    items: list[Item] = []
    if declared is not None:
        schema = read_schema(declared)
        items.append(f"The classes are declared: {_all_of(schema.classes)}.")
        rows = [[name, _declared(column)] for name, column in schema.columns.items()]
        items.append(Table("columns", "Declared columns", ["Column", "Values"], rows, names=2))
    else:
        items += [_columns_sentence(plan, own_columns), _RULES, _small_classes(plan.config)]
    if data.text:
        items.append(
            f"The free text in {_all_of(data.text)} is encoded at the site. Only sums of its "
            "features leave."
        )
    if data.named_group is not None:
        items.append(f"Rows that share “{data.named_group}” are one patient's.")
    if data.subgroups:
        items.append(f"Scores are also counted by {_all_of(data.subgroups)}.")
    fits = plan.config.fits(len(plan.sites))
    if data.leaves_sites_out:
        items.append(
            f"The model is fitted {fits} times: on all sites, and without each in turn. The site "
            "that is left out scores that model on all its rows. Its own cases, AUROC and "
            "calibration appear under its name in the run's report and model card."
        )
    elif data.folds:
        items.append(
            f"The model is fitted {fits} times, for cross-validation. Differences "
            "between those fits' sums describe the rows of one fold."
        )
    return items


def _columns_sentence(plan: Plan, own_columns: Sequence[str] | None) -> str:
    if plan.columns is not None:
        return f"The model learns from these columns, and no others: {_all_of(plan.columns)}."
    if own_columns is not None:
        return (
            f"The run may learn from these columns of this site: {_all_of(own_columns)}. To allow "
            "fewer, list them under “columns” in the site's file."
        )
    return (
        "The run may learn from a site's images or signals, or from every column of its table "
        "unless its own file lists fewer under “columns”."
    )


def _declared(column: DeclaredColumn) -> str:
    stated = column.model_dump(exclude_defaults=True)
    return "; ".join(f"{name.replace('_', ' ')}: {_value(value)}" for name, value in stated.items())


def _small_classes(config: Config) -> str:
    if config.data.keep_small_classes:
        return (
            "Classes of under five patients in all are kept. The model describes those patients, "
            "and masks do not hide their sum."
        )
    return "A class of under five patients in all is left out."


def _method_items(plan: Plan) -> list[Item]:
    """Return the method, any outside code, the budget, and the options about the data."""
    config, privacy = plan.config, plan.config.privacy
    items: list[Item] = [f"The method is {config.method}, in fedtail {plan.version}."]
    if plan.code:
        items.append(f"Sites must load this from outside fedtail: {_all_of(plan.code)}.")
    for what, digest in plan.pretrained.items():
        items.append(f"The files of the {what} must have the hash {digest}.")
    if privacy.epsilon is not None:
        group = config.data.named_group
        unit = f"all rows of one “{group}” at one site"
        if group is None:
            unit = "one row. A patient with several rows is protected less"
        items.append(
            f"Differential privacy: ε = {privacy.epsilon:g} and δ = {privacy.delta_in_force:g}, "
            f"for {unit}."
        )
    return [*items, _options_table(config)]


def _options_table(config: Config) -> Table:
    """Return the options about the data that no sentence explains."""
    stated: dict[str, object] = {}
    for section in ("data", "partition", "exclude"):
        options = getattr(config, section).model_dump(exclude_defaults=True, exclude=_EXPLAINED)
        stated |= {f"{section}.{name}": value for name, value in options.items()}
    before_dealing = json.loads(str(stated.pop("data.rehearsed", "{}")))
    stated |= {f"data.{name}": before_dealing[name] for name in FORMS if name in before_dealing}
    rows = [[name, _value(value)] for name, value in stated.items()]
    return Table("options", "Other options", ["Option", "Value"], rows, names=2)


def _item_tables(plan: Plan, items: Sequence[PlannedItem]) -> list[Table]:
    """Return the items in tables: those in the clear, the others, and those for some data only."""
    usual = "Only as a total over all sites" if plan.is_masked else "From each site"
    by_title: dict[str, list[PlannedItem]] = {"From each site, without masks": [], usual: []}
    for item in items:
        title = "From each site, without masks" if plan.is_masked and item.is_clear else usual
        if item.only_for:
            title = f"{title}, for {item.only_for}"
        by_title.setdefault(title, []).append(item)
    return [
        Table(title, title, ["Item", "What it is", "Size"], _rows(listed), names=3)
        for title, listed in by_title.items()
    ]


def _rows(items: Sequence[PlannedItem]) -> list[list[str]]:
    return [[item.name, item.meaning, item.size] for item in items]


def _limits(plan: Plan) -> list[Item]:
    limits: list[Item] = []
    if plan.config.privacy.epsilon is None:
        limits.append(_TOTALS_OF_ONE)
    else:
        limits.append("ε does not cover the declared schema, or how long a site takes to answer.")
    if plan.is_masked:
        limits.append(_TRUST)
    return [*limits, _NO_REVIEW]


def _value(value: object) -> str:
    return _all_of(value) if isinstance(value, list | tuple) else str(value)


def _all_of(names: Sequence[object]) -> str:
    """Return every name, since an owner cannot approve what a shortened list hides."""
    return listing(names, len(names))
