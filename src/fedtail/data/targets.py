"""The two kinds of label: one class for each sample, or several labels.

With several labels:

- Test samples, folds and simulated sites are stratified by each sample's rarest label. Samples
  without any label form one more stratum.
- Many, Medium and Few are assigned by each label's prevalence in the samples where it is known.
- Networks train on binary cross-entropy, summed over a sample's known labels. `direct` and
  `fedtail` predict a label when its risk is above its prevalence, and `fedavg` when its risk is 50%
  or more.
- `local` and `fedper` report means over the sites' own models, and no personalised accuracy. A
  site's own model learns nothing of a label that the site never records.
- `--class-mix` takes each label's own prevalence, and each label can have an operating point.
- In CSV files, the predicted labels are joined by `|`, and a run's `predictions.csv` also lists the
  labels that were `unknown`. Python and ONNX give a row of 0 and 1 in the order of `classes`.
- In `summary.json`, `final.by_group` has the mean sensitivity, specificity, AUROC and AUPRC of
  Many, Medium, Few and all labels (`balanced`). `confusion` has three rows for each label (unknown,
  no and yes), and the predictions no and yes as columns.

These need one class for each sample, and are refused with several labels:

- `creff`, `ccvr`, `rucr`, and the losses other than `logit-adjust` and `focal`, which are defined
  on a softmax over classes or on one class's features
- `tau-norm`, which would drop the bias that sets each label's threshold
- `influence`, `reference=tail` and the audit, which use the likelihood of a sample's one class
- `--epsilon`, `--coverage` and a site's `min_count`, whose bounds count each sample in one class
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

_Array = NDArray[Any]

#: What a sample's mark for one of several labels can be.
YES, NO, UNKNOWN = 1, 0, -1


def shares_of(counts: Any) -> _Array:
    """Return counts as shares. A class never seen counts as half a sample, not as impossible."""
    floored = np.maximum(np.asarray(counts, np.float64), 0.5)
    shares: _Array = floored / floored.sum(axis=-1, keepdims=True)
    return shares


def joined_names(names: Sequence[str]) -> str:
    """Return several classes' names as one cell."""
    return "|".join(name.replace("|", r"\|") for name in names)


