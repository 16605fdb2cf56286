"""What a run's folder records: its summary from start to end, and the model that it leaves."""

import platform
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from fedtail import files
from fedtail.config.options import essential, is_part_option, short_name
from fedtail.config.schema import FORMAT, Config
from fedtail.errors import DivergedError, FedtailError, RunStoppedError, listing
from fedtail.methods import registry, release_1
from fedtail.runs.rounds import FinalModel, RoundRunner
from fedtail.runs.start.server_setup import ServerSetup
from fedtail.scoring.class_mix import shares_of
from fedtail.scoring.histograms import ScoreEvidence, confidence_and_accuracy
from fedtail.scoring.intervals import wilson
from fedtail.scoring.scores import areas_under_roc, settled
from fedtail.store import model_file, run_folder, trust
from fedtail.store.evidence_file import read_evidence
from fedtail.store.summary import DataDescription, Summary, read_summary, write_summary
from fedtail.user_code.fingerprints import same_code

#: A smaller gap between a model's confidence and its accuracy draws no warning.
_OVERCONFIDENCE = 0.1
#: The options in which a run may differ from one that it extends.
_LENGTH = ("training.rounds", "scoring.window")


@dataclass(frozen=True)
class RunIdentity:
    """What decides whether a folder holds this run."""

    config: Config
    data: DataDescription
    #: A hash of each part and model that is not fedtail's own.
    code: Mapping[str, str]


