"""What a site's file demands of a run: its label, its columns and its privacy."""

from collections.abc import Collection
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from fedtail.config.declared import is_inline
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.options import separated
from fedtail.config.privacy_limits import check_no_mend_for_one_site, check_privacy, simulation_only
from fedtail.config.schema import Config, Data
from fedtail.data.dataset import Dataset, Form
from fedtail.data.left_out import Reason, without_rows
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
        wanted += _other_columns_touched(site, options)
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


def _other_columns_touched(site: SiteOptions, options: Data) -> list[str]:
    """Return the columns that a run groups by or corrects, unless the site's file names them."""
    touched = [mend.column for mend in options.mends if mend.option != "rename"]
    if options.named_group is not None and site.groups is None:
        touched.append(options.named_group)
    is_own = Finder(filter(None, {site.label, site.group_column, *site.text}))
    labels = [column_key(pattern) for pattern in (site.label or "").split(",")]
    return [
        name
        for name in touched
        if not is_own(name)
        and not any(fnmatchcase(column_key(name), pattern) for pattern in labels)
    ]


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
        check_no_mend_for_one_site(config)
    except FedtailError as error:
        raise RefusalError(str(error).removesuffix(".")) from None
    _check_suits_real_sites(config)
    if privacy.epsilon is None:
        return
    if site.min_count is not None:
        raise RefusalError("its `min_count` would let one record decide what others release")
    unit = config.data.named_group
    if site.group_column is not None and column_key(unit or "") != column_key(site.group_column):
        raise RefusalError(f"its file insists on --group-column {site.group_column}")


def _check_suits_real_sites(config: Config) -> None:
    """Refuse the options that an unaltered server never sends."""
    data, privacy = config.data, config.privacy
    refused = simulation_only(config.flat())
    if data.client_column is not None:
        refused.append("--client-column")
    if data.marks_are_literal or data.durations_are_text:
        refused.append("a stored model's way of reading, which the plan's hash does not cover")
    if refused:
        raise RefusalError(f"a real site takes no run with {listing(refused)}")
    if (privacy.epsilon is None) != (privacy.declared is None):
        raise RefusalError("a private run needs a declared schema, and no other run takes one")
    if privacy.declared is not None and not is_inline(privacy.declared):
        raise RefusalError("the plan must hold the schema itself, and not the name of a file")


def without_classes(dataset: Dataset, left_out: Collection[str]) -> Dataset:
    """Return a site's samples without these classes. With several labels, only their marks go."""
    is_kept = np.array([name not in left_out for name in dataset.classes])
    if is_kept.all():
        return dataset
    classes = [name for name in dataset.classes if name not in left_out]
    if dataset.target.multi_label:
        return replace(dataset, classes=classes, labels=dataset.labels[:, is_kept])
    dataset = without_rows(dataset, ~is_kept[dataset.labels], Reason.SMALL_CLASS)
    # Nothing reads an unused row's label, so any class will do for it.
    labels = (is_kept.cumsum() - 1).clip(0)[dataset.labels]
    return replace(dataset, classes=classes, labels=labels)
