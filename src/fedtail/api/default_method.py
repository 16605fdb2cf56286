"""Which method a command gets if it names none. That follows from its options, and not its data."""

from fedtail.config.layers import GivenOptions, flag
from fedtail.config.options import is_about_rounds, is_part_option, section_of
from fedtail.config.schema import Model
from fedtail.config.validation import validated
from fedtail.errors import listing
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.methods.registry import DEFAULT_WITH_ROUNDS, DEFAULT_WITHOUT_ROUNDS
from fedtail.models.network import names_a_backbone
from fedtail.store.summary import stored_summary


def default_method(given: GivenOptions, monitor: Monitor) -> str:
    """Return the method that is fitted from sums, unless the options ask to train a network."""
    if asks_for_epsilon(given):
        return DEFAULT_WITHOUT_ROUNDS
    causes = sorted(flag(key) for key in given.stated if _asks_for_training(key, given))
    if causes:
        reason = f"because of {listing(causes)}"
    elif _out_holds_a_trained_default(given):
        reason = "because --out holds a run of it"
    else:
        return DEFAULT_WITHOUT_ROUNDS
    text = (
        f"The method is {DEFAULT_WITH_ROUNDS}, which trains a network, {reason}. Otherwise the "
        f"default is {DEFAULT_WITHOUT_ROUNDS}."
    )
    monitor(Notice(text, NoticeKind.ROUTINE))
    return DEFAULT_WITH_ROUNDS


def asks_for_epsilon(given: GivenOptions) -> bool:
    """Return whether some run of these options is to be differentially private."""
    return any(str(value).lower() != "none" for value in given.grid.get("privacy.epsilon", ()))


def _asks_for_training(key: str, given: GivenOptions) -> bool:
    """Return whether an option belongs to a network or its training. A preset has both."""
    if section_of(key) == "model" and key != "model.backbone_rate":
        return not _names_a_frozen_backbone(given)
    if is_part_option(key):
        return section_of(key) != DEFAULT_WITHOUT_ROUNDS
    return key == "preset" or section_of(key) == "training" or is_about_rounds(key)


def _names_a_frozen_backbone(given: GivenOptions) -> bool:
    """Return whether the model is a pretrained backbone that only supplies features."""
    name = given.grid.get("model.name", [None])[0]
    if name is None or not names_a_backbone(str(name)):
        return False
    stated = {key: given.grid.get(f"model.{key}", [None])[0] for key in ("frozen", "adapters")}
    return not validated(Model, {"name": name, **stated}, "model").fine_tunes


def _out_holds_a_trained_default(given: GivenOptions) -> bool:
    begun = None if given.out is None else stored_summary(given.out)
    return begun is not None and begun["method"] == DEFAULT_WITH_ROUNDS
