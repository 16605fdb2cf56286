"""What leaving each site out has shown: at each site, pooled, and for a new site."""

import math

from fedtail.analysis.run_facts import has_two_classes, rarest_classes
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    Table,
    amount,
    bracketed,
    bracketed_if_known,
    number,
    span,
)
from fedtail.scoring.across_sites import (
    FEWEST_TO_POOL,
    SITE_MEASURES,
    PooledScores,
    SiteMeasure,
    SiteScores,
)
from fedtail.store.summary import Summary

_TITLES: dict[SiteMeasure, str] = {
    "auroc": "AUROC",
    "observed_over_expected": "O/E",
    "slope": "Slope",
}
_DECIMALS = {"auroc": 3, "observed_over_expected": 2, "slope": 2}
#: A prediction interval of O/E that reaches beyond this factor says nothing.
_WIDEST_RATIO = 100
#: The headline names a site whose whole interval of O/E is at least this factor from 1.
_CLEARLY_WRONG = 1.25
#: With fewer sites, the t quantile alone makes a prediction interval wide.
_FEW_SITES = 6
_MEANINGS = (
    "O/E is observed over expected cases, so above 1 the risks are too low. A calibration slope "
    "below 1 means that they are too extreme."
)
_POOLING = (
    "Pooled is the random-effects mean of the held-out sites, with its 95% interval. “At a new "
    "site” is the 95% prediction interval for another site like these, and needs three sites. τ² "
    "is the variance between sites of logit AUROC, ln O/E or the slope. The pooled AUROC and slope "
    f"leave out sites with under {FEWEST_TO_POOL} cases."
)
_BY_SITE = (
    "Each site was scored by a model that was fitted without it. Brackets give 95% intervals. A "
    "slope needs cases whose risks overlap with others'. A site of under five rows has no figures, "
    "and nor has one whose outcome no other site has."
)


def judged_classes(summary: Summary) -> list[str]:
    """Return the rarer of two classes, or else the rarest that fit, from the commonest on."""
    return rarest_classes(summary["partition"], MANY_CLASSES)


def pooled_table(summary: Summary) -> Table:
    """Return the pooled figures and prediction intervals. Most runs have no rows in it."""
    rows = []
    for name, by_measure in _pooled_by_class(summary).items():
        for measure in SITE_MEASURES:
            if measure in by_measure:
                cells = _pooled_cells(measure, by_measure[measure])
                rows.append([name, _TITLES[measure], *cells])
    header = ["Outcome", "Measure", "Sites", "Pooled", "At a new site", "τ²"]
    title = "What a new site can expect"
    return Table("across-sites", title, header, rows, [_MEANINGS, _POOLING], names=2)


def held_out_site_table(summary: Summary, name: str) -> Table:
    """Return each site's figures for one class."""
    rows = []
    for site, by_class in summary["sites"].items():
        scores = by_class[name]
        expected = NOTHING if scores["expected"] is None else number(scores["expected"], 1)
        intercept = NOTHING if scores["intercept"] is None else number(scores["intercept"], 2)
        counts = [amount(scores["samples"]), amount(scores["cases"]), expected]
        figures = [_site_cell(scores, measure) for measure in SITE_MEASURES]
        rows.append([site, *counts, *figures, intercept])
    header = ["Site", "Rows", "Cases", "Expected", *_TITLES.values(), "Intercept"]
    key = class_key("held-out-sites", summary, name)
    return Table(key, f"Each site, held out: {name}", header, rows, [_BY_SITE])


def class_key(stem: str, summary: Summary, name: str) -> str:
    """Return the stem of one class's exported file. Its number keeps like names apart."""
    if has_two_classes(summary["partition"]):
        return stem
    return f"{stem}-{summary['classes'].index(name) + 1}-{name}"


def new_site_finding(summary: Summary) -> str:
    """Return what a new site can expect, and where the risks were most wrong. Most runs give ""."""
    if "across_sites" not in summary:
        return ""
    return f"{_expectation(summary)} {_worst_site(summary)}".rstrip()


def _pooled_by_class(summary: Summary) -> dict[str, dict[str, PooledScores]]:
    across = summary.get("across_sites", {})
    return {name: across[name] for name in judged_classes(summary) if across.get(name)}


