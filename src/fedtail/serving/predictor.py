"""A saved model, ready to predict."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedtail import files
from fedtail.config.options import to_grid
from fedtail.config.schema import NOTATION, Data
from fedtail.config.spelling import in_python
from fedtail.config.validation import validated
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.data.subgroups import check_subgroups
from fedtail.data.targets import Target
from fedtail.errors import FedtailError, FedtailWarning, listing, unknown
from fedtail.events import Monitor, Notice, NoticeKind, full_texts, silent, texts
from fedtail.report.tables.table import Table
from fedtail.serving.adapting import adapt, adapted_paths, save_adapted
from fedtail.serving.contributions import Explainer
from fedtail.serving.described_only import with_described_only
from fedtail.serving.evaluation import evaluation, scored_rows, with_groups_for_intervals
from fedtail.serving.local_rules import meaning_of
from fedtail.serving.onnx.export import to_onnx
from fedtail.serving.operating_aims import Aim, ByClass, aims_of
from fedtail.serving.output_paths import check_export_path
from fedtail.serving.output_rule import Outputs
from fedtail.serving.reasons import AskedReasons, contribution_frame, reason_columns
from fedtail.serving.served_model import ServedModel
from fedtail.serving.unusual_rows import row_warnings, unseen_categories
from fedtail.store import model_file
from fedtail.store.run_folder import ADAPTATION_HASHES, TEST_HASHES, TRAINING_HASHES
from fedtail.store.sample_hashes import count_known, write_adapted_hashes

if TYPE_CHECKING:
    import pandas as pd

#: The options that new data may be read with.
_READING = {*model_file.READING, *NOTATION, "group_column", "subgroups"}
#: What a notice begins with if Python also warns of it.
WARNING = "Warning: "
_GRAVE = (NoticeKind.SKIPPED_FILES, NoticeKind.DOUBTFUL_CELLS)


class Predictor:
    """A trained model with its class names and preprocessing. `fedtail.load` makes one.

    Its methods take data as `fedtail.run` does: a path, a DataFrame whose columns are matched by
    name, an array, or a list of images or of their paths. Keywords say how to read it, such as
    `set={"data.decimal": ","}`.
    """

    def __init__(
        self,
        served: ServedModel,
        folder: Path | None = None,
        promises: Sequence[str] = (),
        notices: Sequence[Notice] = (),
    ) -> None:
        self._notices = notices
        self._promises = promises
        self._folder = folder
        self._served = served
        self._metadata = served.metadata

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `predict_proba`'s columns."""
        return list(self._metadata.classes)

    @property
    def described_only(self) -> list[str]:
        """The classes that had no training sample, and are predicted from their descriptions."""
        return list(self._metadata.described_only)

    @property
    def multi_label(self) -> bool:
        """Whether a sample may have any number of the classes, each with its own probability."""
        return self._metadata.multi_label

    @property
    def class_mix(self) -> dict[str, float]:
        """The class shares at which the probabilities are risks: by default, those of training."""
        return dict(zip(self.classes, self._served.rule.output_mix.tolist(), strict=True))

    @property
    def notices(self) -> list[str]:
        """What the probabilities and predictions mean, and what `class_mix` does to the recalls."""
        return full_texts(self._notices)

    @property
    def promises(self) -> list[str]:
        """What each operating point and `coverage` promise, cost and assume, in words."""
        return list(self._promises)

    def predict(self, inputs: Any, **options: Any) -> Array:
        """Return a class's name for each sample: the method's decision, or a threshold's.

        It need not be the class of highest risk, since most methods favour rare classes.

        Names are always text, also where the labels were numbers. `FedtailClassifier` returns
        labels in their own type.

        With several labels a sample, it is a row of 0 and 1 in the order of `classes` instead.
        """
        answers = self._outputs(inputs, options).answers.numpy()
        if self.multi_label:
            return answers
        return np.array(self._served.target.names(answers), object)

    def predict_proba(self, inputs: Any, **options: Any) -> Array:
        """Return a row of risks for each sample, with a column for each of `classes`.

        It warns of unseen categories, and of rows that are mostly empty or far out of range.
        """
        return self._outputs(inputs, options).probabilities.numpy()

    def predict_candidates(self, inputs: Any, **options: Any) -> list[list[str]]:
        """Return each sample's conformal set for `coverage`, from the most probable class on."""
        candidates = _candidate_names(self._served, self._outputs(inputs, options))
        if candidates is None:
            raise FedtailError("Candidates need a promise. Load the model with coverage=0.9.")
        return candidates

    def contributions(self, rows: Any, class_name: Any = None, **options: Any) -> "pd.DataFrame":
        """Return what each of a table's columns adds to each row's log-odds of a class.

        With the last column, `baseline`, a row adds up to the log-odds of `predict_proba`'s risk.
        They are Shapley values against the columns' usual values, and describe the model and not
        causes. Of two classes, the rarer is explained unless the other is named. An input that is
        itself called `baseline` becomes `baseline (input)`.
        """
        explainer = self._explainer
        frame = contribution_frame(explainer, self._new_rows(rows, options), class_name)
        index = getattr(rows, "index", None)
        if hasattr(rows, "columns") and index is not None and len(index) == len(frame):
            frame.index = index
        return frame

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Return scores on labelled data: a run's `final` fields, and confusion counts by site.

        `label` and `client_column` are the training data's, unless they are given. The intervals
        allow for repeated patients and copies, or for the groups of a `group_column`. `subgroup`
        adds counts by a column.
        """
        dataset, labels = self._labelled(data, options)
        outputs, rule = self._served.outputs(dataset), self._served.rule
        return evaluation(
            dataset, labels, outputs, self._metadata, rule, self._data_options(options)
        )

    def adapt(
        self,
        data: Any,
        *,
        out: str | Path | None = None,
        threshold: ByClass | None = None,
        sensitivity: ByClass | None = None,
        specificity: ByClass | None = None,
        **options: Any,
    ) -> "Predictor":
        """Return a new model whose risks are recalibrated on one site's labelled rows.

        The rows must be that site's patients as they come, and new to this model. Each class gets
        an offset, and with 50 cases or more the risks also get a slope. The new model's `notices`
        say what changed. `out` saves it with a card, in a new folder or a `.safetensors` file.

        `threshold`, `sensitivity` and `specificity` are as in `fedtail.load`. They are chosen on
        these rows, and the new model keeps them. It keeps none of this model's.
        """
        aims = aims_of(self._served.target, threshold, sensitivity, specificity)
        model, _ = adapt_model(self, data, out, aims, options)
        for text in model.notices:
            if text.startswith(WARNING):
                warnings.warn(in_python(text.removeprefix(WARNING)), FedtailWarning, stacklevel=2)
        return model

    def export(self, path: str | Path) -> None:
        """Write an ONNX file that gives `predict`'s answers on raw rows, with some test rows."""
        out = Path(path).expanduser()
        check_export_path(out)
        statements = {"notices": texts(self._notices), "promises": self.promises}
        files.write(out, to_onnx(self._served, self._data_options({}), statements), shared=True)

    def __repr__(self) -> str:
        metadata = self._metadata
        name = metadata.method
        if metadata.model is not None and metadata.has_network_backbone:
            name = metadata.model.name
        return f"<fedtail model: {name} for {listing(self.classes, 6)}>"

    def _outputs(self, inputs: Any, options: Mapping[str, Any]) -> Outputs:
        return self._served.outputs(self._new_rows(inputs, options, stacklevel=4))

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._served)

    def _new_rows(self, inputs: Any, options: Mapping[str, Any], stacklevel: int = 3) -> Dataset:
        """Return new samples, and warn the caller of any that are doubtful."""
        dataset = self._read(inputs, options, labelled=False)
        grave = [notice.in_full for notice in dataset.notices if notice.kind in _GRAVE]
        for text in (*grave, *full_texts(self._doubts(dataset)[1])):
            warnings.warn(in_python(text), FedtailWarning, stacklevel=stacklevel)
        return dataset

    def _labelled(
        self, data: Any, options: Mapping[str, Any], to_fit: bool = False
    ) -> tuple[Dataset, Array]:
        """Return the `scored_rows` of labelled data with notices, and their labels."""
        dataset = self._read(data, options, labelled=True)
        rows, labels, notices = scored_rows(
            dataset, self._metadata, self._data_options(options), to_fit
        )
        dataset = replace(
            dataset if len(rows) == len(dataset.labels) else dataset.with_inputs_of(rows),
            owners=None if dataset.owners is None else dataset.owners[rows],
            groups=None if dataset.groups is None else dataset.groups[rows],
            subgroups={column: values[rows] for column, values in dataset.subgroups.items()},
        )
        _, doubts = self._doubts(dataset)
        added = [*map(Notice, notices), *doubts, *map(Notice, self._overlap(dataset))]
        return replace(dataset, notices=[*dataset.notices, *added]), labels

    def _data_options(self, options: Mapping[str, Any]) -> Data:
        """Return how the training data was read, as far as `options` do not say otherwise."""
        stored = {"source": "", **self._metadata.reading}
        return validated(Data, stored | _reading_options(options), "data")

    def _read(
        self,
        data: Any,
        options: Mapping[str, Any],
        labelled: bool,
        carry: Sequence[str] = (),
        keeps_typed: bool = False,
    ) -> Dataset:
        """Return new data in the form that the model takes."""
        data_options = self._data_options(options)
        known_group = self._metadata.group_column
        reading = Reading(
            data_options,
            self._served.form,
            labelled,
            carry,
            keeps_typed=keeps_typed,
            cached=False,
            known_group=known_group,
            all_dicom_settings=self._metadata.all_dicom_settings,
        )
        dataset = sources.read(data, reading)
        if not labelled:
            return dataset
        check_subgroups(dataset.subgroups, data_options)
        client_column = _reading_options(options).get("client_column")
        if client_column and dataset.owners is None:
            raise FedtailError(f"The data has no client column {client_column!r}.")
        if data_options.named_group and dataset.groups is None:
            raise FedtailError(f"The data has no group column {data_options.named_group!r}.")
        return with_groups_for_intervals(dataset, data_options, known_group)

    def _doubts(self, dataset: Dataset) -> tuple[list[str], list[Notice]]:
        """Return each row's warning or "", and notices of what is unlike the training data."""
        fitted = self._metadata.preprocessing
        by_row, notices = row_warnings(fitted, dataset)
        return by_row, [*unseen_categories(fitted, dataset), *map(Notice, notices)]

    def _overlap(self, dataset: Dataset) -> list[str]:
        """Return warnings if the run's folder shows that these samples have shaped the model."""
        if self._folder is None:
            return []
        uses = {TRAINING_HASHES: "the model was trained on"}
        if self._metadata.adaptation is not None:
            uses[ADAPTATION_HASHES] = "the model was adapted on"
        elif self._served.rule.has_chosen_thresholds:
            uses[TEST_HASHES] = "chose the thresholds"
        elif self._served.rule.calibration is not None:
            uses[TEST_HASHES] = "calibrated the risks"
        known = {use: count_known(self._folder / name, dataset) for name, use in uses.items()}
        return [
            f"Warning: {count:,} of these {len(dataset.inputs):,} samples equal ones that {use}, "
            "which flatters the scores."
            for use, count in known.items()
            if count
        ]


