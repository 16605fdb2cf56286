"""What a piece of a user's code refers to: other code, constants, containers and objects."""

import dis
import importlib.util
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial, partialmethod
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

from fedtail.user_code.inspection import (
    arguments_of,
    bound_values,
    codes_in,
    is_record,
)
from fedtail.user_code.loading import is_installed, is_users, package_of

#: What pydantic, ABCs and named tuples put on a class. Dunder names and Enum's go by their shape.
_GENERATED = {
    *("model_config", "model_fields", "model_computed_fields"),
    *("_abc_impl", "_fields", "_field_defaults"),
}


def references_of(value: Any, is_followed: Callable[[str | None], bool]) -> list[object]:
    """Return all that a piece of code consists of or refers to, one step away.

    Classes and functions are opened only if their module `is_followed`. Those of other libraries
    lead only to what they wrap.
    """
    if isinstance(value, partial | partialmethod):
        return [value.func, arguments_of(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, classmethod | staticmethod):
        return [value.__func__]
    if isinstance(value, type):
        return _class_members(value) if is_followed(value.__module__) else []
    if isinstance(value, FunctionType) and is_followed(value.__globals__.get("__name__")):
        return _function_members(value)
    if is_record(value):
        return [type(value)]
    wrapped = inspect.getattr_static(value, "__wrapped__", None)
    return [] if wrapped is None else [wrapped]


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
    """Return a function's bytecode, its defaults and captured values, and all that it names."""
    codes = list(codes_in(function.__code__))
    members = [*codes, *bound_values(function)]
    names: list[str] = []
    for code in codes:
        names += code.co_names
        members += [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
        members += _globals_of(code, function.__globals__)

    # `settings.WIDTHS` is found by looking the function's names up in the user's modules.
    searched = set()
    for member in members:  # It grows, so that modules within modules are searched too.
        if isinstance(member, ModuleType) and member not in searched and is_users(member.__name__):
            searched.add(member)
            members += [vars(member).get(name) for name in names]
    return members


def _globals_of(code: CodeType, namespace: Mapping[str, object]) -> list[object]:
    """Return the global or the user's module that each of some bytecode's names loads, or None.

    The names include attributes, and `batch.data` is no use of a global called `data`.
    """
    loaded: dict[str, object] = {}
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded[name] = namespace.get(name)
        elif instruction.opname == "IMPORT_NAME":
            loaded[name] = _imported_if_users(name)
    return [loaded.get(name) for name in code.co_names]


def _imported_if_users(name: str) -> ModuleType | None:
    """Return the user's module that a function imports, whether or not it has run yet."""
    with suppress(Exception):  # Running the function will report an import that fails.
        spec = importlib.util.find_spec(package_of(name))
        if spec is not None and spec.has_location and not is_installed(spec.name, spec.origin):
            return importlib.import_module(name)
    return None
