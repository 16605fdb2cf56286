"""A logistic regression's odds ratios and its equation, and how `direct` compares with it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from fedtail.analysis.run_facts import is_regression, rarest_classes
from fedtail.errors import listing
from fedtail.methods.registry import DEFAULT_WITHOUT_ROUNDS
from fedtail.report.tables.paired_tables import paired_finding, paired_table
from fedtail.report.tables.table import NOTHING, NumberCell, Rounded, Table, bracketed, count
from fedtail.scoring.coefficients import INTERCEPT, Coefficient, OddsRatio, Regression
from fedtail.store.run_folder import COEFFICIENTS
from fedtail.store.summary import Summary

#: A table has a column for at most so many classes. Further classes get further tables.
_CLASSES_ACROSS = 3
#: The comparison has rows for at most so many classes, which are the rarest.
_COMPARED_CLASSES = 10
#: Odds ratios beyond this and its inverse are written with an exponent.
_LARGE_RATIO = 1e4
_MOST_BRIEF_ROWS = 50
_MODELS = (DEFAULT_WITHOUT_ROUNDS, "logistic regression")
NOT_THE_MODEL = "The odds ratios are the comparator's, and do not give the saved model's risks."
_ERRORS = {
    "rows": "Standard errors take the rows to be independent.",
    "patients": "Standard errors are sandwich estimates, which allow for a patient's several rows.",
    "patients at each site": (
        "Standard errors are sandwich estimates, by patient and site. Some patients are at several "
        "sites, so they are too small."
    ),
    "bundles": (
        "Some patients are at several sites, so standard errors are sandwich estimates over random "
        "bundles of about ten patients or more."
    ),
}


def regression_items(summary: Summary) -> list[str | Table]:
    """Return any comparison with a logistic regression, and that regression's odds ratios."""
    skipped = summary.get("comparator", {}).get("skipped", "")
    return [skipped, *comparator_tables(summary), *odds_ratio_tables(summary)]


def brief_tables(summary: Summary) -> list[Table]:
    """Return what the terminal shows: the comparison, or else odds ratios that fit on a screen."""
    odds_ratios = odds_ratio_tables(summary)
    are_few = sum(len(table.rows) for table in odds_ratios) <= _MOST_BRIEF_ROWS
    return comparator_tables(summary) or (odds_ratios if are_few else [])


def comparator_tables(summary: Summary) -> list[Table]:
    """Return the table of `direct` against logistic regression, if the run has one."""
    differences = summary.get("comparator", {}).get("differences")
    if differences is None:
        return []
    classes = rarest_classes(summary["partition"], _COMPARED_CLASSES)
    table = paired_table(differences, _MODELS, classes)
    notes = [paired_finding(differences, _MODELS), *table.notes]
    title = "Against logistic regression on the same folds"
    return [replace(table, key="comparator", title=title, notes=notes)]


def odds_ratio_tables(summary: Summary) -> list[Table]:
    """Return the odds ratios of the run's regression, if it has one."""
    if "regression" not in summary:
        return []
    regression = summary["regression"]
    title = "Odds ratios"
    if "comparator" in summary:
        title += " of the comparator (logistic regression)"
    if len(regression["coefficients"]) == 1:
        title += f" for {next(iter(regression['coefficients']))}"
    elif regression["reference_class"] is not None:
        title += f", by class against {regression['reference_class']}"
    meaning = (
        "An odds ratio is for one unit of a number, for yes against no, or for a category against "
        "its reference, with the other inputs held fixed. Brackets give 95% Wald intervals. "
        f"{COEFFICIENTS} also has the intercepts and the standard errors."
    )
    notes = [meaning, " ".join(regression_sentences(regression))]
    if "comparator" in summary:
        notes.insert(0, NOT_THE_MODEL)
    tables = _by_class(regression, "odds-ratios", title, _odds_ratio, notes)
    return [replace(table, rows=table.rows[1:]) for table in tables]


def equation_tables(summary: Summary) -> list[Table]:
    """Return all that is needed to compute the model's risks, if the model is a regression."""
    if not is_regression(summary):
        return []
    regression = summary["regression"]
    risk = "Each label's risk is 1 / (1 + exp(−z))."
    if regression["reference_class"] is not None:
        risk = (
            f"The reference class, {regression['reference_class']}, has z = 0. A class's risk is "
            "its exp(z), divided by the sum of exp(z) over all classes."
        )
    fills = ", ".join(f"{column} {value:.10g}" for column, value in regression["fills"].items())
    notes = [
        f"A class's z is its intercept plus each coefficient times its input. {risk}",
        "After any corrections of the run, a number enters as it is, a date as days since 1970, "
        "and yes as 1. “COLUMN = CATEGORY” is 1 for that category, and “COLUMN missing” is 1 for "
        "an empty cell. Otherwise they are 0, so a category that is not listed is the reference.",
    ]
    if fills:
        notes.append(f"An empty cell of a number counts as: {fills}.")
    return _by_class(regression, "equation", "Coefficients", _exact, notes)


