"""The statistics that score a model: counts of its outcomes on held-out samples."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.errors import RefusalError
from fedtail.evaluation.predictions import Predictions, SentModel, predict
from fedtail.privacy.accounting import ERROR_SCALE, unit_weights
from fedtail.scoring.bundles import MOST_CLASSES, BundledCounts
from fedtail.scoring.confusion import confusion_of, confusion_shape, to_tensor
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts
from fedtail.scoring.subgroup_scores import SUBGROUP_BINS, subgroup_histograms
from fedtail.scoring.within_sites import PAIR_FIELDS, SitePairs
from fedtail.sums.checks import counted
from fedtail.sums.cluster_models import CLUSTER
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import (
    HELD_OUT,
    Entry,
    Item,
    Layout,
    Level,
    RejectedError,
    Reply,
    Side,
    SideSizes,
    Statistic,
    Tensors,
    listed_values,
    sparse_counts,
    under,
)

OUTCOME_COUNTS = Item(
    "outcome counts",
    "for each class, how many held-out samples have it, were given it, and both",
    "up to five counts for each class",
)
CONFUSION_COUNTS = Item(
    "confusion counts",
    "how many held-out samples of each class are taken for each class",
    "a count for each pair of classes",
)
SCORE_HISTOGRAMS = Item(
    "score histograms",
    "histograms of its test samples' risks, which can show single ones",
    "up to 8,000 counts for each class",
    optional=True,
)
BUNDLED_COUNTS = Item(
    "counts by group",
    "counts of right and wrong predictions in 64 random sets of patients, which can hold just one",
    "about 10,000 counts for each class",
    optional=True,
)
SITE_PAIRS = Item(
    "pairs within sites",
    "how many pairs of a case and a non-case its test samples make, and how many are ranked right",
    "four numbers for each class",
    optional=True,
)
PAIRED_SUMS = Item(
    "paired sums",
    "two models' summed losses, hits and rightly ranked pairs, and their squared differences",
    "about 15 numbers for each class",
    optional=True,
    whole_classes=True,
)
SUBGROUP_COUNTS = Item(
    "subgroup counts",
    "its patients and outcomes by subgroup, however few those are",
    "up to five counts for each class and subgroup",
)
SUBGROUP_HISTOGRAMS = Item(
    "subgroup histograms",
    "coarse histograms of its test samples' risks by subgroup, which can show single ones",
    f"{2 * SUBGROUP_BINS} counts for each class and subgroup",
    optional=True,
)
CROSS_SCORING = Item(
    "personal models scored at other sites",
    "its own model goes to the other sites, and it scores theirs",
    "its model, and a count for each class and site",
    Level.BY_SITE,
    optional=True,
    whole_classes=True,
)
NOISY_OUTCOMES = Item(
    OUTCOME_COUNTS.name,
    "each class's hits, misses and false alarms on its test samples, with noise",
    "three numbers for each class",
    budget_share=1.0,
)


@dataclass(frozen=True)
class Score(Statistic):
    """A model's outcomes on each held-out side, and for the saved model all other evidence."""

    name = "score"
    rejects_outliers = False
    items = (
        *(OUTCOME_COUNTS, CONFUSION_COUNTS, SCORE_HISTOGRAMS),
        *(BUNDLED_COUNTS, SITE_PAIRS, SUBGROUP_COUNTS, SUBGROUP_HISTOGRAMS, CROSS_SCORING),
    )
    model: SentModel
    classes: int
    multi_label: bool
    #: The held-out sides that any site has.
    sides: tuple[Side, ...]
    #: Whether this is the saved model, for which confusion counts are wanted too.
    final: bool = False
    #: Whether to count the hits of each of the personal models that come with it.
    by_model: bool = False
    #: If histograms are wanted: what moves the risks to the class mix at which they are judged.
    mix_ratio: Tensor | None = None
    #: Whether those come with counts by bundle of patients.
    bundles: bool = False
    subgroups: list[Subgrouping] = field(default_factory=list)
    #: Whether each subgroup's counts come with histograms.
    subgroup_histograms: bool = False
    site_pairs: SitePairs | None = None

    @classmethod
    def disclosed(cls, schema: Schema) -> Sequence[Item]:
        items = [OUTCOME_COUNTS, CONFUSION_COUNTS, SCORE_HISTOGRAMS, SITE_PAIRS]
        if schema.scores_by_group and len(schema.target) <= MOST_CLASSES:
            items.append(BUNDLED_COUNTS)
        return items

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return any(side in sides for side in HELD_OUT)

    def treats_alike(self, sites: Collection[str]) -> bool:
        return self.model.is_same_for_all

    def implied_items(self) -> Sequence[Item]:
        return () if self.model.clusters is None else (CLUSTER,)

    def payload(self) -> Iterable[Tensor]:
        # Personal models travel only to be scored, so they are no part of the method's cost.
        return self.model.tensors.values()

    def sends_once(self) -> bool:
        return self.final

    def layout(self) -> Layout:
        fields = 5 if self.multi_label else 3
        layout = {}
        for side in self.sides:
            layout[OUTCOME_COUNTS.key(side)] = Entry((fields, self.classes), side=side)
            if self.final:
                layout[CONFUSION_COUNTS.key(side)] = Entry(self._confusion_shape, side=side)
            if self.by_model:
                models = self.model.personal_models
                layout[CROSS_SCORING.key(side)] = Entry((models, self.classes), side=side)
        if self.site_pairs is not None:
            layout[SITE_PAIRS.name] = Entry(
                (PAIR_FIELDS, self.classes), any_scale=True, side="test"
            )
        counts: dict[str, tuple[int, ...]] = {}
        if self.mix_ratio is not None:
            lengths = ScoreEvidence.sizes(self.classes)
            counts |= {SCORE_HISTOGRAMS.key(name): (length,) for name, length in lengths.items()}
        if self.bundles:
            shapes = BundledCounts.shapes(self.classes, self.multi_label)
            counts |= {BUNDLED_COUNTS.key(name): shape for name, shape in shapes.items()}
        for by in self.subgroups:
            counts[SUBGROUP_COUNTS.key(by.column)] = fields, len(by.titles), self.classes
            if self.subgroup_histograms:
                cells = len(by.titles) * self.classes * 2 * SUBGROUP_BINS
                counts[SUBGROUP_HISTOGRAMS.key(by.column)] = (cells,)
        return layout | {
            key: Entry(shape, torch.int32, side="test") for key, shape in counts.items()
        }

    def shown_layout(self) -> Layout:
        if not self.final:
            return {}
        shape = self._confusion_shape
        return {CONFUSION_COUNTS.key(s): Entry(shape, torch.int64, side=s) for s in self.sides}

    @property
    def _confusion_shape(self) -> tuple[int, int]:
        return confusion_shape(self.classes, self.multi_label)

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        found = predict(self.model, sites)
        return [self._reply(site, found[site.name]) for site in sites]

    def _reply(self, site: Site, by_side: Mapping[str, Predictions]) -> Reply:
        target, samples = site.schema.target, site.holdings.samples
        reply = Reply(site.name)
        for side, predictions in by_side.items():
            if not np.isfinite(predictions.probabilities).all():
                return Reply(site.name, {OUTCOME_COUNTS.key(side): torch.tensor(torch.nan)})
            truth = samples.labels[predictions.rows]
            for item, counts in self._outcomes(target, truth, predictions):
                reply.summed[item.key(side)] = counts.double()
            if self.final:
                confusion = confusion_of(truth, predictions.answers, target)
                reply.shown[CONFUSION_COUNTS.key(side)] = to_tensor(confusion)
        if "test" in by_side:
            reply.summed |= self._evidence(site, by_side["test"])
            reply.summed |= self._pairs(site, by_side["test"])
            reply.summed |= self._by_subgroup(site, by_side["test"])
        return reply

    def _outcomes(
        self, target: Target, truth: Array, predictions: Predictions
    ) -> list[tuple[Item, Tensor]]:
        """Return one side's counts. Without a global model, they are means over the models."""
        personal = predictions.personal_answers
        by_model = predictions.answers[None]
        if personal is not None and not self.model.is_global:
            by_model = personal
        repeated_truth, answers = np.concatenate([truth] * len(by_model)), np.concatenate(by_model)
        stacked = OutcomeCounts.of(target, repeated_truth, answers).stacked()
        counts = [(OUTCOME_COUNTS, torch.from_numpy(stacked / len(by_model)))]
        if self.final:
            confusion = to_tensor(confusion_of(repeated_truth, answers, target))
            counts.append((CONFUSION_COUNTS, confusion.double() / len(by_model)))
        if personal is not None and self.by_model:
            hits = [target.hits(truth, given) for given in personal]
            counts.append((CROSS_SCORING, torch.from_numpy(np.stack(hits))))
        return counts

    def _evidence(self, site: Site, tested: Predictions) -> Tensors:
        """Return the histograms of the test samples, and any counts by bundle."""
        if self.mix_ratio is None:
            return {}
        samples = site.holdings.samples
        groups = None
        if self.bundles and samples.groups is not None:
            groups = samples.groups[tested.rows]
        evidence = ScoreEvidence.of(
            site.schema.target,
            samples.labels[tested.rows],
            tested.answers,
            tested.probabilities,
            self.mix_ratio.numpy(),
            groups,
        )
        sent = {}
        for name, histograms in (("scores", evidence.scores), ("risks", evidence.risks)):
            sent[SCORE_HISTOGRAMS.key(name)] = _as_sent(histograms)
        if evidence.bundled is not None:
            for name, by_bundle in vars(evidence.bundled).items():
                sent[BUNDLED_COUNTS.key(name)] = torch.from_numpy(by_bundle).int()
        return sent

    def _pairs(self, site: Site, tested: Predictions) -> Tensors:
        """Return the sums behind the AUROC within sites, if they are wanted."""
        if self.site_pairs is None:
            return {}
        target, samples = site.schema.target, site.holdings.samples
        labels = samples.labels[tested.rows]
        groups = None if samples.groups is None else samples.groups[tested.rows]
        sums = self.site_pairs.sums(target, labels, tested.probabilities, groups)
        return {SITE_PAIRS.name: torch.from_numpy(sums)}

    def _by_subgroup(self, site: Site, tested: Predictions) -> Tensors:
        """Return the outcome counts of each column's subgroups, and any histograms of theirs."""
        target, samples = site.schema.target, site.holdings.samples
        truth, sent = samples.labels[tested.rows], {}
        for by in self.subgroups:
            members = by.positions(samples.subgroups[by.column][tested.rows])
            counts = target.outcomes_by_holder(truth, tested.answers, members, len(by.titles))
            sent[SUBGROUP_COUNTS.key(by.column)] = torch.from_numpy(counts).int()
            if self.subgroup_histograms:
                risks = tested.probabilities
                histograms = subgroup_histograms(target, truth, risks, members, len(by.titles))
                sent[SUBGROUP_HISTOGRAMS.key(by.column)] = _as_sent(histograms)
        return sent

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        if any((listed_values(tensor) < 0).any() for tensor in reply.tensors()):
            raise RejectedError("it sent a count below zero")
        # Each of several labels is a question about every sample.
        questions = self.classes if self.multi_label else 1
        for side, outcomes in under(OUTCOME_COUNTS, reply.summed).items():
            _check_outcomes(outcomes, sizes[side], f"{side} samples")
        for tensors in (reply.summed, reply.shown):
            for side, confusion in under(CONFUSION_COUNTS, tensors).items():
                answers, expected = _rounded_sum(confusion), sizes[side] * questions
                counted(answers, expected, expected, f"{side} samples")
        if "test" in sizes:
            self._check_evidence(reply.summed, sizes["test"])

    def _check_evidence(self, summed: Tensors, samples: int) -> None:
        scores = round(OutcomeCounts(*summed[OUTCOME_COUNTS.key("test")].numpy()).known.sum())
        for item in (SCORE_HISTOGRAMS, BUNDLED_COUNTS):
            for name, counts in under(item, summed).items():
                if name == "outcomes":
                    _check_outcomes(counts, samples, "test samples in its groups")
                else:
                    counted(_rounded_sum(counts), scores, scores, "scores in its histograms")
        for counts in under(SUBGROUP_HISTOGRAMS, summed).values():
            counted(_rounded_sum(counts), scores, scores, "scores in its subgroups' histograms")
        if SITE_PAIRS.name in summed:
            pairs, concordant, *_ = summed[SITE_PAIRS.name]
            if (concordant > pairs).any() or (pairs > samples**2 / 4).any():
                raise RejectedError("it counts more pairs than its test samples make")
        for by_subgroup in under(SUBGROUP_COUNTS, summed).values():
            _check_outcomes(by_subgroup, samples, "test samples in its subgroups")


