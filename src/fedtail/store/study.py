"""The `[study]` table of a run's `config.toml`, which may be added or changed after training."""

import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedtail import files
from fedtail.config.schema import Study
from fedtail.config.validation import validated
from fedtail.errors import FedtailError
from fedtail.store import run_folder


def read_study(folder: Path) -> Study:
    """Return what a run's config file says of its study."""
    path = folder / run_folder.CONFIG
    table = _options_in(path).get("study", {})
    try:
        if not isinstance(table, dict):
            raise FedtailError(
                'Write [study] on a line, and under it a line such as outcome = "…".'
            )
        return validated(Study, table, "study")
    except FedtailError as error:
        raise FedtailError(f"In {path}: {error}") from None


def add_study(folder: Path, given: Study) -> None:
    """Put the given words into a run's config file. If they are new, its card is out of date."""
    words = given.model_dump(exclude_none=True)
    if not words:
        return
    stored = read_study(folder).model_dump(exclude_none=True)
    if stored | words != stored:
        path = folder / run_folder.CONFIG
        files.write(path, tomli_w.dumps(_options_in(path) | {"study": stored | words}))
        (folder / run_folder.CARD).unlink(missing_ok=True)


def _options_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise FedtailError(f"{path} is not a TOML file in UTF-8: {error}.") from None
