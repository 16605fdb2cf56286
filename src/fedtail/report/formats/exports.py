"""Each figure and table of a report in files of its own, for a paper."""

import warnings
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.report.figures.drawing import MISSING_GLYPH, Picture
from fedtail.report.formats.latex import latex
from fedtail.report.formats.markup import markdown, spreadsheet
from fedtail.report.tables.table import Table
from fedtail.store.run_folder import FIGURES, TABLES

#: Without a date, the same results give the same bytes.
_IMAGES: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "png": {"dpi": 200},
}
_NO_FONT = (
    "No installed font has some letters in your names, so the PDF and PNG figures show boxes for "
    "them. Install a Noto Sans font for that script, and delete matplotlib's font cache."
)


def export(item: Table | Picture, folder: Path) -> list[str]:
    """Gives any notices."""
    home = folder / (TABLES if isinstance(item, Table) else FIGURES)
    home.mkdir(exist_ok=True)
    stem = files.slug(item.key, 120)
    if isinstance(item, Table):
        files.write(home / f"{stem}.md", markdown(item) + "\n")
        files.write(home / f"{stem}.tex", latex(item, stem))
        files.write(home / f"{stem}.csv", spreadsheet(item))
        return []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", message=MISSING_GLYPH)
        for suffix, options in _IMAGES.items():
            with files.replacing(home / f"{stem}.{suffix}") as stream:
                item.figure.savefig(stream, format=suffix, **options)
    return [_NO_FONT] if caught else []
