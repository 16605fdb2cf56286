"""What a site's file demands of a run: its label, columns, privacy and minimum count."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedtail.config.deployment_options import SiteOptions
from fedtail.config.options import separated
from fedtail.config.privacy_limits import check_privacy
from fedtail.config.schema import Config, Data
from fedtail.data.dataset import TEST, TRAIN, UNUSED, VALIDATION, Array, Dataset, Form
from fedtail.data.names import Finder, column_key
from fedtail.errors import FedtailError, RefusalError, listing


def check_agreed(site: SiteOptions, options: Data, form: Form | None) -> None:
    """Refuse a run that is not the one that the site's file describes."""
    if site.label is not None and column_key(options.label or "") != column_key(site.label):
        raise RefusalError(f"its file has the label {site.label!r}, and the run {options.label!r}")
    _check_text(site, options)
    if site.label is not None or site.columns is not None or site.text:
        # A new name could pass any column off as an agreed one.
        renames = [item for item in options.rename or () if item not in site.rename]
        if renames:
            raise RefusalError(f"its `rename` list does not have {listing(renames)}")
    if site.columns is not None:
        find = Finder(site.columns)
        wanted = separated(options.subgroups or (), find)
        wanted += separated(options.text or (), find)
        if site.label is None and options.label is not None:
            wanted += separated([options.label], find)
        if form is not None:
            wanted += [*(column.name for column in form.columns), *form.texts]
            wanted += filter(None, [form.image_column])
        unlisted = [name for name in wanted if not find(name)]
        if unlisted:
            raise RefusalError(f"its `columns` list does not have {listing(unlisted)}")
    if site.min_count is not None:
        if form is not None and form.multi_label:
            raise RefusalError("several labels can describe fewer samples than its `min_count`")
        for flag, given in (("--folds", options.folds), ("--subgroup", options.subgroups)):
            if given:
                raise RefusalError(f"{flag} can describe fewer samples than its `min_count`")


def _check_text(site: SiteOptions, options: Data) -> None:
    """Refuse a run in which free text could leave, as the name of a class, category or subgroup."""
    is_text = Finder(site.text)
    is_shielded = Finder(separated([*(options.text or ()), *options.ignore], is_text))
    named = separated([options.label or "", *(options.subgroups or ())], is_text)
    exposed = [name for name in site.text if not is_shielded(name) or Finder(named)(name)]
    if exposed:
        raise RefusalError(f"its file lets a run have {listing(exposed)} only as --text")


def check_protection(site: SiteOptions, config: Config) -> None:
    """Refuse a run that protects less than the site's file demands, or less than it claims."""
    privacy = config.privacy
    if site.secure and not privacy.secure:
        raise RefusalError("its file insists on masks, and the run has --no-secure")
    if site.epsilon_limit is not None and privacy.epsilon is None:
        raise RefusalError("its file has an `epsilon_limit`, and the run has no --epsilon")
    try:
        check_privacy(config)
    except FedtailError as error:
        raise RefusalError(str(error).removesuffix(".")) from None
    if privacy.epsilon is None:
        return
    if privacy.declared is None:
        raise RefusalError("a private run needs a declared schema")
    if site.min_count is not None:
        raise RefusalError("its `min_count` would let one record decide what others release")
    unit = config.data.named_group
    if site.group_column is not None and column_key(unit or "") != column_key(site.group_column):
        raise RefusalError(f"its file insists on --group-column {site.group_column}")


def without_small_counts(dataset: Dataset, least: int) -> Dataset:
    """Return the samples less the classes and categories that fewer than `least` have.

    A class is judged on each side of the split by itself, and its rows there become unused. A
    category is judged on the training side, and becomes an empty cell. A group counts once.
    """
    assert dataset.sides is not None
    sides = dataset.sides.copy()
    for side in (TRAIN, VALIDATION, TEST):
        is_here = sides == side
        counts = _cases(dataset, dataset.labels, is_here, len(dataset.classes))
        sides[is_here & (counts[dataset.labels] < least)] = UNUSED
    if (sides == UNUSED).all():
        raise RefusalError("none of its classes reaches its `min_count`")

    kept = np.unique(dataset.labels[sides != UNUSED])
    # Nothing reads an unused row's label, so any class will do for it.
    positions = np.zeros(len(dataset.classes), np.int64)
    positions[kept] = np.arange(len(kept))
    classes = [dataset.classes[position] for position in kept]
    dataset = replace(dataset, sides=sides, labels=positions[dataset.labels], classes=classes)
    return _without_rare_categories(dataset, least)


def _without_rare_categories(dataset: Dataset, least: int) -> Dataset:
    if all(column.categories is None for column in dataset.columns):
        return dataset
    inputs = np.array(dataset.inputs)
    columns = list(dataset.columns)
    for index, column in enumerate(columns):
        if column.categories is None:
            continue
        codes = inputs[:, index].astype(np.int64)
        counts = _cases(dataset, codes, np.asarray(dataset.sides == TRAIN), len(column.categories))
        names = np.where(counts < least, "", np.array(column.categories))
        categories, positions = np.unique(names, return_inverse=True)
        inputs[:, index] = positions[codes]
        columns[index] = replace(column, categories=categories.tolist())
    return replace(dataset, inputs=inputs, columns=columns)


def _cases(dataset: Dataset, codes: Array, chosen: Array, length: int) -> Array:
    """Return how many of the chosen rows have each code, or how many of their groups."""
    codes = codes[chosen]
    if dataset.groups is not None:
        pairs = np.stack([codes, dataset.groups[chosen].astype(np.int64)])
        codes = np.unique(pairs, axis=1)[0]
    return np.bincount(codes, minlength=length)


def without_classes(dataset: Dataset, left_out: Collection[str]) -> Dataset:
    """Return a site's samples without these classes. With several labels, only their marks go."""
    is_kept = np.array([name not in left_out for name in dataset.classes])
    if is_kept.all():
        return dataset
    classes = [name for name in dataset.classes if name not in left_out]
    if dataset.target.multi_label:
        return replace(dataset, classes=classes, labels=dataset.labels[:, is_kept])
    sides = TRAIN if dataset.sides is None else dataset.sides
    sides = np.where(is_kept[dataset.labels], sides, UNUSED).astype(np.int8)
    # Nothing reads an unused row's label, so any class will do for it.
    labels = (is_kept.cumsum() - 1).clip(0)[dataset.labels]
    return replace(dataset, classes=classes, labels=labels, sides=sides)
