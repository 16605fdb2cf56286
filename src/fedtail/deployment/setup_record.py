"""What a deployment's server knows of its sites' data.

Without secure aggregation, sites do not send their class counts or the table of patients unless the
method needs class counts. The report then estimates the class counts from the held-out ones. With
`--folds`, every item is sent once for each fold.
"""

from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from fedtail.agreement.patients import Patients
from fedtail.data.dataset import Form
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.split.census import ALL_SITES, Census, Known, shared_out
from fedtail.data.subgroups import Subgrouping
from fedtail.sums.schema import Schema
from fedtail.sums.statistic import SideSizes


class SetupRecord(BaseModel, frozen=True):
    """What the sites told. The server keeps it, so that it can resume without asking again."""

    run: str
    form: Form
    preprocessing: Preprocessing
    classes: tuple[str, ...]
    #: Each site's tally of training samples, and held-out samples by site and split.
    counts: dict[str, list[int]]
    held: dict[str, dict[str, int]]
    #: The tally of all samples, and of the test ones.
    totals: list[int]
    tested: list[int]
    notices: list[str]
    #: The optional items that every site allows.
    allowed: tuple[str, ...] = ()
    subgroups: tuple[Subgrouping, ...] = ()
    #: Where `counts` and `held` have only `ALL_SITES`: each site's training samples, if known.
    sizes: dict[str, int | None] | None = None
    #: As in `Terms` and `JobTerms`.
    left_out: tuple[str, ...] = ()
    grouped: bool = False
    groups_only_in_test: bool = False
    #: Whether some site has a minimum count, which rules out folds.
    has_minimum: bool = False
    #: The items that the sites sent for all this, with their meanings.
    sent: dict[str, str] = {}
    patients: Patients | None = None

    @property
    def sites(self) -> list[str]:
        return list(self.sizes or self.counts)

    def sizes_by_side(self, schema: Schema) -> dict[str, SideSizes]:
        """Return each site's samples by side. Under masks, each is given all held-out ones."""
        held = self.held
        if ALL_SITES in held and self.sizes:
            held = dict.fromkeys(self.sizes, held[ALL_SITES])
        sizes: dict[str, SideSizes] = {n: {"training": schema.sizes[n]} for n in schema.order}
        for name, by_side in held.items():
            sizes[name] = {**sizes.get(name, {}), **by_side}
        return {name: by_side for name, by_side in sizes.items() if by_side}

    def census(self) -> Census:
        """Return the sites' training counts."""
        validation = sum(sizes.get("validation", 0) for sizes in self.held.values())
        tested = np.array(self.tested)
        counts = np.array(list(self.counts.values()))
        census = Census(
            self.classes,
            self.sites,
            counts,
            "natural",
            validation,
            tested,
            multi_label=self.form.multi_label,
        )
        if self.sizes is None or self.counts.keys() == self.sizes.keys():
            return census
        sizes = [size or 1 for size in self.sizes.values()]
        known: Known = "nothing" if None in self.sizes.values() else "sizes"
        return replace(census, tallies=shared_out(sizes, census.tally), known=known)
