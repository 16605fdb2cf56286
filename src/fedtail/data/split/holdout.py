"""Choosing test and validation samples. Each function changes `sides` in place."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedtail.config.options import separated
from fedtail.data import names
from fedtail.data.dataset import NOBODY, TEST, TRAIN, UNUSED, Array, Dataset
from fedtail.errors import FedtailError, unknown
from fedtail.events import Notice
from fedtail.seeds import derive, generator

#: What stands in a client's place in the seed of samples that belong to nobody.
_NOBODY_PURPOSE = ""


def stratified(
    dataset: Dataset,
    sides: Array,
    side: int,
    share: float,
    seed: int,
    sees_all: bool = True,
    keeps_lone_samples: bool = False,
) -> None:
    """Hold out a share of each class. A natural client does so with no knowledge of the others.

    A client keeps one sample of a class of which it has several. Its only one is held out with the
    same chance as any other, or a thinly spread class would never be tested. Where that would leave
    a class with no training sample, one stays, which takes a data set that `sees_all` sites.
    """
    strata = strata_by_site(dataset)
    training = sides == TRAIN
    for name, owned in by_site(dataset, np.flatnonzero(training)):
        rng = generator(seed, "hold out", side, name)
        for _, rows in grouped(owned, strata):
            taken = int(share * len(rows) + rng.random())
            if len(rows) > 1 or keeps_lone_samples:
                taken = min(taken, len(rows) - 1)
            sides[rng.permutation(rows)[:taken]] = side
    if sees_all:
        for label in np.setdiff1d(strata[training], strata[sides == TRAIN]):
            sides[np.flatnonzero(training & (strata == label))[0]] = TRAIN


def by_group(
    dataset: Dataset, sides: Array, side: int, share: float, seed: int, sees_all: bool = True
) -> None:
    """Hold out groups by the seed and their ids alone, so that every site picks the same ones.

    Where that would leave a class with no training sample, one of its groups stays. That takes a
    data set that `sees_all` sites, since no other site could know of it.
    """
    groups = dataset.groups
    assert groups is not None
    strata = dataset.target.strata(dataset.labels)
    training = sides == TRAIN
    chosen = training & (group_draws(groups, seed, side) < share)
    if sees_all:
        for label in np.setdiff1d(strata[chosen], strata[training & ~chosen]):
            if not (strata[training & ~chosen] == label).any():
                chosen &= groups != groups[chosen & (strata == label)].min()
    sides[chosen] = side


def by_unit(units: Array, sides: Array, side: int, share: float, seed: int) -> None:
    """Hold out records or patients by their own hash, so that none can move another."""
    sides[(sides == TRAIN) & (group_draws(units, seed, side) < share)] = side


def group_draws(groups: Array, seed: int, purpose: int | str) -> Array:
    """Return a draw from 0 to 1 for each sample's group, by SplitMix64's mixing function."""
    mixed = groups ^ np.uint64(derive(seed, "groups", purpose))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    draws: Array = mixed / 2.0**64
    return draws


def named_sites(asked: Sequence[str], sites: Sequence[str], sees_all: bool = True) -> list[int]:
    """Return the positions of the sites that `--test-client` names.

    Unless `sees_all` sites, a name that is not among these is another site's.
    """
    written = separated(asked, sites.__contains__)
    positions = names.positions(written, sites)
    if sees_all and -1 in positions:
        raise unknown("client", written[positions.index(-1)], sites)
    return [position for position in positions if position >= 0]


def by_client(dataset: Dataset, sides: Array, asked: Sequence[str], sees_all: bool = True) -> None:
    """Hold out whole sites. Test samples that the source has at other sites are not used."""
    if dataset.owners is None:
        raise FedtailError("--test-client needs data with clients of its own: see --client-column.")
    chosen = named_sites(asked, dataset.sites, sees_all)
    sides[sides == TEST] = UNUSED
    sides[np.isin(dataset.owners, chosen)] = TEST


def keep_groups_apart(dataset: Dataset, sides: Array) -> list[Notice]:
    """Leave out training samples whose group is held out as well, and say so."""
    if dataset.groups is None:
        return []
    held = dataset.groups[(sides != TRAIN) & (sides != UNUSED)]
    leaking = (sides == TRAIN) & np.isin(dataset.groups, held)
    if not leaking.any():
        return []
    sides[leaking] = UNUSED
    text = f"Left out {leaking.sum():,} training samples whose group is also among the held-out."
    return [Notice(text)]


def strata_by_site(dataset: Dataset) -> Array:
    """Return each sample's stratum, as its site finds it with no knowledge of the others."""
    strata = np.empty(len(dataset.labels), np.int64)
    for _, rows in by_site(dataset, np.arange(len(strata))):
        strata[rows] = dataset.target.strata(dataset.labels[rows])
    return strata


def by_site(dataset: Dataset, rows: Array) -> Iterator[tuple[str, Array]]:
    """Yield each natural client's name with those of the rows that are its own."""
    owners = np.full(len(dataset.labels), NOBODY) if dataset.owners is None else dataset.owners
    for owner, owned in grouped(rows, owners):
        yield _NOBODY_PURPOSE if owner == NOBODY else dataset.sites[owner], owned


def grouped(rows: Array, keys: Array) -> Iterator[tuple[int, Array]]:
    """Return the rows that share each key, in rising order of key."""
    ordered = rows[np.argsort(keys[rows], kind="stable")]
    values, starts = np.unique(keys[ordered], return_index=True)
    return zip(values.tolist(), np.split(ordered, starts[1:]), strict=False)
