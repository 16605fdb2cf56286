"""`Describe` under secure sums. The server learns what one site with all the samples would tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fedtail.config.schema import Config, Data
from fedtail.data.dataset import Array, Form
from fedtail.data.join import united
from fedtail.data.names import ordered_names
from fedtail.data.read.reading import unlisted_mark
from fedtail.data.screening.value_bins import BINS
from fedtail.data.split.census import ALL_SITES
from fedtail.data.targets import Target, target_of
from fedtail.errors import FedtailError, listing
from fedtail.federation.messages import (
    CLASS_COUNTS,
    COLUMN_HISTOGRAMS,
    COLUMN_SUMMARIES,
    COLUMN_SUMS,
    HELD_OUT_COUNTS,
    SUBGROUP_COUNTS,
    Describe,
    Reply,
)
from fedtail.federation.protected.masked import Masked
from fedtail.federation.protected.secure_clients import SecureClients
from fedtail.federation.set_up import (
    ALLOWED,
    CATEGORIES,
    CATEGORY_COUNTS,
    CLASSES,
    LABEL_EVIDENCE,
    VALUE_BINS,
    allowed_by_all,
    screened_columns,
    screening_items,
)
from fedtail.federation.totals import Total
from fedtail.privacy.fixed_point import MOST_WORDS, Slot
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.privacy.name_tables import NameCounts

_HOLDERS, _SPLIT_HOLDERS = "holders", "holders of a split"
#: With several labels, a tally also has the samples that lack each, and all the samples.
_OTHERS, _SAMPLES = "others in ", "samples"
_SPLITS = ("validation", "test")
_MOST_BINNED_COLUMNS = MOST_WORDS // (2 * BINS)


@dataclass(frozen=True)
class PooledDescription:
    #: The total, with one reply that stands for all the sites'.
    total: Total
    #: What each site sent in the clear.
    sites: Mapping[str, Reply]
    notices: list[str]


def counts_in(request: Masked, reply: Reply) -> NameCounts:
    """Return all that a site's reply to `Describe` says by name. Other replies say nothing so."""
    counts = NameCounts()
    if not isinstance(request.inner, Describe):
        return counts
    classes = reply.described[CLASSES]
    by_side = reply.shown[HELD_OUT_COUNTS] | reply.shown[CLASS_COUNTS]
    for side, tally in list(by_side.items()):
        if len(tally) > len(classes):
            by_side[side], by_side[_OTHERS + side], samples = tally.tensor_split([len(classes), -1])
            counts[_SAMPLES, side] = int(samples)
    by_side[_HOLDERS] = (by_side["training"] > 0).long()
    by_side[CLASSES] = torch.ones(len(classes), dtype=torch.int64)
    for side, by_class in by_side.items():
        for name, count in zip(classes, by_class.tolist(), strict=True):
            counts[side, name] = count
    for split in reply.shown[HELD_OUT_COUNTS]:
        counts[_SPLIT_HOLDERS, split] = 1
    counts_rows = any(slot.group == COLUMN_HISTOGRAMS for slot in request.slots)
    for column, categories in enumerate(reply.described.get(CATEGORIES, ())):
        for position, name in enumerate(categories):
            rows = reply.described[CATEGORY_COUNTS][column][position] if counts_rows else 1
            counts[CATEGORIES, str(column), name] = rows
    for column, by_value in reply.described.get(SUBGROUP_COUNTS, {}).items():
        for value, count in by_value.items():
            counts[SUBGROUP_COUNTS, column, value] = count
    return +counts


