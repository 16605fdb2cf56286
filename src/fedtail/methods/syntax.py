"""The text form of a method: `crepa(objective=printed)+ci`."""

import re
from typing import Any

from fedtail.config.options import literal
from fedtail.errors import FedtailError

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_PART = re.compile(r"([\w.:-]+)\s*(?:\((.*)\))?", re.DOTALL)


def parse(method: str) -> list[tuple[str, dict[str, Any]]]:
    """Return each part's name, with the options that are set in place."""
    parts = []
    for text in _split(method, "+"):
        match = _PART.fullmatch(text)
        if match is None:
            raise _unreadable(method)
        part, settings = match.groups(default="")
        options = {}
        for setting in _split(settings, ","):
            if not setting:
                continue
            if "=" not in setting:
                raise _unreadable(method)
            name, value = setting.split("=", 1)
            options[name.strip().replace("-", "_")] = literal(value)
        parts.append((part, options))
    return parts


def _unreadable(method: str) -> FedtailError:
    """Return the error for text that is not a method."""
    message = (
        f"Cannot read the method {method!r}. Join parts with + and put options in "
        "brackets, as in crepa(objective=printed)+ci."
    )
    if method.strip().endswith("+"):
        message += " The paper's X+ is written X+ci."
    return FedtailError(message)


def _split(text: str, separator: str) -> list[str]:
    """Split outside brackets and quotes."""
    pieces = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        if token in ("(", "["):
            depth += 1
        elif token in (")", "]"):
            depth -= 1
        if token == separator and depth == 0:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces]