def _as_sent(histograms: ScoreHistograms) -> Tensor:
    return sparse_counts(histograms.cells, histograms.counts, histograms.size).int()


def _rounded_sum(counts: Tensor) -> int:
    return round(float(listed_values(counts).double().sum()))


def _check_outcomes(stacked: Tensor, samples: int, what: str) -> None:
    """Reject outcome counts, whole or part by part, that cannot be those of so many samples."""
    support, answered, hits, *rest = stacked.double()
    if (hits > torch.minimum(support, answered)).any():
        raise RejectedError("it counts more hits than samples")
    totals = [support.sum(), answered.sum()]
    if rest:
        others, unknown = rest
        if (answered - hits > others).any():
            raise RejectedError("it counts more false alarms than samples")
        totals = list((support + others + unknown).view(-1, support.shape[-1]).sum(dim=0))
    for total in totals:
        counted(round(float(total)), samples, samples, what)


@dataclass(frozen=True)
class NoisyScore(Statistic):
    """At a private run's real sites: each class's hits, misses and false alarms.

    A wrong answer is both a miss and a false alarm. It adds `ERROR_SCALE` to each, so that a record
    or patient moves the counts by a length of at most 1.
    """

    #: Sites' ledgers store this name.
    name = "noisy score"
    items = (NOISY_OUTCOMES,)
    budget_side = "test"
    model: SentModel
    classes: int

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return True

    def layout(self) -> Layout:
        return {NOISY_OUTCOMES.name: Entry((3, self.classes))}

    def compute(self, site: Site) -> Tensors:
        loaded, samples, classes = site.holdings.model, site.holdings.samples, self.classes
        loaded.receive(self.model.tensors)
        # A model of another shape must fail here, and not on some rows and their answers.
        blank = torch.zeros(1, *site.schema.inputs.shape, dtype=loaded.dtype, device=loaded.device)
        if classes != len(site.schema.target) or loaded.forward(blank)[1].shape != (1, classes):
            raise RefusalError("the model to score does not have the schema's shape")
        rows = site.rows("test").positions
        answers = truth = samples.labels[rows]
        if len(rows):
            logits = loaded.logits(torch.from_numpy(rows).to(loaded.device))
            answers = MOST_PROBABLE(logits).cpu().numpy()
        weights = unit_weights(None if samples.groups is None else samples.groups[rows], len(rows))
        errors = ERROR_SCALE * weights * (answers != truth)
        counts = [
            np.bincount(truth, weights * (answers == truth), classes),
            np.bincount(truth, errors, classes),
            np.bincount(answers, errors, classes),
        ]
        return {NOISY_OUTCOMES.name: torch.tensor(np.stack(counts)).double()}
