"""What a site would send, worked out at the site from its file and its data."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import replace

from fedtail.config.deployment_options import SiteOptions
from fedtail.data.dataset import Form
from fedtail.deployment.agreement import form_of
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.ledger import Ledger
from fedtail.deployment.server import DeploymentSpec
from fedtail.deployment.set_up_checks import MixedOutline, SiteOutline, outline_in
from fedtail.deployment.wire import MULTI_LABEL
from fedtail.errors import listing
from fedtail.federation.disclosure import Exit, meanings, too_detailed
from fedtail.federation.messages import CLASS_COUNTS, HELD_OUT_COUNTS, Describe, Reply
from fedtail.federation.set_up import CATEGORIES, CLASSES, SetUpHost
from fedtail.methods.method import Method
from fedtail.methods.registry import BUILT_IN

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
    outline = outline_in(Reply(site.name, described=outlined))
    form, _ = form_of({site.name: outline}, config.data, network)
    # Encoding the texts would take minutes, and change nothing in the list.
    form = replace(form, multi_label=MULTI_LABEL in outlined, texts=())
    config, _ = spec.configured(form.kind)
    run = secrets.token_hex(8)
    try:
        split = site_data.site_split(site, config, form, run)
        way_out = Exit(spec.point.method, site.allow, site.min_count)
        host = SetUpHost(split, way_out, config, site_data.nameable_at_site(split, config.data))
        (described,) = host.replies(Describe(), [site.name], True)
    finally:
        site_data.drop_copies(site, [run])
    if site.epsilon_limit is not None:
        return [*_IN_PRIVATE_RUNS, Ledger(site).balance(), *_advice(site, form)]
    return [
        _IN_SECURE_RUNS if site.secure else "In every run, it would send:",
        *(f"- {line}" for line in _basics(site, outline, form, described)),
        "If the run asks for them, it would also send:",
        *(
            f"- {line}"
            for line in list(_allowed(site, spec.point.method, described)) or ["nothing"]
        ),
        *_advice(site, form),
    ]


def _basics(site: SiteOptions, outline: SiteOutline, form: Form, described: Reply) -> Iterator[str]:
    yield f"its name, {site.name}, and its version of fedtail"
    columns = outline.columns if isinstance(outline, MixedOutline) else outline
    if isinstance(columns, dict) and columns:
        names = listing(columns, len(columns))
        yield f"these columns' names, and how many cells are filled, numbers or distinct: {names}"
    if not isinstance(outline, dict):
        yield "the size of its images or signals"
    if site.text:
        yield f"sums of features of the text in {listing(site.text)}, and none of that text"
    classes = described.described[CLASSES]
    yield f"these classes' names: {listing(classes, len(classes))}"
    yield "whether five patients have each class, and whether some samples are one patient's"
    if form.multi_label:
        yield "that its samples have several labels, and with each count of cases that of non-cases"
    yield f"its number of training samples, about {described.samples:,}"
    for split, counts in described.shown[HELD_OUT_COUNTS].items():
        yield f"its {split} samples by class, about {listing(counts.tolist(), len(classes))}"
    for column, found in zip(form.columns, described.described.get(CATEGORIES, []), strict=False):
        if found:
            yield f"the categories of {column.name}: {listing(map(repr, found), _MOST_NAMES)}"
    yield "each column's or channel's count, sum and summed squares"
    yield "the model that it trains in each round"
    yield "how many held-out samples of each class are taken for each class"


def _allowed(site: SiteOptions, method: Method, described: Reply) -> Iterator[str]:
    """Yield each allowed item with its meaning. `method` adds the items that its options send."""
    every_part = {name: part() for name, part in BUILT_IN.items()}
    parts = Method(every_part | dict(method.parts))
    known = meanings(parts)
    withheld = [] if site.min_count is None else too_detailed(parts)
    for item in site.allow:
        meaning = known.get(item, "see its comment in the site's file")
        if item in withheld:
            meaning = "not sent, because of `min_count`"
        elif item == CLASS_COUNTS:
            counts = described.shown[CLASS_COUNTS]["training"][
                : len(described.described[CLASSES])
            ].tolist()
            meaning += f", about {listing(counts, len(counts))}"
        yield f"{item}: {meaning}"


def _advice(site: SiteOptions, form: Form) -> Iterator[str]:
    if site.secure and not site.roster:
        yield "It has pinned no roster yet. See fedtail deploy pin."
    if site.code:
        yield f"The server may ask it to load this code: {listing(site.code)}."
    if form.kind == "table" and site.columns is None:
        names = json.dumps([*(c.name for c in form.columns), *site.text], ensure_ascii=False)
        yield "Its file has no `columns`, so a run may use any. To allow only these, add:"
        yield f"columns = {names}"
