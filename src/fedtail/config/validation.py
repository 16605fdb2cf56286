"""Checking a group of options, with a user's message for the first value that is refused."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedtail.errors import FedtailError, nearest, unknown

_Group = TypeVar("_Group", bound=BaseModel)


def validated(group: type[_Group], values: Mapping[str, Any], section: str | None = None) -> _Group:
    """Return a group of options with these values. Pydantic's report becomes one message."""
    for name in values:
        if name not in group.model_fields:
            raise unknown(f"{section} option" if section else "option", name, group.model_fields)
    try:
        return group.model_validate(values)
    except ValidationError as error:
        raise FedtailError(_first_problem(error, section)) from None


def with_changes(group: _Group, section: str, changes: Mapping[str, Any]) -> _Group:
    """Return a section's options with some of them changed, checked as a user's would be."""
    return validated(type(group), {**dict(group), **changes}, section)


def _first_problem(error: ValidationError, section: str | None) -> str:
    """Return a message on the first value that was refused."""
    problem = error.errors()[0]
    place = (section, *problem["loc"]) if section else problem["loc"]
    name = ".".join(step for step in place[:2] if isinstance(step, str))
    reason = re.sub(r"^(Value error, |(Input|String|Tuple) )", "", problem["msg"])
    given = problem["input"]
    if isinstance(given, dict):
        return f"Bad {name} options: {reason}."
    message = f"Bad value {given!r} for {name}: it {reason}."
    if problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].split("'")[1::2]
        match = nearest(str(given), choices)
        if match:
            message += f" Did you mean {match!r}?"
    return message
