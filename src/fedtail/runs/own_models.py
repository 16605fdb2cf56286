"""The server's half of the sites' own models, which `fedtail.site_models` describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from fedtail.analysis.run_facts import FinishedRun
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import Score
from fedtail.runs.risk_correction import network_risks
from fedtail.runs.scoreboard import Scoreboard
from fedtail.scoring.intervals import mean_of_sums
from fedtail.site_models import (
    OWN_MODEL_LOSSES,
    SITE_SPREAD,
    OwnModel,
    SiteSpread,
    TrainingRisks,
    variances_between_sites,
)
from fedtail.store.summary import OwnModelLosses, SiteModels
from fedtail.sums.statistic import Tensors, under
from fedtail.sums.total import Total


@dataclass(frozen=True)
class OwnModels:
    """Has the sites fit their own models, and keeps the totals of how those did."""

    scoreboard: Scoreboard
    #: Is given the statistic once the sites have answered it. A simulation then stores the offsets.
    keep: Callable[[OwnModel], None]

    def fit_with_score(self, risks: TrainingRisks, model: SentModel) -> None:
        """Find τ² now. The sites fit their offsets when the model is scored, in that exchange."""
        scoreboard, federation = self.scoreboard, self.scoreboard.federation
        if not self._are_possible():
            return
        statistic = self._statistic(risks, model)

        def total_of(score: Score) -> Total:
            total, of_own_models = federation.totals([score, statistic])
            self._record(statistic, of_own_models.sums)
            return total

        if scoreboard.scorer is None:
            scoreboard.total_of = total_of
        else:
            self._record(statistic, federation.total(statistic).sums)

    def fit_for_network(self, model: SentModel) -> None:
        """Do all of it for a network that has been trained and scored."""
        federation, correction = self.scoreboard.federation, self.scoreboard.risk_correction
        if correction is None or not self._are_possible():
            return
        with federation.journal.uncounted():
            statistic = self._statistic(network_risks(self.scoreboard, model, correction), model)
            self._record(statistic, federation.total(statistic).sums)

    def _are_possible(self) -> bool:
        setup, federation = self.scoreboard.setup, self.scoreboard.federation
        if setup.has_personal_models or setup.config.data.is_fold_of_sites:
            return False
        are_allowed = federation.allows(SITE_SPREAD) and federation.allows(OWN_MODEL_LOSSES)
        return are_allowed and len(setup.schema.order) > 1

    def _statistic(self, risks: TrainingRisks, model: SentModel) -> OwnModel:
        classes = len(self.scoreboard.setup.schema.target)
        (totals,) = self.scoreboard.federation.sum(SiteSpread(risks, classes))
        return OwnModel(risks, variances_between_sites(totals), model)

    def _record(self, statistic: OwnModel, totals: Tensors) -> None:
        self.keep(statistic)
        classes = self.scoreboard.setup.schema.target.classes
        self.scoreboard.progress.site_models = {
            "variances": dict(zip(classes, statistic.variances.tolist(), strict=True)),
            "log_loss": _losses(under(OWN_MODEL_LOSSES, totals)),
        }


def _losses(totals: Tensors) -> OwnModelLosses | None:
    """Return the mean log losses, or None if the sites that trained have too few test rows."""
    if not totals or not totals["changes"].any():
        return None
    rows, change = float(totals["changes"][0]), mean_of_sums(totals["changes"].numpy())
    if change.error is None:
        return None
    shared = float(totals["shared"]) / rows
    return {
        "rows": round(rows),
        "shared": shared,
        "own": shared + change.mean,
        "standard_error": change.error,
        "optimism": float(totals["optimism"]) / rows,
    }


def with_losses_of_folds(saved: SiteModels, folds: Sequence[FinishedRun]) -> SiteModels:
    """Return the record of the saved model, with the log losses of all its folds together."""
    recorded = [fold.summary.get("site_models") for fold in folds]
    found = [record["log_loss"] for record in recorded if record and record["log_loss"]]
    if len(found) < len(folds):
        return saved
    rows = sum(fold["rows"] for fold in found)
    errors = [fold["rows"] * fold["standard_error"] for fold in found]

    def mean(key: Literal["shared", "own", "optimism"]) -> float:
        return sum(fold["rows"] * fold[key] for fold in found) / rows

    losses: OwnModelLosses = {
        "rows": rows,
        "shared": mean("shared"),
        "own": mean("own"),
        "standard_error": math.hypot(*errors) / rows,
        "optimism": mean("optimism"),
    }
    return {"variances": saved["variances"], "log_loss": losses}
