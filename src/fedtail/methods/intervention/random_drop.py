"""Dropping clients at random, the control for interventions."""

from collections.abc import Mapping

from fedtail.methods.intervention.dropping import Intervention
from fedtail.methods.views import Server


class RandomDrop(Intervention):
    """Drop as many clients as `ci` does, as often, but chosen at random.

    It saves the same uploads, so an intervention's gain over it comes from whom it chooses.
    """

    def supports_multi_label(self) -> bool:
        return True

    def weigh(self, server: Server) -> Mapping[str, float]:
        return self.without_lowest(server, dict.fromkeys(server.weights, 0.0))
