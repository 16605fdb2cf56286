"""Calling the parts' server hooks, in fedtail's own loop or around a stock Flower strategy."""

import math
from collections.abc import Mapping
from typing import Any

from fedtail.errors import FedtailError, listing
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import HookError
from fedtail.methods.method import Method
from fedtail.methods.views import Server

#: Each part's view of the server, by the part's name.
Views = Mapping[str, Server]


def call(method: Method, seed: int, hook: str, part: str, view: Server, *arguments: object) -> Any:
    """Call one of a part's server hooks, with torch's generator seeded for it."""
    with seeded(seed, hook, part, view.round):
        return getattr(method.parts[part], hook)(view, *arguments)


def weigh(
    method: Method, seed: int, names: list[str], views: Views
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the normalised weights, before and after the intervention."""
    proposed = weights = dict.fromkeys(names, 1 / len(names))
    for part in method.using("weigh"):
        views[part].weights = weights
        given = call(method, seed, "weigh", part, views[part])
        if not hasattr(given, "get"):
            raise HookError(f"{part}'s weigh must return a weight for each client's name.")
        weights = {name: float(given.get(name, math.nan)) for name in weights}
        where = f"In round {views[part].round}, {part} gave"
        unweighed = [name for name, weight in weights.items() if not 0 <= weight < math.inf]
        if unweighed:
            raise FedtailError(f"{where} {listing(unweighed, 5)} no finite, non-negative weight.")
        total = math.fsum(weights.values())
        if not total:
            raise FedtailError(f"{where} every client weight zero, so nothing can be averaged.")
        weights = {name: weight / total for name, weight in weights.items()}
        if method.parts[part].slot != "intervention":
            proposed = weights
    return proposed, weights