def ended_before(folder: Path, identity: RunIdentity) -> Summary | None:
    """Return this run's summary, if it has ended in that folder. Another run there is refused.

    A shorter run that this one would pass through goes on from its checkpoint.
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
    if extends or not run_folder.is_done(folder, stored["status"]):
        return None
    return stored


def _extends(stored: Summary, identity: RunIdentity) -> bool:
    """Return whether this run has more rounds than the stored one, and the same ones until then.

    That takes a constant rate, and no outside part, since one may go by the number of rounds.
    """
    config = identity.config
    return (
        config.training.rounds > stored["config"]["training.rounds"]
        and config.training.lr_schedule == "constant"
        and set(config.parts) <= set(registry.BUILT_IN)
        and stored["status"] != run_folder.DIVERGED
        and stored["runtime"] != "flower"
    )


def _differences(stored: Summary, identity: RunIdentity, excused: Collection[str]) -> list[str]:
    there = release_1.OPTIONS | essential(stored["config"])
    differences = []
    if stored["data"]["fingerprint"] != identity.data["fingerprint"]:
        differences.append("the data is not the same")
    for key, value in essential(identity.config.flat()).items():
        # An option that an earlier release lacked was unset there.
        differs = there[key] != value if key in there else value and not is_part_option(key)
        if differs and key not in excused:
            differences.append(f"{short_name(key)} is {there.get(key)!r} there and {value!r} here")
    if differences:
        return differences
    if stored["data"]["split"] != identity.data["split"]:
        return ["the split is not the same"]
    if not same_code(stored["code"], identity.code):
        return [f"the code of {listing(identity.code)} has changed"]
    return []


def new_summary(
    typed: str, identity: RunIdentity, setup: ServerSetup, runtime: str, device: str | None
) -> Summary:
    """Return the summary of a run that is about to start."""
    job = setup.job
    versions = {package: version(package) for package in ("fedtail", "torch", "numpy")}
    return {
        "format": FORMAT,
        "status": run_folder.RUNNING,
        "error": None,
        "method": typed,
        "parts": list(job.method.parts),
        "slots": {name: part.slot for name, part in job.method.parts.items()},
        "personal": not job.has_global_model,
        "personal_models": job.has_personal_models,
        "trains_in_rounds": job.method.trains_in_rounds,
        "seed": job.seed,
        "classes": list(job.task.classes),
        "resumed_from": None,
        "bytes": None,
        "samples_trained": None,
        "seconds": None,
        "class_mix": None,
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
        "disclosures": job.method.disclosures,
        "config": identity.config.flat(),
        "partition": setup.census.describe(),
        "runtime": runtime,
        "device": device,
    }


@contextmanager
def recorded(folder: Path, summary: Summary, config: Config) -> Iterator[None]:
    """Save `summary` before the block and after it. Divergence is recorded and not raised."""
    if (folder / run_folder.SUMMARY).exists():
        # What describes an earlier attempt must not outlive a kill of this one.
        for name in (run_folder.REPORT, run_folder.CARD):
            (folder / name).unlink(missing_ok=True)
    write_summary(folder, summary)
    try:
        files.write(folder / run_folder.CONFIG, config.to_toml())
        yield
    except DivergedError as error:
        summary["status"] = run_folder.DIVERGED
        summary["error"] = str(error)
    except BaseException as error:
        can_resume = isinstance(error, KeyboardInterrupt | OSError | RunStoppedError)
        summary["status"] = run_folder.INTERRUPTED if can_resume else run_folder.FAILED
        summary["error"] = str(error) or None
        with suppress(OSError):
            write_summary(folder, summary)
        raise
    write_summary(folder, summary)


def conclude(
    folder: Path, summary: Summary, setup: ServerSetup, runner: RoundRunner, model: FinalModel
) -> None:
    """Write the model, and fill in the summary of the finished run."""
    census, progress, state = setup.census, runner.progress, runner.state
    metadata = _metadata(setup, runner)
    model_file.save(folder / run_folder.MODEL, metadata, model.shared, model.personal)
    trust.remember(metadata)

    if setup.job.has_global_model:
        summary["class_mix"] = dict(zip(census.classes, runner.assumed_mix().tolist(), strict=True))
    evidence = read_evidence(folder, summary)
    areas = None
    if evidence is not None:
        areas = areas_under_roc(evidence.histograms, census.classes, census.groups)
        _warn_if_overconfident(evidence, setup, runner)
    tested = progress.window["test"]
    summary["final"] = {**tested[-1], "auc": areas, "own_mix": None}
    summary["settled"] = settled(tested)
    summary["best"] = progress.best
    if "validation" in progress.window:
        validated = progress.window["validation"]
        summary["validation"] = {"final": validated[-1], "settled": settled(validated)}
    summary["confusion"] = progress.confusion
    summary["warnings"] = progress.warnings
    summary["partial_totals"] = progress.partial_totals
    summary["bytes"] = {"up": state.bytes_up, "down": state.bytes_down}
    summary["samples_trained"] = state.samples
    summary["seconds"] = runner.seconds()
    summary["status"] = run_folder.FINISHED


def _warn_if_overconfident(
    evidence: ScoreEvidence, setup: ServerSetup, runner: RoundRunner
) -> None:
    """Warn of a model that is far surer on the test samples than it is right."""
    if evidence.calibration is None:
        return
    stated, right, samples = confidence_and_accuracy(evidence.calibration, runner.training_mix())
    if stated - wilson(min(right, 1.0) * samples, samples)[1] < _OVERCONFIDENCE:
        return
    text = (
        f"On the test samples the model is {stated:.0%} sure of its answers on average, and right "
        f"in {right:.0%}, so its probabilities are not risks."
    )
    if setup.job.method.trains_in_rounds:
        text += (
            " It has probably learned its training samples by heart. Try --method "
            f"{registry.DEFAULT_WITHOUT_ROUNDS}, or fewer --rounds."
        )
    runner.warn(text)


def _metadata(setup: ServerSetup, runner: RoundRunner) -> model_file.ModelMetadata:
    job, config = setup.job, setup.config
    global_mix = None
    if not job.has_personal_models:
        mixes = [runner.assumed_mix()]
    elif job.has_global_model:
        global_mix = runner.assumed_mix().tolist()
        mixes = list(shares_of(setup.census.counts_of(job.order)))
    else:
        mixes = [runner.assumed_mix({name: 1.0}) for name in job.order]
    model_from = next(iter(job.method.using("whole_model")), None)
    return model_file.ModelMetadata(
        classes=job.task.classes,
        clients=tuple(job.order),
        preprocessing=setup.preprocessing,
        model=config.model,
        parts=job.method.options,
        class_mix=[mix.tolist() for mix in mixes],
        global_mix=global_mix,
        training_mix=runner.training_mix().tolist(),
        head_from=next(iter(job.method.choosing_head()), None),
        model_from=model_from,
        input_form=None if model_from is None else job.task.form,
        pretrained=setup.network.pretrained,
        images=setup.form if setup.network.frozen else None,
        reading=config.data.model_dump(include=model_file.READING, exclude_defaults=True)
        | {"rules": config.data.rules},
    )
