"""The check of the data before training. It reads only the clients' replies to `Describe`."""

from collections.abc import Sequence

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Column
from fedtail.data.screening.column_findings import giveaway_findings, stray_findings
from fedtail.data.screening.column_summaries import FEWEST_VALUES
from fedtail.data.screening.site_findings import name_findings, number_findings
from fedtail.data.split.census import ALL_SITES, Census
from fedtail.errors import listing
from fedtail.federation.messages import COLUMN_SUMMARIES, Reply
from fedtail.federation.set_up import CATEGORIES, LABEL_EVIDENCE, SPREAD
from fedtail.federation.totals import Total
from fedtail.runs.start.scaling import (
    FEWEST_IN_CATEGORY,
    rare_categories,
    training_replies,
    usual_by_column,
)


def check_data(
    described: Total, census: Census, columns: Sequence[Column], options: Data
) -> list[str]:
    """Return what seems wrong with the training samples, as far as the clients described them."""
    training = training_replies(described)
    findings = []
    if census.has_real_sites and ALL_SITES not in described.contributors:
        findings += _unmatched_names(training, census, columns, options.label)
    spreads = {name: s[SPREAD].numpy() for name, s in described.shown(COLUMN_SUMMARIES).items()}
    if spreads:
        findings += number_findings(columns, spreads)
    usual = usual_by_column(described, len(columns))
    if usual is not None:
        findings += stray_findings(columns, usual)
        findings += _pooled_categories(training, columns, bool(options.exact_names))
    if COLUMN_SUMMARIES in described.sums:
        evidence = described.sums[COLUMN_SUMMARIES][LABEL_EVIDENCE].numpy()
        findings += giveaway_findings(columns, evidence)
    return findings


def _unmatched_names(
    training: Sequence[Reply], census: Census, columns: Sequence[Column], label: str | None
) -> list[str]:
    """Return warnings of sites that share no class with the others, or no category of a column."""
    replies = sorted(training, key=lambda reply: -reply.samples)
    replies = [reply for reply in replies if reply.samples >= FEWEST_VALUES]
    sites = [reply.client for reply in replies]
    classes = np.array(census.classes, object)
    held = [classes[counts > 0].tolist() for counts in census.counts_of(sites)]
    findings = name_findings("classes", label, dict(zip(sites, held, strict=True)))
    for index, column in enumerate(columns):
        if column.categories is not None:
            seen = {reply.client: reply.described[CATEGORIES][index] for reply in replies}
            findings += name_findings(f"categories in {column.name!r}", column.name, seen)
    return findings


def _pooled_categories(
    training: Sequence[Reply], columns: Sequence[Column], exact: bool
) -> list[str]:
    """Return a sentence on the categories that are too rare for an input of their own."""
    pooled = []
    for index, column in enumerate(columns):
        rare = column.categories is not None and rare_categories(training, index, exact)
        if rare:
            pooled.append(f"{len(rare):,} in {column.name!r}")
    if not pooled:
        return []
    return [
        f"Categories with under {FEWEST_IN_CATEGORY} training rows count as one “other”, and the "
        f"model does not hold their names: {listing(pooled, 6)}."
    ]
