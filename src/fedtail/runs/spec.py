"""From a request to the recipes of its runs: the grid, the seeds and the scoring window."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from fedtail.config.layers import GivenMethod, GivenOptions, overlay, resolve
from fedtail.config.options import Grid, is_part_option, section_of
from fedtail.config.presets import FINE_TUNING_DEFAULTS, FROZEN_DEFAULTS, KIND_DEFAULTS
from fedtail.config.schema import SECTIONS, Config, Kind, validated
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read import sources
from fedtail.errors import FedtailError, unknown
from fedtail.events import Monitor
from fedtail.methods import registry
from fedtail.methods.method import Method, compose, options_for, part_names
from fedtail.models.network import Network
from fedtail.runs.shared_inputs import SharedInputs


@dataclass(frozen=True)
class RunSpec:
    """All that one run needs."""

    #: The method as the user typed it, and its name in tables.
    typed: str
    label: str
    config: Config
    method: Method
    network: Network
    #: The data as it was read, and as training sees it. They differ under a frozen backbone.
    source: Dataset
    dataset: Dataset
    #: A hash of each part and model that is not fedtail's own.
    fingerprints: dict[str, str]
    #: The clients, owners and sides of `--split-file`, for a machine that lacks the file.
    listed_split: tuple[Sequence[str], Array, Array] | None = None

    def changed(self, section: str, **options: Any) -> "RunSpec":
        return replace(self, config=self.config.changed(section, **options))


def specs(
    given: GivenOptions, methods: Sequence[GivenMethod], seeds: Sequence[Any], monitor: Monitor
) -> list[RunSpec]:
    """One spec for each method, point of the grid and seed."""
    library, made = SharedInputs(given.objects, monitor), {}
    for entry, method, values, first in checked_points(given, methods, seeds[0]):
        network = library.network(first.model)
        source = library.read(first.data, network)
        if "model.name" not in values:
            first = resolve(values | {"method": ""}, KIND_DEFAULTS[source.kind], False)
            network = library.network(first.model)
        dataset = library.trainable(source, network, first)
        code = method.fingerprints | network.fingerprints
        for seed in seeds:
            config = resolved(
                values | {"seed": seed}, method, network, source.kind, bool(source.sites)
            )
            update = {
                "data": sources.located(config.data),
                "exclude": _located_exclusion(config, methods),
            }
            config = config.model_copy(update=update)
            spec = RunSpec(
                entry.method, entry.label, config, method, network, source, dataset, code
            )
            made[entry.label, config.model_dump_json()] = spec
    return list(made.values())


def checked_points(
    given: GivenOptions, methods: Sequence[GivenMethod], seed: Any
) -> list[tuple[GivenMethod, Method, dict[str, Any], Config]]:
    """Every point of the grid, checked before any data is read, since reading can take a while.

    Its configuration is provisional: the defaults are those of a table.
    """
    _check_part_options(given, methods)
    usual = KIND_DEFAULTS["table"]
    return [
        (
            entry,
            compose(entry.method, values),
            values,
            resolve(values | {"method": "", "seed": seed}, usual, False),
        )
        for entry in methods
        for values in _points(given, entry)
    ]


def resolved(
    values: Mapping[str, Any], method: Method, network: Network, kind: Kind, natural: bool
) -> Config:
    """One run's configuration, now that its data's kind is known."""
    defaults = KIND_DEFAULTS[kind]
    if network.pretrained is not None:
        defaults = defaults | (FROZEN_DEFAULTS if network.frozen else FINE_TUNING_DEFAULTS)
    config = resolve({**values, "method": method.text}, defaults, natural)
    return config.model_copy(update={"parts": method.options, "model": network.options})


def with_window(spec: RunSpec, cycle: int) -> RunSpec:
    return replace(spec, config=windowed(spec.config, cycle))


def windowed(config: Config, cycle: int) -> Config:
    """Raise the settled window to cover whole cycles, as far as the rounds allow."""
    wanted, rounds = config.scoring.window, config.training.rounds
    window = min(math.ceil(wanted / cycle) * cycle, rounds // cycle * cycle or rounds)
    return config.changed("scoring", window=window)


def _points(given: GivenOptions, entry: GivenMethod) -> Iterator[dict[str, Any]]:
    """The grid for one method. A part's options multiply only the methods that have the part."""
    own = part_names(entry.method)
    merged: Grid = overlay(overlay(given.grid, entry.options), given.overrides)
    grid = {k: v for k, v in merged.items() if not is_part_option(k) or _part_of(k) in own}
    return (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))


def _part_of(key: str) -> str:
    section = section_of(key)
    if ":" not in section and section not in registry.available():
        raise unknown("section or part", section, [*SECTIONS, *registry.available()])
    return registry.find(section)[0]


def _check_part_options(given: GivenOptions, methods: Sequence[GivenMethod]) -> None:
    """A file may hold options for parts that are not in use. A flag that does is a mistake."""
    used = {name for entry in methods for name in part_names(entry.method)}
    for key in filter(is_part_option, given.grid):
        part = _part_of(key)
        if part not in used:
            validated(registry.find(part)[1], options_for(part, {key: given.grid[key][0]}), part)
        if key in given.overrides and part not in used:
            raise FedtailError(
                f"{key} is set, but no method has the part {part}. Add it with --method."
            )


def _located_exclusion(config: Config, methods: Sequence[GivenMethod]) -> Any:
    source = config.exclude.dropped_in
    if source is None or source in [entry.label for entry in methods]:
        return config.exclude
    return config.exclude.model_copy(
        update={"dropped_in": str(Path(source).expanduser().resolve())}
    )
