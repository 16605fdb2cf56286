"""`Total`: the sum of the sites' replies to one statistic."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from fedtail.privacy.name_tables import NameCounts
from fedtail.sums.statistic import Item, Reply, Tensors, under

#: A sum of sparse tensors with more cells than this is sparse too.
_LARGEST_DENSE = 1 << 23


@dataclass
class Total:
    """The weighted sum of replies, in double precision and in the order that sites were asked."""

    #: By the keys of the statistic's layout.
    sums: Tensors = field(default_factory=dict)
    names: NameCounts = field(default_factory=Counter)
    #: The reply of each site that is in the sums, less its `summed` tensors. Under masks it holds
    #: only what the site sent in the clear.
    by_site: dict[str, Reply] = field(default_factory=dict)
    #: The summed weight of those sites.
    weight: float = 0.0
    #: Sites that were left out for NaN or infinity, and those that sent nothing usable.
    invalid: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)

    def add(self, tensors: Tensors, weight: float = 1.0) -> None:
        """Add one site's tensors to the sums."""
        for key, tensor in tensors.items():
            if key not in self.sums:
                stays_sparse = tensor.is_sparse and tensor.numel() > _LARGEST_DENSE
                layout = torch.sparse_coo if stays_sparse else torch.strided
                self.sums[key] = torch.zeros(
                    tensor.shape, dtype=torch.float64, layout=layout, device=tensor.device
                )
            if self.sums[key].is_sparse:
                tensor = tensor.double().coalesce()
            self.sums[key].add_(tensor, alpha=weight)

    def include(self, reply: Reply, weight: float = 1.0) -> None:
        """Add a site's reply, and keep what is not summed."""
        self.add(reply.summed, weight)
        if reply.names:
            self.names.update(reply.names)
        reply.summed = {}
        self.by_site[reply.site] = reply
        self.weight += weight

    def mean(self, item: Item) -> Tensors:
        """Return an item's sums over the sites' total weight, by their details."""
        return {key: total / self.weight for key, total in under(item, self.sums).items()}

    def shown(self, item: Item) -> dict[str, Tensors]:
        """Return each site's own tensors of an item by their details, for those that showed any."""
        by_site = {name: under(item, reply.shown) for name, reply in self.by_site.items()}
        return {name: tensors for name, tensors in by_site.items() if tensors}
