"""How many samples of each class each client trains on. A server knows no more of a split."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.split import partition
from fedtail.data.targets import Target, target_of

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
    #: Only with several labels: the whole tally of each entry in `counts`.
    tallies: NotRequired[dict[str, list[int]]]


@dataclass(frozen=True)
class Census:
    classes: Sequence[str]
    clients: Sequence[str]
    #: Each client's tally of training samples, which starts with its class counts.
    tallies: Array
    #: The benchmark's type (1, 2 or 3), or `natural`, `file` or `pooled`.
    type: int | str
    validation: int
    test_tally: Array
    #: What is known of single clients. The rest of `tallies` is shared out in proportion.
    known: Known = "counts"
    multi_label: bool = False
    #: Where Many and Medium end, if not where they usually do.
    group_shares: partition.GroupShares | None = None

    def with_totals_only(self) -> "Census":
        """Return what secure sums show of it."""
        return replace(self, tallies=shared_out(self.sizes.values(), self.tally), known="sizes")

    @property
    def target(self) -> Target:
        return target_of(self.classes, self.multi_label)

    @property
    def counts(self) -> Array:
        """Training samples by client and class."""
        return self.target.cases(self.tallies)

    @property
    def tally(self) -> Array:
        """The tally of all training samples."""
        return _whole(self.tallies.sum(axis=0))

    @property
    def totals(self) -> Array:
        """Training samples by class."""
        return self.target.cases(self.tally)

    @property
    def sizes(self) -> dict[str, int]:
        """Training samples by client."""
        sizes = _whole(self.target.samples(self.tallies)).clip(int(self.known == "nothing"))
        return dict(zip(self.clients, sizes.tolist(), strict=True))

    @property
    def tested(self) -> Array:
        """Test samples by class."""
        return self.target.cases(self.test_tally)

    @property
    def test(self) -> int:
        return int(self.target.samples(self.test_tally))

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The labels of Many, Medium and Few."""
        commonness = self.target.shares(self.tally) if self.multi_label else self.totals
        return partition.class_groups(commonness, self.group_shares)

    @property
    def has_real_sites(self) -> bool:
        """Whether the clients are the data's own, so that they may differ in how they record it."""
        return self.type in ("natural", "file")

    def counts_of(self, clients: Sequence[str]) -> Array:
        """Return these clients' rows of `counts`."""
        return self.target.cases(self.tallies_of(clients))

    def tallies_of(self, clients: Sequence[str]) -> Array:
        """Return these clients' rows of `tallies`."""
        position = {name: index for index, name in enumerate(self.clients)}
        return self.tallies[[position[name] for name in clients]]

    def describe(self) -> PartitionDescription:
        """Return the census as plain values."""
        tallies = dict(zip(self.clients, self.tallies, strict=True))
        if self.known != "counts":
            tallies = {ALL_SITES: self.tally}
        by_client = {name: self.target.cases(tally) for name, tally in tallies.items()}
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
        if self.multi_label:
            described["tallies"] = {name: tally.tolist() for name, tally in tallies.items()}
        if self.known == "sizes":
            described["sizes"] = dict(self.sizes)
        elif self.known == "nothing":
            described["sizes"] = dict.fromkeys(self.clients)
        return described


def shared_out(sizes: Iterable[int], totals: Array) -> Array:
    """Return the tallies that clients of these sizes have if they are alike."""
    weights = np.array(list(sizes))
    return np.outer(weights / weights.sum(), totals)


def _whole(counts: Array) -> Array:
    whole: Array = counts.round().astype(np.int64)
    return whole
