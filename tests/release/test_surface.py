"""`surface.txt` is a snapshot of the public names, so that every change to them is reviewed."""

import dataclasses
import inspect
from pathlib import Path

import typer
from support import compare

import fedtail
import fedtail.flower
from fedtail.cli.app import app
from fedtail.config.options import SHORT
from fedtail.config.presets import PRESETS, shipped_experiments
from fedtail.config.schema import SECTIONS, Options, options_of
from fedtail.methods.registry import BUILT_IN, RECIPES


def members(name, thing):
    """A line for the thing, for each of its arguments, and for each member that is its own."""
    yield name
    if inspect.isfunction(thing):
        for position, own in enumerate(inspect.signature(thing).parameters.values()):
            if own.name != "self":
                yield f"{name}({own.name})" + f" at {position}" * (own.kind <= 1)
    elif inspect.isclass(thing):
        fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
        own = {
            **vars(thing),
            **getattr(thing, "__annotations__", {}),
            **{f.name: f for f in fields},
        }
        for member, value in own.items():
            hidden = member.startswith("_") and (
                member != "__init__" or name != "fedtail.flower.TailStrategy"
            )
            if not (hidden or (hasattr(Options, member) and issubclass(thing, Options))):
                yield from members(f"{name}.{member}", value if inspect.isfunction(value) else None)


def flags(name, command):
    yield name
    yield from (f"{name} {flag}" for own in command.params for flag in own.opts if flag[0] == "-")
    for more, own in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {more}", own)


def surface():
    result = compare(seeds=1)
    returned = {
        "comparison": result,
        "run": result.runs[0],
        "model": fedtail.load(result.runs[0].path),
    }
    for module in (fedtail, fedtail.flower):
        for name in module.__all__:
            assert getattr(module, name).__doc__
            yield from members(f"{module.__name__}.{name}", getattr(module, name))
    for name, thing in returned.items():
        yield from members(f"<{name}>", type(thing))
    yield from flags("$ fedtail", typer.main.get_command(app))
    for group, options in (SECTIONS | BUILT_IN).items():
        yield from (f"option {group}.{name}" for name in options_of(options))
    named = {"keyword": SHORT, "part": [*BUILT_IN, *RECIPES], "preset": PRESETS}
    for kind, names in (named | {"experiment": shipped_experiments()}).items():
        yield from (f"{kind} {name}" for name in names)


def test_the_public_surface_is_the_recorded_one():
    recorded, found = Path(__file__).with_name("surface.txt").read_text().splitlines(), {*surface()}
    assert found == {*recorded}, (
        "if this is meant, edit surface.txt, and CHANGELOG.md for a removal"
    )
