"""What may leave a client, and the one exit through which it all passes.

Items are named as in a site file's `allow` list. Whatever fedtail newly sends must be a new item,
so that a site file never discloses more than it did when it was written.
"""

from collections.abc import Collection, Iterator

from torch import Tensor

from fedtail.config.schema import Data
from fedtail.errors import RefusalError
from fedtail.federation.messages import (
    BUNDLED_COUNTS,
    CATEGORY_NAMES,
    CHANNELS_AS_COLUMNS,
    CLASS_COUNTS,
    CLASS_COUNTS_BY_SITE,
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
    SCORES_BY_SITE,
    SMALL_CLASSES,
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
#: What the scaling and the check of the data use. Signals and images need the last one too.
CHECK_ITEMS = (COLUMN_HISTOGRAMS, COLUMN_SUMMARIES, CHANNELS_AS_COLUMNS)
#: The optional items that describe nothing smaller than a whole class.
_WHOLE_CLASSES = (INPUT_IMPORTANCE, CROSS_SCORING)
#: What each of fedtail's own items in an `allow` list is. Parts explain theirs in `discloses`.
_MEANINGS = {
    CLASS_COUNTS: "how many training samples it has of each class",
    SMALL_CLASSES: "for a class of which it has under five patients, how many",
    HEAD_GRADIENT: "the change in the model's last layer, which shows much of its class mix",
    PERSONAL_TENSORS: "its own model, at the end",
    VALIDATION_ANSWERS: "the method's sums over its validation samples too",
    SUBGROUP_COUNTS: "its patients and outcomes by subgroup, however few those are",
    COLUMN_HISTOGRAMS: "counts of each column's values and categories, which can show single ones",
    COLUMN_SUMMARIES: "three percentiles of each column, and how the label changes along it",
    CHANNELS_AS_COLUMNS: "those histograms and percentiles for the channels of signals or images",
    SCORE_HISTOGRAMS: "histograms of its test samples' scores, which can show single ones",
    BUNDLED_COUNTS: "outcomes for 64 bundles of groups, of which one may be a single patient",
    INPUT_IMPORTANCE: "for each class, what its test samples lose when an input is shuffled",
    CROSS_SCORING: "its own model goes to the other sites, and it scores theirs",
    CLASS_COUNTS_BY_SITE: "in a secure run, its own class counts, unmasked",
    CATEGORY_NAMES: "for a table with categories, the names of those that five patients have",
    SCORES_BY_SITE: "in a secure run, its own confusion counts, unmasked",
}


def part_item(part: str, key: str) -> str:
    """Return the item for one of the tensors that a part sends."""
    return f"{part}: {key}"


def required_items(method: Method, options: Data) -> list[str]:
    """Return what a site must allow for this method to run with these options."""
    items = [SUBGROUP_COUNTS] if options.subgroups else []
    tail_is_counted = method.needing("tail") and list(options.tail) == ["few"]
    if tail_is_counted or method.needing("class counts") or method.secure:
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
    if method.private:
        return []
    items = [*CHECK_ITEMS, SCORE_HISTOGRAMS, BUNDLED_COUNTS, INPUT_IMPORTANCE, SMALL_CLASSES]
    if _may_be_personal(method):
        items.append(CROSS_SCORING)
    for name, part in method.parts.items():
        optional = part.optional_disclosures()
        items += [part_item(name, key) for key in part.discloses() if key in optional]
    return items


def meanings(method: Method) -> dict[str, str]:
    """Return what each item is that a site may allow: fedtail's own, and the method's."""
    found = dict(_MEANINGS)
    for name, part in method.parts.items():
        found |= {part_item(name, key): text for key, text in part.discloses().items()}
    return found


def too_detailed(method: Method) -> list[str]:
    """Return the optional items that a site with a minimum count does without."""
    return [item for item in optional_items(method) if item not in _WHOLE_CLASSES]


def _sample_counts(method: Method, reply: Reply) -> Iterator[tuple[str, Tensor]]:
    """Yield each item of a reply that counts samples, with its counts."""
    for name, part in method.using("sample_counts").items():
        sent = reply.summed.get(name, {}) | reply.shown.get(name, {})
        for key in part.sample_counts() & sent.keys():
            yield part_item(name, key), sent[key]


def miscounted(method: Method, reply: Reply, samples: int) -> str | None:
    """Return the item, if any, whose counts cannot be those of a client with so many samples."""
    for item, counts in _sample_counts(method, reply):
        if counts.min() < 0 or counts.sum() > samples:
            return item
    return None


class Exit:
    """Lets a reply leave only if all that it holds is declared by the method and allowed."""

    def __init__(
        self, method: Method, allowed: Collection[str] | None = None, min_count: int | None = None
    ) -> None:
        """A simulated client has no list of what is `allowed`, and sends whatever is declared."""
        self._declared = {name: set(part.discloses()) for name, part in method.parts.items()}
        self._allowed = None if allowed is None else _BASICS | set(allowed)
        self._method = method
        self.min_count = min_count
        self._withheld = [] if min_count is None else too_detailed(method)
        #: The items that the method can do without, and that may leave.
        self.optional = list(filter(self.allows, optional_items(method)))

    def allows(self, item: str) -> bool:
        """Return whether an item may leave."""
        if item in self._withheld:
            return False
        return self._allowed is None or item in self._allowed

    @property
    def reporters(self) -> list[str]:
        """The parts that send the server something of each client."""
        return list(self._method.using("report"))

    def names(self, item: str) -> bool:
        """Return whether a site's file lists an item. A simulated client's lists none."""
        return self._allowed is not None and item in self._allowed

    def release(self, request: Request, reply: Reply) -> Reply:
        """Return the reply, or refuse it as a whole."""
        if isinstance(request, Query) and request.rows == "validation":
            self._check_allowed(VALIDATION_ANSWERS)
        for group, tensors in reply.summed.items():
            self._check(group, tensors, "tally" if isinstance(request, Train) else "answer")
        for group, tensors in reply.shown.items():
            self._check(group, tensors, "report")
        if self.min_count is not None:
            for item, counts in _sample_counts(self._method, reply):
                if ((counts > 0) & (counts < self.min_count)).any():
                    raise RefusalError(f"{item} would describe fewer samples than its `min_count`")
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
