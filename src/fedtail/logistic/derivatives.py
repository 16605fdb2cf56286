"""The sums from which a logistic regression is fitted.

A row has the terms x, with a 1 in front, and one of K outcomes. The first outcome is the reference,
and each other has coefficients β_k, so that p = softmax(0, β_1·x, …). The coefficients travel as
one vector, outcome by outcome. A symmetric matrix travels as its upper triangle.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fedtail.data.targets import UNKNOWN
from fedtail.direct.row_samples import draws
from fedtail.models.fixed.linear_inputs import LinearInputs
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors

TERM_SUMS = Item(
    "term_sums",
    "the sums of its columns and of their squares, and its rows in each category",
    "two numbers for each column or category",
)
DERIVATIVES = Item(
    "derivatives",
    "the regression's log-likelihood, gradient and Hessian, which can reveal a few rows",
    "a number for each pair of coefficients, usually 5 to 15 times",
)
LEVERAGE_SUMS = Item(
    "leverage_sums",
    "its rows summed by their leverage, for Firth's penalty",
    "a number for each coefficient, usually 5 to 15 times",
)
FOLD_GRADIENTS = Item(
    "fold_gradients",
    "the regression's gradient and loss in five random parts of its rows, which can hold one row",
    "five numbers for each coefficient, at most nine times",
    optional=True,
)

FOLDS = 5
_CHUNK_ROWS = 2048


class Chunk(NamedTuple):
    """Some of a site's training rows, as a regression sees them."""

    #: As (row, 1 + term), in double precision.
    terms: Tensor
    #: As (row, outcome), with a 1 for each row's own.
    outcomes: Tensor
    #: A hash of each row's patient, or else of its cells.
    keys: Tensor

    def log_risks(self, coefficients: Tensor) -> Tensor:
        """Return ln p, as (row, outcome)."""
        log_odds = self.terms @ coefficients.view(-1, self.terms.shape[1]).T
        return F.pad(log_odds, (1, 0)).log_softmax(dim=1)

    def by_coefficient(self, weights: Tensor) -> Tensor:
        """Return the terms times each outcome's weight but the first, as (row, coefficient)."""
        return (weights[:, 1:, None] * self.terms[:, None, :]).flatten(1)


@dataclass(frozen=True)
class Design:
    """The terms and the outcomes of one regression."""

    #: The terms are these of the model's inputs, made linear and divided by the scales.
    positions: Tensor
    scales: Tensor
    #: The class behind each outcome. With several labels, the marks for no and yes.
    outcomes: tuple[int, ...]
    #: With several labels: the one to predict. Rows where it is unknown are left out.
    label: int | None = None

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return (len(self.outcomes) - 1) * (len(self.positions) + 1)

    def chunks(self, site: Site) -> Iterator[Chunk]:
        """Yield a site's training rows."""
        rows = site.rows()
        labels = rows.labels if self.label is None else rows.labels[:, self.label]
        keys = rows.hashes if rows.groups is None else rows.groups
        for chosen in (labels != UNKNOWN).nonzero()[:, 0].split(_CHUNK_ROWS):
            terms = linear_inputs(site, rows.inputs(chosen))[:, self.positions] / self.scales
            outcomes = labels[chosen, None] == labels.new_tensor(self.outcomes)
            yield Chunk(F.pad(terms, (1, 0), value=1.0), outcomes.double(), keys[chosen])


def linear_inputs(site: Site, inputs: Tensor) -> Tensor:
    """Return a site's encoded rows in double precision, and linear in their cells."""
    holdings = site.holdings
    linear = holdings.cached(
        LinearInputs, lambda: LinearInputs.of(site.schema.preprocessing).to(site.device)
    )
    return linear.forward(inputs.double())


