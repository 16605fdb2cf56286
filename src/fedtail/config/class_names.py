"""The classes' descriptions as a configuration holds them, so that they travel with the run."""

import json
from collections.abc import Mapping

from pydantic import TypeAdapter, ValidationError

_DESCRIPTIONS = TypeAdapter(dict[str, str])


def as_option(descriptions: Mapping[str, str]) -> str:
    """Return the value of `data.class_names` that holds these descriptions of classes."""
    return json.dumps(dict(sorted(descriptions.items())), ensure_ascii=False)


def descriptions_in(option: str | None) -> dict[str, str]:
    """Return each described class's description, or raise ValueError."""
    try:
        return _DESCRIPTIONS.validate_json(option or "{}")
    except ValidationError:
        raise ValueError("should be a table of class and description") from None
