"""What `fedtail methods` says about each part."""

import inspect
import textwrap
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from fedtail.errors import FedtailError
from fedtail.methods import registry
from fedtail.methods.method import disclosures, part_names
from fedtail.methods.part import Part, Slot


def catalogue(chosen: list[str], width: int) -> Iterator[tuple[str, str]]:
    """(style, line) pairs. Parts that are asked for by name are described in full."""
    for name, parts in registry.RECIPES.items():
        if name in chosen or not chosen:
            yield "bold", name
            yield "", _wrapped(f"The recommended method: {parts.replace('+', ' + ')}", width)
            yield "", ""
    found, broken = {}, []
    for name in [n for asked in chosen for n in part_names(asked)] or registry.available():
        try:
            found[name] = registry.find(name)[1]
        except FedtailError as error:
            if chosen:
                raise
            broken.append(str(error))
    for slot in get_args(Slot):
        members = {name: kind for name, kind in found.items() if kind.slot == slot}
        if members:
            yield "bold underline", f"{slot} ({'any number' if slot == 'penalty' else 'one'})"
        for name, kind in members.items():
            yield "bold", name
            text = inspect.cleandoc(kind.__doc__ or "")
            for line in text.splitlines() if chosen else text.splitlines()[:1]:
                yield "", f"  {line}" if chosen else _wrapped(line, width)
            yield from (("", _wrapped(line, width)) for line in _details(kind))
            yield "", ""
    yield from (("yellow", error) for error in broken)


def _details(kind: type[Part]) -> Iterator[str]:
    for name, option in kind.model_fields.items():
        about = [option.description] if option.description else []
        if get_origin(option.annotation) is Literal:
            about.append(" or ".join(map(str, get_args(option.annotation))))
        default = "" if option.is_required() or option.default is None else f"={option.default}"
        yield f"{name}{default}" + (f": {'; '.join(about)}" if about else "")
    if not any(option.is_required() for option in kind.model_fields.values()):
        part = kind()
        if heads := sorted(need for need in part.needs() if need.endswith(" head")):
            yield f"Needs a {' and a '.join(heads)}."
        yield f"Discloses {'; '.join(disclosures(part)) or 'nothing more'}."


def _wrapped(line: str, width: int) -> str:
    return textwrap.fill(line, min(width, 100), initial_indent="  ", subsequent_indent="    ")
