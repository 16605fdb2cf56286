"""A comparison's table rows: runs grouped over seeds, each with its baseline."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.analysis.run_facts import FinishedRun, if_finished, intervention_of
from fedtail.analysis.stored_runs import Comparison, StoredRun
from fedtail.config.options import DATA_PATHS, essential, option_in, section_of, short_name
from fedtail.scoring.intervals import Estimate, estimate, over_folds, paired
from fedtail.store.manifest import Entry, is_scenario, varying
from fedtail.store.run_folder import FINISHED

SELECTED_BY = ("validation", "settled", "balanced")


@dataclass(eq=False)
class MethodRow:
    """One method at one point of the grid. `keys` is a path to a figure in its summaries."""

    label: str
    #: The options that this method was tried at several values of, and their values here.
    tuned: dict[str, Any]
    runs: list[StoredRun]
    baseline: "MethodRow | None" = None
    #: The same method and settings without its intervention, if that was run too.
    plain: "MethodRow | None" = None

    @property
    def name(self) -> str:
        return f"{self.label} {describe(self.tuned)}".strip()

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].entry.settings

    @property
    def finished(self) -> list[FinishedRun]:
        """Return the runs that have finished, in the order of their seeds."""
        runs = (if_finished(run.folder, run.summary) for run in self.runs)
        return [run for run in runs if run is not None]

    @property
    def unfinished(self) -> list[StoredRun]:
        return [run for run in self.runs if run.status != FINISHED]

    def describe_unfinished(self) -> str:
        """Return how many runs have each other status, such as "2 diverged, 1 failed"."""
        counts = Counter(run.status for run in self.unfinished)
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    def by_seed(self, *keys: str) -> dict[int, float]:
        """Return a figure for each finished seed that has it."""
        scores = {run.entry.seed: run.score(*keys) for run in self.runs if run.status == FINISHED}
        return {seed: score for seed, score in scores.items() if score is not None}

    def mean(self, *keys: str) -> Estimate | None:
        """Return a figure's mean over the seeds."""
        return estimate(self.by_seed(*keys).values())

    def above(self, other: "MethodRow", *keys: str) -> Estimate | None:
        """Return a figure's difference from another row's, paired by seed, and by any folds."""
        gain = paired(self.by_seed(*keys), other.by_seed(*keys))
        here, there = self._by_fold(*keys), other._by_fold(*keys)
        differences = [score - there[fold] for fold, score in here.items() if fold in there]
        if gain is None or len(differences) < 2:
            return gain
        return over_folds(gain, differences, self.finished[0].folds)

    def _by_fold(self, *keys: str) -> dict[tuple[int, int], float]:
        """Return a figure for each finished seed's folds that have it."""
        return {
            (run.entry.seed, fold): score
            for run in self.runs
            if run.status == FINISHED
            for fold, score in enumerate(run.fold_scores(*keys))
            if score is not None
        }


#: A row, and the one that it is compared with.
RowPair = tuple[MethodRow, MethodRow]


@dataclass
class ScenarioBlock:
    """The rows that face the same problem: the same data and partition settings."""

    scenario: dict[str, Any]
    rows: list[MethodRow] = field(default_factory=list)
    #: With `--select`, the rows that lost on validation data. Their test scores are not shown.
    passed_over: list[MethodRow] = field(default_factory=list)

    @property
    def scored_rows(self) -> list[MethodRow]:
        """Return the rows of which at least one run has finished."""
        return [row for row in self.rows if row.finished]

    @property
    def against_baseline(self) -> list[RowPair]:
        return [(row, row.baseline) for row in self.rows if row.baseline]

    @property
    def against_plain(self) -> list[RowPair]:
        return [(row, row.plain) for row in self.rows if row.plain]


def assignments(settings: Mapping[str, Any]) -> list[str]:
    """Return each option with its value, such as "lr=0.1"."""
    return [f"{short_name(key)}={shown(key, value)}" for key, value in settings.items()]


def describe(settings: Mapping[str, Any]) -> str:
    """Return options on one line, such as "lr=0.1, alpha=0.5"."""
    return ", ".join(assignments(settings))


