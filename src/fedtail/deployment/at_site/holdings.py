"""A real site's samples, encoded by the schema that all sites have agreed on."""

from pathlib import Path

import numpy as np

from fedtail.agreement.description import asks_for_doubts
from fedtail.agreement.site_doubts import own_doubts
from fedtail.config.deployment_options import SiteOptions
from fedtail.data.feed import storable
from fedtail.data.join import united
from fedtail.data.patients.grouping import each_alone
from fedtail.data.patients.rare_text import notices_of_rare
from fedtail.data.read.reading import unlisted_mark
from fedtail.data.row_hashes import table_hashes
from fedtail.data.split.assignment import Split
from fedtail.deployment.records import log
from fedtail.deployment.terms import JobTerms
from fedtail.events import silent
from fedtail.methods.method import Method
from fedtail.models.network import Network
from fedtail.runs.setup import learner_for, training_device
from fedtail.runs.teaching import teacher_logits
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings, Samples

_NO_ROWS = np.zeros(0, np.int64)


def holdings_at_site(
    site: SiteOptions,
    terms: JobTerms,
    method: Method,
    network: Network,
    schema: Schema,
    split: Split,
) -> Holdings:
    """Return the site's samples on its device, and log what it should know of them."""
    config, dataset, name = terms.config, split.dataset, site.name
    shards, held_out = split.shards, split.held_out
    if method.private:
        # Whether the site has any rows on a side must not show.
        shards = {name: shards.get(name, _NO_ROWS)}
        held_out = {name: {"test": _NO_ROWS} | held_out.get(name, {})}
    else:
        for text in _findings(terms, split, name):
            log(Path(site.out), text)
    groups = dataset.groups
    if groups is None and schema.scores_by_group:
        groups = each_alone(dataset)
    _, (_, labels) = united([terms.classes, dataset.classes], bool(config.data.exact_names))
    here = config.changed("running", device=site.device)
    learner = learner_for(config, method, network, schema)
    samples = Samples(
        storable(schema.preprocessing, dataset.inputs, dataset.columns, schema.dtype),
        schema.target.renumbered(dataset.labels, labels, unlisted_mark(config.data)),
        shards,
        held_out,
        groups=groups,
        hashes=table_hashes(dataset) if dataset.kind == "table" and method.learners else None,
        teacher_logits=teacher_logits(learner, split, here, silent),
        subgroups=dataset.subgroups,
        carried=dataset.carried,
    )
    device = training_device(here, method)
    return Holdings(schema, samples, device, config.training.augment, learner)


def _findings(terms: JobTerms, split: Split, name: str) -> list[str]:
    """Return how the site's data differs from the agreed schema. Under masks only it can tell."""
    config, dataset, scaling = terms.config, split.dataset, terms.preprocessing
    trained = split.shards.get(name, _NO_ROWS)
    findings = []
    if asks_for_doubts(config, dataset.form):
        findings += own_doubts(dataset, trained, scaling)
    return [*findings, *(rare.text for rare in notices_of_rare(dataset, trained, scaling.columns))]
