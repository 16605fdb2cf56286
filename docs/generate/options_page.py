"""options.md: every option of a run, the presets and the shipped experiments."""

from collections.abc import Iterator, Mapping
from itertools import takewhile

from fields import option_rows, value
from markup import inline, prose, table
from source import docstring
from topics import topic

from fedtail.config import presets
from fedtail.config.layers import flag
from fedtail.config.options import dotted
from fedtail.config.schema import SECTIONS

_INTRODUCTION = """\
Any option can be given as `--set section.option=value`, in a TOML file, or in Python as
`set={"section.option": value}`. The common ones also have a flag, which Python and TOML spell with
underscores. Flags override the file, which overrides the preset. Write a list as `["a", "b"]`.

`method`, `seed`, `preset` and `out` belong to no section: see [the commands](commands.md). A
method's own options are with [the methods](methods.md), and a real site's are in
[its file](files.md#site-file)."""


def blocks() -> Iterator[str]:
    yield "# Options"
    yield _INTRODUCTION
    for section, group in SECTIONS.items():
        yield f"## {section.capitalize()}"
        yield prose(docstring(group))
        rows = [_row(f"{section}.{name}", *cells) for name, cells in option_rows(group).items()]
        yield table(["Option", "Default", "Meaning"], rows)

    yield "## Defaults by kind of data"
    yield "These apply to methods that train a network, unless a preset is given."
    kinds = {f"{kind.capitalize()}s": given for kind, given in presets.KIND_DEFAULTS.items()}
    kinds["Images, on a frozen backbone"] = presets.FROZEN_DEFAULTS
    kinds["Images, in fine-tuning"] = presets.FINE_TUNING_DEFAULTS
    yield table(["Data", "Defaults"], [(kind, _settings(given)) for kind, given in kinds.items()])

    rows = [(f"`{name}`", _settings(given)) for name, given in presets.PRESETS.items()]
    yield from topic("Presets", table(["Preset", "Options"], rows))

    yield "## Experiments"
    yield "`fedtail compare NAME` runs a paper's experiment at full size. Any flag scales it down."
    rows = [(f"`{name}`", _purpose(name)) for name in presets.shipped_experiments()]
    yield table(["Name", "What it reruns"], rows)


def _row(key: str, default: str, meaning: str) -> tuple[str, str, str]:
    spelling = f"`{key}`"
    if not flag(key).startswith("--set "):
        spelling += f"<br>`{flag(key)}`"
    if any(dotted(name) == key for given in presets.KIND_DEFAULTS.values() for name in given):
        default = "[by data](#defaults-by-kind-of-data)"
    return spelling, default, meaning


def _settings(options: Mapping[str, object]) -> str:
    return "; ".join(f"{name} {value(given)}" for name, given in options.items())


def _purpose(experiment: str) -> str:
    """Return the comment at the top of an experiment's file."""
    lines = (presets.EXPERIMENTS / f"{experiment}.toml").read_text(encoding="utf-8").splitlines()
    comment = takewhile(lambda line: line.startswith("# "), lines)
    return inline(" ".join(line.removeprefix("# ") for line in comment))
