"""A site's part in an evaluation: reading its rows for the models, and keeping their answers.

- Rows are read with each model's own columns, corrections and scaling, after the deployment's label
  and corrections. A site that lacks a column, or whose `columns` list lacks it, stops the run and
  names it. A model's group column is not used at a site whose `columns` list lacks it.
- The site leaves out the rows that it trained on, with those patients' other rows. There is a
  warning if the model lists the site and no row is recognised, as after training under an earlier
  release.
- Rows of a class that the model lacks are left out and counted. A class that no site has gets no
  score.
- A model's file holds no code. The site loads a network, part or encoder that the model names only
  if its own `code` list has that name.
- A site with a `min_count` leaves out smaller classes. There is then no overall AUROC and no
  calibration.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedtail import files
from fedtail.config.deployment_options import SiteOptions
from fedtail.config.privacy_limits import check_no_mend_for_one_site
from fedtail.config.schema import Config
from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.data.join import at_site
from fedtail.data.patients.grouping import each_alone
from fedtail.data.patients.rare_text import patients_by_class
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.data.read.tables.reader import MissingColumnsError
from fedtail.deployment.at_site.conditions import check_agreed
from fedtail.deployment.at_site.site_data import read_groups
from fedtail.deployment.evaluating.models import model_path, options_for, planned_model
from fedtail.deployment.evaluating.summary import RowCounts
from fedtail.deployment.evaluating.trained_rows import runs_behind, trained_rows
from fedtail.deployment.pages.evaluation_report import site_evaluation_document
from fedtail.deployment.pages.site_report import OwnPredictions
from fedtail.deployment.plan import Plan
from fedtail.deployment.records import log
from fedtail.errors import RefusalError, listing
from fedtail.report.formats.html import page_without_figures
from fedtail.serving.evaluation import scored_rows, with_groups_for_intervals
from fedtail.serving.opening import load
from fedtail.serving.served_model import ServedModel
from fedtail.serving.unusual_rows import row_warnings, unseen_categories
from fedtail.store import model_file, run_folder
from fedtail.store.model_file import ModelMetadata
from fedtail.sums.raw_data import RawData

_OWN_GROUPS = "each-alone.npy"
#: A hash of the terms under which the stored answers were made.
_TERMS = "answers.digest"


@dataclass(frozen=True)
class _Read:
    """A site's rows as one model reads them, with its answers for all."""

    metadata: ModelMetadata
    dataset: Dataset
    #: Whether the model knows each row's class.
    has_class: Array
    #: The labels of those rows, as the model numbers its classes.
    labels: Array
    answers: Array
    risks: Array


