"""What may leave a client, and the one exit through which it all passes.

Items are named as in a site file's `allow` list. Whatever a release newly sends must be a new item,
so that an older site file discloses no more than it did.
"""

from collections.abc import Collection

from fedtail.config.schema import Data
from fedtail.errors import FedtailError
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CLASS_COUNTS,
    COLUMN_HISTOGRAMS,
    COLUMN_SUMMARIES,
    COLUMN_SUMS,
    CONFUSION_COUNTS,
    CROSS_SCORING,
    HEAD_GRADIENT,
    HELD_OUT_COUNTS,
    INPUT_IMPORTANCE,
    OUTCOME_COUNTS,
    PERSONAL_TENSORS,
    SCORE_HISTOGRAMS,
    SUBGROUP_COUNTS,
    TRAINED_MODEL,
    VALIDATION_ANSWERS,
    Query,
    Reply,
    Request,
    Train,
)
from fedtail.methods.hook_checks import HookError
from fedtail.methods.method import Method

#: What every method sends, so that no site file lists it.
_BASICS = frozenset({COLUMN_SUMS, HELD_OUT_COUNTS, TRAINED_MODEL, OUTCOME_COUNTS, CONFUSION_COUNTS})
#: What only a table's clients send, for its scaling and for the check of the data.
TABLE_ITEMS = (COLUMN_HISTOGRAMS, COLUMN_SUMMARIES)


class RefusalError(FedtailError):
    """A reason that the server may be told. Other errors can quote data, and stay at the site."""


def part_item(part: str, key: str) -> str:
    """Return the item for one of the tensors that a part sends."""
    return f"{part}: {key}"


def required_items(method: Method, options: Data) -> list[str]:
    """Return what a site must allow for this method to run with these options."""
    items = [SUBGROUP_COUNTS] if options.subgroups else []
    tail_is_counted = method.needing("tail") and list(options.tail) == ["few"]
    if tail_is_counted or method.needing("class counts"):
        items.append(CLASS_COUNTS)
    if method.needing("head gradient"):
        items.append(HEAD_GRADIENT)
    if _may_be_personal(method):
        items.append(PERSONAL_TENSORS)
    if method.needing("validation rows"):
        items.append(VALIDATION_ANSWERS)
    for name, part in method.parts.items():
        optional = part.optional_disclosures()
        items += [part_item(name, key) for key in part.discloses() if key not in optional]
    return items


def optional_items(method: Method) -> list[str]:
    """Return what a run uses if every site allows it, and does without otherwise."""
    items = [*TABLE_ITEMS, SCORE_HISTOGRAMS, BUNDLED_COUNTS, INPUT_IMPORTANCE]
    if _may_be_personal(method):
        items.append(CROSS_SCORING)
    for name, part in method.parts.items():
        optional = part.optional_disclosures()
        items += [part_item(name, key) for key in part.discloses() if key in optional]
    return items


def miscounted(method: Method, reply: Reply, samples: int) -> str | None:
    """Return the item, if any, whose counts cannot be those of a client with so many samples."""
    for name, part in method.using("sample_counts").items():
        sent = reply.summed.get(name, {}) | reply.shown.get(name, {})
        for key in part.sample_counts() & sent.keys():
            if sent[key].min() < 0 or sent[key].sum() > samples:
                return part_item(name, key)
    return None


class Exit:
    """Lets a reply leave only if all that it holds is declared by the method and allowed."""

    def __init__(self, method: Method, allowed: Collection[str] | None = None) -> None:
        """A simulated client has no list of what is `allowed`, and sends whatever is declared."""
        self._declared = {name: set(part.discloses()) for name, part in method.parts.items()}
        self._allowed = None if allowed is None else _BASICS | set(allowed)
        #: The items that the method can do without, and that may leave.
        self.optional = list(filter(self.allows, optional_items(method)))

    def allows(self, item: str) -> bool:
        """Return whether an item may leave."""
        return self._allowed is None or item in self._allowed

    def release(self, request: Request, reply: Reply) -> Reply:
        """Return the reply, or refuse it as a whole."""
        if isinstance(request, Query) and request.rows == "validation":
            self._check_allowed(VALIDATION_ANSWERS)
        for group, tensors in reply.summed.items():
            self._check(group, tensors, "tally" if isinstance(request, Train) else "answer")
        for group, tensors in reply.shown.items():
            self._check(group, tensors, "report")
        return reply

    def _check(self, group: str, keys: Collection[str], hook: str) -> None:
        if group not in self._declared:
            self._check_allowed(group)
            return
        for key in keys:
            if key not in self._declared[group]:
                raise HookError(
                    f"{group} sends {key!r} in its {hook}, but does not list it in discloses()."
                )
            self._check_allowed(part_item(group, key))

    def _check_allowed(self, item: str) -> None:
        if not self.allows(item):
            raise RefusalError(f"its `allow` list does not have {item}")


def _may_be_personal(method: Method) -> bool:
    return bool(method.using("keeps") or method.using("personalise"))
