"""A comparison's further tables: the papers' other measures, and scores by site."""

from collections.abc import Mapping, Sequence

from fedtail.analysis.run_facts import has_two_classes, is_multi_label, ranked_classes
from fedtail.analysis.standings import MethodRow, ScenarioBlock
from fedtail.analysis.stored_runs import read_curves
from fedtail.config.options import option_in
from fedtail.report.tables.confusion_tables import balanced_accuracy
from fedtail.report.tables.run_tables import PERSONAL_HEADER, PERSONAL_METHOD
from fedtail.report.tables.table import (
    NOTHING,
    TITLES,
    NumberCell,
    Table,
    difference,
    mean_percent,
    number,
    percent,
)
from fedtail.scoring.confusion import from_stored, outcome_counts
from fedtail.scoring.intervals import estimate, paired
from fedtail.scoring.scores import PERSONALISED

_LAST_CLASSES = 10
_AREAS = ("auroc", "auprc")

#: A column's title, and the path to its figure in a summary.
_Measure = tuple[str, tuple[str, ...]]


def detail_tables(block: ScenarioBlock) -> list[Table]:
    """Return every table of other measures that this block has figures for."""
    rows = block.scored_rows
    if not rows:
        return []
    tables = [_last_classes_table(rows), _area_table(rows), corrected_table(rows)]
    if not is_multi_label(rows[0].finished[0].summary["partition"]):
        tables.append(personalised_table(rows))
    sites = list(rows[0].finished[0].test_confusion["clients"])
    if sites:
        tables.append(_site_table(rows, sites))
    return [*tables, _best_round_table(rows), _stability_table(rows)]


def personalised_table(rows: Sequence[MethodRow]) -> Table:
    """Return the accuracy that clients get at their own class mixes, under each method."""
    measures: list[_Measure] = [
        (title, ("settled", "personalised", key))
        for title, key in zip(PERSONAL_HEADER, PERSONALISED, strict=True)
    ]
    measures.append(("Own mix", ("final", "own_mix", "mean")))
    measures.append(("Its worst", ("final", "own_mix", "worst")))
    notes = [PERSONAL_METHOD, "Own mix: the final model, retargeted to each client's class mix."]
    return _mean_table("personalised", "Settled personalised accuracy (%)", rows, measures, notes)


def corrected_table(rows: Sequence[MethodRow]) -> Table:
    """Return the recalls when every method gets the same correction for the classes' sizes."""
    keys = ("many", "medium", "few", "balanced")
    measures = [(TITLES[key], ("final", "corrected", key)) for key in keys]
    note = "Each final model, a client's own too, as --class-mix balanced would serve it."
    return _mean_table("corrected", "With the same class correction (%)", rows, measures, [note])


def _mean_table(
    key: str, title: str, rows: Sequence[MethodRow], measures: Sequence[_Measure], notes: list[str]
) -> Table:
    """Return each method's mean over seeds of each measure."""
    header = ["Method", *(column for column, _ in measures)]
    cells = [[row.name, *(mean_percent(row.mean(*path)) for _, path in measures)] for row in rows]
    return Table(key, title, header, cells, notes)


def _last_classes_table(rows: Sequence[MethodRow]) -> Table:
    """Return the recall of the rarest classes, and its mean."""
    rarest = ranked_classes(rows[0].finished[0].summary["partition"])[-_LAST_CLASSES:]
    measures: list[_Measure] = [(name, ("settled", "per_class", name, "recall")) for name in rarest]
    if not is_multi_label(rows[0].finished[0].summary["partition"]):
        measures.append(("Mean", ("settled", "last_ten")))
    title = "Settled recall by class (%)"
    if len(rarest) == _LAST_CLASSES:
        title = "Settled recall of the last ten classes (%)"
    return _mean_table("last-classes", title, rows, measures, [])


def _area_table(rows: Sequence[MethodRow]) -> Table:
    """Return the area under the ROC curve, by group of classes."""
    groups = {"Many": "many", "Medium": "medium", "Few": "few", "All classes": "balanced"}
    measures: list[_Measure] = [(title, ("final", "auc", key)) for title, key in groups.items()]
    measures += [("AUPRC", ("final", "auprc"))]
    note = "Each class against the rest, then the mean in each group. AUPRC is over all classes."
    partition = rows[0].finished[0].summary["partition"]
    if has_two_classes(partition):
        rarer = ranked_classes(partition)[-1]
        measures = [(name.upper(), ("final", "per_class", rarer, name)) for name in _AREAS]
        note = f"The cases are those of {rarer}."
    return _mean_table("auc", "Area under the ROC curve, final model (%)", rows, measures, [note])


def _site_table(rows: Sequence[MethodRow], sites: Sequence[str]) -> Table:
    """Return each method's balanced accuracy on each site's own test samples."""
    cells = [[site, *(_balanced_at_site(row, site) for row in rows)] for site in sites]
    note = "Over the classes that the site has. A personal model is scored at its own site."
    header = ["Site", *(row.name for row in rows)]
    return Table("sites", "Balanced accuracy by site, final model (%)", header, cells, [note])


def _balanced_at_site(row: MethodRow, site: str) -> NumberCell:
    """Return the mean balanced accuracy over the seeds in which the site had test samples."""
    accuracies = []
    for run in row.finished:
        matrix = run.test_confusion["clients"].get(site)
        if matrix is None:
            continue
        accuracy = balanced_accuracy(
            outcome_counts(from_stored(matrix, len(run.summary["classes"])))
        )
        if accuracy is not None:
            accuracies.append(accuracy)
    return mean_percent(estimate(accuracies))


def _best_round_table(rows: Sequence[MethodRow]) -> Table:
    """Return the scores at the best test round, and how far they lie above the settled ones."""
    cells = []
    for row in rows:
        means = []
        gains = []
        for score in ("few", "balanced"):
            best = row.by_seed("best", score)
            means.append(mean_percent(estimate(best.values())))
            gains.append(difference(paired(best, row.by_seed("settled", score))))
        cells.append([row.name, *means, *gains])
    header = ["Method", "Few", "Balanced", "Few above settled", "Balanced above settled"]
    note = (
        "The papers report the round with the best balanced accuracy on test data. That choice "
        "flatters a method, and more so the more its scores swing and the more rounds are scored."
    )
    return Table("best-round", "At the best test round (%)", header, cells, [note])


def _stability_table(rows: Sequence[MethodRow]) -> Table:
    """Return how many rounds reach a Few accuracy, by default the first method's settled one."""
    level = option_in(rows[0].settings, "scoring.tail_level")
    note = "scoring.tail_level sets the level."
    settled = rows[0].mean("settled", "few")
    if level is None and settled is not None:
        level = settled.mean
        note = f"The level is the settled Few of {rows[0].name}."
    cells = []
    for row in rows:
        curves = [read_curves(run.folder)["few"] for run in row.finished]
        reached = estimate(_rounds_reaching(level, curve) for curve in curves if curve)
        mean = NOTHING if reached is None else number(reached.mean, 1)
        cells.append([row.name, mean, number(len(curves[0]))])
    header = ["Method", "Rounds at or above", "Rounds evaluated"]
    title = f"Rounds with Few at or above {percent(level)}%"
    return Table("stability", title, header, cells, [note])


def _rounds_reaching(level: float, curve: Mapping[int, float]) -> int:
    return sum(score >= level for score in curve.values())
