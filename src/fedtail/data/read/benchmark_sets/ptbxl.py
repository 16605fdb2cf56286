"""PTB-XL from its official folder: 100 Hz records, with one diagnosis each or several.

Reading it needs the extra `ecg`. `--label superclasses` gives its five superclasses as several
labels, and `--label statements` its 44 diagnoses. Without `--label`, only the records with exactly
one superclass are kept.
"""

import ast
import csv
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedtail.data.cache import cached
from fedtail.data.dataset import TEST, TRAIN, VALIDATION, Array, Dataset
from fedtail.data.left_out import Reason, added
from fedtail.data.names import encode_all
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError, missing_extra, unknown
from fedtail.events import Notice

_DATABASE = "ptbxl_database.csv"
_STATEMENTS = "scp_statements.csv"
_CLASSES = ("NORM", "MI", "STTC", "CD", "HYP")
_FOLDS = {9: VALIDATION, 10: TEST}
_SHAPE = (1000, 12)
#: What `--label` can be. Without it, a record needs exactly one superclass.
_SUPERCLASSES, _ALL_STATEMENTS = "superclasses", "statements"


def find_ptbxl(folder: Path) -> Path | None:
    """Return the official folder, if it is `folder` or lies directly inside it."""
    found = [*folder.glob(_DATABASE), *sorted(folder.glob(f"*/{_DATABASE}"))]
    return found[0].parent if found else None


def read_ptbxl(folder: Path, reading: Reading) -> Dataset:
    """Return the records with one superclass, or under `--label` all that have a diagnosis.

    Folds 1 to 8 train, 9 validates and 10 tests, as the data's authors recommend.
    """
    client_column, label = reading.options.client_column, reading.options.label
    if reading.form is not None and not reading.form.multi_label:
        label = None
    if label not in (None, _SUPERCLASSES, _ALL_STATEMENTS):
        raise FedtailError(
            f"PTB-XL has no columns for --label to name. Give {_SUPERCLASSES} or "
            f"{_ALL_STATEMENTS} for several labels a record, or leave it out."
        )
    class_of = _diagnoses(folder, by_superclass=label != _ALL_STATEMENTS)
    classes = sorted(class_of) if label == _ALL_STATEMENTS else list(_CLASSES)
    records, diagnoses, left_out = _diagnosed(folder, class_of, client_column, label is not None)
    notices = _notices_of(left_out, len(records), client_column)
    sources = [folder / _DATABASE, folder / _STATEMENTS]
    for record in records:
        for suffix in (".hea", ".dat"):
            sources.append(folder / (record["filename_lr"] + suffix))
            if not sources[-1].is_file():
                raise FedtailError(
                    f"PTB-XL record {record['ecg_id']} lacks its file {sources[-1]}."
                )

    def read() -> Dataset:
        signals = np.empty((len(records), *_SHAPE[::-1]), np.float32)
        for index, record in enumerate(records):
            signals[index] = _signal(folder, record).T
        marks = [[name in found for name in classes] for found in diagnoses]
        labels = np.array(marks, np.int8).reshape(len(records), len(classes))
        if label is None:
            labels = labels.argmax(axis=1)
        sides = np.array([int(record["side"]) for record in records], np.int8)
        owners = None
        sites: list[str] = []
        if client_column:
            # Sites, nurses and patients are whole numbers written as floats.
            owners, sites = encode_all(
                record[client_column].removesuffix(".0") for record in records
            )
        dataset = Dataset("signal", signals, labels, classes, sides, sites, owners)
        return replace(dataset, notices=notices, left_out=left_out)

    return cached(sources, ["ptb-xl", client_column, label], read)


def _rows(path: Path, needed: tuple[str, ...]) -> list[dict[str, str]]:
    """Return the rows of one of PTB-XL's tables, which must have these columns."""
    if not path.is_file():
        raise FedtailError(f"The PTB-XL folder lacks {path}.")
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as stream:
        reader = csv.DictReader(stream, restval="")
        for name in needed:
            if name not in (reader.fieldnames or ()):
                raise FedtailError(f"{path}: {unknown('column', name, reader.fieldnames or ())}")
        return list(reader)


