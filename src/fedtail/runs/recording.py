"""`summary.json`: written when a run starts, and again however it ends."""

import platform
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.config.options import essential, is_part_option, short_name
from fedtail.config.schema import FORMAT, Config
from fedtail.data.split.census import Census
from fedtail.errors import DivergedError, FedtailError, RunStoppedError, listing
from fedtail.methods.method import Method
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.store import run_folder
from fedtail.store.summary import read_summary


def header(
    typed: str,
    config: Config,
    method: Method,
    code: Mapping[str, str],
    census: Census,
    data: Mapping[str, Any],
) -> dict[str, Any]:
    """The summary of a run that has not finished."""
    packages = ("fedtail", "torch", "numpy")
    return {
        "format": FORMAT,
        "status": run_folder.RUNNING,
        "error": None,
        "method": typed,
        "parts": list(method.parts),
        "personal": bool(method.keeping(HEAD_WEIGHT)),
        "seed": config.seed,
        "classes": list(census.classes),
        **dict.fromkeys(("resumed_from", "bytes", "samples_trained", "seconds", "class_mix")),
        **dict.fromkeys(("final", "settled", "best", "validation", "confusion")),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in packages},
        "data": dict(data),
        "code": dict(code),
        "disclosures": method.disclosures,
        "config": config.flat(),
        "partition": census.describe(),
    }


def done_before(folder: Path, summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """This run's summary, if it has ended in that folder. Another run there is refused."""
    earlier = earlier_run(folder, summary)
    return (
        earlier
        if earlier and earlier["status"] in (run_folder.FINISHED, run_folder.DIVERGED)
        else None
    )


@contextmanager
def recorded(folder: Path, summary: dict[str, Any], config: Config) -> Iterator[None]:
    """Save `summary` before the block and after it. Divergence is recorded and not raised."""
    files.write_json(folder / run_folder.SUMMARY, summary)
    try:
        files.write(folder / run_folder.CONFIG, config.to_toml())
        yield
    except DivergedError as error:
        summary |= {"status": run_folder.DIVERGED, "error": str(error)}
    except BaseException as error:
        stopped = isinstance(error, KeyboardInterrupt | OSError | RunStoppedError)
        status = run_folder.INTERRUPTED if stopped else run_folder.FAILED
        summary |= {"status": status, "error": str(error) or None}
        with suppress(OSError):
            files.write_json(folder / run_folder.SUMMARY, summary)
        raise
    files.write_json(folder / run_folder.SUMMARY, summary)


def earlier_run(folder: Path, header: Mapping[str, Any]) -> dict[str, Any] | None:
    """The summary of this same run in the folder, or None if it is free. Writes nothing."""
    if not (folder / run_folder.SUMMARY).is_file():
        run_folder.check_unused(folder)
        return None
    stored = read_summary(folder)
    there, here = essential(stored["config"]), essential(header["config"])
    changes = [
        f"{short_name(key)} is {there.get(key)!r} there and {value!r} here"
        for key, value in here.items()
        if (there[key] != value if key in there else value and not is_part_option(key))
    ]
    if stored["data"]["fingerprint"] != header["data"]["fingerprint"]:
        changes.insert(0, "the data is not the same")
    elif not changes and stored["data"]["split"] != header["data"]["split"]:
        changes.append("the split is not the same")
    if not changes and stored["code"] != header["code"]:
        changes.append(f"the code of {listing(header['code'])} has changed")
    if changes:
        raise FedtailError(
            f"{folder} holds a run with another configuration: {'; '.join(changes[:4])}. "
            "Choose another --out, or delete that folder."
        )
    return stored
