"""What kind of value something is, and what a function or an object holds."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import partial, partialmethod
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from pydantic import BaseModel
from torch import nn

from fedtail.user_code.loading import is_users

SCALARS = (bool, int, float, str, bytes, type(None))


_RECORDS = (SimpleNamespace, Namespace, BaseModel)


def class_or_function(definition: object) -> type | FunctionType:
    """Return a method's function, an object's class, or a class or function as it is."""
    definition = getattr(definition, "__func__", definition)
    return definition if isinstance(definition, type | FunctionType) else type(definition)


def arguments_of(call: "partial[Any] | partialmethod[Any]") -> tuple[object, ...]:
    return (*call.args, *sorted(call.keywords.items()))


def bound_values(function: FunctionType) -> list[object]:
    """Return a function's defaults, and what it has captured."""
    values = list(function.__defaults__ or ())
    values += (function.__kwdefaults__ or {}).values()
    with suppress(ValueError):  # A cell that is not filled yet.
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    return values


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def is_record(value: object) -> bool:
    """Return whether a value is a dataclass, a namespace or an object of the user's class."""
    if isinstance(value, type | Enum):
        return False
    return isinstance(value, _RECORDS) or is_dataclass(value) or is_users(type(value).__module__)


def is_frame(value: object) -> bool:
    """Return whether a value is a DataFrame or a Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def attributes_of(value: object) -> dict[str, object]:
    """Return an object's attributes, whether they are in its dict or in slots."""
    if isinstance(value, BaseModel):
        return dict(value) | (value.__pydantic_private__ or {})
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def settings_of(layer: nn.Module) -> dict[str, object]:
    """Return a layer's attributes, without those that every module has."""
    usual = vars(nn.Module())
    return {name: value for name, value in vars(layer).items() if name not in usual}
