"""Whether a site's reply has the shapes, the counts and the finite values that it must have."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedtail.deployment.roster import NotFiniteError, RejectedError
from fedtail.federation.blanks import BlankClient, for_splits
from fedtail.federation.disclosure import miscounted
from fedtail.federation.held_out import OUTCOMES, RISKS, SCORES
from fedtail.federation.job import Job
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CONFUSION_COUNTS,
    OUTCOME_COUNTS,
    PERSONAL_TENSORS,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    Grouped,
    Personal,
    Query,
    Reply,
    Request,
    Score,
    Train,
    finite,
    listed_values,
)
from fedtail.scoring.scores import OutcomeCounts

MOST_SAMPLES = 10**9
#: A part that resamples may train on up to this many times a site's samples.
_MOST_RESAMPLED = 1000


class Expectation:
    """What the replies to one request must be like."""

    def __init__(
        self,
        request: Request,
        job: Job,
        held_out: Mapping[str, Mapping[str, int]],
        blanks: tuple[BlankClient, BlankClient],
    ) -> None:
        """The two `blanks` hold different samples, which shows the shapes that depend on those."""
        self._request = request
        self._job = job
        self._held_out = held_out
        self._template = blanks[0].reply(request)
        self._other_blank = blanks[1]

    @cached_property
    def _other_template(self) -> Reply:
        return self._other_blank.reply(self._request)

    def check(self, reply: Reply) -> None:
        """Raise `RejectedError` unless the reply can be an honest client's."""
        if not finite(reply.tensors()):
            raise NotFiniteError
        if reply.described:
            raise RejectedError("it sent values that were not asked for")
        request = self._request
        if isinstance(request, Score):
            self._check_scores(reply)
        elif isinstance(request, Personal) and self._job.fits_alone:
            self._check_forms(reply.summed, {}, may_vary=False)
            self._check_fitted(reply.shown)
        else:
            self._check_forms(reply.summed, self._template.summed, may_vary=False)
            self._check_forms(reply.shown, self._template.shown, isinstance(request, Train))
        least, most = self._samples_trained(reply.client)
        counted(reply.samples, least, most, "samples trained")
        if isinstance(request, Train | Query):
            samples = self._job.task.sizes[reply.client]
            if isinstance(request, Query) and request.rows != "training":
                samples = self._held_out[reply.client][request.rows]
            item = miscounted(self._job.method, reply, samples)
            if item is not None:
                raise RejectedError(
                    f"its counts cannot be those of its {samples:,} samples ({item})"
                )

    def _samples_trained(self, name: str) -> tuple[int, int]:
        if not isinstance(self._request, Train):
            return 0, 0
        usual = self._job.task.sizes[name] * self._job.training.epochs
        return (
            (0, _MOST_RESAMPLED * usual) if self._job.method.using("resample") else (usual, usual)
        )

    def _check_forms(self, found: Grouped, template: Grouped, may_vary: bool) -> None:
        check_keys(found, template, "reply")
        for group, tensors in found.items():
            check_keys(tensors, template[group], group)
            for key, tensor in tensors.items():
                expected = template[group][key]
                if may_vary and tensor.shape != expected.shape and self._varies(group, key):
                    continue
                check_form(tensor, expected, f"{group} ({key})")

    def _check_fitted(self, found: Grouped) -> None:
        """Check a model that a site fitted alone, whose sizes depend on its samples."""
        check_keys(found, self._template.shown, "reply")
        tensors, template = found[PERSONAL_TENSORS], self._template.shown[PERSONAL_TENSORS]
        check_keys(tensors, template, PERSONAL_TENSORS)
        for key, tensor in tensors.items():
            if (tensor.ndim, tensor.dtype) != (template[key].ndim, template[key].dtype):
                check_form(tensor, template[key], f"{PERSONAL_TENSORS} ({key})")

    def _varies(self, group: str, key: str) -> bool:
        """Return whether a report's shape depends on the client's samples."""
        return (
            self._template.shown[group][key].shape != self._other_template.shown[group][key].shape
        )

    def _check_scores(self, reply: Reply) -> None:
        sizes = self._held_out[reply.client]
        self._check_forms(reply.summed, for_splits(self._template.summed, sizes), may_vary=False)
        self._check_forms(reply.shown, for_splits(self._template.shown, sizes), may_vary=False)
        for tensor in reply.tensors():
            values = listed_values(tensor)
            if values.numel() and values.min() < 0:
                raise RejectedError("it sent a count below zero")
        # Each of several labels is a question about every sample.
        questions = len(self._job.target) if self._job.target.multi_label else 1
        for split, samples in sizes.items():
            _check_outcomes(reply.summed[OUTCOME_COUNTS][split], samples, f"{split} samples")
            for grouped in (reply.summed, reply.shown):
                if CONFUSION_COUNTS in grouped:
                    answers = round(float(listed_values(grouped[CONFUSION_COUNTS][split]).sum()))
                    counted(answers, samples * questions, samples * questions, f"{split} samples")
        if SCORE_HISTOGRAMS in reply.summed:
            self._check_histograms(reply.summed, sizes["test"])
        for by_subgroup in reply.summed.get(SUBGROUP_COUNTS, {}).values():
            _check_outcomes(by_subgroup, sizes["test"], "test samples in its subgroups")

    def _check_histograms(self, summed: Grouped, samples: int) -> None:
        scores = round(OutcomeCounts(*summed[OUTCOME_COUNTS]["test"].numpy()).known.sum())
        for item in summed.keys() & {SCORE_HISTOGRAMS, BUNDLED_COUNTS}:
            for key in (SCORES, RISKS):
                counted(int(summed[item][key].sum()), scores, scores, "scores in its histograms")
        if BUNDLED_COUNTS in summed:
            _check_outcomes(summed[BUNDLED_COUNTS][OUTCOMES], samples, "test samples in its groups")


def _check_outcomes(stacked: Tensor, samples: int, what: str) -> None:
    """Reject outcome counts, whole or part by part, that cannot be those of so many samples."""
    support, answered, hits, *rest = stacked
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


def check_keys(found: Mapping[str, Any], template: Mapping[str, Any], what: str) -> None:
    """Reject entries other than the template's."""
    if found.keys() != template.keys():
        raise RejectedError(f"its {what} does not have the entries that were asked for")


def check_form(found: Tensor, template: Tensor, what: str) -> None:
    """Reject a tensor whose shape or type is not the template's."""
    if (found.shape, found.dtype) != (template.shape, template.dtype):
        raise RejectedError(
            f"its {what} has shape {tuple(found.shape)} of {found.dtype}, where "
            f"{tuple(template.shape)} of {template.dtype} is needed"
        )


def counted(found: Any, least: int, most: int, what: str) -> int:
    """Return a count, if it is a whole number in its range."""
    if type(found) is not int or not least <= found <= most:
        expected = f"{least:,}" if least == most else f"from {least:,} to {most:,}"
        raise RejectedError(f"it counts {str(found)[:30]} {what}, where {expected} is possible")
    return found
