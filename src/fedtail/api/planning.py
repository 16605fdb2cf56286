"""Turning the given options into specs and an output folder, with each command's own defaults."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from fedtail import files
from fedtail.api.default_method import asks_for_epsilon, default_method
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.options import SERVER_SOURCES, essential, is_part_option
from fedtail.config.presets import DEFAULT_SEEDS
from fedtail.config.schema import Options
from fedtail.config.validation import validated
from fedtail.errors import FedtailError, listing
from fedtail.events import Monitor, Notice, silent
from fedtail.methods import registry
from fedtail.runs.naming import entry_for, variant_name
from fedtail.runs.recording import is_unfinished_run_of
from fedtail.runs.shared_inputs import SharedInputs
from fedtail.runs.spec import RunSpec, specs, with_window
from fedtail.runs.used_options import is_used
from fedtail.store.run_folder import check_outside

_RUNS = Path("runs")


class _Sweep(Options):
    seed: int = Field(0, ge=0)
    seeds: int = Field(DEFAULT_SEEDS, ge=1, le=10_000)
    select: bool = False


def one_method(given: GivenOptions, command: str, monitor: Monitor = silent) -> GivenMethod:
    """Return the method of a command that takes no grid. No data is read for this."""
    labels = [method.label for method in given.methods]
    grid = given.grid | {"method": labels, "seed": [*given.seeds]}
    for key, values in grid.items():
        if len(values) > 1:
            message = (
                f"{command} takes one value for {flag(key)}, and got {listing(values)}. "
                "Use compare to try several."
            )
            if isinstance(values[0], list):
                message += " Separate the names of one set with commas."
            raise FedtailError(message)
    for notice in given.notices:
        monitor(notice)
    if given.methods:
        return given.methods[0]
    name = default_method(given, monitor)
    return GivenMethod(name, name)


def one_spec(given: GivenOptions, command: str) -> RunSpec:
    """Return the spec of a single run that has no folder."""
    return _only_spec(given, one_method(given, command), SharedInputs(given.objects, silent))


def one_run(
    given: GivenOptions, command: str, monitor: Monitor, suffix: str = ""
) -> tuple[RunSpec, Path]:
    """Return the spec and the folder of a command that does a single run.

    `suffix` ends the folder's usual name.
    """
    _check_out(given)
    entry = one_method(given, command, monitor)
    spec = _only_spec(given, entry, SharedInputs(given.objects, monitor))
    _tell_of_unused_options(given, [spec], monitor)
    return spec, given.out or _run_folder(given, spec, suffix)


def comparison(given: GivenOptions, monitor: Monitor = silent) -> tuple[list[RunSpec], Path, bool]:
    """Return a comparison's specs, its folder, and whether it selects on validation data."""
    _check_out(given)
    for notice in given.notices:
        monitor(notice)
    asked = {
        "seed": (given.seeds or [0])[0],
        "seeds": given.seed_count,
        "select": given.select,
    }
    sweep = validated(_Sweep, {key: value for key, value in asked.items() if value is not None})
    seeds: Sequence[object] = range(sweep.seed, sweep.seed + sweep.seeds)
    if len(given.seeds) > 1:
        if "seeds" in given.explicit:
            raise FedtailError("Give several --seed values or --seeds, and not both.")
        seeds = given.seeds
    inputs = SharedInputs(given.objects, monitor)
    usual: Sequence[str] = registry.DEFAULT_COMPARISON
    if asks_for_epsilon(given):
        usual = [registry.DEFAULT_WITHOUT_ROUNDS]
    methods = given.methods or [GivenMethod(name, name) for name in usual]
    planned = specs(given, methods, seeds, inputs)
    _tell_of_unused_options(given, planned, monitor)
    return planned, given.out or _comparison_folder(given, planned), sweep.select


def _check_out(given: GivenOptions) -> None:
    """Refuse an `--out` that lies inside the data."""
    if given.out:
        keys = ("data.source", "data.test_source", *SERVER_SOURCES)
        check_outside(given.out, [source for key in keys for source in given.grid.get(key, ())])


def _only_spec(given: GivenOptions, entry: GivenMethod, inputs: SharedInputs) -> RunSpec:
    first, *others = specs(given, [entry], given.seeds or [0], inputs)
    if others:
        raise FedtailError(f"The settings of {first.label} form a grid. Use compare to run it.")
    return with_window(first, first.method.cycle)


def _tell_of_unused_options(
    given: GivenOptions, planned: Sequence[RunSpec], monitor: Monitor
) -> None:
    for label, spec in {spec.label: spec for spec in planned}.items():
        unused = sorted(
            flag(key) for key in given.stated if not is_used(key, spec.config, spec.method)
        )
        if unused:
            monitor(Notice(f"{label} has no rounds of training, so it ignores {listing(unused)}."))


def _run_folder(given: GivenOptions, spec: RunSpec, suffix: str) -> Path:
    """Return a folder that is named for the configuration, so the same command finds it again.

    Names can change from one version of fedtail to the next. So an unfinished run of this spec also
    goes on under another name, or beside the config file that was given.
    """
    stem, ending = _data_slug(spec.config.data.source), f"-seed-{spec.config.seed}{suffix}"
    usual = _RUNS / f"{stem}-{variant_name(spec)}{ending}"
    if usual.exists():
        return usual
    others = sorted(_RUNS.glob(f"{stem}-{files.slug(spec.label)}-*{ending}"))
    if given.file is not None:
        others.insert(0, given.file.parent)
    return next((folder for folder in others if is_unfinished_run_of(spec, folder)), usual)


def _comparison_folder(given: GivenOptions, planned: Sequence[RunSpec]) -> Path:
    """Return a folder whose name stays the same when only seeds or methods are added."""
    settings = {
        key: list(map(str, values))
        for key, values in essential(given.grid).items()
        if not is_part_option(key)
    }
    data = sorted({entry_for(spec).data for spec in planned})
    digest = files.digest({"options": settings, "data": data})
    return _RUNS / f"{_data_slug(planned[0].config.data.source)}-compare-{digest[:6]}"


def _data_slug(source: str) -> str:
    return files.slug(Path(source).stem)
