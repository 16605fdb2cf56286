"""Nested state as safetensors: tensors as tensors, and the rest as JSON beside them.

Checkpoints and messages both take this form, so neither is ever a pickle.
"""

import json
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from fedtail import migrate
from fedtail.errors import FedtailError
from fedtail.migrate import FORMAT

_TENSOR, _SPARSE, _PAIRS, _TUPLE = "$tensor", "$sparse", "$pairs", "$tuple"


def dumps(state: dict[str, Any]) -> bytes:
    """Return the bytes for tensors and plain values in dicts, lists and tuples."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor) and value.is_sparse:
            return {_SPARSE: encode([value._indices(), value._values(), list(value.shape)])}
        if isinstance(value, torch.Tensor):
            key = str(len(tensors))
            layout = torch.contiguous_format
            tensors[key] = value.detach().to("cpu", memory_format=layout, copy=True)
            return {_TENSOR: key}
        if isinstance(value, list):
            return [encode(item) for item in value]
        if isinstance(value, tuple):
            return {_TUPLE: [encode(item) for item in value]}
        if not isinstance(value, dict):
            raise FedtailError(
                f"A part's state holds a {type(value).__name__}, which cannot be saved. Use "
                "tensors, numbers, text, lists and dicts."
            )
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {_PAIRS: [[encode(key), encode(item)] for key, item in value.items()]}

    tree = json.dumps({"format": FORMAT, "state": encode(state)}).encode()
    # The tree is a tensor too, because a safetensors header has a size limit.
    tensors["tree"] = torch.frombuffer(bytearray(tree), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def loads(content: bytes, what: object) -> dict[str, Any]:
    """Return what `dumps` was given, or raise ValueError if the content is damaged."""

    def decode(node: dict[str, Any]) -> Any:
        if _TENSOR in node:
            return stored[node[_TENSOR]].clone()
        if _SPARSE in node:
            # Without the check, an index out of range would write outside a total.
            return torch.sparse_coo_tensor(*node[_SPARSE], check_invariants=True)
        if _TUPLE in node:
            return tuple(node[_TUPLE])
        return dict(node[_PAIRS]) if _PAIRS in node else node

    try:
        stored = safetensors.torch.load(content)
        tree = json.loads(stored["tree"].numpy().tobytes(), object_hook=decode)
        return dict(migrate.readable(tree, what)["state"])
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(str(error)) from None
