"""The check of the data before training. It reads only the clients' replies to `Describe`."""

from collections.abc import Sequence

import numpy as np

from fedtail.config.schema import Data
from fedtail.data.dataset import Column, Form
from fedtail.data.screening.channel_findings import channel_findings
from fedtail.data.screening.channels import checked_columns
from fedtail.data.screening.column_findings import giveaway_findings, stray_findings
from fedtail.data.screening.column_summaries import FEWEST_VALUES
from fedtail.data.screening.site_findings import name_findings, number_findings
from fedtail.data.split.census import ALL_SITES, Census
from fedtail.events import Notice
from fedtail.federation.messages import COLUMN_SUMMARIES, Reply
from fedtail.federation.set_up import CATEGORIES, LABEL_EVIDENCE, SPREAD
from fedtail.federation.totals import Total
from fedtail.runs.start.scaling import training_replies, usual_by_column


def check_data(described: Total, census: Census, form: Form, options: Data) -> list[Notice]:
    """Return what seems wrong with the training samples, as far as the clients described them."""
    training = training_replies(described)
    columns = checked_columns(form)
    findings: list[Notice] = []
    if census.has_real_sites and ALL_SITES not in described.contributors:
        findings += map(Notice, _unmatched_names(training, census, columns, options.label))
    spreads = {name: s[SPREAD].numpy() for name, s in described.shown(COLUMN_SUMMARIES).items()}
    usual = usual_by_column(described, len(columns))
    if form.kind != "table":
        return [*findings, *map(Notice, channel_findings(columns, spreads, usual))]
    if spreads:
        findings += map(Notice, number_findings(columns, spreads))
    if usual is not None:
        findings += stray_findings(columns, usual)
    if COLUMN_SUMMARIES in described.sums:
        evidence = described.sums[COLUMN_SUMMARIES][LABEL_EVIDENCE].numpy()
        findings += map(Notice, giveaway_findings(columns, evidence))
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
