"""methods.md: every method and part, and how fitting and scoring work."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from fields import option_table
from markup import code, inline, prose, table
from source import ROOT, docstring, module_docstring
from topics import described, topic

from fedtail.config.schema import Privacy
from fedtail.errors import CannotMaskError
from fedtail.methods.learner_part import FittingPart, LearnerPart, defining_class
from fedtail.methods.method import disclosures
from fedtail.methods.part import Part, Slot
from fedtail.methods.protected.protection import protected_parts
from fedtail.methods.registry import BUILT_IN, RECIPES

_INTRODUCTION = """\
A method is one part, or several joined by `+`, as in `--method crepa+ci`. Each part fills a slot.
A method has any number of penalties, and at most one part in each other slot. Give a part's options
in place, as in `crepa(beta=0.5)`, or as `--set crepa.beta=0.5`. A client is a site."""
_TOPICS = (
    "Inside direct",
    "Inside logistic",
    "Models for one site",
    "Networks",
    "Scores and intervals",
    "Predictions",
    "Comparisons",
)


def blocks() -> Iterator[str]:
    # The default method is a whole model, so that slot comes first.
    slots = sorted(get_args(Slot), key=lambda slot: slot != "whole model")
    members = {slot: [name for name in BUILT_IN if BUILT_IN[name].slot == slot] for slot in slots}
    yield "# Methods"
    yield _INTRODUCTION
    rows = [(slot.capitalize(), _links(names)) for slot, names in members.items()]
    yield table(["Slot", "Parts"], [*rows, ("Several slots", _links(list(RECIPES)))])

    yield "## Named combinations"
    for name, parts in RECIPES.items():
        yield f"### {name}"
        yield "This name stands for the parts below. A run stores them with their options."
        yield code("text", parts.replace("+", "\n+ "))
    for slot, names in members.items():
        yield f"## {slot.capitalize()}"
        for name in names:
            yield from _part(name, BUILT_IN[name]())
        yield from map(described, _helper_modules(names))
    for title in _TOPICS:
        yield from topic(title)


def _links(names: list[str]) -> str:
    return ", ".join(f"[`{name}`](#{name})" for name in names)


def _file(part: Part) -> Path:
    return Path(inspect.getfile(defining_class(part)))


def _part(name: str, part: Part) -> Iterator[str]:
    yield f"### {name}"
    if not isinstance(part, LearnerPart):
        # A part's module names the paper that it comes from.
        yield prose(module_docstring(_file(part)))
    yield prose(docstring(type(part)))
    if type(part).model_fields:
        yield option_table(type(part))

    facts = [
        _sent(part),
        f"Takes several labels a sample: {'yes' if part.supports_multi_label() else 'no'}.",
        f"Works with secure aggregation: {'yes' if _can_be_masked(name, part) else 'no'}.",
    ]
    facts += [f"Needs a {need}." for need in sorted(part.needs()) if need.endswith(" head")]
    yield "At its default options:"
    yield "\n".join(f"- {fact}" for fact in facts)


def _sent(part: Part) -> str:
    """Return a sentence on what a part makes a site send."""
    if isinstance(part, FittingPart):
        # A learner's items stand under the name of its package.
        package = type(part.learner).__module__.split(".")[1]
        sent = f"[the sums of `{package}`](statistics.md#sent-for-{package})"
    else:
        sent = inline("; ".join(disclosures(part))) or "nothing"
    return f"Sends, besides the model: {sent}." if part.trains_in_rounds() else f"Sends {sent}."


def _can_be_masked(name: str, part: Part) -> bool:
    try:
        protected_parts({name: part}, Privacy(secure=True))
    except CannotMaskError:
        return False
    return True


def _helper_modules(names: list[str]) -> list[Path]:
    """Return the other modules in these parts' own folders, such as a formula that they share."""
    folders = {_file(BUILT_IN[name]()).parent for name in names}
    beside = {path for path in ROOT.glob("methods/*/*.py") if path.parent in folders}
    return sorted(beside - {_file(kind()) for kind in BUILT_IN.values()})
