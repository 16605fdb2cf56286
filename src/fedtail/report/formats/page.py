"""`report.html` for a run or a comparison, and the files that go with it."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.analysis.run_facts import FinishedRun, if_finished
from fedtail.analysis.standings import standings
from fedtail.analysis.stored_runs import read_comparison
from fedtail.errors import listing
from fedtail.report.comparison_report import comparison_document
from fedtail.report.document import Document
from fedtail.report.figures.drawing import COLUMN_WIDTH, MISSING_GLYPH, Picture, styled
from fedtail.report.formats import html
from fedtail.report.formats.latex import latex
from fedtail.report.formats.markup import markdown, spreadsheet
from fedtail.report.model_card import model_card
from fedtail.report.paper.checklist import checklist
from fedtail.report.paper.facts import Exhibit, Facts
from fedtail.report.paper.methods_draft import methods_draft
from fedtail.report.run_report import run_document
from fedtail.report.tables.comparison_tables import result_rows
from fedtail.report.tables.table import Table
from fedtail.spreadsheet import to_csv
from fedtail.store import run_folder
from fedtail.store.exported_files import ExportedFiles
from fedtail.store.summary import read_summary

_NO_FIGURES = "To save time, this copy has no figures. Run `fedtail report` on its folder for them."
#: Without a date, the same results give the same bytes. Printed 180 mm wide, a PNG has 300 dpi.
_IMAGES: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 240},
}
_NO_FONT = (
    "No installed font has some letters in your names, so the PDF and PNG figures show boxes for "
    "them. Install a Noto Sans font for that script, and delete matplotlib's font cache."
)
_LONGEST_STEM = 120


def write_report(folder: Path, figures: bool = True, exports: bool = False) -> list[str]:
    """Rebuild a folder's report, with a run's model card or a comparison's `results.csv`.

    `exports` also writes each figure and table to files of its own, and for a finished run a draft
    of the methods with its checklist. Returns any notices.
    """
    if (folder / run_folder.MANIFEST).is_file():
        return write_document(folder, _write_results(folder), figures, exports)
    summary = read_summary(folder)
    run = if_finished(folder, summary)
    if run is not None:
        files.write(folder / run_folder.CARD, model_card(run))
    return write_document(folder, run_document(folder, summary, exports), figures, exports, run)


def write_document(
    folder: Path,
    document: Document,
    figures: bool = True,
    exports: bool = False,
    run: FinishedRun | None = None,
) -> list[str]:
    """Write a document as a folder's report, with any `exports`, and return any notices.

    The exports of a finished `run` include its methods draft and its checklist.
    """
    sections = []
    exhibits = []
    notices = []
    exported = ExportedFiles(folder)
    with styled():
        for section in document.sections:
            items: list[html.Shown] = []
            # One figure at a time, since a large grid has a hundred.
            for item in section.contents(figures):
                if exports and isinstance(item, Table):
                    _export_table(item, exported)
                    exhibits.append(Exhibit(item.key, section.title, f"table “{item.title}”"))
                elif exports and isinstance(item, Picture):
                    notices += _export_picture(item, exported)
                    exhibits.append(Exhibit(item.key, section.title, f"figure {_stem(item)}.pdf"))
                items.append(_embedded(item) if isinstance(item, Picture) else item)
            if items:
                sections.append((section, items))
    note = "" if figures else _NO_FIGURES
    files.write(folder / run_folder.REPORT, html.page(document, sections, note))
    if exports and run is not None:
        facts = Facts(run, exhibits)
        exported.write(run_folder.METHODS, methods_draft(facts))
        exported.write(run_folder.CHECKLIST, checklist(facts))
    if exported.kept:
        notices.append(
            f"Left {listing(exported.kept, 5)} alone, as fedtail has no record of writing what is "
            "there. Move or delete a file to get fedtail's version of it."
        )
    return list(dict.fromkeys(notices))


def _write_results(folder: Path) -> Document:
    """Write a comparison's `results.csv`, and return the contents of its report."""
    comparison = read_comparison(folder)
    blocks = standings(comparison)
    files.write(folder / run_folder.RESULTS, to_csv(result_rows(comparison, blocks)))
    return comparison_document(comparison, blocks)


def _embedded(picture: Picture) -> dict[str, str]:
    """Return a figure as an address that holds its SVG, with its caption and its width."""
    stream = io.BytesIO()
    picture.figure.savefig(stream, format="svg", metadata={"Date": None, "Creator": None})
    address = "data:image/svg+xml;base64," + base64.b64encode(stream.getvalue()).decode()
    width = "column" if picture.figure.get_figwidth() <= COLUMN_WIDTH else "page"
    return {"address": address, "caption": picture.caption, "width": width}


def _stem(item: Table | Picture) -> str:
    return files.slug(item.key, _LONGEST_STEM)


def _export_table(table: Table, exported: ExportedFiles) -> None:
    """Write a table as Markdown, LaTeX and CSV."""
    stem = _stem(table)
    texts = {"md": markdown(table) + "\n", "tex": latex(table, stem), "csv": spreadsheet(table)}
    for suffix, text in texts.items():
        exported.write(f"{run_folder.TABLES}/{stem}.{suffix}", text)


def _export_picture(picture: Picture, exported: ExportedFiles) -> list[str]:
    """Write a figure as PDF and PNG, and return a notice if some letters have no font."""
    stem = _stem(picture)
    with warnings.catch_warnings(record=True) as missing_glyphs:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", message=MISSING_GLYPH)
        for suffix, options in _IMAGES.items():
            stream = io.BytesIO()
            picture.figure.savefig(stream, format=suffix, **options)
            exported.write(f"{run_folder.FIGURES}/{stem}.{suffix}", stream.getvalue())
    return [_NO_FONT] if missing_glyphs else []
