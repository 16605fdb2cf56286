import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PATIENTS, patients, prepared, run

from fedtail import FedtailError
from fedtail.data import names
from fedtail.data.dataset import TEST, TRAIN, UNUSED, Dataset
from fedtail.data.split import holdout
from fedtail.data.split.assignment import make_split
from fedtail.events import texts

TABLE = patients(300)


def split(table=TABLE, **options):
    return prepared(data=table, **PATIENTS | options).split


def test_a_patient_is_on_one_side_at_every_site():
    sides = pd.Series(split(group_column="patient_id", validation=0.2).sides)
    assert sides.groupby(TABLE["patient_id"]).nunique().max() == 1
    assert sides.value_counts(normalize=True).sort_index().tolist() == pytest.approx(
        [0.64, 0.16, 0.2], abs=0.08
    )
    north = TABLE["site"] == "north"
    ready = prepared(data=TABLE[north], **PATIENTS, group_column="patient_id", validation=0.2)
    config = ready.setup.config
    alone = make_split(ready.split.dataset, config, sees_all=False, ids_are_shared=True).sides
    assert alone.tolist() == sides[north].tolist()


@given(st.integers(0, 999), st.floats(0.05, 0.95))
def test_groups_never_straddle_and_no_class_leaves_training(seed, share):
    rng = np.random.default_rng(seed)
    groups, labels = names.hashes(map(str, rng.integers(0, 15, 30))), rng.geometric(0.4, 30)
    sides = np.full(30, TRAIN)
    dataset = Dataset("table", labels, labels, [], groups=groups)
    holdout.stratified_groups(dataset, sides, TEST, share, seed)
    holdout.keep_each_class(dataset, sides, np.ones(30, bool))
    assert not set(groups[sides == TRAIN]) & set(groups[sides == TEST])
    assert set(labels[sides == TRAIN]) == set(labels)


def test_a_whole_site_is_held_out_with_its_patients():
    south = (TABLE["site"] == "south").to_numpy()
    assert ((split(test_client="South").sides == TEST) == south).all()
    grouped = split(test_client="south", group_column="patient_id")
    shared = TABLE["patient_id"].isin(TABLE["patient_id"][south]).to_numpy() & ~south
    assert ((grouped.sides == UNUSED) == shared).all()
    assert f"Left out {shared.sum()} training samples that are" in " ".join(
        texts(grouped.notices())
    )
    with pytest.raises(FedtailError, match="Did you mean 'south'"):
        split(test_client="sout")


def test_test_data_is_read_under_the_training_columns():
    test = TABLE[:40].drop(columns="site").assign(town="basel").iloc[:, ::-1]
    result = run(data=TABLE[40:], test_data=test, group_column="none", **PATIENTS)
    assert result.summary["partition"]["test"] == 40
    assert sum(map(sum, result.summary["partition"]["counts"].values())) == 260
    with pytest.raises(FedtailError, match="lacks these columns: marker"):
        run(data=TABLE, test_data=test.drop(columns="marker"), **PATIENTS)


def test_duplicates_and_thin_classes_are_warned_of():
    notices = " ".join(
        texts(split(TABLE[10:], test_data=TABLE[:17], group_column="none").notices())
    )
    assert "7 of the 17 test samples are exact duplicates" in notices
    thin = sum(TABLE["diagnosis"][:17] == "asthma")
    assert f"too few test samples to judge these classes: asthma ({thin})" in notices


def test_simulated_clients_replace_a_folder_s_own():
    frames = {site: rows.drop(columns="site") for site, rows in TABLE.groupby("site")}
    found = split(frames, client_column=None, clients=2)
    assert (list(found.clients), set(found.owners[found.sides == TEST])) == (["c0", "c1"], {-1})
