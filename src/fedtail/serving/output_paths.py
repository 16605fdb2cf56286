"""Where predictions and exports may be written: never over what fedtail did not write."""

import csv
import re
from pathlib import Path

from fedtail.errors import FedtailError
from fedtail.serving.onnx.export import is_own_export
from fedtail.store.run_folder import PREDICTIONS, SUMMARY

#: The columns that `predict` writes after `prediction`.
_OWN_COLUMN = re.compile(r"candidates|p_.*|reasons_for|reason_\d+|warning")


def check_export_path(path: Path) -> None:
    """Refuse a path that an export must not be written to, and make its folder."""
    _check_ending(path, ".onnx")
    if _holds_something(path) and not is_own_export(path):
        raise _taken(path)
    path.parent.mkdir(parents=True, exist_ok=True)


def check_predictions_path(path: Path, source: str) -> None:
    """Refuse a path that must not take the predictions for `source`, and make its folder."""
    _check_ending(path, ".csv")
    if path.name == PREDICTIONS and (path.parent / SUMMARY).exists():
        raise FedtailError(f"{path} belongs to the run in that folder. Choose another --out.")
    if _holds_something(path):
        is_the_input = Path(source).exists() and path.samefile(source)
        if is_the_input or not _holds_only_predictions(path):
            raise _taken(path)
    path.parent.mkdir(parents=True, exist_ok=True)


def _holds_only_predictions(path: Path) -> bool:
    """Return whether a file's columns end as `predict` ends them, with none added by the user."""
    with path.open(encoding="utf-8", errors="replace", newline="") as stream:
        header = next(csv.reader([stream.readline()]), [])
    if "prediction" not in header:
        return False
    after = header[header.index("prediction") + 1 :]
    return bool(after) and all(map(_OWN_COLUMN.fullmatch, after))


def _check_ending(path: Path, suffix: str) -> None:
    if path.is_dir() or path.suffix.lower() not in (suffix, ""):
        raise FedtailError(f"--out takes a file that ends in {suffix}, and got {path}.")


def _holds_something(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _taken(path: Path) -> FedtailError:
    return FedtailError(f"{path} exists and holds something else. Choose another --out.")
