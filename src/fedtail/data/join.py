"""One data set from several of the same form: one for each client, or for each side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedtail.data import names
from fedtail.data.cache import allocate
from fedtail.data.dataset import NOBODY, TRAIN, Array, Column, Dataset
from fedtail.data.left_out import added
from fedtail.data.targets import UNKNOWN, target_of
from fedtail.errors import FedtailError


def on_side(dataset: Dataset, side: int) -> Dataset:
    """Return the data set with every sample on this side."""
    return replace(dataset, sides=np.full(len(dataset.labels), side, np.int8))


def at_site(dataset: Dataset, site: str) -> Dataset:
    """Return the data set with every sample at this site."""
    return replace(dataset, sites=[site], owners=np.zeros(len(dataset.labels), np.int64))


def united(lists: Sequence[Sequence[str]], exact: bool) -> tuple[list[str], list[Array]]:
    """Return all the names in some lists, and each list's positions among them.

    The first list's order is kept if it has every name, since a source may have its own order.
    """
    spelling = names.unify(Counter(name for listed in lists for name in listed), exact)
    every = list(dict.fromkeys(spelling[name] for name in lists[0]))
    if len(every) < len(set(spelling.values())):
        every = names.ordered_names(spelling.values())
    position = {name: index for index, name in enumerate(every)}
    positions = [
        np.array([position[spelling[name]] for name in listed], np.int64) for listed in lists
    ]
    return every, positions


def join(parts: Sequence[Dataset], exact: bool, unlisted: int = UNKNOWN) -> Dataset:
    """Return the parts as one data set. Classes, clients and categories are matched by name.

    `unlisted` is a part's mark for one of several labels that only others name.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    _check_same_form(parts)
    inputs, columns = _joined_inputs(parts, exact)
    classes, class_positions = united([part.classes for part in parts], exact)
    sites, site_positions = united([part.sites for part in parts], exact)

    target = target_of(classes, first.target.multi_label)
    labels, owners, sides = [], [], []
    for index, part in enumerate(parts):
        labels.append(target.renumbered(part.labels, class_positions[index], unlisted))
        if part.owners is None:
            owners.append(np.full(len(part.labels), NOBODY))
        else:
            # NOBODY is -1, so it picks the entry that is appended for it.
            owners.append(np.append(site_positions[index], NOBODY)[part.owners])
        if part.sides is None:
            sides.append(np.full(len(part.labels), TRAIN, np.int8))
        else:
            sides.append(part.sides)
    groups = [part.groups for part in parts if part.groups is not None]
    images = [part.images for part in parts if part.images is not None]
    carried = _joined_ids(parts, "carried", np.array("", object))
    return replace(
        first,
        inputs=inputs,
        labels=np.concatenate(labels),
        classes=classes,
        sides=np.concatenate(sides),
        sites=sites,
        owners=np.concatenate(owners) if sites else None,
        groups=np.concatenate(groups) if len(groups) == len(parts) else None,
        identifiers=_joined_ids(parts, "identifiers", np.array(0, np.uint64)),
        columns=columns,
        notices=list(dict.fromkeys(notice for part in parts for notice in part.notices)),
        left_out=added(*(part.left_out for part in parts)),
        carried={name: texts.tolist() for name, texts in carried.items()},
        typed={name: np.concatenate([part.typed[name] for part in parts]) for name in first.typed},
        texts={name: np.concatenate([part.texts[name] for part in parts]) for name in first.texts},
        images=np.concatenate(images) if images else None,
        subgroups={
            name: np.concatenate([part.subgroups[name] for part in parts])
            for name in first.subgroups
            if all(name in part.subgroups for part in parts)
        },
    )


def _joined_ids(parts: Sequence[Dataset], field: str, empty: Array) -> dict[str, Array]:
    """Return the columns of ids that a field holds. One that a part lacks is `empty` there."""
    joined: dict[str, Array] = {}
    total = sum(len(part.labels) for part in parts)
    start = 0
    for part in parts:
        for name, ids in getattr(part, field).items():
            spelling = names.Finder(joined)(name) or name
            joined.setdefault(spelling, np.full(total, empty))[start : start + len(ids)] = ids
        start += len(part.labels)
    return joined


def _check_same_form(parts: Sequence[Dataset]) -> None:
    """Refuse parts whose samples differ in kind, shape or type."""
    forms = {(part.kind, part.inputs.shape[1:], part.inputs.dtype.name) for part in parts}
    if len(forms) > 1:
        found = " and ".join(
            f"{kind}s of {dtype}, shape {shape}" for kind, shape, dtype in sorted(forms)
        )
        raise FedtailError(f"The parts of the data do not go together: they hold {found}.")
    if len({part.labels.ndim for part in parts}) > 1:
        raise FedtailError("Some parts of the data have one class a sample, and others several.")


def _joined_inputs(parts: Sequence[Dataset], exact: bool) -> tuple[Array, list[Column]]:
    """Return all the inputs and their columns, with categories numbered alike throughout."""
    first = parts[0]
    total = sum(len(part.labels) for part in parts)
    inputs = allocate((total, *first.inputs.shape[1:]), first.inputs.dtype)
    spans = []
    start = 0
    for part in parts:
        span = slice(start, start + len(part.labels))
        inputs[span] = part.inputs
        spans.append(span)
        start = span.stop

    columns = list(first.columns)
    for index, column in enumerate(columns):
        versions = [part.columns[index] for part in parts]
        if column.categories is not None:
            categories, moves = united([version.categories or () for version in versions], exact)
            columns[index] = replace(column, categories=categories)
            for positions, span in zip(moves, spans, strict=True):
                inputs[span, index] = positions[inputs[span, index].astype(np.int64)]
        elif column.type == "date":
            orders = {version.date_order for version in versions} - {None}
            columns[index] = replace(column, date_order=orders.pop() if len(orders) == 1 else None)
    return inputs, columns
