"""The client's half of permutation importance: what a class loses when one input is shuffled.

Each test sample takes that input from another test sample of the same holder. Its loss is the fall
in the probability of its own class, or of each of its own labels.
"""

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.federation.messages import INPUT_IMPORTANCE, Reply, Shuffle
from fedtail.federation.workspace import Workspace
from fedtail.seeds import generator

#: The one tensor of the item `INPUT_IMPORTANCE`, as (sum, input, class). With L a group's summed
#: loss and m its samples, the sums over groups are of m, L, L², L·m, m² and 1.
LOSS_SUMS = "sums"
#: A holder shuffles again and again while that takes fewer predictions than this.
_PREDICTIONS = 50_000
_MOST_SHUFFLES = 10


def shuffle_reply(workspace: Workspace, request: Shuffle, holder: str) -> Reply:
    """Return the sums for one holder's test samples, under the model that the workspace holds."""
    samples = workspace.samples
    tested = samples.held_out[holder]["test"]
    rng = generator(workspace.job.seed, "shuffle", holder)
    cases, classes = workspace.job.target.cases_in(samples.labels[tested])
    chosen = rng.random(len(cases)) < request.rates.numpy()[classes]
    rows, classes = tested[cases[chosen]], classes[chosen]
    spans = list(samples.preprocessing.spans.values())
    shuffles = min(max(_PREDICTIONS // max(len(rows) * len(spans), 1), 1), _MOST_SHUFFLES)
    donors = [np.resize(rng.permutation(tested), len(rows)) for _ in range(shuffles)]
    losses = _losses(
        workspace,
        np.tile(rows, shuffles),
        np.tile(classes, shuffles),
        np.concatenate(donors),
        spans,
    )
    mean_losses = losses.reshape(shuffles, len(rows), len(spans)).mean(axis=0)
    groups = rows if samples.groups is None else samples.groups[rows]
    sums = _sums(mean_losses, classes, groups, len(workspace.job.target))
    return Reply(holder, summed={INPUT_IMPORTANCE: {LOSS_SUMS: torch.from_numpy(sums)}})


def _losses(
    workspace: Workspace, rows: Array, classes: Array, donors: Array, spans: list[list[int]]
) -> Array:
    """Return what each row's class loses by taking each input from its donor, as (row, input)."""
    losses = np.zeros((len(rows), len(spans)))
    for start in range(0, len(rows), workspace.pass_size):
        chunk = slice(start, start + workspace.pass_size)
        batch_rows = torch.from_numpy(rows[chunk]).to(workspace.device)
        inputs, labels = workspace.feed.batch(batch_rows), torch.from_numpy(classes[chunk])
        given = workspace.feed.batch(torch.from_numpy(donors[chunk]).to(workspace.device))
        before = _chance_of(workspace, inputs, labels)
        for index, span in enumerate(spans):
            shuffled = inputs.clone()
            shuffled[:, span] = given[:, span]
            losses[chunk, index] = before - _chance_of(workspace, shuffled, labels)
    return losses


def _chance_of(workspace: Workspace, inputs: Tensor, labels: Tensor) -> Array:
    _, logits = workspace.forward(inputs)
    probabilities = workspace.job.target.probabilities(logits).cpu()
    return probabilities.gather(1, labels[:, None])[:, 0].double().numpy()


def _sums(losses: Array, labels: Array, groups: Array, classes: int) -> Array:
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
