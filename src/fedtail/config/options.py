"""Options as users give them (flags, keywords, TOML), brought to one form.

That form is a `Grid`: each option's dotted name with the values to try. A single run has one
value for each.
"""

import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedtail.config.schema import SECTIONS, options_of
from fedtail.errors import FedtailError, nearest, unknown
from fedtail.migrate import CONFIG_FORMAT

Grid = dict[str, list[Any]]

#: The short names of flags and keywords. A config file may use them too.
SHORT = {
    "data": "data.source",
    "test_data": "data.test_source",
    "server_data": "data.server_source",
    "server_unlabelled": "data.server_unlabelled",
    "test_client": "data.test_clients",
    "subgroup": "data.subgroups",
    "model": "model.name",
    "schema": "privacy.declared",
    **{
        name: f"{section}.{name}"
        for section, names in {
            "data": "label label_separator client_column group_column ignore split_file "
            "validation folds tail text text_model class_names",
            "model": "adapters",
            "partition": "clients imbalance local_imbalance alpha",
            "training": "rounds participation epochs batch_size lr lr_schedule momentum "
            "weight_decay",
            "scoring": "eval_every audit_every",
            "privacy": "secure epsilon delta",
            "running": "runtime workers device",
        }.items()
        for name in names.split()
    },
}
_LONG = {long: short for short, long in SHORT.items()}
_TOP = ("preset", "method", "seed", "seeds", "select", "out", "ray", "ray_cpus", "ray_gpus")

#: Options whose one value is a list, so that only a list of lists makes a grid.
_NUMBER_LISTS = ("model.widths", "scoring.group_shares")
_LISTS = ("data.tail", "data.test_clients", "exclude.clients", *_NUMBER_LISTS)
#: Lists to which a repeated flag adds.
_GATHERED = (
    *("data.ignore", "data.keep", "data.categorical", "data.subgroups", "data.text"),
    *("data.missing", "data.rename", "data.map", "data.rescale"),
)
#: The options that name the server's own samples.
SERVER_SOURCES = ("data.server_source", "data.server_unlabelled")
#: The options that say where the data is.
DATA_PATHS = ("data.source", "data.test_source", "data.split_file", *SERVER_SOURCES)
#: Options that say where things are or run, or what they are for, and not what the result is.
INCIDENTAL = (
    *DATA_PATHS,
    "data.rehearsed",
    "scoring.tail_level",
    "running.workers",
    "running.device",
    "study.intended_use",
    "study.outcome",
)
#: Outside `training`, the options that mean something only where there are rounds.
_ABOUT_ROUNDS = (
    *("scoring.eval_every", "scoring.window", "scoring.audit_every", "scoring.tail_level"),
    *("running.runtime", "exclude.dropped_in", "model.backbone_rate"),
    *("model.adapters", "model.adapter_rank"),
)
#: The options of `training` that also bear on a model that is fitted without rounds.
_NOT_ONLY_ROUNDS = ("training.augment", "training.precision")
#: Options that may be given as Python objects, where a configuration holds only text.
_OBJECT_OPTIONS = {
    "data": ("data", "data.source"),
    "test data": ("test_data", "data.test_source"),
    "server data": ("server_data", "data.server_source"),
    "server unlabelled": ("server_unlabelled", "data.server_unlabelled"),
    "model": ("model", "model.name"),
}


def short_name(key: str) -> str:
    """Return the name that tables and messages use for an option."""
    return _LONG.get(key, key)


def section_of(key: str) -> str:
    """Return what stands before an option's last dot: its section or part, if it has one."""
    return key.rpartition(".")[0]


def is_part_option(key: str) -> bool:
    """Return whether an option belongs to a part of a method."""
    return "." in key and section_of(key) not in SECTIONS


def is_about_rounds(key: str) -> bool:
    """Return whether an option means something only to a method that trains in rounds."""
    if section_of(key) == "training":
        return key not in _NOT_ONLY_ROUNDS
    return key in _ABOUT_ROUNDS


def dotted(name: str) -> str:
    """Return the full name of an option, or an error with a suggestion."""
    section, _, option = name.rpartition(".")
    option = option.replace("-", "_")
    key = f"{section}.{option}" if section else SHORT.get(option, option)
    everything = [f"{s}.{field}" for s, group in SECTIONS.items() for field in options_of(group)]
    if key in _TOP or key in everything:
        return key
    if section and section not in SECTIONS:
        # A part's option. The table of parts checks it later.
        return key
    elsewhere = [known for known in everything if known.endswith(f".{option}")]
    if elsewhere:
        raise FedtailError(f"Unknown option {name!r}. Did you mean {elsewhere[0]!r}?")
    if section:
        fields = options_of(SECTIONS[section])
        match = nearest(option, fields)
        if match:
            raise FedtailError(f"Unknown option {name!r}. Did you mean '{section}.{match}'?")
        raise unknown(f"{section} option", option, fields)
    raise unknown("option", name, [*_TOP, *SHORT])


