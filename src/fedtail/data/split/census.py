"""How many samples of each class each client trains on. A server knows no more of a split."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedtail.data.dataset import Array
from fedtail.data.split import partition


@dataclass(frozen=True)
class Census:
    classes: Sequence[str]
    clients: Sequence[str]
    counts: Array
    #: The benchmark's type (1, 2 or 3), or `natural`, `file` or `pooled`.
    type: int | str
    validation: int
    test: int

    @property
    def groups(self) -> dict[str, list[int]]:
        return partition.class_groups(self.counts.sum(axis=0))

    def counts_of(self, clients: Sequence[str]) -> Array:
        position = {name: index for index, name in enumerate(self.clients)}
        return self.counts[[position[name] for name in clients]]

    def describe(self) -> dict[str, Any]:
        """What `fedtail partition --json` prints."""
        by_client = dict(zip(self.clients, self.counts, strict=True))
        return {
            "type": self.type,
            "classes": list(self.classes),
            "counts": {name: row.tolist() for name, row in by_client.items()},
            "global_imbalance": partition.imbalance_factor(self.counts.sum(axis=0)),
            "local_imbalance": {n: partition.imbalance_factor(row) for n, row in by_client.items()},
            "groups": {name: [self.classes[c] for c in own] for name, own in self.groups.items()},
            "validation": self.validation,
            "test": self.test,
        }
