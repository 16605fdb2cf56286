"""`ClusterModels`: a model for each cluster of sites, beside the shared one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fedtail.sums.statistic import Item, Level, Tensors

CLUSTER = Item(
    "cluster",
    "its cluster, whose model goes to all the sites, and which may hold this site alone",
    "a model for each cluster",
    Level.BY_SITE,
)


@dataclass(frozen=True)
class ClusterModels:
    """Which cluster each site is in, and how the clusters' models differ from the shared one."""

    #: The sites of each cluster.
    sites: list[list[str]]
    #: The tensors that replace the shared model's, stacked by cluster.
    stacks: Tensors

    @property
    def cluster_of(self) -> dict[str, int]:
        """The position of each site's cluster."""
        return {site: index for index, members in enumerate(self.sites) for site in members}

    def of_site(self, site: str) -> Tensors:
        """Return the tensors of a site's cluster."""
        index = self.cluster_of[site]
        return {name: stack[index] for name, stack in self.stacks.items()}

    def of_sites(self, sites: Sequence[str]) -> Tensors:
        """Return the tensors of these sites' clusters, stacked by site."""
        cluster_of = self.cluster_of
        rows = torch.tensor([cluster_of[site] for site in sites])
        return {name: stack[rows] for name, stack in self.stacks.items()}