def to_grid(options: Mapping[str, Any]) -> Grid:
    """Return keywords or a TOML table as a grid. `None` means not given."""
    grid: Grid = {}
    for name, given in _leaves(options):
        key = dotted(name)
        value = _plain(given)
        if value is None:
            continue
        several = isinstance(value, list)
        if several and key in (*_LISTS, *_GATHERED):
            several = bool(value) and all(isinstance(item, list) for item in value)
        if several and not value:
            raise FedtailError(f"The option {name!r} is an empty list. Give it a value.")
        if key in grid:
            raise FedtailError(f"The option {key!r} is given under two names. Keep one.")
        grid[key] = value if several else [value]
    return grid


def from_flags(flags: Mapping[str, list[str] | None], settings: list[str]) -> dict[str, Any]:
    """Return keywords for command-line flags and `--set section.option=value` items."""
    pairs: list[tuple[str, Any]] = [
        (name, value) for name, values in flags.items() for value in values or ()
    ]
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise FedtailError(f"--set needs section.option=value, and got {setting!r}.")
        pairs.append((name.strip(), literal(text)))
    options: dict[str, Any] = {}
    for name, value in pairs:
        key = dotted(name)
        if key in _LISTS and not isinstance(value, list):
            value = value.split(",") if key in _NUMBER_LISTS else [value]
        values = options.setdefault(key, [])
        if key in _GATHERED and isinstance(value, list):
            values.extend(value)
        else:
            values.append(value)
    return options


def separated(items: Iterable[str], known: Callable[[str], object]) -> list[str]:
    """Return names that may be joined by commas. A known name that holds one stays whole."""
    names = []
    for item in items:
        if known(item):
            names.append(item)
        else:
            names.extend(item.split(","))
    return names


def literal(text: str) -> Any:
    """Return a quoted string or a list in TOML's syntax. Other text is left to validation."""
    text = text.strip()
    if not text.startswith(("[", '"', "'")):
        return text
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        raise FedtailError(
            f'Cannot read the value {text}. Write a list as [1, 2] or ["a", "b"].'
        ) from None


def _leaves(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each option in nested tables under its dotted name. `set` adds no prefix."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, "" if name == "set" else f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _plain(value: Any) -> Any:
    """Return paths as text, and sequences and NumPy values as Python's own."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if type(value).__module__ == "numpy" else value


def essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that decide a run's result."""
    return {key: value for key, value in settings.items() if key not in INCIDENTAL}


def without_data_folders(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings to share, without the data's folders, which may name a user or a hospital."""
    return {
        key: Path(value).name if key in DATA_PATHS and Path(value or "").is_absolute() else value
        for key, value in settings.items()
    }


def option_in(recorded: Mapping[str, Any], key: str) -> Any:
    """Return an option of a summary's `config` or a comparison entry's `settings`.

    Those hold only the options that the run used. One that they lack is unset, except that a fit
    with no rounds counts as one round.
    """
    return recorded.get(key, 1 if key in ("training.rounds", "scoring.window") else None)


def differing(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """Return the options that decide a result, in which a stored run is not the wanted one.

    An option that the stored run lacks was unset there. If it is a part's, the part did not have
    it yet, and any value matches.
    """
    return [
        key
        for key, value in essential(wanted).items()
        if (stored[key] != value if key in stored else value and not is_part_option(key))
    ]


def config_text(recorded: Mapping[str, Any]) -> str:
    """Return the config file that repeats the run with these options."""
    tree: dict[str, Any] = {"format": CONFIG_FORMAT}
    for key, value in recorded.items():
        section, _, name = key.rpartition(".")
        if value is not None:
            table = tree.setdefault(section, {}) if section else tree
            table[name] = value
    return tomli_w.dumps(tree)


def is_placeholder(text: str | None) -> bool:
    """Return whether an option's text stands for an object that came from Python."""
    return text is not None and text.startswith("<") and text.endswith(">")


def set_aside(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options with a placeholder such as `<data>` for each object, and the objects."""
    roles = {key: role for role, keys in _OBJECT_OPTIONS.items() for key in keys}
    plain = dict(options)
    objects: dict[str, Any] = {}
    for key, value in options.items():
        if key in roles:
            plain[key] = _as_placeholder(value, roles[key], objects)
    return plain, objects


def _as_placeholder(value: Any, role: str, objects: dict[str, Any]) -> Any:
    """Return the text that stands for an object, which is added to `objects`."""
    if value is None or isinstance(value, str | os.PathLike):
        return value
    if isinstance(value, list | tuple):
        # A list of models or of paths is a grid. Any other list is itself the data.
        are_paths = all(isinstance(item, str | os.PathLike) for item in value)
        if role == "model" or are_paths:
            return [_as_placeholder(item, role, objects) for item in value]
    name = role
    if role == "model":
        name = str(getattr(value, "__name__", type(value).__name__)).strip("<>")
    placeholder = f"<{name}>"
    if placeholder in objects:
        placeholder = f"<{name} {len(objects) + 1}>"
    objects[placeholder] = value
    return placeholder
