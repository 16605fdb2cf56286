"""The text form of a method: `crepa(objective=printed)+ci`."""

import re
from typing import Any

from fedtail.config.options import literal
from fedtail.errors import FedtailError

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_PART = re.compile(r"([\w.:-]+)\s*(?:\((.*)\))?", re.DOTALL)


def parse(method: str) -> list[tuple[str, dict[str, Any]]]:
    """Each part's name, with the options that are set in place."""
    parts = []
    for text in _split(method, "+"):
        match = _PART.fullmatch(text)
        pairs = [item.partition("=") for item in _split((match and match[2]) or "", ",") if item]
        if not match or not all(equals for _, equals, _ in pairs):
            hint = " The paper's X+ is written X+ci." if method.strip().endswith("+") else ""
            raise FedtailError(
                f"Cannot read the method {method!r}. Join parts with + and put options in "
                f"brackets, as in crepa(objective=printed)+ci.{hint}"
            )
        options = {name.strip().replace("-", "_"): literal(value) for name, _, value in pairs}
        parts.append((match[1], options))
    return parts


def _split(text: str, separator: str) -> list[str]:
    """Split outside brackets and quotes."""
    pieces, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[")) - (token in (")", "]"))
        if token == separator and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]
