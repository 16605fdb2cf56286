"""Each training sample's fold, for cross-validation."""

import numpy as np

from fedtail.config.schema import Config
from fedtail.data.dataset import TRAIN, Array
from fedtail.data.split.assignment import Split
from fedtail.data.split.holdout import by_site, group_draws, grouped, rarest_classes, strata_by_site
from fedtail.seeds import generator

NO_FOLD = 0


def folds_of(split: Split, config: Config, sees_all: bool = True) -> Array:
    """Return each sample's fold from 1 on, or `NO_FOLD` for one that is not for training.

    Folds are stratified by class, and keep groups whole. Unless the data set `sees_all` sites, a
    group may have samples elsewhere, so its fold goes by its id alone.
    """
    dataset, count, seed = split.dataset, config.data.folds, config.seed
    assert count is not None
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
