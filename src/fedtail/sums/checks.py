"""Whether a reply has the layout that its statistic declares."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from fedtail.errors import listing
from fedtail.sums.policy import Disclosure
from fedtail.sums.statistic import (
    Entry,
    Layout,
    RejectedError,
    Reply,
    SideSizes,
    Statistic,
    finite,
    item_of,
    listed_values,
)

#: No site is believed to have more samples than this.
MOST_SAMPLES = 10**9


class NotFiniteError(RejectedError):
    """A reply holds NaN or infinity."""

    def __init__(self) -> None:
        super().__init__("it sent NaN or infinity")


def check_reply(
    statistic: Statistic, reply: Reply, sizes: SideSizes, disclosure: Disclosure
) -> None:
    """Raise `RejectedError` unless the reply can be that of an honest site with so many rows."""
    if not finite(reply.tensors()):
        raise NotFiniteError
    if not statistic.is_for(reply.site, sizes):
        if reply.tensors() or reply.names:
            raise RejectedError("it sent values that were not asked for")
        return
    check_layout(reply.summed, statistic.layout(), sizes)
    check_layout(reply.shown, statistic.shown_layout(), sizes)
    check_names(reply.names, [item.name for item in statistic.named_items()])
    rows = statistic.rows_counted(sizes)
    item = None if rows is None else miscounted(reply, rows, disclosure)
    if item is not None:
        raise RejectedError(f"its counts cannot be those of its {rows:,} samples ({item})")
    statistic.check(reply, sizes)


def check_layout(found: Mapping[str, Tensor], layout: Layout, sides: Collection[str]) -> None:
    """Reject tensors other than those that a site with rows on these sides must send."""
    expected = {key for key, entry in layout.items() if entry.side is None or entry.side in sides}
    if found.keys() != expected:
        raise RejectedError(
            f"its reply does not have the entries that were asked for, which are "
            f"{listing(sorted(expected)) or 'none'}"
        )
    for key, tensor in found.items():
        check_entry(tensor, layout[key], key)


def check_entry(found: Tensor, entry: Entry, key: str) -> None:
    """Reject a tensor whose shape or type is not the entry's."""
    fits = found.ndim == len(entry.shape) if entry.varies else found.shape == entry.shape
    if not fits or found.dtype != entry.dtype:
        raise RejectedError(
            f"its {key} has shape {tuple(found.shape)} of {found.dtype}, where "
            f"{tuple(entry.shape)} of {entry.dtype} is needed"
        )


def check_names(names: Mapping[tuple[str, ...], int], items: Collection[str]) -> None:
    """Reject counts by name that are not under these items, or cannot be counts."""
    for path, count in names.items():
        if not path or path[0] not in items:
            raise RejectedError("it sent values that were not asked for")
        counted(count, 1, MOST_SAMPLES, f"in its {path[0]}")


def miscounted(reply: Reply, rows: int, disclosure: Disclosure) -> str | None:
    """Return the item, if any, whose counts cannot be those of a site with so many rows."""
    for key, tensor in (*reply.summed.items(), *reply.shown.items()):
        item = item_of(key, disclosure.items)
        if item is not None and item.counts_rows:
            counts = listed_values(tensor)
            if (counts < 0).any() or counts.sum() > rows:
                return item.name
    return None


def counted(found: Any, least: int, most: int, what: str) -> int:
    """Return a count, if it is a whole number in its range."""
    if type(found) is not int or not least <= found <= most:
        expected = f"{least:,}" if least == most else f"from {least:,} to {most:,}"
        raise RejectedError(f"it counts {str(found)[:30]} {what}, where {expected} is possible")
    return found
