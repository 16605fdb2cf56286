"""Markdown from the plain text of docstrings and help."""

import re
from collections.abc import Iterable, Sequence

_CODE = re.compile(r"(`[^`]+`)")
_FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
#: What Markdown would take for emphasis, a tag or a link.
_MARKUP = re.compile(r"\*|(?<![^\W_])_|\[(?=[^\]]*\][(\[:])")


def inline(text: str) -> str:
    """Return text in which only `code` is markup. Flags become code too."""
    pieces = _CODE.split(text)
    for index in range(0, len(pieces), 2):
        escaped = _MARKUP.sub(r"\\\g<0>", pieces[index]).replace("<", "&lt;")
        pieces[index] = _FLAG.sub(r"`\g<0>`", escaped)
    return "".join(pieces)


def prose(docstring: str) -> str:
    """Return a docstring's paragraphs, lists and tables. An indented paragraph becomes code."""
    blocks = []
    for paragraph in filter(None, docstring.split("\n\n")):
        lines = paragraph.splitlines()
        if all(line.startswith("    ") for line in lines):
            blocks.append(code("text", "\n".join(line[4:] for line in lines)))
        else:
            # A list or table needs an empty line above it.
            blocks.append(inline(re.sub(r":\n(?=[-|] )", ":\n\n", paragraph, count=1)))
    return "\n\n".join(blocks)


def code(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def names(items: Iterable[object]) -> str:
    """Return the items in code type, joined by commas."""
    return ", ".join(f"`{item}`" for item in items)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of cells that are Markdown already, or "" if it has no rows."""
    body = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    if not body:
        return ""
    lines = [header, ["---"] * len(header), *body]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
