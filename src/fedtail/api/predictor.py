"""`fedtail.load`: a saved model, ready to predict."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fedtail.data.dataset import Array
from fedtail.data.feed import Feed, storable
from fedtail.data.inputs import raw_inputs
from fedtail.errors import FedtailError, listing, unknown
from fedtail.experiments import model_file
from fedtail.experiments.class_mix import CLIENT, given_mix, log_shift, shares_of
from fedtail.experiments.folder import read_summary
from fedtail.experiments.model_file import PERSONAL, About
from fedtail.methods import names
from fedtail.methods.views import Tensors
from fedtail.models.catalogue import build_backbone
from fedtail.models.classifier import HEAD_WEIGHT, Classifier

_PASS_VALUES = 1 << 20


class Predictor:
    """A trained model with its class names and preprocessing. `fedtail.load` makes one."""

    def __init__(self, about: About, state: Tensors, assumed: Array, wanted: Array) -> None:
        self._mix, self._shift = wanted, torch.from_numpy(log_shift(assumed, wanted))
        self._about, self._dtype = about, state[HEAD_WEIGHT].dtype
        self._model = _network(about).placed(torch.device("cpu"), self._dtype).eval()
        try:
            self._model.load_state_dict(state)
        except RuntimeError as error:
            raise FedtailError(f"The saved weights do not fit the model: {error}") from None

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `predict_proba`'s columns."""
        return list(self._about.classes)

    @property
    def class_mix(self) -> dict[str, float]:
        """The class shares that the probabilities assume. They are risks only at these shares."""
        return dict(zip(self.classes, self._mix.tolist(), strict=True))

    def predict(self, inputs: Any) -> Array:
        """The most probable class's name for each sample."""
        chosen: Array = np.array(self.classes, object)[self.predict_proba(inputs).argmax(axis=1)]
        return chosen

    def predict_proba(self, inputs: Any) -> Array:
        """A row of class probabilities for each sample.

        `inputs` are raw, as they were for training: a DataFrame for a table, whose columns are
        matched by name; bytes of shape (sample, height, width, channel) for images; or numbers of
        shape (sample, channel, time) for signals.
        """
        preprocessing = self._about.preprocessing
        values, columns = raw_inputs(inputs, preprocessing)
        stored = storable(preprocessing, values, columns, self._dtype)
        feed = Feed(preprocessing, stored, torch.device("cpu"), self._dtype)
        step = max(1, _PASS_VALUES // int(np.prod(preprocessing.shape)))
        with torch.no_grad():
            logits = [
                self._model(feed.batch(rows))[1] for rows in torch.arange(len(stored)).split(step)
            ]
        return (torch.cat(logits) + self._shift.to(self._dtype)).softmax(dim=1).numpy()

    def __repr__(self) -> str:
        return f"<fedtail model: {self._about.model.name} for {listing(self.classes, 6)}>"


def load(
    model: str | Path,
    *,
    client: str | None = None,
    class_mix: str | Mapping[str, float] | None = None,
) -> Predictor:
    """Open a run folder, or its `model.safetensors` alone.

    A personalised method such as `fedper` has a model for each client, and `client` picks one.

    `class_mix` retargets the probabilities and predictions to other class shares: "balanced",
    "training", "client:NAME" for that client's own, or a share for each class. Without it the
    model keeps the mix that it was trained to.
    """
    about, tensors = model_file.load(model)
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
    return Predictor(about, state, assumed, wanted)


def _wanted_mix(mix: str | Mapping[str, float], about: About, model: Path) -> Array:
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


def _network(about: About) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        backbone, features = build_backbone(about.model, about.preprocessing.shape)
        head: nn.Module | None = nn.Linear(features, len(about.classes))
        if (name := about.head_from) is not None:
            module = name.partition(":")[0]
            # A model file must not be able to make fedtail import code.
            if ":" in name and module not in sys.modules:
                raise FedtailError(
                    f"This model's head is defined by {name}. Import {module} first."
                )
            part = names.find(name)[1].model_validate(about.parts[name])
            head = part.head(features, len(about.classes))
    if head is None:
        raise FedtailError(f"{name} no longer defines the head that this model was trained with.")
    return Classifier(backbone, head, features)
