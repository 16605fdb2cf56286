"""Turning the given options into specs and an output folder, with each command's own defaults."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import Field

from fedtail import files
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.options import essential, is_about_rounds, is_part_option, section_of
from fedtail.config.presets import DEFAULT_SEEDS
from fedtail.config.schema import Options
from fedtail.config.validation import validated
from fedtail.config.versions import RELEASE_1_RULES
from fedtail.errors import FedtailError, listing
from fedtail.events import Monitor, Notice, silent
from fedtail.methods import registry, release_1
from fedtail.runs.naming import entry_for, variant_name
from fedtail.runs.shared_inputs import SharedInputs
from fedtail.runs.spec import RunSpec, specs, unused_options, with_window
from fedtail.store.manifest import earlier_comparison, read_manifest
from fedtail.store.run_folder import MANIFEST, SUMMARY, check_outside
from fedtail.store.summary import read_summary

_RUNS = Path("runs")


class _Sweep(Options):
    seed: int = Field(0, ge=0)
    seeds: int = Field(DEFAULT_SEEDS, ge=1, le=10_000)
    select: bool = False


def one_method(given: GivenOptions, command: str) -> GivenMethod:
    """Return the method of a command that takes no grid."""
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
    if given.methods:
        return given.methods[0]
    if _asks_for_epsilon(given):
        return _named(registry.DEFAULT_WITHOUT_ROUNDS, given)
    return _named(registry.DEFAULT_METHOD, given)


def _asks_for_epsilon(given: GivenOptions) -> bool:
    return any(str(value).lower() != "none" for value in given.grid.get("privacy.epsilon", ()))


def one_spec(given: GivenOptions, command: str) -> RunSpec:
    """Return the spec of a single run that has no folder."""
    return _only_spec(given, one_method(given, command), SharedInputs(given.objects, silent))


def one_run(
    given: GivenOptions,
    command: str,
    monitor: Monitor,
    wants_rounds: bool,
    suffix: str = "",
) -> tuple[RunSpec, Path]:
    """Return the spec and the folder of a command that does a single run.

    A run that the same command has begun before, in any release, is the one that goes on.
    `wants_rounds` keeps the default to a method that trains. `suffix` ends a folder's usual name.
    """

    def folder_for(options: GivenOptions) -> Path:
        return _plan_run(options, command, silent, wants_rounds, suffix)[1]

    return _plan_run(_as_begun(given, folder_for), command, monitor, wants_rounds, suffix)


def _plan_run(
    given: GivenOptions, command: str, monitor: Monitor, wants_rounds: bool, suffix: str
) -> tuple[RunSpec, Path]:
    inputs = SharedInputs(given.objects, monitor)
    entry = one_method(given, command)
    may_skip_rounds = not (given.methods or wants_rounds) and _says_nothing_of_rounds(given)
    without_rounds = _named(registry.DEFAULT_WITHOUT_ROUNDS, given)
    if may_skip_rounds and any(map(is_part_option, given.stated)):
        entry = without_rounds

    spec = _only_spec(given, entry, inputs)
    for candidate in (spec, _only_spec(given, replace(entry, as_in_release_1=True), inputs)):
        folder = _run_folder(given, candidate, suffix)
        if (folder / SUMMARY).is_file() and _same_method(candidate, read_summary(folder)["config"]):
            spec = candidate
            break
    else:
        if may_skip_rounds and _suits_no_rounds(given, spec):
            spec = _only_spec(given, without_rounds, inputs)
    _tell_of_unused_options(given, [spec], monitor)
    return spec, _run_folder(given, spec, suffix)


def comparison(given: GivenOptions, monitor: Monitor = silent) -> tuple[list[RunSpec], Path, bool]:
    """Return a comparison's specs, its folder, and whether it selects on validation data."""
    given = _as_begun(given, lambda options: _plan_comparison(options, silent)[1])
    return _plan_comparison(given, monitor)


def _plan_comparison(given: GivenOptions, monitor: Monitor) -> tuple[list[RunSpec], Path, bool]:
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
    if _asks_for_epsilon(given):
        usual = [registry.DEFAULT_WITHOUT_ROUNDS]
    methods = given.methods or [_named(name, given) for name in usual]
    planned = specs(given, methods, seeds, inputs)
    folder = _comparison_folder(given, planned)

    stored = earlier_comparison(folder).runs
    if stored:
        earlier = [replace(method, as_in_release_1=True) for method in methods]
        begun = {
            spec.label
            for spec in specs(given, earlier, seeds[:1], inputs)
            if any(run.label == spec.label and _same_method(spec, run.settings) for run in stored)
        }
        methods = [
            old if old.label in begun else new for old, new in zip(earlier, methods, strict=True)
        ]
        planned = specs(given, methods, seeds, inputs)
    _tell_of_unused_options(given, planned, monitor)
    return planned, folder, sweep.select


