"""The names and counts that a site would send, worked out from its file and its data."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fedtail.agreement.columns import CATEGORY_NAMES, Categories
from fedtail.agreement.counts import CLASS_COUNTS, HELD_OUT_COUNTS, SAMPLE_COUNT
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.dataset import Form
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.ledger import Ledger
from fedtail.deployment.at_site.private_check import doubts_about_unit
from fedtail.deployment.at_site.site_data import MULTI_LABEL, SiteData
from fedtail.deployment.outline import (
    COLUMN_OUTLINE,
    DataOutline,
    MixedOutline,
    form_of,
    outline_counts,
    outlines_in,
)
from fedtail.deployment.patient_counts import CLASS_NAMES
from fedtail.deployment.spec import DeploymentSpec
from fedtail.errors import listing
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.site import Site
from fedtail.sums.statistic import HELD_OUT, names_under

#: How many of a column's categories are shown.
_MOST_NAMES = 50
_IN_SECURE_RUNS = (
    "It takes only runs with masks. The server sees its name and its number of training samples. "
    "These other names and counts would go into totals over all sites:"
)
_IN_OTHER_RUNS = (
    "It takes runs without masks too. The server would then see these names and counts:"
)
_IN_PRIVATE_RUNS = (
    "It takes only private runs. In each, it would send its name and its version of fedtail, and "
    "once, with noise:",
    "- its training samples by class",
    "- each class's summed features, and one second-moment matrix",
    "- each class's hits, misses and false alarms on its test samples",
)


def what_would_leave(site: SiteOptions, spec: DeploymentSpec) -> list[str]:
    """Return the lines of a list for the site's owner. `spec` is a run with the site's label."""
    config, network = spec.configured()
    outlined = site_data.outline(site, config)
    (outline,) = outlines_in(outline_counts(outlined), is_one_site=True)
    form, _ = form_of({site.name: outline}, config.data, network)
    # Encoding the texts would take minutes, and change nothing in the list.
    form = replace(form, multi_label=MULTI_LABEL in outlined, texts=())
    config, _ = spec.configured(form.kind)
    run = secrets.token_hex(8)
    try:
        data = SiteData(site, config, partial(site_data.site_split, site, config, form, run))
        contents = _contents(site, data, outline, form)
    finally:
        site_data.drop_copies(site, [run])
    if site.epsilon_limit is not None:
        doubts = doubts_about_unit(site, config) if site.group_column is None else []
        return [*_IN_PRIVATE_RUNS, Ledger(site).balance(), *doubts, *_advice(site, form)]
    lines = [_IN_SECURE_RUNS if site.secure else _IN_OTHER_RUNS]
    for item, content in contents.items():
        if content and (site.allow is None or item in site.allow):
            lines.append("\n    ".join([f"- {item}:", *content]))
    if site.text:
        lines.append(
            f"Sums of features of {listing(site.text)} would leave, and none of that text."
        )
    return [*lines, "The plan lists every item that a run sends.", *_advice(site, form)]


def _contents(
    site: SiteOptions, data: SiteData, outline: DataOutline, form: Form
) -> dict[str, list[str]]:
    """Return what the items that hold names and counts would say of this data."""
    name, target = site.name, data.dataset.target
    columns = outline.columns if isinstance(outline, MixedOutline) else outline

    def by_class(side: str) -> str:
        return listing(target.cases(data.tally(name, side, target)).tolist(), len(target))

    reply = Categories(counts_rows=False).reply(Site(name, Policy(Disclosure()), _raw=data))
    categories: dict[str, list[str]] = {}
    for position, category in names_under(CATEGORY_NAMES, reply.names):
        categories.setdefault(form.columns[int(position)].name, []).append(repr(category))
    return {
        COLUMN_OUTLINE.name: [listing(columns, len(columns))] if isinstance(columns, dict) else [],
        CLASS_NAMES.name: [listing(target.classes, len(target))],
        SAMPLE_COUNT.name: [f"about {len(data.rows(name)):,}"],
        CLASS_COUNTS.name: [f"about {by_class('training')}"],
        HELD_OUT_COUNTS.name: [
            f"{side}, about {by_class(side)}" for side in HELD_OUT if len(data.rows(name, side))
        ],
        CATEGORY_NAMES.name: [
            f"{column}: {listing(found, _MOST_NAMES)}" for column, found in categories.items()
        ],
    }


def _advice(site: SiteOptions, form: Form) -> Iterator[str]:
    if site.plan is None:
        yield "It has approved no plan yet. fedtail deploy pin shows one, and approves it."
    if site.code:
        yield f"The server may ask it to load this code: {listing(site.code)}."
    if form.kind == "table" and site.columns is None:
        names = json.dumps([*(c.name for c in form.columns), *site.text], ensure_ascii=False)
        yield "Its file has no `columns`, so a run may use any. To allow only these, add:"
        yield f"columns = {names}"
