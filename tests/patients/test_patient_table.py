"""The table of patients, the flow of rows and the sample size, against pandas and by hand."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from sites import DirectLink, consortium, edit, serve
from support import prepared

from fedtail.agreement.patients import sample_size_of
from fedtail.data.small_cells import is_small, overall_ranges, ranges_by_group
from fedtail.data.split.split_file import split_text
from fedtail.report.formats.markup import spreadsheet
from fedtail.report.tables.patient_tables import characteristics_table, flow_table
from fedtail.scoring.sample_size import cases_needed, largest_r_squared, rows_needed

pytestmark = pytest.mark.usefixtures("patient_clock")

AT_SITES = {"label": "diagnosis", "client_column": "site"}


def cohort():
    """300 rows. Only north and three patients of south have a scan, and 20 doses are a code."""
    rng, row = np.random.default_rng(0), np.arange(300)
    site = np.array(["north", "south", "zürich"])[row // 100]
    return pd.DataFrame(
        {
            "site": site,
            "age": rng.normal(60, 10, 300).round(1),
            "dose": np.where(row % 15 == 0, 9999, rng.normal(5, 1, 300).round(2)),
            "scan": np.where(row < 103, rng.normal(2, 0.5, 300).round(2), np.nan),
            "sex": rng.integers(1, 3, 300),
            "town": rng.choice(np.array(["bern", "genève", None]), 300),
            "diagnosis": rng.choice(["well", "ill"], 300, p=[0.7, 0.3]),
        }
    )


def agreed(table, **options):
    return prepared(data=table, **{**AT_SITES, **options}).setup.agreement


def lines(patients, by):
    table = characteristics_table(patients["table"], by)
    return {title: cells for title, *cells in table.rows}


def assert_adds_up(flow):
    fates = [*flow["left_out"].values(), flow["train"], flow["validation"], flow["test"]]
    assert flow["read"] == sum(fates)


@pytest.mark.parametrize(("by", "column"), [("site", "site"), ("outcome", "diagnosis")])
def test_the_figures_are_those_of_pandas(by, column):
    table = cohort()
    shown = lines(agreed(table).patients, by)
    for place, group in enumerate([table, *(rows for _, rows in table.groupby(column))]):

        def counted(is_in):
            return f"{is_in.sum()} ({100 * is_in.mean():.1f}%)"

        doses = group["dose"][group["dose"] != 9999]
        expected = {
            "Rows": str(len(group)),
            "age, mean (SD)": f"{group['age'].mean():.1f} ({group['age'].std():.1f})",
            "dose, mean (SD)": f"{doses.mean():.2f} ({doses.std():.2f})",
            "dose: 9999": counted(group["dose"] == 9999),
            "sex: 2": counted(group["sex"] == 2),
            "town: genève": counted(group["town"] == "genève"),
            "town: missing": counted(group["town"].isna()),
        }
        assert {title: shown[title][place] for title in expected} == expected


def test_a_nearly_empty_column_shows_as_such_without_its_few_values():
    patients = agreed(cohort()).patients
    shown = lines(patients, "site")
    assert shown["scan: missing"] == ["197 (65.7%)", "<5", "96–97 (96–97%)", "100 (100.0%)"]
    # With north's mean, that of all would give south's.
    assert shown["scan, mean (SD)"][1:] == ["–", "–", "–"]
    (stored,) = [one for one in patients["table"]["characteristics"] if one["name"] == "scan"]
    assert stored["other"][-3:] == [[99, 100], [0, 4], 0]
    exported = spreadsheet(characteristics_table(patients["table"], "site"))
    assert "south low,south high" in exported


def test_a_cell_is_small_by_its_patients_and_not_by_its_rows():
    table = cohort().assign(patient_id=np.arange(300) // 4)
    table["flag"] = (table["patient_id"] < 30) * 1
    table.loc[table["patient_id"] < 2, "flag"] = 0
    shown = lines(agreed(table).patients, "site")
    assert shown["Patients"] == ["75", "25", "25", "25"]
    # North has two patients with eight rows of 0.
    assert shown["flag: 1"][0] == "112 (37.3%)"
    assert shown["flag: 1"][1] != "92 (92.0%)"
    assert shown["flag: 1"][2] != "20 (20.0%)"


def test_an_extreme_value_does_not_show_in_a_mean():
    shown = []
    for typed in (6_000, 60_000):
        table = cohort()
        table.loc[7, "age"] = typed
        shown.append(lines(agreed(table).patients, "site")["age, mean (SD)†"])
    assert shown[0] == shown[1]


def test_no_small_cell_follows_from_all_that_is_shown():
    """A linear program finds the least and the most that a small cell can be, for a reader."""
    rng, audited = np.random.default_rng(0), 0
    for _ in range(80):
        levels, groups = rng.integers(2, 5, 2)
        rows = rng.choice([0, 1, 2, 4, 5, 6, 9, 40], (levels, groups))
        # One group and one level are large, since totals alone can fix a tiny table's cells.
        rows[0, 0] += 20
        rows[1, 1] += 20
        totals = rows.sum(axis=1)
        overall = overall_ranges(totals, totals)
        ranges = ranges_by_group(rows, rows, overall)
        assert (ranges.low <= rows).all()
        assert (rows <= ranges.high).all()
        assert (overall.low < overall.high)[is_small(totals)].all()
        by_level = np.kron(np.eye(levels), np.ones(groups))
        known = {
            "A_ub": np.vstack([by_level, -by_level]),
            "b_ub": np.concatenate([overall.high, -overall.low]),
            "A_eq": np.kron(np.ones(levels), np.eye(groups)),
            "b_eq": rows.sum(axis=0),
            "bounds": np.stack([ranges.low.ravel(), ranges.high.ravel()], axis=1),
        }
        for cell in np.eye(rows.size)[is_small(rows).ravel()][:2]:
            assert -linprog(-cell, **known).fun - linprog(cell, **known).fun > 0.99, rows
            audited += 1
    assert audited > 100


def test_a_wide_table_is_described_in_part():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 130))).add_prefix("x")
    table = table.assign(
        a=[f"c{row // 10}" for row in range(300)], **cohort()[["site", "diagnosis"]]
    )
    described = agreed(table).patients["table"]
    assert (len(described["characteristics"]), described["not_described"]) == (101, 31)
    categories = described["characteristics"][1]
    assert (len(categories["named"]), categories["other"][0]) == (20, 100)


def test_several_labels_and_images_are_described():
    table = cohort().drop(columns="diagnosis")
    table["has_a"] = np.where(table.index < 30, np.nan, table.index % 2)
    table["has_b"] = (table.index % 3 == 0) * 1
    shown = lines(agreed(table, label="has_*").patients, "outcome")
    assert (shown["has_a: yes"], shown["has_a: missing"]) == (["135 (45.0%)"], ["30 (10.0%)"])
    images = np.random.default_rng(0).integers(0, 255, (60, 8, 8), np.uint8), np.arange(60) % 2
    patients = prepared(data=images, clients=2).setup.agreement.patients
    assert lines(patients, "outcome") == {"Rows": ["60", "30", "30"]}


def test_a_private_run_describes_no_patients():
    agreement = agreed(cohort(), method="direct", epsilon=1)
    assert agreement.patients is None


def with_gaps():
    """The cohort with 7 rows that lack a label and 4 that lack a site."""
    table = cohort()
    table.loc[:6, "diagnosis"] = None
    table.loc[296:, "site"] = None
    return table


def test_the_flow_adds_up_from_the_file_to_the_split():
    with_gaps().to_csv("rows.csv", index=False)
    # The second reading is from the cache.
    for _ in range(2):
        ready = prepared(data="rows.csv", **AT_SITES, validation=0.1, exclude={"clients": "south"})
        flow, sides = ready.setup.agreement.patients["flow"], ready.split.sides
        excluded = len(ready.split.shards["south"])
        assert flow == {
            "read": 300,
            "left_out": {"no label": 7, "no client": 4, "excluded client": excluded},
            "train": sum(ready.setup.schema.sizes.values()),
            "validation": (sides == 1).sum(),
            "test": (sides == 2).sum(),
        }
        assert_adds_up(flow)
    shown = dict(flow_table(flow, has_folds=False).rows)
    assert (shown["Read"], shown["Left out: rows with no outcome"]) == ("300", "7")
    assert shown["Analysed"] == lines(ready.setup.agreement.patients, "site")["Rows"][0]


def test_the_flow_names_what_a_split_leaves_out():
    table = cohort()
    pd.concat([table[:10], table[250:]]).to_csv("test.csv", index=False)
    table[:250].to_csv("train.csv", index=False)
    flow = agreed("train.csv", test_data="test.csv").patients["flow"]
    assert (flow["read"], flow["left_out"]) == (310, {"shared with held-out": 10})
    assert_adds_up(flow)

    ready = prepared(data=table.drop(columns="site"), label="diagnosis", clients=2, imbalance=10)
    flow = ready.setup.agreement.patients["flow"]
    assert flow["left_out"] == {"long tail": 300 - flow["test"] - ready.split.counts.sum()}
    Path("split.csv").write_text(split_text(ready.split), encoding="utf-8")
    again = prepared(data=table.drop(columns="site"), label="diagnosis", split_file="split.csv")
    left_out = again.setup.agreement.patients["flow"]["left_out"]
    assert left_out == {"not in split file": flow["left_out"]["long tail"]}


@pytest.mark.parametrize("masks", [[], ["--secure"]], ids=["by site", "masked"])
def test_real_sites_give_the_table_of_the_simulation(masks):
    """This holds `PatientSums` to the three laws, since the server checks each reply's layout."""
    table = cohort()
    table.loc[10:16, "diagnosis"] = None
    table.loc[[50, 150], "diagnosis"] = "kuru"
    files = consortium("logit-adjust", "--rounds", "1", *masks, table=table)
    summary = serve(DirectLink(files))
    flow = summary["patients"]["flow"]
    assert (flow["read"], flow["left_out"]) == (300, {"no label": 7, "small class": 2})
    assert flow["test"] == summary["partition"]["test"]
    assert_adds_up(flow)
    simulated = agreed(table[table["diagnosis"] != "kuru"]).patients
    assert lines(summary["patients"], "outcome") == lines(simulated, "outcome")
    by_site = lines(summary["patients"], "site")
    assert by_site == {
        title: cells[:1] if masks else cells for title, cells in lines(simulated, "site").items()
    }
    assert "too few training cases" in " ".join(summary["data"]["notices"])
    (own,) = Path("d/sites/south").glob("*/report.html")
    page = own.read_text(encoding="utf-8")
    assert "95–99 (95–100%)" in page
    assert "Left out: rows of a class with under 5 patients" in page


