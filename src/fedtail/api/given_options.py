"""A command's options, with the file of `--class-names` read into them."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedtail.config import layers
from fedtail.config.class_names import as_option
from fedtail.config.declared import is_inline
from fedtail.config.layers import CLASS_NAMES, GivenOptions
from fedtail.config.options import Grid
from fedtail.data.read.class_names import read_descriptions


def read_options(
    file: str | Path | None, options: Mapping[str, Any], usual_data: str | None = None
) -> GivenOptions:
    """Return the preset, the config file and the keywords, merged so that later ones win."""
    if isinstance(options.get("class_names"), Mapping):
        options = {**options, "class_names": as_option(read_descriptions(options["class_names"]))}
    given = layers.read_options(file, options, usual_data)
    return replace(given, grid=_described(given.grid), overrides=_described(given.overrides))


def _described(grid: Grid) -> Grid:
    """Return the grid with the classes' descriptions in place of their file."""
    if CLASS_NAMES not in grid:
        return grid
    texts = [str(value) for value in grid[CLASS_NAMES]]
    inline = [text if is_inline(text) else as_option(read_descriptions(text)) for text in texts]
    return grid | {CLASS_NAMES: inline}
