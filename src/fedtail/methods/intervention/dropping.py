"""What all interventions share: when to drop clients, and how many."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field

from fedtail.methods.part import Part
from fedtail.methods.views import Server


class Intervention(Part):
    """Every `period` rounds, the `drop` lowest-scored participants do not upload."""

    slot = "intervention"
    #: How many clients always stay.
    fewest_left: ClassVar[int] = 1

    period: int = Field(3, ge=1, description="rounds between drops, the paper's F + 1")
    drop: int | None = Field(
        None, ge=0, description="clients to drop, the paper's N; unset means a quarter"
    )

    def cycle(self) -> int:
        return 1 if self.drop == 0 else self.period

    def drops(self, round: int) -> bool:
        return self.drop != 0 and round % self.period == 0

    def without_lowest(self, server: Server, scores: Mapping[str, float]) -> dict[str, float]:
        """Return the weights after any drop. Chance breaks ties."""
        weights = dict(server.weights)
        if not self.drops(server.round):
            return weights
        names = [name for name, weight in weights.items() if weight > 0]
        wanted = max(1, len(names) // 4) if self.drop is None else self.drop
        count = min(wanted, len(names) - self.fewest_left)
        if count < wanted and self.fewest_left > 1:
            server.warn(
                f"A secure sum needs {self.fewest_left} sites, so {count} are dropped in place of "
                f"{wanted}."
            )
        shuffled = [names[index] for index in server.rng.permutation(len(names))]
        lowest_first = sorted(shuffled, key=lambda name: scores[name])
        for name in lowest_first[:count]:
            weights[name] = 0.0
        return weights
