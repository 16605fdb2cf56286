"""A comparison's table rows: runs grouped over seeds, each with its baseline."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedtail.analysis.stored_runs import Comparison, StoredRun
from fedtail.config.options import essential, section_of, short_name
from fedtail.scoring.intervals import Estimate, estimate, paired
from fedtail.store.manifest import is_scenario, varying
from fedtail.store.run_folder import FINISHED

PATHS = ("data.source", "data.test_source", "data.split_file")
SELECTED_BY = ("validation", "settled", "balanced")


@dataclass(eq=False)
class Row:
    """One method at one point of the grid."""

    label: str
    #: The options that this method was tried at several values of, and their values here.
    tuned: dict[str, Any]
    runs: list[StoredRun]
    baseline: "Row | None" = None
    #: The same method and settings without its intervention, if that was run too.
    plain: "Row | None" = None

    @property
    def name(self) -> str:
        return f"{self.label} {describe(self.tuned)}".strip()

    @property
    def finished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status == FINISHED]

    @property
    def unfinished(self) -> str:
        """Such as "2 diverged"; empty when every seed finished."""
        counts = Counter(run.status for run in self.runs if run.status != FINISHED)
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    def by_seed(self, *keys: str) -> dict[int, float]:
        scores = {run.entry.seed: run.score(*keys) for run in self.finished}
        return {seed: score for seed, score in scores.items() if score is not None}

    def mean(self, *keys: str) -> Estimate | None:
        return estimate(self.by_seed(*keys).values())

    def difference(self, *keys: str) -> Estimate | None:
        return self.above(self.baseline, *keys) if self.baseline else None

    def above(self, other: "Row", *keys: str) -> Estimate | None:
        return paired(self.by_seed(*keys), other.by_seed(*keys))

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].entry.settings


@dataclass
class Block:
    """The rows that face the same problem: the same data and partition settings."""

    scenario: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    #: With `--select`, the rows that lost on validation data. Their test scores are not shown.
    passed_over: list[Row] = field(default_factory=list)

    @property
    def against_baseline(self) -> list[tuple[Row, Row]]:
        return [(row, row.baseline) for row in self.rows if row.baseline]

    @property
    def against_plain(self) -> list[tuple[Row, Row]]:
        return [(row, row.plain) for row in self.rows if row.plain]


def describe(settings: Mapping[str, Any]) -> str:
    """Such as "lr=0.1, ci.drop=5"."""
    return ", ".join(f"{short_name(key)}={shown(key, value)}" for key, value in settings.items())


def shown(key: str, value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    if key in (*PATHS, "model.name") and value:
        return "/".join(Path(value).parts[-2:])
    return f"{value:g}" if isinstance(value, float) else "none" if value is None else str(value)


def standings(comparison: Comparison) -> list[Block]:
    variants: dict[str, list[StoredRun]] = {}
    for run in comparison.runs:
        variants.setdefault(run.entry.variant, []).append(run)
    entries = [runs[0].entry for runs in variants.values()]
    scenario_keys = list(filter(is_scenario, varying([entry.settings for entry in entries])))
    if len({entry.data for entry in entries}) == 1:
        # The same data may have been moved between two commands.
        scenario_keys = [k for k in scenario_keys if k not in PATHS]
    tuned_keys = {
        label: [
            k
            for k in varying([e.settings for e in entries if e.label == label])
            if not is_scenario(k)
        ]
        for label in {entry.label for entry in entries}
    }
    blocks: dict[str, Block] = {}
    for entry, runs in zip(entries, variants.values(), strict=True):
        scenario = {key: entry.settings[key] for key in scenario_keys}
        tuned = {key: entry.settings.get(key) for key in tuned_keys[entry.label]}
        row = Row(entry.label, tuned, sorted(runs, key=lambda run: run.entry.seed))
        blocks.setdefault(repr(scenario), Block(scenario)).rows.append(row)
    for block in blocks.values():
        if comparison.select:
            _select(block)
        _pair(block.rows, entries[0].label, comparison.select)
        for row in block.rows:
            row.plain = _without_intervention(row, block.rows)
    return list(blocks.values())


def _select(block: Block) -> None:
    """Keep each method's best row on validation data. Rows whose every seed finished go first."""

    def merit(row: Row) -> tuple[bool, float]:
        score = row.mean(*SELECTED_BY)
        return not row.unfinished, score.mean if score else -1.0

    labels = dict.fromkeys(row.label for row in block.rows)
    best = [max((row for row in block.rows if row.label == label), key=merit) for label in labels]
    block.passed_over = [row for row in block.rows if row not in best]
    block.rows = best


def _pair(rows: list[Row], label: str, selected: bool) -> None:
    """Give each row the baseline method's row that was run at the same settings."""
    baselines = [row for row in rows if row.label == label]
    for row in rows:
        own = row.settings
        matching = [
            other
            for other in baselines
            if selected or all(own.get(key, value) == value for key, value in other.tuned.items())
        ]
        # With one method only, its first settings are the baseline for the others.
        chosen = baselines if len(baselines) == len(rows) else matching or baselines
        row.baseline = chosen[0] if chosen and chosen[0] is not row else None


def _without_intervention(row: Row, rows: list[Row]) -> Row | None:
    """Interventions are the parts with a `drop` option. Only that part may differ."""

    def identity(of: Row, leaving: str | None = None) -> tuple[object, ...]:
        parts = {*of.finished[0].summary["parts"]} - {leaving}
        own = essential(of.settings).items()
        return parts, {k: v for k, v in own if k != "method" and section_of(k) != leaving}

    parts = row.finished[0].summary["parts"] if row.finished else []
    added = next((part for part in parts if f"{part}.drop" in row.settings), None)
    others = (other for other in rows if added and other.finished)
    return next((other for other in others if identity(other) == identity(row, added)), None)
