"""A method: parts that have been checked to work together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, get_args

import torch
from torch import Tensor

from fedtail.config.options import is_part_option, section_of
from fedtail.config.schema import Privacy
from fedtail.config.validation import validated
from fedtail.direct.learner import Direct
from fedtail.errors import FedtailError
from fedtail.methods import registry
from fedtail.methods.learner_part import FittingPart, LearnerPart, defining_class
from fedtail.methods.part import Need, Part, Slot, overrides
from fedtail.methods.protected.protection import protected_parts
from fedtail.methods.syntax import parse
from fedtail.methods.taught import Taught
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.models.pretrained import Pretrained
from fedtail.sums.examples import example_schemas
from fedtail.sums.learner import Learner
from fedtail.sums.statistic import Item
from fedtail.user_code.fingerprints import fingerprint

#: What each need costs a client in disclosure. The others send nothing.
DISCLOSED_BY_NEED: dict[Need, str] = {
    "class counts": "its class counts, once",
    "tail": "its class counts, once, unless the tail is named or estimated",
    "pooled data": "all its training samples",
    "head gradient": "its received head minus its trained head",
    "uploads": "its own trained model, which the server uses apart from the average",
    "validation rows": "its answers about its validation samples",
}
#: Hooks that do nothing in a run whose clients never train.
_TRAINING_HOOKS = (
    *("head", "companion", "extras", "resample", "transform", "loss", "after_training"),
    *("report", "tally", "announce", "train_clusters", "weigh", "update"),
)


@dataclass(frozen=True)
class Method:
    """Parts by name, in the order of their slots. There is always a weights part."""

    parts: Mapping[str, Part]
    #: Whether the parts are in their form for `--secure`, and for `--epsilon`.
    secure: bool = False
    private: bool = False
    _users: dict[str, dict[str, Part]] = field(default_factory=dict, compare=False, repr=False)

    @property
    def text(self) -> str:
        """The parts' names, leaving out the default weights where that is implied."""
        named = [name for name in self.parts if name != registry.DEFAULT_WEIGHTS]
        return "+".join(named or self.parts)

    @property
    def options(self) -> dict[str, dict[str, Any]]:
        return {name: part.model_dump(mode="json") for name, part in self.parts.items()}

    @property
    def outside_parts(self) -> list[str]:
        """The parts that are not fedtail's own."""
        return [name for name in self.parts if name not in registry.BUILT_IN]

    @property
    def fingerprints(self) -> dict[str, str]:
        """A hash of the code of each outside part, and of the weights of any teacher."""
        found = {name: fingerprint(defining_class(self.parts[name])) for name in self.outside_parts}
        if (teacher := self.teacher) is not None:
            found["the teacher"] = teacher.digest[:16]
        return found

    @property
    def taught(self) -> Taught | None:
        """The part that has a teacher, if one does."""
        return next((part for part in self.parts.values() if isinstance(part, Taught)), None)

    @property
    def teacher(self) -> Pretrained | None:
        """That part's teacher."""
        return None if self.taught is None else self.taught.pretrained

    @property
    def learners(self) -> dict[str, Learner]:
        """The learners that its parts stand for or call on."""
        parts = self.parts.items()
        return {name: part.learner for name, part in parts if isinstance(part, FittingPart)}

    @property
    def sole_learner(self) -> Learner | None:
        """The learner that does all the work, if the other parts leave its model as it is."""
        builders = [part for part in self.parts.values() if isinstance(part, LearnerPart)]
        hooks = ("keeps", "personalise", "before_rounds", "serve", "serve_clusters")
        involved = {name for hook in hooks for name in self.using(hook)}
        if builders and len(involved) == 1:
            return builders[0].learner
        return None

    @property
    def gives_site_models(self) -> bool:
        """Whether each site fits offsets to the shared model, as under `direct` and `fedtail`."""
        if self.private or any(map(self.using, ("keeps", "personalise", "serve_clusters"))):
            return False
        return isinstance(self.sole_learner, Direct) or "calibrate" in self.parts

    @property
    def disclosures(self) -> dict[str, list[str]]:
        """What each part makes clients send, for those that add anything."""
        by_part = {name: disclosures(part) for name, part in self.parts.items()}
        return {name: sent for name, sent in by_part.items() if sent}

    @property
    def cycle(self) -> int:
        return math.lcm(*(part.cycle() for part in self.parts.values()))

    @property
    def trains_in_rounds(self) -> bool:
        return all(part.trains_in_rounds() for part in self.parts.values())

    @property
    def has_balanced_loss(self) -> bool:
        return any(part.slot == "loss" and part.balances() for part in self.parts.values())

    @property
    def single_label_parts(self) -> list[str]:
        """The parts that need each sample to have exactly one class."""
        return [name for name, part in self.parts.items() if not part.supports_multi_label()]

    def needing(self, need: Need) -> list[str]:
        """Return the parts that have this need."""
        return [name for name, part in self.parts.items() if need in part.needs()]

    def using(self, hook: str) -> dict[str, Part]:
        """Return the parts that do something in a hook."""
        if hook not in self._users:
            self._users[hook] = {
                name: part for name, part in self.parts.items() if overrides(type(part), hook)
            }
        return self._users[hook]

    def choosing_head(self) -> list[str]:
        """Return the parts that replace the linear head."""
        with torch.random.fork_rng(devices=[]):
            return [name for name, part in self.parts.items() if part.head(2, 2) is not None]

    def keeping(self, tensor: str) -> list[str]:
        """Return the parts that keep this model tensor at the clients."""
        return [name for name, part in self.parts.items() if part.keeps(tensor)]

    def served_odds(self, trained: Tensor, training: Tensor) -> Tensor:
        """Return the odds that the served model assumes, if plain training gave these."""
        odds = trained
        for part in self.parts.values():
            odds = part.served_mix(odds, training)
        return odds


