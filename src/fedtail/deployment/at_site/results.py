"""What a site keeps of a finished run: the model, its own report, and the record of what left.

| At the site | Contents |
|---|---|
| `out/approvals.csv` | Who approved which plan |
| `out/requests.csv` | Each request, the account that ran the server, and the outcome |
| `out/sent.csv` | Every item that left |
| `out/deployment.log` | What happened, with any error that could quote a cell |
| `out/data_protection.html` | The approved plan in words |
| `out/ledger.json`, `out/session` | The ε spent; a secure run's present key and last replies |
| `key`, `identity` | The private keys, which only their owner can read |

Each run has a folder in `out`, with its plan and state, `split.csv`, `predictions.csv` with the
site's ids, keyed hashes of its rows, and any `site_offsets.json`. Once the run has ended, that
folder also has the models, `report.html`, and `data_protection.html` with what was really sent.

The cache holds a decoded copy of the site's samples, from a run's start until that run ends or the
next begins.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.agreement.patients import Patients
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.mends import FORMS
from fedtail.config.schema import Data
from fedtail.data.targets import Target
from fedtail.deployment import records
from fedtail.deployment.pages.data_protection import Sent, record_document, write_page
from fedtail.deployment.pages.site_report import SHARED_MODEL, OwnPredictions, site_document
from fedtail.deployment.plan import Plan
from fedtail.deployment.wire import Close
from fedtail.evaluation.predictions import SentModel, predict
from fedtail.report.document import Section
from fedtail.report.formats.html import page_without_figures
from fedtail.report.tables.patient_tables import patient_tables
from fedtail.spreadsheet import read_csv
from fedtail.store import model_file, run_folder
from fedtail.store.model_file import ModelMetadata, OwnOffsets
from fedtail.store.predictions import HeldOutAnswers, held_out_text
from fedtail.store.site_offsets import read_offsets
from fedtail.sums.site import Site

#: The exact values behind `predictions.csv`, with each sample's patient.
_PREDICTIONS = "predictions.npz"


def save_predictions(folder: Path, site: Site, model: SentModel) -> None:
    """Write the final model's answers for the site's test samples, if it has any."""
    if not site.sizes.get("test"):
        return
    tested, target = predict(model, [site])[site.name]["test"], site.schema.target
    samples = site.holdings.samples
    labels = samples.labels[tested.rows]
    answers = HeldOutAnswers.of(target, tested.rows, tested.answers, tested.probabilities)
    text = held_out_text(answers, [site.name] * len(tested.rows), labels, target, samples.carried)
    files.write(folder / run_folder.PREDICTIONS, text)
    groups = None if samples.groups is None else samples.groups[tested.rows]
    predictions = OwnPredictions(labels, tested.answers, tested.probabilities, groups)
    predictions.save(folder / _PREDICTIONS)


def save_results(
    folder: Path, options: SiteOptions, plan: Plan | None, close: Close, patients: Patients | None
) -> None:
    """Write the model that came with the end of a run, and the site's pages."""
    assert close.metadata is not None
    site, shared = options.name, ModelMetadata.model_validate_json(close.metadata)
    metadata = _for_this_site(shared, options, folder)
    if metadata != shared:
        model_file.save(folder / SHARED_MODEL, shared, close.tensors, close.personal)
    model_file.save(folder / run_folder.MODEL, metadata, close.tensors, close.personal)
    scored_in = [folder.with_name(run) for run in close.folds] or [folder]
    report = site_document(
        site, metadata, _predictions_in(scored_in, site, metadata.target), bool(close.folds)
    )
    if patients is not None:
        described = Section("Patients", patient_tables(patients, bool(close.folds)))
        report = replace(report, sections=[*report.sections, described])
    files.write(folder / run_folder.REPORT, page_without_figures(report))
    if plan is not None:
        sent = _sent_in(folder.parent, site, [folder.name, *close.folds])
        write_page(folder, record_document(plan, sent, metadata.input_columns))
    records.log(
        folder.parent, f"The run has ended. Its model and this site's report are in {folder}."
    )


def _for_this_site(shared: ModelMetadata, options: SiteOptions, folder: Path) -> ModelMetadata:
    """Return the shared model with any offsets of the site, and any corrections in its file."""
    changes: dict[str, object] = {}
    offsets = read_offsets(folder, options.name)
    if offsets is not None:
        changes["own_offsets"] = OwnOffsets(site=options.name, change=offsets)
    corrected = [name for name in FORMS if getattr(options, name)]
    if corrected:
        as_read_here = options.data_options(Data(source="", **shared.reading))
        changes["reading"] = shared.reading | as_read_here.model_dump(include=set(corrected))
    return shared.model_copy(update=changes)


def save_evaluation_record(folder: Path, site: str, plan: Plan) -> None:
    """Write the page of what left the site in an evaluation that has ended."""
    write_page(folder, record_document(plan, _sent_in(folder.parent, site, [folder.name]), None))


def _predictions_in(folders: Sequence[Path], site: str, target: Target) -> OwnPredictions | None:
    """Return the predictions in these runs' folders, each also with that run's offsets."""
    found = []
    for path in (folder / _PREDICTIONS for folder in folders):
        if path.exists():
            tested = OwnPredictions.read(path)
            change = read_offsets(path.parent, site)
            if change is not None:
                own_risks = target.retargeted(tested.risks, np.exp(change.offsets))
                tested = replace(tested, own_risks=own_risks)
            found.append(tested)
    return OwnPredictions.joined(found) if found else None


def _sent_in(out: Path, site: str, runs: Sequence[str]) -> Sent:
    """Return what the site's own logs say of these runs. Its name left before any run had one."""
    sent = [row for row in read_csv(out / records.SENT) if row["run"] in (*runs, "")]
    items = dict.fromkeys(row["item"] for row in sent if row["item"] != records.ERROR)
    return Sent(site, records.today(), list(items), *records.traffic([out], runs))
