"""A run for real sites, as its options describe it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fedtail.config.layers import GivenMethod, GivenOptions
from fedtail.config.privacy_limits import simulation_only
from fedtail.config.schema import Config, Kind
from fedtail.deployment.terms import SITES
from fedtail.errors import FedtailError, listing
from fedtail.events import silent
from fedtail.models.network import Network
from fedtail.runs.shared_inputs import SharedInputs
from fedtail.runs.spec import GridPoint, grid_points, windowed


@dataclass(frozen=True)
class DeploymentSpec:
    """A run for real sites. Its defaults wait for the kind of data that they turn out to have."""

    point: GridPoint
    seed: Any
    inputs: SharedInputs

    @classmethod
    def of(cls, given: GivenOptions, entry: GivenMethod) -> Self:
        """Return the run that the options describe, or refuse what real sites cannot do."""
        seed = given.seeds[0] if given.seeds else 0
        point = grid_points(given, [entry], seed)[0]
        refused = simulation_only(point.values)
        if refused:
            raise FedtailError(
                f"Real sites keep their own samples, so leave out {listing(refused)}."
            )
        if point.method.needing("pooled data"):
            raise FedtailError("Real sites keep their own samples, so they cannot be pooled.")
        if point.provisional.running.feature_precision == "bfloat16":
            raise FedtailError(
                "Each real site uses bfloat16 if its processor has it, and any other would be "
                "several times slower. Leave out running.feature_precision, or set it to float32."
            )
        check_declared(point.provisional)
        values = {**point.values, "data.source": SITES, "data.client_column": None}
        return cls(replace(point, values=values), seed, SharedInputs({}, silent))

    def of_fold(self, options: Mapping[str, Any]) -> Self:
        """Return the run of the fold that has these data options."""
        by_key = {f"data.{name}": value for name, value in options.items()}
        point = replace(
            self.point,
            values={**self.point.values, **by_key},
            provisional=self.point.provisional.changed("data", **options),
        )
        return replace(self, point=point)

    def configured(self, kind: Kind = "table") -> tuple[Config, Network]:
        """Return the configuration and the network for a kind of data."""
        config, network = self.point.configured(kind, True, self.seed, self.inputs)
        return windowed(config, self.point.method.cycle), network


def check_declared(config: Config) -> None:
    """Refuse a private deployment with no schema, and a schema that would go unused."""
    privacy = config.privacy
    if privacy.epsilon is not None and privacy.declared is None:
        raise FedtailError(
            "At real sites, --epsilon needs --schema, since ε would not cover what is found in the "
            "data. fedtail schema drafts one for people to review."
        )
    if privacy.epsilon is None and privacy.declared is not None:
        raise FedtailError("At real sites, --schema goes only with --epsilon.")