def disclosures(part: Part) -> list[str]:
    """Return what a part makes each client send, beyond its model and its number of samples."""
    needs = set(part.needs())
    if "class counts" in needs:
        needs.discard("tail")
    by_need = [text for need, text in DISCLOSED_BY_NEED.items() if need in needs]
    of_learner: dict[str, Item] = {}
    if isinstance(part, FittingPart):
        for schema in example_schemas(multi_label=part.supports_multi_label()):
            of_learner |= part.learner.items(schema, "")
    return [*by_need, *part.discloses().values(), *(item.meaning for item in of_learner.values())]


def part_names(text: str) -> list[str]:
    """Return the proper names of a method's parts."""
    return list(_written_parts(text))


def compose(text: str, settings: Mapping[str, Any] | None = None) -> Method:
    """Build a method. Options set in place win over `part.option` settings, then a recipe's."""
    parts: dict[str, Part] = {}
    for name, written in _written_parts(text).items():
        options = (written.from_recipe or {}) | options_for(name, settings or {})
        parts[name] = validated(written.kind, options | (written.in_place or {}), name)
    if not any(part.slot == "weights" for part in parts.values()):
        parts[registry.DEFAULT_WEIGHTS] = registry.BUILT_IN[registry.DEFAULT_WEIGHTS]()
    order = sorted(parts, key=lambda name: (get_args(Slot).index(parts[name].slot), name))
    method = Method({name: parts[name] for name in order})
    reason = _conflict(method)
    if reason is not None:
        raise FedtailError(f"The method {text!r} cannot run: {reason}.")
    privacy = _privacy_in(settings or {})
    protected = protected_parts(method.parts, privacy)
    return Method(protected, secure=bool(privacy.secure), private=privacy.epsilon is not None)


def _privacy_in(settings: Mapping[str, Any]) -> Privacy:
    keys = [key for key in settings if section_of(key) == "privacy"]
    return validated(Privacy, {key.rpartition(".")[2]: settings[key] for key in keys}, "privacy")


