"""The tables of a comparison, and `results.csv`."""

from collections.abc import Sequence

from fedtail.analysis.standings import SELECTED_BY, Block, Row, describe, shown
from fedtail.analysis.stored_runs import Comparison, read_curves
from fedtail.config.options import short_name
from fedtail.report.tables.run_tables import PERSONAL_HEADER, PERSONAL_METHOD, data_name
from fedtail.report.tables.table import (
    NOTHING,
    TITLES,
    Table,
    count,
    difference,
    mean_percent,
    percent,
    ranked_classes,
)
from fedtail.scoring.intervals import estimate, mean_share, paired
from fedtail.scoring.scores import HEADLINE, PERSONALISED
from fedtail.store.manifest import varying

#: Settings that `results.csv` always has, besides those that vary.
_USUAL = (
    "data.source",
    "model.name",
    "partition.clients",
    "partition.imbalance",
    "partition.local_imbalance",
    "partition.alpha",
    "training.rounds",
    "training.lr",
)
_PICKED = ("few", "balanced")
WITHOUT = "the same method without its intervention"


def heading(block: Block) -> str:
    """The data's name, and the settings that set this block apart."""
    others = {key: value for key, value in block.scenario.items() if key != "data.source"}
    return f"{data_name(block.rows[0].settings)} {describe(others)}".strip()


def headline_tables(block: Block) -> list[Table]:
    """Settled scores, their paired differences, and what `--select` chose from."""
    tables = [_scores(block)]
    if pairs := block.against_baseline:
        tables.append(_differences("gains", baseline_name(block), pairs))
    if block.passed_over:
        tables.append(_selection(block))
    return tables


def detail_tables(block: Block) -> list[Table]:
    """The papers' other measures."""
    rows = [row for row in block.rows if row.finished]
    if not rows:
        return []
    last = ranked_classes(rows[0].finished[0].summary["partition"])[-10:]
    areas = ("many", "medium", "few", "balanced")
    return [
        _means(
            "last-classes",
            "Settled recall of the last ten classes (%)"
            if len(last) == 10
            else "Settled recall by class (%)",
            rows,
            [*last, "Mean"],
            [*(("settled", "per_class", name, "recall") for name in last), ("settled", "last_ten")],
        ),
        _means(
            "auc",
            "Area under the ROC curve, final model (%)",
            rows,
            ["Many", "Medium", "Few", "All classes"],
            [("final", "auc", key) for key in areas],
            "Each class against the rest, then the mean in each group.",
        ),
        personalised_table(rows),
        *_by_site(rows),
        _flattery(rows),
        _stability(rows),
    ]


def personalised_table(rows: Sequence[Row]) -> Table:
    keys = [("settled", "personalised", key) for key in PERSONALISED]
    keys += [("final", "own_mix", key) for key in ("mean", "worst")]
    header = [*PERSONAL_HEADER, "Own mix", "Its worst"]
    own = "Own mix: the final model, retargeted to each client's class mix."
    return _means(
        "personalised",
        "Settled personalised accuracy (%)",
        rows,
        header,
        keys,
        PERSONAL_METHOD,
        own,
    )


def result_rows(comparison: Comparison, blocks: Sequence[Block]) -> list[list[object]]:
    """A header, then a row for each run. What `--select` passed over gets no test scores."""
    keys = list(dict.fromkeys([*_USUAL, *varying([run.entry.settings for run in comparison.runs])]))
    hidden = {run.entry.path for block in blocks for row in block.passed_over for run in row.runs}
    header = ["method", "label", "seed", *map(short_name, keys), "status", "path", *HEADLINE]
    rows: list[list[object]] = [[*header, "validation_balanced", *["selected"] * comparison.select]]
    for run in comparison.runs:
        entry, shown = run.entry, run.entry.path not in hidden
        settings = [entry.settings.get(key) for key in keys]
        rows.append(
            [entry.method, entry.label, entry.seed]
            + [
                ",".join(map(str, value)) if isinstance(value, list) else value
                for value in settings
            ]
            + [run.status, entry.path]
            + [run.score("settled", key) if shown else None for key in HEADLINE]
            + [run.score(*SELECTED_BY), *[int(shown)] * comparison.select]
        )
    return rows


def _means(
    name: str,
    title: str,
    rows: Sequence[Row],
    header: Sequence[str],
    keys: Sequence[tuple[str, ...]],
    *notes: str,
) -> Table:
    cells = [[row.name, *(mean_percent(row.mean(*key)) for key in keys)] for row in rows]
    return Table(name, title, ["Method", *header], cells, list(notes))


def _scores(block: Block) -> Table:
    window = block.rows[0].settings["scoring.window"]
    rows = [
        [
            row.name,
            *(mean_percent(row.mean("settled", key)) for key in HEADLINE),
            str(len(row.finished)),
        ]
        for row in block.rows
    ]
    notes = [f"{row.name}: {row.unfinished}." for row in block.rows if row.unfinished]
    notes += [
        f"{row.name}: means over the clients' own models."
        for row in block.rows
        if any(run.summary["personal"] for run in row.finished)
    ]
    title = f"{heading(block)}: test scores (%), mean of the last {count(window, 'round')}"
    return Table("scores", title, ["Method", *TITLES.values(), "Seeds"], rows, notes)


