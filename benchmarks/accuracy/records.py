"""The small results files that are committed: one row for each run of a study."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedtail.experiments.effects import read_effects
from fedtail.experiments.scores import HEADLINE

RESULTS = Path(__file__).resolve().parent.parent / "results"


def record(comparison: Any, path: Path) -> None:
    pd.DataFrame([_row(run) for run in comparison.runs]).round(4).to_csv(path, index=False)


def _row(run: Any) -> dict[str, Any]:
    summary = run.summary
    row = {key: summary[key] for key in ("method", "seed", "status")}
    if summary["status"] != "finished":
        return row
    row |= {key: summary["settled"][key] for key in HEADLINE}
    for name, scores in (
        ("personal", summary["settled"]["personalised"]),
        ("own_mix", summary["final"]["own_mix"]),
    ):
        row |= {f"{name}_{key}": (scores or {}).get(key) for key in ("mean", "worst")}
    row |= {
        "train_seconds": round(summary["seconds"]["train"], 1),
        "bytes": sum(summary["bytes"].values()),
    }
    effects = read_effects(run.path, summary)
    row |= {f"spearman_{name}": own.mean for name, own in effects.agreement.items()}
    if "crepa" in summary["parts"]:
        partition = summary["partition"]
        few = [summary["classes"].index(name) for name in partition["groups"]["few"]]
        shares = [
            np.take(partition["counts"][own.name], few).sum() / own.samples
            for own in effects.clients
        ]
        row["weight_tail_correlation"] = np.corrcoef(
            shares, [own.weight for own in effects.clients]
        )[0, 1]
    return row
