"""`fedtail.load`: a saved model, ready to predict."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.config.options import to_grid
from fedtail.config.schema import NOTATION, Data, validated
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError, listing, unknown
from fedtail.events import Notice, NoticeKind, texts
from fedtail.methods.views import Tensors
from fedtail.scoring.class_mix import CLIENT, given_mix, log_shift, shares_of
from fedtail.scoring.decisions import MOST_PROBABLE
from fedtail.serving.evaluation import evaluation, scored_rows
from fedtail.serving.onnx_export import to_onnx
from fedtail.serving.output_paths import check_export_path
from fedtail.serving.served_model import ServedModel, rebuild
from fedtail.serving.unusual_rows import row_warnings, unseen_categories
from fedtail.store import model_file, trust
from fedtail.store.model_file import PERSONAL, ModelMetadata
from fedtail.store.summary import read_summary
from fedtail.store.training_hashes import count_trained_on

#: The options that new data may be read with.
_READING = {*model_file.READING, *NOTATION}
_GRAVE = (NoticeKind.SKIPPED_FILES, NoticeKind.DOUBTFUL_CELLS)


class Predictor:
    """A trained model with its class names and preprocessing. `fedtail.load` makes one.

    Its methods take data as `fedtail.run` does: a path, a DataFrame whose columns are matched by
    name, an array, or a list of images or of their paths. Keywords say how to read it, such as
    `set={"data.decimal": ","}`.
    """

    def __init__(self, served: ServedModel, mix: Array, folder: Path | None = None) -> None:
        self._folder = folder
        self._served = served
        self._metadata = served.metadata
        self._mix = mix

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `predict_proba`'s columns."""
        return list(self._metadata.classes)

    @property
    def class_mix(self) -> dict[str, float]:
        """The class shares that the probabilities assume. They are risks only at these shares."""
        return dict(zip(self.classes, self._mix.tolist(), strict=True))

    def predict(self, inputs: Any, **options: Any) -> Array:
        """Return the most probable class's name for each sample."""
        answers = MOST_PROBABLE(self.predict_proba(inputs, **options))
        return np.array(self._served.target.names(answers), object)

    def predict_proba(self, inputs: Any, **options: Any) -> Array:
        """Return a row of class probabilities for each sample, in order.

        It warns of unseen categories, and of rows that are mostly empty or far out of range.
        """
        dataset = self._read(inputs, options, labelled=False)
        grave = [notice.text for notice in dataset.notices if notice.kind in _GRAVE]
        for text in (*grave, *self._doubts(dataset)[1]):
            warnings.warn(text, stacklevel=2)
        return self._served.probabilities(dataset)

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Return scores on labelled data: a run's `final` fields, and confusion counts by site.

        `label` and `client_column` are the training data's, unless they are given.
        """
        dataset = self._read(data, options, labelled=True)
        rows, labels, notices = scored_rows(dataset, self._metadata)
        dataset = replace(
            dataset,
            inputs=dataset.inputs if len(rows) == len(dataset.labels) else dataset.inputs[rows],
            owners=None if dataset.owners is None else dataset.owners[rows],
        )
        added = map(Notice, [*notices, *self._doubts(dataset)[1], *self._overlap(dataset)])
        dataset = replace(dataset, notices=[*dataset.notices, *added])
        probabilities = self._served.probabilities(dataset)
        return evaluation(dataset, labels, probabilities, self._metadata, self.class_mix)

    def export(self, path: str | Path) -> None:
        """Write an ONNX file that holds the preprocessing, the class mix and the class names."""
        out = Path(path).expanduser()
        check_export_path(out)
        files.write(out, to_onnx(self._served, self.class_mix))

    def __repr__(self) -> str:
        name = self._metadata.model_from or self._metadata.model.name
        return f"<fedtail model: {name} for {listing(self.classes, 6)}>"

    def _read(
        self, data: Any, options: Mapping[str, Any], labelled: bool, carry: Sequence[str] = ()
    ) -> Dataset:
        """Return the data, read as the training data was unless `options` say otherwise."""
        given = {key.removeprefix("data."): values[-1] for key, values in to_grid(options).items()}
        for name in given:
            if name not in _READING:
                raise unknown("option for reading data", name, sorted(_READING))
        # Release 1 did not store its rules.
        stored = {"source": "", "rules": 1, **self._metadata.reading}
        data_options = validated(Data, stored | given, "data")
        reading = Reading(data_options, self._served.form, labelled, carry, cached=False)
        dataset = sources.read(data, reading)
        if labelled and given.get("client_column") and dataset.owners is None:
            raise FedtailError(f"The data has no client column {given['client_column']!r}.")
        return dataset

    def _doubts(self, dataset: Dataset) -> tuple[list[str], list[str]]:
        """Return each row's warning or "", and notices of what is unlike the training data."""
        fitted = self._metadata.preprocessing
        by_row, notices = row_warnings(fitted, dataset)
        return by_row, [*unseen_categories(fitted, dataset), *notices]

    def _overlap(self, dataset: Dataset) -> list[str]:
        """Return a warning if the run's folder shows that it trained on some of these samples."""
        known = 0 if self._folder is None else count_trained_on(self._folder, dataset)
        if not known:
            return []
        return [
            f"Warning: {known:,} of these {len(dataset.inputs):,} samples equal ones that the "
            "model was trained on, which flatters the scores."
        ]


