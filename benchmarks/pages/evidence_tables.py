"""The tables of the studies in benchmarks/evidence."""

import pandas as pd

from fedtail.scoring.intervals import estimate
from pages.reading import RESULTS, markdown


def _study(name: str) -> pd.DataFrame:
    return pd.read_csv(RESULTS / f"evidence-{name}.csv")


def _mean(shares: pd.Series) -> str:
    found = estimate(shares.dropna().tolist())
    return f"{100 * found.mean:.1f} ±{100 * found.margin:.1f}"


def areas() -> str:
    errors = ["auroc_mean", "auroc_most", "auprc_mean", "auprc_most"]
    rows = [
        [
            f"{row['patients']:,.0f}",
            f"{row['patients'] * row['share']:,.0f}",
            f"{row['true']:g}",
            f"×{row['overconfidence']:.0f}",
            *(f"{row[error]:.5f}" for error in errors),
        ]
        for _, row in _study("areas").iterrows()
    ]
    header = ["Patients", "Cases", "True AUROC", "Log-odds"]
    return markdown([*header, "AUROC, mean", "Largest", "AUPRC, mean", "Largest"], rows, names=0)


def intervals() -> str:
    measures = ["auroc", "auprc", "brier", "recall", "recall if independent"]
    rows = [
        [
            f"{row['patients']:,.0f}",
            f"{row['share']:.0%}",
            f"{row['visits']:.0f}",
            f"{100 * row['true']:.0f}",
            *(f"{100 * row[measure]:.1f}" for measure in measures),
        ]
        for _, row in _study("intervals").iterrows()
    ]
    header = ["Patients", "Cases", "Visits", "True AUROC", "AUROC", "AUPRC", "Brier", "Recall"]
    return markdown([*header, "Recall, ignoring groups"], rows, names=0)


def promises() -> str:
    columns = ["sensitivity", "rare", "middle", "common"]
    rows = [
        [name.capitalize(), *(_mean(own[c]) for c in columns), own["sensitivity"].isna().sum()]
        for name, own in _study("promises").groupby("setting", sort=False)
    ]
    header = ["Scored on", "Sensitivity, 2% class", "Its coverage", "18% class", "80% class"]
    return markdown([*header, "Refused"], rows)


def thresholds() -> str:
    stated = ["sensitivity", "specificity", "ppv"]
    exact = ["exact threshold", "exact other rate", "exact ppv"]
    rows = [
        [
            f"`--{row['aim']}`",
            f"{row['cases']}",
            f"{row['visits']}",
            *("–" if pd.isna(row[key]) else f"{100 * row[key]:.1f}" for key in stated + exact),
        ]
        for _, row in _study("thresholds").sort_values("aim", kind="stable").iterrows()
    ]
    header = ["Flag", "Cases", "Visits", "Sensitivity", "Specificity", "PPV"]
    return markdown([*header, "Exact threshold", "Its other rate", "Its PPV"], rows)


def covertype() -> str:
    found = _study("covertype").sort_values(["cases", "seed"], ascending=False)
    columns = ["sensitivity", "false_alarms", "coverage"]
    rows = [
        [name, f"{own['cases'].mean():,.0f}", *(_mean(own[column]) for column in columns)]
        for name, own in found.groupby("class", sort=False)
    ]
    table = markdown(["Class", "Unseen cases", "Sensitivity", "False alarms", "Coverage"], rows)
    return (
        f"{table}\nA set has {found['size'].mean():.2f} classes on average, and "
        f"{found['referred'].mean():.0%} of the rows are referred.\n"
    )


