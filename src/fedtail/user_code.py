"""Importing users' parts and models, and noticing when their code has changed.

A fingerprint is a hash of the code, then a hyphen and a hash of the containers, arrays and objects
that the code refers to, if there are any. Fingerprints name run folders, so the first half has to
stay as stored runs have it, and both must be the same in every process.
"""

import dis
import hashlib
import importlib.util
import inspect
import os
import pkgutil
import re
import site
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cache, cached_property, partial, partialmethod
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from fedtail import files
from fedtail.errors import FedtailError

_SCALARS = (bool, int, float, str, bytes, type(None))
_CONTAINERS = (Mapping, Set, list, tuple, deque, bytearray, np.ndarray, Tensor)
_RECORDS = (SimpleNamespace, Namespace, BaseModel)
#: What pydantic and named tuples put on a class. Dunder names and Enum's `_names_` go by shape.
_GENERATED = {"model_config", "model_fields", "model_computed_fields", "_fields", "_field_defaults"}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def imported(reference: str) -> object:
    """Return the object that `package.module:name` names. The working folder is searched too."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(reference)
    except Exception as error:  # Importing runs the user's code.
        raise FedtailError(f"Cannot load {reference}: {type(error).__name__}: {error}") from None


def fingerprint(definition: object) -> str:
    """Return a hash of a class, a callable or a network, and of the values that it refers to."""
    code = (
        _network_hash(definition) if isinstance(definition, nn.Module) else _code_hash(definition)
    )
    values = _Describer().values_behind(definition)
    if not values:
        return code
    return f"{code}-{files.digest(values)[:8]}"


def same_code(stored: Mapping[str, str], current: Mapping[str, str]) -> bool:
    """Return whether a stored run's fingerprints are those of the current code.

    Release 1 stored only the hash of the code, so that alone is a match too.
    """
    if stored.keys() != current.keys():
        return False
    return all(stored[name] in (whole, whole.partition("-")[0]) for name, whole in current.items())


# The hash of the code


def _code_hash(definition: object) -> str:
    """Return a hash of a class or function and of the user's code around it.

    That is the whole module, when it has a file. In a script or notebook, where unrelated lines
    change all the time, it is the definition and the functions and constants that it refers to.
    """
    if isinstance(definition, partial):
        arguments = _pieces(_arguments(definition), set())
        return files.digest([_code_hash(definition.func), *arguments])[:16]
    definition = _class_or_function(definition)
    pieces = list(_pieces(definition, set()))
    module = inspect.getmodule(definition)
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):
            pieces.append(Path(inspect.getfile(module)).read_text("utf-8", "replace"))
    return files.digest(pieces)[:16]


def _network_hash(network: nn.Module) -> str:
    """Return a hash of a ready network's class, layers and weights."""
    sums = [
        float(tensor.double().sum())
        for tensor in network.state_dict().values()
        if not nn.parameter.is_lazy(tensor)
    ]
    return files.digest([_code_hash(type(network)), repr(network), repr(sums)])[:16]


def _class_or_function(definition: object) -> type | FunctionType:
    """Return a method's function, an object's class, or a class or function as it is."""
    definition = getattr(definition, "__func__", definition)
    return definition if isinstance(definition, type | FunctionType) else type(definition)


def _arguments(call: "partial[Any] | partialmethod[Any]") -> tuple[object, ...]:
    return (*call.args, *sorted(call.keywords.items()))


def _pieces(value: object, seen: set[int], package: str | None = None) -> Iterator[str]:
    """Yield the bytecode and constants of a definition, and of what it uses in its package."""
    if isinstance(value, (*_SCALARS, tuple)):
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
    home = _package(value.__module__)
    if package not in (None, home):
        return
    members: list[object]
    if isinstance(value, type):
        members = list(value.__bases__)
        for name, member in vars(value).items():
            if callable(member) or not name.startswith("__"):
                members.append(member)
    else:
        members = _bound_values(value)
        for code in _codes(value.__code__):
            yield code.co_code.hex() + repr(code.co_names)
            members += code.co_consts
            members += [value.__globals__.get(name) for name in code.co_names]
    for member in members:
        yield from _pieces(member, seen, home)


