"""Tables of the fields of options and of stored records."""

import json
from collections.abc import Mapping
from typing import Any

from markup import inline, names, table
from source import comments

from fedtail.config.schema import Options, options_of

_TYPES = {"integer": "a whole number", "number": "a number", "array": "a list"}
_BOUNDS = {
    "minimum": "of at least {:,.15g}",
    "exclusiveMinimum": "above {:,.15g}",
    "maximum": "up to {:,.15g}",
    "exclusiveMaximum": "below {:,.15g}",
}


def option_rows(group: type[Options]) -> dict[str, tuple[str, str]]:
    """Return each option's default, and its meaning with the values that it takes."""
    schemas = group.model_json_schema()["properties"]
    rows = {}
    for name in options_of(group):
        field = group.model_fields[name]
        meaning = field.description or _comment(group, name)
        default = "required" if field.is_required() else value(schemas[name].get("default"))
        rows[name] = default, f"{_sentence(inline(meaning))} {_values(schemas[name])}"
    return rows


def option_table(group: type[Options], title: str = "Option") -> str:
    rows = [(f"`{name}`", *cells) for name, cells in option_rows(group).items()]
    return table([title, "Default", "Meaning"], rows)


def key_table(record: type) -> str:
    """Return the keys of a stored record that have a comment, each with its meaning."""
    rows = [(f"`{name}`", inline(meaning)) for name, meaning in comments(record).items()]
    return table(["Key", "Meaning"], rows)


def value(given: object) -> str:
    """Return a value as it would be typed."""
    if given is None or given == []:
        return "unset"
    if isinstance(given, list):
        return names(given)
    return f"`{given if isinstance(given, str) else json.dumps(given)}`"


def _comment(owner: type, name: str) -> str:
    """Return the comment above a field, in the class that declares it."""
    declaring = next(kind for kind in owner.__mro__ if name in kind.__annotations__)
    found = comments(declaring).get(name)
    if found is None:
        raise SystemExit(f"{owner.__name__}.{name} needs a `#:` comment above it, for the docs.")
    return found


def _sentence(text: str) -> str:
    """Return a phrase with a capital and a full stop. A symbol at its start keeps its case."""
    first_word = text.split()[0]
    if first_word.isascii() and first_word.replace("'", "").isalpha():
        text = text[0].upper() + text[1:]
    return text.removesuffix(".") + "."


def _values(schema: Mapping[str, Any]) -> str:
    """Return the values that a JSON schema allows, in words. It is "" for any text or switch."""
    choices = []
    for option in schema.get("anyOf", [schema]):
        if "enum" in option or "const" in option:
            choices += map(value, option.get("enum") or [option["const"]])
        elif option.get("type") in _TYPES:
            choices.append(f"{_TYPES[option['type']]} {_range(option)}".strip())
    if len(choices) > 2:
        choices = [", ".join(choices[:-1]), choices[-1]]
    return f"*Takes {' or '.join(choices)}.*" if choices else ""


def _range(schema: Mapping[str, Any]) -> str:
    """Return a number's bounds in words, such as "from 2 to 100"."""
    if "minimum" in schema and "maximum" in schema:
        return f"from {schema['minimum']:,.15g} to {schema['maximum']:,.15g}"
    return " and ".join(
        words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema
    )
