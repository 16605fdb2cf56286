"""The client's half of scoring: predicting its held-out samples, and counting the outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.subgroups import Subgrouping
from fedtail.data.targets import Target
from fedtail.federation.job import Job
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CONFUSION_COUNTS,
    CROSS_SCORING,
    OUTCOME_COUNTS,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    Grouped,
    Reply,
    Score,
    sparse_counts,
)
from fedtail.federation.workspace import Samples, Workspace
from fedtail.methods.views import Tensors
from fedtail.privacy.accounting import ERROR_SCALE, unit_weights
from fedtail.scoring.confusion import confusion_of, to_tensor
from fedtail.scoring.decisions import MOST_PROBABLE, usual_decision
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.histograms import ScoreHistograms
from fedtail.scoring.scores import OutcomeCounts

#: The tensors of the items `SCORE_HISTOGRAMS` and `BUNDLED_COUNTS`.
SCORES, RISKS, OUTCOMES = "scores", "risks", "outcomes"
_NO_OWN_MODEL = -1


@dataclass(frozen=True)
class Predictions:
    """What the models say of one holder's samples in one split."""

    rows: Array
    #: The global model's. Without one, the holder's own model's, or else by the mean over all.
    answers: Array
    #: Likewise. They are risks if the request has a `risk_shift`.
    probabilities: Array
    #: The answers of each personal model that came with the request, as (model, sample).
    personal_answers: Array | None


def predict(
    workspace: Workspace, request: Score, holders: Sequence[str], split: str
) -> Iterator[tuple[str, Predictions]]:
    """Yield the predictions for each of these holders that has samples in the split.

    Their samples go through each model together, which is quicker when there are many.
    """
    job, held_out = workspace.job, workspace.samples.held_out
    rows = {name: held_out[name][split] for name in holders if split in held_out[name]}
    if not rows:
        return
    sizes = [len(held) for held in rows.values()]
    on_device = torch.from_numpy(np.concatenate(list(rows.values()))).to(workspace.device)
    by_model = None
    if request.personal:
        owners = np.repeat([job.position.get(name, _NO_OWN_MODEL) for name in rows], sizes)
        answers, probabilities, by_model = _under_personal_models(
            workspace, request, on_device, owners
        )
    if job.has_global_model or not request.personal:
        model = 0 if job.has_global_model else job.position[holders[0]]
        answers, probabilities = _under_one_model(workspace, request, on_device, model)

    start = 0
    for name, held in rows.items():
        span = slice(start, start + len(held))
        start += len(held)
        personal_answers = None if by_model is None else by_model[:, span]
        yield name, Predictions(held, answers[span], probabilities[span], personal_answers)


def _under_one_model(
    workspace: Workspace, request: Score, rows: Tensor, model: int
) -> tuple[Array, Array]:
    """Return the answers and probabilities of the model that the workspace holds."""
    target = workspace.job.target
    probabilities = torch.empty(len(rows), len(target), dtype=workspace.dtype)
    answers = []
    parts = probabilities.split(workspace.pass_size)
    for part, (_, logits) in zip(parts, workspace.passes(rows), strict=True):
        preferences, stated = _preferred_and_stated(target, request, logits, model)
        answers.append(usual_decision(target)(preferences))
        part.copy_(stated)
    return torch.cat(answers).numpy(), probabilities.numpy()


def _under_personal_models(
    workspace: Workspace, request: Score, rows: Tensor, owners: Array
) -> tuple[Array, Array, Array]:
    """Return each row's answer and probabilities by its owner's model, and all models' answers."""
    job = workspace.job
    models = len(job.order)
    only_heads_differ = all(name.startswith("head.") for name in request.personal)
    features = workspace.features(rows) if only_heads_differ else None
    mean_preferences = mean_stated = torch.zeros(())
    answers = []
    for index in range(models):
        workspace.load({name: stack[index] for name, stack in request.personal.items()})
        with torch.no_grad():
            logits = workspace.logits(rows) if features is None else workspace.model.head(features)
        preferences, stated = _preferred_and_stated(job.target, request, logits, index)
        shares = (owners == index) + (owners == _NO_OWN_MODEL) / models
        weights = torch.from_numpy(shares).to(stated)[:, None]
        mean_preferences = mean_preferences + weights * preferences
        mean_stated = mean_stated + weights * stated
        answers.append(MOST_PROBABLE(preferences))
    shared = request.broadcast.model
    workspace.load({name: shared[name] for name in request.personal if name in shared})
    owners_answers = MOST_PROBABLE(mean_preferences).numpy()
    return owners_answers, mean_stated.numpy(), torch.stack(answers).numpy()


def _preferred_and_stated(
    target: Target, request: Score, logits: Tensor, model: int
) -> tuple[Tensor, Tensor]:
    """Return the probabilities that a model decides by, and those that it states."""

    def shifted(shifts: Tensor) -> Tensor:
        # A global model has the only row, which then stands for any personal ones too.
        shift = shifts[min(model, len(shifts) - 1)]
        return target.probabilities(logits.cpu() + shift.to(logits.dtype))

    preferences = shifted(torch.zeros(1, 1) if request.shift is None else request.shift)
    return preferences, preferences if request.risk_shift is None else shifted(request.risk_shift)


