"""Permutation importance: what each class loses when one input is shuffled.

Each test sample takes that input from another test sample of the same site. Its loss is the fall in
the probability of its own class, or of each of its own labels.

It covers up to 500 cases of each class, 500 inputs and 128 classes. A signal's inputs are its
channels. A deployment measures the importance when its model is fitted.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.evaluation.predictions import SentModel
from fedtail.seeds import generator
from fedtail.sums.loaded_model import LoadedModel
from fedtail.sums.schema import Schema
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Reply, Statistic

INPUT_IMPORTANCE = Item(
    "input importance",
    "for each class, what its test samples lose when an input is shuffled",
    "a few sums for each class and input",
    optional=True,
    whole_classes=True,
)
#: The work grows with the square of the inputs, and the sums with inputs times classes.
MOST_INPUTS, MOST_CLASSES = 500, 128
#: A site shuffles again and again while that takes fewer predictions than this.
_PREDICTIONS = 50_000
_MOST_SHUFFLES = 10


def can_be_shuffled(inputs: int, classes: int) -> bool:
    """Return whether samples have several columns or channels, and are within the limits."""
    return 1 < inputs <= MOST_INPUTS and classes <= MOST_CLASSES


@dataclass(frozen=True)
class Shuffle(Statistic):
    """Sums of the losses, as (sum, input, class).

    With L a group's summed loss and m its samples, the sums over groups are of m, L, L², L·m, m²
    and 1.
    """

    name = "shuffle"
    rejects_outliers = False
    items = (INPUT_IMPORTANCE,)
    model: SentModel
    #: The share of each class's samples to use.
    rates: Tensor
    inputs: int
    seed: int

    @classmethod
    def disclosed(cls, schema: Schema) -> Sequence[Item]:
        are_features = schema.inputs.kind == "features"
        inputs, classes = len(schema.preprocessing.spans), len(schema.target)
        return cls.items if can_be_shuffled(inputs, classes) and not are_features else ()

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return "test" in sides

    def treats_alike(self, sites: Collection[str]) -> bool:
        return self.model.is_same_for_all

    def layout(self) -> Layout:
        return {INPUT_IMPORTANCE.name: Entry((6, self.inputs, len(self.rates)))}

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        return [Reply(site.name, {INPUT_IMPORTANCE.name: self._sums(site)}) for site in sites]

    def _sums(self, site: Site) -> Tensor:
        loaded, schema, samples = site.holdings.model, site.schema, site.holdings.samples
        loaded.receive(self.model.tensors)
        if self.model.personal:
            position = schema.position[site.name]
            loaded.load({key: stack[position] for key, stack in self.model.personal.items()})
        elif not self.model.is_global:
            loaded.load(loaded.kept_by(site, self.model.round))
        tested = site.rows("test").positions
        rng = generator(self.seed, "shuffle", site.name)
        cases, classes = schema.target.cases_in(samples.labels[tested])
        chosen = rng.random(len(cases)) < self.rates.numpy()[classes]
        rows, classes = tested[cases[chosen]], classes[chosen]
        spans = list(schema.preprocessing.spans.values())
        shuffles = min(max(_PREDICTIONS // max(len(rows) * len(spans), 1), 1), _MOST_SHUFFLES)
        donors = [np.resize(rng.permutation(tested), len(rows)) for _ in range(shuffles)]
        repeated = np.tile(rows, shuffles), np.tile(classes, shuffles)
        losses = _losses(loaded, *repeated, np.concatenate(donors), spans)
        mean_losses = losses.reshape(shuffles, len(rows), len(spans)).mean(axis=0)
        groups = rows if samples.groups is None else samples.groups[rows]
        return torch.from_numpy(_summed(mean_losses, classes, groups, len(schema.target)))


def _losses(
    loaded: LoadedModel, rows: Array, classes: Array, donors: Array, spans: list[list[int]]
) -> Array:
    """Return what each row's class loses by taking each input from its donor, as (row, input)."""
    losses = np.zeros((len(rows), len(spans)))
    feed = loaded.holdings.feed
    for start in range(0, len(rows), loaded.pass_size):
        chunk = slice(start, start + loaded.pass_size)
        inputs = feed.batch(torch.from_numpy(rows[chunk]).to(loaded.device))
        given = feed.batch(torch.from_numpy(donors[chunk]).to(loaded.device))
        labels = torch.from_numpy(classes[chunk])
        before = _chance_of(loaded, inputs, labels)
        for index, span in enumerate(spans):
            shuffled = inputs.clone()
            shuffled[:, span] = given[:, span]
            losses[chunk, index] = before - _chance_of(loaded, shuffled, labels)
    return losses


def _chance_of(loaded: LoadedModel, inputs: Tensor, labels: Tensor) -> Array:
    _, logits = loaded.forward(inputs)
    probabilities = loaded.holdings.schema.target.probabilities(logits).cpu()
    return probabilities.gather(1, labels[:, None])[:, 0].double().numpy()


def _summed(losses: Array, labels: Array, groups: Array, classes: int) -> Array:
    _, members = np.unique(groups, return_inverse=True)
    units, unit_of_row = np.unique(members * classes + labels, return_inverse=True)
    lost = np.zeros((len(units), losses.shape[1]))
    np.add.at(lost, unit_of_row, losses)
    ones = np.ones_like(lost)
    sizes = np.bincount(unit_of_row)[:, None] * ones
    sums = np.zeros((classes, losses.shape[1], 6))
    terms = np.stack([sizes, lost, lost**2, lost * sizes, sizes**2, ones], axis=-1)
    np.add.at(sums, units % classes, terms)
    return np.ascontiguousarray(sums.T)
