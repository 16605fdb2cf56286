"""A method: parts that have been checked to work together."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any, get_args

import torch

from fedtail.config.options import is_part_option
from fedtail.config.schema import validated
from fedtail.errors import FedtailError
from fedtail.methods import registry
from fedtail.methods.part import Need, Part, Slot, overrides
from fedtail.methods.syntax import parse
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.user_code import fingerprint

#: What each need costs a client in disclosure. The others send nothing.
DISCLOSED_BY_NEED: dict[Need, str] = {
    "class counts": "its class counts, once",
    "tail": "its class counts, once, unless the tail is named or estimated",
    "pooled data": "all its training samples",
    "head gradient": "its received head minus its trained head",
}


@dataclass(frozen=True)
class Method:
    """Parts by name, in the order of their slots. There is always a weights part."""

    parts: Mapping[str, Part]

    @property
    def text(self) -> str:
        """The parts' names, leaving out the default weights where that is implied."""
        named = [name for name in self.parts if name != registry.DEFAULT_WEIGHTS]
        return "+".join(named or self.parts)

    @property
    def options(self) -> dict[str, dict[str, Any]]:
        return {name: part.model_dump(mode="json") for name, part in self.parts.items()}

    @property
    def fingerprints(self) -> dict[str, str]:
        """A hash of the code of each part that is not fedtail's own."""
        own = registry.BUILT_IN
        return {name: fingerprint(type(p)) for name, p in self.parts.items() if name not in own}

    @property
    def disclosures(self) -> dict[str, list[str]]:
        return {name: sent for name, part in self.parts.items() if (sent := disclosures(part))}

    @property
    def cycle(self) -> int:
        return math.lcm(*(part.cycle() for part in self.parts.values()))

    def needing(self, need: Need) -> list[str]:
        return [name for name, part in self.parts.items() if need in part.needs()]

    def using(self, hook: str) -> dict[str, Part]:
        """The parts that do something in a hook."""
        return {name: part for name, part in self.parts.items() if overrides(part, hook)}

    def choosing_head(self) -> list[str]:
        with torch.random.fork_rng(devices=[]):
            return [name for name, part in self.parts.items() if part.head(2, 2) is not None]

    def keeping(self, tensor: str) -> list[str]:
        """The parts that keep this model tensor at the clients."""
        return [name for name, part in self.parts.items() if part.keeps(tensor)]


def disclosures(part: Part) -> list[str]:
    """What a part makes each client send, beyond its model and its number of samples."""
    needs = part.needs() - ({"tail"} if "class counts" in part.needs() else set())
    by_need = [text for need, text in DISCLOSED_BY_NEED.items() if need in needs]
    return [*by_need, *part.discloses().values()]


def part_names(text: str) -> list[str]:
    """The proper names of a method's parts."""
    return [registry.find(name)[0] for name, *_ in _expanded(text)]


def _expanded(text: str) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Each part's name, the options that a recipe gives it, and those set in place."""
    for name, inline in parse(text):
        if name not in registry.RECIPES:
            yield name, {}, inline
        elif inline:
            raise FedtailError(
                f"{name} stands for {registry.RECIPES[name]}, and has no options of its own. Set a "
                "part's with --set part.option=value."
            )
        else:
            yield from ((part, options, {}) for part, options in parse(registry.RECIPES[name]))


def compose(text: str, settings: Mapping[str, Any] | None = None) -> Method:
    """Build a method. Options set in place win over `part.option` settings, then a recipe's."""
    parts: dict[str, Part] = {}
    for written, usual, inline in _expanded(text):
        name, kind = registry.find(written)
        if name in parts:
            raise FedtailError(f"The method {text!r} has {name} twice.")
        parts[name] = validated(kind, usual | options_for(name, settings or {}) | inline, name)
    if not any(part.slot == "weights" for part in parts.values()):
        parts[registry.DEFAULT_WEIGHTS] = registry.BUILT_IN[registry.DEFAULT_WEIGHTS]()
    order = sorted(parts, key=lambda name: (get_args(Slot).index(parts[name].slot), name))
    method = Method({name: parts[name] for name in order})
    if reason := _conflict(method):
        raise FedtailError(f"The method {text!r} cannot run: {reason}.")
    return method


def options_for(part: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """One part's options, from settings with dotted names."""
    named = (
        (*key.rpartition(".")[::2], value) for key, value in settings.items() if is_part_option(key)
    )
    return {option: value for owner, option, value in named if registry.find(owner)[0] == part}


def _conflict(method: Method) -> str | None:
    for (first, one), (second, other) in combinations(method.parts.items(), 2):
        if one.slot == other.slot != "penalty":
            return f"{first} and {second} both fill the {one.slot} slot, which takes one part"
    heads = method.choosing_head()
    if len(heads) > 1:
        return f"{heads[0]} and {heads[1]} both choose the head"
    if heads and (needy := method.needing("linear head")):
        return f"{needy[0]} needs a linear head, and {heads[0]} uses another kind"
    if (keepers := method.keeping(HEAD_WEIGHT)) and (needy := method.needing("shared head")):
        return f"{needy[0]} needs a shared head, and {keepers[0]} leaves each client its own"
    balanced = any(part.slot == "loss" and part.balances() for part in method.parts.values())
    if not balanced and (needy := method.needing("balanced loss")):
        return f"{needy[0]} needs a loss that corrects the class prior, such as logit-adjust"
    return None
