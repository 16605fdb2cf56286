"""Files from SPSS and Stata: the codes are read, and their labels are facts about the column."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from messy_tables import cells, labels, read, read_for, said
from numpy.testing import assert_array_equal, assert_equal
from support import run

import fedtail
from fedtail.data.dataset import Column, Form
from fedtail.events import NoticeKind

pyreadstat = pytest.importorskip("pyreadstat")
NAN = np.nan
YES_NO = {1: "Yes", 2: "No"}
both_formats = pytest.mark.parametrize("name", ["t.sav", "t.dta"])


def saved(name, codes, value_labels, **options):
    """A file whose column x has these codes and labels."""
    frame = pd.DataFrame({"x": np.array(codes, float), "y": np.arange(len(codes)) % 2 + 1.0})
    every = {"x": value_labels, "y": {1: "ill", 2: "well"}}
    if name.endswith(".dta"):
        pyreadstat.write_dta(frame, name, variable_value_labels=every)
    else:
        pyreadstat.write_sav(frame, name, variable_value_labels=every, **options)
    return name


def new_rows(form, *values, **options):
    Path("new.csv").write_text("x,other\n" + "".join(f'"{value}",a\n' for value in values))
    return read_for(form, "new.csv", **options)


@both_formats
@pytest.mark.parametrize(
    ("codes", "value_labels"),
    [
        (list(range(11)) * 3, {0: "No pain", 10: "Worst pain"}),
        ([0] * 95 + [3, 10, 20, 5, 40], {0: "None"}),
        ([*range(18, 90, 2), 90, 90], {90: "90 or older"}),
        ([1, 2, 3, 4, 5] * 5, {1: "Never", 3: "Sometimes", 5: "Always"}),
        ([0, 1, 2, 3] * 5, {0: "None", 1: "1", 2: "2", 3: "Three or more"}),
    ],
)
def test_numbers_with_a_few_labels_stay_numbers(name, codes, value_labels):
    table = read(saved(name, codes, value_labels))
    assert cells(table) == {"x": codes}
    assert labels(table)[:2] == ["ill", "well"]


@both_formats
def test_labels_on_nearly_all_cells_name_categories_and_may_repeat(name):
    table = read(saved(name, [1, 2, 8, 9] * 5 + [4], {1: "a", 2: "b", 8: "other", 9: "other"}))
    assert cells(table) == {"x": ["a", "b", "other", "other"] * 5 + ["4"]}
    assert cells(new_rows(table.form, 2, "1.0", "b", 9)) == {"x": ["b", "a", "b", "other"]}


@both_formats
def test_labels_that_are_numbers_are_the_values(name):
    table = read(saved(name, [1, 2, 3] * 5, {1: "10", 2: "100", 3: "20"}))
    assert cells(table) == {"x": [10, 100, 20] * 5}
    assert cells(new_rows(table.form, 2, 20)) == {"x": [100, 20]}


@both_formats
def test_a_yes_or_no_model_takes_codes_and_labels_and_warns_of_others(name):
    table = read(saved(name, [1, 2, 2, 1], YES_NO))
    assert cells(table) == {"x": [1, 0, 0, 1]}
    new = new_rows(table.form, 1, 2, "no", "Yes", 9)
    assert_equal(cells(new), {"x": [1, 0, 0, 1, NAN]})
    assert [notice.kind for notice in new.notices] == [NoticeKind.DOUBTFUL_CELLS]


def test_a_zero_is_doubted_where_one_means_no():
    new = new_rows(read(saved("t.sav", [1, 2], {1: "No", 2: "Yes"})).form, 1, 2, 0)
    assert_equal(cells(new), {"x": [0, 1, NAN]})
    assert "never saw" in said(new)


def test_codes_that_the_file_calls_missing_are_gaps_in_new_rows_too():
    value_labels = {0: "None", 98: "Don't know"}
    codes = [0] * 5 + [3, 7, 98, 999]
    table = read(
        saved("t.sav", codes, value_labels, missing_ranges={"x": [{"lo": 900, "hi": 999}]})
    )
    assert_equal(cells(table), {"x": [0] * 5 + [3, 7, NAN, NAN]})
    new = new_rows(table.form, 98, 999, "None", 4, "Don't know")
    assert_equal(cells(new), {"x": [NAN, NAN, 0, 4, NAN]})


def test_corrections_name_a_cell_by_its_code_or_its_label():
    name = saved("t.sav", [1, 2, 3, 4], {1: "a", 2: "b", 3: "c", 4: "d"})
    options = {"map": ["x:1=z", "x:b=z"], "missing": ["x=3"]}
    table = read(name, **options)
    assert cells(table) == {"x": ["z", "z", "", "d"]}
    assert cells(new_rows(table.form, 1, 2, 3, **options)) == {"x": ["z", "z", ""]}


@pytest.mark.parametrize(
    ("codes", "kept"), [("2,1", {"1": "Yes", "2": "No"}), ("0,1", {})], ids=["same", "other"]
)
def test_a_site_with_plain_codes_gets_the_labels_of_another_if_they_fit(codes, kept):
    Path("sites").mkdir()
    saved("sites/a.sav", [1, 2], YES_NO)
    Path("sites/b.csv").write_text("x,y\n{},ill\n{},well\n".format(*codes.split(",")))
    table = read("sites")
    assert (cells(table), table.columns[0].value_labels) == ({"x": [1, 0, 0, 1]}, kept)


def test_a_model_that_learned_plain_codes_takes_a_labelled_file():
    table = read(pd.DataFrame({"x": [1, 2], "y": [0, 1]}), categorical=["x"])
    assert cells(read_for(table.form, saved("t.sav", [2, 1], {1: "a", 2: "b"}))) == {
        "x": ["2", "1"]
    }


def test_a_label_that_few_patients_have_is_not_kept():
    name = saved("t.sav", [1] * 5 + [2] * 4, {1: "Ward A", 2: "Ann Lee", 3: "Bo Chen"})
    assert read(name).columns[0].value_labels == {"1": "Ward A"}
    assert read(name).columns[0].with_categories(["Ann Lee"]).value_labels == {}
    visits = pd.DataFrame({"x": [1.0] * 6, "who": [7, 7, 7, 8, 8, 8], "y": [0, 1] * 3})
    pyreadstat.write_sav(visits, name, variable_value_labels={"x": {1: "Ann Lee"}})
    assert read(name, group_column="who").columns[0].value_labels == {}


@both_formats
def test_a_stored_model_still_reads_labels_in_place_of_codes(name):
    saved(name, [0, 5, 10], {0: "None", 10: "Worst"})
    form = Form("table", (1,), [Column("x", ["5", "None", "Worst"], "category")])
    assert cells(read_for(form, name)) == {"x": ["None", "5", "Worst"]}
    saved(name, [0, 5], {0: "None"})
    assert_equal(cells(read_for(replace(form, columns=[Column("x")]), name)), {"x": [NAN, 5]})
    new = new_rows(replace(form, columns=[Column("x", type="boolean")]), 1, 2)
    assert (cells(new), "other than yes and no" in said(new)) == ({"x": [1, 2]}, True)


def test_a_saved_model_gives_the_same_risks_for_codes_and_for_labels():
    name = saved("t.sav", [1, 2] * 30, YES_NO)
    model = fedtail.load(run(data=name, label="y", clients=2, method="direct").path)
    codes = pd.DataFrame({"x": [1, 2] * 30})
    assert_array_equal(model.predict_proba(codes), model.predict_proba(name))
    assert model.predict(codes[:2]).tolist() == ["ill", "well"]
