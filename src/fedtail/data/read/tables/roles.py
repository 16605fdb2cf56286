"""The columns that are not inputs: the label, the client, the group and those carried along."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fedtail.data import limits, names
from fedtail.data.dataset import Array, unlabelled
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.cells import Cells, Field, matching
from fedtail.data.read.tables.columns import MISSING, missing_in
from fedtail.data.read.tables.numbers import numbers_in
from fedtail.data.read.tables.values import merged_notice
from fedtail.errors import FedtailError, listing


@dataclass(frozen=True)
class Roles:
    #: The table without the rows that lack a label, client or group.
    cells: Cells
    #: Keywords for the `Dataset`.
    fields: Mapping[str, Any]
    #: The columns that are left to be inputs.
    others: list[str]
    notices: list[str]


def role_names(wanted: Reading) -> list[str]:
    options = wanted.options
    given = [options.label, options.client_column, options.group_column] * wanted.labelled
    return [name for name in (*given, *wanted.carry) if name]


def take_roles(cells: Cells, wanted: Reading) -> Roles:
    """Where the data is for an existing run or model, only the label has to be there."""
    options, found = wanted.options, {}
    if wanted.labelled and options.label is None:
        raise FedtailError(
            f"Name the label column with --label. {cells.where} has: {listing(cells.fields, 30)}."
        )
    asked = {"label": options.label, "client": options.client_column, "group": options.group_column}
    for role, name in asked.items() if wanted.labelled else ():
        if name is not None and (role != "client" or wanted.like is None or cells.find(name)):
            found[role] = cells.require(name, f"{role} column")
    if "label" in found and list(found.values()).count(found["label"]) > 1:
        raise FedtailError(f"{found['label']!r} cannot be the label and a client or group column.")
    for role, name in found.items():
        field = cells.fields[name]
        cells = cells.without(_absent(field, wanted, role)[field.codes], f"with no {role}")
    if wanted.labelled and not len(cells.rows):
        raise FedtailError(f"{cells.where} has no rows to use. {' '.join(cells.notices)}".strip())

    notices = list(cells.notices)
    carried = {name: cells.fields[cells.require(name, "column")].cells() for name in wanted.carry}
    fields = unlabelled(len(cells.rows)) | {"carried": carried}
    for role, keys in (("label", ("labels", "classes")), ("client", ("owners", "sites"))):
        if role in found:
            field = cells.fields[found[role]]
            if role == "label":
                notices += _check_label(cells, found[role], wanted)
            *encoded, merged = names.encode(field.codes, field.texts.to_pylist(), wanted.exact)
            fields |= dict(zip(keys, encoded, strict=True))
            notices += merged_notice(merged, found[role])
    if "group" in found:
        field = cells.fields[found["group"]]
        fields["groups"] = names.hashes(field.texts.to_pylist(), wanted.exact)[field.codes]
    others = [name for name in cells.fields if name not in found.values()]
    return Roles(cells, fields, others, notices)


def _absent(field: Field, wanted: Reading, role: str) -> Array:
    """`NA` is a name among names, unless `data.missing` lists it. Among numbers it is a gap."""
    missing = missing_in(field, wanted.options)
    if wanted.options.missing is not None or role == "group":
        return missing
    numbers = numbers_in(field).either
    return (
        missing if numbers.any() and (missing | numbers).all() else field.among(["", "?", "#N/A"])
    )


def _check_label(cells: Cells, name: str, wanted: Reading) -> list[str]:
    field = cells.fields[name]
    distinct, found = len(field.texts), numbers_in(field)
    fractions = found.either.all() and matching(found.bare, r".*[.,]\d*[1-9].*").any()
    if (
        wanted.like is None
        and distinct > limits.GRADES
        and (fractions or distinct > len(cells.rows) / 2)
    ):
        raise FedtailError(
            f"{cells.where}: the label {name!r} takes {distinct:,} values in {len(cells.rows):,} "
            "rows. It looks like a continuous measurement or an identifier, and fedtail needs "
            "classes. Put its values into ranges first."
        )
    limits.check(distinct, limits.CLASSES, "classes", cells.where)
    return [
        f"{text!r} is a class here. If it marks a missing label, add --set data.missing={text}"
        for text in field.texts.filter(field.among(MISSING)).to_pylist()
        if wanted.options.missing is None
    ]
