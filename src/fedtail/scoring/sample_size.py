"""The fewest rows from which a risk model for a yes-or-no outcome should be developed.

The three criteria are those of Riley et al., "Minimum sample size for developing a multivariable
prediction model: Part II", Statistics in Medicine 2019. With P parameters and a Cox-Snell R²,
a model whose effects need a shrinkage factor of S takes

    n = P / ((S − 1) · ln(1 − R²/S))

rows.

The criteria are a shrinkage factor of 0.9, an optimism of at most 0.05 in Nagelkerke's R², and the
overall risk to within 0.05. Each class is taken against the rest. The warning assumes an R² of
0.15, and the table `sample-size` also shows an R² of 0.5. Rows are taken to be independent.
"""

import math
from dataclasses import astuple, dataclass

from typing_extensions import TypedDict

from fedtail.errors import listing
from fedtail.events import Notice

#: The shrinkage factor to reach, the most optimism in Nagelkerke's R², and the margin of error in
#: the overall risk.
SHRINKAGE, OPTIMISM, MARGIN = 0.9, 0.05, 0.05
#: The Nagelkerke R² to assume where no earlier study gives one, and where inputs measure the
#: outcome's own process (Riley et al., BMJ 2020).
USUAL_R_SQUARED, HIGH_R_SQUARED = 0.15, 0.5


class SampleSize(TypedDict):
    """What a summary keeps, from which the criteria are worked out."""

    #: One for each number, each category but the first, and each flag for an empty cell.
    parameters: int
    #: By class, rarest first: its training cases, and the training rows whose outcome is known.
    #: Of two classes, it has only the rarer.
    cases: dict[str, int]
    rows: dict[str, int]


@dataclass(frozen=True)
class RowsNeeded:
    """The fewest rows that meet each criterion."""

    shrinkage: int
    optimism: int
    overall_risk: int

    @property
    def in_all(self) -> int:
        return int(max(astuple(self)))


def largest_r_squared(prevalence: float) -> float:
    """Return the Cox-Snell R² of a perfect model, by which Nagelkerke's is divided."""
    log_likelihood = prevalence * math.log(prevalence) + (1 - prevalence) * math.log1p(-prevalence)
    return -math.expm1(2 * log_likelihood)


def rows_needed(
    parameters: int, prevalence: float, nagelkerke: float = USUAL_R_SQUARED
) -> RowsNeeded:
    """Return the rows that each criterion asks for, if the model will have this R²."""
    cox_snell = nagelkerke * largest_r_squared(prevalence)

    def rows_for(shrinkage: float) -> int:
        return math.ceil(parameters / ((shrinkage - 1) * math.log1p(-cox_snell / shrinkage)))

    return RowsNeeded(
        shrinkage=rows_for(SHRINKAGE),
        optimism=rows_for(nagelkerke / (nagelkerke + OPTIMISM)),
        overall_risk=math.ceil((1.96 / MARGIN) ** 2 * prevalence * (1 - prevalence)),
    )


def cases_needed(size: SampleSize, name: str, nagelkerke: float = USUAL_R_SQUARED) -> int:
    """Return the cases of one class that meet all three criteria, at the class's prevalence."""
    prevalence = size["cases"][name] / size["rows"][name]
    return math.ceil(rows_needed(size["parameters"], prevalence, nagelkerke).in_all * prevalence)


def shortfalls(size: SampleSize) -> list[str]:
    """Return for each class with too few cases how many it needs, and how many it has."""
    return [
        f"{name!r} needs {needed:,} cases and has {cases:,}"
        for name, cases in size["cases"].items()
        if cases < (needed := cases_needed(size, name))
    ]


def notices_of_too_few_cases(size: SampleSize | None) -> list[Notice]:
    """Return the one warning for all the classes that have too few cases, if any has."""
    if size is None or not (lacking := shortfalls(size)):
        return []
    text = (
        f"Warning: by the criteria of Riley et al., there are too few training cases for "
        f"{size['parameters']:,} input parameters, so the model may overfit: {listing(lacking, 5)}."
    )
    return [Notice(text)]