def regression_sentences(regression: Regression) -> list[str]:
    """Return how a regression was fitted, and what its coefficients are measured against."""
    fitted = f"The regression was fitted to {count(regression['rows'], 'row')}"
    sentences = [f"{fitted} {_penalty(regression)}.", _ERRORS[regression["independent"]]]
    if regression["reference_class"] is not None:
        sentences.append(f"The reference class is {regression['reference_class']}.")
    references = [f"{c} = {name}" for c, name in regression["reference_categories"].items() if name]
    if references:
        sentences.append(f"The reference categories are {', '.join(references)}.")
    if any(one["input"].endswith(" missing") for one in _all_coefficients(regression)):
        sentences.append(
            "An empty cell is filled with its column's mean, or with no, and has a term of its own."
        )
    if regression["constant"]:
        constant = listing(regression["constant"], 30)
        sentences.append(f"Left out, since under five patients differ from the rest: {constant}.")
    if regression["aliased"]:
        aliased = listing(regression["aliased"], 30)
        sentences.append(f"Left out, since earlier inputs determine them: {aliased}.")
        sentences += _widened_references(regression)
    if not all("margin" in one for one in _all_coefficients(regression)):
        sentences.append("Inputs that separate the classes have no finite odds ratio.")
    return sentences


def _widened_references(regression: Regression) -> Iterator[str]:
    """Yield a sentence for each column whose reference is joined by an aliased category."""
    for column, reference in regression["reference_categories"].items():
        joined = [
            term
            for term in regression["aliased"]
            if term.startswith(f"{column} = ") or term == f"{column} missing"
        ]
        if joined:
            yield (
                f"With no term for {listing(joined, 30)}, the odds ratios of {column} are against "
                f"that and {column} = {reference} together, and the earlier inputs carry the "
                "difference between those."
            )


def _penalty(regression: Regression) -> str:
    if regression["penalty"] == "none":
        return "by maximum likelihood"
    if regression["penalty"] == "firth":
        return "with Firth's penalty"
    weights = listing(f"{weight:g}" for weight in sorted(set(regression["ridge"].values())))
    return f"with a ridge penalty (λ = {weights}), which shrinks the odds ratios towards 1"


def _all_coefficients(regression: Regression) -> Iterator[Coefficient]:
    for coefficients in regression["coefficients"].values():
        yield from coefficients


def _by_class(
    regression: Regression,
    key: str,
    title: str,
    cell: Callable[[Coefficient], str],
    notes: list[str],
) -> list[Table]:
    """Return tables with a row for each input, and a column for each class. The last has notes."""
    cells = {
        name: {one["input"]: cell(one) for one in coefficients}
        for name, coefficients in regression["coefficients"].items()
    }
    inputs = dict.fromkeys([INTERCEPT, *(one["input"] for one in _all_coefficients(regression))])
    tables = []
    across = 2 if len(cells) == _CLASSES_ACROSS + 1 else _CLASSES_ACROSS
    for number, start in enumerate(range(0, len(cells), across), start=1):
        classes = list(cells)[start : start + across]
        rows = [[term, *(cells[name].get(term, NOTHING) for name in classes)] for term in inputs]
        table = Table(key, title, ["Input", *classes], rows)
        if number > 1:
            table = replace(table, key=f"{key}-{number}", title=f"{title}, part {number}")
        tables.append(table)
    return [*tables[:-1], *(replace(last, notes=notes) for last in tables[-1:])]


def _odds_ratio(coefficient: Coefficient) -> NumberCell:
    """Return an odds ratio, with the decimals that show its interval's ends and its width."""
    if "margin" not in coefficient:
        return NOTHING
    ratio = OddsRatio.of(coefficient)
    if ratio.low < 1 / _LARGE_RATIO or ratio.high > _LARGE_RATIO:
        value, low, high = (Rounded(figure, 10) for figure in ratio)
        text = "{:.3g} [{:.2g} to {:.2g}]".format(*ratio)
        return NumberCell(text, value, low=low, high=high)
    finest = max(min(ratio.low, ratio.high - ratio.low), 1e-9)
    return bracketed(*ratio, decimals=max(2, 1 - math.floor(math.log10(finest))))


def _exact(coefficient: Coefficient) -> str:
    return f"{coefficient['estimate']:.10g}"
