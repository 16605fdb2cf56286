"""The risks that the finished blend gives to training rows, from heads that did not see them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.direct.held_out_blend import HeldOutBlend
from fedtail.direct.labels.held_out_labels import LabelScoring
from fedtail.direct.row_samples import CERTAIN, sampled_rows
from fedtail.scoring.calibration.recalibration import LARGEST_LOGIT, LabelledRisks
from fedtail.sums.site import Site


@dataclass(frozen=True)
class BlendRisks:
    """With one class a row: the last blend of `risk_calibration`."""

    blend: HeldOutBlend
    version: int
    #: For each term, and for each class that has rows. The intercepts include ln π.
    scales: Tensor
    intercepts: Tensor

    def at(self, site: Site) -> LabelledRisks:
        """Return the site's sampled training rows with their risks."""
        sample, chunks = self.blend.sample, self.blend.terms(site)
        if not chunks:
            return LabelledRisks.without_rows(site.schema.target)
        labels, terms, keys = zip(*chunks, strict=True)
        among_present = torch.cat(labels)
        scores = torch.cat(terms, dim=1)[self.version] @ self.scales + self.intercepts
        logits = scores.new_full((len(scores), len(sample.present)), -LARGEST_LOGIT)
        logits[:, sample.present] = scores.log_softmax(dim=1)
        return LabelledRisks.of(
            site.schema.target,
            logits,
            sample.present.nonzero()[among_present, 0],
            None if site.rows().groups is None else torch.cat(keys),
            CERTAIN / sample.rates[among_present],
        )


@dataclass(frozen=True)
class LabelRisks:
    """With several labels: each one's regression on its held-out scores."""

    scoring: LabelScoring
    #: As (label, score), and for each label. The intercepts include its prevalence's log-odds.
    coefficients: Tensor
    intercepts: Tensor

    def at(self, site: Site) -> LabelledRisks:
        """Return the site's sampled training rows with their risks."""
        chunks = list(sampled_rows(site, self.scoring.sample))
        if not chunks:
            return LabelledRisks.without_rows(site.schema.target)
        scores = torch.cat([scores for _, _, scores in self.scoring.scores(site)])
        return LabelledRisks.of(
            site.schema.target,
            (scores * self.coefficients).sum(dim=-1) + self.intercepts,
            torch.cat([rows.marks for rows in chunks if rows.marks is not None]),
            None if site.rows().groups is None else torch.cat([rows.keys for rows in chunks]),
            torch.cat([self.scoring.row_counts[rows.labels] for rows in chunks]),
        )


#: A fit's tensors, and its held-out risks. Those are None unless the fit calibrated its risks.
Fitted = tuple[dict[str, Tensor], BlendRisks | LabelRisks | None]
