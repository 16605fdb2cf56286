"""The tables of a run's patients: the flow of rows, their characteristics, and the sample size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta

from fedtail.agreement.patient_table import (
    Characteristic,
    Count,
    Division,
    PatientTable,
    decimals_for,
)
from fedtail.agreement.patients import MOST_SITES, Patients
from fedtail.analysis.run_facts import sample_noun
from fedtail.config.options import option_in
from fedtail.data.left_out import Reason
from fedtail.data.limits import FEWEST_PATIENTS
from fedtail.data.split.row_flow import RowFlow
from fedtail.report.tables.table import (
    MANY_CLASSES,
    NOTHING,
    NumberCell,
    Rounded,
    Table,
    amount,
    count,
    percent,
)
from fedtail.scoring import sample_size
from fedtail.scoring.sample_size import SampleSize
from fedtail.store.summary import Summary

#: Which rows are left out for each reason, in words that follow "rows".
REASONS: Mapping[str, str] = {
    Reason.NO_LABEL: "with no outcome",
    Reason.SEVERAL_CLASSES: "with several classes",
    Reason.NO_CLIENT: "with no site",
    Reason.NO_GROUP: "with no patient or group id",
    Reason.UNDECLARED_CLASS: "of a class that the schema lacks",
    Reason.NOT_IN_SPLIT_FILE: "that the split file does not use",
    Reason.OWN_TEST_SET: "of the data's own test set, which was set aside",
    Reason.SHARED_WITH_HELD_OUT: "that copy a held-out row or share a patient with one",
    Reason.AT_SERVER: "that were set aside for the server",
    Reason.LONG_TAIL: "cut to simulate imbalanced classes",
    Reason.MINIMUM_COUNT: "of a class below the site's minimum count",
    Reason.SMALL_CLASS: f"of a class with under {FEWEST_PATIENTS} patients",
    Reason.EXCLUDED_CLIENT: "that an excluded site would have trained on",
}
_TITLES: dict[Division, tuple[str, str]] = {
    "outcome": ("patients", "Characteristics of the patients"),
    "site": ("patients-by-site", "Characteristics by site"),
    "side": ("patients-by-split", "Characteristics of the training and held-out rows"),
}
_HIDDEN = NumberCell("hidden")
_COUNTS_NOTE = "Counts are of rows, and percentages of all the rows in the column."
_PATIENTS_NOTE = (
    "Rows with the same id are one patient's. Where there are no ids, rows with equal inputs count "
    "as one patient's, though they need not be. A patient can be in several columns, so those need "
    "not add up."
)
_HIDDEN_NOTE = (
    f"A cell of under {FEWEST_PATIENTS} patients is hidden. So are the cells that would give it "
    "away by subtraction, which show a range where one can be given. A dash is a mean that is "
    "hidden, or has no values."
)
_MARK_NOTE = (
    "A value with a line of its own stands apart from the input's other values, as a code for "
    "“missing” does. It is not in the mean."
)
CRITERIA = (
    f"(i) a shrinkage factor of at least {sample_size.SHRINKAGE}, (ii) optimism of at most "
    f"{sample_size.OPTIMISM} in Nagelkerke's R², and (iii) the overall risk to within "
    f"{sample_size.MARGIN}"
)
_EPOCH = date(1970, 1, 1)


def patient_items(summary: Summary) -> list[str | Table]:
    """Return a run's tables of its patients and its sample size, as far as it has them."""
    items: list[str | Table] = []
    if "patients" in summary:
        patients, config = summary["patients"], summary["config"]
        has_folds, rows_only = bool(option_in(config, "data.folds")), lacks_ids(summary)
        items += patient_tables(patients, has_folds, rows_only)
        items += _by_site(summary)
        is_external = patients.get("has_own_test_set") or option_in(config, "data.test_clients")
        if is_external and patients["flow"]["test"]:
            items.append(characteristics_table(patients["table"], "side", rows_only))
    if "sample_size" in summary:
        items.append(sample_size_table(summary["sample_size"]))
    return items


def lacks_ids(summary: Summary) -> bool:
    """Return whether a run's table is known to have no patient ids.

    Real sites do not tell the server of theirs, and ids that come from Python may have no column.
    """
    config = summary["config"]
    if summary["runtime"] == "flower" or option_in(config, "data.source") == "<data>":
        return False
    column = summary["data"]["group_column"] or option_in(config, "data.group_column")
    return column is None and sample_noun(summary) == "row"