def triangle_entry(size: int) -> Entry:
    """Return the entry for a symmetric matrix with so many rows."""
    return Entry((size * (size + 1) // 2,))


def to_triangle(matrix: Tensor) -> Tensor:
    """Return a symmetric matrix's upper triangle, row by row."""
    return matrix[torch.ones_like(matrix, dtype=torch.bool).triu()]


def from_triangle(triangle: Tensor, size: int) -> Tensor:
    """Return the symmetric matrix that `to_triangle` was given."""
    upper = triangle.new_zeros(size, size)
    upper[torch.ones_like(upper, dtype=torch.bool).triu()] = triangle
    return upper + upper.triu(1).T


@dataclass(frozen=True)
class TermSums(Statistic):
    """The sums of some inputs and of their squares. Far values can make those of any size."""

    name = "term sums"
    items = (TERM_SUMS,)

    positions: Tensor

    def layout(self) -> Layout:
        return {TERM_SUMS.name: Entry((2, len(self.positions)), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        rows = site.rows()
        sums = torch.zeros(2, len(self.positions), dtype=torch.float64, device=site.device)
        for start in range(0, len(rows), _CHUNK_ROWS):
            inputs = rows.inputs(slice(start, start + _CHUNK_ROWS))
            terms = linear_inputs(site, inputs)[:, self.positions]
            sums += torch.stack([terms.sum(dim=0), terms.square().sum(dim=0)])
        return {TERM_SUMS.name: sums}


@dataclass(frozen=True)
class Derivatives(Statistic):
    """The log-likelihood, its gradient Σ (y − p) ⊗ x and its information Σ (diag p − ppᵀ) ⊗ xxᵀ."""

    name = "derivatives"
    items = (DERIVATIVES,)

    design: Design
    coefficients: Tensor

    def layout(self) -> Layout:
        return {
            DERIVATIVES.key("log-likelihood"): Entry((), any_scale=True),
            DERIVATIVES.key("gradient"): Entry((self.design.size,)),
            DERIVATIVES.key("information"): triangle_entry(self.design.size),
        }

    def compute(self, site: Site) -> Tensors:
        size = self.design.size
        log_likelihood, gradient, information = (
            self.coefficients.new_zeros(shape) for shape in ((), (size,), (size, size))
        )
        for chunk in self.design.chunks(site):
            log_risks = chunk.log_risks(self.coefficients)
            risks = log_risks.exp()
            weighted = chunk.by_coefficient(risks)
            log_likelihood += (chunk.outcomes * log_risks).sum()
            gradient += ((chunk.outcomes - risks)[:, 1:].T @ chunk.terms).flatten()
            information += torch.block_diag(*(weighted.T @ chunk.terms).split(chunk.terms.shape[1]))
            information -= weighted.T @ weighted
        return {
            DERIVATIVES.key("log-likelihood"): log_likelihood,
            DERIVATIVES.key("gradient"): gradient,
            DERIVATIVES.key("information"): to_triangle(information),
        }


@dataclass(frozen=True)
class LeverageSums(Statistic):
    """With two outcomes: the gradient of Firth's penalty, Σ h (½ − p) x.

    A row's leverage is h = p (1 − p) xᵀ I⁻¹ x, where I is all sites' information.
    """

    name = "leverage sums"
    items = (LEVERAGE_SUMS,)

    design: Design
    coefficients: Tensor
    #: The triangle of I⁻¹ at those coefficients.
    inverse: Tensor

    def layout(self) -> Layout:
        return {LEVERAGE_SUMS.name: Entry((self.design.size,))}

    def compute(self, site: Site) -> Tensors:
        inverse = from_triangle(self.inverse, self.design.size)
        gradient = torch.zeros_like(self.coefficients)
        for chunk in self.design.chunks(site):
            others, risks = chunk.log_risks(self.coefficients).exp().T
            leverages = risks * others * ((chunk.terms @ inverse) * chunk.terms).sum(dim=1)
            gradient += (leverages * (0.5 - risks)) @ chunk.terms
        return {LEVERAGE_SUMS.name: gradient}


@dataclass(frozen=True)
class FoldGradients(Statistic):
    """For each fold's own coefficients: their loss on that fold, and their gradient on the rest."""

    name = "fold gradients"
    items = (FOLD_GRADIENTS,)

    design: Design
    #: As (fold, coefficient).
    coefficients: Tensor
    #: Decides each patient's fold.
    seed: int

    def layout(self) -> Layout:
        return {
            FOLD_GRADIENTS.key("loss"): Entry((), any_scale=True),
            FOLD_GRADIENTS.key("gradients"): Entry((FOLDS, self.design.size)),
        }

    def compute(self, site: Site) -> Tensors:
        loss, gradients = self.coefficients.new_zeros(()), torch.zeros_like(self.coefficients)
        for chunk in self.design.chunks(site):
            folds = draws(chunk.keys, self.seed) % FOLDS
            for fold, coefficients in enumerate(self.coefficients):
                is_held_out = (folds == fold)[:, None]
                log_risks = chunk.log_risks(coefficients)
                loss -= (chunk.outcomes * log_risks * is_held_out).sum()
                errors = (chunk.outcomes - log_risks.exp()) * ~is_held_out
                gradients[fold] += (errors[:, 1:].T @ chunk.terms).flatten()
        return {FOLD_GRADIENTS.key("loss"): loss, FOLD_GRADIENTS.key("gradients"): gradients}
