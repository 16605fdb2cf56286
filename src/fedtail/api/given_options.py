"""A command's options, with the file of `--class-names` read into them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtail.config import layers
from fedtail.config.class_names import as_option
from fedtail.config.declared import is_inline
from fedtail.config.layers import CLASS_NAMES, GivenOptions
from fedtail.data.read.class_names import read_descriptions


def read_options(
    file: str | Path | None, options: Mapping[str, Any], usual_data: str | None = None
) -> GivenOptions:
    """Return the preset, the config file and the keywords, merged so that later ones win."""
    if isinstance(options.get("class_names"), Mapping):
        options = {**options, "class_names": as_option(read_descriptions(options["class_names"]))}
    given = layers.read_options(file, options, usual_data)
    if CLASS_NAMES not in given.grid:
        return given
    described = {CLASS_NAMES: [_inline(str(value)) for value in given.grid[CLASS_NAMES]]}
    if CLASS_NAMES in given.overrides:
        given = replace(given, overrides=given.overrides | described)
    return replace(given, grid=given.grid | described)


def _inline(given: str) -> str:
    """Return the descriptions as a configuration holds them, given those or their file's path."""
    return given if is_inline(given) else as_option(read_descriptions(given))
