"""A table as LaTeX that pdfLaTeX, XeLaTeX and LuaLaTeX all compile, whatever the names in it."""

import re
import unicodedata

from fedtail.report.tables.table import Table

#: Rows past which a table may not fit a page, and is set to break over several.
_PAGE_ROWS = 40
_SPECIAL = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    '"': r"\textquotedbl{}",
    "–": r"\textendash{}",
    "±": r"$\pm$",
}
#: The letters beyond ASCII that pdfLaTeX can set without a package.
_LATIN = {*map(chr, range(0xC0, 0x17F))} - {*"ĦħĸĿŀŉŦŧ"}
#: pdfLaTeX needs the T1 encoding for those letters, and for < > | and ".
_ENCODING = r"\ifdefined\Umathchar\else\fontencoding{T1}\selectfont\fi{}"
#: A Unicode engine sets any other character itself, and pdfLaTeX writes its code point.
_OTHERS = r"\providecommand{\fedtailchar}[2]{\ifdefined\Umathchar#2\else[U+#1]\fi}"


def latex(table: Table, label: str) -> str:
    """`label` must be plain, such as a file's stem."""
    columns = "".join("l" if index < table.names else "r" for index in range(len(table.header)))
    header = " & ".join(map(_text, table.header)) + r" \\"
    rows = [
        " & ".join(
            _text(cell) if at < table.names else _figure(cell) for at, cell in enumerate(row)
        )
        + r" \\"
        for row in table.rows
    ]
    words = _text(" ".join([f"{table.title}.", *table.notes]))
    # Other tables keep the document's own fonts.
    encoding = _ENCODING * bool(
        re.search(r"[<>|]|textquotedbl|[^ -~]", "".join([words, header, *rows]))
    )
    # Captions and floats reset the font. The list of tables gets the label, which is plain.
    caption = rf"\caption[{_text(label)}]{{{encoding}{words}}}\label{{tab:{label}}}"
    head, body = [r"\toprule", header, r"\midrule"], [*rows, r"\bottomrule"]
    if len(rows) > _PAGE_ROWS:
        packages = "booktabs,longtable"
        start = [r"\begingroup" + encoding, rf"\begin{{longtable}}{{{columns}}}", caption + r" \\"]
        lines = [*start, *head, r"\endfirsthead", *head, r"\endhead", *body]
        lines.append(r"\end{longtable}\endgroup")
    else:
        packages = "booktabs"
        start = [
            r"\begin{table}\centering" + encoding,
            caption + r"\smallskip",
            rf"\begin{{tabular}}{{{columns}}}",
        ]
        lines = [*start, *head, *body, r"\end{tabular}", r"\end{table}"]
    others = [_OTHERS] * any(r"\fedtailchar" in line for line in lines)
    return "\n".join([rf"% Needs \usepackage{{{packages}}}", *others, *lines, ""])


def _text(text: str) -> str:
    def sign(letter: str) -> str:
        if letter.isascii() or letter in _LATIN or letter in _SPECIAL:
            return _SPECIAL.get(letter, letter)
        return rf"\fedtailchar{{{ord(letter):04X}}}{{{letter}}}"

    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    escaped = "".join(map(sign, unicodedata.normalize("NFC", printable).strip()))
    # A kern breaks ligatures. Under LuaLaTeX, empty braces do not.
    apart = re.sub(r"(?<=([-,<>']))(?=\1)", r"\\kern0pt{}", escaped)
    # A leading [ or * would be read as part of the \\ before it.
    return re.sub(r"^(?=[\[*(])", "{}", apart)


def _figure(cell: str) -> str:
    return _text(cell).replace("-", "$-$")
