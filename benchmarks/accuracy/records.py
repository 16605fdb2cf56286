"""The small results files that are committed: one row for each run."""

import csv
import io
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from studies import SEARCH_SEED

from fedtail import files
from fedtail.analysis.effects import client_rows, read_effects
from fedtail.analysis.run_facts import tail_shares
from fedtail.analysis.stored_runs import read_curves
from fedtail.config.options import option_in
from fedtail.scoring.scores import HEADLINE
from fedtail.spreadsheet import read_csv

Key = tuple[str, str, int]


def recorded(path: Path) -> dict[Key, dict[str, Any]]:
    rows = read_csv(path) if path.exists() else []
    return {(row["setting"], row["method"], int(row["seed"])): row for row in rows}


def record(path: Path, key: Key, folder: Path, summary: dict[str, Any], **more: float) -> None:
    """Add a run's row to a results file, which other processes may be adding to as well."""
    row = dict(zip(("setting", "method", "seed"), key, strict=True)) | _figures(folder, summary)
    row |= more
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
    if summary["seed"] == SEARCH_SEED:
        scores = summary["validation"]["settled"]
        return row | {f"validation_{key}": scores[key] for key in ("many", "few", "balanced")}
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
    }
    if option_in(summary["config"], "model.name") == "compact":
        row["seconds"] = round(summary["seconds"]["total"])
    if len(few) == option_in(summary["config"], "training.rounds") > 1:
        row["few_by_round"] = " ".join(f"{score:.5g}" for score in few.values())
    if "ci" in summary["parts"]:
        row |= _drops_by_cosine(folder)
    effects = read_effects(folder, summary)
    row |= {f"spearman_{name}": own.mean for name, own in effects.agreement.items()}
    if "crepa" in summary["parts"]:
        held = tail_shares(summary["partition"])
        shares = [held[own.name] for own in effects.clients]
        weights = [own.weight for own in effects.clients]
        row["weight_tail_correlation"] = np.corrcoef(shares, weights)[0, 1]
    return row


def _drops_by_cosine(folder: Path) -> dict[str, int]:
    """Return how many drops there were, and how many of them hit that round's lowest cosines."""
    by_round: dict[str, list[dict[str, str]]] = {}
    for row in client_rows(folder):
        by_round.setdefault(row["round"], []).append(row)
    drops = lowest = 0
    for rows in by_round.values():
        rows.sort(key=lambda row: float(row["cosine"]))
        dropped = [row["dropped"] == "1" for row in rows]
        drops += sum(dropped)
        lowest += sum(dropped[: sum(dropped)])
    return {"drops": drops, "drops_of_lowest_cosine": lowest}
