"""Each sample's side and client. The result depends on the seed and never on the method."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fedtail.config.schema import Config, Partition
from fedtail.data.dataset import (
    NOBODY,
    SIDES,
    TEST,
    TRAIN,
    UNUSED,
    VALIDATION,
    Array,
    Dataset,
    hash_arrays,
)
from fedtail.data.left_out import Reason, unused_count
from fedtail.data.patients.grouping import copies_elsewhere
from fedtail.data.split import holdout, partition
from fedtail.data.split.census import POOLED, Census
from fedtail.errors import FedtailError, listing
from fedtail.events import Notice
from fedtail.seeds import generator

#: With fewer test samples, the 95% interval of a recall can be over 40 points wide.
_ENOUGH_TO_JUDGE = 20
#: Up to this many clients may outnumber the samples. Those that get none are skipped.
_IDLE_CLIENTS = 1000
IF_EMPTY = "An empty cell means unknown. If it means no, add --set data.empty_label=no."


@dataclass(frozen=True)
class Split:
    """Who holds which samples of a data set. Held-out samples may belong to nobody."""

    dataset: Dataset
    clients: Sequence[str]
    owners: Array
    sides: Array
    type: int | str
    #: What making the split left out: in words, and as rows by their `Reason`.
    remarks: Sequence[Notice] = ()
    left_out: Mapping[str, int] = field(default_factory=dict)
    #: Unused rows that a server may hold: those of `server_per_class`, and those cut from the tail.
    at_server: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    cut: Array = field(default_factory=lambda: np.zeros(0, np.int64))

    @cached_property
    def tallies(self) -> Array:
        """Each client's tally of training samples."""
        training = self.sides == TRAIN
        labels, owners = self.dataset.labels[training], self.owners[training]
        return self.dataset.target.tally_by_holder(labels, owners, len(self.clients))

    @property
    def counts(self) -> Array:
        """Training samples by client and class."""
        return self.dataset.target.cases(self.tallies)

    @property
    def has_own_sites(self) -> bool:
        """Whether the clients are the data's own sites, and not ones that rows were dealt to."""
        return self.census.has_real_sites and set(self.clients) <= set(self.dataset.sites)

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
        validation = int((self.sides == VALIDATION).sum())
        target = self.dataset.target
        tested = target.tally(self.dataset.labels[self.sides == TEST])
        return Census(
            target.classes,
            self.clients,
            self.tallies,
            self.type,
            validation,
            tested,
            multi_label=target.multi_label,
        )

    @cached_property
    def shards(self) -> dict[str, Array]:
        """The training rows of each client that has any."""
        return self._rows_by_client(TRAIN)

    @cached_property
    def held_out(self) -> dict[str, dict[str, Array]]:
        """The validation and test rows of each client that has any."""
        found: dict[str, dict[str, Array]] = {}
        for side in (VALIDATION, TEST):
            for name, rows in self._rows_by_client(side).items():
                found.setdefault(name, {})[SIDES[side]] = rows
        return {name: found[name] for name in self.clients if name in found}

    def unowned(self, side: int) -> Array:
        """Return the rows on a side that belong to no client."""
        return np.flatnonzero((self.sides == side) & (self.owners == NOBODY))

    def _rows_by_client(self, side: int) -> dict[str, Array]:
        rows = np.flatnonzero((self.sides == side) & (self.owners != NOBODY))
        return {self.clients[owner]: owned for owner, owned in holdout.grouped(rows, self.owners)}

    def testing_on(self, rows: Array) -> "Split":
        """Return the same split with the marked samples, such as a fold's, on the test side."""
        return replace(self, sides=np.where(rows, TEST, self.sides).astype(self.sides.dtype))

    def pooled(self) -> "Split":
        """Return the same split with all training samples at one client. Test ones stay put."""
        clients = [*(name for name in self.clients if name != POOLED), POOLED]
        moved = np.array([*map(clients.index, self.clients), NOBODY])[self.owners]
        owners = np.where(self.sides == TRAIN, len(clients) - 1, moved)
        used = np.unique(owners[(owners != NOBODY) & (self.sides != UNUSED)])
        owners = np.where(np.isin(owners, used), np.searchsorted(used, owners), NOBODY)
        return replace(self, clients=[clients[at] for at in used], owners=owners, type=POOLED)

    def notices(self, could_fold: bool = True) -> list[Notice]:
        """Return what a user should know before trusting this split.

        Folds are advised only if the run's other options say that it `could_fold`.
        """
        dataset = self.dataset
        texts = []
        holders = self.shards.keys() | self.held_out.keys()
        empty = [name for name in self.clients if name not in holders]
        if empty:
            texts.append(f"Skipping {len(empty):,} clients with no samples: {listing(empty, 5)}.")
        has_own_test_set = dataset.sides is not None and (dataset.sides == TEST).any()
        could_fold = could_fold and not has_own_test_set and self.type != "file"
        texts += census_warnings(self.census, could_fold)
        is_tested = self.sides == TEST
        if is_tested.any():
            is_apart = copies_elsewhere(dataset, self.sides, is_tested | (self.sides == TRAIN))
            texts += copy_warnings(int((is_apart & is_tested).sum()), self.census.test)
        return [*dataset.notices, *self.remarks, *map(Notice, texts)]


