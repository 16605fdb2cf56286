"""How many samples of each class each client trains on. A server knows no more of a split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.split import partition

#: The type of a split whose training samples were all moved to one client, and that client's name.
POOLED = "pooled"
#: Stands for the clients where only their total is known.
ALL_SITES = "all sites"

Known = Literal["counts", "sizes", "nothing"]


class PartitionDescription(TypedDict):
    """A census as plain values: what `fedtail partition --json` prints, and a summary holds."""

    type: int | str
    classes: list[str]
    counts: dict[str, list[int]]
    global_imbalance: float | None
    local_imbalance: dict[str, float | None]
    groups: dict[str, list[str]]
    validation: int
    test: int
    #: Each client's samples, where `counts` has only `ALL_SITES`. None if those are unknown too.
    sizes: NotRequired[dict[str, int | None]]


@dataclass(frozen=True)
class Census:
    classes: Sequence[str]
    clients: Sequence[str]
    #: Training samples by client and class.
    counts: Array
    #: The benchmark's type (1, 2 or 3), or `natural`, `file` or `pooled`.
    type: int | str
    validation: int
    #: Test samples by class.
    tested: Array
    #: What is known of single clients. The rest of `counts` is shared out in proportion.
    known: Known = "counts"

    def with_totals_only(self) -> "Census":
        """Return what secure sums show of it."""
        return replace(self, counts=shared_out(self.sizes.values(), self.totals), known="sizes")

    @property
    def totals(self) -> Array:
        """Training samples by class."""
        return _whole(self.counts.sum(axis=0))

    @property
    def sizes(self) -> dict[str, int]:
        """Training samples by client."""
        sizes = _whole(self.counts.sum(axis=1)).clip(int(self.known == "nothing"))
        return dict(zip(self.clients, sizes.tolist(), strict=True))

    @property
    def test(self) -> int:
        return int(self.tested.sum())

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The labels of Many, Medium and Few."""
        return partition.class_groups(self.totals)

    @property
    def has_real_sites(self) -> bool:
        """Whether the clients are the data's own, so that they may differ in how they record it."""
        return self.type in ("natural", "file")

    def counts_of(self, clients: Sequence[str]) -> Array:
        """Return these clients' rows of `counts`."""
        position = {name: index for index, name in enumerate(self.clients)}
        return self.counts[[position[name] for name in clients]]

    def describe(self) -> PartitionDescription:
        """Return the census as plain values."""
        by_client = dict(zip(self.clients, self.counts, strict=True))
        if self.known != "counts":
            by_client = {ALL_SITES: self.totals}
        described: PartitionDescription = {
            "type": self.type,
            "classes": list(self.classes),
            "counts": {name: row.tolist() for name, row in by_client.items()},
            "global_imbalance": partition.imbalance_factor(self.totals),
            "local_imbalance": {
                name: partition.imbalance_factor(row) for name, row in by_client.items()
            },
            "groups": {
                group: [self.classes[label] for label in members]
                for group, members in self.groups.items()
            },
            "validation": self.validation,
            "test": self.test,
        }
        if self.known == "sizes":
            described["sizes"] = dict(self.sizes)
        elif self.known == "nothing":
            described["sizes"] = dict.fromkeys(self.clients)
        return described


def shared_out(sizes: Iterable[int], totals: Array) -> Array:
    """Return the counts by client and class that clients of these sizes have if they are alike."""
    weights = np.array(list(sizes))
    return np.outer(weights / weights.sum(), totals)


def _whole(counts: Array) -> Array:
    whole: Array = counts.round().astype(np.int64)
    return whole
