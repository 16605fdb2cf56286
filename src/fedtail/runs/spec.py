"""From the given options to the spec of each run: the grid, the data's defaults and the seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

from fedtail.config.declared import DeclaredSchema
from fedtail.config.layers import GivenMethod, GivenOptions, overlay, resolve
from fedtail.config.options import Grid, is_about_rounds, is_part_option, section_of
from fedtail.config.presets import (
    ADAPTER_DEFAULTS,
    FINE_TUNING_DEFAULTS,
    FROZEN_DEFAULTS,
    KIND_DEFAULTS,
)
from fedtail.config.privacy_limits import check_privacy
from fedtail.config.schema import SECTIONS, Config, Kind
from fedtail.config.validation import validated
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read import sources
from fedtail.errors import FedtailError, unknown
from fedtail.methods import registry
from fedtail.methods.method import Method, compose, options_for, part_names
from fedtail.models.network import Network
from fedtail.runs.refusals import check_server_samples
from fedtail.runs.server_data import ServerData
from fedtail.runs.shared_inputs import SharedInputs
from fedtail.runs.used_options import builds_no_network


@dataclass(frozen=True)
class GridPoint:
    """One method at one value of every option, checked before any data is read."""

    entry: GivenMethod
    method: Method
    values: Mapping[str, Any]
    #: The configuration if the data is a table. It says what to read, and how.
    provisional: Config

    def configured(
        self, kind: Kind, has_own_clients: bool, seed: Any, inputs: SharedInputs
    ) -> tuple[Config, Network]:
        """Return a run's configuration and network, now that its data's kind is known."""
        # A method that builds no network must not take one from the kind of its data.
        defaults = KIND_DEFAULTS["table" if builds_no_network(self.method) else kind]
        if self.method.sole_learner is not None:
            defaults = defaults | {"training.precision": self.method.sole_learner.precision}
        if "model.name" in self.values:
            named = inputs.network(self.provisional.model)
            if named.frozen:
                defaults = defaults | FROZEN_DEFAULTS
            elif named.options.adapters:
                defaults = defaults | ADAPTER_DEFAULTS
            elif named.pretrained is not None:
                defaults = defaults | FINE_TUNING_DEFAULTS
        values = {**self.values, "method": self.method.text, "seed": seed}
        if not self.method.trains_in_rounds:
            values = _without_rounds(values)
        config = resolve(values, defaults, has_own_clients)
        network = inputs.network(config.model)
        filled_in = {"parts": self.method.options, "model": network.options}
        return Config.model_validate(dict(config) | filled_in), network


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
    #: A keyed hash of each sample of `source`, for a machine that gets only `dataset`.
    source_hashes: Array | None = None
    #: In a private run: the declared schema, or else one that is drafted from the data.
    schema: DeclaredSchema | None = None
    #: The samples of `--server-data` and `--server-unlabelled`.
    server_files: ServerData = field(default_factory=ServerData)

    @property
    def rounds_in_all(self) -> int:
        return self.config.rounds_in_all(len(self.dataset.sites))

    def changed(self, section: str, **options: Any) -> "RunSpec":
        """Return the same run with other options in one section."""
        return replace(self, config=self.config.changed(section, **options))


def grid_points(given: GivenOptions, methods: Sequence[GivenMethod], seed: Any) -> list[GridPoint]:
    """Return every point of the grid, so that a mistake shows before the data is read."""
    _check_part_options(given, methods)
    layers = [given.grid, *(entry.options for entry in methods)]
    if "privacy.delta" in given.grid and not any("privacy.epsilon" in layer for layer in layers):
        raise FedtailError("--delta needs --epsilon. Without it, the run is not private.")
    points = []
    for entry in methods:
        for values in _values(given, entry):
            method = compose(entry.method, values)
            named = values | {"method": method.text, "seed": seed}
            provisional = resolve(named, KIND_DEFAULTS["table"], False)
            check_privacy(provisional)
            check_server_samples(provisional, method)
            points.append(GridPoint(entry, method, values, provisional))
    return points


def specs(
    given: GivenOptions, methods: Sequence[GivenMethod], seeds: Sequence[Any], inputs: SharedInputs
) -> list[RunSpec]:
    """Return one spec for each method, point of the grid and seed."""
    labels = [entry.label for entry in methods]
    distinct = {}
    for point in grid_points(given, methods, seeds[0]):
        source, schema = inputs.read_as_declared(point.provisional)
        for seed in seeds:
            config, network = point.configured(source.kind, bool(source.sites), seed, inputs)
            config = _with_absolute_paths(config, labels)
            server_files = inputs.server_files(source.form, source.group_column, network, config)
            dataset = inputs.trainable(source, network, config)
            distinct[point.entry.label, config.model_dump_json()] = RunSpec(
                typed=point.entry.method,
                label=point.entry.label,
                config=config,
                method=point.method,
                network=network,
                source=source,
                dataset=inputs.identified_with(server_files, dataset),
                fingerprints=point.method.fingerprints | network.fingerprints,
                schema=schema,
                server_files=server_files,
            )
    return list(distinct.values())


def _without_rounds(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of a run with no rounds, less those of training, which cannot matter.

    Without its adapters, a pretrained backbone is frozen.
    """
    kept = {
        key: value
        for key, value in values.items()
        if section_of(key) not in ("training", "model") or not is_about_rounds(key)
    }
    if kept.get("training.precision") == "mixed":
        del kept["training.precision"]
    return kept | {"training.rounds": 1}


