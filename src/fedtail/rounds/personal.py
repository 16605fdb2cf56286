"""Gathering and scoring the models that clients have of their own."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fedtail.evaluation.outcomes import predicts_nan
from fedtail.evaluation.score import CROSS_SCORING, Score
from fedtail.rounds.items import PERSONAL_TENSORS
from fedtail.rounds.loop import RoundLoop
from fedtail.rounds.statistics import Personal
from fedtail.rounds.workspace import Broadcast
from fedtail.sums.statistic import Tensors
from fedtail.sums.total import Total


class PersonalModels:
    """Asks for the clients' own models at most once a round."""

    def __init__(self, loop: RoundLoop) -> None:
        self._loop = loop
        self._gathered: dict[int, Tensors] = {}

    def stacked(self, number: int, served: Tensors, everyone: bool = True) -> Tensors | None:
        """Return the personal tensors, stacked in the schema's order. None if one is missing.

        They are gathered only to be scored and saved, so they do not count as the method's traffic.
        """
        loop, journal = self._loop, self._loop.federation.journal
        if not loop.job.has_personal_models:
            return {}
        if number not in self._gathered:
            statistic = loop.with_layout(Personal(Broadcast(number, served)))
            with journal.uncounted():
                total = loop.federation.total(statistic, loop.job.order, everyone=everyone)
            if total.invalid:
                raise predicts_nan(number)
            journal.note_absences(number, statistic, total)
            if total.absent:
                return None
            models = list(total.shown(PERSONAL_TENSORS).values())
            stacks = {name: _padded_stack([model[name] for model in models]) for name in models[0]}
            self._gathered = {number: stacks}
        return self._gathered[number]

    def score(self, score: Score) -> Total | None:
        """Return the total of a round's `Score`, or None if some personal model is missing."""
        job, federation = self._loop.job, self._loop.federation
        if score.model.clusters is not None and federation.transport.pseudo_sites:
            # Samples that belong to no client are scored by each client's model too.
            score = replace(score, by_model=federation.allows(CROSS_SCORING))
        if job.has_personal_models and federation.allows(CROSS_SCORING):
            with_all = self._with_personal(score, everyone=score.final)
            if with_all is None:
                return None
            return federation.total(replace(with_all, by_model=True), everyone=score.final)
        if job.has_global_model:
            return federation.total(score, everyone=score.final)
        return self._score_each_at_home(score)

    def _score_each_at_home(self, score: Score) -> Total:
        """Score each personal model on its own site's samples, where they may not travel.

        A site that took no part in training has no model. It scores only the final ones, which the
        server has by then.
        """
        job, federation = self._loop.job, self._loop.federation
        sizes = federation.transport.sizes
        holders = [name for name in sizes if score.is_for(name, sizes[name])]
        trained = [name for name in holders if name in job.position]
        untrained = [name for name in holders if name not in job.position]
        total = federation.total(score, trained, everyone=score.final)
        with_all = self._with_personal(score, everyone=True) if untrained and score.final else None
        if with_all is None:
            total.absent += untrained
            return total
        others = federation.total(with_all, untrained)
        total.add(others.sums)
        total.by_site |= others.by_site
        total.invalid += others.invalid
        return total

    def _with_personal(self, score: Score, everyone: bool) -> Score | None:
        personal = self.stacked(score.model.round, score.model.tensors, everyone)
        if personal is None:
            return None
        return replace(score, model=replace(score.model, personal=personal))


def _padded_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stack tensors. Where clients' buffers differ in size, the smaller ones end in zeros."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    stack = tensors[0].new_zeros(len(tensors), *largest)
    for index, tensor in enumerate(tensors):
        stack[index][tuple(slice(size) for size in tensor.shape)] = tensor
    return stack