def _pooled_cells(measure: SiteMeasure, pooled: PooledScores) -> list[str]:
    decimals, ends = _DECIMALS[measure], pooled["prediction_interval"]
    low, high = pooled["interval"]
    mean = bracketed(pooled["estimate"], low, high, decimals)
    if _says_nothing(measure, pooled["interval"]):
        mean = number(pooled["estimate"], decimals)
    at_a_new_site = NOTHING
    if ends is not None and not _says_nothing(measure, ends):
        at_a_new_site = span(ends[0], ends[1])
    return [amount(pooled["sites"]), mean, at_a_new_site, number(pooled["tau_squared"], 3)]


def _says_nothing(measure: SiteMeasure, interval: list[float]) -> bool:
    return measure == "observed_over_expected" and interval[1] > _WIDEST_RATIO


def _site_cell(scores: SiteScores, measure: SiteMeasure) -> str:
    interval = scores["intervals"].get(measure)
    return bracketed_if_known(scores[measure], interval, _DECIMALS[measure])


def _expectation(summary: Summary) -> str:
    """Return the AUROC and the calibration that a new site can expect, in a sentence each."""
    sites = len(summary["sites"])
    areas, ratios = _predicted(summary, "auroc"), _predicted(summary, "observed_over_expected")
    is_one_outcome = has_two_classes(summary["partition"])
    if not areas and not ratios:
        return (
            f"Each of {sites} sites was left out in turn, which is too few sites or cases to say "
            "what a new site can expect."
        )
    sentences = [f"Each of {sites} sites was left out in turn."]
    if areas and is_one_outcome:
        ((name, pooled),) = areas.items()
        interval = _prediction(pooled, "to")
        sentences.append(_observed_areas(summary, name))
        sentences.append(f"A new site can expect an AUROC of {interval} (95% prediction interval).")
        if pooled["sites"] < _FEW_SITES:
            sentences.append(
                f"That interval is wide partly because it rests on {pooled['sites']} sites."
            )
    elif areas:
        means = [pooled["estimate"] for pooled in areas.values()]
        sentences.append(
            f"The mean AUROC at a held-out site is {span(min(means), max(means))}, depending on "
            "the outcome."
        )
    if ratios:
        name = max(ratios, key=lambda name: ratios[name]["tau_squared"])
        if not is_one_outcome:
            sentences.append(f"Calibration varies most between sites for “{name}”.")
        sentences.append(
            f"A new site can expect between {_prediction(ratios[name], 'and')} times as many cases "
            f"of “{name}” as the model predicts (95% prediction interval)."
        )
    return " ".join(sentences)


def _observed_areas(summary: Summary, name: str) -> str:
    """Return a sentence on the lowest and the highest AUROC of a class at a held-out site."""
    by_site = [by_class[name]["auroc"] for by_class in summary["sites"].values()]
    areas = [area for area in by_site if area is not None]
    return f"Their AUROCs were {min(areas):.2f} to {max(areas):.2f}."


def _predicted(summary: Summary, measure: SiteMeasure) -> dict[str, PooledScores]:
    """Return one measure's pooled figures, for the classes that have a prediction interval."""
    found = {}
    for name, by_measure in _pooled_by_class(summary).items():
        ends = by_measure[measure]["prediction_interval"] if measure in by_measure else None
        if ends is not None and not _says_nothing(measure, ends):
            found[name] = by_measure[measure]
    return found


def _prediction(pooled: PooledScores, link: str) -> str:
    return f" {link} ".join(f"{end:.2f}" for end in pooled["prediction_interval"] or ())


def _worst_site(summary: Summary) -> str:
    """Return a sentence on the site and class whose O/E is most surely far from 1, if any is."""
    worst, text = _CLEARLY_WRONG, ""
    for site, by_class in summary["sites"].items():
        for name in judged_classes(summary):
            scores = by_class[name]
            low, high = scores["intervals"].get("observed_over_expected", (0.0, math.inf))
            if max(low, 1 / high) > worst:
                worst = max(low, 1 / high)
                text = (
                    f"The risks were most clearly wrong at {site}, which had {scores['cases']:,} "
                    f"cases of “{name}” where {scores['expected']:,.1f} were predicted."
                )
    return text
