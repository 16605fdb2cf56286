"""The small results files that are committed: one row for each run."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedtail import files
from fedtail.analysis.effects import read_effects
from fedtail.analysis.run_facts import tail_shares
from fedtail.analysis.stored_runs import read_curves
from fedtail.scoring.scores import HEADLINE
from fedtail.spreadsheet import read_csv

Key = tuple[str, str, int]


def recorded(path: Path) -> dict[Key, dict[str, Any]]:
    rows = read_csv(path) if path.exists() else []
    return {(row["setting"], row["method"], int(row["seed"])): row for row in rows}


def record(path: Path, key: Key, folder: Path, summary: dict[str, Any]) -> None:
    """Add a run's row to a results file, which other processes may be adding to as well."""
    row = dict(zip(("setting", "method", "seed"), key, strict=True)) | _figures(folder, summary)
    with FileLock(path.with_suffix(".lock")):
        rows = recorded(path) | {key: {name: _short(value) for name, value in row.items()}}
        columns = list({name: None for own in rows.values() for name in own})
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))
        files.write(path, text.getvalue())


def _short(value: Any) -> Any:
    return round(float(value), 4) if isinstance(value, float) else value


def _figures(folder: Path, summary: dict[str, Any]) -> dict[str, Any]:
    row = {"status": summary["status"]}
    if summary["status"] != "finished":
        return row
    settled, final = summary["settled"], summary["final"]
    row |= {key: settled[key] for key in (*HEADLINE, "last_ten")}
    row |= {f"best_{key}": summary["best"][key] for key in ("few", "balanced")}
    row |= {f"auc_{key}": final["auc"][key] for key in ("many", "few")}
    for name, scores in (("personal", settled["personalised"]), ("own_mix", final["own_mix"])):
        row |= {f"{name}_{key}": (scores or {}).get(key) for key in ("mean", "worst")}
    few = read_curves(folder)["few"]
    row |= {
        "bytes": sum(summary["bytes"].values()),
        "scored_rounds": len(few),
        "few_spread": float(np.std([*few.values()][-summary["config"]["scoring.window"] :] or [0])),
    }
    effects = read_effects(folder, summary)
    row |= {f"spearman_{name}": own.mean for name, own in effects.agreement.items()}
    if "crepa" in summary["parts"]:
        held = tail_shares(summary["partition"])
        shares = [held[own.name] for own in effects.clients]
        weights = [own.weight for own in effects.clients]
        row["weight_tail_correlation"] = np.corrcoef(shares, weights)[0, 1]
    return row
