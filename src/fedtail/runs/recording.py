"""What a run's folder records: which run it holds, and its summary from start to end."""

import math
import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedtail import files
from fedtail.agreement.patients import sample_size_of
from fedtail.config.options import (
    config_text,
    differing,
    option_in,
    short_name,
    without_data_folders,
)
from fedtail.config.schema import Config
from fedtail.direct.private import PrivateDirect
from fedtail.errors import DivergedError, FedtailError, RunStoppedError, listing, without_folders
from fedtail.events import Monitor, Notice, NoticeKind
from fedtail.methods import registry
from fedtail.methods.method import Method
from fedtail.migrate import FORMAT
from fedtail.privacy.statement import PrivacyRecord, privacy_record
from fedtail.runs.setup import Setup
from fedtail.runs.spec import RunSpec
from fedtail.runs.used_options import used_options
from fedtail.store import model_file, run_folder
from fedtail.store.study import add_study, read_study
from fedtail.store.summary import DataDescription, Summary, read_summary, write_summary
from fedtail.sums.noise import COUNT_SHARE, budget_of

#: The options in which a run may differ from one that it extends.
_LENGTH = ("training.rounds", "scoring.window")


@dataclass(frozen=True)
class RunIdentity:
    """What decides whether a folder holds this run."""

    config: Config
    method: Method
    data: DataDescription
    #: A hash of each part and model that is not fedtail's own.
    code: Mapping[str, str]

    @property
    def options(self) -> dict[str, Any]:
        return used_options(self.config, self.method)


def ended_before(folder: Path, identity: RunIdentity) -> Summary | None:
    """Return this run's summary, if it has ended in that folder. Another run there is refused.

    A shorter run that this one would pass through goes on from its checkpoint. A run that has ended
    takes any new words on its study.
    """
    if not (folder / run_folder.SUMMARY).is_file():
        run_folder.check_unused(folder)
        return None
    stored = read_summary(folder)
    extends = _extends(stored, identity)
    differences = _differences(stored, identity, _LENGTH if extends else ())
    if differences:
        raise FedtailError(
            f"{folder} holds a run with another configuration: {'; '.join(differences[:4])}. "
            "Choose another --out, or delete that folder."
        )
    if extends or not model_file.is_done(folder, stored["status"]):
        return None
    add_study(folder, identity.config.study)
    return stored


def is_unfinished_run_of(spec: RunSpec, folder: Path) -> bool:
    """Return whether a folder holds a run that was stopped, with this spec's options and data."""
    try:
        stored = read_summary(folder)
    except FedtailError:
        return False
    there = without_data_folders(stored["config"])
    here = without_data_folders(used_options(spec.config, spec.method))
    return (
        stored["status"] in (run_folder.RUNNING, run_folder.INTERRUPTED)
        and there["data.split_file"] == here["data.split_file"]
        and stored["data"]["fingerprint"] == spec.dataset.fingerprint
        and stored["code"] == spec.fingerprints
        and not differing(there, here)
    )


def _extends(stored: Summary, identity: RunIdentity) -> bool:
    """Return whether this run has more rounds than the stored one, and the same ones until then.

    That takes a constant rate, and no outside part, since one may go by the number of rounds.
    """
    config = identity.config
    return (
        config.training.rounds > option_in(stored["config"], "training.rounds")
        and config.training.lr_schedule == "constant"
        and set(config.parts) <= set(registry.BUILT_IN)
        and stored["status"] != run_folder.DIVERGED
        and stored["runtime"] != "flower"
    )


def _differences(stored: Summary, identity: RunIdentity, excused: Collection[str]) -> list[str]:
    there, here = stored["config"], identity.options
    differences = []
    if stored["data"]["fingerprint"] != identity.data["fingerprint"]:
        differences.append("the data is not the same")
    for key in differing(there, here):
        if key not in excused:
            differences.append(
                f"{short_name(key)} is {there.get(key)!r} there and {here[key]!r} here"
            )
    if differences:
        return differences
    if stored["data"]["split"] != identity.data["split"]:
        return ["the split is not the same"]
    if stored["code"] != identity.code:
        return [f"the code of {listing(identity.code)} has changed"]
    return []


