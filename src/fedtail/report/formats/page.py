"""`report.html` for a run or a comparison, and the files that go with it."""

import base64
import io
from pathlib import Path

from fedtail import files
from fedtail.analysis.standings import standings
from fedtail.analysis.stored_runs import read_comparison
from fedtail.report.comparison_report import comparison_document
from fedtail.report.document import Document
from fedtail.report.figures.drawing import Picture, styled
from fedtail.report.formats.exports import export
from fedtail.report.formats.markup import template
from fedtail.report.model_card import model_card
from fedtail.report.run_report import run_document
from fedtail.report.tables.comparison_tables import result_rows
from fedtail.spreadsheet import to_csv
from fedtail.store import run_folder
from fedtail.store.summary import read_summary

_NO_FIGURES = "To save time, this copy has no figures. Run `fedtail report` on its folder for them."


def write_report(folder: Path, figures: bool = True, exports: bool = False) -> list[str]:
    """Rebuild a folder's report, with a run's model card or a comparison's `results.csv`.

    `exports` also writes each figure and table to files of its own. Gives any notices.
    """
    document, sections, notices = _document(folder), [], []
    with styled():
        for section in document.sections:
            items = []
            # One figure at a time, since a large grid has a hundred.
            for item in section.contents(figures):
                if exports and not isinstance(item, str):
                    notices += export(item, folder)
                items.append(_embedded(item) if isinstance(item, Picture) else item)
            sections += [(section, items)] if items else []
    page = template("page.html.jinja").render(
        document=document, sections=sections, note="" if figures else _NO_FIGURES
    )
    files.write(folder / run_folder.REPORT, page)
    return list(dict.fromkeys(notices))


def _document(folder: Path) -> Document:
    if (folder / run_folder.MANIFEST).is_file():
        blocks = standings(comparison := read_comparison(folder))
        files.write(folder / run_folder.RESULTS, to_csv(result_rows(comparison, blocks)))
        return comparison_document(comparison, blocks)
    summary = read_summary(folder)
    if summary["status"] == run_folder.FINISHED:
        files.write(folder / run_folder.CARD, model_card(summary))
    return run_document(folder, summary)


def _embedded(picture: Picture) -> dict[str, str]:
    stream = io.BytesIO()
    picture.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    address = "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
    return {"address": address, "caption": picture.caption}