def options_for(part: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return one part's options, from settings with dotted names."""
    options = {}
    for key, value in settings.items():
        owner, _, option = key.rpartition(".")
        if is_part_option(key) and registry.find(owner)[0] == part:
            options[option] = value
    return options


@dataclass
class _WrittenPart:
    """A part in a method's text, which may come from a recipe, by its own name, or both."""

    kind: type[Part]
    from_recipe: dict[str, Any] | None = None
    in_place: dict[str, Any] | None = None


def _written_parts(text: str) -> dict[str, _WrittenPart]:
    recipes = registry.RECIPES
    parts: dict[str, _WrittenPart] = {}

    def note(written_name: str, source: str, options: dict[str, Any]) -> None:
        name, kind = registry.find(written_name)
        part = parts.setdefault(name, _WrittenPart(kind))
        if getattr(part, source) is not None:
            raise FedtailError(f"The method {text!r} has {name} twice.")
        setattr(part, source, options)

    for name, options in parse(text):
        if name not in recipes:
            note(name, "in_place", options)
            continue
        if options:
            raise FedtailError(
                f"{name} stands for {recipes[name]}, and has no options of its own. Set "
                f"a part's with --set part.option=value, or as {name}+part(option=value)."
            )
        for member, usual in parse(recipes[name]):
            note(member, "from_recipe", usual)
    return parts


def _conflict(method: Method) -> str | None:
    """Return why these parts cannot go together, if they cannot."""
    for (first, one), (second, other) in combinations(method.parts.items(), 2):
        if one.slot == other.slot != "penalty":
            return f"{first} and {second} both fill the {one.slot} slot, which takes one part"
    return (
        _conflict_over_training(method)
        or _conflict_over_head(method)
        or _conflict_over_clusters(method)
    )


def _conflict_over_training(method: Method) -> str | None:
    builders = list(method.using("whole_model"))
    if len(builders) > 1:
        return f"{builders[0]} and {builders[1]} both make the whole model"
    companions = list(method.using("companion"))
    if len(companions) > 1:
        return f"{companions[0]} and {companions[1]} both give the model a companion"
    personal = list(method.using("personalise"))
    if companions and personal:
        return f"{companions[0]} serves one model for all, and {personal[0]} gives each its own"
    untrained = [name for name, part in method.parts.items() if not part.trains_in_rounds()]
    if untrained:
        for hook in _TRAINING_HOOKS:
            for name in method.using(hook):
                if name not in (*untrained, registry.DEFAULT_WEIGHTS):
                    return f"{name} changes training, and {untrained[0]} has no training rounds"
    needy = method.needing("balanced loss")
    if needy and not method.has_balanced_loss:
        return f"{needy[0]} needs a loss that corrects the class prior, such as logit-adjust"
    return None


def _conflict_over_clusters(method: Method) -> str | None:
    for name in method.using("serve_clusters"):
        others = [other for other in method.using("serve_clusters") if other != name]
        for other in (*others, *method.using("keeps"), *method.using("personalise")):
            return f"{name} gives each cluster a model, and {other} gives clients other models"
        for other in method.using("companion"):
            return f"{other} serves one model for all, and {name} gives each cluster its own"
    for name in method.using("train_clusters"):
        for other, part in (method.using("update") | method.using("serve")).items():
            if other != name and part.slot not in ("weights", "intervention"):
                return f"{other} acts on one global model, and {name} trains one for each cluster"
    return None


def _conflict_over_head(method: Method) -> str | None:
    choosers = [*method.choosing_head(), *method.using("whole_model")]
    if len(choosers) > 1:
        return f"{choosers[0]} and {choosers[1]} both choose the head"
    needy = method.needing("linear head")
    if choosers and needy:
        return f"{needy[0]} needs a linear head, and {choosers[0]} uses another kind"
    needy = method.needing("additive head")
    if method.choosing_head() and needy:
        return f"{needy[0]} adds to a linear head, and {choosers[0]} uses another kind"
    keepers = method.keeping(HEAD_WEIGHT)
    needy = method.needing("shared head")
    if keepers and needy:
        return f"{needy[0]} needs a shared head, and {keepers[0]} leaves each client its own"
    return None
