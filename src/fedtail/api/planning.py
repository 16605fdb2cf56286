"""Turning the given options into specs and an output folder, with each command's own defaults."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from fedtail import files
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.options import essential, is_part_option
from fedtail.config.presets import DEFAULT_SEEDS
from fedtail.config.schema import Options, validated
from fedtail.errors import FedtailError, listing
from fedtail.events import Monitor, silent
from fedtail.methods.registry import DEFAULT_COMPARISON, DEFAULT_METHOD
from fedtail.runs.naming import entry_for, variant_name
from fedtail.runs.spec import RunSpec, specs, with_window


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
    return GivenMethod(DEFAULT_METHOD, DEFAULT_METHOD)


def one_spec(given: GivenOptions, command: str, monitor: Monitor = silent) -> RunSpec:
    """Return the spec of a command that does a single run."""
    first, *others = specs(given, [one_method(given, command)], given.seeds or [0], monitor)
    if others:
        raise FedtailError(f"The settings of {first.label} form a grid. Use compare to run it.")
    return with_window(first, first.method.cycle)


def many_specs(given: GivenOptions, monitor: Monitor = silent) -> tuple[list[RunSpec], bool]:
    """Return a comparison's specs, and whether it selects on validation data."""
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
    methods = given.methods or [GivenMethod(name, name) for name in DEFAULT_COMPARISON]
    return specs(given, methods, seeds, monitor), sweep.select


def run_folder(given: GivenOptions, spec: RunSpec) -> Path:
    """Return `--out`, or a name from the configuration, so the same command finds it again."""
    if given.out:
        return given.out
    return Path("runs") / f"{_data_slug(spec)}-{variant_name(spec)}-seed-{spec.config.seed}"


def comparison_folder(given: GivenOptions, planned: Sequence[RunSpec]) -> Path:
    """Return `--out`, or a name that stays the same when only seeds or methods are added."""
    shared = {
        key: values for key, values in essential(given.grid).items() if not is_part_option(key)
    }
    settings = {key: list(map(str, values)) for key, values in shared.items()}
    data = sorted({entry_for(spec).data for spec in planned})
    name = f"{_data_slug(planned[0])}-compare-{files.digest([settings, data])[:6]}"
    return given.out or Path("runs") / name


def _data_slug(spec: RunSpec) -> str:
    return files.slug(Path(spec.config.data.source).stem)
