"""A run's logistic regression."""

from pathlib import Path

from fedtail import files
from fedtail.scoring.coefficients import Regression, coefficients_text
from fedtail.store.run_folder import COEFFICIENTS
from fedtail.store.summary import Summary


def record_regression(folder: Path, summary: Summary, regression: Regression | None) -> None:
    """Put a regression into the summary and into `coefficients.csv`, if the run has one."""
    if regression is not None:
        summary["regression"] = regression
        files.write(folder / COEFFICIENTS, coefficients_text(regression))
