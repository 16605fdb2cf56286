"""The one driver: a run from its agreed schema to a finished folder, at simulated or real sites."""

import time
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from fedtail.events import Monitor
from fedtail.rounds.learner import Rounds
from fedtail.runs.conclusion import conclude
from fedtail.runs.cross_validation import OutOfFold, finished_fold
from fedtail.runs.fitting import fit_and_score
from fedtail.runs.recording import RunIdentity, new_summary, recorded, state_privacy
from fedtail.runs.regression import add_regression
from fedtail.runs.rounds import RoundRunner
from fedtail.runs.scoreboard import Scoreboard
from fedtail.runs.setup import Setup
from fedtail.store.run_folder import fold_folders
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
        with recorded(folder, summary):
            self.begin()
            spent = time.perf_counter() - began
            paths = fold_folders(folder, setup.config.data.fold_numbers)
            finished = [finished_fold(path, self.fold(n, path)) for n, path in paths.items()]
            folds = OutOfFold.if_any(finished, setup)
            began = time.perf_counter() - spent
            with self.federation() as federation:
                scoreboard = self._scoreboard(federation, began, folds)
                if scoreboard.saved is not None:
                    summary["resumed_from"] = scoreboard.saved["server"]["round"]
                model = self._fit(scoreboard)
                self.inspect(scoreboard, model, folds)
                add_regression(summary, scoreboard, model, folds)
                conclude(folder, summary, scoreboard, model, folds)
                self.end(scoreboard, model, folds, summary)
                for text in folds.warnings(summary["warnings"]) if folds else ():
                    scoreboard.warn(text)
        return summary

    @abstractmethod
    def begin(self) -> None:
        """Write what the folder must have before any fit."""

    @abstractmethod
    def fold(self, number: int, folder: Path) -> Summary:
        """Start, resume or skip the run of one fold, and return its summary."""

    @abstractmethod
    def federation(self) -> AbstractContextManager[Federation]:
        """Return the context in which the sites can be asked."""

    @abstractmethod
    def round_runner(self, rounds: Rounds, scoreboard: Scoreboard) -> RoundRunner:
        """Return what runs the rounds of a method that has any."""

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
        if isinstance(self.setup.learner, Rounds):
            return self.round_runner(self.setup.learner, scoreboard).finish()
        return fit_and_score(scoreboard)
