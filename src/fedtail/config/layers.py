"""What a command asks for: a preset, under a config file, under flags."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedtail import migrate
from fedtail.config.declared import is_inline, read_schema
from fedtail.config.options import (
    SERVER_SOURCES,
    Grid,
    is_part_option,
    section_of,
    set_aside,
    short_name,
    to_grid,
)
from fedtail.config.presets import (
    DEFAULT_PRESET,
    EXPERIMENTS,
    PRESETS,
    SIMULATED_CLIENTS,
    shipped_experiments,
)
from fedtail.config.schema import SECTIONS, Cluster, Config
from fedtail.config.validation import validated
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice

_SCHEMA = "privacy.declared"
CLASS_NAMES = "data.class_names"
_PATHS = (
    *("data.source", "data.test_source", "data.split_file", "exclude.dropped_in"),
    *(_SCHEMA, CLASS_NAMES, *SERVER_SOURCES),
)

_CLIENTS = "partition.clients"
_ALPHA = "partition.alpha"
_GLOBAL = "partition.imbalance"
_LOCAL = "partition.local_imbalance"
_EQUAL = "partition.equal_sizes"
_EACH = "partition.classes_each"
#: The options that ask for simulated clients.
_SIMULATING = (_CLIENTS, _ALPHA, _LOCAL, _EQUAL, _EACH)

#: Giving the first option sets aside what lower layers said about the others.
_REPLACES = {
    _LOCAL: (_GLOBAL, _ALPHA, _EQUAL, _EACH),
    _GLOBAL: (_LOCAL,),
    _ALPHA: (_LOCAL, _EACH),
    _EACH: (_LOCAL, _ALPHA, _EQUAL),
    "data.client_column": _SIMULATING,
    "data.split_file": (
        *_SIMULATING,
        _GLOBAL,
        "data.validation",
        "data.validation_per_class",
        "data.server_per_class",
        "data.test_clients",
        "data.folds",
    ),
}


@dataclass(frozen=True)
class GivenMethod:
    """One method of a comparison, with the label and settings that are its own."""

    method: str
    label: str
    options: Grid = field(default_factory=dict)


@dataclass(frozen=True)
class GivenOptions:
    """The merged layers. `grid` holds what all methods share."""

    grid: Grid
    methods: tuple[GivenMethod, ...]
    #: Options from flags or keywords. They also win over a method's own settings.
    overrides: Grid
    #: The names of all the flags or keywords that were given.
    explicit: frozenset[str]
    seeds: tuple[Any, ...]
    seed_count: Any
    select: Any
    out: Path | None
    cluster: Cluster | None = None
    #: Data and models that came from Python, by the text that stands for each in `grid`.
    objects: Mapping[str, Any] = field(default_factory=dict)
    #: The options that the user stated, in a file or otherwise, and that no preset filled in.
    stated: frozenset[str] = frozenset()
    #: The config file, if one was given, and what the user should know of it.
    file: Path | None = None
    notices: tuple[Notice, ...] = ()

    def without_methods(self) -> "GivenOptions":
        """Return the same options with one value for each that has no bearing on the split."""
        grid = {
            key: values if section_of(key) in ("data", "partition") else values[:1]
            for key, values in self.grid.items()
            if not is_part_option(key) and section_of(key) not in ("model", "privacy")
        }
        return replace(self, grid=grid, methods=(), overrides={})


def read_options(
    file: str | Path | None, options: Mapping[str, Any], usual_data: str | None = None
) -> GivenOptions:
    """Return the preset, the config file and the keywords, merged so that later ones win."""
    from_file: Grid = {}
    methods: list[GivenMethod] = []
    file_notice = None
    if file is not None:
        from_file, methods, file_notice = _read_file(file)
    options, objects = set_aside(options)
    overrides = _with_schemas(to_grid(options))
    given = overlay(from_file, overrides)
    stated = frozenset(given)
    if usual_data is not None and "preset" not in given:
        given.setdefault("data.source", [usual_data])
    preset = _single(given, "preset") or None
    if preset is None and "data.source" not in given:
        if "data" in options:
            raise FedtailError("data is None. Pass your data, or leave it out to try the digits.")
        preset = DEFAULT_PRESET
    if preset is not None and preset not in PRESETS:
        raise unknown("preset", str(preset), PRESETS)
    grid = overlay(to_grid(PRESETS[preset]) if preset else {}, given)
    if "method" in overrides or not methods:
        # Naming one of the file's labels picks that entry, with its own settings.
        labelled = {entry.label: entry for entry in methods}
        texts = dict.fromkeys(_method_text(method) for method in grid.get("method", ()))
        methods = [labelled.get(text, GivenMethod(text, text)) for text in texts]
    grid.pop("method", None)
    out = _single(grid, "out")
    return GivenOptions(
        cluster=_cluster(grid),
        seeds=tuple(grid.pop("seed", ())),
        seed_count=_single(grid, "seeds"),
        select=_single(grid, "select") or False,
        out=None if out is None else Path(str(out)).expanduser(),
        methods=tuple(methods),
        explicit=frozenset(overrides),
        overrides={key: values for key, values in overrides.items() if section_of(key)},
        grid=grid,
        objects=objects,
        stated=stated,
        file=None if file is None else Path(file).expanduser(),
        notices=() if file_notice is None else (Notice(file_notice),),
    )


def overlay(lower: Grid, upper: Grid) -> Grid:
    """Return one layer of options laid over another."""
    replaced = {key for given in upper for key in _REPLACES.get(given, ())}
    if "model.name" in lower and upper.get("model.name") not in (None, lower["model.name"]):
        replaced |= {key for key in lower if section_of(key) == "model"}
    kept = {key: values for key, values in lower.items() if key not in replaced}
    return kept | upper


def resolve(values: Mapping[str, Any], defaults: Mapping[str, Any], natural: bool) -> Config:
    """Return one run's configuration: one value for each option, over the defaults for its data.

    `natural` data has clients of its own, which it keeps unless a partition is asked for.
    """
    defaults = dict(defaults)
    keeps_clients = natural and not any(key in values for key in _SIMULATING)
    if not (keeps_clients or values.get("data.client_column") or values.get("data.split_file")):
        defaults.update(SIMULATED_CLIENTS)
        if str(values.get(_LOCAL)).lower() != "none" or values.get(_EACH):
            del defaults["alpha"]
    settings = {key: choices[0] for key, choices in to_grid(defaults).items()}
    settings.update(values)

    tree: dict[str, Any] = {section: {} for section in SECTIONS}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        if section in SECTIONS:
            tree[section][name] = value
        elif not is_part_option(key):
            tree[name] = value
    config = validated(Config, tree)
    _check_one_partition(config)
    return config


def _check_one_partition(config: Config) -> None:
    """Refuse options that would each decide the partition."""
    given = config.flat()
    for key in ("data.split_file", "data.client_column", _LOCAL, _EACH):
        clashes = [flag(other) for other in _REPLACES[key] if given[other]]
        if given[key] and clashes:
            raise FedtailError(
                f"{flag(key)} decides the partition, so it cannot go with {listing(clashes)}. "
                "Leave one of them out."
            )


def flag(key: str) -> str:
    """Return how an option is written on the command line."""
    name = short_name(key)
    return f"--set {name}" if "." in name else "--" + name.replace("_", "-")


def _single(grid: Grid, key: str) -> Any:
    """Take an option out of the grid, and return its one value or None."""
    values = grid.pop(key, [None])
    if len(values) > 1:
        raise FedtailError(f"{flag(key)} takes one value, and got {listing(values)}.")
    return values[0]


def _cluster(grid: Grid) -> Cluster | None:
    """Take Ray's options out of the grid, and return the cluster that they describe, if any."""
    options = {
        "address": _single(grid, "ray"),
        "cpus": _single(grid, "ray_cpus"),
        "gpus": _single(grid, "ray_gpus"),
    }
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        return None
    if "address" not in given:
        raise FedtailError("--ray-cpus and --ray-gpus need --ray ADDRESS, or --ray local.")
    return validated(Cluster, given, "ray")


