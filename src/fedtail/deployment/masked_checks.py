"""Whether a site's reply in a secure run has the right form. Its values cannot be checked."""

from collections.abc import Collection

import torch
from pydantic import NonNegativeInt, TypeAdapter

from fedtail.deployment.checks import MOST_SAMPLES, check_form, check_keys, counted
from fedtail.deployment.roster import NotFiniteError, RejectedError
from fedtail.federation.messages import (
    CLASS_COUNTS_BY_SITE,
    CONFUSION_COUNTS,
    Reply,
    Train,
    finite,
)
from fedtail.federation.protected.masked import MASKED, SESSION_KEY, SIGNATURE, WORDS, Greet, Masked
from fedtail.federation.set_up import ALLOWED, MIN_COUNT

_DESCRIBED: dict[str, TypeAdapter[object]] = {
    ALLOWED: TypeAdapter(list[str]),
    MIN_COUNT: TypeAdapter(int),
    CLASS_COUNTS_BY_SITE: TypeAdapter(dict[str, NonNegativeInt]),
    SESSION_KEY: TypeAdapter(str),
    SIGNATURE: TypeAdapter(str),
}


def check_masked(
    request: Greet | Masked, reply: Reply, reporters: Collection[str] = (), classes: int = 0
) -> None:
    """Raise `RejectedError` unless the reply can be an honest site's."""
    if not finite(reply.tensors()):
        raise NotFiniteError
    counted(reply.samples, 0, 1000 * MOST_SAMPLES, "samples")
    for item, value in reply.described.items():
        _DESCRIBED[item].validate_python(value, strict=True)
    if isinstance(request, Greet):
        check_keys(reply.described, dict.fromkeys([SESSION_KEY, SIGNATURE]), "offer")
        return
    check_keys(reply.summed, {MASKED: None}, "reply")
    words = torch.zeros((), dtype=torch.int64).expand(request.layout.length)
    check_form(reply.summed[MASKED][WORDS], words, MASKED)
    for confusion in reply.shown.get(CONFUSION_COUNTS, {}).values():
        check_form(confusion, words[0].expand(classes, classes), CONFUSION_COUNTS)
    reports = {part: sent for part, sent in reply.shown.items() if part != CONFUSION_COUNTS}
    check_keys(
        reports, dict.fromkeys(reporters if isinstance(request.inner, Train) else ()), "reply"
    )
    if any([number.shape for number in sent.values()] != [()] for sent in reports.values()):
        raise RejectedError("its report is not one number")
