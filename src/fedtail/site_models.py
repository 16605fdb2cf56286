"""A model for each site: the shared one, with class offsets that are shrunk as random intercepts.

For each class a site finds g = Σ(y − p) and h = Σ p(1 − p) over its training rows. The variance of
that class's offsets between sites is τ² = Σ(g² − h)/Σ h², summed over the sites. With repeated
patients, g's variance by patient is subtracted in place of h. Each site then fits its offsets under
the prior N(0, τ²), and keeps them.

The risks p should not be overfitted, so `direct` uses held-out risks. A network was trained on
every row, so it uses its risks after their correction for overfitting. Rows that the network has
memorised leave less error to fit, so its offsets err toward 0.

τ² is kept between 0 and 4. Two classes share one offset, and each of several labels has its own.

A simulation keeps the offsets in `site_offsets.json`. A real site never sends them, although
without secure aggregation the server can estimate them from that site's sums. At a real site,
`model.safetensors` is the site's own model, and `shared_model.safetensors` is the one to pass on.
The site's report compares the two models, and the run's report compares them over all sites.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedtail.direct.held_out_risks import BlendRisks, LabelRisks
from fedtail.direct.row_samples import remembered
from fedtail.evaluation.predictions import SentModel
from fedtail.scoring.calibration.recalibration import LabelledRisks, Recalibration, recalibrate
from fedtail.scoring.intervals import sums_by_group
from fedtail.sums.arguments import tensors_in
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Side, Statistic, Tensors

# A site with a `min_count` withholds these. Its small classes' rows are not in the run, so its
# offsets would say that it has no such patients.
SITE_SPREAD = Item(
    "spread between sites",
    "how far its training rows' cases are from those that the model expects, squared",
    "two numbers for each class",
    optional=True,
)
OWN_MODEL_LOSSES = Item(
    "own model's losses",
    "the summed log loss of its test rows, under the shared model and under its own",
    "eight numbers",
    optional=True,
)
TRAINING_RISK_SUMS = Item(
    "training risk sums",
    "its training rows' risks, errors and their products, summed by class, which show its counts",
    "about one number for each pair of classes, a few times",
    optional=True,
)
#: With more classes a network's risks are not corrected, since the sums grow with their square.
MOST_NETWORK_CLASSES = 256
_LARGEST_VARIANCE = 4.0
#: A class with a smaller Σ h² has next to no expected cases, and gets no offsets.
_LEAST_INFORMATION = 1e-6


def _risks_on(site: Site, side: Side, model: SentModel) -> LabelledRisks:
    """Return what a model says of the site's rows on one side of its split."""
    assert model.risk_shift is not None
    loaded, rows = site.holdings.model, site.rows(side)
    loaded.receive(model.tensors)
    logits = loaded.logits(torch.from_numpy(rows.positions).to(loaded.device)).cpu()
    of_risks = model.corrected(logits) + model.risk_shift.cpu()
    return LabelledRisks.of(site.schema.target, of_risks, rows.labels, rows.groups)


@dataclass(frozen=True)
class NetworkRisks:
    """A network's risks for the rows that trained it, after a change that all sites share."""

    model: SentModel
    #: The log-odds of the training prevalence.
    centre: Tensor
    offsets: tuple[float, ...]
    slope: float = 1.0

    @property
    def change(self) -> Recalibration:
        return Recalibration(offsets=self.offsets, slope=self.slope)

    def unchanged(self, site: Site, slot: str = "training risks") -> LabelledRisks:
        """Return the site's training rows as the network itself sees them.

        The site remembers those of one model in each `slot`.
        """
        model = self.model
        return remembered(site, slot, model, lambda: _risks_on(site, "training", model))

    def at(self, site: Site, slot: str = "training risks") -> LabelledRisks:
        """Return the site's training rows with their risks."""
        return self.unchanged(site, slot).recalibrated(self.change, self.centre.cpu())


TrainingRisks = BlendRisks | LabelRisks | NetworkRisks