def describe_securely(clients: SecureClients, form: Form, config: Config) -> PooledDescription:
    """Return the sites' samples as a whole, given their form in training.

    An optional item is summed only if all sites allow it.
    """
    channels = form.channels
    screened = screened_columns(config, form)
    clear, table = clients.survey(Describe())
    untrained = [name for name, reply in clear.contributors.items() if not reply.samples]
    if untrained:
        raise FedtailError(
            f"Under --secure every site is in every total, and {listing(untrained)} has no "
            "training samples."
        )
    allowed = allowed_by_all(clear)
    screening = screening_items(config, form, allowed)
    notices = []
    slots = [Slot.wide(COLUMN_SUMS, "values", ()), Slot.wide(COLUMN_SUMS, "sums", (3, channels))]
    if COLUMN_SUMMARIES in screening:
        slots.append(Slot(COLUMN_SUMMARIES, LABEL_EVIDENCE, (4, screened)))
    if COLUMN_HISTOGRAMS in screening and screened <= _MOST_BINNED_COLUMNS:
        slots.append(Slot(COLUMN_HISTOGRAMS, VALUE_BINS, (screened * BINS,)))
    elif COLUMN_HISTOGRAMS in screening:
        notices.append(
            f"Secure sums hold histograms of up to {_MOST_BINNED_COLUMNS:,} columns, so stray "
            "values are not looked for."
        )
    total, counts = clients.counted(Describe(), slots, table)

    classes, by_side = _class_counts(counts, form.multi_label, config.data)
    pooled = Reply(ALL_SITES, samples=clear.samples)
    pooled.shown[CLASS_COUNTS] = {"training": torch.from_numpy(by_side["training"])}
    pooled.shown[HELD_OUT_COUNTS] = {split: torch.from_numpy(by_side[split]) for split in _SPLITS}
    by_column = _by_column(counts, CATEGORIES)
    rows = [by_column.get(str(column), {}) for column in range(channels)]
    pooled.described = {
        CLASSES: classes,
        ALLOWED: allowed,
        CATEGORIES: [list(by_name) for by_name in rows],
        SUBGROUP_COUNTS: _by_column(counts, SUBGROUP_COUNTS),
    }
    if COLUMN_HISTOGRAMS in total.sums:
        pooled.described[CATEGORY_COUNTS] = [list(by_name.values()) for by_name in rows]
    sizes = {name: reply.samples for name, reply in clear.contributors.items()}
    notices += _exposure_warnings(classes, by_side[_HOLDERS], sizes)
    for split in _SPLITS:
        if 0 < counts[_SPLIT_HOLDERS, split] < FEWEST_SITES:
            notices.append(
                f"Warning: fewer than {FEWEST_SITES} sites hold {split} samples, so a total hides "
                "little of their scores."
            )
    total = replace(total, contributors={ALL_SITES: pooled})
    return PooledDescription(total, clear.contributors, notices)


def _class_counts(
    counts: NameCounts, multi_label: bool, options: Data
) -> tuple[list[str], dict[str, Array]]:
    """Return the classes, each in its commonest spelling, and their tally on each side."""
    sites = {path[1]: count for path, count in counts.items() if path[0] == CLASSES}
    spellings = ordered_names(sites)
    lists = [[name for name in spellings if sites[name] > at] for at in range(max(sites.values()))]
    classes, (positions, *_) = united(lists, bool(options.exact_names))

    def by_name(item: str) -> list[int]:
        return [counts[item, name] for name in spellings]

    target = target_of(classes, multi_label)
    by_side = {_HOLDERS: Target(classes).placed(np.array(by_name(_HOLDERS)), positions)}
    for side in ("training", *_SPLITS):
        tally = by_name(side)
        if multi_label:
            tally += [*by_name(_OTHERS + side), counts[_SAMPLES, side]]
        by_side[side] = target.placed(np.array(tally), positions, unlisted_mark(options))
    return classes, by_side


def _by_column(counts: NameCounts, item: str) -> dict[str, dict[str, int]]:
    """Return an item's counts by column, and then by name in order."""
    found: dict[str, dict[str, int]] = {}
    for path, count in counts.items():
        if path[0] == item:
            found.setdefault(path[1], {})[path[2]] = count
    return {
        column: {name: by_name[name] for name in ordered_names(by_name)}
        for column, by_name in sorted(found.items())
    }


def _exposure_warnings(
    classes: Sequence[str], holders: Array, sizes: Mapping[str, int]
) -> list[str]:
    """Return sentences on where a total hides little."""
    texts = []
    exposed = [
        f"{name} ({count})"
        for name, count in zip(classes, holders, strict=True)
        if 0 < count < FEWEST_SITES
    ]
    if exposed:
        texts.append(
            f"Warning: fewer than {FEWEST_SITES} sites hold these classes, so a total hides little "
            f"of their sums: {listing(exposed)}."
        )
    largest = max(sizes, key=sizes.__getitem__)
    share = sizes[largest] / sum(sizes.values())
    if share > 0.5:
        texts.append(
            f"Warning: {largest} has {share:.0%} of the samples, so totals are mostly its."
        )
    return texts
