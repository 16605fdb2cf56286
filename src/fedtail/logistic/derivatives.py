"""The sums from which a logistic regression is fitted.

A row has the terms x, with a 1 in front, and one of K outcomes. The first outcome is the reference,
and each other has coefficients β_k, so that p = softmax(0, β_1·x, …). The coefficients travel as
one vector, outcome by outcome. A symmetric matrix travels as its upper triangle.
"""

import math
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
TERM_SIDES = Item(
    "term_sides",
    "its patients and its summed values below, at and above each column's mean",
    "twelve numbers for each column or category",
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
FOLD_DERIVATIVES = Item(
    "fold_derivatives",
    "the regression's derivatives in three random parts of its rows, which can hold one row",
    "three numbers for each pair of coefficients, usually 5 to 15 times",
    optional=True,
)

#: The folds on which a ridge is chosen. Each sends a Hessian of its own, so they are few.
FOLDS = 3
_CHUNK_ROWS, _CHUNK_VALUES = 2048, 1 << 20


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
    def shape(self) -> tuple[int, int]:
        """The numbers of outcomes that have coefficients, and of each one's coefficients."""
        return len(self.outcomes) - 1, len(self.positions) + 1

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return math.prod(self.shape)

    def chunks(self, site: Site) -> Iterator[Chunk]:
        """Yield a site's training rows."""
        rows = site.rows()
        labels = rows.labels if self.label is None else rows.labels[:, self.label]
        keys = rows.hashes if rows.groups is None else rows.groups
        # The information has a block of terms for each pair of outcomes.
        size = min(_CHUNK_ROWS, 1 + _CHUNK_VALUES // (self.size * len(self.outcomes)))
        for chosen in (labels != UNKNOWN).nonzero()[:, 0].split(size):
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


def row_products(weights: Tensor, terms: Tensor) -> Tensor:
    """Return each row's terms times each of its weights, as (row, weight × term)."""
    return (weights[:, :, None] * terms[:, None, :]).flatten(1)


def triangle_entry(*sizes: int) -> Entry:
    """Return the entry that has a triangle's length for each of these numbers of rows."""
    return Entry(tuple(size * (size + 1) // 2 for size in sizes))


def to_triangle(matrix: Tensor) -> Tensor:
    """Return the upper triangle of the symmetric matrix in the last two dimensions."""
    rows, columns = torch.triu_indices(*matrix.shape[-2:])
    return matrix[..., rows, columns]


def from_triangle(triangle: Tensor, size: int) -> Tensor:
    """Return the symmetric matrix that `to_triangle` was given."""
    matrix = triangle.new_zeros(*triangle.shape[:-1], size, size)
    rows, columns = torch.triu_indices(size, size)
    matrix[..., rows, columns] = matrix[..., columns, rows] = triangle
    return matrix


@dataclass(frozen=True)
class TermSums(Statistic):
    """The sums of some inputs and of their squares. Far values can make those of any size."""

    name = "term sums"
    rejects_outliers = False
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
class TermSides(Statistic):
    """For some inputs: the filled cells that are below, at and above 0, as (side, input).

    A scaled column has its mean at 0. Each side has the sums of 1, of the values and of their
    squares, and the number of patients with a row on it.
    """

    name = "term sides"
    rejects_outliers = False
    items = (TERM_SIDES,)

    positions: Tensor
    #: For each, the position of the input that marks its empty cells, or −1 if it has none.
    empty_flags: Tensor

    def layout(self) -> Layout:
        return {
            TERM_SIDES.key("sums"): Entry((3, 3, len(self.positions)), any_scale=True),
            TERM_SIDES.key("patients"): Entry((3, len(self.positions)), torch.int32),
            TERM_SIDES.key("all patients"): Entry((), torch.int32),
        }

    def compute(self, site: Site) -> Tensors:
        rows = site.rows()
        keys = torch.arange(len(rows), device=site.device) if rows.groups is None else rows.groups
        patients, patient_of_row = keys.unique(return_inverse=True)
        sums = torch.zeros(3, 3, len(self.positions), dtype=torch.float64, device=site.device)
        has_side = sums.new_zeros(len(patients), *sums.shape[1:], dtype=torch.bool)
        for start in range(0, len(rows), _CHUNK_ROWS):
            chosen = slice(start, start + _CHUNK_ROWS)
            inputs = linear_inputs(site, rows.inputs(chosen))
            terms = inputs[:, None, self.positions]
            is_filled = F.pad(inputs, (0, 1))[:, None, self.empty_flags] == 0
            is_on_side = torch.cat([terms < 0, terms == 0, terms > 0], dim=1) & is_filled
            sums += torch.stack([(is_on_side * terms**power).sum(dim=0) for power in range(3)])
            has_side.index_put_((patient_of_row[chosen],), is_on_side, accumulate=True)
        return {
            TERM_SIDES.key("sums"): sums,
            TERM_SIDES.key("patients"): has_side.sum(dim=0).int(),
            TERM_SIDES.key("all patients"): torch.tensor(len(patients), dtype=torch.int32),
        }


@dataclass(frozen=True)
class Derivatives(Statistic):
    """The log loss, the gradient Σ (y − p) ⊗ x, and the information Σ (diag p − ppᵀ) ⊗ xxᵀ."""

    name = "derivatives"
    rejects_outliers = False
    items = (DERIVATIVES,)

    design: Design
    coefficients: Tensor

    def is_held_out(self, chunk: Chunk) -> Tensor:
        """Return which rows add only to the held-out loss."""
        return torch.zeros_like(chunk.keys, dtype=torch.bool)

    def layout(self) -> Layout:
        (item,) = self.items
        return {
            item.key("losses"): Entry((2,), any_scale=True),
            item.key("gradient"): Entry((self.design.size,)),
            item.key("information"): triangle_entry(*self.design.shape),
        }

    def compute(self, site: Site) -> Tensors:
        (item,), (outcomes, width) = self.items, self.design.shape
        zeros = self.coefficients.new_zeros
        losses, gradient = zeros(2), zeros(outcomes, width)
        blocks = zeros(outcomes * (outcomes + 1) // 2, width, width)
        for chunk in self.design.chunks(site):
            log_risks, is_held_out = chunk.log_risks(self.coefficients), self.is_held_out(chunk)
            losses.index_add_(0, is_held_out.long(), -(chunk.outcomes * log_risks).sum(dim=1))
            terms, risks = chunk.terms[~is_held_out], log_risks[~is_held_out, 1:].exp()
            gradient += (chunk.outcomes[~is_held_out, 1:] - risks).T @ terms
            weights = to_triangle(risks.diag_embed() - risks[:, :, None] * risks[:, None, :])
            blocks += (row_products(weights, terms).T @ terms).view_as(blocks)
        return {
            item.key("losses"): losses,
            item.key("gradient"): gradient.flatten(),
            item.key("information"): to_triangle(blocks),
        }

    def information(self, sent: Tensor) -> Tensor:
        """Return the whole matrix. It is sent as (pair of outcomes, pair of terms)."""
        outcomes, width = self.design.shape
        blocks = from_triangle(from_triangle(sent.T, outcomes).permute(1, 2, 0), width)
        return blocks.transpose(1, 2).reshape(self.design.size, self.design.size)


@dataclass(frozen=True)
class FoldDerivatives(Derivatives):
    """The `Derivatives` without one fold of the patients, and the loss on that fold."""

    name = "fold derivatives"
    items = (FOLD_DERIVATIVES,)

    fold: int
    #: Decides each patient's fold.
    seed: int

    def is_held_out(self, chunk: Chunk) -> Tensor:
        return draws(chunk.keys, self.seed) % FOLDS == self.fold


@dataclass(frozen=True)
class LeverageSums(Statistic):
    """With two outcomes: the gradient of Firth's penalty, Σ h (½ − p) x.

    A row's leverage is h = p (1 − p) xᵀ I⁻¹ x, where I is all sites' information.
    """

    name = "leverage sums"
    rejects_outliers = False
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
