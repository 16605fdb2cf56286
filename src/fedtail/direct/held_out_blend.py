"""The held-out scores of the heads that are blended."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct.discriminant_head import UNSEEN
from fedtail.direct.feature_moments import MapSpec, sampled_features
from fedtail.direct.linear_heads import HeldOutHead
from fedtail.direct.row_samples import Sample, remembered
from fedtail.direct.trees.generation import Trees
from fedtail.sums.site import Site

#: A logit counts as at most this far below its row's largest.
_LOWEST_LOGIT = -30.0


@dataclass(frozen=True)
class HeldOutBlend:
    """Some rows, and the blend of linear heads and the trees that give them held-out logits."""

    sample: Sample
    feature_map: MapSpec
    heads: tuple[HeldOutHead, ...]
    #: The coefficients of the heads, and then that of the classes' `offsets`.
    shares: Tensor
    offsets: Tensor
    versions: tuple[Trees, ...]

    @property
    def shape(self) -> tuple[int, int]:
        """The number of versions, and of the terms of each: the linear blend, steps and votes."""
        return (len(self.versions), 3) if self.versions else (1, 1)

    def terms(self, site: Site) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the rows in chunks: their classes, (version, row, class, term) and keys."""
        return remembered(site, "held-out logits", self, lambda: self._computed(site))

    def _computed(self, site: Site) -> list[tuple[Tensor, Tensor, Tensor]]:
        chunks = []
        for rows, features in sampled_features(site, self.sample, self.feature_map):
            scores = torch.stack([head.scores(rows, features)[0] for head in self.heads])
            linear = torch.tensordot(self.shares[:-1], scores, dims=1)
            linear += self.shares[-1] * self.offsets
            by_version = [trees.held_out_scores(rows.keys, features) for trees in self.versions]
            terms = torch.stack([torch.stack([linear, *more], -1) for more in by_version or [[]]])
            terms = (terms - terms.amax(dim=2, keepdim=True)).clamp_min(_LOWEST_LOGIT)
            # A row whose whole class was held out with it says nothing about the blend.
            own_scores = scores.amin(dim=0).gather(1, rows.labels[:, None])[:, 0]
            is_possible = own_scores > UNSEEN / 2
            chunks.append((rows.labels[is_possible], terms[:, is_possible], rows.keys[is_possible]))
        return chunks