def baseline_name(block: Block) -> str:
    first, *others = {other: None for _, other in block.against_baseline}
    return f"{first.label} at the same settings" if others else first.name


def intervention_table(block: Block) -> Table:
    return _differences("interventions", WITHOUT, block.against_plain)


def _differences(name: str, against: str, pairs: Sequence[tuple[Row, Row]]) -> Table:
    cells, counts = [], []
    for row, other in pairs:
        balanced = row.above(other, "settled", "balanced")
        counts.append(balanced.seeds if balanced else 0)
        cells.append([row.name, *(difference(row.above(other, "settled", k)) for k in HEADLINE)])
    least, most = min(counts), max(counts)
    seeds = count(most, "seed") if least == most else f"{least} to {most} seeds"
    interval = "± gives the 95% interval." if most > 1 else "An interval needs two or more."
    notes = [f"Paired over {seeds}. {interval}"]
    return Table(name, f"Points above {against}", ["Method", *TITLES.values()], cells, notes)


def overview_tables(blocks: Sequence[Block]) -> list[Table]:
    """A row for each method and a column for each setting, as in the papers."""
    by_name = [{row.name: row for row in block.rows} for block in blocks]
    names = dict.fromkeys(name for rows in by_name for name in rows)
    options = [short_name(key) for key in blocks[0].scenario]
    header = [", ".join(shown(*item) for item in block.scenario.items()) for block in blocks]

    def table(key: str) -> Table:
        cells = [
            [
                n,
                *(
                    mean_percent(rows[n].mean("settled", key) if n in rows else None)
                    for rows in by_name
                ),
            ]
            for n in names
        ]
        title = f"{TITLES[key]} (%), by {', '.join(options)}"
        note = "Settled test scores, as means over seeds. Each setting's own section has intervals."
        return Table(f"overview-{key}", title, ["Method", *header], cells, [note])

    return [table("few"), table("balanced")]


def unfinished_table(blocks: Sequence[Block]) -> Table:
    cells = [
        [
            f"{row.name} {describe(block.scenario)}".strip(),
            str(run.entry.seed),
            run.status,
            run.summary.get("error") or run.entry.error or "",
        ]
        for block in blocks
        for row in (*block.rows, *block.passed_over)
        for run in row.runs
        if run not in row.finished
    ]
    note = "No score counts them. The same command takes up all but the diverged ones."
    header = ["Method", "Seed", "Status", "Reason"]
    return Table("unfinished", "Runs that did not finish", header, cells, [note], names=4)


def _flattery(rows: Sequence[Row]) -> Table:
    cells = []
    for row in rows:
        best = [row.by_seed("best", key) for key in _PICKED]
        gains = [
            paired(own, row.by_seed("settled", k)) for own, k in zip(best, _PICKED, strict=True)
        ]
        means = (mean_percent(estimate(own.values())) for own in best)
        cells.append([row.name, *means, *map(difference, gains)])
    header = ["Method", "Few", "Balanced", "Few above settled", "Balanced above settled"]
    note = (
        "The papers report the round with the best balanced accuracy on test data. That choice "
        "flatters a method, and more so the more its scores swing and the more rounds are scored."
    )
    return Table("best-round", "At the best test round (%)", header, cells, [note])


def _selection(block: Block) -> Table:
    rows = [
        [
            row.name,
            mean_percent(row.mean(*SELECTED_BY)),
            "chosen" if row is best else row.unfinished,
        ]
        for best in block.rows
        for row in (best, *block.passed_over)
        if row.label == best.label
    ]
    return Table(
        "selection", "Settings tried, on validation data (%)", ["Method", "Balanced", ""], rows
    )


def _by_site(rows: Sequence[Row]) -> list[Table]:
    """Each method's balanced accuracy on each site's own test samples."""

    def balanced(row: Row, site: str) -> str:
        sites = (run.summary["confusion"]["test"]["clients"] for run in row.finished)
        found = (
            mean_share((own[at], sum(own)) for at, own in enumerate(s[site]))
            for s in sites
            if site in s
        )
        return mean_percent(estimate(own[0] for own in found if own))

    sites = list(rows[0].finished[0].summary["confusion"]["test"]["clients"])
    cells = [[site, *(balanced(row, site) for row in rows)] for site in sites]
    note = "Over the classes that the site has. A personal model is scored at its own site."
    header = ["Site", *(row.name for row in rows)]
    title = "Balanced accuracy by site, final model (%)"
    return [Table("sites", title, header, cells, [note])] if sites else []


def _stability(rows: Sequence[Row]) -> Table:
    """How many evaluated rounds reach a Few accuracy, by default the first method's settled one."""
    settings, settled = rows[0].settings, rows[0].mean("settled", "few")
    level = settings["scoring.tail_level"]
    source = "scoring.tail_level sets the level."
    if level is None and settled:
        level, source = settled.mean, f"The level is the settled Few of {rows[0].name}."
    cells = []
    for row in rows:
        curves = [read_curves(run.folder)["few"] for run in row.finished]
        reached = estimate(sum(v >= level for v in curve.values()) for curve in curves if curve)
        cells.append([row.name, f"{reached.mean:.1f}" if reached else NOTHING, str(len(curves[0]))])
    header = ["Method", "Rounds at or above", "Rounds evaluated"]
    return Table(
        "stability", f"Rounds with Few at or above {percent(level)}%", header, cells, [source]
    )