@dataclass(frozen=True)
class Target:
    """Each sample has exactly one class, and its label is that class's position in `classes`.

    Code that counts, splits, trains or scores by label asks here. A tally is a set of counts that
    adds up over samples, and gives their class counts and their class mix. A mix is each class's
    share. Its odds are what Bayes' rule multiplies by when only the mix changes.
    """

    classes: Sequence[str]
    multi_label: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.classes)

    @property
    def has_two_classes(self) -> bool:
        """Whether each sample is one of just two classes, so that one's risk gives the other's."""
        return len(self) == 2 and not self.multi_label

    # Samples' labels

    def names(self, labels: _Array) -> list[str]:
        """Return each label as users write it."""
        names: list[str] = np.array(self.classes, object)[labels].tolist()
        return names

    def of_classes(self, positions: Sequence[int]) -> _Array:
        """Return the labels of samples that each have just one of these classes."""
        return np.array(positions, np.int64)

    def renumbered(self, labels: _Array, positions: _Array, unlisted: int = UNKNOWN) -> _Array:
        """Return the labels of other data, whose classes have these positions here, or −1.

        `unlisted` is its samples' mark for one of several labels that it does not name.
        """
        moved: _Array = positions[labels]
        return moved

    def strata(self, labels: _Array) -> _Array:
        """Return the class by which each sample is held out and dealt to a client."""
        return labels

    def membership(self, labels: _Array) -> _Array:
        """Return whether each sample is a case of each class, as (sample, class)."""
        members: _Array = labels[:, None] == np.arange(len(self))
        return members

    def is_known(self, labels: _Array) -> _Array:
        """Return whether `membership` is known, in its shape."""
        return np.broadcast_to(True, (len(labels), len(self)))

    def cases_in(self, labels: _Array) -> tuple[_Array, _Array]:
        """Return the sample and the class of every case."""
        return np.arange(len(labels)), labels

    # Counts

    def counts(self, labels: _Array) -> _Array:
        """Return the number of samples of each class."""
        return np.bincount(self.cases_in(labels)[1], minlength=len(self))

    def counts_by_holder(self, labels: _Array, holders: _Array, holder_count: int) -> _Array:
        """Return the class counts of each holder, given every sample's holder as a position."""
        samples, classes = self.cases_in(labels)
        cells = holders[samples] * len(self) + classes
        counts = np.bincount(cells, minlength=holder_count * len(self))
        return counts.reshape(holder_count, len(self))

    def hits(self, labels: _Array, answers: _Array) -> _Array:
        """Return the number of each class's samples that were given their class."""
        return self.counts(labels[answers == labels])

    def outcomes_by_holder(
        self, labels: _Array, answers: _Array, holders: _Array, holder_count: int
    ) -> _Array:
        """Return each holder's samples, answers and hits, as (those three, holder, class)."""
        is_hit = answers == labels
        return np.stack(
            [
                self.counts_by_holder(labels, holders, holder_count),
                self.counts_by_holder(answers, holders, holder_count),
                self.counts_by_holder(labels[is_hit], holders[is_hit], holder_count),
            ]
        )

    # Tallies. With one class a sample, they are the class counts.

    def tally(self, labels: _Array) -> _Array:
        """Return the tally of these samples."""
        tally: _Array = self.tally_by_holder(labels, np.zeros(len(labels), np.int64), 1)[0]
        return tally

    def tally_by_holder(self, labels: _Array, holders: _Array, holder_count: int) -> _Array:
        """Return each holder's tally."""
        return self.counts_by_holder(labels, holders, holder_count)

    @property
    def tally_size(self) -> int:
        return len(self)

    def cases(self, tally: _Array) -> _Array:
        """Return the class counts in one tally or several."""
        return tally[..., : len(self)]

    def others(self, tally: _Array) -> _Array:
        """Return how many samples are known not to be cases of each class."""
        others: _Array = self.samples(tally)[..., None] - tally
        return others

    def unknown(self, tally: _Array) -> _Array:
        """Return for how many samples each class is unknown."""
        unknown: _Array = self.samples(tally)[..., None] - self.cases(tally) - self.others(tally)
        return unknown

    def samples(self, tally: _Array) -> _Array:
        """Return the number of samples in one tally or several."""
        samples: _Array = tally.sum(axis=-1)
        return samples

    def placed(self, tally: _Array, positions: _Array, unlisted: int = UNKNOWN) -> _Array:
        """Return the tally of other data, with the arguments of `renumbered`."""
        return np.bincount(positions, tally, len(self)).astype(np.int64)

    # Class mixes

    def shares(self, tally: Any) -> _Array:
        """Return the class mix of one tally or several."""
        return shares_of(tally)

    def odds(self, mix: _Array) -> _Array:
        """Return a mix's odds."""
        return mix

    def mix_with(self, odds: _Array) -> _Array:
        """Return the mix that has these odds."""
        if np.allclose(odds, odds.mean(), rtol=1e-9, atol=0):
            odds = np.ones_like(odds)
        mix: _Array = odds / odds.sum()
        return mix

    @property
    def balanced_mix(self) -> _Array:
        return self.mix_with(np.ones(len(self)))

    def retargeted(self, probabilities: _Array, odds_ratio: _Array) -> _Array:
        """Return the probabilities at a mix whose odds are so many times the assumed ones."""
        weighted: _Array = probabilities * odds_ratio
        weighted /= weighted.sum(axis=1, keepdims=True)
        return weighted

    # A model's outputs

    @staticmethod
    def probabilities(logits: "Tensor") -> "Tensor":
        """Return each class's probability."""
        return logits.softmax(dim=-1)

    @staticmethod
    def log_likelihoods(
        logits: "Tensor", labels: "Tensor", soft_labels: "Tensor | None" = None
    ) -> "Tensor":
        """Return ln p(label) for each sample, whose negative is the usual loss.

        Soft labels give each sample a share of every class, and then take the labels' place.
        """
        log_probabilities = logits.log_softmax(dim=-1)
        if soft_labels is not None:
            return (soft_labels * log_probabilities).sum(dim=-1)
        return log_probabilities.gather(-1, labels[..., None])[..., 0]


