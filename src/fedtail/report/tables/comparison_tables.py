"""The tables that a comparison leads with, and `results.csv`."""

from collections.abc import Sequence

from fedtail.analysis.run_facts import is_multi_label
from fedtail.analysis.standings import (
    SELECTED_BY,
    MethodRow,
    RowPair,
    ScenarioBlock,
    describe,
    shown,
)
from fedtail.analysis.stored_runs import Comparison
from fedtail.config.options import option_in, short_name
from fedtail.report.tables.run_tables import MULTI_LABEL_NOTE, data_name
from fedtail.report.tables.table import (
    NOTHING,
    TITLES,
    Table,
    count,
    difference,
    mean_percent,
    number,
)
from fedtail.scoring.scores import HEADLINE
from fedtail.store.manifest import varying

#: Settings that `results.csv` always has, besides those that vary.
_USUAL_SETTINGS = (
    "data.source",
    "model.name",
    "partition.clients",
    "partition.imbalance",
    "partition.local_imbalance",
    "partition.alpha",
    "training.rounds",
    "training.lr",
)
WITHOUT = "the same method without its intervention"


def heading(block: ScenarioBlock) -> str:
    """Return the data's name, and the settings that set this block apart."""
    others = {key: value for key, value in block.scenario.items() if key != "data.source"}
    return f"{data_name(block.rows[0].settings)} {describe(others)}".strip()


def baseline_name(block: ScenarioBlock) -> str:
    """Return what a block's rows are compared with, in words."""
    baselines = list(dict.fromkeys(baseline for _, baseline in block.against_baseline))
    if len(baselines) > 1:
        return f"{baselines[0].label} at the same settings"
    return baselines[0].name


def headline_tables(block: ScenarioBlock) -> list[Table]:
    """Return settled scores, their paired differences, and what `--select` chose from."""
    tables = [_score_table(block)]
    scored = block.scored_rows
    if scored and is_multi_label(scored[0].finished[0].summary["partition"]):
        tables.append(_label_means_table(scored))
    if block.against_baseline:
        tables.append(_difference_table("gains", baseline_name(block), block.against_baseline))
    if block.passed_over:
        tables.append(_selection_table(block))
    return tables


def _label_means_table(rows: Sequence[MethodRow]) -> Table:
    """Return each method's means over all of several labels, and over the rare ones."""
    measures = {name.lower(): name for name in ("AUROC", "AUPRC", "Sensitivity", "Specificity")}
    cells = [
        [
            row.name,
            title,
            *(mean_percent(row.mean("final", "by_group", m, group)) for m in measures),
        ]
        for group, title in (("balanced", "All"), ("few", TITLES["few"]))
        for row in rows
    ]
    header = ["Method", "Labels", *measures.values()]
    notes = [MULTI_LABEL_NOTE]
    return Table("label-means", "Means over labels, final model (%)", header, cells, notes, names=2)


def intervention_table(block: ScenarioBlock) -> Table:
    """Return what each intervention changed."""
    return _difference_table("interventions", WITHOUT, block.against_plain)


def overview_tables(blocks: Sequence[ScenarioBlock]) -> list[Table]:
    """Return tables with a row for each method and a column for each setting, as in the papers."""
    return [_overview_table(blocks, "few"), _overview_table(blocks, "balanced")]


def unfinished_table(blocks: Sequence[ScenarioBlock]) -> Table:
    """Return each run that did not finish, with the reason."""
    cells = []
    for block in blocks:
        for row in (*block.rows, *block.passed_over):
            name = f"{row.name} {describe(block.scenario)}".strip()
            for run in row.unfinished:
                cells.append([name, str(run.entry.seed), run.status, run.error or ""])
    note = "No score counts them. The same command takes up all but the diverged ones."
    header = ["Method", "Seed", "Status", "Reason"]
    return Table("unfinished", "Runs that did not finish", header, cells, [note], names=4)


