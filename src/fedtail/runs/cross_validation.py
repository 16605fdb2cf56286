"""Cross-validation: each fold is a run of its own, and their counts add up to one run's scores."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch

from fedtail.analysis.run_facts import FinishedRun
from fedtail.config.options import option_in
from fedtail.config.schema import Data
from fedtail.data.dataset import Array
from fedtail.data.names import ordered_names
from fedtail.data.split.folds import fold_options
from fedtail.errors import DivergedError, listing
from fedtail.evaluation.outcomes import Outcomes, outcomes_in, score_for
from fedtail.evaluation.score import BUNDLED_COUNTS
from fedtail.events import Event, Exchanged, Monitor, Reached
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.setup import Setup
from fedtail.scoring.across_sites import SiteScores, site_scores
from fedtail.scoring.confusion import Confusion, from_stored, summed
from fedtail.scoring.evidence import ScoreEvidence
from fedtail.scoring.scores import ByClass, OutcomeCounts, SubgroupCounts, by_class, ratios
from fedtail.spreadsheet import read_csv
from fedtail.store.evidence_file import holds_risks, read_evidence
from fedtail.store.run_folder import (
    DIVERGED,
    MODEL,
    PREDICTIONS,
    SUBGROUP_COUNTS,
    fold_folders,
    read_record,
)
from fedtail.store.summary import FoldScores, RoundCounts, Summary, read_summary
from fedtail.sums.learner import Model


class Fold(NamedTuple):
    """The data options that make the run of one fold, and its folder."""

    options: Mapping[str, Any]
    folder: Path


def planned_folds(data: Data, sites: Sequence[str], folder: Path) -> list[Fold]:
    """Return the folds of the run in a folder. Most runs have none."""
    options = fold_options(data, sites)
    return [Fold(options[number], path) for number, path in fold_folders(folder, options).items()]


def reopen_incomplete_folds(folds: Sequence[Fold], has_predictions: bool) -> None:
    """Delete the model of each finished fold that lacks a file which the whole run is made from.

    Such a fold then ends once more from its checkpoint, and writes all its files again.
    """
    for _, fold in folds:
        if not (fold / MODEL).exists():
            continue
        lacks_predictions = has_predictions and not _has_every_prediction(fold)
        if not holds_risks(fold) or lacks_predictions or _lacks_subgroups(fold):
            (fold / MODEL).unlink()


def _lacks_subgroups(fold: Path) -> bool:
    summary = read_summary(fold)
    is_asked = bool(option_in(summary["config"], "data.subgroups"))
    return is_asked and not _exact_subgroups(fold, summary)


def _exact_subgroups(fold: Path, summary: Summary) -> dict[str, dict[str, SubgroupCounts]]:
    """Return a fold's counts by column and subgroup, from their own file or from its summary."""
    path = fold / SUBGROUP_COUNTS
    found = read_record(path, ["subgroups"]) if path.is_file() else summary
    return cast(dict[str, dict[str, SubgroupCounts]], found.get("subgroups", {}))


def _has_every_prediction(fold: Path) -> bool:
    path = fold / PREDICTIONS
    return path.is_file() and len(read_csv(path)) == read_summary(fold)["partition"]["test"]


def only_progress(monitor: Monitor) -> Monitor:
    """Return the monitor for a fold. What else it has to say, the whole run says once."""

    def pass_on(event: Event) -> None:
        if isinstance(event, Reached | Exchanged):
            monitor(event)

    return pass_on


def finished_fold(folder: Path, summary: Summary) -> FinishedRun:
    """Return a fold's run. One that diverged leaves the whole run without scores."""
    if summary["status"] == DIVERGED:
        raise DivergedError(f"{_in_fold(summary)}: {summary['error']}")
    return FinishedRun(folder, summary)


def held_out_site_scores(scoreboard: Scoreboard, model: Model) -> dict[str, dict[str, SiteScores]]:
    """Return a fold's figures by site and class. A fold may hold out several sites."""
    setup, federation = scoreboard.setup, scoreboard.federation
    census = setup.census
    score = score_for(
        federation,
        setup.schema,
        scoreboard.sent_model(model.tensors, setup.config.training.rounds, model.class_mixes),
        final=True,
        mix_ratio=torch.ones(len(census.classes), dtype=torch.float64),
        bundles=federation.allows(BUNDLED_COUNTS),
    )
    trained = census.counts_of(setup.schema.order).sum(axis=0)
    by_site = {}
    for site in setup.config.data.test_clients:
        evidence = outcomes_in(federation, score, federation.total(score, [site]))["test"].evidence
        assert evidence is not None
        by_site[site] = {
            name: site_scores(evidence, label, was_learned=trained[label] > 0)
            for label, name in enumerate(census.classes)
        }
    return by_site


def _in_fold(summary: Summary) -> str:
    """Return the words that say which fold a message is about."""
    text = f"In fold {summary['config']['data.fold']}"
    held_out = option_in(summary["config"], "data.test_clients")
    return f"{text}, which holds out {listing(held_out)}" if held_out else text


