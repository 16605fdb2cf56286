"""Data and models that are given as Python objects, where a configuration holds only text."""

import os
from collections.abc import Mapping
from typing import Any

_KEYS = {
    "data": ("data", "data.source"),
    "test data": ("test_data", "data.test_source"),
    "model": ("model", "model.name"),
}


def is_placeholder(text: str | None) -> bool:
    return text is not None and text.startswith("<") and text.endswith(">")


def set_aside(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options with a placeholder such as `<DataFrame>` for each object, and the objects."""
    objects: dict[str, Any] = {}

    def placed(value: Any, role: str) -> Any:
        if value is None or isinstance(value, str | os.PathLike):
            return value
        several = isinstance(value, list | tuple)
        if several and (role == "model" or all(isinstance(v, str | os.PathLike) for v in value)):
            return [placed(item, role) for item in value]
        name = getattr(value, "__name__", type(value).__name__) if role == "model" else role
        text = f"<{str(name).strip('<>')}>"
        text = f"{text[:-1]} {len(objects) + 1}>" if text in objects else text
        objects[text] = value
        return text

    roles = {key: role for role, keys in _KEYS.items() for key in keys}
    plain = {k: placed(value, roles[k]) if k in roles else value for k, value in options.items()}
    return plain, objects
