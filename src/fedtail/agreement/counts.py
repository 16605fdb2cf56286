"""The statistics that count a site's samples: in all, by class, and held out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from fedtail.data.targets import Target, target_of
from fedtail.privacy.accounting import unit_weights
from fedtail.sums.checks import MOST_SAMPLES, counted
from fedtail.sums.noise import COUNT_SHARE
from fedtail.sums.site import Site
from fedtail.sums.statistic import (
    HELD_OUT,
    Entry,
    Item,
    Layout,
    Level,
    RejectedError,
    Reply,
    SideSizes,
    Statistic,
    Tensors,
)

SAMPLE_COUNT = Item("sample count", "its number of training samples", "one number", Level.CLEAR)
CLASS_COUNTS = Item(
    "class counts",
    "how many training samples it has of each class",
    "a count for each class",
    optional=True,
    whole_classes=True,
)
HELD_OUT_COUNTS = Item(
    "held-out counts",
    "how many test and validation samples it has of each class",
    "two counts for each class",
)
NOISY_CLASS_COUNTS = Item(
    CLASS_COUNTS.name,
    "how many training samples it has of each class, with noise",
    "a number for each class",
    budget_share=COUNT_SHARE,
)
#: The detail of a key under which a site adds 1 for each class or side that it has any samples of.
HOLDERS = "holders"
IMPOSSIBLE = "its summary cannot be that of its samples"


@dataclass(frozen=True)
class SetUpStatistic(Statistic):
    """A statistic of the raw data, which is asked before anyone knows a site's sizes."""

    #: The sites that leave it unanswered, as when they are excluded or do not allow it.
    except_at: tuple[str, ...] = field(default=(), kw_only=True)

    def is_for(self, site: str, sides: Collection[str]) -> bool:
        return site not in self.except_at

    def treats_alike(self, sites: Collection[str]) -> bool:
        return len({site in self.except_at for site in sites}) == 1

    def replies(self, sites: Sequence[Site]) -> list[Reply]:
        return [self.reply(site) for site in sites]

    def reply(self, site: Site) -> Reply:
        """Return one site's reply."""
        return Reply(site.name, self.compute(site))


@dataclass(frozen=True)
class SampleCount(SetUpStatistic):
    """Each site's number of training samples, by which it is weighed and ordered."""

    name = "sample count"
    items = (SAMPLE_COUNT,)

    def shown_layout(self) -> Layout:
        return {SAMPLE_COUNT.name: Entry((), torch.int64)}

    def reply(self, site: Site) -> Reply:
        samples = torch.tensor(len(site.raw.rows(site.name)))
        return Reply(site.name, shown={SAMPLE_COUNT.name: samples})

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        counted(int(reply.shown[SAMPLE_COUNT.name]), 0, MOST_SAMPLES, "samples")


@dataclass(frozen=True)
class _Tallies(SetUpStatistic):
    """Tallies by the agreed classes. Without masks, the server also reads each site's own."""

    classes: tuple[str, ...]
    multi_label: bool

    @property
    def target(self) -> Target:
        return target_of(self.classes, self.multi_label)

    def _tally(self, site: Site, side: str) -> torch.Tensor:
        return torch.from_numpy(site.raw.tally(site.name, side, self.target)).long()

    def check(self, reply: Reply, sizes: SideSizes) -> None:
        for key, tally in reply.shown.items():
            counted(int(tally.min()), 0, MOST_SAMPLES, "samples")
            counted(int(tally.max()), 0, MOST_SAMPLES, "samples")
            has_too_many_marks = (self.target.unknown(tally.numpy()) < 0).any()
            if has_too_many_marks or not torch.equal(tally, reply.summed[key]):
                raise RejectedError(IMPOSSIBLE)


@dataclass(frozen=True)
class ClassCounts(_Tallies):
    """The tally of the training samples."""

    name = "class counts"
    items = (CLASS_COUNTS,)

    def layout(self) -> Layout:
        holders = Entry((len(self.classes),), torch.int64)
        return self.shown_layout() | {CLASS_COUNTS.key(HOLDERS): holders}

    def shown_layout(self) -> Layout:
        return {CLASS_COUNTS.key("training"): Entry((self.target.tally_size,), torch.int64)}

    def reply(self, site: Site) -> Reply:
        tally = self._tally(site, "training")
        shown = {CLASS_COUNTS.key("training"): tally}
        is_held = (tally[: len(self.classes)] > 0).long()
        return Reply(site.name, shown | {CLASS_COUNTS.key(HOLDERS): is_held}, shown)


@dataclass(frozen=True)
class HeldOutCounts(_Tallies):
    """The tallies of the validation and test samples."""

    name = "held-out counts"
    items = (HELD_OUT_COUNTS,)

    def layout(self) -> Layout:
        holders = Entry((len(HELD_OUT),), torch.int64)
        return self.shown_layout() | {HELD_OUT_COUNTS.key(HOLDERS): holders}

    def shown_layout(self) -> Layout:
        tally = Entry((self.target.tally_size,), torch.int64)
        return {HELD_OUT_COUNTS.key(side): tally for side in HELD_OUT}

    def reply(self, site: Site) -> Reply:
        shown = {HELD_OUT_COUNTS.key(side): self._tally(site, side) for side in HELD_OUT}
        is_held = torch.tensor([int(tally.any()) for tally in shown.values()])
        return Reply(site.name, shown | {HELD_OUT_COUNTS.key(HOLDERS): is_held}, shown)


@dataclass(frozen=True)
class NoisyClassCounts(SetUpStatistic):
    """All that a private run asks before its learner does: each class's training units."""

    #: Sites' ledgers store this name.
    name = "count"
    items = (NOISY_CLASS_COUNTS,)
    classes: int

    def layout(self) -> Layout:
        return {NOISY_CLASS_COUNTS.name: Entry((self.classes,))}

    def compute(self, site: Site) -> Tensors:
        dataset, rows = site.raw.dataset, site.raw.rows(site.name)
        weights = unit_weights(None if dataset.groups is None else dataset.groups[rows], len(rows))
        counts = np.bincount(dataset.labels[rows], weights, len(dataset.classes))
        return {NOISY_CLASS_COUNTS.name: torch.from_numpy(counts).double()}
