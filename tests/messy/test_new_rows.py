"""What `predict` and `evaluate` take, and what they say of odd rows."""

import csv
import io
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from messy_tables import ROLES, clinics
from support import command, run, without_column_histograms

import fedtail
from fedtail import FedtailError

TABLE = clinics()


def predicted(folder, table):
    table.to_csv("new.csv", index=False)
    code, out, errors = command("predict", folder, "new.csv")
    assert code == 0, errors
    return list(csv.DictReader(io.StringIO(out))), errors


@pytest.mark.parametrize("has_ranges", [False, True])
def test_far_and_mostly_empty_rows_are_marked_and_counted(has_ranges):
    with nullcontext() if has_ranges else without_column_histograms():
        folder = run(data=TABLE, **ROLES).path
    new = TABLE.head(3).copy()
    assert "warning" not in predicted(folder, new)[0][0]
    new.loc[1, "weight"] = 750
    new.loc[2, ["a", "b", "weight", "sex"]] = None
    rows, errors = predicted(folder, new)
    marks = ["", "far outside the training data in weight", "mostly empty"]
    assert [row["warning"] for row in rows] == marks
    assert "1 of the 3 rows is far outside" in errors
    assert "1 of the 3 rows is mostly empty" in errors


def test_columns_that_were_mostly_empty_in_training_do_not_count():
    sparse = TABLE.assign(**{f"lab{n}": TABLE["a"].where(TABLE.index % 9 == n) for n in range(9)})
    assert "warning" not in predicted(run(data=sparse, **ROLES).path, sparse)[0][0]


def test_a_new_word_in_a_column_that_was_always_no_is_an_unseen_category():
    folder = run(data=TABLE.assign(drug="No"), **ROLES).path
    rows, errors = predicted(folder, TABLE.iloc[[0, 0]].assign(drug=["No", "Steady"]))
    assert rows[0] == rows[1]
    assert "'drug' has categories that training never saw" in errors


def test_lone_signs_come_out_as_they_went_in():
    table = TABLE.assign(y=TABLE["y"].map({"well": "-", "ill": "+", "rare": "=1+1"}))
    rows, _ = predicted(run(data=table, **ROLES, method="fedtail").path, table)
    assert {row["prediction"] for row in rows} == {"-", "+", "'=1+1"}


def test_evaluate_says_how_many_rows_were_trained_on():
    result = run(data=TABLE, **ROLES)
    trained = sum(map(sum, result.summary["partition"]["counts"].values()))
    model = fedtail.load(result)
    assert f"{trained} of these 300 samples equal" in str(model.evaluate(TABLE[::-1])["notices"])
    assert "trained on" not in str(model.evaluate(clinics(seed=1))["notices"])


def test_the_objects_that_scikit_learn_users_pass():
    with torch.inference_mode():
        model = fedtail.load(fedtail.run(TABLE, **ROLES, method="fedavg", rounds=2, out="r"))
    expected = model.predict_proba(TABLE.head(1))
    one = TABLE.iloc[0]
    for patient in (one, one.to_dict(), [one.to_dict()], TABLE.head(1).to_dict("list")):
        np.testing.assert_array_equal(model.predict_proba(patient), expected)
    with pytest.raises(FedtailError, match="data is None"):
        fedtail.run(data=None)
    with pytest.raises(FedtailError, match="got a DataFrame"):
        fedtail.load(TABLE)


def test_a_class_with_one_row_at_each_site_is_held_out_in_proportion():
    common = clinics(400).assign(site=np.arange(400) % 40, y="common")
    lone = clinics(40).assign(site=np.arange(40), y="rare")
    summary = run(data=pd.concat([common, lone]), **ROLES, rounds=1).summary
    assert 3 <= summary["final"]["per_class"]["rare"]["support"] <= 14


def test_the_closing_sentence_names_a_class_that_was_not_scored():
    table = TABLE.assign(y=["unique", *TABLE["y"][1:]])
    assert "are in no score: unique" in " ".join(repr(run(data=table, **ROLES)).split())


def test_a_model_of_a_file_with_no_header_takes_one_such_row():
    TABLE.drop(columns="site").to_csv("t.csv", header=False, index=False)
    TABLE.iloc[:1, :4].to_csv("one.csv", header=False, index=False)
    model = fedtail.load(run(data="t.csv", label="5"))
    np.testing.assert_allclose(
        model.predict_proba("one.csv"), model.predict_proba("t.csv")[:1], 1e-5
    )
