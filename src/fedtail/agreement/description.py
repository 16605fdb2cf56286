"""The server's half of describing the sites' data: which statistics it asks, and their totals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from fedtail.agreement.columns import (
    CATEGORY_NAMES,
    CHANNELS_AS_COLUMNS,
    COLUMN_HISTOGRAMS,
    COLUMN_SUMMARIES,
    COLUMN_SUMS,
    VALUE_BINS,
    Categories,
    CoarseHistograms,
    ColumnHistograms,
    ColumnSummaries,
    ColumnSums,
    FineHistograms,
    Scatter,
    UsualSums,
)
from fedtail.agreement.counts import (
    CLASS_COUNTS,
    HELD_OUT_COUNTS,
    HOLDERS,
    SAMPLE_COUNT,
    ClassCounts,
    HeldOutCounts,
    NoisyClassCounts,
    SampleCount,
    SetUpStatistic,
)
from fedtail.agreement.site_doubts import SITE_DOUBTS, SiteDoubts
from fedtail.config.schema import Config
from fedtail.data.dataset import Array, Form
from fedtail.data.names import ordered_names
from fedtail.data.screening.usual_values import UsualValues, usual_values
from fedtail.data.screening.value_bins import BINS, by_column
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, listing
from fedtail.privacy.fixed_point import MOST_WORDS
from fedtail.privacy.key_roster import FEWEST_SITES
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Disclosure
from fedtail.sums.statistic import HELD_OUT, Item, Statistic, counted_cells, names_under
from fedtail.sums.total import Total

_MOST_MASKED_COLUMNS = MOST_WORDS // (2 * BINS)
_STATISTICS = (
    *(SampleCount, ClassCounts, HeldOutCounts, ColumnSums, Scatter),
    *(ColumnHistograms, CoarseHistograms, FineHistograms),
    *(Categories, UsualSums, ColumnSummaries, SiteDoubts),
)


def screened_columns(config: Config, form: Form) -> int:
    """Return how many channels or first columns get histograms and summaries."""
    if form.kind != "table":
        return 0 if config.model.frozen else form.channels
    are_all_features = config.model.frozen and form.own_columns == len(form.columns)
    return 0 if are_all_features and not form.needs_encoding else form.own_columns


def asks_for_doubts(config: Config, form: Form) -> bool:
    """Return whether each site compares itself with all, since masks keep the server from that."""
    is_scaled_by_data = form.kind == "table" or config.model.frozen is None
    return bool(config.privacy.secure and is_scaled_by_data and screened_columns(config, form))


def description_disclosure(config: Config, form: Form) -> Disclosure:
    """Return what sites tell of samples that have this form after any frozen encoders."""
    if config.privacy.epsilon is not None:
        return Disclosure.of([NoisyClassCounts])
    # Under masks no site's classes can be guessed from its held-out samples.
    class_counts = replace(CLASS_COUNTS, optional=not config.privacy.secure)
    items = [SAMPLE_COUNT, class_counts, HELD_OUT_COUNTS, COLUMN_SUMS]
    if any(column.categories is not None for column in form.columns):
        items.append(CATEGORY_NAMES)
    screened = screened_columns(config, form)
    if screened:
        fits_masks = screened <= _MOST_MASKED_COLUMNS or not config.privacy.secure
        if form.kind != "image" and fits_masks:
            items.append(COLUMN_HISTOGRAMS)
        items.append(COLUMN_SUMMARIES)
        if form.kind != "table":
            items.append(CHANNELS_AS_COLUMNS)
    if asks_for_doubts(config, form):
        items.append(SITE_DOUBTS)
    return Disclosure.of(_STATISTICS, {item.name: item for item in items})


@dataclass(frozen=True)
class Description:
    """What the sites have told of their samples."""

    #: The total of each statistic that was asked.
    totals: Mapping[type[Statistic], Total]
    #: The sites whose training samples shape the scaling.
    scaled_by: Sequence[str]
    #: Whether masks hide all but the totals and the sites' sizes.
    is_masked: bool
    #: The bins of the columns' histograms that hold values, and their counts, if sites gave them.
    value_counts: tuple[Array, Array] | None

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Each site's number of training samples."""
        replies = self.totals[SampleCount].by_site
        return {name: int(reply.shown[SAMPLE_COUNT.name]) for name, reply in replies.items()}

    def spellings(self, columns: int) -> list[list[list[str]]]:
        """Return each column's categories, in the form that `lists_from_counts` gives."""
        by_name = self._by_column(CATEGORY_NAMES, columns)
        return [lists_from_counts(counts) for counts in by_name]

    def rows_by_category(self, columns: int) -> list[dict[str, int]]:
        """Return how many rows have each named category of each column, given histograms."""
        return self._by_column(COLUMN_HISTOGRAMS, columns)

    def usual_values(self, columns: int) -> list[UsualValues | None] | None:
        """Return each column's usual values, or None without histograms."""
        if self.value_counts is None:
            return None
        return [usual_values(histogram) for histogram in by_column(*self.value_counts, columns)]

    def _by_column(self, item: Item, columns: int) -> list[dict[str, int]]:
        found: list[dict[str, int]] = [{} for _ in range(columns)]
        names = self.totals[Categories].names if Categories in self.totals else {}
        for (column, name), count in names_under(item, names).items():
            if int(column) < columns:
                found[int(column)][name] = count
        return found