def copies_sentence(table: PatientTable) -> str:
    """Return how many rows repeat another, in data that has no patient ids."""
    everyone = table["groups"][0]
    copies = count(everyone["rows"] - everyone["patients"], "row")
    return (
        f"No patient ids were found, so patients are not counted. {copies} repeated the inputs of "
        "an earlier row, in whole or in a text or image, and may or may not be the same patient."
    )


def patient_tables(patients: Patients, has_folds: bool, rows_only: bool = False) -> list[Table]:
    """Return the flow of rows, and the characteristics overall and by outcome."""
    flow = flow_table(patients["flow"], has_folds)
    return [flow, characteristics_table(patients["table"], "outcome", rows_only)]


def _by_site(summary: Summary) -> list[str | Table]:
    """Return the characteristics by site, or for real sites why there are none."""
    table = summary["patients"]["table"]
    if any(group["by"] == "site" for group in table["groups"]):
        return [characteristics_table(table, "site", lacks_ids(summary))]
    if summary["partition"]["type"] != "natural":
        return []
    if summary.get("privacy", {}).get("secure"):
        return [
            "Secure aggregation hides each site's characteristics from the server. In a "
            "deployment, each site has its own in its own report."
        ]
    if len(summary["partition"]["counts"]) > MOST_SITES:
        return [f"With more than {MOST_SITES} sites, characteristics are not given by site."]
    return []


def flow_table(flow: RowFlow, has_folds: bool) -> Table:
    """Return the rows that were read, those left out for each reason, and the use of the rest."""
    steps = {"Read": flow["read"]}
    steps |= {f"Left out: rows {REASONS[why]}": rows for why, rows in flow["left_out"].items()}
    if not flow["left_out"]:
        steps["Left out"] = 0
    steps["Analysed"] = flow["train"] + flow["validation"] + flow["test"]
    uses = {
        "Trained on, and tested once out of fold" if has_folds else "Trained on": flow["train"],
        "Held out for validation": flow["validation"],
        "Held out for testing": flow["test"],
    }
    steps |= {use: rows for use, rows in uses.items() if rows}
    body = [[step, amount(rows)] for step, rows in steps.items()]
    return Table("flow", "From the rows read to the rows analysed", ["Step", "Rows"], body)


def characteristics_table(table: PatientTable, by: Division, rows_only: bool = False) -> Table:
    """Return each variable's typical values and missing share, overall and in these groups."""
    places = [at for at, group in enumerate(table["groups"]) if group["by"] in ("all", by)]
    groups = [table["groups"][at] for at in places]
    sizes = [group["rows"] for group in groups]
    rows = [["Rows", *map(amount, sizes)]]
    notes = [_COUNTS_NOTE]
    if groups[0]["patients"] == sizes[0]:
        notes.append("No patient is known to have several rows.")
    elif rows_only:
        notes.append(copies_sentence(table))
    else:
        rows.append(["Patients", *(amount(group["patients"]) for group in groups)])
        notes.append(_PATIENTS_NOTE)

    described = table["characteristics"]
    if by == "outcome" and len(groups) > 1:
        described = [one for one in described if one["kind"] != "outcome"]
    for one in described:
        if "means" in one:
            rows.append([_title_of_mean(one), *(_mean_cell(one, at) for at in places)])
        for title, counts in _counted_lines(one):
            rows.append([title, *map(_count_cell, (counts[at] for at in places), sizes)])

    if any(_is_hidden(cell) for row in rows for cell in row[1:]):
        notes.append(_HIDDEN_NOTE)
    notes += _notes_on(described, table["not_described"])
    key, title = _TITLES[by]
    names = [group["name"] for group in groups]
    if by == "outcome":
        names[1:] = [f"Outcome: {name}" for name in names[1:]]
    return Table(key, title, ["Characteristic", *names], rows, notes)


def _counted_lines(one: Characteristic) -> Iterator[tuple[str, list[Count]]]:
    """Yield the title and the counts of each line of a variable that counts rows."""
    name, kind, named = one["name"] or "Outcome", one["kind"], one["named"]
    if kind in ("label", "boolean"):
        yield f"{name}: yes", named["1"]
    elif kind == "binary":
        higher = max(named)
        yield f"{name}: {higher}", named[higher]
    elif kind == "date":
        yield from ((f"{name}: {_day(float(days))}", counts) for days, counts in named.items())
    else:
        yield from ((f"{name}: {level}", counts) for level, counts in named.items())
    if kind not in ("number", "date") and one["other"][0]:
        yield f"{name}: other values", one["other"]
    if one["missing"][0]:
        yield f"{name}: missing", one["missing"]


