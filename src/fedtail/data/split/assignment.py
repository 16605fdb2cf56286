"""Each sample's side and client. The result depends on the seed and never on the method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedtail.config.schema import Config
from fedtail.data.dataset import (
    NOBODY,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Array,
    Dataset,
    hash_arrays,
)
from fedtail.data.split import holdout, partition
from fedtail.data.split.census import POOLED, Census
from fedtail.errors import FedtailError, listing
from fedtail.seeds import generator

#: With fewer test samples, the 95% interval of a recall can be over 40 points wide.
_ENOUGH_TO_JUDGE = 20


@dataclass(frozen=True)
class Split:
    """Who holds which samples of a data set. Held-out samples may belong to nobody."""

    dataset: Dataset
    clients: Sequence[str]
    owners: Array
    sides: Array
    type: int | str
    remarks: Sequence[str] = ()

    @cached_property
    def counts(self) -> Array:
        """Training samples by client and class."""
        train = self.sides == TRAIN
        shape = len(self.clients), len(self.dataset.classes)
        cells = self.owners[train] * shape[1] + self.dataset.labels[train]
        return np.bincount(cells, minlength=shape[0] * shape[1]).reshape(shape)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of who holds what."""
        used = self.sides != UNUSED
        holding = np.unique(self.owners[used & (self.owners != NOBODY)])
        names = [self.clients[owner] for owner in holding]
        owners = np.where(used, np.searchsorted(holding, self.owners, side="right"), 0)
        return hash_arrays(names, owners.astype(np.int64), self.sides)

    @cached_property
    def census(self) -> Census:
        held = (int((self.sides == side).sum()) for side in (VALIDATION, TEST))
        return Census(self.dataset.classes, self.clients, self.counts, self.type, *held)

    def shards(self) -> dict[str, Array]:
        """The training rows of each client that has any."""
        rows = np.flatnonzero(self.sides == TRAIN)
        return {self.clients[owner]: own for owner, own in holdout.grouped(rows, self.owners)}

    def pooled(self) -> "Split":
        """The same samples, with all training ones at one client. Test samples keep their sites."""
        clients = [*(name for name in self.clients if name != POOLED), POOLED]
        moved = np.array([*map(clients.index, self.clients), NOBODY])[self.owners]
        owners = np.where(self.sides == TRAIN, len(clients) - 1, moved)
        used = np.unique(owners[(owners != NOBODY) & (self.sides != UNUSED)])
        owners = np.where(np.isin(owners, used), np.searchsorted(used, owners), NOBODY)
        return replace(self, clients=[clients[at] for at in used], owners=owners, type=POOLED)

    def notices(self) -> list[str]:
        """What a user should know before trusting this split."""
        notices = [*self.dataset.notices, *self.remarks]
        held = np.bincount(
            self.owners[(self.owners != NOBODY) & (self.sides != UNUSED)],
            minlength=len(self.clients),
        )
        if len(empty := np.array(self.clients, object)[held == 0]):
            notices.append(f"Skipping {len(empty):,} clients with no samples: {listing(empty, 5)}.")
        tested = np.bincount(
            self.dataset.labels[self.sides == TEST], minlength=len(self.dataset.classes)
        )
        notices += class_notices(self.dataset.classes, self.counts.sum(axis=0), tested)
        hashes = self.dataset.sample_hashes
        if twins := int(np.isin(hashes[self.sides == TEST], hashes[self.sides == TRAIN]).sum()):
            notices.append(
                f"Warning: {twins:,} of the {tested.sum():,} test samples are exact duplicates of "
                "training samples, which flatters the scores if they are copies of one record."
            )
        return notices


def class_notices(classes: Sequence[str], trained: Array | None, tested: Array) -> list[str]:
    names, notices = np.array(classes, object), []
    for side, counts in (("training", trained), ("test", tested)):
        if counts is not None and not counts.all():
            notices.append(f"Classes with no {side} sample: {listing(names[counts == 0])}.")
    if (few := (tested > 0) & (tested < _ENOUGH_TO_JUDGE)).any():
        counted = (f"{name} ({count})" for name, count in zip(names[few], tested[few], strict=True))
        notices.append(f"Warning: too few test samples to judge these classes: {listing(counted)}.")
    return notices


def make_split(dataset: Dataset, config: Config) -> Split:
    """Hold out the test set, cut the long tail, hold out validation, then deal out the rest."""
    options, seed, labels = config.partition, config.seed, dataset.labels
    classes = len(dataset.classes)
    given = dataset.sides
    sides = np.full(len(labels), TRAIN, np.int8) if given is None else given.copy()
    owners = np.full(len(labels), NOBODY) if dataset.owners is None else dataset.owners.copy()

    def shuffled(purpose: str) -> Iterator[tuple[int, Array]]:
        for label, rows in holdout.grouped(np.flatnonzero(sides == TRAIN), labels):
            yield label, generator(seed, purpose, label).permutation(rows)

    def counts() -> Array:
        return np.bincount(labels[sides == TRAIN], minlength=classes)

    def hold_out(side: int, share: float) -> None:
        if dataset.groups is not None:
            holdout.by_group(dataset, sides, side, share, seed)
        else:
            holdout.stratified(dataset, sides, side, share, seed)

    holdout.by_client(dataset, sides, config.data.test_clients)
    if (
        config.data.test_source is None
        and not config.data.test_clients
        and not (sides == TEST).any()
    ):
        hold_out(TEST, config.data.test_share)
    remarks = holdout.keep_groups_apart(dataset, sides)
    if config.data.validation_per_class and dataset.groups is not None:
        raise FedtailError("data.validation_per_class would split groups. Use --validation.")
    if config.data.validation_per_class and not (sides == VALIDATION).any():
        # Taken before the cut, this gives a balanced validation set that costs the tail nothing.
        for _, rows in shuffled("balanced validation"):
            sides[rows[: min(config.data.validation_per_class, len(rows) // 2)]] = VALIDATION
    if options.imbalance is not None:
        kept = partition.long_tail(counts(), options.imbalance, options.profile)
        for label, rows in shuffled("long tail"):
            sides[rows[kept[label] :]] = UNUSED
    if config.data.validation and not (sides == VALIDATION).any():
        hold_out(VALIDATION, config.data.validation)
    if options.clients is None:
        return Split(dataset, dataset.sites, owners, sides, "natural", remarks)

    clients = options.clients
    if options.local_imbalance is not None:
        kind = 3
        table = partition.spread_rotated(
            counts(), clients, options.local_imbalance, options.profile
        )
    elif isinstance(options.alpha, float):
        kind = 2
        rng = generator(seed, "dirichlet")
        table = partition.spread_dirichlet(counts(), clients, options.alpha, rng)
    else:
        kind, table = 1, partition.spread_evenly(counts(), clients)
    owners[:] = NOBODY  # Any clients of the data's own give way to the simulated ones.
    for label, rows in shuffled("deal"):
        holders = np.repeat(np.arange(clients), table[:, label])
        owners[rows[: len(holders)]] = holders
        sides[rows[len(holders) :]] = UNUSED
    names = [f"c{index:0{len(str(clients - 1))}}" for index in range(clients)]
    return Split(dataset, names, owners, sides, kind, remarks)
