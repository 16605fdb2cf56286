"""What a run's summary says of it: its results once it has finished, its parts and its split."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedtail.data.split.census import POOLED, PartitionDescription
from fedtail.errors import FedtailError
from fedtail.scoring.class_mix import scored_mix
from fedtail.scoring.confusion import from_stored, outcome_counts
from fedtail.scoring.evidence import ScoreEvidence, ranking_scores, with_calibration
from fedtail.scoring.promises import HeldOutScores
from fedtail.scoring.scores import ClassScores, RunScores
from fedtail.store.evidence_file import held_out_scores, read_evidence
from fedtail.store.run_folder import FINISHED, SUMMARY
from fedtail.store.summary import BestScores, ConfusionCounts, FinalScores, Summary, Traffic

_Value = TypeVar("_Value")
#: The benchmark's type of split in which each client has its own long tail.
_LOCAL_TAILS = 3


@dataclass(frozen=True)
class FinishedRun:
    """A run that has finished, with the fields of its summary that are None until then."""

    folder: Path
    summary: Summary

    @property
    def final(self) -> FinalScores:
        return self._filled("final", self.summary["final"])

    @cached_property
    def evidence(self) -> ScoreEvidence | None:
        return read_evidence(self.folder, self.summary)

    @cached_property
    def per_class(self) -> dict[str, ClassScores]:
        """Each class's final scores. Those that the summary lacks are added from histograms."""
        stored = self.final["per_class"]
        if self.final["auroc"] is not None:
            return stored if self.evidence is None else with_calibration(stored, self.evidence)
        partition = self.summary["partition"]
        labels = {name: label for label, name in enumerate(partition["classes"])}
        groups = {key: [labels[n] for n in names] for key, names in partition["groups"].items()}
        return ranking_scores(self.evidence, stored, groups)["per_class"]

    @cached_property
    def held_out(self) -> HeldOutScores | None:
        """What the saved model chooses thresholds by."""
        return None if self.evidence is None else held_out_scores(self.evidence, self.summary)

    @cached_property
    def has_other_test_mix(self) -> bool:
        """Whether the classes' shares of the test samples are unlike those that risks assume."""
        if self.summary["class_mix"] is None or not self.summary["states_risks"]:
            return False
        prevalence = np.array(list(self.summary["class_mix"].values()))
        counts = outcome_counts(from_stored(self.test_confusion["all"], len(prevalence)))
        cases, others = counts.support, counts.known - counts.support
        judged_at = scored_mix(prevalence, cases, others, counts.multi_label)
        return not np.array_equal(judged_at, prevalence)

    @property
    def folds(self) -> int:
        """The number of folds that gave the scores, or 0 if a test set did."""
        return len(self.summary.get("folds", ()))

    @property
    def settled(self) -> RunScores:
        return self._filled("settled", self.summary["settled"])

    @property
    def best(self) -> BestScores:
        return self._filled("best", self.summary["best"])

    @property
    def test_confusion(self) -> ConfusionCounts:
        return self._filled("confusion", self.summary["confusion"])["test"]

    @property
    def traffic(self) -> Traffic:
        return self._filled("bytes", self.summary["bytes"])

    @property
    def bytes_both_ways(self) -> int:
        return self.traffic["up"] + self.traffic["down"]

    @property
    def seconds(self) -> float:
        return self._filled("seconds", self.summary["seconds"])["total"]

    def _filled(self, name: str, value: _Value | None) -> _Value:
        if value is None:
            raise FedtailError(f"{self.folder / SUMMARY} is damaged: it lacks {name}.")
        return value


def if_finished(folder: Path, summary: Summary | None) -> FinishedRun | None:
    """Return the run with its results, or None if it has not finished."""
    if summary is None or summary["status"] != FINISHED:
        return None
    return FinishedRun(folder, summary)


def has_rounds(summary: Summary) -> bool:
    """Return whether a run's method trains in rounds."""
    return summary["trains_in_rounds"]


def can_be_refitted(summary: Summary) -> bool:
    """Return whether a run has ended with one model, of a method that is quick to fit again."""
    if "privacy" in summary:
        return False
    return summary["status"] == FINISHED and not has_rounds(summary) and not summary["personal"]


def is_regression(summary: Summary) -> bool:
    """Return whether the model itself is a logistic regression, and not only its comparator."""
    return "regression" in summary and "comparator" not in summary


def intervention_of(summary: Summary) -> str | None:
    """Return the name of the part that fills the intervention slot, if one does."""
    for part, slot in summary["slots"].items():
        if slot == "intervention":
            return part
    return None


def personalised_scores_matter(summary: Summary) -> bool:
    """Return whether clients have models or long tails of their own, and one class a sample."""
    if is_multi_label(summary["partition"]):
        return False
    return summary["personal_models"] or summary["partition"]["type"] == _LOCAL_TAILS


def is_pooled(partition: PartitionDescription) -> bool:
    """Return whether all training samples were moved to one client, as a reference."""
    return partition["type"] == POOLED


def ranked_classes(partition: PartitionDescription) -> list[str]:
    """Return the classes from the commonest to the rarest."""
    return [name for members in partition["groups"].values() for name in members]


def rarest_classes(partition: PartitionDescription, most: int) -> list[str]:
    """Return the rarer of two classes, or else the `most` rarest, from the commonest of them on."""
    return ranked_classes(partition)[-1 if has_two_classes(partition) else -most :]


def client_sizes(partition: PartitionDescription) -> dict[str, int | None]:
    """Return each client's number of training samples, or None where privacy hides it."""
    if "sizes" in partition:
        return partition["sizes"]
    return dict(counted_samples(partition))


def counted_samples(partition: PartitionDescription) -> dict[str, int]:
    """Return the number of training samples behind each entry of the partition's counts."""
    if is_multi_label(partition):
        return {name: tally[-1] for name, tally in partition["tallies"].items()}
    return {name: sum(counts) for name, counts in partition["counts"].items()}


def has_two_classes(partition: PartitionDescription) -> bool:
    """Return whether each sample is one of just two classes, so that one's scores tell all."""
    return len(partition["classes"]) == 2 and not is_multi_label(partition)


def sample_noun(summary: Summary) -> str:
    """Return what a report calls one sample."""
    return "row" if summary.get("input_kind") == "table" else "sample"


def site_noun(summary: Summary) -> str:
    """Return "client" for a benchmark's simulated split of many classes, and otherwise "site"."""
    partition = summary["partition"]
    return "site" if partition["type"] == "natural" or has_two_classes(partition) else "client"


def headline_name(partition: PartitionDescription) -> str:
    """Return what Many, Medium and Few are means of."""
    return "balanced accuracy" if is_multi_label(partition) else "recall"


def is_multi_label(partition: PartitionDescription) -> bool:
    """Return whether a sample may have any number of the classes."""
    return "tallies" in partition


def knows_clients(partition: PartitionDescription) -> bool:
    """Return whether each client's class counts are known, as they are without secure sums."""
    return "sizes" not in partition


def tail_samples(partition: PartitionDescription) -> dict[str, int]:
    """Return each client's number of training samples of the Few classes."""
    few = [partition["classes"].index(name) for name in partition["groups"]["few"]]
    return {
        client: sum(counts[label] for label in few)
        for client, counts in partition["counts"].items()
    }


def tail_shares(partition: PartitionDescription) -> dict[str, float]:
    """Return the share of each client's samples that belongs to the Few classes."""
    return {
        client: samples / max(1, sum(partition["counts"][client]))
        for client, samples in tail_samples(partition).items()
    }
