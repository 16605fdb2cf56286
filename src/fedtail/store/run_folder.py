"""The files of a run folder, and who may write to it.

The same command resumes a run, and makes a deleted or damaged model or fold again. More `--rounds`
extend a simulated run that has a constant rate and built-in parts. A folder with another
configuration, one in use, or one inside the data's folder is refused and left as it is. fedtail
replaces only files that it wrote. In CSV files, text that a spreadsheet would run as a formula gets
a leading apostrophe.

A deployment's run folder has these files too:

- `deployment.json`: what the sites told the server.
- `deployment.log` and `events.jsonl`: what happened, in words and as records.
- `exchanges.csv` and `requests.csv`: each exchange's cost, and who asked for what.
- `data_protection.html`: what was really sent.
- `revoked.json`: any sites that were revoked afterwards.

The folder of `deploy evaluate` has a `summary.json` of another form: the `rows` scored and left
out; the `models`, each with `scores` as in a run's `final`; the `difference` of two models;
`warnings`; and what was `sent`.
"""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

from filelock import FileLock, Timeout

from fedtail import files, migrate
from fedtail.errors import FedtailError, RunStoppedError, listing

#: The options that the run used. `fedtail run config.toml` repeats the run, or resumes it if it is
#: unfinished.
CONFIG = "config.toml"
#: The run's status, scores and settings.
SUMMARY = "summary.json"
#: The model, with its classes and preprocessing.
MODEL = "model.safetensors"
#: The report, as one page. `fedtail report` writes it again.
REPORT = "report.html"
#: A row of scores for each evaluated round and split.
METRICS = "metrics.csv"
#: A row for each site and round: `weight`, `dropped`, `invalid`, `effect`, `exact_effect`,
#: `shapley`, and the columns of the method's parts.
CLIENTS = "clients.csv"
#: Each sample's site, and whether it was for training, validation or testing. `sample` counts from
#: 0 over the samples that were read. A table's patient and id columns follow as they were typed,
#: with `your_` before a name that this file itself uses.
SPLIT = "split.csv"
#: The test samples' predictions and risks, with the same ids and any `fold`. Past 1,000 classes it
#: has only the predicted class's `probability`.
PREDICTIONS = "predictions.csv"
#: The odds ratios of `logistic`, or of the regression that `direct` is compared with.
COEFFICIENTS = "coefficients.csv"
#: The state of the server and all sites, with a checksum.
CHECKPOINT = Path("checkpoint/state.safetensors")
#: The sums that `direct` has received so far, from which it resumes.
JOURNAL = Path("checkpoint/journal")
#: The model card. `fedtail report` writes it again.
CARD = "model_card.md"
#: In a secure or private run: the statement of what was protected.
PRIVACY = "privacy.txt"
#: The histograms from which ROC curves, thresholds and calibration come.
HISTOGRAMS = "score_histograms.npz"
#: After `fedtail explain` on `direct`: what changes without each site.
REFITS = "refits.json"
#: After `fedtail explain` or a deployment: what each class loses when an input is shuffled.
IMPORTANCE = "importance.json"
#: Keyed hashes by which `evaluate` recognises the run's test samples.
TEST_HASHES = "test_hashes.npy"
#: With `--folds`: a run folder for each fold.
FOLDS = "folds"
#: In a fold: its exact counts by subgroup, which the whole run adds up. It is not for sharing.
SUBGROUP_COUNTS = "subgroup_counts.json"
#: Keyed hashes by which `evaluate` recognises the run's training samples.
TRAINING_HASHES = "training_hashes.npy"
#: After `fedtail adapt`: the same for the rows that the model was adapted on.
ADAPTATION_HASHES = "adaptation_hashes.npy"
#: In a simulation: the class offsets that make the shared model each site's own.
SITE_OFFSETS = "site_offsets.json"
#: Which files `fedtail report` wrote, and so may replace.
EXPORTS = ".exports.json"
#: After `fedtail report`: the figures, as PDF and PNG.
FIGURES = "figures"
#: After `fedtail report`: the tables, as Markdown, LaTeX and CSV.
TABLES = "tables"
#: After `fedtail report`: a draft of a paper's methods section.
METHODS = "methods.md"
#: After `fedtail report`: the TRIPOD+AI checklist.
CHECKLIST = "checklist.md"
#: While `deploy local` runs: its sites, with a copy of their rows.
REHEARSAL = "rehearsal"

MANIFEST = "comparison.json"
RESULTS = "results.csv"

RUNNING: Final = "running"
INTERRUPTED: Final = "interrupted"
FINISHED: Final = "finished"
DIVERGED: Final = "diverged"
FAILED: Final = "failed"
# A run of a comparison that has no folder yet.
PENDING: Final = "pending"

