"""Importing users' parts and models, and noticing when their code has changed."""

import importlib
import inspect
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path
from types import CodeType, FunctionType

from fedtail import files
from fedtail.errors import FedtailError

_PLAIN = (bool, int, float, str, bytes, tuple, type(None))


def imported(reference: str) -> object:
    """The object that `package.module:name` names. The working folder is searched too."""
    module, _, name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return reduce(getattr, name.split("."), importlib.import_module(module))
    except Exception as error:  # Importing runs the user's code.
        raise FedtailError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None


def fingerprint(definition: object) -> str:
    """A hash of a class or function and of the user's code around it.

    That is the whole module, when it has a file. In a script or notebook, where unrelated lines
    change all the time, it is the definition and the functions and constants that it refers to.
    """
    if isinstance(definition, partial):
        given = _pieces((*definition.args, *sorted(definition.keywords.items())), set())
        return files.digest([fingerprint(definition.func), *given])[:16]
    definition = getattr(definition, "__func__", definition)
    if not isinstance(definition, type | FunctionType):
        definition = type(definition)
    pieces = list(_pieces(definition, set()))
    module = inspect.getmodule(definition)
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):
            pieces.append(Path(inspect.getfile(module)).read_text("utf-8", "replace"))
    return files.digest(pieces)[:16]


def _pieces(value: object, seen: set[int], package: str | None = None) -> Iterator[str]:
    if isinstance(value, _PLAIN):
        yield repr(value) if "0x" not in repr(value) else ""
    if isinstance(value, property | classmethod | staticmethod):
        value = value.fget if isinstance(value, property) else value.__func__
    if id(value) in seen or not isinstance(value, type | FunctionType):
        return
    seen.add(id(value))
    home = value.__module__.partition(".")[0]
    if package not in (None, home):
        return
    members: list[object]
    if isinstance(value, type):
        named = [m for n, m in vars(value).items() if callable(m) or not n.startswith("__")]
        members = [*value.__bases__, *named]
    else:
        codes = list(_codes(value.__code__))
        yield from (code.co_code.hex() + repr(code.co_names) for code in codes)
        members = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        with suppress(ValueError):  # A cell that is not filled yet.
            members += [cell.cell_contents for cell in value.__closure__ or ()]
        for code in codes:
            members += [*code.co_consts, *(value.__globals__.get(name) for name in code.co_names)]
    for member in members:
        yield from _pieces(member, seen, home)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)
