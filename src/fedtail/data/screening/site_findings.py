"""Warnings about a site whose numbers, labels or categories do not go with the other sites'.

Each site is compared with the typical site, which holds the middle row when the sites are ordered
by their medians. A site's range in a column runs from its 10th to its 90th percentile. A site needs
10 values in a column to be checked, and 15 for the width of its range to be checked.

- Other units: the site's range is 8 times wider or narrower than the typical site's. Or the ranges
  do not overlap, and one median is at least twice the other.
- Far from the other sites: the gap between the two ranges is more than 1.5 times the wider range.
- Constant: the column has one value at the site, and varies at the typical site.
- Names of its own: the site has two or more classes, or categories in a column, and no other site
  has any of them.

Under secure aggregation, each site compares its own medians with the means over all sites instead.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedtail.config.mends import mend_flag
from fedtail.data.dataset import Array, Column, Dataset
from fedtail.data.names import key
from fedtail.data.preprocessing import Preprocessing
from fedtail.data.screening import column_summaries
from fedtail.data.screening.column_findings import shown
from fedtail.data.screening.column_summaries import FILLED, HIGH, LOW, MEDIAN, VARIES, sample_of
from fedtail.errors import listing

#: Other units are suspected where a site's values are spread this many times more or less widely,
#: or where they do not overlap the others' and the medians are this factor apart.
_SPREAD_FACTOR, _MEDIAN_FACTOR = 8.0, 2.0
#: A site is far from the rest if the gap is this many times the wider of the two spreads.
_FAR = 1.5
#: More values than a percentile needs, before a narrow or wide spread is believed.
_ENOUGH_FOR_SPREAD = 15
_MOST_SITES = 10

CONSTANT, UNITS, APART = "constant", "units", "apart"


def site_differences(
    columns: Sequence[Column], spreads: Mapping[str, Array], ordered_by: int = MEDIAN
) -> dict[tuple[str, str], list[tuple[Column, Array, Array]]]:
    """Return by site and kind of difference each column, its spread, and the typical site's."""
    sites = list(spreads)
    stacked = np.stack(list(spreads.values()))
    found: dict[tuple[str, str], list[tuple[Column, Array, Array]]] = {}
    for index, column in enumerate(columns):
        described = np.flatnonzero(stacked[:, FILLED, index])
        if column.categories is not None or len(described) < 2:
            continue
        summaries = stacked[described, :, index]
        typical = _typical(summaries, ordered_by)
        for site, summary in zip(described, summaries, strict=True):
            kind = _difference(summary, typical, column)
            if kind is not None:
                found.setdefault((sites[site], kind), []).append((column, summary, typical))
    return found


def number_findings(columns: Sequence[Column], spreads: Mapping[str, Array]) -> list[str]:
    """Return a warning for each site and way in which its numbers differ, given each `spread`."""
    found = site_differences(columns, spreads)
    findings = [_number_finding(site, kind, cases) for (site, kind), cases in found.items()]
    if len(findings) > _MOST_SITES:
        others = dict.fromkeys(site for site, _ in list(found)[_MOST_SITES:])
        findings[_MOST_SITES:] = [f"Warning: some columns are also unusual at {listing(others)}."]
    return findings


def against_all_sites(dataset: Dataset, rows: Array, scaling: Preprocessing) -> list[str]:
    """Return a site's warning to itself, where no server can compare it with the others."""
    summaries = column_summaries.spread(sample_of(dataset, rows)[0])
    odd = []
    for index, column in enumerate(dataset.columns):
        summary, mean, scale = summaries[:, index], scaling.mean[index], scaling.scale[index]
        is_scaled = column.categories is None and (mean, scale) != (0, 1)
        if is_scaled and summary[FILLED] >= _ENOUGH_FOR_SPREAD:
            is_narrow = (summary[HIGH] - summary[LOW]) * _SPREAD_FACTOR < scale
            if abs(summary[MEDIAN] - mean) > (0.75 if is_narrow else 2) * scale:
                odd.append(
                    f"{column.name!r} ({shown(summary[MEDIAN], column)}, not {shown(mean, column)})"
                )
    if not odd:
        return []
    return [
        "Warning: this site's medians are far from the means over all sites, perhaps because of "
        f"other units or a code for missing values: {listing(odd, 6)}."
    ]