def _reading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a method's keywords as options of `Data`."""
    given = {}
    for key, values in to_grid(options).items():
        name = key.removeprefix("data.")
        if name not in _READING:
            raise unknown("option for reading data", name, sorted(_READING))
        given[name] = values[-1]
    return given


def _candidate_names(served: ServedModel, outputs: Outputs) -> list[list[str]] | None:
    """Return each sample's candidates from the most probable on, if the model gives any."""
    if outputs.candidates is None:
        return None
    ranked = outputs.ranking.argsort(dim=1, descending=True, stable=True)
    chosen = outputs.candidates.gather(1, ranked)
    classes = served.metadata.classes
    rows = zip(ranked.numpy(), chosen.numpy(), strict=True)
    return [[classes[label] for label in labels[kept]] for labels, kept in rows]


@dataclass(frozen=True)
class Predictions:
    """What a model made of a file, for callers inside fedtail."""

    #: The input's columns that go through to the output.
    carried: Mapping[str, Sequence[object]]
    target: Target
    answers: Array
    candidates: list[list[str]] | None
    probabilities: Array
    #: The columns that give each row's reasons, if they are asked for.
    reasons: Mapping[str, Sequence[str]]
    #: Why each prediction is doubtful, or "".
    warnings: list[str]
    notices: list[str]


