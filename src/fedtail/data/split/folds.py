"""The folds of cross-validation.

Folds are stratified by class within each site. A patient's samples stay in one fold, and are
stratified by that patient's rarest class. Real sites cannot see each other's patients, so there a
patient's fold comes from the id alone, without stratification. `deploy local` uses the same folds
as a simulation.

Each fold is an ordinary run under `folds/`, and resumes like one. The whole run's scores,
`metrics.csv` and `predictions.csv` combine those of the folds. Validation samples are held out
once, and are in no fold. A source's own test set is left for `evaluate`. `--test-data`,
`--test-client`, `--split-file` and the audit cannot be combined with folds.

`compare` pairs methods by seed and fold, so one seed gives an interval. Folds share training
samples, so its variance has Nadeau and Bengio's correction.

Under `--folds sites`, only the list of classes and the columns' types are agreed by all sites
together. A simulation does not train on patients or duplicates that the held-out site also has.
Simulated sites (`--clients`) and methods without a global model are refused. On a large table, the
folds of `direct` and `logistic` run in parallel on `--workers` cores.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedtail.config.schema import Config, Data
from fedtail.data.dataset import TRAIN, UNUSED, Array
from fedtail.data.names import ordered_names
from fedtail.data.split.assignment import Split
from fedtail.data.split.holdout import (
    by_site,
    group_draws,
    grouped,
    keep_groups_apart,
    rarest_classes,
    strata_by_site,
)
from fedtail.errors import FedtailError
from fedtail.seeds import generator

NO_FOLD = 0


def fold_options(data: Data, sites: Sequence[str]) -> dict[int, dict[str, Any]]:
    """Return the data options that make each fold's run, by its number. Most runs have no folds.

    Where sites must share folds, they are dealt out by name, so that no site's rows decide that.
    """
    if data.fold is not None:
        return {}
    count = data.fold_count(len(sites))
    options: dict[int, dict[str, Any]] = {fold: {"fold": fold} for fold in range(1, count + 1)}
    if data.leaves_sites_out:
        for fold, own in options.items():
            own["test_clients"] = tuple(ordered_names(sites)[fold - 1 :: count])
    return options


def check_enough_sites(data: Data, sites: Sequence[str]) -> None:
    """Refuse to leave each site out where none would be left to train on."""
    if data.leaves_sites_out and len(sites) < 2:
        raise FedtailError(
            "--folds sites needs two sites or more, and this data has only one. To cross-validate "
            "within a site, give a number, such as --folds 5."
        )


def without_sites(split: Split, held_out: Sequence[str], sees_all: bool = True) -> Split:
    """Return the split that tests on all of these sites' samples.

    Other sites do not train on the same patients or on copies, as far as the data shows those.
    """
    owners = [owner for owner, name in enumerate(split.clients) if name in held_out]
    fold = split.testing_on(np.isin(split.owners, owners) & (split.sides != UNUSED))
    linked = replace(split.dataset, groups=split.dataset.groups_over_sites)
    remarks = keep_groups_apart(linked, fold.sides, sees_all)
    return replace(fold, remarks=[*fold.remarks, *remarks])


def folds_of(split: Split, config: Config, sees_all: bool = True) -> Array:
    """Return each sample's fold from 1 on, or `NO_FOLD` for one that is not for training.

    Folds are stratified by class, and keep groups whole. Unless the data set `sees_all` sites, a
    group may have samples elsewhere, so its fold goes by its id alone.
    """
    dataset, count, seed = split.dataset, config.data.folds, config.seed
    assert isinstance(count, int)
    folds = np.full(len(split.sides), NO_FOLD)
    rows = np.flatnonzero(split.sides == TRAIN)
    if dataset.groups is None:
        strata = strata_by_site(dataset)
        for name, owned in by_site(dataset, rows):
            rng = generator(seed, "folds", name)
            in_turn = np.concatenate([rng.permutation(of) for _, of in grouped(owned, strata)])
            folds[in_turn] = 1 + (rng.integers(count) + np.arange(len(in_turn))) % count
        return folds
    draws = group_draws(dataset.groups[rows], seed, "folds")
    if sees_all:
        strata = dataset.target.strata(dataset.labels)
        folds[rows] = 1 + _stratified_groups(draws, strata[rows], count)
    else:
        folds[rows] = 1 + (draws * count).astype(int).clip(max=count - 1)
    return folds


def _stratified_groups(draws: Array, strata: Array, count: int) -> Array:
    """Return each sample's fold from 0 on. Samples with the same draw are one group.

    A group goes by its rarest class, to the fold that has the fewest of that class so far. Rare
    classes come first, and of their groups the largest.
    """
    _, members = np.unique(draws, return_inverse=True)
    rarity, rarest, cases = rarest_classes(members, strata)
    group_sizes = np.bincount(members)

    fold_of_group = np.full(len(rarest), -1)
    fold_sizes = [0] * count
    samples_by_rarity = dict(grouped(np.arange(len(rarity)), rarity))
    for rank, groups in grouped(np.argsort(-cases, kind="stable"), rarest):
        placed = fold_of_group[members[samples_by_rarity[rank]]]
        held = np.bincount(placed[placed >= 0], minlength=count).tolist()
        for group in groups.tolist():
            _, _, fold = min(zip(held, fold_sizes, range(count), strict=True))
            fold_of_group[group] = fold
            held[fold] += int(cases[group])
            fold_sizes[fold] += int(group_sizes[group])
    folds: Array = fold_of_group[members]
    return folds
