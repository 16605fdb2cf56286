"""Results as DataFrames, with scores as unrounded fractions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from fedtail.analysis.standings import Block, Row, standings
from fedtail.analysis.stored_runs import Comparison
from fedtail.config.options import short_name
from fedtail.errors import unknown
from fedtail.report.tables.comparison_tables import result_rows
from fedtail.scoring.scores import HEADLINE
from fedtail.spreadsheet import read_csv
from fedtail.store import run_folder

_LOGS = {"rounds": run_folder.METRICS, "clients": run_folder.CLIENTS}
_RUN_TABLES = ("scores", "classes", *_LOGS)
_STAGES = ("final", "settled", "best")


def run_frame(folder: Path, summary: Mapping[str, Any], table: str) -> pd.DataFrame:
    if table not in _RUN_TABLES:
        raise unknown("table", table, _RUN_TABLES)
    if table in _LOGS:
        path = folder / _LOGS[table]
        frame = pd.DataFrame(read_csv(path) if path.is_file() else [])
        figures = frame.columns.difference(["split", "client"])
        return frame.assign(**{name: pd.to_numeric(frame[name]) for name in figures})
    stages = {stage: summary[stage] for stage in _STAGES if summary[stage]}
    if table == "scores":
        rows = [{"stage": stage} | {k: own[k] for k in HEADLINE} for stage, own in stages.items()]
        return pd.DataFrame(rows)
    return pd.DataFrame(
        {"stage": stage, "class": name, "group": group} | own["per_class"][name]
        for stage, own in stages.items()
        for group, members in summary["partition"]["groups"].items()
        for name in members
    )


def comparison_frame(comparison: Comparison, table: str) -> pd.DataFrame:
    """What `--select` passed over is only in `runs`, and has no test scores there."""
    if table not in (known := ("runs", "gains", *_RUN_TABLES)):
        raise unknown("table", table, known)
    blocks = standings(comparison)
    if table == "runs":
        header, *cells = result_rows(comparison, blocks)
        return pd.DataFrame(cells, columns=header)
    if table == "gains":
        return pd.DataFrame(
            _place(block, row)
            | {"baseline": other.name, "score": key}
            | {"gain": gain.mean, "margin": gain.margin, "seeds": gain.seeds}
            for block in blocks
            for row, other in block.against_baseline
            for key in HEADLINE
            if (gain := row.above(other, "settled", key))
        )
    frames = [
        pd.DataFrame([_place(block, row) | {"seed": run.entry.seed}]).merge(
            run_frame(run.folder, run.summary, table), "cross", suffixes=("_setting", None)
        )
        for block in blocks
        for row in block.rows
        for run in row.finished
    ]
    return pd.concat(frames or [pd.DataFrame()], ignore_index=True)


def _place(block: Block, row: Row) -> dict[str, Any]:
    settings = block.scenario | row.tuned
    return {"label": row.label} | {short_name(key): value for key, value in settings.items()}