def census_warnings(census: Census, could_fold: bool) -> list[str]:
    """Return sentences about classes with too few samples. With no test side, folds test on all."""
    trained = census.totals
    texts = []
    always = np.array(census.classes, object)[census.target.others(census.tally) == 0]
    if census.multi_label and len(always):
        texts.append(f"Warning: no training sample is known to lack {listing(always)}. {IF_EMPTY}")
    if not census.test:
        return texts + class_warnings(census.classes, None, trained)
    texts += class_warnings(census.classes, trained, census.tested)
    if could_fold and ((census.tested < _ENOUGH_TO_JUDGE) & (trained > census.tested)).any():
        texts.append("To score those classes on all their samples, add --folds 5.")
    return texts


def copy_warnings(copied: int, tested: int) -> list[str]:
    """Return a warning if some of the test samples have copies among the training samples."""
    if not copied:
        return []
    return [
        f"Warning: {copied:,} of the {tested:,} test samples are exact duplicates of training "
        "samples, which flatters the scores if they are copies of one record."
    ]


def options_allow_folds(config: Config) -> bool:
    """Return whether `--folds` could be added to these options."""
    data = config.data
    has_test_set = data.folds or data.test_source or data.test_clients
    return not (has_test_set or config.privacy.epsilon or config.scoring.audit_every)


def class_warnings(classes: Sequence[str], trained: Array | None, tested: Array) -> list[str]:
    """Return sentences about the classes that have no samples on a side, or too few to judge."""
    names = np.array(classes, object)
    texts = []
    for side, counts in (("training", trained), ("test", tested)):
        if counts is not None and not counts.all():
            texts.append(f"Classes with no {side} sample: {listing(names[counts == 0])}.")
    few = (tested > 0) & (tested < _ENOUGH_TO_JUDGE)
    if few.any():
        counted = (f"{name} ({count})" for name, count in zip(names[few], tested[few], strict=True))
        texts.append(f"Warning: too few test samples to judge these classes: {listing(counted)}.")
    return texts