def with_window(spec: RunSpec, cycle: int) -> RunSpec:
    """Return the spec with its settled window raised to cover whole cycles."""
    return replace(spec, config=windowed(spec.config, cycle))


def windowed(config: Config, cycle: int) -> Config:
    """Raise the settled window to cover whole cycles, as far as the rounds allow."""
    rounds = config.training.rounds
    whole_cycles = math.ceil(config.scoring.window / cycle) * cycle
    longest = rounds // cycle * cycle or rounds
    return config.changed("scoring", window=min(whole_cycles, longest))


def _values(given: GivenOptions, entry: GivenMethod) -> Iterator[dict[str, Any]]:
    """Yield the grid for one method. A part's options multiply only the methods that have it."""
    parts = part_names(entry.method)
    merged: Grid = overlay(overlay(given.grid, entry.options), given.overrides)
    grid = {
        key: values
        for key, values in merged.items()
        if not is_part_option(key) or _part_of(key) in parts
    }
    for values in product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _part_of(key: str) -> str:
    section = section_of(key)
    is_known = ":" in section or section in registry.BUILT_IN
    if not is_known and section not in registry.available():
        raise unknown("section or part", section, [*SECTIONS, *registry.available()])
    return registry.find(section)[0]


def _check_part_options(given: GivenOptions, methods: Sequence[GivenMethod]) -> None:
    """Refuse a flag for a part that is not in use. A file may hold such options, if valid."""
    used = {name for entry in methods for name in part_names(entry.method)}
    for key in filter(is_part_option, given.grid):
        part = _part_of(key)
        if part in used:
            continue
        validated(registry.find(part)[1], options_for(part, {key: given.grid[key][0]}), part)
        if key in given.overrides:
            raise FedtailError(
                f"{key} is set, but no method has the part {part}. Add it with --method."
            )


def _with_absolute_paths(config: Config, labels: Sequence[str]) -> Config:
    """Return a configuration that works from any folder. `exclude.dropped_in` may be a label."""
    config = config.changed("data", **dict(sources.located(config.data)))
    earlier_run = config.exclude.dropped_in
    if earlier_run is None or earlier_run in labels:
        return config
    return config.changed("exclude", dropped_in=str(Path(earlier_run).expanduser().resolve()))