@dataclass(frozen=True)
class Predictions:
    """What a model made of a file, for callers inside fedtail."""

    #: The input's columns that go through to the output.
    carried: Mapping[str, Sequence[object]]
    probabilities: Array
    #: Why each prediction is doubtful, or "".
    warnings: list[str]
    notices: list[str]


def predict_file(
    model: Predictor, source: str, carry: Sequence[str], options: Mapping[str, Any]
) -> Predictions:
    """Return a file's probabilities with its carried columns, and notices in place of warnings.

    It is not a method, because every public member of `Predictor` is promised to users.
    """
    dataset = model._read(source, options, labelled=False, carry=carry)
    for name in carry:
        if name not in dataset.carried:
            raise FedtailError(f"{source} has no column {name!r} to carry through.")
    if "prediction" in carry:
        raise FedtailError("The output has its own column 'prediction'. Rename the input's.")
    probabilities = model._served.probabilities(dataset)
    by_row, notices = model._doubts(dataset)
    if any(by_row):
        notices.append("The column `warning` marks those rows.")
    return Predictions(dataset.carried, probabilities, by_row, [*texts(dataset.notices), *notices])


def load(
    model: str | os.PathLike[str],
    *,
    client: str | None = None,
    class_mix: str | Mapping[str, float] | None = None,
    network: Any = None,
    trust_code: bool = False,
) -> Predictor:
    """Open a run's result or folder, or its `model.safetensors` alone.

    A personalised method such as `fedper` has a model for each client, and `client` picks one.
    Where a method has a global model as well, that is the one without `client`.

    `class_mix` retargets the probabilities and predictions to other class shares: "balanced",
    "training", "client:NAME" for that client's own, or a share for each class. Without it the
    model keeps the mix that it was trained to.

    A model whose network or head is your own code loads where you trained it, and elsewhere only
    with `trust_code`. `network` gives again a network that was passed from Python, or a folder with
    the pretrained backbone.
    """
    if not isinstance(model, str | os.PathLike):
        raise FedtailError(
            f"load takes a run's result, folder or model file, and got a {type(model).__name__}."
        )
    path = Path(model).expanduser()
    metadata, tensors = model_file.load(path)
    if not trust_code:
        trust.check(metadata, own_network=network is not None)
    if client is not None and client not in metadata.clients:
        raise unknown("client", client, metadata.clients)
    state = _state_for(client, metadata, tensors)
    assumed = _assumed_mix(client, metadata)
    wanted = assumed
    if class_mix is not None:
        wanted = _wanted_mix(class_mix, metadata, path)
    served = rebuild(metadata, state, log_shift(assumed, wanted), network)
    return Predictor(served, wanted, path if path.is_dir() else path.parent)


def _state_for(client: str | None, metadata: ModelMetadata, tensors: Tensors) -> Tensors:
    """Return the shared weights, with the client's personal ones if the model has any."""
    state = {name: tensor for name, tensor in tensors.items() if not name.startswith(PERSONAL)}
    personal = [name for name in tensors if name.startswith(PERSONAL)]
    if not personal or (client is None and metadata.global_mix is not None):
        return state
    if client is None:
        raise FedtailError(
            f"This run has a model for each client. Choose one: {listing(metadata.clients)}."
        )
    position = metadata.clients.index(client)
    for name in personal:
        state[name.removeprefix(PERSONAL)] = tensors[name][position]
    return state


def _assumed_mix(client: str | None, metadata: ModelMetadata) -> Array:
    """Return the class shares that the global model, or a client's own, was trained to."""
    if client is None and metadata.global_mix is not None:
        return np.array(metadata.global_mix)
    if client is not None and len(metadata.class_mix) > 1:
        return np.array(metadata.class_mix[metadata.clients.index(client)])
    return np.array(metadata.class_mix[0])


def _wanted_mix(mix: str | Mapping[str, float], metadata: ModelMetadata, model: Path) -> Array:
    """Return the class shares that `load`'s `class_mix` stands for."""
    if mix == "balanced":
        return shares_of([1] * len(metadata.classes))
    if mix == "training":
        return np.array(metadata.training_mix)
    if not (isinstance(mix, str) and mix.startswith(CLIENT)):
        return given_mix(mix, metadata.classes)
    # A model file gets passed around, so it does not hold each client's class counts.
    if not model.is_dir():
        raise FedtailError("Clients' class mixes are in the run folder. Give that, or the shares.")
    counts = read_summary(model)["partition"]["counts"]
    client = mix.removeprefix(CLIENT)
    if client not in counts:
        raise unknown("client", client, counts)
    return shares_of(counts[client])