def _method_text(method: object) -> str:
    """Return a method as text. A part's class stands for the part with its defaults."""
    return f"{method.__module__}:{method.__name__}" if isinstance(method, type) else str(method)


def _read_file(file: str | Path) -> tuple[Grid, list[GivenMethod], str | None]:
    """Return the shared options and methods of a config file or experiment, and any notice."""
    path = Path(file).expanduser()
    if not path.is_file():
        if str(file) in shipped_experiments():
            path = EXPERIMENTS / f"{file}.toml"
        elif path.suffix or len(path.parts) > 1 or path.exists():
            raise FedtailError(f"There is no config file {file}.")
        else:
            raise unknown("config file or experiment", str(file), shipped_experiments())
    try:
        tree = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        advice = ""
        if "overwrite" in str(error):
            advice = ' Give each option once. Beside data.OPTION, write data.source = "FILE".'
        raise FedtailError(f"{path} is not a TOML file in UTF-8: {error}.{advice}") from None
    tree, notice = migrate.config(tree, path)
    entries = tree.pop("methods", [])
    try:
        if not isinstance(entries, list) or (entries and "method" in tree):
            raise FedtailError("Give either `method = [...]` or [[methods]] tables.")
        methods = [_method_entry(entry, path.parent) for entry in entries]
        if len({entry.label for entry in methods}) < len(methods):
            raise FedtailError("Two [[methods]] tables have the same label. Give each its own.")
        return _anchored(to_grid(tree), path.parent), methods, notice
    except FedtailError as error:
        raise FedtailError(f"In {path}: {error}") from None


def _method_entry(entry: object, folder: Path) -> GivenMethod:
    """Return the method that one [[methods]] table describes."""
    table = dict(entry) if isinstance(entry, dict) else {"method": entry}
    method = table.pop("method", None)
    if not isinstance(method, str):
        raise FedtailError('Each [[methods]] table needs a line such as method = "fedavg".')
    label = str(table.pop("label", method))
    options = _anchored(to_grid(table), folder)
    for key in options:
        shared = not section_of(key) or section_of(key) in ("data", "partition", "scoring")
        if shared and key != "data.tail":
            raise FedtailError(
                f"{label} sets {short_name(key)} for itself. Methods are compared in pairs, so "
                "they must share that option: move it out of the [[methods]] table."
            )
    return GivenMethod(method, label, options)


def _anchored(grid: Grid, folder: Path) -> Grid:
    """Return the grid with relative paths read from a file's folder, where they exist there."""

    def anchor(value: object) -> object:
        if isinstance(value, str) and not is_inline(value) and (folder / value).exists():
            return str((folder / value).resolve())
        return value

    for key in _PATHS:
        if key in grid:
            grid[key] = [anchor(value) for value in grid[key]]
    return _with_schemas(grid)


def _with_schemas(grid: Grid) -> Grid:
    """Return the grid with each schema in place of its file, so that it travels with the run."""
    if _SCHEMA in grid:
        grid[_SCHEMA] = [read_schema(str(given)).text for given in grid[_SCHEMA]]
    return grid
