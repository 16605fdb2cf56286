"""Choosing test and validation samples.

The asked share of each class is held out at each site. A site's only sample of a class is held out
with the same probability as any other, so that a thinly spread class is still tested. A simulation
keeps at least one sample of each class for training. A run warns of classes with fewer than 20 test
samples.

Patients are held out whole, in about that share of each class. In two cases a hash of the seed and
the patient's id decides alone, so a rare class's share can be far off:

- `--group-column` is given at real sites, or for patients who visit several sites. All sites then
  hold out the same patients. Sites that detect the id themselves agree on most shared patients, but
  not on all.
- The run has `--epsilon`.

In `compare`, repeat `--test-client` to hold out each named site in turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedtail.config.options import separated
from fedtail.data import names
from fedtail.data.dataset import NOBODY, TEST, TRAIN, UNUSED, Array, Dataset
from fedtail.errors import FedtailError, unknown
from fedtail.events import Notice
from fedtail.seeds import derive, generator

#: What stands in a client's place in the seed of samples that belong to nobody.
_NOBODY_PURPOSE = ""
#: A group is far larger than the others if it has this many times the median's samples.
_OUTSIZE = 3


def stratified(
    dataset: Dataset, sides: Array, side: int, share: float, seed: int, sees_all: bool = True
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
            if len(rows) > 1:
                taken = min(taken, len(rows) - 1)
            sides[rng.permutation(rows)[:taken]] = side
    if sees_all:
        for label in np.setdiff1d(strata[training], strata[sides == TRAIN]):
            sides[np.flatnonzero(training & (strata == label))[0]] = TRAIN


def stratified_groups(dataset: Dataset, sides: Array, side: int, share: float, seed: int) -> None:
    """Hold out whole groups, with about this share of each class's samples at each site.

    A group goes by its rarest class, at the first of its sites by name. Groups are taken in the
    order of a draw from their ids, so sites that split alone mostly agree on a shared patient.
    """
    groups = dataset.groups
    assert groups is not None
    training = np.flatnonzero(sides == TRAIN)
    if dataset.owners is not None:
        _, members = np.unique(groups, return_inverse=True)
        first_site = np.full(members.max() + 1, len(dataset.sites))
        np.minimum.at(first_site, members, dataset.owners)
        dataset = replace(dataset, owners=first_site[members])
    draws = group_draws(groups, seed, side)
    strata = strata_by_site(dataset)
    for name, rows in by_site(dataset, training):
        rng = generator(seed, "hold out", side, name)
        _, members = np.unique(draws[rows], return_inverse=True)
        _, rarest, cases = rarest_classes(members, strata[rows])
        is_taken = np.zeros(len(rarest), bool)
        for _, of_class in grouped(np.arange(len(rarest)), rarest):
            is_taken[of_class] = _first_share(cases[of_class], share, rng.random())
        sides[rows[is_taken[members]]] = side


def at_least_one_group(groups: Array, sides: Array, side: int, seed: int) -> None:
    """Hold out one group of several if none is, as can happen with a few large ones."""
    training = sides == TRAIN
    if not (sides == side).any() and len(np.unique(groups[training])) > 1:
        draws = group_draws(groups, seed, side)
        sides[training & (draws == draws[training].min())] = side


def keep_each_class(dataset: Dataset, sides: Array, training: Array) -> None:
    """Put one group back among the `training` samples for each class that has none left there."""
    groups = dataset.groups
    assert groups is not None
    strata = dataset.target.strata(dataset.labels)
    for label in np.setdiff1d(strata[training], strata[sides == TRAIN]):
        if not (strata[sides == TRAIN] == label).any():
            sides[training & (groups == groups[training & (strata == label)].min())] = TRAIN


def groups_span_sites(dataset: Dataset) -> bool:
    """Return whether some group has samples at several of the data's own sites."""
    if dataset.groups is None or dataset.owners is None:
        return False
    _, first, members = np.unique(dataset.groups, return_index=True, return_inverse=True)
    return bool((dataset.owners != dataset.owners[first][members]).any())


def rarest_classes(members: Array, strata: Array) -> tuple[Array, Array, Array]:
    """Return how rare each sample's class is, from 0 for the rarest, and two values by group.

    Those are the rarity of its rarest class, and its number of samples of that class.
    """
    sizes = np.bincount(strata)
    rarity = sizes.argsort(kind="stable").argsort()[strata]
    rarest = np.full(members.max() + 1, len(sizes))
    np.minimum.at(rarest, members, rarity)
    return rarity, rarest, np.bincount(members, rarity == rarest[members])


def _first_share(sizes: Array, share: float, draw: float) -> Array:
    """Return which groups to take, from the first on, for this share of their samples.

    The draw decides about the group that passes the share. One group of several always stays, and
    so does one that is larger than the whole share and than the others.
    """
    wanted = share * sizes.sum()
    fits = sizes <= max(wanted, _OUTSIZE * np.median(sizes))
    counted = np.where(fits, sizes, 0)
    is_taken: Array = fits & (counted.cumsum() - draw * counted < wanted)
    if len(sizes) > 1 and is_taken.all():
        is_taken[-1] = False
    return is_taken


def by_unit(units: Array, sides: Array, side: int, share: float, seed: int) -> None:
    """Hold out records or patients by their own hash, so that none can move another.

    Every site then picks the same patients.
    """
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
        raise FedtailError(
            "--test-client needs data with clients of its own. Name the column of sites with "
            "--client-column."
        )
    chosen = named_sites(asked, dataset.sites, sees_all)
    sides[sides == TEST] = UNUSED
    sides[np.isin(dataset.owners, chosen)] = TEST


def keep_groups_apart(dataset: Dataset, sides: Array, sees_all: bool = True) -> list[Notice]:
    """Leave out training samples whose group is held out as well, and say so."""
    if dataset.groups is None:
        return []
    held = dataset.groups[(sides != TRAIN) & (sides != UNUSED)]
    leaking = (sides == TRAIN) & np.isin(dataset.groups, held)
    if not leaking.any():
        return []
    sides[leaking] = UNUSED
    text = (
        f"Left out {leaking.sum():,} training samples that are copies of held-out samples, or "
        "share a patient or group with one."
    )
    if (sides == TRAIN).any() or not sees_all:
        return [Notice(text)]
    raise FedtailError(
        "Every training sample is a copy of a held-out sample or shares a patient or group with "
        "one, so none is left to train on. If the samples are independent, add --group-column none."
    )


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