@dataclass(frozen=True)
class MultiTarget(Target):
    """A sample has any number of the classes, and its label is a row with a mark for each.

    Each class is a question of its own, with its own share among the samples where it is known. A
    tally has each class's cases, then each one's samples that are known not to be cases, and then
    the number of all samples.
    """

    multi_label: ClassVar[bool] = True

    def names(self, labels: _Array) -> list[str]:
        classes = np.array(self.classes, object)
        return [joined_names(classes[marks == YES].tolist()) for marks in labels]

    def of_classes(self, positions: Sequence[int]) -> _Array:
        return np.eye(len(self), dtype=np.int8)[list(positions)]

    def renumbered(self, labels: _Array, positions: _Array, unlisted: int = UNKNOWN) -> _Array:
        marks = np.full((len(labels), len(self)), unlisted, np.int8)
        marks[:, positions[positions >= 0]] = labels[:, positions >= 0]
        return marks

    def strata(self, labels: _Array) -> _Array:
        """Return each sample's rarest class among these samples, or one more for having none."""
        if not len(self):
            return np.zeros(len(labels), np.int64)
        rarest_first = np.argsort(self.counts(labels), kind="stable")
        is_case = self.membership(labels)[:, rarest_first]
        return np.where(is_case.any(axis=1), rarest_first[is_case.argmax(axis=1)], len(self))

    def membership(self, labels: _Array) -> _Array:
        members: _Array = labels == YES
        return members

    def is_known(self, labels: _Array) -> _Array:
        known: _Array = labels != UNKNOWN
        return known

    def cases_in(self, labels: _Array) -> tuple[_Array, _Array]:
        samples, classes = np.nonzero(labels == YES)
        return samples, classes

    def hits(self, labels: _Array, answers: _Array) -> _Array:
        return self.counts(self.membership(labels) & (answers == YES))

    def outcomes_by_holder(
        self, labels: _Array, answers: _Array, holders: _Array, holder_count: int
    ) -> _Array:
        """Return those three where the truth is known, and then the other and the unknown ones."""
        is_case, is_given = self.membership(labels), answers == YES
        marked = [is_case, is_given & self.is_known(labels), is_given & is_case]
        marked += [labels == NO, labels == UNKNOWN]
        return np.stack([self.counts_by_holder(cells, holders, holder_count) for cells in marked])

    def tally_by_holder(self, labels: _Array, holders: _Array, holder_count: int) -> _Array:
        cases = self.counts_by_holder(labels, holders, holder_count)
        others = self.counts_by_holder(labels == NO, holders, holder_count)
        return np.column_stack([cases, others, np.bincount(holders, minlength=holder_count)])

    @property
    def tally_size(self) -> int:
        return 2 * len(self) + 1

    def others(self, tally: _Array) -> _Array:
        return tally[..., len(self) : -1]

    def samples(self, tally: _Array) -> _Array:
        return tally[..., -1]

    def placed(self, tally: _Array, positions: _Array, unlisted: int = UNKNOWN) -> _Array:
        cases, others = (
            np.bincount(positions, counts, len(self)) for counts in np.split(tally[:-1], 2)
        )
        if unlisted == NO:
            others = tally[-1] - cases
        return np.concatenate([cases, others, tally[-1:]]).astype(np.int64)

    def shares(self, tally: Any) -> _Array:
        counted = np.asarray(tally)
        return shares_of(np.stack([self.cases(counted), self.others(counted)], axis=-1))[..., 0]

    def odds(self, mix: _Array) -> _Array:
        odds: _Array = mix / (1 - mix)
        return odds

    def mix_with(self, odds: _Array) -> _Array:
        mix: _Array = odds / (1 + odds)
        return mix

    def retargeted(self, probabilities: _Array, odds_ratio: _Array) -> _Array:
        weighted = probabilities * odds_ratio
        moved: _Array = weighted / (weighted + (1 - probabilities))
        return moved

    @staticmethod
    def probabilities(logits: "Tensor") -> "Tensor":
        return logits.sigmoid()

    @staticmethod
    def log_likelihoods(
        logits: "Tensor", labels: "Tensor", soft_labels: "Tensor | None" = None
    ) -> "Tensor":
        if soft_labels is None:
            return MultiTarget.mark_log_likelihoods(logits, labels).sum(dim=-1)
        by_label = soft_labels * logits - logits.logaddexp(logits.new_zeros(()))
        return (by_label * (labels != UNKNOWN)).sum(dim=-1)

    @staticmethod
    def mark_log_likelihoods(logits: "Tensor", labels: "Tensor") -> "Tensor":
        """Return ln p(mark) for each sample and class, which is 0 where the mark is unknown."""
        against = logits * (1 - 2 * labels.to(logits.dtype))
        return -against.logaddexp(against.new_zeros(())) * (labels != UNKNOWN)


def target_of(classes: Sequence[str], multi_label: bool) -> Target:
    """Return the target with these classes."""
    return MultiTarget(classes) if multi_label else Target(classes)