def lists_from_counts(sites_with: Mapping[str, int]) -> list[list[str]]:
    """Return lists of names in which each comes as often as there are sites that have it."""
    names = ordered_names(sites_with)
    most = max(sites_with.values(), default=1)
    return [[name for name in names if sites_with[name] > rank] for rank in range(most)]


def describe(
    federation: Federation,
    sites: Sequence[str],
    form: Form,
    target: Target,
    config: Config,
    *,
    compares_sites: bool,
    hiding_classes: Sequence[str] = (),
    more: Sequence[SetUpStatistic] = (),
) -> Description:
    """Return the sites' description of samples in this form.

    That takes one exchange, and under masks one more for the histograms.
    Excluded sites are counted, but their columns shape nothing. Those in `hiding_classes` do not
    allow class counts. With `compares_sites`, each also shows its columns' percentiles.
    """
    excluded = tuple(name for name in sites if name in config.exclude.clients)
    classes = tuple(target.classes), target.multi_label
    statistics: list[Statistic] = [
        SampleCount(),
        ClassCounts(*classes, except_at=tuple(hiding_classes)),
        HeldOutCounts(*classes),
        ColumnSums(form.channels, except_at=excluded),
        *more,
    ]
    are_channels = form.kind != "table"
    may_screen = federation.allows(CHANNELS_AS_COLUMNS) or not are_channels
    has_histograms = may_screen and federation.allows(COLUMN_HISTOGRAMS)
    screening = screened_columns(config, form), are_channels
    if federation.allows(CATEGORY_NAMES):
        statistics.append(Categories(has_histograms, except_at=excluded))
    histograms = ColumnHistograms if federation.masks is None else CoarseHistograms
    if has_histograms:
        statistics.append(histograms(*screening, except_at=excluded))
    if may_screen and federation.allows(COLUMN_SUMMARIES):
        compares_sites = compares_sites and federation.masks is None
        statistics.append(ColumnSummaries(*screening, compares_sites, except_at=excluded))
    totals = dict(zip(map(type, statistics), federation.totals(statistics, sites), strict=True))
    check_summable(totals[ColumnSums])
    scaled_by = [name for name in sites if name not in excluded]
    value_counts = None
    if ColumnHistograms in totals:
        value_counts = counted_cells(totals[ColumnHistograms].sums[VALUE_BINS])
    if CoarseHistograms in totals:
        blocks, _ = counted_cells(totals[CoarseHistograms].sums[VALUE_BINS])
        fine = FineHistograms(*screening, torch.from_numpy(blocks), except_at=excluded)
        places, counts = counted_cells(federation.total(fine, sites).sums[VALUE_BINS])
        value_counts = fine.cells()[places], counts
    return Description(totals, scaled_by, federation.masks is not None, value_counts)


def check_summable(total: Total) -> None:
    """Refuse columns whose sums have overflowed."""
    if total.invalid:
        raise FedtailError(
            f"Some values at {listing(total.invalid, 5)} are too large to sum. Rescale them."
        )


def noisy_class_counts(federation: Federation, sites: Sequence[str], classes: int) -> Array:
    """Return a private run's number of each class's training units, as whole numbers from 1."""
    (counts,) = federation.total(NoisyClassCounts(classes), sites).sums.values()
    whole: Array = counts.numpy().round().clip(1).astype(np.int64)
    return whole


def mask_notices(
    description: Description, classes: Sequence[str], config: Config, form: Form
) -> list[str]:
    """Return what a secure run does without, and where its totals hide little."""
    sizes = description.sizes
    untrained = [name for name, size in sizes.items() if not size]
    if untrained:
        raise FedtailError(
            f"Under --secure every site is in every total, and {listing(untrained)} has no "
            "training samples."
        )
    notices = []
    if form.kind != "image" and screened_columns(config, form) > _MOST_MASKED_COLUMNS:
        notices.append(
            f"Secure sums hold histograms of up to {_MOST_MASKED_COLUMNS:,} columns, so stray "
            "values are not looked for."
        )
    holders = description.totals[ClassCounts].sums[CLASS_COUNTS.key(HOLDERS)].long().tolist()
    exposed = [
        f"{name} ({count})"
        for name, count in zip(classes, holders, strict=True)
        if 0 < count < FEWEST_SITES
    ]
    if exposed:
        notices.append(
            f"Warning: fewer than {FEWEST_SITES} sites hold these classes, so a total hides little "
            f"of their sums: {listing(exposed)}."
        )
    largest = max(sizes, key=sizes.__getitem__)
    share = sizes[largest] / sum(sizes.values())
    if share > 0.5:
        notices.append(
            f"Warning: {largest} has {share:.0%} of the samples, so totals are mostly its."
        )
    by_side = description.totals[HeldOutCounts].sums[HELD_OUT_COUNTS.key(HOLDERS)].tolist()
    for side, count in zip(HELD_OUT, by_side, strict=True):
        if 0 < count < FEWEST_SITES:
            notices.append(
                f"Warning: fewer than {FEWEST_SITES} sites hold {side} samples, so a total hides "
                "little of their scores."
            )
    return notices