def _title_of_mean(one: Characteristic) -> str:
    name = f"{one['name']} ({one['unit']})" if "unit" in one else one["name"]
    measure = "mean (SD in days)" if one["kind"] == "date" else "mean (SD)"
    return f"{name}, {measure}{'†' if 'limits' in one else ''}"


def _notes_on(described: Sequence[Characteristic], not_described: int) -> list[str]:
    """Return the notes on missing values, on values that are set apart or limited, and on room."""
    notes = []
    if any(one["kind"] != "outcome" for one in described):
        notes.append("A variable with no line for missing values has none.")
    if any(one["named"] for one in described if "means" in one):
        notes.append(_MARK_NOTE)
    limited = []
    for one in described:
        if "limits" in one:
            low, high = (
                _day(end) if one["kind"] == "date" else f"{end:g}" for end in one["limits"]
            )
            limited.append(f"{one['name']} if under {low} or over {high}")
    if limited:
        notes.append(
            f"† Far values were capped before the mean and SD were taken: {'; '.join(limited)}. "
            "These caps are calculated limits, and not values that were observed."
        )
    if not_described:
        notes.append(f"The table has no room for {count(not_described, 'more variable')}.")
    return notes


def _count_cell(counted: Count, size: int) -> NumberCell:
    """Return "118 (95.9%)", or for a hidden count "<5" or "290–294 (98–100%)"."""
    if isinstance(counted, int):
        rows, share = Rounded(counted, grouped=True), Rounded(100 * counted / size, 1)
        return NumberCell(f"{rows} ({share}%)", rows, percent=share)
    low, high = (Rounded(end, grouped=True) for end in counted)
    if high.value < FEWEST_PATIENTS:
        return NumberCell(f"<{FEWEST_PATIENTS}", low=low, high=high)
    if not low.value:
        return _HIDDEN
    shares = f"{math.floor(100 * low.value / size)}–{math.ceil(100 * high.value / size)}%"
    return NumberCell(f"{low}–{high} ({shares})", low=low, high=high)


def _mean_cell(one: Characteristic, place: int) -> str:
    """Return the mean and deviation in one column: "53.5 (9.4)"."""
    overall, stored = one["means"][0], one["means"][place]
    if overall is None or stored is None:
        return NOTHING
    mean, deviation = stored
    if one["kind"] == "date":
        return f"{_day(mean)} ({deviation:,.0f})"
    decimals = decimals_for(overall[1])
    centre, spread = Rounded(mean, decimals), Rounded(deviation, decimals)
    return NumberCell(f"{centre} ({spread})", centre, SD=spread)


def _is_hidden(cell: str) -> bool:
    return isinstance(cell, NumberCell) and cell.main is None


def _day(days: float) -> str:
    """Return the date that is so many days from 1970, within the years that a calendar has."""
    within = min(max(days, (date.min - _EPOCH).days), (date.max - _EPOCH).days)
    return str(_EPOCH + timedelta(round(within)))


def sample_size_table(size: SampleSize) -> Table:
    """Return the rows that each criterion asks for, and the cases needed beside those there are."""
    rows = []
    for name, cases in list(size["cases"].items())[:MANY_CLASSES]:
        prevalence = cases / size["rows"][name]
        needed = sample_size.rows_needed(size["parameters"], prevalence)
        by_criterion = needed.shrinkage, needed.optimism, needed.overall_risk
        cases_needed = sample_size.cases_needed(size, name)
        if_strong = sample_size.cases_needed(size, name, sample_size.HIGH_R_SQUARED)
        verdict = "yes" if cases >= cases_needed else "no"
        counts = map(amount, (cases, cases_needed, *by_criterion, if_strong))
        rows.append([name, verdict, percent(prevalence), *counts])
    header = ["Outcome", "Enough", "Risk (%)", "Cases", "Cases needed"]
    header += ["Rows for shrinkage", "Rows for optimism", "Rows for overall risk"]
    header.append("Cases for a strong model")
    notes = [
        f"The training rows that Riley et al. (2019) ask for, with {size['parameters']:,} input "
        f"parameters and each outcome against the rest: {CRITERIA}. The largest of the three "
        f"gives the cases needed. They assume a Nagelkerke R² of {sample_size.USUAL_R_SQUARED}, "
        f"and the last column one of {sample_size.HIGH_R_SQUARED}.",
        "The criteria are for a regression on independent rows. Trees, networks and repeated "
        "patients need more.",
    ]
    if len(size["cases"]) > len(rows):
        notes.append(f"These are the {len(rows)} rarest of {len(size['cases']):,} outcomes.")
    return Table("sample-size", "Sample size", header, rows, notes, names=2)
