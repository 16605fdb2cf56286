"""Choosing rows by a hash, so that no choice depends on where a row is kept.

A row's key is a hash of the seed, its class and its rounded inputs. The key decides whether the row
is in the sample that a costly step reads. Bags and folds go by the group's key, if there is one.

Where a row may have several labels, its class here is its rarest one, or a class for having none.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtail.data.targets import YES
from fedtail.methods.direct.questions import Named, Steps, ask, under
from fedtail.methods.recorded_labels import records_every_group
from fedtail.methods.views import Client, Tensors
from fedtail.models.fixed.joined_map import narrowed

#: Draws are whole numbers below this, so that comparing them with a rate is exact.
CERTAIN = 1 << 24
#: No step has a smaller budget of rows.
_SMALLEST_SAMPLE = 1_000
#: The share of the rows that must be complete, for features to be shaped by those alone.
_LEAST_COMPLETE = 0.25
_SIGNS = 48
_CHUNK_ROWS = 2048
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Rows:
    """Some of a client's rows."""

    inputs: Tensor
    #: Positions among the classes that have samples.
    labels: Tensor
    #: A hash of each row's group, or else of the row.
    keys: Tensor
    #: With several labels: each row's mark for each.
    marks: Tensor | None = None


@dataclass(frozen=True)
class Population:
    """What the server knows of all the rows."""

    seed: int
    #: True for each class that has samples. Everything else leaves the other classes out.
    present: Tensor
    counts: Tensor
    #: For each class, the mean over its rows of how many rows are the same as that one.
    repeats: Tensor
    #: For each class, the mean over its rows of how many rows of it that patient has.
    patient_rows: Tensor
    grouped: bool
    #: What every sample announces besides: the order of several labels, and any narrowing.
    view: Named = field(default_factory=dict)

    def recording(self, groups: Tensor) -> "Population":
        """Return it with samples that keep to the rows which record all these groups of labels."""
        return replace(self, view={**self.view, "recorded": groups.long()})

    def rates(self, budget: float) -> Tensor:
        """Return each class's sampling rate for about `budget` rows, thinning the largest first.

        Equal rows are taken or left together, so a class with many repeats is thinned less.
        """
        distinct = self.counts / self.repeats
        ordered = distinct.sort().values
        smaller = ordered.cumsum(0) - ordered
        caps = (budget - smaller) / torch.arange(len(ordered), 0, -1)
        return (caps.max() / distinct).clamp_max(1)

    def sample(self, budget: float = torch.inf) -> Tensors:
        """Return the announcement that selects a sample. A smaller one lies within a larger."""
        rates = self.rates(budget)
        return {
            **self.view,
            "seed": torch.tensor([self.seed]),
            "present": self.present.long(),
            "rates": (rates * CERTAIN).ceil().long(),
            "balance": 1 / (len(rates) * self.counts * rates),
        }


def survey(
    counts: Tensor, seed: int, grouped: bool, multi_label: bool = False
) -> Steps[Population]:
    """Describe the rows, asking how much they repeat if they have groups or will be sampled.

    Each row adds ±1 by a bit of its key. The square of the total has the expectation Σ m², over
    the sizes m of the sets of rows that share a key (Alon, Matias and Szegedy, 1996).
    """
    view = {}
    if multi_label:
        view = {"rarest_first": counts.argsort(stable=True)}
        counts = (yield from ask("strata", view))["fold_counts"]
    present = counts > 0
    counts = counts[present].double()
    ones = torch.ones_like(counts)
    population = Population(seed, present, counts, ones, ones, grouped, view)
    if counts.sum() <= _SMALLEST_SAMPLE and not grouped:
        return population
    totals = yield from ask("repeats", population.sample())
    equal_rows, patient_rows = totals["repeat_signs"].square().mean(dim=2) / counts
    # An estimate is good to a fifth, so a smaller excess of equal rows is taken for noise.
    population = replace(population, repeats=torch.where(equal_rows > 2, equal_rows, 1))
    if grouped:
        population = replace(population, patient_rows=patient_rows.round().clamp_min(1))
    return population


