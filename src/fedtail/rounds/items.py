"""What clients disclose in rounds of training, according to a method's parts."""

from fedtail.agreement.counts import SAMPLE_COUNT
from fedtail.methods.method import Method
from fedtail.methods.part import Part
from fedtail.methods.protected.secure_variants import is_sent_unmasked
from fedtail.sums.cluster_models import CLUSTER
from fedtail.sums.statistic import Item, Level

TRAINED_MODEL = Item(
    "trained model", "the model that it trains", "all the weights that it trains, in each round"
)
HEAD_GRADIENT = Item(
    "head gradient",
    "the change in the model's last layer, which shows much of its class mix",
    "a number for each class and feature, in each round",
    Level.BY_SITE,
)
PERSONAL_TENSORS = Item(
    "personal tensors", "its own model, at the end", "the weights that it keeps", Level.BY_SITE
)
VALIDATION_ANSWERS = Item("validation rows", "the method's sums over its validation samples too")


def part_key(part: str, name: str) -> str:
    """Return the key, which is also the item, of one of the tensors that a part sends."""
    return f"{part}: {name}"


def items_of(method: Method) -> dict[str, Item]:
    """Return what a method's parts make clients send, apart from any learner's statistics."""
    items = []
    if method.trains_in_rounds:
        items += [TRAINED_MODEL, SAMPLE_COUNT]
    if method.needing("head gradient"):
        items.append(HEAD_GRADIENT)
    if method.using("keeps") or method.using("personalise"):
        items.append(PERSONAL_TENSORS)
    if method.using("serve_clusters"):
        items.append(CLUSTER)
    if method.needing("validation rows"):
        items.append(VALIDATION_ANSWERS)
    for part_name, part in method.parts.items():
        for name, meaning in part.discloses().items():
            items.append(
                Item(
                    part_key(part_name, name),
                    meaning,
                    level=_level_of(part, name),
                    optional=name in part.optional_disclosures(),
                    counts_rows=name in part.sample_counts(),
                )
            )
    return {item.name: item for item in items}


def _level_of(part: Part, name: str) -> Level:
    if name in part.by_site_disclosures():
        return Level.BY_SITE
    return Level.CLEAR if is_sent_unmasked(part, name) else Level.TOTALS
