"""`fedtail.load`: a saved model, ready to predict."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedtail import files
from fedtail.config.options import to_grid
from fedtail.config.schema import NOTATION, Data, validated
from fedtail.data import names
from fedtail.data.dataset import Array, Dataset
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading
from fedtail.errors import FedtailError, listing, unknown
from fedtail.scoring.class_mix import CLIENT, given_mix, log_shift, shares_of
from fedtail.serving.evaluation import evaluation, scored_rows
from fedtail.serving.onnx_export import to_onnx
from fedtail.serving.served_model import ServedModel, rebuild
from fedtail.store import model_file, trust
from fedtail.store.model_file import PERSONAL, ModelMetadata
from fedtail.store.summary import read_summary

#: The options that new data may be read with.
_READING = {*model_file.READING, *NOTATION}


class Predictor:
    """A trained model with its class names and preprocessing. `fedtail.load` makes one.

    Its methods take data as `fedtail.run` does: a path, a DataFrame whose columns are matched by
    name, an array, or a list of images or of their paths. Keywords say how to read it, such as
    `set={"data.decimal": ","}`.
    """

    def __init__(self, served: ServedModel, mix: Array) -> None:
        self._served, self._about, self._mix = served, served.about, mix

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `predict_proba`'s columns."""
        return list(self._about.classes)

    @property
    def class_mix(self) -> dict[str, float]:
        """The class shares that the probabilities assume. They are risks only at these shares."""
        return dict(zip(self.classes, self._mix.tolist(), strict=True))

    def predict(self, inputs: Any, **options: Any) -> Array:
        """The most probable class's name for each sample."""
        chosen = self.predict_proba(inputs, **options).argmax(axis=1)
        named: Array = np.array(self.classes, object)[chosen]
        return named

    def predict_proba(self, inputs: Any, **options: Any) -> Array:
        """A row of class probabilities for each sample, in order. Unseen categories warn."""
        dataset = self._read(inputs, options, labelled=False)
        skipped = [text for text in dataset.notices if "Skipped" in text]
        for text in (*skipped, *self._unseen(dataset)):
            warnings.warn(text, stacklevel=2)
        return self._served.probabilities(dataset)

    def evaluate(self, data: Any, **options: Any) -> dict[str, Any]:
        """Scores on labelled data: the fields of a run's `final`, and confusion counts by site.

        `label` and `client_column` are the training data's, unless they are given.
        """
        dataset = self._read(data, options, labelled=True)
        rows, labels, notices = scored_rows(dataset, self._about)
        dataset = replace(
            dataset,
            inputs=dataset.inputs if len(rows) == len(dataset.labels) else dataset.inputs[rows],
            owners=None if dataset.owners is None else dataset.owners[rows],
        )
        dataset = replace(dataset, notices=[*dataset.notices, *notices, *self._unseen(dataset)])
        found = self._served.probabilities(dataset)
        return evaluation(dataset, labels, found, self._about, self.class_mix)

    def export(self, path: str | Path) -> None:
        """Write an ONNX file that holds the preprocessing, the class mix and the class names."""
        files.write(Path(path).expanduser(), to_onnx(self._served, self.class_mix))

    def __repr__(self) -> str:
        return f"<fedtail model: {self._about.model.name} for {listing(self.classes, 6)}>"

    def _read(
        self, data: Any, options: Mapping[str, Any], labelled: bool, carry: Sequence[str] = ()
    ) -> Dataset:
        given = {key.removeprefix("data."): own[-1] for key, own in to_grid(options).items()}
        for name in given.keys() - _READING:
            raise unknown("option for reading data", name, sorted(_READING))
        reading = validated(Data, {"source": "", **self._about.reading, **given}, "data")
        wanted = Reading(reading, self._served.form, labelled, carry, cached=False)
        dataset = sources.read(data, wanted)
        if given.get("client_column") and dataset.owners is None:
            raise FedtailError(f"The data has no client column {given['client_column']!r}.")
        return dataset

    def _unseen(self, dataset: Dataset) -> list[str]:
        notices = []
        for index, (fitted, own) in enumerate(
            zip(self._served.form.columns, dataset.columns, strict=True)
        ):
            known = set(map(names.key, fitted.categories or ()))
            new = [
                at for at, name in enumerate(own.categories or ()) if names.key(name) not in known
            ]
            if new and (rows := np.isin(dataset.inputs[:, index], new).sum()):
                texts = listing((repr((own.categories or ())[at]) for at in new), 5)
                notices.append(
                    f"{fitted.name!r} has categories that training never saw, in {rows:,} of the "
                    f"rows: {texts}. They count as none of the known ones."
                )
        return notices


def load(
    model: str | Path,
    *,
    client: str | None = None,
    class_mix: str | Mapping[str, float] | None = None,
    network: Any = None,
    trust_code: bool = False,
) -> Predictor:
    """Open a run folder, or its `model.safetensors` alone.

    A personalised method such as `fedper` has a model for each client, and `client` picks one.

    `class_mix` retargets the probabilities and predictions to other class shares: "balanced",
    "training", "client:NAME" for that client's own, or a share for each class. Without it the
    model keeps the mix that it was trained to.

    A model whose network or head is your own code loads where you trained it, and elsewhere only
    with `trust_code`. `network` gives again a network that was passed from Python, or a folder with
    the pretrained backbone.
    """
    about, tensors = model_file.load(model)
    if not trust_code:
        trust.check(about, own_network=network is not None)
    if client is not None and client not in about.clients:
        raise unknown("client", client, about.clients)
    state = {name: tensor for name, tensor in tensors.items() if not name.startswith(PERSONAL)}
    for name in tensors.keys() - state.keys():
        if client is None:
            raise FedtailError(
                f"This run has a model for each client. Choose one: {listing(about.clients)}."
            )
        state[name.removeprefix(PERSONAL)] = tensors[name][about.clients.index(client)]
    own = about.clients.index(client) if client is not None and len(about.class_mix) > 1 else 0
    assumed = np.array(about.class_mix[own])
    wanted = (
        assumed if class_mix is None else _wanted_mix(class_mix, about, Path(model).expanduser())
    )
    return Predictor(rebuild(about, state, log_shift(assumed, wanted), network), wanted)


def _wanted_mix(mix: str | Mapping[str, float], about: ModelMetadata, model: Path) -> Array:
    if not isinstance(mix, str):
        return given_mix(mix, about.classes)
    if mix in ("balanced", "training"):
        return (
            shares_of([1] * len(about.classes))
            if mix == "balanced"
            else np.array(about.training_mix)
        )
    if not mix.startswith(CLIENT):
        return given_mix(mix, about.classes)
    # A model file gets passed around, so it does not hold each client's class counts.
    if not model.is_dir():
        raise FedtailError("Clients' class mixes are in the run folder. Give that, or the shares.")
    counts, name = read_summary(model)["partition"]["counts"], mix.removeprefix(CLIENT)
    if name not in counts:
        raise unknown("client", name, counts)
    return shares_of(counts[name])
