"""What `fedtail methods` says about each part."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from fedtail.errors import FedtailError
from fedtail.methods import presentation, registry
from fedtail.methods.method import disclosures, part_names
from fedtail.methods.part import Need, Part, Slot

#: A style for the terminal, and a line to print in it.
StyledLine = tuple[str, str]

_UNSTYLED = ""
_BLANK: StyledLine = (_UNSTYLED, "")
_HEAD_NEEDS: tuple[Need, ...] = ("linear head", "shared head")


def catalogue(chosen: Sequence[str], width: int) -> Iterator[StyledLine]:
    """Yield the lines on the chosen methods in full, or on all parts in brief."""
    for name, parts in registry.RECIPES.items():
        if name in chosen or not chosen:
            lead = "Recommended for networks" if name == presentation.RECOMMENDED else "Stands for"
            yield "bold", name
            yield _UNSTYLED, _wrapped(f"{lead}: {parts.replace('+', ' + ')}", width)
            yield _BLANK
    kinds, errors = _find_parts(chosen)
    for slot in get_args(Slot):
        members = {name: kind for name, kind in kinds.items() if kind.slot == slot}
        if members:
            how_many = "any number" if slot == "penalty" else "one"
            yield "bold underline", f"{slot} ({how_many})"
        for name, kind in members.items():
            yield "bold", name
            for line in _description(kind, width, in_full=bool(chosen)):
                yield _UNSTYLED, line
            yield _BLANK
    for error in errors:
        yield "yellow", error


def _find_parts(chosen: Sequence[str]) -> tuple[dict[str, type[Part]], list[str]]:
    """Return the parts by name, and the errors of installed ones that were not asked for."""
    if chosen:
        names = [name for method in chosen for name in part_names(method)]
        return {name: registry.find(name)[1] for name in names}, []
    kinds = {}
    errors = []
    for name in registry.available():
        try:
            kinds[name] = registry.find(name)[1]
        except FedtailError as error:
            errors.append(str(error))
    return kinds, errors


def _description(kind: type[Part], width: int, in_full: bool) -> list[str]:
    """Return a part's docstring or its first line, and then its options, needs and disclosures."""
    docstring = inspect.cleandoc(kind.__doc__ or "").splitlines()
    if in_full:
        lines = [f"  {line}" for line in docstring]
    else:
        lines = [_wrapped(line, width) for line in docstring[:1]]
    details = [_option_line(name, option) for name, option in kind.model_fields.items()]
    if not any(option.is_required() for option in kind.model_fields.values()):
        part = kind()
        heads = [need for need in _HEAD_NEEDS if need in part.needs()]
        if heads:
            details.append(f"Needs a {' and a '.join(heads)}.")
        if part.supports_multi_label():
            details.append("Takes several labels a sample.")
        details.append(f"Discloses {'; '.join(disclosures(part)) or 'nothing more'}.")
    return [*lines, *(_wrapped(line, width) for line in details)]


def _option_line(name: str, option: FieldInfo) -> str:
    """Return an option with its default, its meaning and its choices."""
    line = name
    if not option.is_required() and option.default is not None:
        line += f"={option.default}"
    remarks = []
    if option.description:
        remarks.append(option.description)
    if get_origin(option.annotation) is Literal:
        remarks.append(" or ".join(map(str, get_args(option.annotation))))
    return f"{line}: {'; '.join(remarks)}" if remarks else line


def _wrapped(line: str, width: int) -> str:
    return textwrap.fill(line, min(width, 100), initial_indent="  ", subsequent_indent="    ")
