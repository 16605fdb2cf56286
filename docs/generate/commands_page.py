"""commands.md: every command and flag, from the command's own help."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import typer.main
from markup import code, inline, prose, table

from fedtail.cli.app import app

_INTRODUCTION = """\
`fedtail COMMAND --help` prints the same text. Flags override a config file, which overrides a
preset. [Options](options.md) has the defaults, and the options that have no flag.

The exit code is 2 for a mistake in the input, 1 for a run that diverged or could not go on, and
130 after Ctrl-C. `fedtail --version` prints the version."""
#: Several commands share this one's flags, which the page describes only once.
_MAIN_COMMAND = "fedtail run"


def blocks() -> Iterator[str]:
    commands = dict(_commands("fedtail", typer.main.get_command(app)))
    yield "# Commands"
    yield _INTRODUCTION
    yield table(
        ["Command", "What it does"],
        [
            (_link(name), inline(command.help.split("\n\n")[0]))
            for name, command in commands.items()
        ],
    )
    main_flags = {(flag.name, flag.help) for flag in _parameters(commands[_MAIN_COMMAND], "option")}
    for name, command in commands.items():
        shares_flags = name != _MAIN_COMMAND and any(
            flag.name == "preset" for flag in command.params
        )
        yield from _section(name, command, main_flags if shares_flags else set())


def _commands(name: str, group: Any) -> Iterator[tuple[str, Any]]:
    """Yield every command under a group, with its whole name."""
    for word, command in group.commands.items():
        yield f"{name} {word}", command
        if hasattr(command, "commands"):
            yield from _commands(f"{name} {word}", command)


def _section(name: str, command: Any, described: set[tuple[str, str]]) -> Iterator[str]:
    """Yield a command's help. Flags that are `described` elsewhere are only named."""
    arguments = _parameters(command, "argument")
    flags = _parameters(command, "option")
    yield f"## {name}"
    if not hasattr(command, "commands"):
        usage = [name, *map(_placeholder, arguments), "[FLAGS]" if flags else ""]
        yield code("text", " ".join(usage).strip())
    yield prose(inspect.cleandoc(command.help))
    yield inline(command.epilog or "")
    rows = [(f"`{_placeholder(each)}`", _argument_help(command, each)) for each in arguments]
    yield table(["Argument", "Meaning"], rows)

    panels = defaultdict(list)
    repeated = []
    for flag in flags:
        if (flag.name, flag.help) in described:
            repeated.append(f"`{flag.opts[0]}`")
        else:
            panels[flag.rich_help_panel or "Flag"].append(_row(flag))
    for title, rows in panels.items():
        yield table([title, "Meaning"], rows)
    if repeated:
        yield f"As in {_link(_MAIN_COMMAND)}: {', '.join(repeated)}."


def _parameters(command: Any, kind: str) -> list[Any]:
    return [each for each in command.params if each.param_type_name == kind and not each.hidden]


def _placeholder(argument: Any) -> str:
    name = argument.name.upper()
    return argument.metavar or (name if argument.required else f"[{name}]")


def _argument_help(command: Any, argument: Any) -> str:
    """Return an argument's help from its annotation, since some versions of click drop it."""
    (declared,) = command.callback.__annotations__[argument.name].__metadata__
    return inline(declared.help)


def _row(flag: Any) -> tuple[str, str]:
    if not flag.help:
        raise SystemExit(f"{flag.opts[0]} needs a help text, for the docs.")
    spellings = [f"`{spelling}`" for spelling in (*flag.opts, *flag.secondary_opts)]
    if not flag.is_flag:
        spellings = [f"`{flag.opts[0]} {choice}`" for choice in flag.metavar.split("|")]
    meaning = inline(flag.help)
    if flag.required:
        meaning += " Required."
    elif flag.default:
        meaning += f" Default: `{flag.default}`."
    return ", ".join(spellings), meaning


def _link(name: str) -> str:
    return f"[`{name}`](#{name.replace(' ', '-')})"
