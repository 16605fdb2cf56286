"""The hash of a user's code. It names run folders, so it stays as stored runs have it."""

import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType

from torch import Tensor, nn

from fedtail import files
from fedtail.user_code.inspection import (
    SCALARS,
    arguments_of,
    attributes_of,
    bound_values,
    class_or_function,
    codes_in,
    is_record,
)
from fedtail.user_code.loading import package_of


def code_hash(definition: object) -> str:
    """Return a hash of a class or function and of the user's code around it.

    That is the whole module, when it has a file. In a script or notebook, where unrelated lines
    change all the time, it is the definition and the functions and constants that it refers to.
    """
    if isinstance(definition, partial):
        arguments = code_pieces(arguments_of(definition), set())
        return files.digest([code_hash(definition.func), *arguments])[:16]
    definition = class_or_function(definition)
    pieces = list(code_pieces(definition, set()))
    module = inspect.getmodule(definition)
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):
            pieces.append(Path(inspect.getfile(module)).read_text("utf-8", "replace"))
    return files.digest(pieces)[:16]


def network_hash(network: nn.Module) -> str:
    """Return a hash of a ready network's class, layers and weights."""
    sums = [
        float(tensor.double().sum())
        for tensor in network.state_dict().values()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    ]
    return files.digest([code_hash(type(network)), repr(network), repr(sums)])[:16]


def code_pieces(value: object, seen: set[int], package: str | None = None) -> Iterator[str]:
    """Yield the bytecode and constants of a definition, and of what it uses in its package."""
    if isinstance(value, (*SCALARS, tuple)):
        text = repr(value)
        # Addresses and the order of a set of text differ between processes.
        yield "" if "0x" in text or _has_unordered_set(value, set()) else text
    if isinstance(value, property):
        value = value.fget
    elif isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if id(value) in seen or not isinstance(value, type | FunctionType):
        return
    seen.add(id(value))
    home = package_of(value.__module__)
    if package not in (None, home):
        return
    members: list[object]
    if isinstance(value, type):
        members = list(value.__bases__)
        for name, member in vars(value).items():
            if callable(member) or not name.startswith("__"):
                members.append(member)
    else:
        members = bound_values(value)
        for code in codes_in(value.__code__):
            yield code.co_code.hex() + repr(code.co_names)
            members += code.co_consts
            members += [value.__globals__.get(name) for name in code.co_names]
    for member in members:
        yield from code_pieces(member, seen, home)


def _has_unordered_set(value: object, seen: set[int]) -> bool:
    """Return whether a value prints with a set whose order depends on the process."""
    if isinstance(value, SCALARS) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, set | frozenset):
        return len(value) > 1 and not all(isinstance(item, int | float) for item in value)
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, list | tuple | deque):
        members = list(value)
    elif is_record(value):
        members = list(attributes_of(value).values())
    else:
        return False
    return any(_has_unordered_set(member, seen) for member in members)
