"""The server's half of scoring: asking the holders of held-out samples, and reading the totals."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.errors import DivergedError
from fedtail.federation.held_out import OUTCOMES, RISKS, SCORES
from fedtail.federation.loop import Federation
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CONFUSION_COUNTS,
    CROSS_SCORING,
    OUTCOME_COUNTS,
    PERSONAL_TENSORS,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    Broadcast,
    Grouped,
    NoisyScore,
    Personal,
    Score,
    counted_cells,
)
from fedtail.federation.totals import Total
from fedtail.methods.views import Tensors
from fedtail.privacy.accounting import ERROR_SCALE
from fedtail.scoring.bundles import BundledCounts
from fedtail.scoring.confusion import Confusion, from_tensor
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts


@dataclass(frozen=True)
class Outcomes:
    """How a model did on one held-out split."""

    #: Without a global model, these are means over the clients' own.
    counts: OutcomeCounts
    #: The hits by class of each client's model in the job's order, or one row for all clients.
    hits_by_model: Array
    #: For the final model: the confusion counts overall, and at each client that holds samples.
    confusion: Confusion | None
    confusion_by_client: dict[str, Confusion]
    #: For the final model on test samples, if every site allows histograms.
    evidence: ScoreEvidence | None
    #: For the final model on test samples: the outcome counts in each column's subgroups.
    subgroups: dict[str, Array]


def personal_models(federation: Federation, broadcast: Broadcast, everyone: bool) -> Tensors | None:
    """Return the clients' personal tensors, stacked in the job's order. None if one is missing.

    They are gathered only to be scored and saved, so they do not count as the method's traffic.
    """
    if broadcast.round in federation.personal:
        return federation.personal[broadcast.round]
    request = Personal(broadcast)
    total = federation.clients.total(request, federation.job.order, everyone=everyone)
    if total.invalid:
        raise _predicts_nan(broadcast)
    if total.absent:
        federation.partial_totals.append((request, total))
        return None
    models = list(total.shown(PERSONAL_TENSORS).values())
    stacked = {name: _padded_stack([model[name] for model in models]) for name in models[0]}
    federation.personal = {broadcast.round: stacked}
    return stacked


def _padded_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors. Where clients' buffers differ in size, the smaller ones end in zeros."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stack = tensors[0].new_zeros(len(tensors), *largest)
    for index, tensor in enumerate(tensors):
        stack[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return stack


def score_model(federation: Federation, request: Score) -> dict[str, Outcomes]:
    """Return a model's outcomes by split. For the final model, every holder must take part."""
    job, clients = federation.job, federation.clients
    holders = list(clients.held_out)
    if job.has_personal_models and CROSS_SCORING in job.allowed:
        personal = personal_models(federation, request.broadcast, request.final)
        if personal is None:
            return {}
        total = clients.total(replace(request, personal=personal), holders, everyone=request.final)
    elif job.has_global_model:
        total = clients.total(request, holders, everyone=request.final)
    else:
        total = _score_each_at_home(federation, request)
    federation.account(request, total)
    if total.invalid:
        raise _predicts_nan(request.broadcast)
    scored = total.sums.get(OUTCOME_COUNTS, {})
    splits = [split for split in ("validation", "test") if split in scored]
    return {split: _outcomes(federation, total, split) for split in splits}


def score_with_noise(federation: Federation, request: NoisyScore) -> dict[str, Outcomes]:
    """Return a private model's outcomes on the test units, from the sites' one release of them."""
    total = federation.clients.total(request, federation.job.order, everyone=True)
    federation.account(request, total)
    hits, *errors = total.sums[OUTCOME_COUNTS]["test"].numpy().clip(0)
    misses, false_alarms = np.array(errors) / ERROR_SCALE
    counts = OutcomeCounts(hits + misses, hits + false_alarms, hits)
    return {"test": Outcomes(counts, hits[None], None, {}, None, {})}


def _score_each_at_home(federation: Federation, request: Score) -> Total:
    """Score each personal model on its own site's samples, where they may not travel.

    A site that took no part in training has no model. It scores only the final ones, which the
    server has by then.
    """
    job, clients = federation.job, federation.clients
    trained = [name for name in clients.held_out if name in job.position]
    untrained = [name for name in clients.held_out if name not in job.position]
    total = clients.total(request, trained, everyone=request.final)
    if not (untrained and request.final):
        total.absent += untrained
        return total
    personal = personal_models(federation, request.broadcast, everyone=True) or {}
    return clients.total(replace(request, personal=personal), untrained, everyone=True, onto=total)


def _outcomes(federation: Federation, total: Total, split: str) -> Outcomes:
    counts = OutcomeCounts(*total.sums[OUTCOME_COUNTS][split].numpy())
    hits_by_model = counts.hits[None]
    if CROSS_SCORING in total.sums:
        hits_by_model = total.sums[CROSS_SCORING][split].numpy()
    confusion = None
    if CONFUSION_COUNTS in total.sums:
        confusion = from_tensor(total.sums[CONFUSION_COUNTS][split])
        if federation.job.has_global_model:
            confusion = confusion.astype(np.int64)
    by_client = {
        name: from_tensor(shown[split])
        for name, shown in sorted(total.shown(CONFUSION_COUNTS).items())
        if split in shown and name not in federation.clients.stand_ins
    }
    evidence = None
    if split == "test" and SCORE_HISTOGRAMS in total.sums:
        evidence = _evidence(total.sums, len(counts.hits))
    by_column = total.sums.get(SUBGROUP_COUNTS, {}) if split == "test" else {}
    subgroups = {column: summed.numpy() for column, summed in by_column.items()}
    return Outcomes(counts, hits_by_model, confusion, by_client, evidence, subgroups)


def _evidence(sums: Grouped, classes: int) -> ScoreEvidence:
    def histograms(key: str) -> ScoreHistograms:
        vector = sums[SCORE_HISTOGRAMS][key]
        cells, counts = counted_cells(vector)
        return ScoreHistograms(
            classes, len(vector) // (2 * classes), cells, counts.astype(np.int64)
        )

    bundled = None
    if BUNDLED_COUNTS in sums:
        counts = (sums[BUNDLED_COUNTS][key].long().numpy() for key in (OUTCOMES, SCORES, RISKS))
        bundled = BundledCounts(*counts)
    return ScoreEvidence(histograms(SCORES), histograms(RISKS), bundled)


def _predicts_nan(broadcast: Broadcast) -> DivergedError:
    return DivergedError(f"The model after round {broadcast.round} predicts NaN. Try a lower --lr.")
