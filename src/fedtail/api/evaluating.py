"""`fedtail deploy evaluate` at a deployment's server."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedtail import files
from fedtail.api import deploy
from fedtail.api.site_keys import signing_keys
from fedtail.config.deployment_options import Address, ServerOptions
from fedtail.config.options import is_placeholder
from fedtail.config.privacy_limits import check_no_mend_for_one_site
from fedtail.config.schema import NOTATION, Config, Data
from fedtail.data import names
from fedtail.deployment.agreement import key_roster
from fedtail.deployment.connected_sites import Link
from fedtail.deployment.delivery import without_personal_models
from fedtail.deployment.evaluating.models import model_path, options_for
from fedtail.deployment.evaluating.server import Evaluated, evaluation_plan, serve_evaluation
from fedtail.deployment.history import remember_run
from fedtail.deployment.hosting import scaffold
from fedtail.deployment.hosting.environment import require_flower
from fedtail.deployment.hosting.vetting import CONFIG
from fedtail.deployment.pages.data_protection import planned_document, write_page
from fedtail.deployment.pages.evaluation_report import confusions_of, evaluation_document
from fedtail.deployment.plan import Plan
from fedtail.deployment.terms import SITES
from fedtail.errors import FedtailError, listing
from fedtail.events import Monitor, Notice
from fedtail.report.document import Item
from fedtail.report.formats.terminal import ProgressBar
from fedtail.store import model_file, run_folder
from fedtail.store.model_file import ModelMetadata

if TYPE_CHECKING:
    from fedtail.deployment.hosting.mailboxes import Mailboxes

_USUAL_NAME = "evaluation"
#: The deployment's options that say how its sites' files are read. The rest are for training.
_READING = {*model_file.READING, *NOTATION, "group_column", "text", "text_model"}


@dataclass(frozen=True)
class Staged:
    """An evaluation whose folder has its models and its plan."""

    deployment: Path
    folder: Path
    options: ServerOptions
    plan: Plan
    #: What the report calls each model.
    names: Sequence[str]


def evaluate(
    models: Sequence[Path],
    deployment: Path,
    out: Path | None,
    listen: str | None,
    no_secure: bool,
    timeout: str | None,
) -> Evaluated:
    """Write the plan, and score the models once every site has approved it."""
    require_flower()
    if not deployment.is_dir():
        raise FedtailError(
            f"There is no deployment in {deployment}. Name its --folder, make one with fedtail "
            "deploy init, or rehearse on this machine with --data."
        )
    staged = stage(models, deployment, out, no_secure, timeout)
    address, _ = scaffold.read_server(deployment)
    at = Address.of(listen) if listen else address.to_listen_on()
    with ProgressBar() as monitor:
        roster = staged.folder / scaffold.ROSTER_FILE
        monitor(Notice(f"The plan is {staged.plan.digest}."))
        monitor(Notice(f"Send every site {roster}, to approve with fedtail deploy pin."))
        with opened_server(staged, at, monitor) as link:
            return carry_out(staged, link, monitor)


def stage(
    models: Sequence[Path],
    deployment: Path,
    out: Path | None = None,
    no_secure: bool = False,
    timeout: str | None = None,
) -> Staged:
    """Refuse what cannot be evaluated, and write the plan with copies of the models."""
    app = scaffold.App.read(deployment)
    changes = {"wait_for_all": True} | ({} if timeout is None else {"timeout": timeout})
    options = deploy.server_options({**dict(app.options), **changes})
    described = checked_models(models)
    config = _config(deployment, described[0], no_secure)
    with deploy.explaining_masks():
        for metadata in described:
            reading = options_for(metadata, config.data)
            check_no_mend_for_one_site(config.model_copy(update={"data": reading}))
    if config.privacy.secure:
        key_roster(options)
    folder = unused_folder(out, deployment)
    with run_folder.locked(folder):
        model_path(folder, 1).unlink(missing_ok=True)
        for position, path in enumerate(models):
            _copy_model(path, model_path(folder, position))
        plan = evaluation_plan(config, folder, len(models))
        plan = plan.with_sites(options.sites, signing_keys(app))
        files.write(folder / scaffold.ROSTER_FILE, plan.text, shared=True)
        write_page(folder, planned_document(plan))
    options = options.model_copy(update={"plan": plan.text})
    return Staged(deployment, folder, options, plan, [_name_of(path) for path in models])


def carry_out(staged: Staged, link: Link, monitor: Monitor | None = None) -> Evaluated:
    """Ask the sites, and write the summary and the report."""
    remember_run(staged.deployment, staged.folder, staged.options.sites)
    evaluated = serve_evaluation(staged.options, link, staged.folder, staged.names, monitor)
    _write_report(evaluated)
    return evaluated


def opened_server(
    staged: Staged, at: Address, monitor: Monitor
) -> "AbstractContextManager[Mailboxes]":
    """Return the context in which the deployment's port is open to its admitted sites."""
    from fedtail.deployment.hosting.coordinator import open_server

    return open_server(staged.deployment, scaffold.App.read(staged.deployment), at, monitor)


