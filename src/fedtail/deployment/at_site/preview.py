"""What a site would send, worked out at the site from its file and its data."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fedtail.agreement.columns import CATEGORY_NAMES, Categories
from fedtail.agreement.counts import CLASS_COUNTS, HELD_OUT_COUNTS, SAMPLE_COUNT
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.schema import Config
from fedtail.data.dataset import Form
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.ledger import Ledger
from fedtail.deployment.at_site.site_data import MULTI_LABEL, SiteData
from fedtail.deployment.consent import set_up_disclosure
from fedtail.deployment.outline import (
    COLUMN_OUTLINE,
    IDENTITY,
    DataOutline,
    MixedOutline,
    form_of,
    outline_counts,
    outlines_in,
)
from fedtail.deployment.patient_counts import CLASS_NAMES
from fedtail.deployment.server import DeploymentSpec
from fedtail.errors import listing
from fedtail.evaluation.score import SUBGROUP_COUNTS
from fedtail.methods.method import Method
from fedtail.methods.registry import BUILT_IN
from fedtail.runs.disclosure import run_disclosure
from fedtail.sums.examples import example_schemas
from fedtail.sums.masks import SESSION_KEY
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.site import Site
from fedtail.sums.statistic import HELD_OUT, Item, names_under

#: How many of a column's categories are shown.
_MOST_NAMES = 50
_IN_SECURE_RUNS = (
    "It takes only secure runs. The server sees its name and its number of training samples, and "
    "of the rest only a total over all sites. It would send:"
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
        return [*_IN_PRIVATE_RUNS, Ledger(site).balance(), *_advice(site, form)]
    lines = []
    if site.text:
        lines.append(f"sums of features of the text in {listing(site.text)}, and none of that text")
    lines += _allowed(site, _known_items(config, spec.point.method), contents)
    heading = _IN_SECURE_RUNS if site.secure else "If a run asks for them, it would send:"
    return [heading, *(f"- {line}" for line in lines), *_advice(site, form)]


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
        IDENTITY.name: [name],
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


def _known_items(config: Config, method: Method) -> dict[str, Item]:
    """Return every item of the built-in parts by name, with any that `method`'s options add."""
    disclosures = [set_up_disclosure(config, None)]
    methods = [method, *(Method({name: part()}) for name, part in BUILT_IN.items())]
    for schema in example_schemas(multi_label=True):
        disclosures += [run_disclosure(config, each, schema) for each in methods]
    items = [item for disclosure in disclosures for item in disclosure.items.values()]
    items += [SUBGROUP_COUNTS, SESSION_KEY, *filter(None, [item.unmasked_by for item in items])]
    return {item.name: item for item in items}


def _allowed(
    site: SiteOptions, known: dict[str, Item], contents: dict[str, list[str]]
) -> Iterator[str]:
    """Yield each allowed item with its meaning, and under it any content."""
    policy = Policy(Disclosure(), site.allow, site.min_count)
    for name in site.allow:
        if name not in known:
            yield f"{name}: see its comment in the site's file"
        elif not policy.allows(known[name]):
            yield f"{name}: not sent, because of `min_count`"
        else:
            yield "\n    ".join([f"{name}: {known[name].meaning}", *contents.get(name, [])])


def _advice(site: SiteOptions, form: Form) -> Iterator[str]:
    if site.secure and not site.roster:
        yield "It has pinned no roster yet. See fedtail deploy pin."
    if site.code:
        yield f"The server may ask it to load this code: {listing(site.code)}."
    if form.kind == "table" and site.columns is None:
        names = json.dumps([*(c.name for c in form.columns), *site.text], ensure_ascii=False)
        yield "Its file has no `columns`, so a run may use any. To allow only these, add:"
        yield f"columns = {names}"
