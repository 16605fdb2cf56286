"""Patients and copies stay on one side of a split without being asked."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats import write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from sites import NAMES, DirectLink, consortium, serve
from support import prepared, run, summary
from visits import ROLES, visits

import fedtail
from fedtail.api.planning import one_spec
from fedtail.config.layers import read_options
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST, TRAIN, UNUSED, VALIDATION
from fedtail.data.patients.grouping import with_groups
from fedtail.data.read import sources
from fedtail.data.split.assignment import make_split
from fedtail.data.split.folds import folds_of
from fedtail.events import texts
from fedtail.runs.prepare import split_for, split_notices

pytestmark = pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning")

CLINIC = visits(150, 3)
NAMELESS = CLINIC.drop(columns=["patient_id", "patient_name"])


def spec_of(data, **options):
    roles = ROLES if isinstance(data, pd.DataFrame) else {}
    return one_spec(read_options(None, {"data": data, **roles, **options}), "run")


def sides_of(data, **options):
    return split_for(spec_of(data, **options)).sides


def straddling(places, ids):
    """How many of the ids are in more than one place."""
    return int((pd.Series(places).groupby(np.asarray(ids)).nunique() > 1).sum())


def measurements(rows, seed=0, share=0.2):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(rows, 5)).round(3)).add_prefix("m")
    ill = np.arange(rows) < share * rows
    table["m0"] += ill
    return table.assign(diagnosis=np.where(ill, "ill", "well"), site=rng.choice(NAMES, rows))


@pytest.mark.parametrize(
    ("header", "written"),
    [
        ("patient_id", CLINIC["patient_id"]),
        ("PatientID", CLINIC.index // 3),
        ("MRN", CLINIC.index // 3 * 7919 + 10**11),
        ("subject", CLINIC.index // 3),
        ("nhs number", CLINIC.index // 3 + 5000),
        ("id", CLINIC["patient_id"]),
        ("Name", CLINIC["patient_name"]),
        ("wer", CLINIC["patient_name"]),
    ],
)
def test_a_repeating_id_is_the_group_and_no_input(header, written):
    spec = spec_of(NAMELESS.assign(**{header: written}), validation=0.2)
    assert spec.source.group_column == header
    assert header not in [column.name for column in spec.source.columns]
    assert straddling(split_for(spec).sides, written) == 0
    assert "450 rows are from 150 patients" in " ".join(texts(spec.source.notices))


@pytest.mark.parametrize(
    ("header", "values"),
    [("clinic_id", 6), ("doctor_id", 60), ("HospitalID", 40), ("x_id", 10), ("code", 60)],
)
def test_what_many_patients_share_is_no_patient_id(header, values):
    table = measurements(450)
    written = [f"k{number}" for number in np.random.default_rng(1).integers(0, values, 450)]
    assert spec_of(table.assign(**{header: written})).source.groups is None


@pytest.mark.parametrize("header", ["patient_name", "Name"])
def test_a_dozen_patients_with_many_visits_are_found_by_name(header):
    table = visits(12, 30).drop(columns="patient_id").rename(columns={"patient_name": header})
    dataset = spec_of(table).source
    assert (dataset.group_column, len(set(dataset.groups))) == (header, 12)
    assert header not in [column.name for column in dataset.columns]
    at_school = measurements(360).assign(subject=np.resize(list("abcdefg"), 360))
    assert spec_of(at_school).source.groups is None


def test_a_list_of_images_has_its_patients_found():
    paths = sorted(Path(write_images("images", {"a": 30, "b": 30})).rglob("*.png"))
    listed = pd.DataFrame({"file": paths, "y": [path.parent.name for path in paths]})
    listed.assign(patient_id=listed.index // 3).to_csv("list.csv", index=False)
    for _ in range(2):
        assert straddling(sides_of("list.csv", label="y"), listed.index // 3) == 0


def test_the_patient_is_chosen_over_the_encounter_and_over_namesakes():
    table = CLINIC.assign(encounter_id=CLINIC.index // 3 * 2 + (CLINIC.index % 3 > 0))
    assert spec_of(table).source.group_column == "patient_id"
    assert spec_of(table.drop(columns="patient_id")).source.group_column == "patient_name"
    assert spec_of(table.assign(patient_id=table.index + 7)).source.groups is None


@pytest.mark.parametrize("gap", [None, "unknown", "-1"])
def test_rows_without_an_id_are_kept_and_are_not_one_patient(gap):
    table = CLINIC.copy()
    table.loc[::11, "patient_id"] = gap
    dataset = spec_of(table).source
    assert (len(dataset.labels), len(set(dataset.groups))) == (450, 150 + 41)


def test_none_says_no_unless_a_column_has_that_name():
    assert (sides_of(CLINIC, group_column="none") == sides_of(NAMELESS)).all()
    table = NAMELESS.assign(none=CLINIC.index // 9)
    assert straddling(sides_of(table, group_column="none"), table["none"]) == 0


def test_an_id_that_repeats_only_in_the_test_data_leaves_training():
    first, later = CLINIC[::3], CLINIC[1:60:3]
    padded = later.assign(patient_id=[f"{number:06}" for number in range(20)])
    sides = sides_of(first.assign(patient_id=range(150)), test_data=padded)
    assert sides.tolist() == [UNUSED] * 20 + [TRAIN] * 130 + [TEST] * 20


def test_files_and_sites_that_each_count_from_one_share_no_patient():
    table, test = measurements(300), measurements(100, seed=1).sample(frac=1, random_state=0)
    numbered = (rows.assign(id=range(len(rows))) for rows in (table, test))
    assert UNUSED not in sides_of(next(numbered), test_data=next(numbered))
    table = CLINIC.assign(patient_id=CLINIC.index // 9).drop(columns="patient_name")
    assert UNUSED not in sides_of(table, test_client="north")


def test_a_folder_of_site_tables_has_its_patients_found_also_from_the_cache():
    Path("sites").mkdir()
    for header, (site, rows) in zip(
        ["patient_id", "Patient ID", "patientid"], CLINIC.groupby("site"), strict=True
    ):
        own = rows.drop(columns=["site", "patient_name"]).rename(columns={"patient_id": header})
        own.to_csv(f"sites/{site}.csv", index=False)
    ids = CLINIC.sort_values("site", kind="stable")["patient_id"]
    for _ in range(2):
        assert straddling(sides_of("sites", label="diagnosis"), ids) == 0


@settings(max_examples=8)
@given(st.integers(0, 999))
def test_a_rare_class_is_held_out_at_the_share_asked_for(seed):
    table = visits(200, 3, seed).assign(site="one")
    is_tested = pd.Series(sides_of(table, seed=seed) == TEST)
    for _, rows in is_tested.groupby(table["diagnosis"]):
        assert abs(rows.sum() - 0.2 * len(rows)) <= 3


def test_copies_stay_together_in_every_split():
    table = pd.concat([measurements(150)] * 3, ignore_index=True)
    record = table.index % 150
    sides = sides_of(table, validation=0.2)
    assert (straddling(sides, record), set(sides)) == (0, {TRAIN, VALIDATION, TEST})
    spec = spec_of(table, folds=5)
    assert straddling(folds_of(split_for(spec), spec.config), record) == 0
    assert prepared(data=table, **ROLES).setup.learner.job.task.form.grouped


def test_copies_that_were_declined_are_warned_of_with_folds_too():
    spec = spec_of(pd.concat([measurements(50)] * 3), folds=2, group_column="none")
    assert "test samples are exact duplicates" in " ".join(
        texts(split_notices(spec, split_for(spec)))
    )


@pytest.mark.parametrize("columns", [3, 8, 14, 22])
@pytest.mark.parametrize("together", [0, 1.5])
def test_equal_rows_of_yes_or_no_columns_are_no_copies(columns, together):
    rng = np.random.default_rng(columns)
    signs = together * rng.normal(size=(1500, 1)) + rng.normal(size=(1500, columns)) > 0.8
    assert spec_of((signs.astype(int), np.arange(1500) % 2)).source.groups is None


def test_a_huge_block_of_equal_rows_is_split_as_others_are():
    table = measurements(1000)
    table.iloc[300:700, :5] = 0.0
    table = pd.concat([table, table[:50]], ignore_index=True)
    sides = sides_of(table)
    assert (sides[:50] == sides[1000:]).all()
    assert (sides[300:700] == TEST).mean() == pytest.approx(0.2, abs=0.05)
    assert (sides[table["diagnosis"] == "ill"] == TEST).mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("shape", [(8, 8), (2, 40)], ids=["images", "signals"])
def test_identical_images_and_signals_stay_together(shape):
    samples = np.random.default_rng(0).random((60, *shape)).astype(np.float32)
    record = np.arange(180) % 60
    assert straddling(sides_of((samples[record], record % 2)), record) == 0


def test_identical_notes_are_copies_and_stock_phrases_are_not():
    notes = [f"Came in on day {number} with a cough and a fever" for number in range(40)]
    table = measurements(160).assign(note=[*notes, *notes, *["normal"] * 8, *[""] * 72])
    options = Data(source="<data>", label="diagnosis", text=("note",))
    groups = with_groups(sources.load(options, {"<data>": table}), options).groups
    assert (groups[:40] == groups[40:80]).all()
    assert len(set(groups)) == 120


def test_a_published_benchmark_keeps_its_split():
    images = np.random.default_rng(0).integers(0, 255, (40, 8, 8), np.uint8)[np.arange(80) % 40]
    labels = np.arange(80) % 2
    np.savez("a_mnist.npz", x_train=images, y_train=labels, x_test=images[:9], y_test=labels[:9])
    spec = spec_of("a_mnist.npz", validation=0.2)
    assert spec.source.groups is None
    assert "9 of the 9 test samples are exact duplicates" in " ".join(
        texts(split_for(spec).notices())
    )


@pytest.mark.parametrize("given", ["test data", "tables", "arrays"])
def test_copies_of_test_samples_leave_training(given):
    table = measurements(130)
    train, test = table[:100], table[93:]
    if given == "test data":
        spec = spec_of(train, test_data=test)
    elif given == "tables":
        Path("data").mkdir()
        train.to_csv("data/train.csv", index=False)
        test.to_csv("data/test.csv", index=False)
        spec = spec_of("data", **ROLES)
    else:
        images = np.random.default_rng(0).integers(0, 255, (130, 8, 8), np.uint8)
        labels = np.arange(130) % 2
        sides = {"x_train": images[:100], "y_train": labels[:100]}
        np.savez("scans.npz", **sides, x_test=images[93:], y_test=labels[93:])
        spec = spec_of("scans.npz")
    split = split_for(spec)
    assert split.sides[spec.source.sides == TRAIN].tolist() == [TRAIN] * 93 + [UNUSED] * 7
    assert (split.sides == TEST).sum() == 37
    notices = " ".join(texts(split.notices()))
    assert "Left out 7 training samples that are copies" in notices
    assert "exact duplicates" not in notices


def test_a_copy_of_a_test_row_takes_its_patient_s_other_rows_out_of_training():
    train = measurements(120).assign(patient_id=[f"p{row // 3}" for row in range(120)])
    sides = sides_of(train, test_data=train[:30:3].drop(columns="patient_id"))
    assert sides.tolist() == [UNUSED] * 30 + [TRAIN] * 90 + [TEST] * 10


def test_no_row_decides_the_split_of_a_private_run():
    def tested(table):
        spec = spec_of(table, epsilon=1, method="direct")
        assert spec.dataset.groups is None
        return split_for(spec).sides

    once = CLINIC[::3]
    assert (tested(pd.concat([once, CLINIC[1:2]]))[:-1] == tested(once)).all()
    assert straddling(tested(CLINIC), CLINIC["patient_id"]) == 0


@pytest.mark.usefixtures("patient_clock")
@pytest.mark.parametrize("flags", [[], ["--secure"]], ids=["plain", "masked"])
def test_each_real_site_finds_its_own_patients(flags):
    # One site has no repeats, and must still answer as the others do.
    table = CLINIC[(CLINIC["site"] != "south") | (CLINIC.index % 3 == 0)]
    serve(DirectLink(consortium("fedavg", "--rounds", "1", *flags, table=table)))
    assert json.loads(Path("out/deployment.json").read_text())["grouped"]
    (split,) = Path("d/sites/north").glob("*/split.csv")
    sides, north = pd.read_csv(split)["side"], table[table["site"] == "north"]
    assert straddling(sides, north["patient_id"]) == 0
    for _, tested in (sides == "test").groupby(north["diagnosis"].to_numpy()):
        assert abs(tested.sum() - 0.2 * len(tested)) <= 3


def test_a_run_records_its_choice_and_predict_does_without_the_column():
    with pytest.warns(fedtail.FedtailWarning, match='add group_column="none"'):
        result = run(data=CLINIC, **ROLES, rounds=1)
    assert result.summary["data"]["group_column"] == "patient_id"
    assert len(fedtail.load(result).predict(NAMELESS)) == 450
    with pytest.warns(fedtail.FedtailWarning, match="is taken as the patient"):
        assert run(data=CLINIC, **ROLES, rounds=1, out=result.path).summary == result.summary


def test_a_run_from_before_resumes_with_the_split_that_it_stored(monkeypatch):
    options = {"data": CLINIC, **ROLES, "out": "old"}
    with monkeypatch.context() as before:
        ungrouped = spec_of(NAMELESS)
        before.setattr(
            "fedtail.runs.prepare.make_split",
            lambda *_: make_split(ungrouped.dataset, ungrouped.config),
        )
        stored = run(**options, rounds=1).summary
    for fact in ("group_column", "protects_patients", "scaled_with_outliers"):
        del stored["data"][fact]
    Path("old/summary.json").write_text(json.dumps(stored))
    with pytest.warns(fedtail.FedtailWarning, match="keeps the split that it was begun with"):
        run(**options, rounds=2)
    assert (summary("old")["resumed_from"], summary("old")["data"]["split"]) == (
        1,
        stored["data"]["split"],
    )


@pytest.mark.slow
def test_a_promised_sensitivity_holds_on_new_rows_when_each_row_is_there_thrice():
    table, new = pd.concat([measurements(300)] * 3), measurements(2000, seed=1, share=1)
    result = fedtail.run(data=table, **ROLES, folds=5, workers=1, out="run")
    found = fedtail.load(result, sensitivity="ill=0.9").predict(new) == "ill"
    # A threshold from 60 cases has a standard error of 4 points.
    assert found.mean() > 0.82
