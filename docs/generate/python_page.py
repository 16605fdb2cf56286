"""python.md: the public names, with their signatures and docstrings."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from markup import code, inline, prose, table
from source import comments, definition, docstring

import fedtail
import fedtail.flower
from fedtail.api.results import ComparisonResult, RunResult
from fedtail.serving.predictor import Predictor

_INTRODUCTION = """\
These names are public, with the objects that they return. Everything else in the package may change
between releases. Keywords are [the commands' flags](commands.md) with underscores."""
#: The names that most programs use, each with the class of what it returns.
_MAIN = {"run": RunResult, "compare": ComparisonResult, "load": Predictor}
_LONGEST_LINE = 72


def blocks() -> Iterator[str]:
    yield "# Python"
    yield _INTRODUCTION
    for name, returned in _MAIN.items():
        yield from _entry(f"## fedtail.{name}", getattr(fedtail, name))
        yield from _entry(f"### {returned.__name__}", returned)
    others = [name for name in fedtail.__all__ if name not in _MAIN]
    # The names for writing a method come last, with `Part` before the objects that it is given.
    for name in sorted(others, key=lambda name: (not name.startswith("Fedtail"), name != "Part")):
        yield from _entry(f"## fedtail.{name}", getattr(fedtail, name))
    for name in fedtail.flower.__all__:
        yield from _entry(f"## fedtail.flower.{name}", getattr(fedtail.flower, name))


def _entry(heading: str, thing: Any) -> Iterator[str]:
    """Yield a function, or a class with its public attributes and methods."""
    yield heading
    node = definition(thing)
    if inspect.isfunction(thing):
        yield code("python", _signature(node.name, node, _LONGEST_LINE))
        yield prose(docstring(thing))
        return
    functions = [member for member in node.body if isinstance(member, ast.FunctionDef)]
    for function in functions:
        if function.name == "__init__" and thing not in _MAIN.values():
            yield code("python", _signature(node.name, function, _LONGEST_LINE))
    yield prose(docstring(thing))
    yield table(["Attribute", "Meaning"], _attributes(thing, node))
    for function in functions:
        described = ast.get_docstring(function)
        if described and not function.name.startswith("_") and not _is_property(function):
            yield f"**`{_signature(function.name, function)}`**"
            yield prose(described)


def _attributes(kind: type, node: ast.ClassDef) -> Iterator[tuple[str, str]]:
    """Yield a class's public fields and properties. A field with no comment gives its type."""
    meanings = comments(kind)
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            name = ast.unparse(member.target)
            meaning = meanings.get(name, f"A `{ast.unparse(member.annotation)}`.")
        elif isinstance(member, ast.FunctionDef) and _is_property(member):
            name, meaning = member.name, ast.get_docstring(member) or ""
        else:
            continue
        if not name.startswith("_"):
            yield f"`{name}`", inline(meaning)


def _is_property(function: ast.FunctionDef) -> bool:
    return any("property" in ast.unparse(decorator) for decorator in function.decorator_list)


def _signature(name: str, function: ast.FunctionDef, width: int | None = None) -> str:
    """Return a call with its defaults and no types. Past `width`, each argument has a line."""
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    arguments = [each for each in ast.unparse(function.args).split(", ") if each != "self"]
    line = f"{name}({', '.join(arguments)})"
    if width is None or len(line) <= width:
        return line
    return "\n".join([f"{name}(", *(f"    {argument}," for argument in arguments), ")"])
