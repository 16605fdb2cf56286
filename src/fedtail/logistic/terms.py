"""The terms of a regression on a table: which of a model's inputs they are, and in what units.

A column of numbers is one term, at face value. A column of categories has a term for each but its
first, as in R and statsmodels. A column of numbers with empty cells also has a term for those.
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


def terms_of(fitted: Preprocessing) -> list[Term]:
    """Return a table's terms, in the order of its columns."""
    terms = []
    position, first_flag = 0, fitted.shape[0] - fitted.flags
    for index, column in enumerate(fitted.columns):
        if column.categories is None:
            terms.append(Term(column.name, position, fitted.mean[index], fitted.scale[index]))
        for place, category in enumerate(column.categories or ()):
            if category != reference_category(column.categories or ()):
                name = f"{column.name} = {category}" if category else f"{column.name} missing"
                terms.append(Term(name, position + place, category_of=index))
        if index in fitted.flagged:
            terms.append(Term(f"{column.name} missing", first_flag + fitted.flagged.index(index)))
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
