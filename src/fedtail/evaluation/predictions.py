"""A site's predictions for its held-out samples. They stay at the site, and only counts leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.scoring.calibration.recalibration import LogitChange
from fedtail.scoring.decisions import usual_decision
from fedtail.sums.cluster_models import ClusterModels
from fedtail.sums.loaded_model import LoadedModel
from fedtail.sums.site import Site
from fedtail.sums.statistic import HELD_OUT, Tensors

_NO_OWN_MODEL = -1


@dataclass(frozen=True)
class SentModel:
    """A model as it is sent to be scored."""

    tensors: Tensors
    #: The round that it is from. A model that is fitted without rounds has 1.
    round: int = 1
    #: Whether `tensors` alone can predict. Otherwise each site has a model of its own.
    is_global: bool = True
    #: Every site's personal tensors, stacked in the schema's order. Without them, a site that
    #: keeps tensors scores its own model alone.
    personal: Tensors = field(default_factory=dict)
    #: What to add to the logits, with a row for each personal model or one for the global model.
    shift: Tensor | None = None
    #: What to add to the logits to make risks of them, in the same form.
    risk_shift: Tensor | None = None
    #: A site in one of these clusters uses its cluster's model, and any other the global one.
    clusters: ClusterModels | None = None
    #: What changes a trained network's logits before `risk_shift`. Its answers do not go by it.
    correction: LogitChange | None = None

    def corrected(self, logits: Tensor) -> Tensor:
        """Return the logits from which `risk_shift` makes risks."""
        return logits if self.correction is None else self.correction(logits)

    @property
    def personal_models(self) -> int:
        """The number of sites that have a model of their own, or of their cluster."""
        if self.clusters is not None:
            return len(self.clusters.cluster_of)
        return len(next(iter(self.personal.values())))

    @property
    def is_same_for_all(self) -> bool:
        return self.is_global and not self.personal and self.clusters is None


@dataclass(frozen=True)
class Predictions:
    """What the models say of one site's samples on one side of its split."""

    rows: Array
    #: The global model's. Without one, the site's own model's, or else by the mean over all.
    answers: Array
    #: Likewise. They are risks if the model has a `risk_shift`.
    probabilities: Array
    #: The answers of each personal model that was sent, as (model, sample).
    personal_answers: Array | None


def predict(sent: SentModel, sites: Sequence[Site]) -> dict[str, dict[str, Predictions]]:
    """Return the predictions of the sites in one process, by site and then by side."""
    loaded = sites[0].holdings.model
    loaded.receive(sent.tensors)
    if sent.clusters is not None:
        return {site.name: _in_clusters(loaded, sent, sent.clusters, site) for site in sites}
    each_has_own_model = not (sent.is_global or sent.personal)
    groups = [[site] for site in sites] if each_has_own_model else [sites]
    found: dict[str, dict[str, Predictions]] = {site.name: {} for site in sites}
    for group in groups:
        if each_has_own_model:
            loaded.load(loaded.kept_by(group[0], sent.round))
        for side in HELD_OUT:
            for name, predictions in _on_side(loaded, sent, [site.name for site in group], side):
                found[name][side] = predictions
    return found


def _in_clusters(
    loaded: LoadedModel, sent: SentModel, clusters: ClusterModels, site: Site
) -> dict[str, Predictions]:
    """Return a site's predictions by side, where the sites that trained are in clusters.

    Such a site's samples are seen only by its cluster's model, which stands for all personal ones.
    """

    def under(tensors: Tensors, rows: Array) -> tuple[Array, Array]:
        loaded.load(tensors)
        return _under_one_model(loaded, sent, torch.from_numpy(rows).to(loaded.device), 0)

    order, cluster_of = site.schema.order, clusters.cluster_of
    shared = {name: sent.tensors[name] for name in clusters.stacks}
    found = {}
    for side, rows in site.holdings.samples.held_out.get(site.name, {}).items():
        if site.name in cluster_of:
            answers, probabilities = under(clusters.of_site(site.name), rows)
            by_site = np.broadcast_to(answers, (len(order), *answers.shape))
        else:
            answers, probabilities = under(shared, rows)
            by_cluster = [under(clusters.of_site(first), rows)[0] for first, *_ in clusters.sites]
            by_site = np.stack([by_cluster[cluster_of[name]] for name in order])
        found[side] = Predictions(rows, answers, probabilities, by_site)
    loaded.load(shared)
    return found


