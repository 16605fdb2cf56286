"""What a run may ask of its sites, and what one site lets leave."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from fedtail.errors import FedtailError, RefusalError
from fedtail.sums.statistic import Item, Reply, Statistic, item_of


class UndeclaredError(FedtailError):
    """Some code sent or asked for what it had not declared."""


@dataclass(frozen=True)
class Disclosure:
    """The statistics of a run, or of one stage of it, and the items that they disclose."""

    statistics: Mapping[str, type[Statistic]] = field(default_factory=dict)
    #: By the names in the statistics' keys. A learner's items have its name in front of that.
    items: Mapping[str, Item] = field(default_factory=dict)

    @classmethod
    def of(
        cls, statistics: Iterable[type[Statistic]], items: Mapping[str, Item] | None = None
    ) -> "Disclosure":
        """Return that of these statistics, with all their items unless `items` gives some."""
        by_name = {kind.name: kind for kind in statistics}
        if items is None:
            items = {item.name: item for kind in by_name.values() for item in kind.items}
        return cls(by_name, items)

    def __or__(self, other: "Disclosure") -> "Disclosure":
        """Return both together. An item that either one needs is not optional."""
        needed = {key: item for key, item in self.items.items() if not item.optional}
        items = {**self.items, **other.items, **needed}
        return Disclosure({**self.statistics, **other.statistics}, items)

    @property
    def needed(self) -> list[str]:
        """The names of the items that every site must allow."""
        return [item.name for item in self.items.values() if not item.optional]

    @property
    def optional(self) -> list[str]:
        """The names of the items that the run can do without."""
        return [item.name for item in self.items.values() if item.optional]

    @property
    def meanings(self) -> dict[str, str]:
        """What each item is, by its name."""
        return {item.name: item.meaning for item in self.items.values()}

    def check_listed(self, statistic: Statistic) -> None:
        """Refuse a statistic that is not among those declared."""
        if self.statistics.get(statistic.name) is not type(statistic):
            raise UndeclaredError(
                f"{type(statistic).__name__} was asked for, but the learner's statistics() does "
                f"not list it, or lists another statistic with the name {statistic.name!r}."
            )

    def item(self, key: str) -> Item:
        """Return the item that a key of a reply belongs to."""
        item = item_of(key, self.items)
        if item is None:
            raise UndeclaredError(f"A reply holds {key!r}, which its statistic's `items` lack.")
        return item


@dataclass(frozen=True)
class Policy:
    """What one site lets leave. Every reply passes through `release`."""

    disclosure: Disclosure
    #: The items that its owner has approved. A simulated site sends whatever is declared.
    allow: Collection[str] | None = None
    #: The smallest count of samples that the site sends.
    min_count: int | None = None

    def allows(self, item: Item) -> bool:
        """Return whether an item may leave."""
        if self.min_count is not None and item.optional and not item.whole_classes:
            return False
        return self.allow is None or item.name in self.allow

    def check_allowed(self, item: Item) -> None:
        """Refuse an item that may not leave."""
        if not self.allows(item):
            raise RefusalError(f"its owner has not approved {item.name}")

    def release(self, reply: Reply) -> Reply:
        """Return the reply, or refuse it as a whole."""
        for key in {path[0] for path in reply.names}:
            self.check_allowed(self.disclosure.item(key))
        for key, tensor in (*reply.summed.items(), *reply.shown.items()):
            item = self.disclosure.item(key)
            self.check_allowed(item)
            least = self.min_count if item.counts_rows else None
            if least and ((tensor > 0) & (tensor < least)).any():
                raise RefusalError(f"{item.name} would describe fewer samples than its `min_count`")
        return reply
