"""Which classes a method treats as the tail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.config.options import separated
from fedtail.errors import FedtailError, unknown
from fedtail.methods.method import Method
from fedtail.models.classifier import HEAD_BIAS, HEAD_WEIGHT


@dataclass(frozen=True)
class Tail:
    """A fixed set of classes, or only their number when the global head must tell which."""

    size: int
    fixed: Sequence[int] | None = None

    def mask(self, model: Mapping[str, Tensor], classes: int) -> Tensor:
        """Return True for each tail class."""
        members = self.fixed if self.fixed is not None else _estimate(model)[: self.size]
        mask = torch.zeros(classes, dtype=torch.bool)
        mask[list(members)] = True
        return mask


def _estimate(model: Mapping[str, Tensor]) -> list[int]:
    """Return the classes from the rarest up, as judged by the head alone."""
    evidence = model[HEAD_BIAS] if HEAD_BIAS in model else model[HEAD_WEIGHT].norm(dim=1)
    return evidence.argsort(stable=True).tolist()


def choose_tail(
    asked: Sequence[str],
    classes: Sequence[str],
    counts: Sequence[int],
    few: list[int],
    method: Method,
    audited: bool,
) -> Tail:
    """Return the tail for `--tail`: `few`, `estimate` or class names."""
    needy = method.needing("tail")
    if audited:
        needy.append("The audit")
    if list(asked) == ["few"]:
        if needy and min(counts) == max(counts):
            raise FedtailError(
                f"{needy[0]} needs a tail, but every class has {counts[0]:,} training samples. "
                "Name the tail classes with --tail A,B."
            )
        return Tail(len(few), few)
    if list(asked) == ["estimate"]:
        keepers = method.keeping(HEAD_WEIGHT)
        if needy and keepers:
            raise FedtailError(
                f"--tail estimate reads the shared head, and {keepers[0]} has none. Name the tail."
            )
        return Tail(len(few))
    return _named_tail(asked, classes)


def _named_tail(asked: Sequence[str], classes: Sequence[str]) -> Tail:
    members = set()
    for written in separated(asked, classes.__contains__):
        name = written if written in classes else written.strip()
        if name not in classes:
            raise unknown("tail class", name, [*classes, "few", "estimate"])
        members.add(classes.index(name))
    if not members:
        raise FedtailError("The tail is empty. Name at least one class with --tail.")
    return Tail(len(members), sorted(members))