def result_rows(comparison: Comparison, blocks: Sequence[ScenarioBlock]) -> list[list[object]]:
    """Return a header, then a row for each run. What `--select` passed over gets no test scores."""
    varied = varying([run.entry.settings for run in comparison.runs])
    options = list(dict.fromkeys([*_USUAL_SETTINGS, *varied]))
    passed_over = {
        run.entry.path for block in blocks for row in block.passed_over for run in row.runs
    }
    header: list[object] = ["method", "label", "seed", *map(short_name, options)]
    header += ["status", "path", *HEADLINE, "validation_balanced"]
    if comparison.select:
        header.append("selected")

    rows = [header]
    for run in comparison.runs:
        entry = run.entry
        selected = entry.path not in passed_over
        row: list[object] = [entry.method, entry.label, entry.seed]
        for option in options:
            value = entry.settings.get(option)
            row.append(shown(option, value) if isinstance(value, list) else value)
        row += [run.status, entry.path]
        row += [run.score("settled", key) if selected else None for key in HEADLINE]
        row.append(run.score(*SELECTED_BY))
        if comparison.select:
            row.append(int(selected))
        rows.append(row)
    return rows


def _score_table(block: ScenarioBlock) -> Table:
    """Return each row's settled scores, as means over its seeds."""
    cells = []
    for row in block.rows:
        scores = [mean_percent(row.mean("settled", key)) for key in HEADLINE]
        cells.append([row.name, *scores, number(len(row.finished))])
    notes = [f"{row.name}: {row.describe_unfinished()}." for row in block.rows if row.unfinished]
    for row in block.rows:
        if any(run.summary["personal"] for run in row.finished):
            notes.append(f"{row.name}: means over the clients' own models.")
    window = count(max(option_in(row.settings, "scoring.window") for row in block.rows), "round")
    kind = (
        "scores out of fold" if option_in(block.rows[0].settings, "data.folds") else "test scores"
    )
    title = f"{heading(block)}: {kind} (%), mean of the last {window}"
    return Table("scores", title, ["Method", *TITLES.values(), "Seeds"], cells, notes)


def _difference_table(key: str, against: str, pairs: Sequence[RowPair]) -> Table:
    """Return the settled scores of each pair's first row, less those of its second."""
    cells = []
    seed_counts = []
    folded = None
    for row, other in pairs:
        changes = {score: row.above(other, "settled", score) for score in HEADLINE}
        cells.append([row.name, *map(difference, changes.values())])
        balanced = changes["balanced"]
        seed_counts.append(balanced.seeds if balanced else 0)
        if balanced is not None and balanced.folds:
            folded = balanced
    least = min(seed_counts)
    most = max(seed_counts)
    seeds = count(most, "seed") if least == most else f"{least} to {most} seeds"
    interval = "± gives the 95% interval." if most > 1 else "An interval needs two or more."
    if folded is not None:
        seeds += f" of {folded.folds} folds"
        interval = "± gives the 95% interval, which allows for the folds' shared training samples."
    notes = [f"Paired over {seeds}. {interval}"]
    return Table(key, f"Points above {against}", ["Method", *TITLES.values()], cells, notes)


def _selection_table(block: ScenarioBlock) -> Table:
    """Return the validation scores of each method's chosen row, and then of its others."""

    def cells_of(row: MethodRow, remark: str) -> list[str]:
        return [row.name, mean_percent(row.mean(*SELECTED_BY)), remark]

    cells = []
    for chosen in block.rows:
        cells.append(cells_of(chosen, "chosen"))
        for row in block.passed_over:
            if row.label == chosen.label:
                cells.append(cells_of(row, row.describe_unfinished()))
    title = "Settings tried, on validation data (%)"
    return Table("selection", title, ["Method", "Balanced", ""], cells)


def _overview_table(blocks: Sequence[ScenarioBlock], score: str) -> Table:
    """Return one settled score of every method at every setting."""
    columns = [
        {row.name: mean_percent(row.mean("settled", score)) for row in block.rows}
        for block in blocks
    ]
    names = dict.fromkeys(name for column in columns for name in column)
    cells = [[name, *(column.get(name, NOTHING) for column in columns)] for name in names]
    header = ["Method"]
    for block in blocks:
        header.append(", ".join(shown(key, value) for key, value in block.scenario.items()))
    options = ", ".join(short_name(key) for key in blocks[0].scenario)
    note = "Settled test scores, as means over seeds. Each setting's own section has intervals."
    return Table(f"overview-{score}", f"{TITLES[score]} (%), by {options}", header, cells, [note])
