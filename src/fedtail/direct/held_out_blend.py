"""The held-out scores of the heads that are blended."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fedtail.direct.feature_moments import MapSpec, sampled_features
from fedtail.direct.forest_counts import out_of_bag_votes
from fedtail.direct.linear_heads import HeldOutHead
from fedtail.direct.row_samples import Rows, Sample
from fedtail.models.fixed.blended_head import forest_scores
from fedtail.sums.site import Site
from fedtail.sums.statistic import Tensors


@dataclass(frozen=True)
class HeldOutBlend:
    """The linear heads and the forests whose held-out scores are blended."""

    feature_map: MapSpec
    heads: tuple[HeldOutHead, ...]
    forests: tuple[Tensors, ...]

    def terms(
        self, site: Site, sample: Sample
    ) -> Iterator[tuple[Rows, list[Tensor], list[Tensor]]]:
        """Yield the sampled rows in chunks, with the held-out scores of each head and forest."""
        grouped = site.rows().groups is not None
        for rows, features in sampled_features(site, sample, self.feature_map):
            by_head = [head.scores(rows, features)[0] for head in self.heads]
            votes = [
                out_of_bag_votes(forest, rows, features, grouped)[0] for forest in self.forests
            ]
            yield rows, by_head, list(map(forest_scores, votes))
