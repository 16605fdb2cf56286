"""`comparison.json`: which runs a comparison has, and how it may grow.

It lists each run's `label`, `method`, `seed`, `settings` and `path`. The comparison's folder also
has a run folder for each under `runs/`, its own `report.html`, and `results.csv`, with a row of
settled scores for each run.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedtail import files
from fedtail.config.options import (
    differing,
    essential,
    is_about_rounds,
    is_part_option,
    option_in,
    section_of,
    short_name,
)
from fedtail.errors import FedtailError, listing
from fedtail.migrate import FORMAT
from fedtail.store import run_folder

_WINDOW = "scoring.window"


class Entry(BaseModel, frozen=True):
    """One run of a comparison."""

    label: str
    method: str
    seed: int
    #: The options that it uses, apart from the seed. `option_in` reads any option from them.
    settings: dict[str, Any]
    data: str
    code: dict[str, str]
    #: Its folder, relative to the comparison's.
    path: str
    #: Why it could not start, if it never got a folder.
    error: str | None = None

    @property
    def variant(self) -> str:
        """What the runs of one table row share: all but the seed."""
        return self.path.rpartition("/")[0]


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    select: bool = False
    #: The least common multiple of the methods' periods.
    cycle: int = 1
    #: The first entry's method is the baseline.
    runs: tuple[Entry, ...] = ()

    def save(self, folder: Path) -> None:
        files.write_json(folder / run_folder.MANIFEST, self.model_dump(mode="json"))


def read_manifest(folder: Path) -> Manifest:
    """Return the manifest in a comparison's folder."""
    path = folder / run_folder.MANIFEST
    try:
        return Manifest.model_validate(run_folder.read_record(path, ["runs"]))
    except ValidationError as error:
        raise FedtailError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None


def earlier_comparison(folder: Path) -> Manifest:
    """Return the comparison in a folder, or an empty one if the folder is free. Writes nothing."""
    if (folder / run_folder.MANIFEST).is_file():
        return read_manifest(folder)
    run_folder.check_unused(folder)
    return Manifest()


def stored_as(entry: Entry, earlier: Manifest) -> Entry:
    """Return an entry with the folder and settings that the comparison has for such a run.

    A folder's name can change from one version of fedtail to the next, and its run must not be
    done twice. An entry for a new kind of run stays as it is.
    """
    alike = [
        stored
        for stored in earlier.runs
        if (stored.label, stored.data, stored.code) == (entry.label, entry.data, entry.code)
        and not differing(stored.settings, entry.settings)
    ]
    if not alike or any(stored.variant == entry.variant for stored in earlier.runs):
        return entry
    path = f"{alike[0].variant}/seed-{entry.seed}"
    return entry.model_copy(update={"path": path, "settings": alike[0].settings})


def grown(
    earlier: Manifest, entries: Sequence[Entry], folder: Path
) -> tuple[list[Entry], list[str]]:
    """Return the entries asked for, then the earlier ones that still compare, and notices.

    A comparison grows by seeds, methods and grid values. It is refused if some option shares no
    value with the earlier runs, since that is another experiment.
    """
    if not earlier.runs:
        return list(entries), []
    _check_same_experiment(earlier, entries, folder)
    paths = {entry.path for entry in entries}
    windows = _values(filter(_has_rounds, entries), _WINDOW)
    current = {name: code for entry in entries for name, code in entry.code.items()}
    rest = [entry for entry in earlier.runs if entry.path not in paths]
    kept = [
        entry
        for entry in rest
        if (option_in(entry.settings, _WINDOW) in windows or not (windows and _has_rounds(entry)))
        and all(current.get(name, code) == code for name, code in entry.code.items())
    ]
    notices = []
    if kept:
        notices.append(f"The table also has {len(kept)} earlier runs from {folder}.")
    if len(kept) < len(rest):
        notices.append(
            f"{len(rest) - len(kept)} earlier runs stay on disk but leave the table, because their "
            "code or the settled window has changed."
        )
    return [*entries, *kept], notices


def _has_rounds(entry: Entry) -> bool:
    """Return whether a run has several rounds, so that the settled window matters to it."""
    return bool(option_in(entry.settings, "training.rounds") > 1)


def _check_same_experiment(earlier: Manifest, entries: Sequence[Entry], folder: Path) -> None:
    """Refuse entries whose data, or one of whose options, has no value in the earlier runs."""
    if not {entry.data for entry in entries} & {entry.data for entry in earlier.runs}:
        raise FedtailError(f"{folder} holds a comparison on other data. Choose another --out.")
    labels = {entry.label for entry in entries} & {entry.label for entry in earlier.runs}
    for key in essential({key: None for entry in entries for key in entry.settings}):
        if key in ("method", _WINDOW) or is_part_option(key):
            continue
        if is_scenario(key) or key == "scoring.eval_every":
            there = _values(earlier.runs, key)
            here = _values(entries, key)
        elif labels:
            # Methods may have training settings of their own, so those compare label by label.
            there = _values((entry for entry in earlier.runs if entry.label in labels), key)
            here = _values((entry for entry in entries if entry.label in labels), key)
        else:
            continue
        if there and here and not any(value in there for value in here):
            raise FedtailError(
                f"{folder} holds a comparison with another configuration: {short_name(key)} is "
                f"{listing(there)} there and {listing(here)} here. Choose another --out, or give "
                "both values to compare them."
            )


def is_scenario(key: str) -> bool:
    """Return whether an option describes the problem, and not a way to solve it."""
    return section_of(key) in ("data", "partition") and key != "data.tail"


def varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the options that take several values among the runs that have them."""
    keys = dict.fromkeys(key for run in settings for key in run)
    ignored = ("method", "running.workers", "running.device", "scoring.tail_level", _WINDOW)
    return [
        key
        for key in keys
        if key not in ignored and len({repr(run[key]) for run in settings if key in run}) > 1
    ]


def _values(entries: Iterable[Entry], key: str) -> list[Any]:
    """Return the distinct values of an option, among the runs that could use it.

    They are told apart by `repr`, as some are lists.
    """
    needs_a_network = is_about_rounds(key) or section_of(key) == "model"
    values = [
        option_in(entry.settings, key)
        for entry in entries
        if key in entry.settings or not needs_a_network
    ]
    return list({repr(value): value for value in values}.values())