class SiteRows(RawData):
    """A site's present rows. They are read once, and later requests use the stored answers."""

    def __init__(self, site: SiteOptions, config: Config, plan: Plan, folder: Path) -> None:
        self._site = site
        self._config = config
        self._plan = plan
        self._folder = folder
        self._logged: set[str] = set()

    def score(self, contents: Sequence[bytes]) -> RowCounts:
        """Store the answers of the models in these files, and write the site's own report."""
        if len(contents) != len(self._plan.models):
            raise RefusalError("it was not sent the models of the plan")
        files.make_folder(self._folder.parent)
        files.make_folder(self._folder)
        (self._folder / _TERMS).unlink(missing_ok=True)
        reads = [self._read(self._opened(at, content)) for at, content in enumerate(contents)]
        first = reads[0]
        if any(len(read.has_class) != len(first.has_class) for read in reads):
            raise RefusalError("the two models read different rows of its data")
        was_trained, cannot_tell = self._trained(reads)
        is_scored = self._reaching_the_minimum(first.dataset, first.has_class & ~was_trained)
        predictions = [_predictions_of(read, is_scored, first) for read in reads]
        for position, own in enumerate(predictions):
            own.save(self._predictions_path(position))
        with files.replacing(self._folder / _OWN_GROUPS) as stream:
            np.save(stream, each_alone(first.dataset)[is_scored])
        files.write(self._folder / _TERMS, self._terms)

        is_unusual, has_new_categories = self._doubts(reads)
        counts = RowCounts(
            trained=int((first.has_class & was_trained).sum()),
            of_other_classes=int((~first.has_class).sum()),
            unusual=int((is_unusual & is_scored).sum()),
            sites_with_rows=int(is_scored.any()),
            sites_with_groups=int(first.dataset.groups is not None),
            sites_with_new_categories=int(has_new_categories),
            sites_that_cannot_tell=int(cannot_tell),
        )
        report = site_evaluation_document(self._site.name, first.metadata, predictions, counts)
        files.write(self._folder / run_folder.REPORT, page_without_figures(report))
        self._log(f"{report.finding} This site's report is in {self._folder}.")
        return counts

    def metadata(self) -> ModelMetadata:
        """Return that of the first model, in whose order of classes all answers are stored."""
        return model_file.load(model_path(self._folder, 0))[0]

    def predictions(self, position: int) -> OwnPredictions:
        """Return what one of the models said of the scored rows."""
        path, terms = self._predictions_path(position), self._folder / _TERMS
        if not (path.exists() and terms.exists()):
            raise RefusalError("it has no saved state for this run")
        if terms.read_text() != self._terms:
            raise RefusalError("its file has changed since it scored its rows")
        return OwnPredictions.read(path)

    def each_alone(self) -> Array:
        """Return a group of its own for each scored row, for bundles that another site needs."""
        groups: Array = np.load(self._folder / _OWN_GROUPS)
        return groups

    @property
    def _terms(self) -> str:
        """A hash of the site's file, which has the approved plan, its columns and its minimum."""
        return files.digest(self._site.model_dump(mode="json"))

    def _predictions_path(self, position: int) -> Path:
        return self._folder / f"predictions-{position + 1}.npz"

    def _opened(self, position: int, content: bytes) -> ServedModel:
        """Return a model, if it is the approved one and needs no code that is not listed."""
        planned, path = self._plan.models[position], model_path(self._folder, position)
        if hashlib.sha256(content).hexdigest() != planned.digest:
            raise RefusalError("the model does not have the hash in the plan that it approved")
        files.write(path, content)
        if planned_model(path) != planned:
            raise RefusalError("the model is not as the plan describes it")
        unlisted = [name for name in planned.code if name not in self._site.code]
        if unlisted:
            raise RefusalError(f"its `code` list does not have {listing(unlisted)}")
        return load(path, trust_code=True)._served

    def _read(self, model: ServedModel) -> _Read:
        metadata, dataset = model.metadata, self._dataset(model)
        for notice in dataset.notices:
            self._log(notice.text, notice.with_cells)
        if max(names.positions(dataset.classes, metadata.classes)) < 0:
            raise RefusalError("none of its classes is one of the model's")
        rows, labels, notices = scored_rows(
            dataset, metadata, options_for(metadata, self._config.data)
        )
        for text in notices:
            self._log(text)
        has_class = np.isin(np.arange(len(dataset.labels)), rows)
        outputs = model.outputs(dataset)
        answers, risks = outputs.answers.numpy(), outputs.risks.numpy()
        return _Read(metadata, dataset, has_class, labels, answers, risks)

    def _dataset(self, model: ServedModel) -> Dataset:
        """Return all the site's rows in a model's form, if the site's file allows that reading."""
        site, metadata = self._site, model.metadata
        shared = options_for(metadata, self._config.data)
        check_agreed(site, shared, model.form)
        check_no_mend_for_one_site(self._config.model_copy(update={"data": shared}))
        options, group_column = site.data_options(shared), self._allowed_group(metadata)
        reading = Reading(
            options,
            model.form,
            cached=False,
            site=None if site.shares_data else site.name,
            known_group=group_column,
            all_dicom_settings=metadata.all_dicom_settings,
        )
        try:
            dataset = sources.with_test_data(sources.read(site.data, reading), reading, {})
        except MissingColumnsError as error:
            self._log(f"Error: {error}")
            raise RefusalError(f"its data lacks the model's {listing(error.columns)}") from None
        if site.shares_data:
            dataset = _own_part(dataset, site.name)
        if site.groups is not None:
            dataset = replace(dataset, groups=read_groups(site.groups, len(dataset.labels)))
        dataset = replace(at_site(dataset, site.name), sides=None)
        return with_groups_for_intervals(dataset, options, group_column)

    def _allowed_group(self, metadata: ModelMetadata) -> str | None:
        """Return the column that grouped a model's training rows, if the site lets a run use it."""
        site, column = self._site, metadata.group_column
        if column is None or site.columns is None:
            return column
        if names.Finder(filter(None, [*site.columns, site.group_column]))(column):
            return column
        self._log(
            f"A model's rows were grouped by {column!r}, which this site's `columns` list lacks. "
            "So the site looks for its patients' ids itself."
        )
        return None

    def _trained(self, reads: Sequence[_Read]) -> tuple[Array, bool]:
        """Return which rows trained some model, and whether the site may have overlooked any."""
        was_trained, cannot_tell = np.zeros(len(reads[0].has_class), bool), False
        for read in reads:
            runs = runs_behind(read.metadata, Path(self._site.out))
            recognised = trained_rows(runs, read.dataset)
            took_part = self._site.name in read.metadata.clients
            cannot_tell |= took_part and not recognised.any()
            was_trained |= recognised
        return was_trained, cannot_tell

    def _reaching_the_minimum(self, dataset: Dataset, is_scored: Array) -> Array:
        """Return the rows to score, less those of classes below the site's `min_count`."""
        if self._site.min_count is None:
            return is_scored
        patients = patients_by_class(dataset, np.flatnonzero(is_scored))
        reaching: Array = is_scored & (patients >= self._site.min_count)[dataset.labels]
        return reaching

    def _doubts(self, reads: Sequence[_Read]) -> tuple[Array, bool]:
        """Return which rows are unlike a model's training data, and whether any category is new."""
        is_unusual, has_new_categories = np.zeros(len(reads[0].has_class), bool), False
        for read in reads:
            by_row, notices = row_warnings(read.metadata.preprocessing, read.dataset)
            is_unusual |= np.array(by_row) != ""
            for text in notices:
                self._log(text)
            for notice in unseen_categories(read.metadata.preprocessing, read.dataset):
                self._log(notice.text, notice.with_cells)
                has_new_categories = True
        return is_unusual, has_new_categories

    def _log(self, text: str, with_cells: str = "") -> None:
        """Log a line, unless the other model has given rise to the same one."""
        if text + with_cells not in self._logged:
            self._logged.add(text + with_cells)
            log(Path(self._site.out), text, with_cells)


def _predictions_of(read: _Read, is_scored: Array, first: _Read) -> OwnPredictions:
    """Return a model's answers for the scored rows, with the classes in the first model's order."""
    target = first.metadata.target
    positions = np.array(names.positions(read.metadata.classes, target.classes))
    groups = first.dataset.groups
    return OwnPredictions(
        first.labels[is_scored[first.has_class]],
        target.renumbered(read.answers[is_scored], positions),
        read.risks[is_scored][:, positions.argsort()],
        None if groups is None else groups[is_scored],
    )


def _own_part(dataset: Dataset, site: str) -> Dataset:
    """Return one site's rows of a rehearsal's data."""
    assert dataset.owners is not None
    rows = np.flatnonzero(dataset.owners == list(dataset.sites).index(site))
    return replace(
        dataset.with_inputs_of(rows),
        labels=dataset.labels[rows],
        groups=None if dataset.groups is None else dataset.groups[rows],
        identifiers={name: ids[rows] for name, ids in dataset.identifiers.items()},
    )
