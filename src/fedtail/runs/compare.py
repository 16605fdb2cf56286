"""Many runs on paired partitions, spread over the cores."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from fedtail.analysis.stored_runs import Comparison, read_comparison, status_of
from fedtail.config.schema import Cluster
from fedtail.data.dataset import VALIDATION
from fedtail.errors import FedtailError
from fedtail.events import Monitor, Notice, Planned
from fedtail.hardware import choose_device, cores, free_memory, repeatable
from fedtail.runs.cluster import connected, on_cluster
from fedtail.runs.naming import common_cycle, entry_for
from fedtail.runs.prepare import prepare, split_for
from fedtail.runs.runner import Runner
from fedtail.runs.spec import RunSpec, with_window
from fedtail.simulation.pool.workers import Pool
from fedtail.store import manifest, run_folder
from fedtail.store.manifest import Entry, Manifest

#: A generous guess at one run's memory, for deciding how many fit side by side.
_RUN_BYTES = 1 << 30

PlannedRun = tuple[Entry, RunSpec]


class ReportWriter(Protocol):
    def __call__(self, folder: Path, figures: bool = True) -> None: ...


@dataclass(frozen=True)
class ComparisonPlan:
    """A comparison that has been checked against its folder, and not yet started."""

    folder: Path
    manifest: Manifest
    #: The runs that were asked for. The manifest may also have earlier ones.
    runs: list[PlannedRun]
    notices: list[str]

    def pending(self) -> list[PlannedRun]:
        done = (run_folder.FINISHED, run_folder.DIVERGED)
        return [run for run in self.runs if status_of(self.folder, run[0]) not in done]

    def reporter(self, entry: Entry, report: ReportWriter) -> Callable[[Path], None]:
        """Drawing can take as long as a small run, so only the first seed gets figures."""
        return partial(report, figures=entry.seed == self.runs[0][0].seed)


def plan(specs: Sequence[RunSpec], folder: Path, select: bool) -> ComparisonPlan:
    earlier = manifest.earlier_comparison(folder)
    cycle = common_cycle(earlier, specs)
    windowed = [with_window(spec, cycle) for spec in specs]
    runs = list({(e := entry_for(r)).path: (e, r) for r in windowed}.values())
    entries, notices = manifest.grown(earlier, [entry for entry, _ in runs], folder)
    for _, spec in {entry.variant: (entry, spec) for entry, spec in runs}.values():
        if select and not (split_for(spec).sides == VALIDATION).any():
            raise FedtailError("--select chooses on validation data. Add --validation 0.2.")
    return ComparisonPlan(
        folder, Manifest(select=select, cycle=cycle, runs=tuple(entries)), runs, notices
    )


def carry_out(
    specs: Sequence[RunSpec],
    folder: Path,
    select: bool,
    monitor: Monitor,
    report: ReportWriter,
    cluster: Cluster | None = None,
) -> Comparison:
    """Do the runs that are not done. `report` is called on each run's folder, then on the whole."""
    checked = plan(specs, folder, select)
    with repeatable():
        # One seed of everything is tried first, so that a mistake does not surface hours in.
        for spec in {entry.variant: spec for entry, spec in checked.pending()}.values():
            here = spec.changed("running", device="cpu") if cluster else spec
            prepare(here, split_for(spec), monitor)
            _source_of(spec, checked)
    with run_folder.locked(folder) as scratch:
        final = plan(specs, folder, select)
        final.manifest.save(folder)
        for text in final.notices:
            monitor(Notice(text))
        scratch.mkdir(exist_ok=True)
        errors = _run_all(final, scratch, monitor, report, cluster)
        runs = [
            e.model_copy(update={"error": errors.get(e.path, e.error)}) for e in final.manifest.runs
        ]
        final.manifest.model_copy(update={"runs": tuple(runs)}).save(folder)
        for entry, _ in final.runs:
            path = folder / entry.path
            if (path / run_folder.SUMMARY).exists() and not (path / run_folder.REPORT).exists():
                final.reporter(entry, report)(path)
        report(folder)
    return read_comparison(folder)


def _run_all(
    plan: ComparisonPlan,
    scratch: Path,
    monitor: Monitor,
    report: ReportWriter,
    cluster: Cluster | None,
) -> dict[str, str | None]:
    pending = plan.pending()
    if not pending:
        return {}
    if len(pending) < len(plan.runs):
        monitor(Notice(f"Skipping {len(plan.runs) - len(pending)} runs that are already done."))
    monitor(Planned(len(pending), sum(spec.config.training.rounds for _, spec in pending)))
    errors: dict[str, str | None] = {}
    with connected(cluster) if cluster else nullcontext():
        # Runs that exclude another run's most dropped clients have to wait for it.
        for waits in (False, True):
            stage = [run for run in pending if bool(run[1].config.exclude.dropped_in) == waits]
            if not stage:
                continue
            specs = [_source_of(spec, plan) for _, spec in stage]
            folders = [plan.folder / entry.path for entry, _ in stage]
            runner = Runner(specs, folders, [plan.reporter(entry, report) for entry, _ in stage])
            found = (
                on_cluster(runner, cluster, monitor) if cluster else _here(runner, scratch, monitor)
            )
            errors |= {entry.path: error for (entry, _), error in zip(stage, found, strict=True)}
    return errors


def _here(runner: Runner, scratch: Path, monitor: Monitor) -> list[str | None]:
    runs, width = len(runner.specs), side_by_side(runner.specs)
    # Whole runs side by side waste nothing on coordination, but only while they fill the cores.
    # A few that are left over take turns, and each spreads its clients instead.
    together = runs - (runs % width if runs % width <= width // 2 else 0)
    with closing(Pool(runner, scratch, lambda text: monitor(Notice(text)))) as pool:
        pool.start(min(width, together) - 1)
        results = list(pool.map(None, [(index, 1) for index in range(together)], monitor))
    asked = runner.specs[0].config.running.workers
    return results + [runner(None, (index, asked), monitor) for index in range(together, runs)]


def side_by_side(specs: Sequence[RunSpec]) -> int:
    """How many runs to do at once."""
    config = specs[0].config
    if choose_device(config.running.device, config.training.precision).type != "cpu":
        return 1
    return config.running.workers or max(1, min(cores(), free_memory() // _RUN_BYTES))


def _source_of(spec: RunSpec, plan: ComparisonPlan) -> RunSpec:
    """Where `exclude.dropped_in` names a label of this comparison, point it at the paired run."""
    label = spec.config.exclude.dropped_in
    named = [entry for entry in plan.manifest.runs if entry.label == label]
    if not named:
        return spec
    own = spec.config.flat()
    paired = [e for e in named if e.seed == own["seed"] and not e.settings["exclude.dropped_in"]]
    for key in manifest.varying([entry.settings for entry in paired]):
        paired = [
            entry for entry in paired if own.get(key, entry.settings[key]) == entry.settings[key]
        ]
    if len(paired) != 1:
        raise FedtailError(
            f"{spec.label} excludes the clients dropped in {label}, which matches {len(paired)} "
            "runs of the same seed and settings. It must match exactly one."
        )
    return spec.changed("exclude", dropped_in=str(plan.folder / paired[0].path))
