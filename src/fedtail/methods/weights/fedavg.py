"""FedAvg (McMahan et al., 2017)."""

from collections.abc import Mapping

from fedtail.methods.part import Part
from fedtail.methods.views import Server


class FedAvg(Part):
    """Weigh each client by its number of samples.

    p_k = n_k / Σ_j n_j over the round's participants. No departure from the source.
    """

    slot = "weights"

    def supports_multi_label(self) -> bool:
        return True

    def weigh(self, server: Server) -> Mapping[str, float]:
        return {name: float(server.task.sizes[name]) for name in server.weights}
