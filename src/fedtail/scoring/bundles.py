"""Widening intervals for repeated patients, by the design effect.

Each patient is hashed into one of 64 bundles, and sites count their outcomes by bundle. The counts
add up even where a patient visits several sites. Bundles are independent, so their spread gives a
score's variance. The design effect is the ratio of that variance to the variance of independent
samples.

The scores of sites and subgroups use the design effect of all samples. With more than 128 classes,
samples are taken to be independent.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.histograms import ClassHistogram, cells_of, chunks
from fedtail.scoring.intervals import margin_of
from fedtail.scoring.scores import OutcomeCounts

BUNDLES = 64
#: With more classes, nothing is counted by bundle, and intervals take samples to be independent.
MOST_CLASSES = 128
#: A ratio of two variances needs only coarse bins. With fewer for the scores, a rare class falls
#: into one or two of them, and its AUROC's interval comes out too narrow.
_SCORE_BINS, _RISK_BINS = 64, 16
#: Multiplying by this spreads whole numbers in any pattern over a hash's highest bits.
_SPREADER = np.uint64(0xD1342543DE82EF95)


@dataclass(frozen=True)
class BundledCounts:
    """A model's outcomes and histograms, for each bundle of groups."""

    #: As (field of `OutcomeCounts`, bundle, class).
    outcomes: Array
    #: Each as (bundle, class, is a case, bin).
    scores: Array
    risks: Array

    @classmethod
    def of(
        cls,
        target: Target,
        labels: Array,
        groups: Array,
        answers: Array,
        probabilities: Array,
        mix_ratio: Array,
    ) -> Self:
        """Count these samples by the bundles of their groups."""
        bundles = _bundles_of(groups)
        outcomes = target.outcomes_by_holder(labels, answers, bundles, BUNDLES)

        def histograms(bins: int, ratio: Array | None) -> Array:
            counts = np.zeros((BUNDLES, len(target), 2, bins), np.int32)
            for rows in chunks(probabilities):
                cells = cells_of(target, labels[rows], probabilities[rows], bins, ratio)
                known = target.is_known(labels[rows])
                np.add.at(counts.reshape(BUNDLES, -1), (bundles[rows, None], cells), known)
            return counts

        return cls(outcomes, histograms(_SCORE_BINS, None), histograms(_RISK_BINS, mix_ratio))

    @staticmethod
    def shapes(classes: int, multi_label: bool) -> dict[str, tuple[int, ...]]:
        """Return the shape of each array that `of` gives, by its field."""
        # Several labels also count the samples that lack a label, and those where it is unknown.
        outcome_fields = 5 if multi_label else 3
        return {
            "outcomes": (outcome_fields, BUNDLES, classes),
            "scores": (BUNDLES, classes, 2, _SCORE_BINS),
            "risks": (BUNDLES, classes, 2, _RISK_BINS),
        }

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.outcomes + other.outcomes, self.scores + other.scores, self.risks + other.risks
        )

    @property
    def outcome_counts(self) -> OutcomeCounts:
        """Return the outcomes, each as (class, bundle)."""
        return OutcomeCounts(*self.outcomes.transpose(0, 2, 1))


def over_all_bundles(counts: Array) -> tuple[ClassHistogram, Array]:
    """Return one class's histogram, and its counts by bundle in the same bins."""
    places = np.flatnonzero(counts.sum(axis=(0, 1)))[::-1]
    by_bundle = counts[:, :, places].astype(float)
    return ClassHistogram(places, counts.shape[-1], *by_bundle.sum(axis=0)), by_bundle


def design_effect(counts: Array, influence: Array, cases: Array) -> float:
    """Return the factor by which groups raise a score's variance, which is at least 1.

    `counts` has each bundle's samples by kind, and `influence` says how one sample of each kind
    moves the score. `cases` are each bundle's samples of the kind that the score rests on. Where
    a few bundles hold most of those, the factor grows as Student's t does (Korn and Graubard).
    """
    counts, influence = counts.reshape(BUNDLES, -1), influence.ravel()
    independent = counts.sum(axis=0) @ influence**2
    if np.count_nonzero(cases) < 2:
        return max(float(cases.sum()), 1.0)
    if independent < 1e-24:
        # The samples show no spread to learn from, so a group's samples count as one.
        return float(group_size(cases))
    # A large bundle pulls the score towards itself, which hides that share of its deviation.
    shares = cases / cases.sum()
    grouped = (np.square(counts @ influence) / (1 - shares)).sum()
    worth = max(round(1 / (shares @ shares)), 2)
    widening = margin_of(1.0, worth) / margin_of(1.0, int(cases.sum()))
    return max(float(grouped / independent) * widening**2, 1.0)


def rate_effect(events: Array, trials: Array) -> float:
    """Return the design effect of a share, given its events and trials in each bundle."""
    share = events.sum() / max(trials.sum(), 1)
    counts = np.stack([events, trials - events], axis=1)
    return design_effect(counts, np.array([1 - share, -share]), trials)


def group_size(samples: Array) -> int:
    """Return about how many samples are in a sample's group, given each bundle's number.

    Groups of sizes m that fall at random give the bundles a summed squared deviation of Σ m².
    """
    return max(round(BUNDLES * samples.var(ddof=1) / max(samples.sum(), 1)), 1)


def _bundles_of(groups: Array) -> Array:
    mixed = groups.astype(np.uint64) * _SPREADER
    mixed = (mixed ^ (mixed >> np.uint64(32))) * _SPREADER
    bundles: Array = (mixed // np.uint64(2**64 // BUNDLES)).astype(np.int64)
    return bundles
