"""What methods' names meant in release 1, so that its runs and config files keep their meaning."""

from collections.abc import Mapping
from typing import Any

RECIPES = {
    "fedtail": "logit-adjust(tau=1.15)+server-momentum(smoothing=0.8)"
    "+calibrate(blend=fit, shrinkage=0.2)"
}

#: Each option that parts have gained since, with the value under which they do as they did.
OPTIONS: dict[str, Any] = {"calibrate.correction": False, "server-momentum.decay": 0.0}


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as release 1 would have stored them, where it could have."""
    return {
        key: value for key, value in settings.items() if key not in OPTIONS or value != OPTIONS[key]
    }