_SCRATCH = ".scratch"
_LOCK = ".lock"
_OURS = (
    CONFIG,
    SUMMARY,
    MODEL,
    REPORT,
    METRICS,
    CLIENTS,
    SPLIT,
    PREDICTIONS,
    COEFFICIENTS,
    HISTOGRAMS,
    REFITS,
    IMPORTANCE,
    TRAINING_HASHES,
    TEST_HASHES,
    SITE_OFFSETS,
    SUBGROUP_COUNTS,
    MANIFEST,
    EXPORTS,
    RESULTS,
    CARD,
    PRIVACY,
    _SCRATCH,
)


def read_record(path: Path, needed: Iterable[str]) -> dict[str, Any]:
    """Return one of a folder's JSON files, which must have the `needed` keys."""
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise FedtailError(f"{path} is damaged: {error}.") from None
    if not isinstance(record, dict) or "format" not in record:
        raise FedtailError(f"{path} was not written by fedtail. Choose another folder.")
    migrate.readable(record, path)
    missing = [key for key in needed if key not in record]
    if missing:
        raise FedtailError(f"{path} is damaged: it lacks {listing(missing)}.")
    return record


def check_unused(folder: Path) -> None:
    """Refuse a folder in which a new run or comparison would overwrite something."""
    if folder.exists() and not folder.is_dir():
        raise FedtailError(f"{folder} is a file. Give --out a folder.")
    for record, what in ((SUMMARY, "a single run"), (MANIFEST, "a comparison")):
        if (folder / record).exists():
            raise FedtailError(f"{folder} already holds {what}. Choose another --out.")
    taken = [name for name in (*_OURS, CHECKPOINT.parent) if (folder / name).exists()]
    if (folder / _LOCK).exists() and (folder / _LOCK).stat().st_size:
        taken.append(_LOCK)
    if taken:
        raise FedtailError(
            f"{folder} is not a fedtail folder, and its {listing(taken)} would be overwritten. "
            "Choose another --out."
        )


def check_outside(out: Path, sources: Iterable[object]) -> None:
    """Refuse to write into a folder of data, where the next run would read what was written."""
    if (out / SUMMARY).exists() or (out / MANIFEST).exists():
        return
    for source in sources:
        folder = Path(str(source)).expanduser()
        if source and folder.is_dir() and out.resolve().is_relative_to(folder.resolve()):
            raise FedtailError(
                f"{out} lies in the data's folder, so what is written there would be taken for "
                "data. Choose another --out."
            )


def fold_folders(folder: Path, numbers: Iterable[int]) -> dict[int, Path]:
    """Return the folder of each fold's own run."""
    return {number: folder / FOLDS / f"fold-{number}" for number in numbers}


def model_digest(folder: Path) -> str:
    """Return what tells a folder's model from an earlier one, of which other files may speak."""
    return files.file_digest(folder / MODEL)[:32]


def tidy(folder: Path) -> None:
    """Delete the half-written files that a killed command left in a folder."""
    files.remove_partials(folder, _OURS)
    files.remove_partials(folder / CHECKPOINT.parent, [CHECKPOINT.name])


def lacks_report(folder: Path, finished: bool) -> bool:
    """Return whether a run's report is yet to be written. Only a finished run has a model card."""
    return not (folder / REPORT).exists() or (finished and not (folder / CARD).exists())


def is_locked(folder: Path) -> bool:
    """Return whether some process holds the folder."""
    if not (folder / _LOCK).exists():
        return False
    try:
        with FileLock(folder / _LOCK, timeout=0, mode=0o600):
            return False
    except Timeout:
        return True


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Hold a folder against other processes, and give a scratch folder inside it.

    Scratch files can be large, and the system's temporary folder may be in memory. The lock goes
    with the process, however that ends.
    """
    lock = FileLock(folder / _LOCK, timeout=0, mode=0o600)
    try:
        files.make_folder(folder)
        if (folder / SUMMARY).exists() or (folder / MANIFEST).exists():
            files.close_to_others(folder)
        lock.acquire()
    except Timeout:
        raise FedtailError(
            f"Another process is using {folder}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise FedtailError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --out."
        ) from None
    try:
        tidy(folder)
        yield folder / _SCRATCH
    except OSError as error:
        if error.errno is None or isinstance(error, FileNotFoundError):
            raise
        raise RunStoppedError(
            f"Could not write to {folder}: {error.strerror}. Once that is put right, the same "
            "command resumes from the last checkpoint."
        ) from None
    finally:
        if (folder / SUMMARY).exists() or (folder / MANIFEST).exists():
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
        lock.release()
