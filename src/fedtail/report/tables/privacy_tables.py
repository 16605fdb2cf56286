"""What a secure or private run adds to a report, and scores from counts that have noise."""

import math

from fedtail.analysis.run_facts import FinishedRun, ranked_classes
from fedtail.errors import listing
from fedtail.privacy.accounting import ERROR_SCALE
from fedtail.report.tables.table import NOTHING, TITLES, Table, amount, number, percent
from fedtail.scoring.intervals import noisy_share
from fedtail.store.summary import Summary

#: Features are 1 long, so a mean that is off by this much says next to nothing.
_DROWNED = 1.0


def statement(summary: Summary) -> list[str]:
    """Return the paragraphs of a run's privacy statement. Most runs have none."""
    return summary["privacy"]["statement"] if "privacy" in summary else []


def has_noisy_scores(summary: Summary) -> bool:
    return "privacy" in summary and summary["privacy"]["noisy_scores"]


def noise_tables(run: FinishedRun) -> list[Table]:
    """Return each class's size beside its noise, if the run is private."""
    summary = run.summary
    errors = _errors_of_means(summary)
    if not errors:
        return []
    noise = summary["privacy"]["noise"]
    sizes = _class_sizes(summary)
    group_of = {n: group for group, names in summary["partition"]["groups"].items() for n in names}
    rows: list[list[str]] = [
        [name, TITLES[group_of[name]], amount(sizes[name]), number(error, 3)]
        for name, error in errors.items()
    ]
    header = ["Class", "Group", "Size", "Noise in its mean"]
    notes = [
        f"A released size is off by about {noise['count']:,.0f}. A sample's features are 1 long, "
        "so a class whose mean is off by about 1 or more is lost in the noise."
    ]
    if has_noisy_scores(summary):
        header += ["Recall (%)", "From", "To"]
        for row in rows:
            row += _noisy_recall(run, row[0], noise["hits"])
        notes.append("Sizes and scores have noise in them, which the 95% intervals allow for.")
    return [Table("noise", "Each class beside its noise", header, rows, notes, names=2)]


def noise_warnings(summary: Summary) -> list[str]:
    """Return a sentence on the classes that are too small for a private run's noise."""
    drowned = [name for name, error in _errors_of_means(summary).items() if error >= _DROWNED]
    if not drowned:
        return []
    return [
        f"Warning: at ε = {summary['privacy']['epsilon']:g}, the noise is as large as the mean of "
        f"{listing(drowned)}. No method learns so small a class at this ε."
    ]


def noisy_finding(run: FinishedRun) -> str:
    """Return what a private deployment's scores say."""
    final = run.final
    return (
        f"By the sites' noisy counts, balanced accuracy is about {percent(final['balanced'])}%, "
        f"and the rare classes' recall about {percent(final['few'])}%. See each class's interval."
    )


def _class_sizes(summary: Summary) -> dict[str, int]:
    by_client = summary["partition"]["counts"].values()
    return dict(zip(summary["classes"], map(sum, zip(*by_client, strict=True)), strict=True))


def _errors_of_means(summary: Summary) -> dict[str, float]:
    """Return the expected length of the noise in each class's mean, from the commonest class on."""
    if "noise" not in summary.get("privacy", {}):
        return {}
    privacy, sizes = summary["privacy"], _class_sizes(summary)
    length = privacy["noise"]["sum"] * math.sqrt(privacy["features"])
    return {name: length / max(sizes[name], 1) for name in ranked_classes(summary["partition"])}


def _noisy_recall(run: FinishedRun, name: str, deviation: float) -> list[str]:
    scores = run.final["per_class"][name]
    if scores["recall"] is None:
        return [NOTHING, percent(0.0), percent(1.0)]
    hits = scores["recall"] * scores["support"]
    ends = noisy_share(hits, scores["support"] - hits, deviation, deviation / ERROR_SCALE)
    return [percent(scores["recall"]), *map(percent, ends)]
