"""The private `direct` under secure sums, over five seeds, each with its own draw of the noise."""

import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.events import silent
from fedtail.runs.execute import execute

EPSILONS = (1, 3, 8)
SEEDS = range(5)
BACKBONE = {"model": "facebook/dinov2-small", "set": {"model.resolution": 98}}


def by_epsilon(tables: Path, cifar10: str) -> Iterator[dict[str, Any]]:
    """Yield the test scores at each ε, and those of the usual `direct`."""

    def table(name: str, label: str) -> dict[str, Any]:
        return {"data": tables / f"{name}.csv", "label": label, "client_column": "site"}

    data_sets = {
        "covertype": table("covertype", "cover_type"),
        "cifar10": {"data": cifar10, "imbalance": 100, "clients": 20, "alpha": 0.5, **BACKBONE},
        "heart-disease": table("heart-disease", "severity"),
    }
    settings = [(epsilon, True) for epsilon in EPSILONS] + [(1, False), (None, False)]
    for name, (epsilon, secure), seed in product(data_sets, settings, SEEDS):
        options = {"method": "direct", "epsilon": epsilon, "secure": secure, "seed": seed}
        spec = one_spec(read_options(None, data_sets[name] | options), "run")
        with tempfile.TemporaryDirectory() as scratch:
            final = execute(spec, Path(scratch), silent, workers=1)["final"]
        row = {"data": name, "epsilon": epsilon, "secure": secure, "seed": seed}
        yield row | {score: final[score] for score in ("many", "medium", "few", "balanced")}
