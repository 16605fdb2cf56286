"""The tensors among a request's arguments: finding them, converting them and hashing them."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from fedtail.privacy.sessions import framed

Value = TypeVar("Value")

#: A tensor of this many bytes or more is sent to a site once, and after that named by its digest.
LARGE_BYTES = 256
#: What it costs to name one.
DIGEST_BYTES = 32


def map_tensors(value: Value, function: Callable[[Tensor], Any]) -> Value:
    """Return a copy of nested dataclasses, dicts, lists and tuples with each tensor converted."""

    def convert(inner: Any) -> Any:
        if isinstance(inner, Tensor):
            return function(inner)
        if is_dataclass(inner) and not isinstance(inner, type):
            changed = {field.name: convert(getattr(inner, field.name)) for field in fields(inner)}
            return replace(inner, **changed)
        if type(inner) is dict:
            return {key: convert(item) for key, item in inner.items()}
        if type(inner) in (list, tuple):
            return type(inner)(map(convert, inner))
        return inner

    converted: Value = convert(value)
    return converted


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yield the tensors in nested dataclasses, dicts, lists and tuples."""
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from tensors_in(getattr(value, field.name))
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def in_precision(value: Value, dtype: torch.dtype) -> Value:
    """Return a copy with every tensor of floats in this type."""
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() else t)


def digest_of(value: object) -> str:
    """Return a hash that is the same for equal values, at the server and after any transport."""
    state = hashlib.sha256()
    for piece in _pieces(value):
        state.update(piece)
    return state.hexdigest()


def _pieces(value: object) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield framed("tensor", str(value.dtype), str(list(value.shape)))
        if value.numel():
            # A tensor of one value is contiguous with any stride, and bytes need a stride of 1.
            flat = value.detach().contiguous().as_strided((value.numel(),), (1,))
            yield flat.view(torch.uint8).numpy().data
    elif is_dataclass(value):
        yield framed(getattr(value, "name", ""))
        yield from _pieces({field.name: getattr(value, field.name) for field in fields(value)})
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items()))
    elif isinstance(value, list | tuple):
        yield framed("list", str(len(value)))
        for item in value:
            yield from _pieces(item)
    else:
        yield framed(repr(value))
