"""`Site`: rows, a policy and a memory for the run. Simulated and real sites are the one class."""

import math
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fedtail.data.dataset import Array
from fedtail.data.feed import Feed
from fedtail.data.row_hashes import array_hashes
from fedtail.sums.policy import Policy
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import Reply, Side, SideSizes, Statistic

if TYPE_CHECKING:
    from fedtail.sums.learner import Learner
    from fedtail.sums.loaded_model import LoadedModel
    from fedtail.sums.raw_data import RawData

Cached = TypeVar("Cached")

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Samples:
    """The encoded data in one process: a real site's own, or in a simulation every site's."""

    #: As a `Feed` keeps them.
    inputs: Array
    labels: Array
    #: Each site's training rows.
    shards: Mapping[str, Array]
    #: Each site's held-out rows, by side.
    held_out: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    #: A hash of each sample's group, if samples have groups.
    groups: Array | None = None
    #: For a table: a hash of each row's cells as they were read.
    hashes: Array | None = None
    #: A teacher's logits for each training sample, if the method has a teacher.
    teacher_logits: Array | None = None
    #: As in `Dataset`.
    subgroups: Mapping[str, Array] = field(default_factory=dict)
    carried: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def by_side(self, site: str) -> dict[str, Array]:
        """Return a site's rows on each side that it has."""
        training = {"training": self.shards[site]} if site in self.shards else {}
        return {**training, **self.held_out.get(site, {})}


class Holdings:
    """What the sites in one process share: their samples, a device, and things built on those."""

    def __init__(
        self,
        schema: Schema,
        samples: Samples,
        device: torch.device = _CPU,
        augment: str = "none",
        learner: "Learner | None" = None,
    ) -> None:
        """The `learner` gives the modules into which models are loaded to be scored."""
        self.learner = learner
        self.schema = schema
        self.samples = samples
        self.device = device
        self.augment = augment
        self._cache: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Holdings, (self.schema, self.samples, self.device, self.augment, self.learner)

    @cached_property
    def feed(self) -> Feed:
        """What cuts batches of model inputs from the samples."""
        schema = self.schema
        return Feed(
            schema.preprocessing, self.samples.inputs, self.device, schema.dtype, self.augment
        )

    @cached_property
    def labels(self) -> Tensor:
        return torch.from_numpy(self.samples.labels).to(self.device)

    @cached_property
    def model(self) -> "LoadedModel":
        """The one model that all the sites here take turns to use."""
        assert self.learner is not None
        return self.learner.loaded(self)

    @property
    def training_groups(self) -> Array | None:
        """Each sample's group as a learner sees it, which is None if only test samples have any."""
        return None if self.schema.groups_only_in_test else self.samples.groups

    @property
    def input_values(self) -> int:
        """The number of values that a model gets for one sample."""
        return math.prod(self.schema.preprocessing.shape)

    def cached(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        """Return what `make` gave when this key was first asked for in this process."""
        if key not in self._cache:
            self._cache[key] = make()
        found: Cached = self._cache[key]
        return found


class Rows:
    """A site's rows on one side of its split. Tensors are on the site's device."""

    def __init__(self, holdings: Holdings, positions: Array) -> None:
        self._holdings = holdings
        #: Their positions among the process's samples.
        self.positions = positions
        self._on_device = torch.from_numpy(positions).to(holdings.device)

    def __len__(self) -> int:
        return len(self.positions)

    def inputs(self, which: Tensor | slice = slice(None)) -> Tensor:
        """Return the scaled inputs of the rows that `which` selects, as (row, *inputs.shape)."""
        return self._holdings.feed.batch(self._on_device[which])

    @cached_property
    def labels(self) -> Tensor:
        """Each row's class. With several labels, (row, label) with 1, 0, or −1 for unknown."""
        return self._holdings.labels[self._on_device]

    @cached_property
    def groups(self) -> Tensor | None:
        """A number for each row's patient, the same at every site. None if rows have no groups."""
        groups = self._holdings.training_groups
        return None if groups is None else self._as_tensor(groups[self.positions])

    @cached_property
    def hashes(self) -> Tensor:
        """A hash of each row's inputs as they were read, the same at every site."""
        samples = self._holdings.samples
        if samples.hashes is not None:
            return self._as_tensor(samples.hashes[self.positions])
        return self._as_tensor(array_hashes(samples.inputs, self.positions))

    def _as_tensor(self, numbers: Array) -> Tensor:
        return torch.from_numpy(numbers.view(np.int64)).to(self._holdings.device)


@dataclass
class Site:
    """One holder of rows, as a statistic sees it."""

    name: str
    policy: Policy
    #: Its data once the schema is agreed, and before that.
    _holdings: Holdings | None = None
    _raw: "RawData | None" = None
    #: What it must remember between exchanges and cannot work out again, such as a model that it
    #: has trained. A real site keeps this on disk.
    memory: MutableMapping[str, Any] = field(default_factory=dict)

    @property
    def holdings(self) -> Holdings:
        assert self._holdings is not None, "the schema is not agreed yet"
        return self._holdings

    @property
    def raw(self) -> "RawData":
        assert self._raw is not None, "rows are read unscaled only while the schema is agreed"
        return self._raw

    @property
    def schema(self) -> Schema:
        return self.holdings.schema

    @property
    def device(self) -> torch.device:
        return _CPU if self._holdings is None else self._holdings.device

    @property
    def sizes(self) -> SideSizes:
        """Its number of rows on each side of its split. None are known before the schema is."""
        if self._holdings is None:
            return {}
        by_side = self._holdings.samples.by_side(self.name)
        return {side: len(rows) for side, rows in by_side.items()}

    def rows(self, side: Side = "training") -> Rows:
        """Return its rows on one side of its split."""
        holdings = self.holdings
        return self.cached(side, lambda: Rows(holdings, holdings.samples.by_side(self.name)[side]))

    def cached(self, key: Hashable, make: Callable[[], Cached]) -> Cached:
        """Return what `make` gave when this site last asked for this key, or else call it.

        A restart or another worker process starts with an empty cache. So keep here only what can
        be computed again from a statistic's own arguments, such as the rows' bins.
        """
        return self.holdings.cached((self.name, key), make)


def answer(statistic: Statistic, sites: Sequence[Site]) -> list[Reply]:
    """Return the reply that each of the sites in one process lets leave. Some may be empty."""
    concerned = [site for site in sites if statistic.is_for(site.name, site.sizes)]
    for site in concerned:
        for item in (*statistic.named_items(), *statistic.implied_items()):
            site.policy.check_allowed(item)
    found = {}
    if concerned:
        found = {reply.site: reply for reply in statistic.replies(concerned)}
    return [site.policy.release(found.get(site.name, Reply(site.name))) for site in sites]
