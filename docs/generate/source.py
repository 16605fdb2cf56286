"""What the source says of itself: modules' docstrings, and the `#:` comments above names."""

import ast
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import fedtail

ROOT = Path(fedtail.__file__).parent
_COMMENTED = re.compile(r"((?:^ *#: .*\n)+) *(\w+)(?::| =)", re.MULTILINE)


def module_docstring(path: Path) -> str:
    return ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""


def docstring(thing: Any) -> str:
    """Return the docstring of a class or function itself, never an inherited one."""
    return inspect.cleandoc(thing.__doc__ or "")


def definition(thing: Any) -> Any:
    """Return the syntax tree of a class or function."""
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def comments(thing: Any) -> dict[str, str]:
    """Return the `#:` comment above each name that has one in a class or module."""
    return {
        name: " ".join(comment.replace("#:", "").split())
        for comment, name in _COMMENTED.findall(inspect.getsource(thing))
    }
