"""A table as LaTeX that pdfLaTeX, XeLaTeX and LuaLaTeX all compile, whatever the names in it."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from fedtail.report.tables.table import NumberCell, Table

#: Rows past which a table may not fit a page, and is set to break over several.
_PAGE_ROWS = 40
#: About how many letters fit across a page: lying on its side, and upright.
_LANDSCAPE_LETTERS, _PORTRAIT_LETTERS = 140, 95
_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "–": r"\textendash{}",
    "±": r"$\pm$",
    "†": r"\textdagger{}",
    "²": r"\textsuperscript{2}",
    "“": r"\textquotedblleft{}",
    "”": r"\textquotedblright{}",
    "λ": r"$\lambda$",
    "τ": r"$\tau$",
}
#: The letters beyond ASCII that pdfLaTeX can set without a package.
_LATIN = {*map(chr, range(0xC0, 0x17F))} - {*"ĦħĸĿŀŉŦŧ"}
#: pdfLaTeX needs the T1 encoding for those letters, and for < > | and ".
_ENCODING = r"\ifdefined\Umathchar\else\fontencoding{T1}\selectfont\fi{}"
#: A Unicode engine sets any other character itself, and pdfLaTeX writes its code point.
_OTHERS = r"\providecommand{\fedtailchar}[2]{\ifdefined\Umathchar#2\else[U+#1]\fi}"


def latex(table: Table, label: str) -> str:
    """Return a table with its caption, or in parts if no page is wide enough for it.

    `label` must be plain, such as a file's stem.
    """
    first, *further = _columns_by_part(table)
    parts = [_one_table(_with_columns(table, first), label)]
    for number, columns in enumerate(further, start=2):
        part = replace(
            _with_columns(table, columns), title=f"{table.title}, part {number}", notes=[]
        )
        parts.append(_one_table(part, f"{label}-part-{number}"))
    return "\n".join(parts)


def _columns_by_part(table: Table) -> list[list[int]]:
    """Return the columns of each part. Every part repeats those that hold names."""
    widths = [2 + max(map(len, cells)) for cells in zip(table.header, *table.rows, strict=True)]
    if sum(widths) <= _LANDSCAPE_LETTERS:
        return [list(range(len(widths)))]
    names = list(range(table.names))
    parts = [names.copy()]
    for column in range(table.names, len(widths)):
        is_full = sum(widths[at] for at in (*parts[-1], column)) > _PORTRAIT_LETTERS
        if is_full and parts[-1] != names:
            parts.append(names.copy())
        parts[-1].append(column)
    return parts


def _with_columns(table: Table, columns: Sequence[int]) -> Table:
    header, *rows = ([row[at] for at in columns] for row in (table.header, *table.rows))
    return replace(table, header=header, rows=rows)


def _one_table(table: Table, label: str) -> str:
    columns = "".join("l" if index < table.names else "r" for index in range(len(table.header)))
    header = _line(table.header)
    rows = [_line(row) for row in table.rows]
    words = _text(" ".join([f"{table.title}.", *table.notes]))
    letters = _letters_in(table)
    # A table that needs no other encoding keeps the document's own fonts.
    encoding = _ENCODING if any(map(_needs_encoding, letters)) else ""
    # Captions and floats reset the font. The list of tables gets the label, which is plain.
    caption = rf"\caption[{_text(label)}]{{{encoding}{words}}}\label{{tab:{label}}}"
    head = [r"\toprule", header, r"\midrule"]
    body = [*rows, r"\bottomrule"]
    if len(rows) > _PAGE_ROWS:
        packages = "booktabs,longtable"
        lines = [
            r"\begingroup" + encoding,
            rf"\begin{{longtable}}{{{columns}}}",
            caption + r" \\",
            *head,
            r"\endfirsthead",
            *head,
            r"\endhead",
            *body,
            r"\end{longtable}\endgroup",
        ]
    else:
        packages = "booktabs"
        lines = [
            r"\begin{table}\centering" + encoding,
            caption + r"\smallskip",
            rf"\begin{{tabular}}{{{columns}}}",
            *head,
            *body,
            r"\end{tabular}",
            r"\end{table}",
        ]
    preamble = [rf"% Needs \usepackage{{{packages}}}"]
    if not all(map(_is_known, letters)):
        preamble.append(_OTHERS)
    return "\n".join([*preamble, *lines]) + "\n"


def _letters_in(table: Table) -> set[str]:
    """Return every character that is set."""
    cells = [cell for row in table.rows for cell in row]
    texts = [table.title, *table.notes, *table.header, *cells]
    return {letter for text in texts for letter in _printable(text)}


def _needs_encoding(letter: str) -> bool:
    """Return whether pdfLaTeX needs `_ENCODING` for this character."""
    if letter in '<>|"':
        return True
    return not letter.isascii() and letter not in _SPECIAL


def _line(cells: Sequence[str]) -> str:
    return " & ".join(map(_cell, cells)) + r" \\"


def _cell(cell: str) -> str:
    """Return a cell as LaTeX. Only in a cell of numbers is a hyphen a minus sign."""
    if isinstance(cell, NumberCell):
        return "".join("$-$" if letter == "-" else _letter(letter) for letter in cell)
    return _text(cell)


def _text(text: str) -> str:
    """Return LaTeX that prints this text as it is."""
    escaped = "".join(map(_letter, _printable(text)))
    # A kern breaks ligatures. Under LuaLaTeX, empty braces do not.
    apart = re.sub(r"(?<=([-,<>']))(?=\1)", r"\\kern0pt{}", escaped)
    # A leading [ or * would be read as part of the \\ before it.
    return re.sub(r"^(?=[\[*(])", "{}", apart)


def _printable(text: str) -> str:
    """Return text without control characters, and with accents joined to their letters."""
    spaced = "".join(letter if letter.isprintable() else " " for letter in text)
    return unicodedata.normalize("NFC", spaced).strip()


def _is_known(letter: str) -> bool:
    """Return whether every engine can set this character."""
    return letter.isascii() or letter in _LATIN or letter in _SPECIAL


def _letter(letter: str) -> str:
    if _is_known(letter):
        return _SPECIAL.get(letter, letter)
    return rf"\fedtailchar{{{ord(letter):04X}}}{{{letter}}}"
