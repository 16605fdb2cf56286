"""Warnings about the channels of signals and images: outliers, and sites on another scale.

A signal's channels are checked and scaled as a table's columns are. Values beyond a wide gap, such
as WFDB's -32768, get a warning, are left out of the scaling, and are compressed. A channel's usual
range reaches its own width beyond the 0.1th and 99.9th percentiles, so peaks are kept. Constant
signals and blank images are counted in a warning.

Sites' images are compared by their mean brightness, unless the images go through a frozen backbone
or are joined to a table.
"""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from fedtail.data.dataset import Array, Column, Dataset
from fedtail.data.preprocessing import Preprocessing, moments_of
from fedtail.data.screening.channels import checked_columns
from fedtail.data.screening.column_summaries import HIGH
from fedtail.data.screening.site_findings import APART, CONSTANT, UNITS, site_differences
from fedtail.data.screening.usual_values import UsualValues
from fedtail.errors import listing

#: A site's values are narrow if all sites' values deviate this many times as much.
_NARROW_FACTOR = 8
_MOST_SITES = 5
_SITE_WARNINGS = {
    CONSTANT: "Warning: at {sites}, the values never change in {channels}, unlike elsewhere.",
    UNITS: (
        "Warning: the values at {sites} seem to be on another scale than elsewhere, in {channels}. "
        "Convert all sites' files to the same units or bit depth."
    ),
    APART: (
        "Warning: the values at {sites} lie far from the other sites', in {channels}. Check how "
        "they are recorded."
    ),
}


def channel_findings(
    channels: Sequence[Column],
    spreads: Mapping[str, Array],
    usual: Sequence[UsualValues | None] | None,
) -> list[str]:
    """Return what seems wrong, given any sites' `spread` and any channels' usual values."""
    findings = []
    if spreads:
        findings += _site_findings(channels, spreads)
    if usual is not None:
        findings += _stray_findings(channels, usual)
    return findings


def _site_findings(channels: Sequence[Column], spreads: Mapping[str, Array]) -> list[str]:
    """Return a warning for each way in which some sites differ from the others."""
    # A signal's median is about 0 in any units, so it cannot tell which site is the typical one.
    differences = site_differences(channels, spreads, ordered_by=HIGH)
    findings = []
    for kind, warning in _SITE_WARNINGS.items():
        sites = [site for site, found in differences if found == kind]
        odd = {case[0].name for site in sites for case in differences[site, kind]}
        names = [channel.name for channel in channels if channel.name in odd]
        if sites:
            findings.append(
                warning.format(sites=listing(sites, _MOST_SITES), channels=listing(names, 6))
            )
    return findings


def _stray_findings(channels: Sequence[Column], usual: Sequence[UsualValues | None]) -> list[str]:
    """Return a warning of values beyond a wide gap. It names only the well-known marks."""
    places = []
    for channel, values in zip(channels, usual, strict=True):
        if values is None:
            continue
        for strays in (values.below, values.above):
            mark = strays.mark(0) if len(strays) == 1 else None
            count = int(strays.counts.sum())
            steps = "1 step" if count == 1 else f"{count:,} steps"
            if mark is not None:
                places.append(f"{channel.name} ({mark:.10g} in {steps})")
            elif count:
                places.append(f"{channel.name} ({steps})")
    if not places:
        return []
    return [
        f"Warning: some values lie far from all the others, in {listing(places, 6)}. They are left "
        "out of the scaling. If they mark missing measurements, replace them with NaN."
    ]


def scale_against_all_sites(dataset: Dataset, rows: Array, scaling: Preprocessing) -> list[str]:
    """Return a site's warning to itself, where no server can compare it with the others."""
    site_moments = moments_of(dataset, rows)
    deviations = np.sqrt(site_moments.scatter / np.maximum(site_moments.count, 1))
    is_narrow = (deviations > 0) & (_NARROW_FACTOR * deviations < np.array(scaling.scale))
    channels = checked_columns(dataset.form)
    names = [channel.name for channel in compress(channels, is_narrow)]
    if not names:
        return []
    return [
        f"Warning: this site's values vary far less than all sites' do, in {listing(names, 6)}. "
        "Some site may use other units or another bit depth."
    ]
