"""A report's contents, apart from the formats that it is written in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedtail.report.figures.drawing import Picture
from fedtail.report.tables.table import Table

#: A paragraph, a table, or a figure that is drawn only when it is wanted.
Item = str | Table | Callable[[], Picture | None]


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]
    folded: bool = False
    #: Goes before its items' keys, where a report has the same section for several settings.
    prefix: str = ""

    def contents(self, figures: bool) -> Iterator[str | Table | Picture]:
        """The items that have something to show."""
        for item in self.items:
            found = (item() if figures else None) if callable(item) else item
            if isinstance(found, Picture) or (isinstance(found, Table) and found.rows):
                yield replace(found, key=self.prefix + found.key)
            elif isinstance(found, str) and found:
                yield found


@dataclass(frozen=True)
class Document:
    title: str
    finding: str
    sections: Sequence[Section]
