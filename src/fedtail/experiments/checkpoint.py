"""Nested state in one safetensors file: tensors as tensors, and the rest as JSON beside them."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open

from fedtail import files
from fedtail.config.schema import FORMAT, check_format
from fedtail.errors import FedtailError

_TENSOR, _PAIRS, _TUPLE = "$tensor", "$pairs", "$tuple"


def save(path: Path, state: dict[str, Any]) -> None:
    """Replace the file atomically."""
    tensors: dict[str, torch.Tensor] = {}

    def encode(value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            key = str(len(tensors))
            tensors[key] = value.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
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
    path.parent.mkdir(exist_ok=True)
    files.write(path, safetensors.torch.save(tensors))


def load(path: Path) -> dict[str, Any]:
    def decode(node: dict[str, Any]) -> Any:
        if _TENSOR in node:
            return stored.get_tensor(node[_TENSOR]).clone()
        if _TUPLE in node:
            return tuple(node[_TUPLE])
        return dict(node[_PAIRS]) if _PAIRS in node else node

    try:
        with safe_open(path, "pt") as stored:
            tree = json.loads(stored.get_tensor("tree").numpy().tobytes(), object_hook=decode)
    except (SafetensorError, ValueError) as error:
        raise FedtailError(
            f"The checkpoint {path} is damaged ({error}). Delete it to start the run again."
        ) from None
    check_format(tree.get("format"), path)
    state: dict[str, Any] = tree["state"]
    return state
