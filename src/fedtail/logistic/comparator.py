"""Logistic regression as the comparator of `direct`, on the same test rows.

`direct` on a table with `--folds` also fits the default regression in every fold. The terminal, the
report and `summary["comparator"]` give both models' log loss, Brier score, AUROC within sites and
sensitivity, with intervals of the paired differences. `coefficients.csv` has the regression's fit
to all rows.

The comparator is skipped, with a notice, for text or images, if a site withholds a sum that it
needs, or if it has more than 400 coefficients. That limit is lower beyond 31,000 rows. Its traffic
is in each site's log, and is left out of the summary's `bytes`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional as F

from fedtail.evaluation.predictions import Predictions, SentModel, predict
from fedtail.evaluation.score import PAIRED_SUMS
from fedtail.logistic.derivatives import linear_inputs
from fedtail.logistic.learner import (
    Logistic,
    coefficient_count,
    equation_count,
    head_of,
    is_plain_table,
)
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT
from fedtail.scoring.coefficients import Regression
from fedtail.scoring.decisions import usual_decision
from fedtail.scoring.paired import Answers, paired_shape, paired_sums
from fedtail.scoring.within_sites import SitePairs
from fedtail.sums.federation import Federation
from fedtail.sums.policy import Disclosure
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Reply, Statistic, Tensors
from fedtail.sums.steps import Steps, ask

#: A comparator must cost much less than the run. These bound the squared number of coefficients,
#: which a site sends in each step, and that number times the rows, which a step computes.
_MOST_PRODUCTS, _MOST_WORK = 400**2, 5e9
#: A fold's fit is only scored, so it ends when no coefficient moves by this many standard errors.
_FOLD_TOLERANCE = 0.02


def comparator_disclosure(schema: Schema) -> Disclosure:
    """Return what the comparator asks for. A run goes on without it, so every item is optional."""
    if not is_plain_table(schema):
        return Disclosure()
    learner = Logistic()
    items = {
        name: replace(item, optional=True)
        for name, item in learner.items(schema, "logistic").items()
    }
    statistics = [*learner.statistics(schema), AgainstRegression]
    return Disclosure.of(statistics, {**items, PAIRED_SUMS.name: PAIRED_SUMS})


def obstacle(federation: Federation, schema: Schema, rows: int) -> str | None:
    """Return why a table of so many rows gets no comparator, or None if it gets one."""
    if not is_plain_table(schema):
        return "the table has free text or images"
    count = coefficient_count(schema)
    products = count**2 * equation_count(schema)
    if products > _MOST_PRODUCTS or products * rows > _MOST_WORK:
        return f"a regression with {count:,} coefficients would slow the run"
    kinds = comparator_disclosure(schema).statistics.values()
    if not all(federation.allows(item) for kind in kinds for item in kind.items):
        return "some site does not allow its sums"
    return None


def fitted_to_all_rows(federation: Federation, schema: Schema) -> Regression | None:
    """Return the comparator's coefficients for a whole run."""
    return Logistic().fit(federation, schema).regression


def compared(
    federation: Federation, schema: Schema, model: SentModel, site_pairs: SitePairs
) -> Steps[torch.Tensor]:
    """Fit the regression, and return the `paired_sums` of a model and of it."""
    _, equations = yield from Logistic().equations(federation, schema, _FOLD_TOLERANCE)
    head = head_of(equations, schema)
    sums = yield from ask(AgainstRegression(model, head, site_pairs))
    return sums[PAIRED_SUMS.name]


@dataclass(frozen=True)
class AgainstRegression(Statistic):
    """The `paired_sums` of a model and of a regression, on the test rows."""

    name = "against regression"
    rejects_outliers = False
    items = (PAIRED_SUMS,)

    #: Its logits and the regression's assume the same class mix, so both take its `risk_shift`.
    model: SentModel
    #: The regression, from `head_of`.
    head: Tensors
    site_pairs: SitePairs

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return "test" in sides

    def treats_alike(self, sites: Collection[str]) -> bool:
        return self.model.is_same_for_all

    def layout(self) -> Layout:
        return {PAIRED_SUMS.name: Entry(paired_shape(len(self.head[HEAD_BIAS])), any_scale=True)}

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        found = predict(self.model, sites)
        return [Reply(site.name, self._sums(site, found[site.name]["test"])) for site in sites]

    def _sums(self, site: Site, tested: Predictions) -> Tensors:
        target, samples = site.schema.target, site.holdings.samples
        inputs = linear_inputs(site, site.rows("test").inputs()).cpu()
        logits = F.linear(inputs, self.head[HEAD_WEIGHT], self.head[HEAD_BIAS])
        answers = usual_decision(target)(target.probabilities(logits))
        if self.model.risk_shift is not None:
            logits += self.model.risk_shift
        first = Answers(tested.answers, tested.probabilities)
        second = Answers(answers.numpy(), target.probabilities(logits).numpy())
        labels = samples.labels[tested.rows]
        groups = None if samples.groups is None else samples.groups[tested.rows]
        sums = paired_sums(target, labels, first, second, groups, self.site_pairs)
        return {PAIRED_SUMS.name: torch.from_numpy(sums)}