def score_reply(
    job: Job, request: Score, holder: str, samples: Samples, by_split: Mapping[str, Predictions]
) -> Reply:
    """Return a holder's counts."""
    reply = Reply(holder)
    for split, predictions in by_split.items():
        if not np.isfinite(predictions.probabilities).all():
            return Reply(holder, summed={OUTCOME_COUNTS: {split: torch.tensor(torch.nan)}})
        truth = samples.labels[predictions.rows]
        answers = predictions.answers
        for item, counts in _summed_counts(job, request, truth, answers, predictions).items():
            reply.summed.setdefault(item, {})[split] = counts.double()
        if request.final:
            confusion = to_tensor(confusion_of(truth, answers, job.target))
            reply.shown.setdefault(CONFUSION_COUNTS, {})[split] = confusion
        if split == "test" and request.mix_ratio is not None:
            reply.summed |= _evidence(job, request.mix_ratio, samples, predictions, answers)
        if split == "test" and request.subgroups:
            reply.summed[SUBGROUP_COUNTS] = {
                by.column: _by_subgroup(job, by, samples, predictions.rows, answers)
                for by in request.subgroups
            }
    return reply


def bounded_score_reply(workspace: Workspace, holder: str) -> Reply:
    """Return each class's hits, misses and false alarms, which a unit moves by at most 1.

    A wrong answer is both a miss and a false alarm, so it adds `ERROR_SCALE` to each.
    """
    samples, classes = workspace.samples, len(workspace.job.target)
    rows = samples.held_out[holder]["test"]
    truth = samples.labels[rows]
    answers = truth
    if len(rows):
        logits = workspace.logits(torch.from_numpy(rows).to(workspace.device))
        answers = MOST_PROBABLE(logits).cpu().numpy()
    weights = unit_weights(None if samples.groups is None else samples.groups[rows], len(rows))
    errors = ERROR_SCALE * weights * (answers != truth)
    counts = [
        np.bincount(truth, weights * (answers == truth), classes),
        np.bincount(truth, errors, classes),
        np.bincount(answers, errors, classes),
    ]
    return Reply(holder, summed={OUTCOME_COUNTS: {"test": torch.tensor(np.stack(counts)).double()}})


def _summed_counts(
    job: Job, request: Score, truth: Array, answers: Array, predictions: Predictions
) -> Tensors:
    """Return the counts by item. Without a global model, they are means over the personal ones."""
    target, personal = job.target, predictions.personal_answers
    by_model = answers[None] if job.has_global_model or personal is None else personal
    repeated_truth, all_answers = np.concatenate([truth] * len(by_model)), np.concatenate(by_model)
    stacked = OutcomeCounts.of(target, repeated_truth, all_answers).stacked()
    counts = {OUTCOME_COUNTS: torch.from_numpy(stacked / len(by_model))}
    if request.final:
        confusion = confusion_of(repeated_truth, all_answers, target)
        counts[CONFUSION_COUNTS] = to_tensor(confusion).double() / len(by_model)
    if personal is not None and CROSS_SCORING in job.allowed:
        hits = [target.hits(truth, given) for given in personal]
        counts[CROSS_SCORING] = torch.from_numpy(np.stack(hits))
    return counts


def _evidence(
    job: Job, mix_ratio: Tensor, samples: Samples, tested: Predictions, answers: Array
) -> Grouped:
    """Return the histograms of the test samples, and their counts by bundle if they have groups."""
    groups = None
    if samples.groups is not None and BUNDLED_COUNTS in job.allowed:
        groups = samples.groups[tested.rows]
    truth = samples.labels[tested.rows]
    evidence = ScoreEvidence.of(
        job.target, truth, answers, tested.probabilities, mix_ratio.numpy(), groups
    )
    sent = {SCORE_HISTOGRAMS: {SCORES: _listed(evidence.scores), RISKS: _listed(evidence.risks)}}
    bundled = evidence.bundled
    if bundled is not None:
        counts = {OUTCOMES: bundled.outcomes, SCORES: bundled.scores, RISKS: bundled.risks}
        sent[BUNDLED_COUNTS] = {key: torch.from_numpy(array) for key, array in counts.items()}
    return sent


def _listed(histograms: ScoreHistograms) -> Tensor:
    return sparse_counts(histograms.cells, histograms.counts.astype(np.int32), histograms.size)


def _by_subgroup(
    job: Job, by: Subgrouping, samples: Samples, rows: Array, answers: Array
) -> Tensor:
    """Return the outcome counts of each of a column's subgroups."""
    members = by.positions(samples.subgroups[by.column][rows])
    counts = job.target.outcomes_by_holder(samples.labels[rows], answers, members, len(by.titles))
    return torch.from_numpy(counts)
