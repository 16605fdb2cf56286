"""The containers, arrays and objects that a user's code can reach."""

import dis
import importlib.util
import inspect
import os
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

from fedtail.user_code.inspection import (
    SCALARS,
    arguments_of,
    attributes_of,
    bound_values,
    codes_in,
    is_frame,
    is_record,
    settings_of,
)
from fedtail.user_code.loading import is_installed, is_users, package_of

_CONTAINERS = (Mapping, Set, list, tuple, deque, bytearray, np.ndarray, Tensor)


#: What pydantic and named tuples put on a class. Dunder names and Enum's `_names_` go by shape.
_GENERATED = {"model_config", "model_fields", "model_computed_fields", "_fields", "_field_defaults"}


def reachable_values(value: Any, seen: dict[int, object]) -> Iterator[object]:
    """Yield the containers, arrays and objects that can be reached through the user's code."""
    if id(value) in seen or isinstance(value, (*SCALARS, Enum, ModuleType)) or value is os.environ:
        return
    seen[id(value)] = value
    if isinstance(value, (*_CONTAINERS, nn.Module)) or is_frame(value):
        yield value
        return
    if is_record(value) and attributes_of(value):
        yield value
        return
    for member in _referred_to(value):
        yield from reachable_values(member, seen)


def network_values(network: nn.Module) -> Iterator[object]:
    """Yield the settings of the layers that the user wrote, and the values that their code uses."""
    seen: dict[int, object] = {}
    for layer in network.modules():
        if not is_users(type(layer).__module__):
            continue
        yield from reachable_values(type(layer), seen)
        settings = settings_of(layer)
        if settings:
            yield settings


def _referred_to(value: Any) -> list[object]:
    """Return what a piece of code leads to. Installed libraries lead only to what they wrap."""
    if isinstance(value, partial | partialmethod):
        arguments = arguments_of(value)
        return [value.func, arguments] if arguments else [value.func]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, type):
        return _class_members(value) if is_users(value.__module__) else []
    if isinstance(value, FunctionType) and is_users(value.__globals__.get("__name__")):
        return _function_members(value)
    if is_record(value):
        return [type(value)]
    return [inspect.getattr_static(value, "__wrapped__", None)]


def _class_members(cls: type) -> list[object]:
    """Return a class's bases, methods and attributes, without those that libraries generate."""
    members: list[object] = list(cls.__bases__)
    for name, member in vars(cls).items():
        reserved = name in _GENERATED or (name.startswith("_") and name.endswith("_"))
        if isinstance(member, FunctionType) or not reserved:
            members.append(member)
    if is_dataclass(cls):
        members += [field.default_factory for field in cls.__dataclass_fields__.values()]
    if issubclass(cls, BaseModel):
        fields: list[Any] = list(cls.__private_attributes__.values())
        # A part's options are in the run's configuration already.
        if not any(package_of(base.__module__) == "fedtail" for base in cls.__mro__):
            fields += cls.model_fields.values()
        for field in fields:
            members += [field.default, field.default_factory]
    return members


def _function_members(function: FunctionType) -> list[object]:
    """Return a function's defaults, captured values, globals and literal sets."""
    members = bound_values(function)
    names: list[str] = []
    for code in codes_in(function.__code__):
        names += code.co_names
        members += [constant for constant in code.co_consts if isinstance(constant, frozenset)]
        # `co_names` also has attributes, and `batch.data` is no use of a global called `data`.
        for instruction in dis.get_instructions(code):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                members.append(function.__globals__.get(instruction.argval))
            elif instruction.opname == "IMPORT_NAME":
                members.append(_imported_if_users(instruction.argval))

    # `settings.WIDTHS` is found by looking the function's names up in the user's modules.
    searched = set()
    for member in members:  # It grows, so that modules within modules are searched too.
        if isinstance(member, ModuleType) and member not in searched and is_users(member.__name__):
            searched.add(member)
            members += [vars(member).get(name) for name in names]
    return members


def _imported_if_users(name: str) -> ModuleType | None:
    """Return the user's module that a function imports, whether or not it has run yet."""
    with suppress(Exception):  # Running the function will report an import that fails.
        spec = importlib.util.find_spec(package_of(name))
        if spec is not None and spec.has_location and not is_installed(spec.name, spec.origin):
            return importlib.import_module(name)
    return None
