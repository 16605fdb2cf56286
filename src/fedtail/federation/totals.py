"""The one way to add up over clients: uploads, tallies, answers, scores and set-up statistics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from fedtail.federation.messages import Grouped, Reply, Request, finite, size
from fedtail.methods.views import Tensors

#: A sum of sparse tensors with more cells than this is sparse too.
_LARGEST_DENSE = 1 << 23


@dataclass
class Total:
    """The weighted sum of clients' replies, in double precision and in their order of arrival."""

    sums: Grouped = field(default_factory=dict)
    #: Each contributor's reply, less what went into the sums.
    contributors: dict[str, Reply] = field(default_factory=dict)
    weight: float = 0.0
    #: Clients that were left out for NaN or infinity, and those that sent nothing usable.
    invalid: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    #: The samples that the replies counted, the invalid ones' too.
    samples: int = 0
    bytes_down: int = 0
    bytes_up: int = 0

    def add(self, group: str, tensors: Tensors, weight: float = 1.0) -> None:
        """Add one client's tensors to a group's sums."""
        sums = self.sums.setdefault(group, {})
        for key, tensor in tensors.items():
            if key not in sums:
                stays_sparse = tensor.is_sparse and tensor.numel() > _LARGEST_DENSE
                layout = torch.sparse_coo if stays_sparse else torch.strided
                sums[key] = torch.zeros(
                    tensor.shape, dtype=torch.float64, layout=layout, device=tensor.device
                )
            if sums[key].is_sparse:
                tensor = tensor.double().coalesce()
            sums[key].add_(tensor, alpha=weight)

    def mean(self, group: str) -> Tensors:
        """Return a group's sums over the contributors' total weight."""
        return {key: total / self.weight for key, total in self.sums.get(group, {}).items()}

    def shown(self, group: str) -> dict[str, Tensors]:
        """Return what each contributor showed in a group, for those that showed anything."""
        replies = self.contributors.items()
        return {name: reply.shown[group] for name, reply in replies if group in reply.shown}


class Clients(ABC):
    """Wherever the clients run: in this process, in workers, or at real sites."""

    #: Whoever holds held-out samples, with their number in each split.
    held_out: Mapping[str, Mapping[str, int]] = {}
    #: Names in `held_out` that stand for a benchmark's samples, which are no client's.
    stand_ins: frozenset[str] = frozenset()

    @property
    def hosts(self) -> "Clients":
        """The clients themselves, under any masks and noise."""
        return self

    @abstractmethod
    def replies(self, request: Request, names: Sequence[str], everyone: bool) -> Iterator[Reply]:
        """Return these clients' replies in order, less any that failed.

        With `everyone`, a client that cannot reply stops the run.
        """

    def postpone(self, work: Callable[[], None]) -> None:
        """Do work that asks clients: now, or with the next request where that saves a trip."""
        work()

    def total(
        self,
        request: Request,
        names: Sequence[str],
        *,
        weights: Mapping[str, float] | None = None,
        everyone: bool = False,
        onto: Total | None = None,
    ) -> Total:
        """Ask these clients, and add their replies up as they arrive, perhaps `onto` a total."""
        total = onto or Total()
        replied = set()
        for reply in self.replies(request, names, everyone):
            replied.add(reply.client)
            payload = reply.tensors()
            total.samples += reply.samples
            if reply.client not in self.stand_ins:
                total.bytes_up += size(payload)
            if not finite(payload):
                total.invalid.append(reply.client)
                continue
            weight = 1.0 if weights is None else weights[reply.client]
            for group, tensors in reply.summed.items():
                total.add(group, tensors, weight)
            reply.summed = {}
            total.contributors[reply.client] = reply
            total.weight += weight
        total.absent += [name for name in names if name not in replied]
        total.bytes_down += request.size() * len(set(names) - self.stand_ins)
        return total
