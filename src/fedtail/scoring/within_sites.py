"""The AUROC within sites, which counts only pairs of a case and a non-case from the same site.

It is the mean of the sites' own AUROCs, weighted by their numbers of pairs, and is in
`summary["within_sites"]`. With `--folds`, both samples of a pair are also from the same fold. A
model that only tells sites apart has a high overall AUROC wherever their prevalences differ, and
0.5 within sites.

- The main finding gives both AUROCs if the overall one is at least 0.05 higher, and is above the
  interval within sites. That interval is widened for the number of classes. The class needs five
  cases.
- The run also warns if less than a third of the overall AUROC's lead over 0.5 remains within sites.
- The run warns that a class cannot be judged if no site has both its cases and its non-cases.

Under secure aggregation, a class's number of pairs could reveal which sites have its cases, if it
has fewer than 20 test cases or all are at one site. Its sites are then weighted by their cases, and
round their AUROCs. The result can differ slightly from that of a run without secure aggregation.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from typing_extensions import TypedDict

from fedtail.data.dataset import Array
from fedtail.data.targets import Target
from fedtail.errors import listing
from fedtail.scoring.intervals import margin_of, patient_numbers
from fedtail.scoring.ranking import UNSEEN_RANK, interval_of, widening_by_folds
from fedtail.scoring.scores import ClassScores

#: The rows of `SitePairs.sums`.
PAIR_FIELDS = 4
#: Under masks, the number of pairs of a class with fewer test cases could show which sites have it.
_FEWEST_CASES_TO_HIDE_AMONG = 20
#: The overall AUROC is clearly the higher one only by this much, and with so many cases.
_LEAST_GAP, _LEAST_CASES = 0.05, 5
#: Sites explain most of an AUROC if under this share of its lead over 0.5 is left within them. At a
#: half, chance alone often puts a model with real skill on that side.
_SHARE_LEFT = 1 / 3

Explained = Literal["none", "some", "most", "unknown"]


class WithinSites(TypedDict):
    """One class's AUROC within sites. It is None if no site has both cases and non-cases."""

    auroc: float | None
    interval: list[float] | None
    #: How much of the overall AUROC's lead over guessing clearly comes from telling sites apart.
    explained_by_sites: Explained


def concordant_pairs(is_case: Array, risks: Array) -> Array:
    """Return for each row in how many of its pairs the case ranks higher. Ties count half."""

    def below(ranked: Array, others: Array) -> Array:
        rising = np.sort(others)
        lower, up_to = (np.searchsorted(rising, ranked, side) for side in ("left", "right"))
        return (lower + up_to) / 2

    concordant = np.empty(len(risks))
    concordant[is_case] = below(risks[is_case], risks[~is_case])
    concordant[~is_case] = is_case.sum() - below(risks[~is_case], risks[is_case])
    return concordant


