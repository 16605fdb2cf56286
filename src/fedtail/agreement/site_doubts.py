"""How many sites find their values unlike all sites', which masks hide from the server."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtail.agreement.counts import SetUpStatistic
from fedtail.data.dataset import Array, Dataset
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.screening.channel_findings import scale_against_all_sites
from fedtail.data.screening.site_findings import against_all_sites
from fedtail.events import Notice
from fedtail.sums.federation import Federation
from fedtail.sums.site import Site
from fedtail.sums.statistic import Entry, Item, Layout, Tensors
from fedtail.sums.total import Total

SITE_DOUBTS = Item(
    "warnings",
    "whether its values seem to be in other units than all sites' are",
    "a 0 or 1",
    optional=True,
    whole_classes=True,
)
_OF_TABLES = (
    "some columns' medians are far from the means over all sites, perhaps because of other units "
    "or a code for missing values"
)
_OF_CHANNELS = (
    "values vary far less than all sites' do, perhaps because of other units or another bit depth"
)


def own_doubts(dataset: Dataset, rows: Array, scaling: Preprocessing) -> list[str]:
    """Return a site's warning to itself, if its training rows do not suit the agreed scaling."""
    if dataset.kind != "table":
        return scale_against_all_sites(dataset, rows, scaling)
    if not dataset.form.own_columns:
        return []
    return against_all_sites(dataset.without_features(), rows, scaling)


@dataclass(frozen=True)
class SiteDoubts(SetUpStatistic):
    """The number of sites that have `own_doubts` under this mean and scale."""

    name = "site doubts"
    items = (SITE_DOUBTS,)

    mean: Tensor
    scale: Tensor

    def layout(self) -> Layout:
        return {SITE_DOUBTS.name: Entry((), torch.int64)}

    def compute(self, site: Site) -> Tensors:
        dataset = site.raw.dataset
        mean, scale = tuple(self.mean.tolist()), tuple(self.scale.tolist())
        form = dataset.form
        scaling = Preprocessing(kind=form.kind, raw_shape=form.shape, mean=mean, scale=scale)
        doubts = own_doubts(dataset, site.raw.rows(site.name), scaling)
        return {SITE_DOUBTS.name: torch.tensor(int(bool(doubts)))}


def ask_after_scaling(
    federation: Federation,
    sites: Sequence[str],
    scaling: Preprocessing,
    more: Sequence[SetUpStatistic] = (),
) -> tuple[list[Notice], list[Total]]:
    """Return a warning if some sites doubt their units, and the totals of `more` statistics.

    Only a masked run asks for doubts. All of it takes one exchange, or none if nothing is asked.
    """
    if federation.masks is None or not federation.allows(SITE_DOUBTS):
        return [], federation.totals(more, sites) if more else []
    mean, scale = torch.tensor([scaling.mean, scaling.scale], dtype=torch.float64)
    doubts, *totals = federation.totals([SiteDoubts(mean, scale), *more], sites)
    count = int(doubts.sums[SITE_DOUBTS.name])
    if not count:
        return [], totals
    kind = _OF_TABLES if scaling.kind == "table" else _OF_CHANNELS
    text = (
        f"Warning: at {count} of the {len(sites)} sites, {kind}. Secure aggregation hides which "
        "sites these are. A real site's own log has the details."
    )
    return [Notice(text)], totals
