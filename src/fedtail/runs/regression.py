"""A run's logistic regression: its own model, or the comparator of `direct`.

Each fold compares the two models on its test rows. The whole run adds up the folds' sums, and fits
the regression to all rows for its odds ratios.
"""

import numpy as np

from fedtail import files
from fedtail.events import Notice, NoticeKind
from fedtail.logistic.comparator import compared, fitted_to_all_rows, obstacle
from fedtail.logistic.equation import NotFittedError
from fedtail.runs.cross_validation import OutOfFold
from fedtail.runs.disclosure import wants_comparator
from fedtail.runs.scoreboard import Scoreboard
from fedtail.scoring.coefficients import Regression, coefficients_text
from fedtail.scoring.paired import paired_differences
from fedtail.store.run_folder import COEFFICIENTS
from fedtail.store.summary import Comparator, Summary
from fedtail.sums.learner import Model
from fedtail.sums.steps import carry_out


def add_regression(
    summary: Summary, scoreboard: Scoreboard, model: Model, folds: OutOfFold | None
) -> None:
    """Put any comparator and any regression into the summary, and write `coefficients.csv`."""
    setup, regression = scoreboard.setup, model.regression
    if wants_comparator(setup.config, setup.method, setup.schema):
        with scoreboard.federation.journal.uncounted():
            summary["comparator"], regression = _comparator(scoreboard, model, folds)
        if "skipped" in summary["comparator"]:
            scoreboard.monitor(Notice(summary["comparator"]["skipped"], NoticeKind.ROUTINE))
    if regression is not None:
        summary["regression"] = regression
        files.write(scoreboard.folder / COEFFICIENTS, coefficients_text(regression))


def _comparator(
    scoreboard: Scoreboard, model: Model, folds: OutOfFold | None
) -> tuple[Comparator, Regression | None]:
    """Return a fold's sums, or else the whole run's differences and its regression."""
    setup, federation, schema = scoreboard.setup, scoreboard.federation, model.schema
    reason = obstacle(federation, schema, sum(schema.sizes.values()) + setup.census.test)
    if reason is not None:
        return _skipped(reason), None
    try:
        if folds is None:
            return _of_one_fold(scoreboard, model), None
        of_folds = [fold.summary.get("comparator") for fold in folds.folds]
        for of_fold in of_folds:
            if of_fold is None or "skipped" in of_fold:
                return of_fold or _skipped("some folds had ended without it"), None
        total = np.sum([of_fold["sums"] for of_fold in of_folds if of_fold], axis=0)
        differences = paired_differences(total, schema.target.classes)
        return {"differences": differences}, fitted_to_all_rows(federation, schema)
    except NotFittedError:
        return _skipped("it did not converge"), None


def _of_one_fold(scoreboard: Scoreboard, model: Model) -> Comparator:
    federation = scoreboard.federation
    sent = scoreboard.sent_model(model.tensors, 1, model.class_mixes)
    steps = compared(federation, model.schema, sent, scoreboard.pairs_request())
    return {"sums": carry_out(steps, lambda asked: federation.sum(*asked)).tolist()}


def _skipped(reason: str) -> Comparator:
    return {"skipped": f"The model is not compared with logistic regression, because {reason}."}
