"""A fitted regression in its inputs' own units, as a run's summary keeps it."""

from typing import Literal, NamedTuple, NotRequired

import numpy as np
from typing_extensions import TypedDict

from fedtail.spreadsheet import to_csv

INTERCEPT = "(intercept)"
Penalty = Literal["none", "firth", "ridge"]


class Coefficient(TypedDict):
    #: A column of numbers, `COLUMN = CATEGORY`, `COLUMN missing`, or `INTERCEPT`.
    input: str
    #: The gain in log-odds for one unit of the input.
    estimate: float
    #: Its standard error, and half the width of its 95% interval. If separation leaves it without
    #: a finite estimate, it has neither, and `estimate` is only the value that the model uses.
    standard_error: NotRequired[float]
    margin: NotRequired[float]


class Regression(TypedDict):
    """One equation for each class but the reference, or for each of several labels."""

    penalty: Penalty
    #: By class. With a ridge, the weight of the squared coefficients.
    ridge: dict[str, float]
    #: The class that the others' odds are against. None with several labels.
    reference_class: str | None
    #: By column: the category that the others are compared with. An empty one stands for no value.
    reference_categories: dict[str, str]
    #: By column: the number that an empty cell counts as.
    fills: dict[str, float]
    #: By class, with the intercept first.
    coefficients: dict[str, list[Coefficient]]
    #: The inputs that hardly vary, and those that earlier inputs determine. Both are left out.
    constant: list[str]
    aliased: list[str]
    #: The number of training rows.
    rows: int
    #: What the standard errors take to be independent. Bundles are random groups of patients.
    independent: Literal["rows", "patients", "patients at each site", "bundles"]


class OddsRatio(NamedTuple):
    """An odds ratio and its 95% Wald interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, coefficient: Coefficient) -> "OddsRatio":
        log_odds = coefficient["estimate"] + coefficient["margin"] * np.array([0, -1, 1])
        with np.errstate(over="ignore"):
            return cls(*np.exp(log_odds).tolist())


def coefficients_text(regression: Regression) -> str:
    """Return the contents of `coefficients.csv`."""
    header = ["class", "input", "estimate", "standard_error", "odds_ratio", "low", "high"]
    rows = [
        [name, one["input"], *_figures(one)]
        for name, coefficients in regression["coefficients"].items()
        for one in coefficients
    ]
    return to_csv([header, *rows])


def _figures(coefficient: Coefficient) -> list[float | None]:
    if "margin" not in coefficient:
        return [None] * 5
    return [coefficient["estimate"], coefficient["standard_error"], *OddsRatio.of(coefficient)]
