"""The check of the data before training. It reads only the sites' description of it."""

from collections.abc import Sequence

import numpy as np

from fedtail.agreement.columns import (
    CATEGORY_NAMES,
    LABEL_EVIDENCE,
    SPREAD,
    Categories,
    ColumnSummaries,
)
from fedtail.agreement.description import Description
from fedtail.config.schema import Data
from fedtail.data.dataset import Column, Form
from fedtail.data.screening.channel_findings import channel_findings
from fedtail.data.screening.channels import checked_columns
from fedtail.data.screening.column_findings import giveaway_findings, stray_findings
from fedtail.data.screening.column_summaries import FEWEST_VALUES
from fedtail.data.screening.site_findings import name_findings, number_findings
from fedtail.data.split.census import Census
from fedtail.events import Notice
from fedtail.sums.statistic import names_under


def check_data(description: Description, census: Census, form: Form, options: Data) -> list[Notice]:
    """Return what seems wrong with the training samples, as far as the sites described them."""
    columns = checked_columns(form)
    findings: list[Notice] = []
    if census.has_real_sites and not description.is_masked:
        findings += map(Notice, _unmatched_names(description, census, columns, options.label))
    summaries = description.totals.get(ColumnSummaries)
    sizes = description.sizes
    spreads = {
        name: reply.shown[SPREAD].numpy()
        for name, reply in (summaries.by_site if summaries else {}).items()
        if reply.shown and sizes[name]
    }
    usual = description.usual_values(len(columns))
    if form.kind != "table":
        return [*findings, *map(Notice, channel_findings(columns, spreads, usual))]
    if spreads:
        findings += map(Notice, number_findings(columns, spreads))
    if usual is not None:
        findings += stray_findings(columns, usual)
    if summaries is not None:
        evidence = summaries.sums[LABEL_EVIDENCE].numpy()
        findings += map(Notice, giveaway_findings(columns, evidence))
    return findings


def _unmatched_names(
    description: Description, census: Census, columns: Sequence[Column], label: str | None
) -> list[str]:
    """Return warnings of sites that share no class with the others, or no category of a column."""
    sizes = description.sizes
    sites = [name for name in description.scaled_by if sizes[name] >= FEWEST_VALUES]
    sites.sort(key=lambda name: -sizes[name])
    classes = np.array(census.classes, object)
    held = [classes[counts > 0].tolist() for counts in census.counts_of(sites)]
    findings = name_findings("classes", label, dict(zip(sites, held, strict=True)))
    for index, column in enumerate(columns):
        if column.categories is not None:
            seen = {name: _categories_at(description, name, index) for name in sites}
            findings += name_findings(f"categories in {column.name!r}", column.name, seen)
    return findings


def _categories_at(description: Description, site: str, column: int) -> list[str]:
    """Return the categories of a column that one site has named."""
    named = names_under(CATEGORY_NAMES, description.totals[Categories].by_site[site].names)
    return [name for position, name in named if position == str(column)]
