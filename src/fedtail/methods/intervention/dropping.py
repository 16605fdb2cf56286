"""What all interventions share: when to drop clients, and how many."""

from collections.abc import Mapping

from pydantic import Field

from fedtail.methods.part import Part
from fedtail.methods.views import Server


class Intervention(Part):
    """Every `period` rounds, the `drop` lowest-scored participants do not upload."""

    slot = "intervention"

    period: int = Field(3, ge=1, description="rounds between drops, the paper's F + 1")
    drop: int | None = Field(
        None, ge=0, description="clients to drop, the paper's N; unset means a quarter"
    )

    def cycle(self) -> int:
        return 1 if self.drop == 0 else self.period

    def drops(self, round: int) -> bool:
        return self.drop != 0 and round % self.period == 0

    def without_lowest(self, server: Server, scores: Mapping[str, float]) -> dict[str, float]:
        """The weights after any drop. One client always stays, and chance breaks ties."""
        weights = dict(server.weights)
        if self.drops(server.round):
            names = [name for name, weight in weights.items() if weight > 0]
            count = max(1, len(names) // 4) if self.drop is None else self.drop
            shuffled = [names[index] for index in server.rng.permutation(len(names))]
            for name in sorted(shuffled, key=scores.__getitem__)[: min(count, len(names) - 1)]:
                weights[name] = 0.0
        return weights
