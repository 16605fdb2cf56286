"""A report's contents, apart from the formats that it is written in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fedtail.events import Notice
from fedtail.report.tables.table import Table

if TYPE_CHECKING:
    from fedtail.report.figures.drawing import Picture

#: A paragraph, a warning, a table, or a figure that is drawn only when it is wanted.
Item = str | Notice | Table | Callable[[], "Picture | None"]


@dataclass(frozen=True)
class Section:
    title: str
    items: Sequence[Item]
    folded: bool = False
    #: Goes before its items' keys, where a report has the same section for several settings.
    prefix: str = ""

    def contents(self, figures: bool) -> Iterator["str | Table | Picture"]:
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

    def passages(self) -> list[str | Table]:
        """Return its paragraphs and tables."""
        return [item for item in self.contents(figures=False) if isinstance(item, str | Table)]


@dataclass(frozen=True)
class Document:
    title: str
    finding: str
    #: A note under the finding, such as what Many, Medium, Few and Balanced are.
    terms: str
    sections: Sequence[Section]