def _on_side(
    loaded: LoadedModel, sent: SentModel, sites: Sequence[str], side: str
) -> Iterator[tuple[str, Predictions]]:
    """Yield the predictions for each of these sites that has samples on a side.

    Their samples go through each model together, which is quicker when there are many.
    """
    held_out = loaded.holdings.samples.held_out
    rows = {name: held_out[name][side] for name in sites if side in held_out.get(name, {})}
    if not rows:
        return
    position = loaded.holdings.schema.position
    on_device = torch.from_numpy(np.concatenate(list(rows.values()))).to(loaded.device)
    by_model = None
    if sent.personal:
        sizes = [len(held) for held in rows.values()]
        owners = np.repeat([position.get(name, _NO_OWN_MODEL) for name in rows], sizes)
        answers, probabilities, by_model = _under_personal_models(loaded, sent, on_device, owners)
    if sent.is_global or not sent.personal:
        model = 0 if sent.is_global else position[sites[0]]
        answers, probabilities = _under_one_model(loaded, sent, on_device, model)
    start = 0
    for name, held in rows.items():
        span = slice(start, start + len(held))
        start += len(held)
        personal_answers = None if by_model is None else by_model[:, span]
        yield name, Predictions(held, answers[span], probabilities[span], personal_answers)


def _under_one_model(
    loaded: LoadedModel, sent: SentModel, rows: Tensor, model: int
) -> tuple[Array, Array]:
    """Return the answers and probabilities of the model that is loaded."""
    target = loaded.holdings.schema.target
    probabilities = torch.empty(len(rows), len(target), dtype=loaded.dtype)
    answers = []
    parts = probabilities.split(loaded.pass_size)
    for part, (_, logits) in zip(parts, loaded.passes(rows), strict=True):
        preferences, stated = _preferred_and_stated(target, sent, logits, model)
        answers.append(usual_decision(target)(preferences))
        part.copy_(stated)
    return torch.cat(answers).numpy(), probabilities.numpy()


def _under_personal_models(
    loaded: LoadedModel, sent: SentModel, rows: Tensor, owners: Array
) -> tuple[Array, Array, Array]:
    """Return each row's answer and probabilities by its owner's model, and all models' answers."""
    schema = loaded.holdings.schema
    models = len(schema.order)
    decide = usual_decision(schema.target)
    only_heads_differ = all(name.startswith("head.") for name in sent.personal)
    features = loaded.features(rows) if only_heads_differ else None
    mean_preferences = mean_stated = torch.zeros(())
    answers = []
    for index in range(models):
        loaded.load({name: stack[index] for name, stack in sent.personal.items()})
        with torch.no_grad():
            logits = loaded.logits(rows) if features is None else loaded.model.head(features)
        preferences, stated = _preferred_and_stated(schema.target, sent, logits, index)
        shares = (owners == index) + (owners == _NO_OWN_MODEL) / models
        weights = torch.from_numpy(shares).to(stated)[:, None]
        mean_preferences = mean_preferences + weights * preferences
        mean_stated = mean_stated + weights * stated
        answers.append(decide(preferences))
    loaded.load({name: sent.tensors[name] for name in sent.personal if name in sent.tensors})
    owners_answers = decide(mean_preferences).numpy()
    return owners_answers, mean_stated.numpy(), torch.stack(answers).numpy()


def _preferred_and_stated(
    target: Target, sent: SentModel, logits: Tensor, model: int
) -> tuple[Tensor, Tensor]:
    """Return the probabilities that a model decides by, and those that it states."""

    def shifted(values: Tensor, shifts: Tensor) -> Tensor:
        # A global model has the only row, which then stands for any personal ones too.
        shift = shifts[min(model, len(shifts) - 1)]
        return target.probabilities(values.cpu() + shift.to(logits.dtype))

    preferences = shifted(logits, torch.zeros(1, 1) if sent.shift is None else sent.shift)
    if sent.risk_shift is None:
        return preferences, preferences
    return preferences, shifted(sent.corrected(logits), sent.risk_shift)
