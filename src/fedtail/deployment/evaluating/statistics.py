"""What an evaluation asks of its sites."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedtail.agreement.counts import SetUpStatistic
from fedtail.config.schema import Config
from fedtail.data.dataset import Array
from fedtail.deployment.evaluating.site_rows import SiteRows
from fedtail.deployment.evaluating.summary import RowCounts
from fedtail.deployment.outline import CONSENTS, IDENTITY, Consents
from fedtail.evaluation.predictions import Predictions
from fedtail.evaluation.score import (
    BUNDLED_COUNTS,
    CONFUSION_COUNTS,
    OUTCOME_COUNTS,
    PAIRED_SUMS,
    SCORE_HISTOGRAMS,
    SITE_PAIRS,
    Score,
)
from fedtail.models.input_form import InputForm
from fedtail.runs.disclosure import session_disclosure
from fedtail.scoring.histograms import ScoreHistograms, score_bins
from fedtail.scoring.paired import Answers, auroc_sums, paired_shape, paired_sums
from fedtail.scoring.scores import OutcomeCounts
from fedtail.scoring.within_sites import SitePairs
from fedtail.sums.checks import MOST_SAMPLES, counted
from fedtail.sums.policy import Disclosure
from fedtail.sums.schema import Schema
from fedtail.sums.site import Holdings, Samples, Site
from fedtail.sums.statistic import Entry, Item, Layout, Reply, SideSizes, Statistic, Tensors

ROW_COUNTS = Item(
    "row counts",
    "how many of its rows are scored in each class, left out or unusual; and whether it has "
    "any to score, repeated patients, new categories, or no record of its training rows",
    "a count for each class, and seven more",
)
RANK_DIFFERENCES = Item(
    "rank differences",
    "the summed squared differences between its rows' ranks under the two models",
    "a number for each class",
    optional=True,
)


def evaluation_disclosure(config: Config, models: int) -> Disclosure:
    """Return all that an evaluation of one model or two asks for."""
    statistics: list[type[Statistic]] = [Consents, ScoreRows, ScoreSaved]
    items = [IDENTITY, CONSENTS, ROW_COUNTS, OUTCOME_COUNTS, CONFUSION_COUNTS]
    items += [SCORE_HISTOGRAMS, SITE_PAIRS, BUNDLED_COUNTS]
    if models == 2:
        statistics += [CompareModels, CompareRanks]
        items += [PAIRED_SUMS, RANK_DIFFERENCES]
    by_name = {item.name: item for item in items}
    return Disclosure.of(statistics, by_name) | session_disclosure(config)


def _rows_of(site: Site) -> SiteRows:
    assert isinstance(site.raw, SiteRows)
    return site.raw


@dataclass(frozen=True)
class ScoreRows(SetUpStatistic):
    """Apply the models to your rows, keep their answers, and count the rows."""

    name = "score rows"
    items = (ROW_COUNTS,)
    #: The bytes of each model's file.
    models: tuple[Tensor, ...]
    tally_size: int

    def layout(self) -> Layout:
        return {
            ROW_COUNTS.key("scored"): Entry((self.tally_size,), torch.int64),
            ROW_COUNTS.key("other"): Entry((len(RowCounts._fields),), torch.int64),
        }

    def compute(self, site: Site) -> Tensors:
        rows = _rows_of(site)
        counts = rows.score([content.numpy().tobytes() for content in self.models])
        least = site.policy.min_count or 0
        of_rows = ("trained", "of_other_classes", "unusual")
        counts = counts._replace(**{name: 0 for name in of_rows if getattr(counts, name) < least})
        tally = rows.metadata().target.tally(rows.predictions(0).labels)
        return {
            ROW_COUNTS.key("scored"): torch.from_numpy(tally).long(),
            ROW_COUNTS.key("other"): torch.tensor(counts),
        }

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        for count in torch.cat(reply.tensors()).tolist():
            counted(count, 0, MOST_SAMPLES, "rows")


@dataclass(frozen=True)
class ScoreSaved(Score):
    """A run's `Score`, of the answers that a site has kept. All its scored rows are test rows."""

    name = "score saved answers"
    #: Which of the plan's models. The field `model` stays empty.
    position: int = 0

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return True

    def layout(self) -> Layout:
        return _for_every_site(super().layout())

    def shown_layout(self) -> Layout:
        return _for_every_site(super().shown_layout())

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        (site,) = sites
        metadata, predicted = _rows_of(site).metadata(), _rows_of(site).predictions(self.position)
        rows, groups = np.arange(len(predicted.labels)), predicted.groups
        if groups is None and self.bundles:
            groups = _rows_of(site).each_alone()
        scaling = metadata.preprocessing
        inputs = InputForm(kind=scaling.kind, shape=scaling.shape)
        schema = Schema(scaling.form, scaling, inputs, metadata.target, sizes={})
        holdings = Holdings(schema, Samples(np.zeros(0), predicted.labels, {}, groups=groups))
        tested = Predictions(rows, predicted.answers, predicted.risks, None)
        return [self._reply(replace(site, _holdings=holdings), {"test": tested})]

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        outcomes = OutcomeCounts(*reply.summed[OUTCOME_COUNTS.key("test")].numpy())
        super().check(reply, {"test": round(outcomes.samples)})


def _for_every_site(layout: Layout) -> Layout:
    """Return a layout that a site with no rows to score has too, so that this does not show."""
    return {key: replace(entry, side=None) for key, entry in layout.items()}


@dataclass(frozen=True)
class CompareModels(SetUpStatistic):
    """The sums behind the paired differences of two models."""

    name = "compare models"
    items = (PAIRED_SUMS,)
    classes: int
    site_pairs: SitePairs

    def layout(self) -> Layout:
        return {PAIRED_SUMS.name: Entry(paired_shape(self.classes), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        rows = _rows_of(site)
        own, other = rows.predictions(0), rows.predictions(1)
        models = Answers(own.answers, own.risks), Answers(other.answers, other.risks)
        sums = paired_sums(rows.metadata().target, own.labels, *models, own.groups, self.site_pairs)
        return {PAIRED_SUMS.name: torch.from_numpy(sums)}


@dataclass(frozen=True)
class CompareRanks(SetUpStatistic):
    """The variance of the difference between two models' AUROCs over all sites."""

    name = "compare ranks"
    items = (RANK_DIFFERENCES,)
    classes: int
    #: The `cells` and `counts` of each model's score histograms over all sites, as two rows.
    histograms: tuple[Tensor, ...]

    def layout(self) -> Layout:
        return {RANK_DIFFERENCES.name: Entry((self.classes,), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        rows, bins = _rows_of(site), score_bins(self.classes)
        own, other = rows.predictions(0), rows.predictions(1)
        overall = [ScoreHistograms(self.classes, bins, *both.numpy()) for both in self.histograms]
        risks: list[Array] = [own.risks, other.risks]
        variances = auroc_sums(rows.metadata().target, own.labels, risks, own.groups, overall)
        return {RANK_DIFFERENCES.name: torch.from_numpy(variances)}