def shown(key: str, value: Any) -> str:
    """Return an option's value as text. Of a path, only the last two names are shown."""
    if value is None:
        return "none"
    if isinstance(value, list):
        return ",".join(map(str, value))
    if key == "privacy.declared":
        return f"declared ({files.digest(value)[:6]})"
    if key in (*DATA_PATHS, "model.name", "data.text_model") and value:
        return "/".join(Path(value).parts[-2:])
    if isinstance(value, float):
        return f"{value:g}"
    return str(value)


def standings(comparison: Comparison) -> list[ScenarioBlock]:
    """Return a block for each problem, in which each row knows what it is compared with."""
    variants: dict[str, list[StoredRun]] = {}
    for run in comparison.runs:
        variants.setdefault(run.entry.variant, []).append(run)
    entries = [runs[0].entry for runs in variants.values()]
    scenario_keys = _scenario_keys(entries)
    labels = {entry.label for entry in entries}
    tuned_keys = {label: _tuned_keys(entries, label) for label in labels}

    blocks: dict[str, ScenarioBlock] = {}
    for entry, runs in zip(entries, variants.values(), strict=True):
        scenario = {key: option_in(entry.settings, key) for key in scenario_keys}
        tuned = {key: option_in(entry.settings, key) for key in tuned_keys[entry.label]}
        row = MethodRow(entry.label, tuned, sorted(runs, key=lambda run: run.entry.seed))
        block = blocks.setdefault(repr(scenario), ScenarioBlock(scenario))
        block.rows.append(row)

    for block in blocks.values():
        if comparison.select:
            _select(block)
        for row in block.rows:
            row.baseline = _baseline(row, block.rows, entries[0].label, comparison.select)
            row.plain = _without_intervention(row, block.rows)
    return list(blocks.values())


def _scenario_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the options of the data and the partition that vary."""
    keys = [key for key in varying([entry.settings for entry in entries]) if is_scenario(key)]
    if len({entry.data for entry in entries}) == 1:
        # The same data may have been moved between two commands.
        return [key for key in keys if key not in DATA_PATHS]
    return keys


def _tuned_keys(entries: Sequence[Entry], label: str) -> list[str]:
    """Return the other options that one method was tried at several values of."""
    settings = [entry.settings for entry in entries if entry.label == label]
    return [key for key in varying(settings) if not is_scenario(key)]


def _select(block: ScenarioBlock) -> None:
    """Keep each method's best row on validation data. Rows whose every seed finished go first."""

    def merit(row: MethodRow) -> tuple[bool, float]:
        score = row.mean(*SELECTED_BY)
        return not row.unfinished, score.mean if score else -1.0

    best = []
    for label in dict.fromkeys(row.label for row in block.rows):
        tried = [row for row in block.rows if row.label == label]
        best.append(max(tried, key=merit))
    block.passed_over = [row for row in block.rows if row not in best]
    block.rows = best


def _baseline(
    row: MethodRow, rows: Sequence[MethodRow], baseline_label: str, selected: bool
) -> MethodRow | None:
    """Return the baseline method's row that was run at the same settings, unless that is `row`."""

    def matches(other: MethodRow) -> bool:
        return all(row.settings.get(key, value) == value for key, value in other.tuned.items())

    candidates = [other for other in rows if other.label == baseline_label]
    if not candidates:
        return None
    baseline = candidates[0]
    # With one method only, its first settings are the baseline for the others.
    if not selected and len(candidates) < len(rows):
        baseline = next(filter(matches, candidates), baseline)
    return None if baseline is row else baseline


def _without_intervention(row: MethodRow, rows: Sequence[MethodRow]) -> MethodRow | None:
    """Return the row that differs from this one only by lacking its intervention."""
    if not row.finished:
        return None
    intervention = intervention_of(row.finished[0].summary)
    if intervention is None:
        return None
    wanted = _identity(row, leaving_out=intervention)
    for other in rows:
        if other.finished and _identity(other) == wanted:
            return other
    return None


def _identity(row: MethodRow, leaving_out: str | None = None) -> tuple[set[str], dict[str, Any]]:
    """Return the parts and the settings that decide a row's result."""
    parts = {part for part in row.finished[0].summary["parts"] if part != leaving_out}
    settings = {
        key: value
        for key, value in essential(row.settings).items()
        if key != "method" and section_of(key) != leaving_out
    }
    return parts, settings
