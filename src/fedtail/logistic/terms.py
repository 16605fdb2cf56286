"""The terms of a regression on a table.

- A number is one term, which is linear in the raw value. Yes and no are 1 and 0, and a date is the
  days since 1970.
- A column of categories has a term `COLUMN = CATEGORY` for each category but its first, as in R and
  statsmodels. A category that fewer than five patients have counts as that first category.
- A column of numbers with empty cells also has the term `COLUMN missing`. Its empty cells are
  filled with the mean that the model card states, or with 0 in a column of 0 and 1.

A term is left out, and named in the report, if it is constant or a linear combination of earlier
terms. So is one in which fewer than five patients differ from a value that all the others have,
however it is coded, or in which fewer than five lie on one side of the mean and 100 on the other.
With 20 groups or fewer, the groups are not taken for patients, and rows are counted instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.data.preprocessing import Preprocessing


@dataclass(frozen=True)
class Term:
    name: str
    #: Its place among the model's inputs, where it is (value − mean) / scale.
    position: int
    mean: float = 0.0
    scale: float = 1.0
    #: If it marks a category: its column's place in the table.
    category_of: int | None = None
    #: If it is a column of numbers with empty cells: the place of the input that marks those.
    empty_flag: int = -1


def terms_of(fitted: Preprocessing) -> list[Term]:
    """Return a table's terms, in the order of its columns."""
    terms = []
    position, first_flag = 0, fitted.shape[0] - fitted.flags
    for index, column in enumerate(fitted.columns):
        flag = first_flag + fitted.flagged.index(index) if index in fitted.flagged else -1
        if column.categories is None:
            scaling = fitted.mean[index], fitted.scale[index]
            terms.append(Term(column.name, position, *scaling, empty_flag=flag))
        for place, category in enumerate(column.categories or ()):
            if category != reference_category(column.categories or ()):
                name = f"{column.name} = {category}" if category else f"{column.name} missing"
                terms.append(Term(name, position + place, category_of=index))
        if index in fitted.flagged:
            terms.append(Term(f"{column.name} missing", flag))
        position += column.width
    return terms


def reference_category(categories: Sequence[str]) -> str:
    """Return a column's first category that is not the empty one, if it has any."""
    return next(filter(None, categories), "")


def in_own_units(terms: list[Term], scales: Tensor) -> Tensor:
    """Return the matrix that moves an intercept and slopes to the table's own units.

    The slopes that it takes are those of the model's inputs divided by `scales`.
    """
    units = scales * scales.new_tensor([term.scale for term in terms])
    matrix: Tensor = torch.block_diag(units.new_ones(1, 1), torch.diag(1 / units))
    matrix[0, 1:] = -units.new_tensor([term.mean for term in terms]) / units
    return matrix


def ridge_matrix(terms: list[Term], classes: int) -> Tensor:
    """Return S, for which βᵀSβ is the sum of the squared slopes of every class and category.

    Those slopes are centred over the classes and over a column's categories. So the fitted risks
    do not depend on which class and which categories are the references.
    """
    of_terms = torch.eye(len(terms), dtype=torch.float64)
    for column in {term.category_of for term in terms} - {None}:
        is_member = of_terms.new_tensor([term.category_of == column for term in terms])
        of_terms -= is_member.outer(is_member) / (is_member.sum() + 1)
    of_classes = torch.eye(classes - 1, dtype=torch.float64) - 1 / classes
    return torch.kron(of_classes, torch.block_diag(of_terms.new_zeros(1, 1), of_terms))
