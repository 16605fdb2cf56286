"""What methods' names meant in release 1, so that its runs and config files keep their meaning."""

from collections.abc import Mapping
from typing import Any

from fedtail.config.versions import RELEASE_1_RULES

RECIPES = {
    "fedtail": "logit-adjust(tau=1.15)+server-momentum(smoothing=0.8)"
    "+calibrate(blend=fit, shrinkage=0.2)"
}

#: Each option that has been added since, with the value under which things are as they were.
OPTIONS: dict[str, Any] = {
    "calibrate.correction": False,
    "server-momentum.decay": 0.0,
    **RELEASE_1_RULES,
}


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as release 1 would have stored them, where it could have."""
    return {
        key: value for key, value in settings.items() if key not in OPTIONS or value != OPTIONS[key]
    }