def classes_with_pairs(target: Target, labels: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each class that has pairs, the rows where it is known, and which are its cases."""
    membership, is_known = target.membership(labels), target.is_known(labels)
    for label in np.flatnonzero(membership.any(axis=0)):
        rows = np.flatnonzero(is_known[:, label])
        is_case = membership[rows, label].astype(bool)
        if not is_case.all():
            yield int(label), rows, is_case


@dataclass(frozen=True)
class SitePairs:
    """A request for the sums behind the AUROC within sites."""

    #: Under masks: the `Target.tally` of the scored rows at all sites, and the number of sites.
    tally: tuple[int, ...] | None = None
    sites: int = 1

    def sums(self, target: Target, labels: Array, risks: Array, groups: Array | None) -> Array:
        """Return one site's sums as (field, class).

        The fields are its pairs, the concordant ones, their variance, and the patients among its
        cases or its non-cases, whichever are fewer.
        """
        sums = np.zeros((PAIR_FIELDS, len(target)))
        patients = patient_numbers(groups, len(labels))
        for label, rows, is_case in classes_with_pairs(target, labels):
            sums[:, label] = _class_sums(is_case, risks[rows, label], patients[rows])
        if self.tally is None:
            return sums
        tallies = target.tally(labels), np.array(self.tally)
        own, overall = (np.stack([target.cases(each), target.others(each)]) for each in tallies)
        return _hiding_the_site(sums, own, overall, self.sites)


def _class_sums(is_case: Array, risks: Array, patients: Array) -> list[float]:
    cases, others = is_case.sum(), (~is_case).sum()
    concordant = concordant_pairs(is_case, risks)
    area = concordant[is_case].sum() / (cases * others)
    deviations = concordant - area * np.where(is_case, others, cases)
    variance = np.square(np.bincount(patients, deviations)).sum()
    rows_by_patient = [np.bincount(patients[is_case]), np.bincount(patients[~is_case])]
    # DeLong's variance misses one patient's worth of spread on each side, which at a site with one
    # case is all of it. Half of area × (1 − area) is right for a model that guesses.
    for rows, partners in zip(rows_by_patient, (others, cases), strict=True):
        usual_rows = rows @ rows / rows.sum()
        variance += area * (1 - area) / 2 * (usual_rows * partners) ** 2
    fewer_patients = int(min(map(np.count_nonzero, rows_by_patient)))
    return [cases * others, concordant[is_case].sum(), variance, fewer_patients]


def _hiding_the_site(sums: Array, own: Array, overall: Array, sites: int) -> Array:
    """Return a site's sums in a form whose masked total does not tell which sites have a class.

    `own` and `overall` count cases and non-cases, as (2, class). Where the rarer of those are few
    or all at one site, their number of pairs would give the size of their sites. So each counts as
    if its site were of average size, and the AUROC is rounded, since its denominator has the size.
    """
    rarer = overall.argmin(axis=0)
    own_rare, all_rare = rarer.choose(own), overall.min(axis=0)
    are_few = all_rare < _FEWEST_CASES_TO_HIDE_AMONG
    pairs, concordant, variance, patients = sums
    area, area_variance = concordant / pairs.clip(1), variance / pairs.clip(1) ** 2
    area = np.where(are_few, area.round(2), area.round(3))
    area_variance = np.where(are_few, area_variance.round(4), area_variance)
    stated_pairs = (pairs > 0) * own_rare * overall.max(axis=0) / sites
    hidden = [stated_pairs, area * stated_pairs, area_variance * stated_pairs**2, patients]
    return np.where(are_few | (own_rare == all_rare), np.stack(hidden), sums)


def within_sites(
    sums: Array, per_class: Mapping[str, ClassScores], multi_label: bool, out_of_fold: bool
) -> dict[str, WithinSites]:
    """Return the AUROC within sites of each class that has an overall one."""
    scored = [name for name, scores in per_class.items() if scores.get("auroc") is not None]
    # Of two classes, each has the other's AUROC.
    comparisons = 1 if len(per_class) == 2 and not multi_label else len(scored)
    by_class = dict(zip(per_class, sums.T, strict=True))
    return {
        name: _of_class(by_class[name], per_class[name], comparisons, out_of_fold)
        for name in scored
    }


def _of_class(
    sums: Array, overall: ClassScores, comparisons: int, out_of_fold: bool
) -> WithinSites:
    pairs, concordant, variance, cases = sums[0], sums[1], sums[2], round(sums[3])
    if not cases:
        return {"auroc": None, "interval": None, "explained_by_sites": "unknown"}
    area = float(np.clip(concordant / pairs, 0, 1))

    def interval(widening: float) -> list[float]:
        return interval_of(area, variance / pairs**2, cases, widening, UNSEEN_RANK)

    widening = widening_by_folds(area, interval(1.0)[0]) if out_of_fold else 1.0
    explained: Explained = "none"
    if cases >= _LEAST_CASES:
        # The upper bounds of all classes hold together, by Bonferroni's correction.
        for_all_classes = (margin_of(1.0, cases, comparisons) / margin_of(1.0, cases)) ** 2
        explained = _explained(area, interval(widening * for_all_classes)[1], overall)
    return {"auroc": area, "interval": interval(widening), "explained_by_sites": explained}


def _explained(within: float, at_most: float, scores: ClassScores) -> Explained:
    """Return how much of an overall AUROC comes from telling sites apart, beyond chance.

    The two AUROCs err together, so their difference varies less than the one within sites does.
    """
    overall, at_least = scores["auroc"] or 0.0, scores["intervals"]["auroc"][0]
    if at_least <= 0.5 or overall <= at_most or overall - within < _LEAST_GAP:
        return "none"
    return "most" if within - 0.5 < _SHARE_LEFT * (overall - 0.5) else "some"


def warnings_of_sites(
    found: Mapping[str, WithinSites], per_class: Mapping[str, ClassScores], multi_label: bool
) -> list[str]:
    """Return warnings of classes whose AUROC is, or may be, mostly that of telling sites apart."""
    warnings = []
    mostly = both_aurocs(found, per_class, multi_label, "most")
    if mostly:
        warnings.append(
            f"The score comes mostly from telling sites apart: the AUROC of {mostly}. Sites differ "
            "in prevalence, and the inputs show which site a row is from. Judge the model within "
            "sites, and look for inputs such as a scanner or a local way of coding."
        )
    unknown = _classes_with(found, per_class, multi_label, "unknown")
    if unknown:
        warnings.append(
            f"No site has both cases and non-cases of {listing(unknown, 5)} among the scored rows, "
            "so the AUROC may come only from telling sites apart."
        )
    return warnings


def both_aurocs(
    found: Mapping[str, WithinSites],
    per_class: Mapping[str, ClassScores],
    multi_label: bool,
    explained: Explained,
) -> str:
    """Return in words the widest gap among the classes that are so `explained`, or "" for none."""
    areas = {
        name: (per_class[name]["auroc"] or 0.0, found[name]["auroc"] or 0.0)
        for name in _classes_with(found, per_class, multi_label, explained)
    }
    if not areas:
        return ""
    widest, *others = sorted(areas, key=lambda name: areas[name][1] - areas[name][0])
    overall, within = areas[widest]
    text = f"{widest} is {overall:.2f} overall, but {within:.2f} within sites"
    return f"{text} (likewise for {listing(others, 4)})" if others else text


def _classes_with(
    found: Mapping[str, WithinSites],
    per_class: Mapping[str, ClassScores],
    multi_label: bool,
    explained: Explained,
) -> list[str]:
    """Return the classes that are so `explained`. Of two classes, the rarer stands for both."""
    names = list(found)
    if len(per_class) == 2 and not multi_label:
        names = sorted(names, key=lambda name: per_class[name]["support"])[:1]
    return [name for name in names if found[name]["explained_by_sites"] == explained]
