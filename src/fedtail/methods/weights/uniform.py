"""Equal weights, the control for CRePA."""

from collections.abc import Mapping

from fedtail.methods.part import Part
from fedtail.methods.views import Server


class Uniform(Part):
    """Weigh all clients equally.

    p_k = 1/K. CRePA starts from these weights, so its gain over this part is what it has learned.
    """

    slot = "weights"

    def supports_multi_label(self) -> bool:
        return True

    def weigh(self, server: Server) -> Mapping[str, float]:
        return dict.fromkeys(server.weights, 1.0)
