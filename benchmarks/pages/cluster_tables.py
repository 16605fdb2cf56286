"""The tables of benchmarks/clusters.py."""

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown

_DIRECT = "direct(features=500)+clustered"
#: Each row's title, the run that it comes from, and which of that run's models it scores.
_ROWS = (
    ("`direct`, shared", _DIRECT, "shared"),
    ("`direct+clustered`", _DIRECT, "own"),
    ("`fedtail`, shared", "fedtail+clustered", "shared"),
    ("`fedtail+clustered`", "fedtail+clustered", "own"),
    ("`fedtail+clustered(by=shares)`", "fedtail+clustered(by=shares)", "own"),
    ("`fedavg`, shared", "clustered", "shared"),
    ("`clustered`", "clustered", "own"),
    ("`ifca`", "ifca", "own"),
    ("`cfl`", "cfl", "own"),
    ("`fedper`", "fedper", "own"),
)


def _runs(study: str, method: str) -> pd.DataFrame:
    rows = pd.read_csv(RESULTS / "clusters.csv")
    return rows[(rows.study == study) & (rows.method == method)].set_index("seed")


def _accuracy(study: str, method: str, models: str) -> str:
    """Return the mean accuracy, and for clients' own models the paired gain over the shared one."""
    runs = _runs(study, method)
    if runs.empty:
        return ""
    if models == "shared":
        return f"{runs.shared.mean():.1f}"
    # The parts that change training are compared with fedavg, which `clustered` leaves as it is.
    shared = (runs if "clustered" in method else _runs(study, "clustered")).shared
    gain = estimate((runs.own - shared).tolist())
    return f"{runs.own.mean():.1f} ({gain.mean:+z.1f} ±{gain.margin:.1f})"


def _clusters(study: str, method: str, column: str, decimals: int) -> str:
    found = _runs(study, method)[column].dropna()
    return f"{found.mean():.{decimals}f}" if len(found) else ""


def clusters() -> str:
    rows = []
    for title, method, models in _ROWS:
        of_clusters = method if models == "own" else ""
        row = [title, _clusters("rotated", of_clusters, "rand_index", 2)]
        for study in ("rotated", "type 2", "type 3"):
            row += [_clusters(study, of_clusters, "clusters", 1), _accuracy(study, method, models)]
        rows.append(row)
    header = ["", "Rand index", "Clusters", "Rotated", "Clusters", "Type 2", "Clusters", "Type 3"]
    return markdown(header, rows)


TABLES = {"clusters": clusters}
