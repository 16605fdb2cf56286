"""The one driver: a run from its agreed schema to a finished folder, at simulated or real sites."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedtail.analysis.run_facts import FinishedRun
from fedtail.events import Monitor
from fedtail.rounds.learner import Rounds
from fedtail.runs.conclusion import conclude
from fedtail.runs.cross_validation import Fold, OutOfFold, held_out_site_scores, planned_folds
from fedtail.runs.fitting import fit_and_score
from fedtail.runs.own_models import OwnModels
from fedtail.runs.recording import RunIdentity, new_summary, recorded, state_privacy
from fedtail.runs.regression import add_regression
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.setup import Setup
from fedtail.site_models import OwnModel
from fedtail.store.summary import Summary
from fedtail.sums.federation import Federation
from fedtail.sums.learner import Model


@dataclass
class Run(ABC):
    """A run in its locked folder. A subclass says where its sites are."""

    setup: Setup
    identity: RunIdentity
    #: The method as the user typed it.
    typed: str
    folder: Path
    monitor: Monitor

    def carry_out(self, began: float, runtime: str, device: str | None) -> Summary:
        """Do any folds, fit and score the model, and return the summary, also if it diverges.

        `began` is when work on the run began, by `time.perf_counter`.
        """
        setup, folder = self.setup, self.folder
        summary = new_summary(self.typed, self.identity, setup, runtime, device)
        state_privacy(summary, self.monitor)
        with recorded(folder, summary, self.identity):
            planned = planned_folds(setup.config.data, self.sites, folder)
            self.begin(planned)
            spent = time.perf_counter() - began
            folds = OutOfFold.if_any(self.run_folds(planned), setup)
            began = time.perf_counter() - spent
            with self.federation() as federation:
                scoreboard = self._scoreboard(federation, began, folds)
                if scoreboard.saved is not None:
                    summary["resumed_from"] = scoreboard.saved["server"]["round"]
                model = self._fit(scoreboard)
                self.inspect(scoreboard, model, folds)
                add_regression(summary, scoreboard, model, folds)
                if setup.config.data.is_fold_of_sites:
                    summary["sites"] = held_out_site_scores(scoreboard, model)
                conclude(folder, summary, scoreboard, model, folds)
                self.end(scoreboard, model, folds, summary)
                if folds is not None:
                    for text in folds.warnings(summary["warnings"]):
                        scoreboard.warn(text)
        return summary

    @property
    @abstractmethod
    def sites(self) -> Sequence[str]:
        """The sites that `--folds sites` would leave out in turn."""

    @abstractmethod
    def begin(self, folds: Sequence[Fold]) -> None:
        """Write what the folder and those of any folds must have before any fit."""

    @abstractmethod
    def run_folds(self, folds: Sequence[Fold]) -> list[FinishedRun]:
        """Start, resume or skip the run of each fold."""

    @abstractmethod
    def federation(self) -> AbstractContextManager[Federation]:
        """Return the context in which the sites can be asked."""

    @abstractmethod
    def round_runner(self, rounds: Rounds, scoreboard: Scoreboard) -> RoundRunner:
        """Return what runs the rounds of a method that has any."""

    def keep_offsets(self, statistic: OwnModel) -> None:  # noqa: B027
        """Store the offsets that the sites have fitted. Real sites store their own."""

    @abstractmethod
    def inspect(self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None) -> None:
        """Learn more about the fitted model from the sites, before it is saved."""

    @abstractmethod
    def end(
        self, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None, summary: Summary
    ) -> None:
        """Add to the folder and the summary, once the model is saved."""

    def _scoreboard(
        self, federation: Federation, began: float, folds: OutOfFold | None
    ) -> Scoreboard:
        setup, columns = self.setup, []
        if isinstance(setup.learner, Rounds):
            task = setup.learner.job.task
            columns = [name for part in setup.method.parts.values() for name in part.columns(task)]
        scorer = None if folds is None else folds.outcomes
        return Scoreboard(setup, federation, self.folder, self.monitor, began, scorer, columns)

    def _fit(self, scoreboard: Scoreboard) -> Model:
        setup, own_models = self.setup, OwnModels(scoreboard, self.keep_offsets)
        if not isinstance(setup.learner, Rounds):
            return fit_and_score(scoreboard, own_models)
        model = self.round_runner(setup.learner, scoreboard).finish()
        rounds = setup.config.training.rounds
        own_models.fit_for_network(scoreboard.sent_model(model.tensors, rounds, model.class_mixes))
        return model
