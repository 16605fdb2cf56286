"""Many runs on paired partitions, spread over the cores.

A repeated option makes a grid, and a part's option multiplies only the methods that have the part.
The partition, the initial model and the batch order depend on the seed and never on the method.

Workers are single-threaded processes that share the data. A comparison gives each a whole run, and
a single run gives them its clients, the largest first. A killed worker is replaced. On a GPU, a
comparison does one run for each core and each 8 GiB of free GPU memory, unless `--workers` gives
their number.

`--device auto` takes CUDA for convolutional, pretrained and your own networks. It never takes MPS,
whose channels-last BatchNorm has wrong gradients. Data stays on the device, unless it streams from
disk. Trained models wait for the average on the GPU if they take under a quarter of its free
memory. Otherwise they go to disk past 256 MB a round. Checkpoints are spaced to take at most 3% of
the time.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

from fedtail import files
from fedtail.analysis.stored_runs import Comparison, read_comparison, status_of
from fedtail.config.options import option_in
from fedtail.config.schema import Cluster
from fedtail.data.dataset import VALIDATION
from fedtail.errors import FedtailError, without_folders
from fedtail.events import Monitor, Notice, NoticeKind, Planned
from fedtail.hardware import repeatable
from fedtail.runs.cluster import connected, on_cluster
from fedtail.runs.naming import common_cycle, entry_for
from fedtail.runs.prepare import prepare, side_by_side, split_for
from fedtail.runs.runner import Runner, RunTask
from fedtail.runs.setup import training_device
from fedtail.runs.spec import RunSpec, with_window
from fedtail.simulation.pool.workers import Pool
from fedtail.store import manifest, model_file, run_folder
from fedtail.store.manifest import Entry, Manifest

_OTHER_VERSION = (
    "Warning: another version of fedtail began this comparison. Its runs are kept, and may differ "
    "from new ones in their splits and defaults. To compare like with like, choose another --out."
)


class PlannedRun(NamedTuple):
    entry: Entry
    spec: RunSpec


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
        """Return the runs that are still to be done."""
        return [
            run
            for run in self.runs
            if not model_file.is_done(
                self.folder / run.entry.path, status_of(self.folder, run.entry)
            )
        ]

    def reporter(self, entry: Entry, report: ReportWriter) -> Callable[[Path], None]:
        """Return the function that writes one run's report.

        Drawing can take as long as a small run, so only the first seed gets figures.
        """
        return partial(report, figures=entry.seed == self.runs[0].entry.seed)


def plan(specs: Sequence[RunSpec], folder: Path, select: bool) -> ComparisonPlan:
    """Return the comparison that these specs make with what the folder holds. Writes nothing."""
    earlier = manifest.earlier_comparison(folder)
    cycle = common_cycle(earlier, specs)
    by_path = {}
    has_older_runs = False
    for spec in specs:
        windowed = with_window(spec, cycle)
        named = entry_for(windowed)
        entry = manifest.stored_as(named, earlier)
        has_older_runs |= entry.path != named.path
        by_path[entry.path] = PlannedRun(entry, windowed)
    runs = list(by_path.values())
    entries, notices = manifest.grown(earlier, [run.entry for run in runs], folder)
    if has_older_runs:
        notices.append(_OTHER_VERSION)
    if select and any(spec.method.private for spec in specs):
        raise FedtailError("--epsilon cannot go with --select: every run that is tried adds to ε.")
    if select:
        for spec in _one_seed_of_each(runs):
            if not (split_for(spec).sides == VALIDATION).any():
                raise FedtailError("--select chooses on validation data. Add --validation 0.2.")
    grown = Manifest(select=select, cycle=cycle, runs=tuple(entries))
    return ComparisonPlan(folder, grown, runs, notices)


def _one_seed_of_each(runs: Sequence[PlannedRun]) -> list[RunSpec]:
    """Return one spec for each row of the table."""
    return list({run.entry.variant: run.spec for run in runs}.values())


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
        for spec in _one_seed_of_each(checked.pending()):
            here = spec.changed("running", device="cpu") if cluster else spec
            prepare(here, split_for(spec), monitor)
            _source_of(spec, checked)
    with run_folder.locked(folder) as scratch:
        final = plan(specs, folder, select)
        final.manifest.save(folder)
        for text in final.notices:
            monitor(Notice(text))
        files.make_folder(scratch)
        errors = _run_all(final, scratch, monitor, report, cluster)
        runs = [
            entry.model_copy(update={"error": errors.get(entry.path, entry.error)})
            for entry in final.manifest.runs
        ]
        final.manifest.model_copy(update={"runs": tuple(runs)}).save(folder)
        for entry, _ in final.runs:
            path = folder / entry.path
            run_folder.tidy(path)
            finished = status_of(folder, entry) == run_folder.FINISHED
            if (path / run_folder.SUMMARY).exists() and run_folder.lacks_report(path, finished):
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
    """Do the pending runs, and return each one's error or None, by its path."""
    pending = plan.pending()
    if not pending:
        return {}
    if len(pending) < len(plan.runs):
        monitor(
            Notice(
                f"Skipping {len(plan.runs) - len(pending)} runs that are already done.",
                NoticeKind.ROUTINE,
            )
        )
    monitor(Planned(len(pending), sum(spec.rounds_in_all for _, spec in pending)))
    errors: dict[str, str | None] = {}
    with connected(cluster) if cluster else nullcontext():
        # Runs that exclude another run's most dropped clients have to wait for it.
        for waits in (False, True):
            stage = [run for run in pending if bool(run.spec.config.exclude.dropped_in) == waits]
            if not stage:
                continue
            specs = [_source_of(spec, plan) for _, spec in stage]
            folders = [plan.folder / entry.path for entry, _ in stage]
            runner = Runner(specs, folders, [plan.reporter(entry, report) for entry, _ in stage])
            if cluster:
                stage_errors = on_cluster(runner, cluster, monitor)
            else:
                stage_errors = _here(runner, scratch, monitor)
            for run, error in zip(stage, stage_errors, strict=True):
                errors[run.entry.path] = error and without_folders(error)
    return errors