def _diagnoses(folder: Path, by_superclass: bool) -> dict[str, str]:
    """Return the class of each diagnostic statement: its superclass, or else itself."""
    class_of = {}
    for row in _rows(folder / _STATEMENTS, ("diagnostic_class",)):
        code = next(iter(row.values()))
        if row["diagnostic_class"] in _CLASSES:
            class_of[code] = row["diagnostic_class"] if by_superclass else code
    return class_of


def _diagnosed(
    folder: Path, class_of: dict[str, str], client_column: str | None, multi_label: bool
) -> tuple[list[dict[str, str]], list[set[str]], dict[str, int]]:
    """Return the records that can be used, their classes, and the others' number by reason."""
    needed = ("ecg_id", "scp_codes", "strat_fold", "filename_lr", client_column or "ecg_id")
    rows = _rows(folder / _DATABASE, needed)
    left_out: Counter[str] = Counter()
    records = []
    diagnoses = []
    for row in rows:
        try:
            codes = ast.literal_eval(row["scp_codes"]).keys()
            side = _FOLDS.get(int(float(row["strat_fold"])), TRAIN)
        except (ValueError, SyntaxError, AttributeError):
            raise FedtailError(
                f"PTB-XL record {row['ecg_id']} has damaged scp_codes or strat_fold in "
                f"{folder / _DATABASE}."
            ) from None
        # A code counts whatever its likelihood, zero included.
        found = {class_of[code] for code in codes if code in class_of}
        if not found:
            left_out[Reason.NO_LABEL] += 1
        elif len(found) > 1 and not multi_label:
            left_out[Reason.SEVERAL_CLASSES] += 1
        elif client_column and not row[client_column]:
            left_out[Reason.NO_CLIENT] += 1
        else:
            records.append({**row, "side": str(side)})
            diagnoses.append(found)
    return records, diagnoses, added(left_out)


def _notices_of(left_out: dict[str, int], kept: int, client_column: str | None) -> list[Notice]:
    """Return a notice of the records that are left out, if any are."""
    if not left_out:
        return []
    words = {
        Reason.NO_LABEL: "no superclass",
        Reason.SEVERAL_CLASSES: "several superclasses",
        Reason.NO_CLIENT: f"no {client_column}",
    }
    why = ", ".join(f"{left_out[key]:,} with {words[key]}" for key in words if key in left_out)
    text = f"Kept {kept:,} of {kept + sum(left_out.values()):,} PTB-XL records. Left out {why}."
    if Reason.SEVERAL_CLASSES in left_out:
        text += f" --label {_SUPERCLASSES} keeps those with several."
    return [Notice(text)]


def _signal(folder: Path, record: dict[str, str]) -> Array:
    """Return a record's millivolts as (time, lead), checked against its header."""
    try:
        import wfdb
    except ImportError:
        raise missing_extra("Reading PTB-XL", "ecg", "wfdb") from None
    path = folder / record["filename_lr"]
    try:
        signal = wfdb.rdrecord(str(path.absolute()), physical=False)
        if signal.d_signal.shape != _SHAPE:
            raise ValueError(f"it has shape {signal.d_signal.shape} and not {_SHAPE}")
        if ((signal.d_signal.sum(axis=0) - signal.checksum) % 2**16).any():
            raise ValueError("its samples do not match the checksums in its header")
        millivolts: Array = signal.dac()
        if not np.isfinite(millivolts).all():
            raise ValueError("some samples are missing")
    except Exception as error:  # wfdb raises plain Exception, among others.
        raise FedtailError(
            f"PTB-XL record {record['ecg_id']} ({path}) is damaged: {error}. Download it again."
        ) from None
    return millivolts
