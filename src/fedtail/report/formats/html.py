"""A document as one HTML page, which needs no other file."""

from collections.abc import Mapping, Sequence

from fedtail.report.document import Document, Section
from fedtail.report.formats.markup import template
from fedtail.report.tables.table import Table

#: A paragraph, a table, or a figure's address and caption.
Shown = str | Table | Mapping[str, str]


def page(
    document: Document, sections: Sequence[tuple[Section, Sequence[Shown]]], note: str = ""
) -> str:
    """Return the page of a document, given what each of its sections shows."""
    return template("page.html.jinja").render(document=document, sections=sections, note=note)


def page_without_figures(document: Document) -> str:
    """Return the page of a document's paragraphs and tables."""
    sections = [(section, section.passages()) for section in document.sections]
    return page(document, [(section, shown) for section, shown in sections if shown])