def _here(runner: Runner, scratch: Path, monitor: Monitor) -> list[str | None]:
    """Do the runs on this machine, and return each one's error or None."""
    runs = len(runner.specs)
    width = side_by_side(runner.specs[0])
    # Whole runs side by side waste nothing on coordination, but only while they fill the cores.
    # A few that are left over take turns, and each spreads its clients instead.
    # Clients cannot be spread on a GPU.
    first = runner.specs[0]
    can_spread = training_device(first.config, first.method).type == "cpu"
    left_over = runs % width
    together = runs - left_over if can_spread and left_over <= width // 2 else runs
    with closing(Pool(runner, scratch, lambda text: monitor(Notice(text)))) as pool:
        pool.start(min(width, together) - 1)
        tasks = [RunTask(index, workers=1) for index in range(together)]
        errors = list(pool.map(None, tasks, monitor))
    workers = runner.specs[0].config.running.workers
    for index in range(together, runs):
        errors.append(runner(None, RunTask(index, workers), monitor))
    return errors


def _source_of(spec: RunSpec, plan: ComparisonPlan) -> RunSpec:
    """Where `exclude.dropped_in` names a label of this comparison, point it at the paired run."""
    label = spec.config.exclude.dropped_in
    named = [entry for entry in plan.manifest.runs if entry.label == label]
    if not named:
        return spec
    settings = spec.config.flat()
    paired = [
        entry
        for entry in named
        if entry.seed == settings["seed"] and not option_in(entry.settings, "exclude.dropped_in")
    ]
    for key in manifest.varying([entry.settings for entry in paired]):
        if key in settings:
            paired = [entry for entry in paired if option_in(entry.settings, key) == settings[key]]
    if len(paired) != 1:
        raise FedtailError(
            f"{spec.label} excludes the clients dropped in {label}, which matches {len(paired)} "
            "runs of the same seed and settings. It must match exactly one."
        )
    return spec.changed("exclude", dropped_in=str(plan.folder / paired[0].path))
