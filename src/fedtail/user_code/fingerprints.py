"""Noticing when a user's part or model has changed.

A fingerprint is a hash of the code, then a hyphen and a hash of the containers, arrays and objects
that the code refers to, if there are any. Both must be the same in every process.
"""

import hashlib
import re
from collections import deque
from collections.abc import Mapping, Set
from enum import Enum
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedtail import files
from fedtail.user_code.code_hash import code_hash, code_pieces, network_hash
from fedtail.user_code.inspection import (
    SCALARS,
    arguments_of,
    attributes_of,
    class_or_function,
    is_frame,
    is_record,
    settings_of,
)
from fedtail.user_code.loading import is_users
from fedtail.user_code.reachable import network_values, reachable_values

_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")


def fingerprint(definition: object) -> str:
    """Return a hash of a class, a callable or a network, and of the values that it refers to."""
    code = network_hash(definition) if isinstance(definition, nn.Module) else code_hash(definition)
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
            hashed.update(code_pieces(arguments_of(inner), set()))
            inner = inner.func
        hashed.update(code_pieces(class_or_function(inner), set()))

        if isinstance(definition, nn.Module):
            values = network_values(definition)
        else:
            values = reachable_values(definition, {})
        return [
            self.text(value)
            for value in values
            if not (_is_constant(value) and repr(value) in hashed)
        ]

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
            code = list(code_pieces(value, set())) if is_users(value.__module__) else None
            return [value.__qualname__, code, self.values_behind(value)]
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
    if isinstance(value, type):
        return not is_users(value.__module__)
    return isinstance(value, (*SCALARS, torch.dtype, torch.device, Path))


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