def new_summary(
    typed: str, identity: RunIdentity, setup: Setup, runtime: str, device: str | None
) -> Summary:
    """Return the summary of a run that is about to start."""
    method, target = setup.method, setup.schema.target
    versions = {package: version(package) for package in ("fedtail", "torch", "numpy")}
    summary: Summary = {
        "format": FORMAT,
        "status": run_folder.RUNNING,
        "error": None,
        "method": typed,
        "parts": list(method.parts),
        "slots": {name: part.slot for name, part in method.parts.items()},
        "personal": not setup.has_global_model,
        "personal_models": setup.has_personal_models,
        "trains_in_rounds": method.trains_in_rounds,
        "seed": setup.config.seed,
        "classes": list(target.classes),
        "resumed_from": None,
        "bytes": None,
        "samples_trained": None,
        "seconds": None,
        "class_mix": None,
        "states_risks": True,
        "decision_mix": None,
        "final": None,
        "settled": None,
        "best": None,
        "validation": None,
        "confusion": None,
        "warnings": [],
        "partial_totals": [],
        "versions": {"python": platform.python_version(), **versions},
        "data": identity.data,
        "code": dict(identity.code),
        "disclosures": method.disclosures,
        "sent": {},
        "exchanges": None,
        "config": without_data_folders(identity.options),
        "partition": setup.census.describe(),
        "runtime": runtime,
        "device": device,
    }
    if target.multi_label:
        summary["multi_label"] = True
    agreed = setup.agreement
    if agreed.patients is not None:
        summary["patients"] = agreed.patients
    size = sample_size_of(agreed.form, agreed.preprocessing, setup.census, setup.config)
    if size is not None:
        summary["sample_size"] = size
    privacy = _privacy_record(setup, simulated=runtime != "flower")
    if privacy is not None:
        summary["privacy"] = privacy
    return summary


def _privacy_record(setup: Setup, simulated: bool) -> PrivacyRecord | None:
    """Return what a run's summary says of its privacy, if it has any."""
    config, method, schema = setup.config, setup.method, setup.schema
    if not (method.secure or method.private):
        return None
    sites = len(schema.order)
    budget = budget_of(config.privacy, sites) if method.private else None
    record = privacy_record(config, budget, sites, list(method.using("report")), simulated)
    if isinstance(setup.learner, PrivateDirect):
        shares = {"count": COUNT_SHARE, "sum": setup.learner.class_sum_share, "hits": 1.0}
        record["noise"] = {key: schema.noise / math.sqrt(share) for key, share in shares.items()}
        record["features"] = schema.inputs.width
    return record


def stored_notices(summary: Summary) -> list[Notice]:
    """Return what a run said of its data and warned of, for whoever asks for it again."""
    warnings = (f"Warning: {text}" for text in summary["warnings"])
    return [Notice(text) for text in (*summary["data"]["notices"], *warnings)]


def state_privacy(summary: Summary, monitor: Monitor) -> None:
    """Show what a secure or private run promises."""
    if "privacy" in summary:
        monitor(Notice("\n".join(summary["privacy"]["statement"]), NoticeKind.ROUTINE))


@contextmanager
def recorded(folder: Path, summary: Summary, identity: RunIdentity) -> Iterator[None]:
    """Save `summary` before the block and after it. Divergence is recorded and not raised."""
    if (folder / run_folder.SUMMARY).exists():
        # What describes an earlier attempt must not outlive a kill of this one.
        for name in (run_folder.REPORT, run_folder.CARD):
            (folder / name).unlink(missing_ok=True)
    options = identity.options
    for name, words in read_study(folder):
        options[f"study.{name}"] = options.get(f"study.{name}") or words
    write_summary(folder, summary)
    try:
        files.write(folder / run_folder.CONFIG, config_text(options))
        if "privacy" in summary:
            statement = summary["privacy"]["statement"]
            files.write(folder / run_folder.PRIVACY, "\n\n".join(statement) + "\n")
        yield
    except DivergedError as error:
        summary["status"] = run_folder.DIVERGED
        summary["error"] = str(error)
    except BaseException as error:
        can_resume = isinstance(error, KeyboardInterrupt | OSError | RunStoppedError)
        summary["status"] = run_folder.INTERRUPTED if can_resume else run_folder.FAILED
        summary["error"] = without_folders(str(error)) or None
        with suppress(OSError):
            write_summary(folder, summary)
        raise
    summary["ended"] = date.today().isoformat()
    write_summary(folder, summary)
