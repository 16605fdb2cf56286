"""Noticing when a user's part or model has changed.

A fingerprint is one hash of the user's bytecode, and of every constant, container, array and object
that it can reach. It must be the same in every process.
"""

import hashlib
import inspect
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import CodeType, EllipsisType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail import files
from fedtail.user_code.inspection import (
    SCALARS,
    arguments_of,
    attributes_of,
    class_or_function,
    is_frame,
    is_record,
    settings_of,
)
from fedtail.user_code.loading import is_users, package_of
from fedtail.user_code.references import references_of

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
#: Values that count by their content.
_DATA = (Mapping, Set, list, tuple, deque, bytearray, np.ndarray, Tensor, nn.Module, Enum)


def fingerprint(definition: object) -> str:
    """Return a hash of a class, a callable or a ready network, and of all that it refers to.

    The whole file of its module counts too. That of a script or a notebook does not, since
    unrelated lines change there all the time.
    """
    inner = definition
    while isinstance(inner, partial):
        inner = inner.func
    module = inspect.getmodule(class_or_function(inner))
    describer = _Describer(None if module is None else package_of(module.__name__))
    if isinstance(definition, nn.Module):
        pieces = describer.network_pieces(definition)
    else:
        pieces = list(describer.pieces(definition, {}))
    if module is not None and module.__name__ != "__main__":
        with suppress(OSError, TypeError):
            pieces.append(Path(inspect.getfile(module)).read_text("utf-8", "replace"))
    return files.digest(pieces)[:16]


class _Describer:
    """Turns code and values into text that changes with them, and not with the process."""

    def __init__(self, home: str | None) -> None:
        """`home` is the definition's package, which is followed even if it is an installed one."""
        self._home = home
        #: Each object's text by its id. The object is kept, so that the id is not used again.
        self._known: dict[int, tuple[object, str]] = {}

    def pieces(self, value: Any, seen: dict[int, object]) -> Iterator[str]:
        """Yield the text of the bytecode and of each value that can be reached from a value."""
        if _is_constant(value):
            yield repr(value)
            return
        if id(value) in seen or isinstance(value, ModuleType) or value is os.environ:
            return
        seen[id(value)] = value
        if isinstance(value, CodeType):
            yield value.co_code.hex() + repr(value.co_names)
        elif self._is_data(value):
            yield self.text(value)
        else:
            for member in references_of(value, self._is_followed):
                yield from self.pieces(member, seen)

    def network_pieces(self, network: nn.Module) -> list[str]:
        """Return the text of a network's layers and weights, and of the user's own layers' code."""
        pieces = [_ADDRESS.sub("", repr(network)), self.text(network.state_dict())]
        seen: dict[int, object] = {}
        for layer in network.modules():
            pieces += self.pieces(type(layer), seen)
            if is_users(type(layer).__module__):
                pieces.append(self.text(settings_of(layer)))
        return pieces

    def _is_followed(self, module: str | None) -> bool:
        return module is None or is_users(module) or package_of(module) == self._home

    @staticmethod
    def _is_data(value: object) -> bool:
        has_attributes = is_record(value) and bool(attributes_of(value))
        return has_attributes or isinstance(value, _DATA) or is_frame(value)

    def text(self, value: object) -> str:
        """Return a scalar as it prints, and a hash of anything else."""
        if isinstance(value, SCALARS):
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
        if is_frame(value):
            return self.text([[axis.tolist() for axis in value.axes], value.to_numpy()])
        if isinstance(value, Mapping):
            return [(self.text(key), self.text(item)) for key, item in value.items()]
        if isinstance(value, Set):
            return sorted(map(self.text, value))
        if isinstance(value, list | tuple | deque):
            return [self.text(item) for item in value]
        if isinstance(value, partial):
            return self.text([value.func, arguments_of(value)])
        if isinstance(value, MethodType):
            return self.text([value.__func__, value.__self__])
        if isinstance(value, type | FunctionType):
            return [value.__qualname__, *self.pieces(value, {})]
        if isinstance(value, Enum):
            return self.text([value.name, value.value])
        if isinstance(value, nn.Module):
            layers = [(type(layer), settings_of(layer)) for layer in value.modules()]
            return self.text([layers, value.state_dict()])
        if is_record(value):
            return self.text([type(value), attributes_of(value)])
        return _ADDRESS.sub("", repr(value))


def _is_constant(value: object) -> bool:
    """Return whether a value's `repr` says all that there is to it."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, (*SCALARS, complex, EllipsisType, torch.dtype, torch.device, Path))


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
