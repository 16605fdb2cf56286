"""The server's half of scoring: what to ask, and how a model did according to the totals."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.errors import DivergedError
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import (
    BUNDLED_COUNTS,
    CONFUSION_COUNTS,
    CROSS_SCORING,
    OUTCOME_COUNTS,
    SCORE_HISTOGRAMS,
    SITE_PAIRS,
    SUBGROUP_COUNTS,
    SUBGROUP_HISTOGRAMS,
    NoisyScore,
    Score,
)
from fedtail.privacy.accounting import ERROR_SCALE
from fedtail.scoring.bundles import BundledCounts
from fedtail.scoring.confusion import Confusion, from_tensor
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts
from fedtail.scoring.subgroup_scores import SUBGROUP_BINS
from fedtail.sums.federation import Federation
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import HELD_OUT, Tensors, counted_cells, under
from fedtail.sums.total import Total


@dataclass(frozen=True)
class Outcomes:
    """How a model did on one held-out side."""

    #: Without a global model, these are means over the sites' own.
    counts: OutcomeCounts
    #: The hits by class of each site's model in the schema's order, or one row for all sites.
    hits_by_model: Array
    #: For the final model: the confusion counts overall, and at each site that holds samples.
    confusion: Confusion | None
    confusion_by_client: dict[str, Confusion]
    #: For the final model on test samples, if every site allows histograms.
    evidence: ScoreEvidence | None
    #: For the final model on test samples: the outcome counts in each column's subgroups.
    subgroups: dict[str, Array]


def score_for(federation: Federation, schema: Schema, model: SentModel, **more: Any) -> Score:
    """Return the statistic that scores a model on every held-out side, with `more` fields."""
    sizes = federation.transport.sizes.values()
    sides = tuple(side for side in HELD_OUT if any(side in held for held in sizes))
    return Score(model, len(schema.target), schema.target.multi_label, sides, **more)


def outcomes_in(federation: Federation, score: Score, total: Total) -> dict[str, Outcomes]:
    """Return a model's outcomes by side, given the total of its `Score`."""
    federation.journal.note_absences(score.model.round, score, total)
    if total.invalid:
        raise predicts_nan(score.model.round)
    scored = [side for side in HELD_OUT if OUTCOME_COUNTS.key(side) in total.sums]
    return {side: _on_side(federation, score, total, side) for side in scored}


def noisy_outcomes(federation: Federation, model: SentModel, classes: int) -> dict[str, Outcomes]:
    """Return a private model's outcomes on the test units, from the sites' one release of them."""
    (released,) = federation.total(NoisyScore(model, classes)).sums.values()
    hits, *errors = released.numpy().clip(0)
    misses, false_alarms = np.array(errors) / ERROR_SCALE
    counts = OutcomeCounts(hits + misses, hits + false_alarms, hits)
    return {"test": Outcomes(counts, hits[None], None, {}, None, {})}


def predicts_nan(number: int) -> DivergedError:
    """Return the error for the model of this round."""
    return DivergedError(f"The model after round {number} predicts NaN. Try a lower --lr.")


def _on_side(federation: Federation, score: Score, total: Total, side: str) -> Outcomes:
    sums = total.sums
    counts = OutcomeCounts(*sums[OUTCOME_COUNTS.key(side)].numpy())
    hits_by_model = counts.hits[None]
    if CROSS_SCORING.key(side) in sums:
        hits_by_model = sums[CROSS_SCORING.key(side)].numpy()
    confusion = None
    if score.final:
        confusion = from_tensor(sums[CONFUSION_COUNTS.key(side)])
        if score.model.is_global:
            confusion = confusion.astype(np.int64)
    by_site = {
        name: from_tensor(shown[side])
        for name, shown in sorted(total.shown(CONFUSION_COUNTS).items())
        if side in shown and name not in federation.transport.pseudo_sites
    }
    if side != "test":
        return Outcomes(counts, hits_by_model, confusion, by_site, None, {})
    evidence = None if score.mix_ratio is None else _evidence(sums, score.classes)
    subgroups = {column: counts.numpy() for column, counts in under(SUBGROUP_COUNTS, sums).items()}
    return Outcomes(counts, hits_by_model, confusion, by_site, evidence, subgroups)


def _evidence(sums: Tensors, classes: int) -> ScoreEvidence:
    scores, risks = (sums[SCORE_HISTOGRAMS.key(name)] for name in ("scores", "risks"))
    by_bundle = {name: each.long().numpy() for name, each in under(BUNDLED_COUNTS, sums).items()}
    return ScoreEvidence(
        _histograms(scores, bins=len(scores) // (2 * classes)),
        _histograms(risks, bins=len(risks) // (2 * classes)),
        BundledCounts(**by_bundle) if by_bundle else None,
        site_pairs=sums[SITE_PAIRS.name].numpy() if SITE_PAIRS.name in sums else None,
        by_subgroup={
            column: _histograms(total, SUBGROUP_BINS)
            for column, total in under(SUBGROUP_HISTOGRAMS, sums).items()
        },
    )


def _histograms(total: Tensor, bins: int) -> ScoreHistograms:
    cells, counts = counted_cells(total)
    return ScoreHistograms(len(total) // (2 * bins), bins, cells, counts.astype(np.int64))
