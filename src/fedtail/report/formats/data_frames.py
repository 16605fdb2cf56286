"""Results as DataFrames, with scores as unrounded fractions."""

from pathlib import Path
from typing import Any

import pandas as pd

from fedtail.analysis.standings import MethodRow, ScenarioBlock, standings
from fedtail.analysis.stored_runs import Comparison
from fedtail.config.options import short_name
from fedtail.errors import unknown
from fedtail.report.tables.comparison_tables import result_rows
from fedtail.scoring.across_sites import SiteScores
from fedtail.scoring.scores import HEADLINE, ClassScores, Scores
from fedtail.spreadsheet import read_csv
from fedtail.store import run_folder
from fedtail.store.summary import Summary

_LOGS = {"rounds": run_folder.METRICS, "clients": run_folder.CLIENTS}
_RUN_TABLES = ("scores", "classes", "sites", *_LOGS)
_COMPARISON_TABLES = ("runs", "gains", *_RUN_TABLES)


def run_frame(folder: Path, summary: Summary, table: str) -> pd.DataFrame:
    """Return one of a run's tables."""
    if table not in _RUN_TABLES:
        raise unknown("table", table, _RUN_TABLES)
    if table in _LOGS:
        return _log_frame(folder / _LOGS[table])
    if table == "sites":
        return pd.DataFrame(
            {"site": site, "class": name, **_flat(scores)}
            for site, by_class in summary.get("sites", {}).items()
            for name, scores in by_class.items()
        )
    rows: list[dict[str, object]] = []
    for stage, scores in _stages(summary).items():
        if table == "scores":
            rows.append({"stage": stage, **{key: scores[key] for key in HEADLINE}})
            continue
        for group, members in summary["partition"]["groups"].items():
            for name in members:
                figures = _flat(scores["per_class"][name])
                rows.append({"stage": stage, "class": name, "group": group, **figures})
    return pd.DataFrame(rows)


def comparison_frame(comparison: Comparison, table: str) -> pd.DataFrame:
    """Return one of a comparison's tables.

    What `--select` passed over is only in `runs`, and has no test scores there.
    """
    if table not in _COMPARISON_TABLES:
        raise unknown("table", table, _COMPARISON_TABLES)
    blocks = standings(comparison)
    if table == "runs":
        header, *cells = result_rows(comparison, blocks)
        return pd.DataFrame(cells, columns=header)
    if table == "gains":
        return _gain_frame(blocks)
    frames = []
    for block in blocks:
        for row in block.rows:
            for run in row.finished:
                place = pd.DataFrame([_place(block, row) | {"seed": run.summary["seed"]}])
                frame = run_frame(run.folder, run.summary, table)
                frames.append(place.merge(frame, "cross", suffixes=("_setting", None)))
    return pd.concat(frames or [pd.DataFrame()], ignore_index=True)


def _flat(scores: ClassScores | SiteScores) -> dict[str, object]:
    """Return a class's figures, with each interval's ends as figures of their own."""
    figures = {key: value for key, value in scores.items() if not isinstance(value, dict)}
    for measure, (low, high) in scores.get("intervals", {}).items():
        figures |= {f"{measure}_low": low, f"{measure}_high": high}
    return figures


def _stages(summary: Summary) -> dict[str, Scores]:
    """Return the scores of each stage that the run has."""
    stages = {"final": summary["final"], "settled": summary["settled"], "best": summary["best"]}
    return {stage: scores for stage, scores in stages.items() if scores is not None}


def _log_frame(path: Path) -> pd.DataFrame:
    """Return a log, in which names stay text and all else is a number."""
    frame = pd.DataFrame(read_csv(path) if path.is_file() else [])
    figures = frame.columns.difference(["split", "client"])
    return frame.assign(**{name: pd.to_numeric(frame[name]) for name in figures})


def _gain_frame(blocks: list[ScenarioBlock]) -> pd.DataFrame:
    """Return each row's paired difference from its baseline in each score."""
    rows = []
    for block in blocks:
        for row, baseline in block.against_baseline:
            pair = _place(block, row) | {"baseline": baseline.name}
            for score in HEADLINE:
                gain = row.above(baseline, "settled", score)
                if gain is not None:
                    figures = {"gain": gain.mean, "margin": gain.margin, "seeds": gain.seeds}
                    rows.append(pair | {"score": score} | figures)
    return pd.DataFrame(rows)


def _place(block: ScenarioBlock, row: MethodRow) -> dict[str, Any]:
    """Return the columns that say where in the grid a row is."""
    settings = block.scenario | row.tuned
    return {"label": row.label} | {short_name(key): value for key, value in settings.items()}
