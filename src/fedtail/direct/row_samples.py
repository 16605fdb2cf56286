"""Sampling rows by a hash, so that no choice depends on which site holds a row.

A hash of the seed, the row's class and its cells decides whether the row is in the sample that a
costly step reads. With several labels, a row's class here is its rarest label, and rows without any
label form one more class.

Inner folds are assigned by a hash of the patient, or else of the cells alone. The class is left out
of that hash so that equal rows share a fold. Otherwise a model could be trained on the few cases
among many equal rows, and on none of their non-cases.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedtail.data.targets import YES
from fedtail.direct import items
from fedtail.direct.labels.recorded_labels import records_every_group
from fedtail.models.fixed.joined_map import narrowed
from fedtail.sums.arguments import digest_of
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Layout, Statistic, Tensors
from fedtail.sums.steps import Result, Steps, ask

#: Draws are whole numbers below this, so that comparing them with a rate is exact.
CERTAIN = 1 << 24
#: Held-out rows give at most about this many scores.
_MOST_SCORES = 2_000_000
#: The share of the rows that must be complete, for features to be shaped by those alone.
_LEAST_COMPLETE = 0.25
#: `Repeats` has this many sums for a class. Its estimate is then good to about a tenth.
_SIGN_SUMS = 256
#: Leaving out single rows does no harm while the classes' patients have fewer rows than this on
#: average, and fewer than the second number in every class.
_FEW_VISITS, _FEW_IN_ANY_CLASS = 1.2, 1.75
#: One of those sums shows many equal rows if it is this large, and so many times the median one.
_MANY_EQUAL, _TIMES_MEDIAN = 20, 7
_CHUNK_ROWS = 2048
_CHUNK_VALUES = 1 << 22


@dataclass(frozen=True)
class Rows:
    """Some of a site's rows."""

    inputs: Tensor
    #: Positions among the classes that have samples.
    labels: Tensor
    #: A hash of each row's group, or else of its cells.
    keys: Tensor
    #: A hash of each row's cells and class.
    own_keys: Tensor
    #: With several labels: each row's mark for each.
    marks: Tensor | None = None


@dataclass(frozen=True)
class View:
    """How sites see their rows, whichever sample is taken."""

    #: With several labels: their order from the rarest to the most common.
    rarest_first: Tensor | None = None
    #: With several labels: only rows that record each of these groups of labels count.
    recorded: Tensor | None = None
    #: The arguments of `narrowed`, if blocks of features are narrowed.
    narrowing: Tensors | None = None