def _as_begun(given: GivenOptions, folder_for: Callable[[GivenOptions], Path]) -> GivenOptions:
    """Return the options, under release 1's rules if the command's folder was begun under those."""
    earlier = given.under_release_1_rules()
    sources = given.grid["data.source"]
    if given.out:
        check_outside(given.out, [*sources, *given.grid.get("data.test_source", ())])
        return earlier if _follows_release_1(given.out) else given
    # A folder's name comes from the data, which is only read twice if there may be such a folder.
    stem = _data_slug(str(Path(str(sources[0])).expanduser().resolve()))
    if any(map(_follows_release_1, _RUNS.glob(f"{stem}-*"))):
        with suppress(FedtailError):
            if _follows_release_1(folder_for(earlier)):
                return earlier
    return given


def _follows_release_1(folder: Path) -> bool:
    """Return whether a folder holds a run or a comparison under release 1's rules."""
    stored = []
    with suppress(FedtailError):  # A damaged folder is refused where it is used.
        if (folder / SUMMARY).is_file():
            stored = [read_summary(folder)["config"]]
        elif (folder / MANIFEST).is_file():
            stored = [run.settings for run in read_manifest(folder).runs]
    return any("data.rules" not in release_1.as_stored(settings) for settings in stored)


def _named(method: str, given: GivenOptions) -> GivenMethod:
    return GivenMethod(method, method, as_in_release_1=given.from_release_1)


def _only_spec(given: GivenOptions, entry: GivenMethod, inputs: SharedInputs) -> RunSpec:
    first, *others = specs(given, [entry], given.seeds or [0], inputs)
    if others:
        raise FedtailError(f"The settings of {first.label} form a grid. Use compare to run it.")
    return with_window(first, first.method.cycle)


def _same_method(spec: RunSpec, stored: Mapping[str, Any]) -> bool:
    """Return whether a stored run has this spec's parts, with the same options."""

    def method_of(settings: Mapping[str, Any]) -> dict[str, Any]:
        kept = release_1.as_stored(settings)
        return {key: value for key, value in kept.items() if key == "method" or is_part_option(key)}

    return method_of(spec.config.flat()) == method_of(stored)


def _says_nothing_of_rounds(given: GivenOptions) -> bool:
    """Return whether the user gave no preset, and no option of training or of another part."""
    if given.from_release_1:
        return False
    for key in given.stated:
        if key == "preset" or section_of(key) == "training" or is_about_rounds(key):
            return False
        if is_part_option(key) and section_of(key) != registry.DEFAULT_WITHOUT_ROUNDS:
            return False
    return True


def _suits_no_rounds(given: GivenOptions, spec: RunSpec) -> bool:
    """Return whether the data is of a kind that is best fitted directly, with no model to train."""
    if spec.network.frozen:
        return "features" in registry.BEST_WITHOUT_ROUNDS
    names_a_model = any(section_of(key) == "model" for key in given.stated)
    return not names_a_model and spec.source.kind in registry.BEST_WITHOUT_ROUNDS


def _tell_of_unused_options(
    given: GivenOptions, planned: Sequence[RunSpec], monitor: Monitor
) -> None:
    for label, spec in {spec.label: spec for spec in planned}.items():
        unused = sorted(map(flag, unused_options(spec, given.stated)))
        if unused:
            monitor(Notice(f"{label} has no rounds of training, so it ignores {listing(unused)}."))


def _run_folder(given: GivenOptions, spec: RunSpec, suffix: str) -> Path:
    """Return `--out`, or a name from the configuration, so the same command finds it again."""
    if given.out:
        return given.out
    stem = _data_slug(spec.config.data.source)
    return _RUNS / f"{stem}-{variant_name(spec)}-seed-{spec.config.seed}{suffix}"


def _comparison_folder(given: GivenOptions, planned: Sequence[RunSpec]) -> Path:
    """Return `--out`, or a name that stays the same when only seeds or methods are added."""
    shared = {
        key: values
        for key, values in essential(given.grid).items()
        if not is_part_option(key) and key not in RELEASE_1_RULES
    }
    settings = {key: list(map(str, values)) for key, values in shared.items()}
    data = sorted({entry_for(spec).data for spec in planned})
    config = planned[0].config
    identity: list[object] = [settings, data]
    if not config.data.as_in_release_1:
        identity.append(config.data.rules)
    name = f"{_data_slug(config.data.source)}-compare-{files.digest(identity)[:6]}"
    return given.out or _RUNS / name


def _data_slug(source: str) -> str:
    return files.slug(Path(source).stem)