def _without_numbers(text: str) -> str:
    return re.sub(r"[\d.,]+", "", text)


@dataclass(frozen=True)
class OutOfFold:
    """The finished folds of a run."""

    folds: Sequence[FinishedRun]
    setup: Setup

    @classmethod
    def if_any(cls, folds: Sequence[FinishedRun], setup: Setup) -> Self | None:
        """Return the folds, or None for a run that has a test set instead."""
        return cls(folds, setup) if folds else None

    def outcomes(self, round_number: int, is_last: bool) -> dict[str, Outcomes]:
        """Return a round's outcomes by split. There are none if some fold lacked a site then."""
        scored = [fold.summary["counts_by_round"].get(str(round_number), {}) for fold in self.folds]
        return {
            split: self._outcomes(split, [by_split[split] for by_split in scored], is_last)
            for split in scored[0]
            if all(split in by_split for by_split in scored)
        }

    def scores(self) -> list[FoldScores]:
        """Return what the whole run's summary keeps of each fold."""
        return [
            {
                "final": fold.final,
                "settled": fold.settled,
                "bytes": fold.traffic,
                "seconds": fold.seconds,
            }
            for fold in self.folds
        ]

    def sites(self) -> dict[str, dict[str, SiteScores]]:
        """Return the figures of each site that some fold has held out, by class."""
        held_out = {
            site: scores for fold in self.folds for site, scores in fold.summary["sites"].items()
        }
        return {site: held_out[site] for site in ordered_names(held_out)}

    def warnings(self, given: Sequence[str]) -> list[str]:
        """Return one example of each warning of the folds, unless its like has been `given`."""
        examples: dict[str, str] = {}
        warned: dict[str, set[int]] = {}
        for number, fold in enumerate(self.folds, start=1):
            for text in fold.summary["warnings"]:
                examples.setdefault(_without_numbers(text), f"{_in_fold(fold.summary)}: {text}")
                warned.setdefault(_without_numbers(text), set()).add(number)
        known = set(map(_without_numbers, given))
        return [
            f"{text} Folds with such a warning: {len(warned[kind])} of {len(self.folds)}."
            for kind, text in examples.items()
            if kind not in known
        ]

    def corrected(self) -> ByClass | None:
        """Return the recalls of all folds after retargeting, if they have those."""
        census = self.setup.census
        hits, support = np.zeros((2, len(census.classes)))
        for fold in self.folds:
            recalls = fold.final["corrected"]
            if recalls is None:
                return None
            samples = np.array([scores["support"] for scores in fold.final["per_class"].values()])
            hits += samples * [recall or 0.0 for recall in recalls["per_class"].values()]
            support += samples
        return by_class(ratios(hits, support), census.classes, census.groups)

    def _outcomes(self, split: str, counted: Sequence[RoundCounts], is_last: bool) -> Outcomes:
        counts = OutcomeCounts(*np.sum([fold["outcomes"] for fold in counted], axis=0))
        hits_by_model = counts.hits[None]
        if counted[0]["hits_by_model"]:
            none = [0.0] * len(counts.hits)
            hits_by_model = np.array(
                [
                    np.sum([fold["hits_by_model"].get(name, none) for fold in counted], axis=0)
                    for name in self.setup.schema.order
                ]
            )
        if not is_last:
            return Outcomes(counts, hits_by_model, None, {}, None, {})
        confusion, by_client = self._confusions(split)
        if split != "test":
            return Outcomes(counts, hits_by_model, confusion, by_client, None, {})
        evidence, subgroups = self._evidence(), self._subgroups()
        return Outcomes(counts, hits_by_model, confusion, by_client, evidence, subgroups)

    def _confusions(self, split: str) -> tuple[Confusion, dict[str, Confusion]]:
        classes = len(self.setup.census.classes)
        overall = []
        by_client: dict[str, list[Confusion]] = {}
        for fold in self.folds:
            stored = (fold.summary["confusion"] or {})[split]
            overall.append(from_stored(stored["all"], classes))
            for name, counts in stored["clients"].items():
                by_client.setdefault(name, []).append(from_stored(counts, classes))
        return summed(overall), {name: summed(by_client[name]) for name in sorted(by_client)}

    def _evidence(self) -> ScoreEvidence | None:
        found = [read_evidence(fold.folder, fold.summary) for fold in self.folds]
        if any(evidence is None for evidence in found):
            return None
        return reduce(operator.add, found)

    def _subgroups(self) -> dict[str, Array]:
        by_column = {}
        by_fold = [_exact_subgroups(fold.folder, fold.summary) for fold in self.folds]
        for by in self.setup.schema.subgroups:
            by_title = [
                (by.titles.index(title), OutcomeCounts.from_plain(counted).stacked())
                for exact in by_fold
                for title, counted in exact[by.column].items()
            ]
            fields, classes = by_title[0][1].shape
            counts = np.zeros((fields, len(by.titles), classes))
            for position, stacked in by_title:
                counts[:, position] += stacked
            by_column[by.column] = counts
        return by_column
