"""Choosing test and validation samples. Each function changes `sides` in place."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedtail.config.options import separated
from fedtail.data import names
from fedtail.data.dataset import NOBODY, TEST, TRAIN, UNUSED, Array, Dataset
from fedtail.errors import FedtailError, unknown
from fedtail.seeds import derive, generator


def stratified(dataset: Dataset, sides: Array, side: int, share: float, seed: int) -> None:
    """A natural client splits each of its classes, with no knowledge of the others' samples."""
    owners = np.full(len(sides), NOBODY) if dataset.owners is None else dataset.owners
    for owner, own in grouped(np.flatnonzero(sides == TRAIN), owners):
        rng = generator(seed, "hold out", side, "" if owner == NOBODY else dataset.sites[owner])
        for _, rows in grouped(own, dataset.labels):
            taken = min(int(share * len(rows) + rng.random()), len(rows) - 1)
            sides[rng.permutation(rows)[:taken]] = side


def by_group(dataset: Dataset, sides: Array, side: int, share: float, seed: int) -> None:
    """A group's side follows from the seed and its id alone, so it is the same at every site.

    Where that would leave a class with no training sample, one of its groups stays.
    """
    groups, labels, training = dataset.groups, dataset.labels, sides == TRAIN
    assert groups is not None
    chosen = training & group_falls(groups, side, share, seed)
    for label in np.setdiff1d(labels[chosen], labels[training & ~chosen]):
        if not (labels[training & ~chosen] == label).any():
            chosen &= groups != groups[chosen & (labels == label)].min()
    sides[chosen] = side


def group_falls(groups: Array, side: int, share: float, seed: int) -> Array:
    """Which samples' groups fall on this side. The steps are SplitMix64's mixing function."""
    mixed = groups ^ np.uint64(derive(seed, "groups", side))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    falls: Array = mixed / 2.0**64 < share
    return falls


def by_client(dataset: Dataset, sides: Array, asked: Sequence[str]) -> None:
    """Hold out whole sites. Test samples that the source has at other sites are not used."""
    if not asked:
        return
    if dataset.owners is None:
        raise FedtailError("--test-client needs data with clients of its own: see --client-column.")
    wanted = separated(asked, dataset.sites.__contains__)
    if -1 in (chosen := names.positions(wanted, dataset.sites)):
        raise unknown("client", wanted[chosen.index(-1)], dataset.sites)
    sides[sides == TEST] = UNUSED
    sides[np.isin(dataset.owners, chosen)] = TEST


def keep_groups_apart(dataset: Dataset, sides: Array) -> list[str]:
    """Leave out training samples whose group is held out as well, and say so."""
    if dataset.groups is None:
        return []
    held = dataset.groups[(sides != TRAIN) & (sides != UNUSED)]
    leaking = (sides == TRAIN) & np.isin(dataset.groups, held)
    sides[leaking] = UNUSED
    notice = f"Left out {leaking.sum():,} training samples whose group is also among the held-out."
    return [notice] * bool(leaking.any())


def grouped(rows: Array, keys: Array) -> Iterator[tuple[int, Array]]:
    """The rows that share each key, in rising order of key."""
    ordered = rows[np.argsort(keys[rows], kind="stable")]
    values, starts = np.unique(keys[ordered], return_index=True)
    return zip(values.tolist(), np.split(ordered, starts[1:]), strict=False)
