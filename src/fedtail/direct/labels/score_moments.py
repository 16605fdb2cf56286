"""Comparing candidate scores for a label by their held-out means and variances.

Let d be the difference between the mean scores of cases and of non-cases, in pooled standard
deviations. If both are normally distributed, d fixes the AUROC, and a calibrated score has a
balanced log loss close to ln 2·exp(−d²/6). Candidates are compared by that loss.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

#: The cases' variance is pulled toward that of the other rows, as if by this many cases.
_PRIOR_CASES = 5


@dataclass(frozen=True)
class ScoreMoments:
    """The moments of several scores. The first two dimensions are the side and the label."""

    counts: Tensor
    means: Tensor
    covariances: Tensor

    @classmethod
    def of(cls, products: Tensor) -> "ScoreMoments":
        """Return the moments in the summed products of 1 and the scores."""
        counts = products[..., 0, 0]
        scaled = products / counts.clamp_min(1)[..., None, None]
        means = scaled[..., 0, 1:]
        return cls(counts, means, scaled[..., 1:, 1:] - means[..., None] * means[..., None, :])

    @property
    def is_judged(self) -> Tensor:
        """Whether each label has held-out scores. A lone case has nothing to be recognised by."""
        return (self.counts > 1.5).all(dim=0)

    @property
    def worths(self) -> Tensor:
        """For each label, the number of equally weighted rows that its balanced loss is worth."""
        return self.is_judged * 4 / (1 / self.counts.clamp_min(1)).sum(dim=0)

    @property
    def pooled(self) -> Tensor:
        """Each label's covariance of the scores within its sides."""
        cases = self.is_judged * self.counts[1]
        trust = (cases / (cases + _PRIOR_CASES))[:, None, None]
        return self.covariances[0].lerp(self.covariances[1], trust / 2)

    @property
    def units(self) -> Tensor:
        """What gives each label's scores a pooled deviation of one, or zero for a constant one."""
        variances = self.pooled.diagonal(dim1=1, dim2=2)
        return torch.where(variances > 1e-24, variances.rsqrt(), 0)

    def gaps(self, mixtures: Tensor) -> tuple[Tensor, Tensor]:
        """Return d and the pooled deviation, for mixtures as (candidate, [label,] score)."""
        mixtures = mixtures.view(len(mixtures), -1, self.means.shape[-1])
        variances = (mixtures[..., None, :] @ self.pooled @ mixtures[..., None])[..., 0, 0]
        deviations = variances.clamp_min(1e-24).sqrt()
        return (mixtures * (self.means[1] - self.means[0])).sum(dim=-1) / deviations, deviations

    def losses(self, mixtures: Tensor) -> Tensor:
        """Return each mixture's loss for each label."""
        gaps, _ = self.gaps(mixtures)
        # A score that points the wrong way is no better than one that says nothing.
        return math.log(2) * torch.exp(-gaps.clamp_min(0).square() / 6)

    def mean(self, by_label: Tensor) -> Tensor:
        """Return the mean over the labels that are judged."""
        return by_label @ self.is_judged.double() / self.is_judged.sum().clamp_min(1)