def risks() -> str:
    study, rows = _study("risks"), []
    for (table, method), both in study.groupby(["table", "method"], sort=False):
        own, calibrated = both[~both["calibrated"]], both[both["calibrated"]]
        ratios = own["expected"] / own["observed"]
        is_within = (own["expected"] - own["observed"]).abs() <= 1.96 * own["variance"] ** 0.5
        rows.append(
            [
                table,
                f"`{method}`",
                f"{ratios.min():.2f} to {ratios.max():.2f}",
                f"{is_within.sum()} of {len(own)}",
                f"{100 * own['auroc'].mean():.1f}",
                f"{own['log_loss'].sum():.3f}",
                f"{calibrated['log_loss'].sum():.3f}",
                f"{own['constant_log_loss'].sum():.3f}",
            ]
        )
    header = ["Table", "Method", "Expected ÷ observed", "Within error", "Mean AUROC", "Log loss"]
    return markdown([*header, "With `--calibrated`", "A constant's"], rows, names=2)


def new_sites() -> str:
    measures = ["auroc", "observed_over_expected", "slope"]
    rows = [
        [
            f"{row['sites']:.0f}",
            f"{row['cases']:.0f}",
            f"{row['tau']:g}",
            *(f"{100 * row[f'{m} given']:.0f} ({100 * row[f'{m} usual']:.0f})" for m in measures),
        ]
        for _, row in _study("new-sites").iterrows()
    ]
    return markdown(["Sites", "Cases a site", "τ", "AUROC", "O/E", "Slope"], rows, names=0)


def confounding() -> str:
    study, rows = _study("confounding"), []
    for (knows_site, area), sizes in study.groupby(["knows_site", "true"], sort=False):
        shares = [
            f"{100 * size.warned:.0f} ({100 * size.headline:.0f})" for size in sizes.itertuples()
        ]
        overall = f"{sizes.overall.mean():.2f}"
        rows.append(["Yes" if knows_site else "No", f"{area:.2f}", overall, *shares])
    header = ["Inputs show the site", "AUROC within", "Overall"]
    table = markdown([*header, *(f"{size:,} rows" for size in study.rows.unique())], rows)
    low, high = 100 * study.covered.min(), 100 * study.covered.max()
    covered = f"The 95% interval held the true AUROC within sites in {low:.0f} to {high:.0f}%."
    return f"{table}\n{covered}\n"


def within() -> str:
    rows = []
    for table, classes in _study("within").groupby("table", sort=False):
        means = [f"{classes[column].mean():.3f}" for column in ("overall", "within")]
        counts = [(classes.explained == verdict).sum() for verdict in ("some", "most")]
        rows.append([f"`{table}`", len(classes), *means, *counts])
    header = ["Table", "Classes", "Mean AUROC", "Within sites", "Some is due to sites", "Most is"]
    return markdown(header, rows)


def reasons() -> str:
    rows = [
        [
            row["table"],
            f"{row['columns']:,}",
            f"{row['references']}",
            f"{row['one_row_seconds']:.3f}",
            f"{row['seconds_a_row']:.3f}",
            f"{row['sum_error']:.6f}",
            f"{row['relative_error']:.0%}",
            f"{row['same_first']:.0%}",
        ]
        for _, row in _study("reasons").iterrows()
    ]
    header = ["Table", "Columns", "Reference rows", "One row, s", "Each of many, s"]
    return markdown([*header, "Largest error of the sum", "Difference", "Same first reason"], rows)


def agreement() -> str:
    study = _study("agreement")
    study["rows"] = study["rows"].eq("all").map({True: "All", False: "By sex"})
    measures = ["slope", "intercept", "observed_over_expected", "auroc", "net_benefit"]
    largest = study.groupby(["rows", "table"])[measures].max()
    rows = [
        [table, which, *("–" if pd.isna(difference) else f"{difference:.4f}" for difference in own)]
        for (which, table), own in largest.iterrows()
    ]
    header = ["Table", "Rows", "Slope", "Intercept", "O/E", "AUROC", "Net benefit"]
    return (
        f"{markdown(header, rows, names=2)}\nNo slope is off by more than "
        f"{study['slope_in_errors'].max():.2f} of its standard error.\n"
    )


TABLES = {
    f"evidence-{make.__name__}": make
    for make in (areas, intervals, promises, thresholds, covertype, risks, confounding, within)
}
TABLES |= {"evidence-new-sites": new_sites, "evidence-reasons": reasons}
TABLES["evidence-agreement"] = agreement