def checked_models(models: Sequence[Path]) -> list[ModelMetadata]:
    """Return the models' metadata, unless sites could not open them or they cannot be compared."""
    described = []
    for path in models:
        metadata, tensors = model_file.load(path)
        if model_file.split_personal(tensors)[1] and metadata.global_mix is None:
            raise FedtailError(
                f"{path} has a model for each site, and none for all. Each site can score its own "
                "with fedtail evaluate."
            )
        if metadata.model is not None and is_placeholder(metadata.model.name):
            raise FedtailError(
                f"The network of {path} was given from Python, so sites cannot build it. Train it "
                "with --model MODULE:FUNCTION."
            )
        described.append(metadata)
    first, last = described[0], described[-1]
    same_classes = sorted(names.positions(last.classes, first.classes)) == [
        *range(len(first.classes))
    ]
    if not same_classes or first.multi_label != last.multi_label:
        raise FedtailError(
            f"One model predicts {listing(first.classes)}, and the other {listing(last.classes)}, "
            "so their scores cannot be compared. Evaluate each by itself."
        )
    return described


def _config(deployment: Path, metadata: ModelMetadata, no_secure: bool) -> Config:
    """Return the deployment's options, less those that only say how to split rows for training."""
    config, _ = deploy.spec_in(deployment / scaffold.APP / CONFIG).configured()
    if config.privacy.epsilon is not None:
        raise FedtailError(
            "An evaluation sends exact sums, which this deployment's --epsilon rules out. Each "
            "site can score a model by itself, with fedtail evaluate."
        )
    reading = config.data.model_dump(include=_READING)
    reading["label"] = config.data.label or metadata.reading.get("label")
    config = config.model_copy(update={"data": Data(source=SITES, **reading)})
    return config.changed("privacy", secure=False) if no_secure else config


def unused_folder(out: Path | None, parent: Path) -> Path:
    """Return `out` unless it holds results, or else the first usual folder that holds none."""
    numbered = (f"{_USUAL_NAME}-{number}" for number in itertools.count(2))
    folders = (parent / name for name in itertools.chain([_USUAL_NAME], numbered))
    folder = out or next(each for each in folders if not (each / run_folder.SUMMARY).exists())
    if (folder / run_folder.SUMMARY).exists() or (folder / scaffold.APP).exists():
        raise FedtailError(f"{folder} already holds results or a deployment. Choose another --out.")
    run_folder.check_unused(folder)
    return folder


def file_of(model: Path) -> Path:
    """Return the file of a model that is given by that, or by its run's folder."""
    path = model.expanduser()
    return path / run_folder.MODEL if path.is_dir() else path


def _name_of(model: Path) -> str:
    """Return the name of a model's folder, or of its file if that has one of its own."""
    path = file_of(model).resolve()
    return path.parent.name if path.name == run_folder.MODEL else path.stem


def _copy_model(model: Path, copy: Path) -> None:
    """Copy a model's file. All sites get the copy, so it has no site's own model or offsets."""
    metadata, tensors = model_file.load(model)
    shared, personal = model_file.split_personal(tensors)
    if personal:
        model_file.save(copy, without_personal_models(metadata), shared, {})
    elif metadata.own_offsets is not None:
        model_file.save(copy, metadata.model_copy(update={"own_offsets": None}), shared, {})
    else:
        files.write(copy, file_of(model).read_bytes())


def _write_report(evaluated: Evaluated) -> None:
    # matplotlib is slow to import, and a mistake in the options should not have to wait for it.
    from fedtail.report.figures.calibration import calibration
    from fedtail.report.figures.decision_curve import decision_curve
    from fedtail.report.figures.drawn_classes import DrawnClasses
    from fedtail.report.formats.page import write_document

    summary = evaluated.summary
    figures: list[list[Item]] = []
    for model, evidence in zip(summary["models"], evaluated.evidence, strict=True):
        figures.append([])
        if evidence is not None:
            drawn = DrawnClasses.of(evidence, confusions_of(summary, model), for_paper=True)
            figures[-1] += [partial(draw, drawn) for draw in (calibration, decision_curve)]
    write_document(evaluated.folder, evaluation_document(summary, figures))
