"""Turning a request into recipes and an output folder, with each command's own defaults."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import Field

from fedtail import files
from fedtail.config.layers import GivenMethod, GivenOptions, flag
from fedtail.config.options import essential, is_part_option
from fedtail.config.presets import DEFAULT_COMPARISON, DEFAULT_METHOD, DEFAULT_SEEDS
from fedtail.config.schema import Options, validated
from fedtail.errors import FedtailError, listing
from fedtail.events import Monitor, silent
from fedtail.runs.naming import entry_for
from fedtail.runs.spec import RunSpec, specs, with_window


class _Sweep(Options):
    seed: int = Field(0, ge=0)
    seeds: int = Field(DEFAULT_SEEDS, ge=1, le=10_000)
    select: bool = False


def one_method(request: GivenOptions, command: str) -> GivenMethod:
    """The method of a command that takes no grid."""
    given = request.grid | {"method": [m.label for m in request.methods], "seed": [*request.seeds]}
    for key, values in given.items():
        if len(values) > 1:
            hint = " Separate the names of one set with commas." * isinstance(values[0], list)
            raise FedtailError(
                f"{command} takes one value for {flag(key)}, and got {listing(values)}. "
                f"Use compare to try several.{hint}"
            )
    return (request.methods or [GivenMethod(DEFAULT_METHOD, DEFAULT_METHOD)])[0]


def one_spec(request: GivenOptions, command: str, monitor: Monitor = silent) -> RunSpec:
    first, *others = specs(request, [one_method(request, command)], request.seeds or [0], monitor)
    if others:
        raise FedtailError(f"The settings of {first.label} form a grid. Use compare to run it.")
    return with_window(first, first.method.cycle)


def many_specs(request: GivenOptions, monitor: Monitor = silent) -> tuple[list[RunSpec], bool]:
    """A comparison's recipes, and whether it selects on validation data."""
    given = {
        "seed": (request.seeds or [0])[0],
        "seeds": request.seed_count,
        "select": request.select,
    }
    sweep = validated(_Sweep, {key: value for key, value in given.items() if value is not None})
    seeds: Sequence[object] = range(sweep.seed, sweep.seed + sweep.seeds)
    if len(request.seeds) > 1:
        if "seeds" in request.explicit:
            raise FedtailError("Give several --seed values or --seeds, and not both.")
        seeds = request.seeds
    methods = request.methods or [GivenMethod(name, name) for name in DEFAULT_COMPARISON]
    return specs(request, methods, seeds, monitor), sweep.select


def run_folder(request: GivenOptions, spec: RunSpec) -> Path:
    """`--out`, or a name that depends on the configuration, so the same command finds it again."""
    return request.out or Path("runs") / f"{_data_slug(spec)}-{_joined(entry_for(spec).path)}"


def comparison_folder(request: GivenOptions, planned: Sequence[RunSpec]) -> Path:
    """`--out`, or a name that stays the same when only seeds or methods are added."""
    shared = {
        key: values for key, values in essential(request.grid).items() if not is_part_option(key)
    }
    settings = {key: list(map(str, values)) for key, values in shared.items()}
    data = sorted({entry_for(spec).data for spec in planned})
    name = f"{_data_slug(planned[0])}-compare-{files.digest([settings, data])[:6]}"
    return request.out or Path("runs") / name


def _data_slug(spec: RunSpec) -> str:
    return files.slug(Path(spec.config.data.source).stem)


def _joined(path: str) -> str:
    return "-".join(path.split("/")[1:])