def make_split(
    dataset: Dataset,
    config: Config,
    *,
    sees_all: bool = True,
    holds_out: bool = True,
    ids_are_shared: bool = False,
) -> Split:
    """Hold out the test set, cut the long tail, hold out validation, then deal out the rest.

    A real site makes its own split here too. Its data set does not `sees_all` sites, and its file
    may say that it `holds_out` no share of its samples. Where its groups' `ids_are_shared` with
    other sites, each id alone decides its side, so that all sites agree. A simulation does the same
    where a group column was named, and some group has samples at several sites.
    """
    data, options, seed = config.data, config.partition, config.seed
    if sees_all and data.named_group is not None:
        ids_are_shared = holdout.groups_span_sites(dataset)
    size = len(dataset.labels)
    sides = np.full(size, TRAIN, np.int8) if dataset.sides is None else dataset.sides.copy()

    def hold_out(side: int, share: float) -> None:
        # At a private run's site, one sample on a side must not decide what happens to the others.
        goes_by_data = sees_all or dataset.units is None
        if not (holds_out and share) or (goes_by_data and (sides == side).any()):
            return
        if dataset.units is not None:
            holdout.by_unit(dataset.units, sides, side, share, seed)
        elif dataset.groups is None:
            holdout.stratified(dataset, sides, side, share, seed, sees_all)
        else:
            training = sides == TRAIN
            if ids_are_shared:
                holdout.by_unit(dataset.groups, sides, side, share, seed)
            else:
                holdout.stratified_groups(dataset, sides, side, share, seed)
            if sees_all:
                holdout.at_least_one_group(dataset.groups, sides, side, seed)
                holdout.keep_each_class(dataset, sides, training)

    left_out: Counter[str] = Counter()

    def count_newly_unused(reason: Reason) -> None:
        left_out[reason] += unused_count(sides) - unused_count(dataset.sides) - left_out.total()

    remarks = []
    if data.folds:
        remarks += _set_test_samples_aside(sides)
    elif data.test_clients:
        holdout.by_client(dataset, sides, data.test_clients, sees_all)
    elif data.test_source is None:
        hold_out(TEST, data.test_share)
    count_newly_unused(Reason.OWN_TEST_SET)
    remarks += holdout.keep_groups_apart(dataset, sides, sees_all)
    if data.validation_per_class:
        if data.named_group is not None:
            raise FedtailError("data.validation_per_class would split groups. Use --validation.")
        if not (sides == VALIDATION).any():
            per_class = data.validation_per_class
            sides[_balanced(dataset, sides, per_class, seed, "balanced validation")] = VALIDATION
        remarks += holdout.keep_groups_apart(dataset, sides)
    count_newly_unused(Reason.SHARED_WITH_HELD_OUT)
    at_server = np.zeros(0, np.int64)
    if data.server_per_class:
        at_server = _balanced(dataset, sides, data.server_per_class, seed, "server")
        sides[at_server] = UNUSED
    count_newly_unused(Reason.AT_SERVER)
    before_cut = sides.copy()
    if options.imbalance is not None:
        counts = _training_counts(dataset, sides)
        kept = partition.long_tail(counts, options.imbalance, options.profile)
        for label, rows in _shuffled_classes(dataset, sides, seed, "long tail"):
            sides[rows[kept[label] :]] = UNUSED
    count_newly_unused(Reason.LONG_TAIL)
    cut = np.flatnonzero(sides != before_cut)
    hold_out(VALIDATION, data.validation)

    # Any clients of the data's own give way to simulated ones.
    owners = np.full(size, NOBODY)
    if options.clients is None:
        owners = owners if dataset.owners is None else dataset.owners.copy()
        return Split(
            dataset, dataset.sites, owners, sides, "natural", remarks, left_out, at_server, cut
        )
    samples = int((sides == TRAIN).sum())
    if options.clients > max(samples, _IDLE_CLIENTS):
        raise FedtailError(
            f"There are {samples:,} training samples for {options.clients:,} clients. "
            "Lower --clients."
        )
    kind, table = _spread(_training_counts(dataset, sides), options.clients, options, seed)
    for label, rows in _shuffled_classes(dataset, sides, seed, "deal"):
        holders = np.repeat(np.arange(options.clients), table[:, label])
        owners[rows[: len(holders)]] = holders
        sides[rows[len(holders) :]] = UNUSED
    count_newly_unused(Reason.LONG_TAIL)
    digits = len(str(options.clients - 1))
    names = [f"c{index:0{digits}}" for index in range(options.clients)]
    return Split(dataset, names, owners, sides, kind, remarks, left_out, at_server, cut)


def _set_test_samples_aside(sides: Array) -> list[Notice]:
    """Leave a source's own test samples out of a cross-validation, and say so."""
    is_tested = sides == TEST
    if not is_tested.any():
        return []
    sides[is_tested] = UNUSED
    text = (
        f"The data's own {is_tested.sum():,} test samples are in no fold. To score them, use "
        "fedtail evaluate."
    )
    return [Notice(text)]


def _balanced(dataset: Dataset, sides: Array, per_class: int, seed: int, purpose: str) -> Array:
    """Return so many training rows of each class, and at most half of a class.

    They are taken before the long-tail cut, where they cost the tail nothing.
    """
    taken = np.zeros(len(sides), bool)
    for _, rows in _shuffled_classes(dataset, sides, seed, purpose):
        taken[rows[: min(per_class, len(rows) // 2)]] = True
    return np.flatnonzero(taken)


def _spread(counts: Array, clients: int, options: Partition, seed: int) -> tuple[int, Array]:
    """Return the benchmark's type, and how many samples of each class each client gets."""
    if options.local_imbalance is not None:
        imbalance, profile = options.local_imbalance, options.profile
        return 3, partition.spread_rotated(counts, clients, imbalance, profile)
    if options.classes_each is not None:
        rng = generator(seed, "classes each")
        return 2, partition.spread_few_classes(counts, clients, options.classes_each, rng)
    if isinstance(options.alpha, float):
        rng = generator(seed, "dirichlet")
        if options.equal_sizes:
            return 2, partition.spread_equal_sizes(counts, clients, options.alpha, rng)
        return 2, partition.spread_dirichlet(counts, clients, options.alpha, rng)
    return 1, partition.spread_evenly(counts, clients)


def _training_counts(dataset: Dataset, sides: Array) -> Array:
    target = dataset.target
    return np.bincount(target.strata(dataset.labels)[sides == TRAIN], minlength=len(target))


def _shuffled_classes(
    dataset: Dataset, sides: Array, seed: int, purpose: str
) -> Iterator[tuple[int, Array]]:
    """Yield each class's training rows in a random order."""
    strata = dataset.target.strata(dataset.labels)
    for label, rows in holdout.grouped(np.flatnonzero(sides == TRAIN), strata):
        yield label, generator(seed, purpose, label).permutation(rows)
