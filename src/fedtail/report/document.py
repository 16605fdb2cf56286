"""A report's contents, apart from the formats that it is written in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fedtail.events import Notice
from fedtail.report.figures.drawing import Picture
from fedtail.report.tables.table import Table

#: A paragraph, a warning, a table, or a figure that is drawn only when it is wanted.
Item = str | Notice | Table | Callable[[], Picture | None]


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]
    folded: bool = False
    #: Goes before its items' keys, where a report has the same section for several settings.
    prefix: str = ""

    def contents(self, figures: bool) -> Iterator[str | Table | Picture]:
        """Yield the items that have something to show."""
        for item in self.items:
            if isinstance(item, Notice):
                yield item.text
            elif isinstance(item, str):
                if item:
                    yield item
            elif isinstance(item, Table):
                if item.rows:
                    yield replace(item, key=self.prefix + item.key)
            elif figures:
                picture = item()
                if picture is not None:
                    yield replace(picture, key=self.prefix + picture.key)


@dataclass(frozen=True)
class Document:
    title: str
    finding: str
    #: What Many, Medium, Few and Balanced are.
    terms: str
    sections: Sequence[Section]