def _typical(summaries: Array, ordered_by: int) -> Array:
    """Return the summary of the site with the middle row, when a percentile orders the sites."""
    ordered = summaries[np.argsort(summaries[:, ordered_by], kind="stable")]
    running = ordered[:, FILLED].cumsum()
    typical: Array = ordered[np.searchsorted(running, running[-1] / 2)]
    return typical


def _difference(site: Array, typical: Array, column: Column) -> str | None:
    """Return how a site's values differ from the typical site's, if they do."""
    spread, typical_spread = site[HIGH] - site[LOW], typical[HIGH] - typical[LOW]
    if not site[VARIES]:
        # A value that is common elsewhere too may fill a small site by chance.
        is_usual = site[MEDIAN] in (typical[LOW], typical[MEDIAN], typical[HIGH])
        is_rare = not is_usual or typical[LOW] < typical[MEDIAN] < typical[HIGH]
        return (
            CONSTANT if typical[VARIES] and is_rare and site[FILLED] >= _ENOUGH_FOR_SPREAD else None
        )
    if not (spread and typical_spread):
        return None
    gap = max(site[LOW] - typical[HIGH], typical[LOW] - site[HIGH])
    if column.type != "date":
        is_enough = min(site[FILLED], typical[FILLED]) >= _ENOUGH_FOR_SPREAD
        if is_enough and _factor(spread, typical_spread) >= _SPREAD_FACTOR:
            return UNITS
        if gap > 0 and _factor(site[MEDIAN], typical[MEDIAN]) >= _MEDIAN_FACTOR:
            return UNITS
    return APART if gap > _FAR * max(spread, typical_spread) else None


def _factor(one: float, other: float) -> float:
    """Return how many times the smaller of two positive numbers the larger is, or else 1."""
    smaller, larger = sorted((one, other))
    return larger / smaller if smaller > 0 else 1.0


def _number_finding(site: str, kind: str, cases: Sequence[tuple[Column, Array, Array]]) -> str:
    column, summary, _ = cases[0]
    if kind == CONSTANT:
        always = (f"{c.name!r} is always {shown(s[MEDIAN], c, exact=True)}" for c, s, _ in cases)
        flag = mend_flag("missing", column.name, shown(summary[MEDIAN], column, exact=True), site)
        return (
            f"Warning: at {site}, {listing(always, 6)}, unlike elsewhere. If that stands for a "
            f"missing value, add {flag}."
        )
    ranges = listing(
        (f"{c.name!r} (mostly {_range(s, c)}, against {_range(t, c)})" for c, s, t in cases), 6
    )
    if kind == UNITS:
        flag = mend_flag("rescale", column.name, "FACTOR", site)
        return f"Warning: {site} seems to use other units in {ranges}. If so, add {flag}."
    return f"Warning: {site} lies far from the other sites in {ranges}. Check how it is recorded."


def _range(summary: Array, column: Column) -> str:
    return f"{shown(summary[LOW], column)} to {shown(summary[HIGH], column)}"


def name_findings(noun: str, column: str | None, names: Mapping[str, Collection[str]]) -> list[str]:
    """Return a warning if some sites share none of their `names` with any other site.

    The sites come from the largest on. Where no two agree, the largest is taken to be right.
    """
    keys = {site: set(map(key, found)) - {""} for site, found in names.items()}
    keys = {site: found for site, found in keys.items() if found}
    holders = Counter(name for found in keys.values() for name in found)
    alone = [site for site, found in keys.items() if all(holders[name] == 1 for name in found)]
    if len(alone) == len(keys):
        alone = alone[1:]
    alone = [site for site in alone if len(keys[site]) > 1]
    if not alone:
        return []
    reference = next(site for site in keys if site not in alone)

    def some(site: str) -> str:
        return listing((repr(name) for name in names[site] if name), 4)

    text = (
        f"Warning: no other site has any of the {noun} of {listing(alone, 5)}. {alone[0]} has "
        f"{some(alone[0])}, where {reference} has {some(reference)}."
    )
    if column is None:
        return [f"{text} If they mean the same, give them the same names."]
    flag = mend_flag("map", column, "OLD=NEW", alone[0])
    return [f"{text} If they mean the same, add {flag} for each."]