def input_columns(model: Predictor) -> list[str]:
    """Return the columns that new rows need for a model."""
    return model._served.form.input_names


def adapt_model(
    model: Predictor,
    data: Any,
    out: str | Path | None,
    aims: Sequence[Aim],
    options: Mapping[str, Any],
) -> tuple[Predictor, list[Table]]:
    """Return what `Predictor.adapt` does, with tables of what changed. Warnings are its notices."""
    path = None if out is None else Path(out).expanduser()
    if path is not None:
        adapted_paths(path)
    dataset, labels = model._labelled(data, options, to_fit=True)
    folder = model._folder
    trained_on = 0 if folder is None else count_known(folder / TRAINING_HASHES, dataset)
    adapted = adapt(model._served, dataset, labels, aims, trained_on)
    served = adapted.served
    if path is not None:
        save_adapted(adapted, texts(dataset.notices), path)
        if path.is_dir():
            write_adapted_hashes(path, folder, dataset)
            folder = path
    meaning = meaning_of(served.rule, served.metadata)
    notices = [*dataset.notices, *map(Notice, [*adapted.findings, *meaning])]
    return Predictor(served, folder, adapted.promises, notices), adapted.tables


def predict_file(
    model: Predictor,
    source: str,
    carry: Sequence[str],
    options: Mapping[str, Any],
    asked: AskedReasons | None = None,
    monitor: Monitor = silent,
) -> Predictions:
    """Return a file's probabilities with its carried columns, and notices in place of warnings.

    It is not a method, because every public member of `Predictor` is promised to users.
    """
    reason_titles = [] if asked is None else asked.titles(len(model._explainer.columns))
    dataset = model._read(
        source, options, labelled=False, carry=carry, keeps_typed=asked is not None
    )
    for name in carry:
        if name not in dataset.carried:
            raise FedtailError(f"{source} has no column {name!r} to carry through.")
    outputs = model._served.outputs(dataset, monitor)
    candidates = _candidate_names(model._served, outputs)
    own_columns = ["prediction"] if candidates is None else ["prediction", "candidates"]
    for name in (*own_columns, *reason_titles):
        if name in carry:
            raise FedtailError(f"The output has its own column {name!r}. Rename the input's.")
    by_row, doubts = model._doubts(dataset)
    notices = full_texts(doubts)
    by_row, described = with_described_only(by_row, model._metadata, outputs.answers.numpy())
    notices += described
    if any(by_row):
        notices.append("The column `warning` marks those rows.")
    if candidates is not None:
        referred = sum(len(names) > 1 for names in candidates)
        notices.append(f"To refer: {referred:,} of the {len(candidates):,} samples.")
    reasons: dict[str, list[str]] = {}
    if asked is not None:
        reasons, meaning = reason_columns(model._explainer, dataset, outputs, asked)
        notices.append(meaning)
    answers, probabilities = outputs.answers.numpy(), outputs.probabilities.numpy()
    notices = [*full_texts(dataset.notices), *notices]
    return Predictions(
        dataset.carried,
        model._served.target,
        answers,
        candidates,
        probabilities,
        reasons,
        by_row,
        notices,
    )