def _has_unordered_set(value: object, seen: set[int]) -> bool:
    """Return whether a value prints with a set whose order depends on the process."""
    if isinstance(value, _SCALARS) or id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, set | frozenset):
        return len(value) > 1 and not all(isinstance(item, int | float) for item in value)
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, list | tuple | deque):
        members = list(value)
    elif _is_record(value):
        members = list(_attributes(value).values())
    else:
        return False
    return any(_has_unordered_set(member, seen) for member in members)


def _bound_values(function: FunctionType) -> list[object]:
    """Return a function's defaults, and what it has captured."""
    values = list(function.__defaults__ or ())
    values += (function.__kwdefaults__ or {}).values()
    with suppress(ValueError):  # A cell that is not filled yet.
        values += [cell.cell_contents for cell in function.__closure__ or ()]
    return values


def _codes(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


# The hash of the values


class _Describer:
    """Turns values into text that changes when they do, and is the same in every process."""

    def __init__(self) -> None:
        #: Each object's text by its id. The object is kept, so that the id is not used again.
        self._known: dict[int, tuple[object, str]] = {}

    def values_behind(self, definition: object) -> list[str]:
        """Return the text of each value that a definition uses and its code's hash leaves out."""
        hashed: set[str] = set()
        inner = definition
        while isinstance(inner, partial):
            hashed.update(_pieces(_arguments(inner), set()))
            inner = inner.func
        hashed.update(_pieces(_class_or_function(inner), set()))

        if isinstance(definition, nn.Module):
            values = _network_values(definition)
        else:
            values = _values(definition, {})
        return [
            self.text(value)
            for value in values
            if not (_is_constant(value) and repr(value) in hashed)
        ]

    def text(self, value: object) -> str:
        """Return a scalar as it prints, and a hash of anything else."""
        if isinstance(value, _SCALARS):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = (value, "itself")  # For a value that contains itself.
            content = [type(value).__name__, self._content(value)]
            self._known[id(value)] = (value, files.digest(content))
        return self._known[id(value)][1]

    def _content(self, value: Any) -> object:
        """Return plain values that stand for all that a value holds."""
        if isinstance(value, Tensor):
            return _tensor_content(value)
        if isinstance(value, np.ndarray):
            return self.text(value.tolist()) if value.dtype.hasobject else _array_content(value)
        if _is_frame(value):
            return self.text([[axis.tolist() for axis in value.axes], value.to_numpy()])
        if isinstance(value, Mapping):
            return [(self.text(key), self.text(item)) for key, item in value.items()]
        if isinstance(value, Set):
            return sorted(map(self.text, value))
        if isinstance(value, list | tuple | deque):
            return [self.text(item) for item in value]
        if isinstance(value, partial):
            return self.text([value.func, _arguments(value)])
        if isinstance(value, MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, type | FunctionType):
            code = list(_pieces(value, set())) if _is_users(value.__module__) else None
            return [value.__qualname__, code, self.values_behind(value)]
        if isinstance(value, Enum):
            return self.text([value.name, value.value])
        if isinstance(value, nn.Module):
            layers = [(type(layer), _settings(layer)) for layer in value.modules()]
            return self.text([layers, value.state_dict()])
        if _is_record(value):
            return self.text([type(value), _attributes(value)])
        return _ADDRESS.sub("", repr(value))


def _values(value: Any, seen: dict[int, object]) -> Iterator[object]:
    """Yield the containers, arrays and objects that can be reached through the user's code."""
    if id(value) in seen or isinstance(value, (*_SCALARS, Enum, ModuleType)) or value is os.environ:
        return
    seen[id(value)] = value
    if isinstance(value, (*_CONTAINERS, nn.Module)) or _is_frame(value):
        yield value
        return
    if _is_record(value) and _attributes(value):
        yield value
        return
    for member in _referred_to(value):
        yield from _values(member, seen)


def _network_values(network: nn.Module) -> Iterator[object]:
    """Yield the settings of the layers that the user wrote, and the values that their code uses."""
    seen: dict[int, object] = {}
    for layer in network.modules():
        if not _is_users(type(layer).__module__):
            continue
        yield from _values(type(layer), seen)
        settings = _settings(layer)
        if settings:
            yield settings


def _referred_to(value: Any) -> list[object]:
    """Return what a piece of code leads to. Installed libraries lead only to what they wrap."""
    if isinstance(value, partial | partialmethod):
        arguments = _arguments(value)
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
        return _class_members(value) if _is_users(value.__module__) else []
    if isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__")):
        return _function_members(value)
    if _is_record(value):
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
        if not any(_package(base.__module__) == "fedtail" for base in cls.__mro__):
            fields += cls.model_fields.values()
        for field in fields:
            members += [field.default, field.default_factory]
    return members


def _function_members(function: FunctionType) -> list[object]:
    """Return a function's defaults, captured values, globals and literal sets."""
    members = _bound_values(function)
    names: list[str] = []
    for code in _codes(function.__code__):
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
        if isinstance(member, ModuleType) and member not in searched and _is_users(member.__name__):
            searched.add(member)
            members += [vars(member).get(name) for name in names]
    return members


def _imported_if_users(name: str) -> ModuleType | None:
    """Return the user's module that a function imports, whether or not it has run yet."""
    with suppress(Exception):  # Running the function will report an import that fails.
        spec = importlib.util.find_spec(_package(name))
        if spec is not None and spec.has_location and not _is_installed(spec.name, spec.origin):
            return importlib.import_module(name)
    return None


def _is_constant(value: object) -> bool:
    """Return whether a value's `repr` says all that there is to it."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, type):
        return not _is_users(value.__module__)
    return isinstance(value, (*_SCALARS, torch.dtype, torch.device, Path))


def _is_record(value: object) -> bool:
    """Return whether a value is a dataclass, a namespace or an object of the user's class."""
    if isinstance(value, type | Enum):
        return False
    return isinstance(value, _RECORDS) or is_dataclass(value) or _is_users(type(value).__module__)


def _is_frame(value: object) -> bool:
    """Return whether a value is a DataFrame or a Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _attributes(value: object) -> dict[str, object]:
    """Return an object's attributes, whether they are in its dict or in slots."""
    if isinstance(value, BaseModel):
        return dict(value) | (value.__pydantic_private__ or {})
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    return (in_dict or {}) | (in_slots or {})


def _settings(layer: nn.Module) -> dict[str, object]:
    """Return a layer's attributes, without those that every module has."""
    usual = vars(nn.Module())
    return {name: value for name, value in vars(layer).items() if name not in usual}


def _array_content(array: np.ndarray[Any, Any]) -> object:
    return [str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).hexdigest()]


def _tensor_content(tensor: Tensor) -> object:
    """Return a tensor's type, shape and a hash of its values, wherever it lies."""
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return None
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense()
    # NumPy lacks some of torch's types, so the values go as bytes.
    flat = values.flatten().clone(memory_format=torch.contiguous_format)
    return [str(tensor.dtype), list(tensor.shape), _array_content(flat.view(torch.uint8).numpy())]


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_users(module: str | None) -> bool:
    """Return whether a module is the user's, and not Python's, fedtail's or an installed one."""
    if module is None or module == "__main__":
        return True
    return not _is_installed(module, getattr(sys.modules.get(_package(module)), "__file__", None))


@cache
def _is_installed(module: str, file: str | None) -> bool:
    """Return whether a module, whose package is in this file, is Python's, fedtail or a library."""
    if _package(module) == "fedtail":
        return True
    if file is None:
        return _package(module) in sys.stdlib_module_names
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(Path(file).resolve().is_relative_to(Path(folder).resolve()) for folder in folders)