@dataclass(frozen=True)
class Sample:
    """The rows that a statistic reads."""

    view: View
    seed: int
    #: True for each class that has samples. The other tensors leave the other classes out.
    present: Tensor
    #: A row is taken if its draw is below its class's rate.
    rates: Tensor
    #: The weight of a row of each class that makes all classes weigh the same, and 1 together.
    balance: Tensor

    @property
    def size(self) -> float:
        """About how many rows it has over all sites."""
        return float((1 / self.balance).mean())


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
    view: View = View()
    #: Whether patients have so many rows that linear heads must hold out folds, not single rows.
    needs_folds: bool = False
    #: Without groups: which of the `sign_cells` hold many rows with equal inputs.
    crowded: Tensor | None = None
    #: At most about this many rows give held-out scores.
    most_scored: int = 20_000

    def scored_rows(self, classes: int) -> int:
        """Return about how many rows give held-out scores for so many classes."""
        return min(self.most_scored, _MOST_SCORES // classes)

    def recording(self, groups: Tensor) -> "Population":
        """Return it with samples that keep to the rows which record all these groups of labels."""
        return replace(self, view=replace(self.view, recorded=groups.long()))

    def rates(self, budget: float) -> Tensor:
        """Return each class's sampling rate for about `budget` rows, thinning the largest first.

        Equal rows are taken or left together, so a class with many repeats is thinned less.
        """
        distinct = self.counts / self.repeats
        ordered = distinct.sort().values
        smaller = ordered.cumsum(0) - ordered
        caps = (budget - smaller) / torch.arange(len(ordered), 0, -1)
        return (caps.max() / distinct).clamp_max(1)

    def sample(self, budget: float = torch.inf) -> Sample:
        """Return a sample of about so many rows. A smaller one lies within a larger."""
        rates = self.rates(budget)
        balance = 1 / (len(rates) * self.counts * rates)
        return Sample(self.view, self.seed, self.present, (rates * CERTAIN).ceil().long(), balance)


def survey(
    counts: Tensor, seed: int, grouped: bool, multi_label: bool = False
) -> Steps[Population]:
    """Describe the rows, and how much they and their patients repeat.

    Each row adds ±1 to one of many sums, both by its key. Their squares add up to about Σ m², over
    the sizes m of the sets of rows that share a key (Alon, Matias and Szegedy, 1996).
    """
    view = View()
    if multi_label:
        view = View(rarest_first=counts.argsort(stable=True))
        counts = (yield from ask(Strata(view, len(counts) + 1)))["fold_counts"]
    present = counts > 0
    counts = counts[present].double()
    ones = torch.ones_like(counts)
    population = Population(seed, present, counts, ones, ones, grouped, view)
    totals = yield from ask(Repeats(population.sample()))
    equal_rows, patient_rows = totals["repeat_signs"].square().sum(dim=2) / counts
    # A small excess of equal rows may be noise, and would hardly change a sample.
    population = replace(population, repeats=torch.where(equal_rows > 2, equal_rows, 1))
    if not grouped:
        sizes = totals["repeat_signs"][1].sum(dim=0).abs()
        crowded = sizes >= max(_MANY_EQUAL, _TIMES_MEDIAN * float(sizes.median()))
        return replace(population, crowded=crowded if crowded.any() else None)
    needs_folds = bool(
        patient_rows.mean() >= _FEW_VISITS or patient_rows.max() >= _FEW_IN_ANY_CLASS
    )
    return replace(
        population, patient_rows=patient_rows.round().clamp_min(1), needs_folds=needs_folds
    )


def complete_rows(population: Population, groups: Tensor) -> Steps[Population]:
    """Return the rows that record every group of labels, or all rows if those are too few."""
    if not len(groups):
        return population
    complete = population.recording(groups)
    totals = yield from ask(Strata(complete.view, len(population.present)))
    are_enough = totals["fold_counts"].sum() >= _LEAST_COMPLETE * population.counts.sum()
    return complete if are_enough else population


@dataclass(frozen=True)
class Strata(Statistic):
    """With several labels: the number of rows that have each label as their rarest, or none."""

    name = "strata"
    items = (items.FOLD_COUNTS,)

    view: View
    strata: int

    def layout(self) -> Layout:
        return {"fold_counts": Entry((self.strata,), torch.int64)}

    def compute(self, site: Site) -> Tensors:
        labels = site.rows().labels
        classes = _classes(labels, self.view)
        if self.view.recorded is not None:
            classes = classes[records_every_group(labels, self.view.recorded)]
        return {"fold_counts": classes.bincount(minlength=self.strata)}


@dataclass(frozen=True)
class Repeats(Statistic):
    """Sums of ±1 by the rows' own keys and then of their groups', for each class."""

    name = "repeats"
    items = (items.REPEAT_SIGNS,)

    sample: Sample

    def layout(self) -> Layout:
        return {"repeat_signs": Entry((2, len(self.sample.rates), _SIGN_SUMS), torch.int32)}

    def compute(self, site: Site) -> Tensors:
        classes = len(self.sample.rates)
        signs = self.sample.rates.new_zeros(2, classes * _SIGN_SUMS)
        for rows in sampled_rows(site, self.sample):
            keys = torch.stack([rows.own_keys, rows.keys])
            cells = rows.labels * _SIGN_SUMS + sign_cells(keys)
            signs.scatter_add_(1, cells, 2 * (keys & 1) - 1)
        return {"repeat_signs": signs.view(2, classes, _SIGN_SUMS).int()}


def sign_cells(keys: Tensor) -> Tensor:
    """Return which of its class's sums in `Repeats` each key adds to."""
    return (keys >> 1) % _SIGN_SUMS


def _classes(labels: Tensor, view: View) -> Tensor:
    """Return the class of each row."""
    if view.rarest_first is None:
        return labels
    is_case = labels[:, view.rarest_first] == YES
    rarest = view.rarest_first[is_case.byte().argmax(dim=1)]
    return torch.where(is_case.any(dim=1), rarest, labels.shape[1])


def sampled_rows(site: Site, sample: Sample) -> Iterator[Rows]:
    """Return the site's rows that are in a sample, in chunks."""
    own, view = site.rows(), sample.view
    labels = (sample.present.cumsum(0) - 1).clamp_min(0)[_classes(own.labels, view)]
    size = max(1, min(_CHUNK_ROWS, _CHUNK_VALUES // own.inputs(slice(0, 1)).numel()))
    own_keys = _scramble(_scramble(own.hashes ^ sample.seed) + labels)
    keys = _scramble((own.hashes if own.groups is None else own.groups) ^ sample.seed)
    positions = (draws(own_keys, 0) < sample.rates[labels]).nonzero()[:, 0]
    if view.recorded is not None:
        positions = positions[records_every_group(own.labels[positions], view.recorded)]
    for start in range(0, len(positions), size):
        chosen = positions[start : start + size]
        inputs = own.inputs(chosen)
        if view.narrowing is not None:
            inputs = narrowed(inputs, **view.narrowing)
        marks = own.labels[chosen] if own.labels.ndim == 2 else None
        yield Rows(inputs, labels[chosen], keys[chosen], own_keys[chosen], marks)


def remembered(site: Site, slot: str, arguments: object, compute: Callable[[], Result]) -> Result:
    """Return what `compute` gives. A site keeps each slot's last result, for equal arguments."""
    kept: dict[str, Result] = site.cached(slot, dict)
    # Sites in one process get the same object, and a whole model is slow to hash.
    last: dict[str, Any] = site.holdings.cached(("last arguments", slot), dict)
    if last.get("arguments") is not arguments:
        last.update(arguments=arguments, digest=digest_of(arguments))
    digest = last["digest"]
    if digest not in kept:
        kept.clear()
        kept[digest] = compute()
    return kept[digest]


def draws(keys: Tensor, purpose: int | Tensor) -> Tensor:
    """Return a uniform draw below `CERTAIN` for each key, independent between purposes."""
    offsets = torch.as_tensor(purpose, device=keys.device) * 0x632BE59BD9B4E019
    return _scramble(keys + offsets) & (CERTAIN - 1)


def _scramble(values: Tensor) -> Tensor:
    """Mix the bits of 64-bit integers. Products wrap around."""
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * multiplier
    return values ^ ((values >> 32) & 0xFFFFFFFF)
