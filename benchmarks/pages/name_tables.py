"""The table on the classes' names, from benchmarks/class_names.py."""

import pandas as pd

from pages.reading import RESULTS, markdown

_SCORES = ("many", "medium", "few", "balanced", "unsampled")


def class_names() -> str:
    runs = pd.read_csv(RESULTS / "class-names.csv").sort_values("study", kind="stable")
    rows = []
    for run in runs.to_dict("records"):
        scores = ["" if pd.isna(run[name]) else f"{run[name]:.1f}" for name in _SCORES]
        rows.append([run["study"], run["variant"].capitalize(), *scores])
    header = ["Data", "`direct` uses", "Many", "Medium", "Few", "Balanced", "Unsampled classes"]
    return markdown(header, rows, names=2)


TABLES = {"class-names": class_names}
