"""One data set from several of the same form: one for each client, or for each side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.data import names
from fedtail.data.cache import allocate
from fedtail.data.dataset import NOBODY, TRAIN, Array, Dataset
from fedtail.errors import FedtailError


def on_side(dataset: Dataset, side: int) -> Dataset:
    return replace(dataset, sides=np.full(len(dataset.labels), side, np.int8))


def at_site(dataset: Dataset, site: str) -> Dataset:
    return replace(dataset, sites=[site], owners=np.zeros(len(dataset.labels), np.int64))


def united(lists: Sequence[Sequence[str]], exact: bool) -> tuple[list[str], list[Array]]:
    """All the names in some lists, and each list's positions among them.

    The first list's order is kept if it has every name, since a source may have its own order.
    """
    spelling = names.unify(Counter(name for own in lists for name in own), exact)
    every = list(dict.fromkeys(spelling[name] for name in lists[0]))
    if len(every) < len(set(spelling.values())):
        every = names.ordered_names(spelling.values())
    position = {name: index for index, name in enumerate(every)}
    return every, [np.array([position[spelling[n]] for n in own], np.int64) for own in lists]


def join(parts: Sequence[Dataset], exact: bool) -> Dataset:
    """Classes, clients and categories are matched by name."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(forms := {(own.kind, own.inputs.shape[1:], own.inputs.dtype.name) for own in parts}) > 1:
        found = " and ".join(
            f"{kind}s of {dtype}, shape {shape}" for kind, shape, dtype in sorted(forms)
        )
        raise FedtailError(f"The parts of the data do not go together: they hold {found}.")
    ends = np.cumsum([len(own.labels) for own in parts]).tolist()
    spans = [slice(end - len(own.labels), end) for own, end in zip(parts, ends, strict=True)]
    inputs = allocate((ends[-1], *first.inputs.shape[1:]), first.inputs.dtype)
    for own, span in zip(parts, spans, strict=True):
        inputs[span] = own.inputs

    columns = list(first.columns)
    for index, column in enumerate(columns):
        if column.categories is not None:
            every, moved = united([own.columns[index].categories or () for own in parts], exact)
            columns[index] = replace(column, categories=every)
            for positions, span in zip(moved, spans, strict=True):
                inputs[span, index] = positions[inputs[span, index].astype(np.int64)]
        elif column.type == "date":
            orders = {own.columns[index].date_order for own in parts} - {None}
            columns[index] = replace(column, date_order=orders.pop() if len(orders) == 1 else None)

    classes, labels = united([own.classes for own in parts], exact)
    sites, holders = united([own.sites for own in parts], exact)
    owners = [
        np.full(len(own.labels), NOBODY)
        if own.owners is None
        else np.append(moved, NOBODY)[own.owners]
        for own, moved in zip(parts, holders, strict=True)
    ]
    sides = [on_side(own, TRAIN).sides if own.sides is None else own.sides for own in parts]
    grouped = all(own.groups is not None for own in parts)
    return replace(
        first,
        inputs=inputs,
        labels=np.concatenate(
            [moved[own.labels] for own, moved in zip(parts, labels, strict=True)]
        ),
        classes=classes,
        sides=np.concatenate(sides),  # type: ignore[arg-type]
        sites=sites,
        owners=np.concatenate(owners) if sites else None,
        groups=np.concatenate([own.groups for own in parts]) if grouped else None,
        columns=columns,
        notices=list(dict.fromkeys(text for own in parts for text in own.notices)),
        carried={
            name: [text for own in parts for text in own.carried[name]] for name in first.carried
        },
    )
