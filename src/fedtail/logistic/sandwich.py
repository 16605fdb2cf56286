"""Cluster-robust standard errors, for patients with several rows.

If at least 1% of the rows repeat a patient or a record, the standard errors are sandwich estimates,
equal to those of statsmodels' `cov_type="cluster"`. They need Σ s sᵀ over the patients, where s is
the gradient of one patient's rows.

A site can add that up for its own patients, but would miss the correlation between one patient's
rows at two sites. So the sites also test, from sums, whether they share patients. If they do,
patients are hashed into random bundles across all sites, and the bundles serve as the clusters.
That makes the standard errors noisier. The test can miss sharing of less than about a sixth of the
patients.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fedtail.direct.row_samples import draws
from fedtail.logistic.derivatives import (
    Design,
    from_triangle,
    row_products,
    to_triangle,
    triangle_entry,
)
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Statistic, Tensors, under
from fedtail.sums.steps import Steps, ask

PATIENT_GRADIENTS = Item(
    "patient_gradients",
    "summed products of its patients' gradients, and summed bits of their ids' hashes",
    "a number for each pair of coefficients, and at most 8,200 counts",
)
BUNDLE_GRADIENTS = Item(
    "bundle_gradients",
    "if sites share patients: the gradients of bundles of patients, of which one may be alone",
    "a number for each coefficient and each of at most 1,000 bundles",
    optional=True,
)

#: The signs have a sum for about every ten rows, within these bounds.
_FEWEST_CELLS, _MOST_CELLS = 256, 8192
#: Sites share patients if the evidence for that is so many standard errors.
_CLEAR_EVIDENCE = 3.5
_PATIENTS_A_BUNDLE, _MOST_BUNDLES = 10, 1000
#: Rows count as independent if under this share repeat a patient, as with a few copied records.
_FEW_REPEATS = 0.01
#: Any two numbers give independent hashes.
_CELL_HASH, _SIGN_HASH = 1, 2


class GradientVariance(NamedTuple):
    matrix: Tensor
    #: What it takes to be independent, and how many of those there are.
    independent: Literal["patients", "patients at each site", "bundles"]
    units: int


def gradient_variance(
    design: Design, coefficients: Tensor, rows: int, allows: Callable[[Item], bool]
) -> Steps[GradientVariance | None]:
    """Return the variance over patients, or None if nearly each of the `rows` is another's."""
    cells = min(max(rows // 10, _FEWEST_CELLS), _MOST_CELLS)
    sums = under(PATIENT_GRADIENTS, (yield from ask(PatientGradients(design, coefficients, cells))))
    patients = round(float(sums["patients"]))
    # A patient at two sites adds 2 to this excess. Any other two patients add 0 on average.
    excess = sums["signs"].square().sum() - sums["squared signs"]
    share_patients = excess > _CLEAR_EVIDENCE * patients * math.sqrt(2 / cells)
    if share_patients and allows(BUNDLE_GRADIENTS):
        bundles = min(max(patients // _PATIENTS_A_BUNDLE, 2), _MOST_BUNDLES)
        (by_bundle,) = (yield from ask(BundleGradients(design, coefficients, bundles))).values()
        return GradientVariance(by_bundle.T @ by_bundle, "bundles", bundles)
    if rows - patients < _FEW_REPEATS * rows and not share_patients:
        return None
    matrix = from_triangle(sums["products"], design.size)
    return GradientVariance(
        matrix, "patients at each site" if share_patients else "patients", patients
    )


def _by_patient(site: Site, design: Design, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Return the key of each of a site's patients, and the gradient of that patient's rows."""
    keys = torch.cat([chunk.keys for chunk in design.chunks(site)]).unique()
    gradients = coefficients.new_zeros(len(keys), design.size)
    for chunk in design.chunks(site):
        errors = (chunk.outcomes - chunk.log_risks(coefficients).exp())[:, 1:]
        gradients.index_add_(
            0, torch.searchsorted(keys, chunk.keys), row_products(errors, chunk.terms)
        )
    return keys, gradients


@dataclass(frozen=True)
class PatientGradients(Statistic):
    """Σ s sᵀ over a site's patients. Each also adds ±1 to a cell, by a hash of its id."""

    name = "patient gradients"
    rejects_outliers = False
    items = (PATIENT_GRADIENTS,)

    design: Design
    coefficients: Tensor
    cells: int

    def layout(self) -> Layout:
        return {
            PATIENT_GRADIENTS.key("products"): triangle_entry(self.design.size),
            PATIENT_GRADIENTS.key("patients"): Entry((), torch.int64),
            PATIENT_GRADIENTS.key("signs"): Entry((self.cells,), torch.int32),
            PATIENT_GRADIENTS.key("squared signs"): Entry((), torch.int64),
        }

    def compute(self, site: Site) -> Tensors:
        keys, gradients = _by_patient(site, self.design, self.coefficients)
        cells, signs = draws(keys, _CELL_HASH) % self.cells, draws(keys, _SIGN_HASH) % 2 * 2 - 1
        summed_signs = keys.new_zeros(self.cells).index_add_(0, cells, signs)
        return {
            PATIENT_GRADIENTS.key("products"): to_triangle(gradients.T @ gradients),
            PATIENT_GRADIENTS.key("patients"): torch.tensor(len(keys)),
            PATIENT_GRADIENTS.key("signs"): summed_signs.int(),
            PATIENT_GRADIENTS.key("squared signs"): summed_signs.square().sum(),
        }


@dataclass(frozen=True)
class BundleGradients(Statistic):
    """The gradient of each bundle of patients. A patient is in the same bundle at every site."""

    name = "bundle gradients"
    rejects_outliers = False
    items = (BUNDLE_GRADIENTS,)

    design: Design
    coefficients: Tensor
    bundles: int

    def layout(self) -> Layout:
        return {BUNDLE_GRADIENTS.name: Entry((self.bundles, self.design.size))}

    def compute(self, site: Site) -> Tensors:
        keys, gradients = _by_patient(site, self.design, self.coefficients)
        sums = gradients.new_zeros(self.bundles, self.design.size)
        sums.index_add_(0, draws(keys, _CELL_HASH) % self.bundles, gradients)
        return {BUNDLE_GRADIENTS.name: sums}
