"""The table of the study `cifar10-teachers`, and of benchmarks/teacher_alone.py."""

from accuracy.studies import AT_SERVER, CLIP2FL

from fedtail.report.tables.table import percent
from pages.reading import change, markdown, mean, runs, values

_FILE = "cifar10-teachers"
_GROUPS = ("many", "medium", "few")
_BASELINES = AT_SERVER | {"creff": "fedavg", CLIP2FL: "creff"}


def _method_row(method: str) -> list[str]:
    scores = [percent(mean(values(_FILE, method, key))) for key in (*_GROUPS, "balanced")]
    if method == "fedavg":
        return [f"`{method}`", "", *scores, ""]
    baseline = _BASELINES[method]
    gains = [f"{100 * gain:+.1f}" for gain in change(_FILE, method, baseline, "balanced")]
    return [f"`{method}`", f"`{baseline}`", *scores, ", ".join(gains)]


def _teacher_row() -> list[str]:
    found = runs("cifar10-teacher-alone")
    recalls = found.right / found.images
    scores = [*(recalls[found.group == group].mean() for group in _GROUPS), recalls.mean()]
    return ["The teacher alone", "", *map(percent, scores), ""]


def teachers() -> str:
    header = ["Method", "Baseline", "Many", "Medium", "Few", "Balanced", "Balanced gain, by seed"]
    rows = [*map(_method_row, ["fedavg", *_BASELINES]), _teacher_row()]
    return markdown(header, rows, names=2)


TABLES = {"teachers": teachers}