@dataclass(frozen=True)
class TrainingDerivatives(Statistic):
    """A network's log loss on its training rows, with the gradient and Hessian of recalibrating."""

    name = "training risks"
    items = (TRAINING_RISK_SUMS,)

    risks: NetworkRisks
    #: Another model's risks, which then take the place of the rows' labels.
    soft_labels: NetworkRisks | None = None

    def payload(self) -> Iterable[Tensor]:
        # These exchanges are not counted, so the model must count as new when it is scored.
        return ()

    def layout(self) -> Layout:
        size = len(self.risks.offsets) + 1
        shapes = {"loss": (), "gradient": (size,), "hessian": (size, size)}
        return {TRAINING_RISK_SUMS.key(name): Entry(shape) for name, shape in shapes.items()}

    def compute(self, site: Site) -> Tensors:
        rows = self.risks.unchanged(site)
        if self.soft_labels is not None:
            rows = replace(rows, soft_labels=self.soft_labels.at(site, "soft labels").risks())
        found = rows.derivatives(self.risks.change, self.risks.centre.cpu())
        return {TRAINING_RISK_SUMS.key(name): sums for name, sums in found._asdict().items()}


@dataclass(frozen=True)
class SiteSpread(Statistic):
    """The numerator and the denominator of each class's τ²."""

    name = "site spread"
    items = (SITE_SPREAD,)

    risks: TrainingRisks
    classes: int

    def layout(self) -> Layout:
        return {SITE_SPREAD.name: Entry((2, self.classes), any_scale=True)}

    def compute(self, site: Site) -> Tensors:
        excess, information, variance = self.risks.at(site).excess()
        sums = excess.square() - variance, information.square()
        return {SITE_SPREAD.name: torch.stack(sums)}


def variances_between_sites(totals: Tensors) -> Tensor:
    """Return each class's τ², given the totals of `SiteSpread`."""
    beyond_chance, information = totals[SITE_SPREAD.name]
    variances = (beyond_chance / information).clamp(0, _LARGEST_VARIANCE)
    return torch.where(information > _LEAST_INFORMATION, variances, 0)


@dataclass(frozen=True)
class OwnModel(Statistic):
    """Has each site fit its offsets, which stay there, and score its own model on its test rows.

    It sums the shared model's log loss, and the `sums_by_group` of what the offsets add to that.

    Test rows are usually drawn class by class, so a site's class counts are as unusual among them
    as among its training rows. Offsets that only fit that noise then seem to gain. For each test
    row, that optimism is at most their degrees of freedom divided by the training rows.
    """

    name = "own model"
    items = (OWN_MODEL_LOSSES,)

    risks: TrainingRisks
    #: Each class's τ².
    variances: Tensor
    model: SentModel

    def payload(self) -> Iterable[Tensor]:
        # The model goes to the sites to be scored in any case.
        return tensors_in(self.risks)

    def treats_alike(self, sites: Collection[str]) -> bool:
        return self.model.is_same_for_all

    def layout(self) -> Layout:
        return {
            OWN_MODEL_LOSSES.key("shared"): Entry((), side="test"),
            OWN_MODEL_LOSSES.key("optimism"): Entry((), side="test"),
            OWN_MODEL_LOSSES.key("changes"): Entry((6,), any_scale=True, side="test"),
        }

    def offsets(self, site: Site) -> Recalibration:
        """Return the site's offsets. No test row shapes them."""
        return self._fitted(site)[0]

    def _fitted(self, site: Site) -> tuple[Recalibration, Tensor]:
        """Return the site's offsets, and their effective degrees of freedom."""
        if site.name not in self._fits:
            rows, variances = self.risks.at(site), self.variances.cpu()
            _, information, _ = rows.excess()
            by_class = 1 - 1 / (1 + variances * information)
            freedom = by_class.mean() if rows.target.has_two_classes else by_class.sum()
            self._fits[site.name] = recalibrate(rows, variances), freedom
        return self._fits[site.name]

    @cached_property
    def _fits(self) -> dict[str, tuple[Recalibration, Tensor]]:
        """What the sites in this process have fitted. It is no field, so it is never sent."""
        return {}

    def compute(self, site: Site) -> Tensors:
        if not site.sizes.get("test"):
            return {}
        change, freedom = self._fitted(site)
        tested = _risks_on(site, "test", self.model)
        shared, own = tested.losses(), tested.recalibrated(change).losses()
        patients = None if tested.patients is None else tested.patients.numpy()
        changes = sums_by_group((own - shared).numpy(), patients)
        return {
            OWN_MODEL_LOSSES.key("shared"): shared.sum(),
            OWN_MODEL_LOSSES.key("optimism"): freedom * len(shared) / site.sizes["training"],
            OWN_MODEL_LOSSES.key("changes"): torch.from_numpy(changes),
        }