@pytest.mark.slow
def test_a_site_with_a_minimum_count_keeps_its_table_to_itself():
    table = cohort()
    table.loc[:2, "diagnosis"] = "kuru"
    files = consortium("logit-adjust", "--rounds", "1", table=table)
    edit(files[0], min_count=5)
    summary = serve(DirectLink(files))
    assert "patients" not in json.loads(Path("out/summary.json").read_bytes())
    assert "patient table" in " ".join(summary["data"]["notices"])
    (own,) = Path("d/sites/north").glob("*/report.html")
    assert "below the site&#39;s minimum count" in own.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("parameters", "prevalence", "cox_snell", "rows"),
    # The output of the R package pmsampsize, the first for the example in its manual.
    [(24, 0.174, 0.288, (623, 662, 221)), (30, 0.47, 0.1845, (1308, 709, 383))],
)
def test_the_rows_needed_are_those_of_pmsampsize(parameters, prevalence, cox_snell, rows):
    needed = rows_needed(parameters, prevalence, cox_snell / largest_r_squared(prevalence))
    assert (needed.shrinkage, needed.optimism, needed.overall_risk) == rows


def test_too_few_cases_draw_one_warning_and_enough_draw_none():
    def judged(table):
        ready = prepared(data=table, **AT_SITES)
        setup, warnings = ready.setup, [n.text for n in ready.findings if "Riley" in n.text]
        scaling = setup.agreement.preprocessing
        return sample_size_of(setup.agreement.form, scaling, setup.census, setup.config), warnings

    size, (warning,) = judged(cohort())
    # Four numbers, two of three towns, and flags for the empty scans and for the dose's code.
    assert (size["parameters"], list(size["cases"])) == (8, ["ill"])
    assert (
        f"'ill' needs {cases_needed(size, 'ill')} cases and has {size['cases']['ill']}" in warning
    )
    twice = pd.concat([cohort(), cohort().assign(age=lambda rows: rows["age"] + 0.05)])
    assert judged(twice[["site", "age", "diagnosis"]])[1] == []