def complete_rows(population: Population, groups: Tensor) -> Steps[Population]:
    """Return the rows that record every group of labels, or all rows if those are too few."""
    if not len(groups):
        return population
    complete = population.recording(groups)
    totals = yield from ask("strata", complete.view)
    are_enough = totals["fold_counts"].sum() >= _LEAST_COMPLETE * population.counts.sum()
    return complete if are_enough else population


def answer_strata(client: Client, asked: Named) -> Tensors:
    classes = _classes(client, asked)
    if "recorded" in asked:
        classes = classes[records_every_group(client.labels, asked["recorded"])]
    return {"fold_counts": classes.bincount(minlength=len(client.counts) + 1)}


def _classes(client: Client, asked: Named) -> Tensor:
    """Return the class of each of the client's rows."""
    if "rarest_first" not in asked:
        return client.labels
    is_case = client.labels[:, asked["rarest_first"]] == YES
    rarest = asked["rarest_first"][is_case.byte().argmax(dim=1)]
    return torch.where(is_case.any(dim=1), rarest, len(client.counts))


def answer_repeats(client: Client, asked: Named) -> Tensors:
    """Sum ±1 by the bits of the rows' own keys and then of their groups', for each class."""
    signs = asked["rates"].new_zeros(2, len(asked["rates"]), _SIGNS)
    shifts = torch.arange(_SIGNS, device=signs.device)
    for rows in sampled_rows(client, asked):
        keys = torch.stack([_content_keys(rows.inputs, rows.labels, asked["seed"]), rows.keys])
        bits = (keys[..., None] >> shifts) & 1
        signs.index_add_(1, rows.labels, 2 * bits - 1)
    return {"repeat_signs": signs}


def sampled_rows(client: Client, asked: Named) -> Iterator[Rows]:
    """Return the client's rows that are in the announced sample, in chunks."""
    labels = (asked["present"].cumsum(0) - 1).clamp_min(0)[_classes(client, asked)]
    narrowing = under("narrowing", asked)
    size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // client.inputs(slice(0, 1)).numel()))
    positions = torch.arange(len(labels), device=labels.device)
    if (asked["rates"] < CERTAIN).any():
        chunks = (slice(start, start + size) for start in range(0, len(labels), size))
        keys = [_content_keys(client.inputs(at), labels[at], asked["seed"]) for at in chunks]
        positions = positions[draws(torch.cat(keys), 0) < asked["rates"][labels]]
    if "recorded" in asked:
        positions = positions[records_every_group(client.labels[positions], asked["recorded"])]
    for start in range(0, len(positions), size):
        chosen = positions[start : start + size]
        inputs = client.inputs(chosen)
        if client.groups is None:
            row_keys = _content_keys(inputs, labels[chosen], asked["seed"])
        else:
            row_keys = _scramble(client.groups[chosen] ^ asked["seed"])
        if narrowing:
            inputs = narrowed(inputs, **narrowing)
        marks = client.labels[chosen] if client.labels.ndim == 2 else None
        yield Rows(inputs, labels[chosen], row_keys, marks)


def draws(keys: Tensor, purpose: int | Tensor) -> Tensor:
    """Return a uniform draw below `CERTAIN` for each key, independent between purposes."""
    return _scramble(keys + purpose * 0x632BE59BD9B4E019) & (CERTAIN - 1)


def _content_keys(inputs: Tensor, labels: Tensor, seed: Tensor) -> Tensor:
    # Rounding hides the last digits, which depend on the order in which the means were summed.
    rounded = (inputs.flatten(1).clamp(-1e9, 1e9) * 4096).round().long()
    multipliers = _scramble(torch.arange(1, rounded.shape[1] + 1, device=inputs.device) + seed) | 1
    return _scramble((rounded * multipliers).sum(dim=1) + labels + seed)


def _scramble(values: Tensor) -> Tensor:
    """Mix the bits of 64-bit integers. Products wrap around."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * multiplier
    return values ^ ((values >> 32) & 0xFFFFFFFF)
