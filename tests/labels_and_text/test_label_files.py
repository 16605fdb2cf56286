"""Every way to write several labels gives the same marks."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from findings import FINDINGS, findings
from formats import write_ptbxl
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import prepared

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST
from fedtail.data.read import sources
from fedtail.data.targets import MultiTarget
from fedtail.events import texts

MARKS = [[1, 0, 1], [0, 0, 0], [0, 1, -1], [1, 1, 0]]


def read(text, label="dx_*", **options):
    Path("t.csv").write_text(text, encoding="utf-8")
    return sources.load(Data(source="t.csv", label=label, **options))


def from_python(data, **options):
    return sources.load(Data(source="<data>", **options), {"<data>": data})


@pytest.mark.parametrize(
    "text",
    [
        "x,dx_a,dx_b,dx_c\n.1,1,0,1\n.2,0,0,0\n.3,0,1,\n.4,1,1,0\n",
        "dx_c;x;dx_b;dx_a\r\n1,0;0,1;0,0;1,0\r\n0,0;0,2;0,0;0,0\r\nNA;0,3;1,0;0,0\r\n0,0;0,4;1,0;1,0\r\n",
        "\ufeffx,dx_a,dx_b,dx_c\n.1,Yes,no,TRUE\n.2,n,N,false\n.3,0,y,?\n.5,,,\n.4,1,1,0\n",
    ],
)
@pytest.mark.parametrize("label", ["dx_*", "dx_c,DX_A, dx_b"])
def test_columns_of_marks_as_people_save_them(text, label):
    dataset = read(text, label)
    assert (dataset.labels.tolist(), dataset.classes) == (MARKS, ["dx_a", "dx_b", "dx_c"])
    assert dataset.inputs[:, 0].tolist() == [0.1, 0.2, 0.3, 0.4]


def test_exactly_one_mark_a_row_is_one_class_unless_the_options_say_otherwise():
    text = "x,dx_a,dx_b\n.1,1,\n.2,0,1\n.3,1,0\n"
    assert read(text).labels.tolist() == [0, 1, 0]
    assert read(text, multi_label=True).labels.tolist() == [[1, -1], [0, 1], [1, 0]]
    assert read(text + ".4,0,0\n", empty_label="no").labels[[0, 3]].tolist() == [[1, 0], [0, 0]]


def test_joined_names_and_the_hint_that_suggests_their_separator():
    text = "x,dx\n.1,a|c\n.2,|\n.3, B \n.5,\n.4,b| A|b\n.6,c\n.7,a\n.8,b\n"
    dataset = read(text, "dx", label_separator="|")
    assert dataset.classes == ["a", "b", "c"]
    assert dataset.labels[:4].tolist() == [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 0]]
    assert "Left out 1 row with no label (row 5)." in texts(dataset.notices)
    assert read(text, "dx", label_separator="|", empty_label="no").labels[3].tolist() == [0, 0, 0]
    hint = texts(read("x,dx\n.1,a;b\n.2,a\n.3,b\n", "dx").notices)
    assert hint == [
        "Labels such as 'a;b' look like several joined. If so, add --label-separator ';'"
    ]
    assert not read('x,dx\n.1,"flu, mild"\n.2,"cold, bad"\n', "dx").notices


@pytest.mark.parametrize("separator", ",|")
@pytest.mark.parametrize("write", [list, str, json.dumps, lambda names: str(np.array(names))])
def test_lists_of_labels_as_programs_write_them(write, separator):
    lists = [["a, mild", "b's"], [], ["b's"]]
    frame = pd.DataFrame({"x": [0.1, 0.2, 0.3], "dx": list(map(write, lists))})
    listed = from_python(frame, label="dx", label_separator=separator)
    assert listed.classes == ["a, mild", "b's"]
    assert listed.labels.tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        ([["a"], ["b"]], {}, "holds lists. For several labels a row, add --label-separator"),
        (["a", "b"], {"multi_label": True}, "needs several columns"),
        (["a", "b\ud83d"], {}, "'dx' holds broken text"),
    ],
)
def test_a_label_column_that_cannot_be_read(cells, options, message):
    frame = pd.DataFrame({"x": [0.1, 0.2], "dx": pd.Series(cells, dtype=object)})
    with pytest.raises(FedtailError, match=message):
        from_python(frame, label="dx", **options)


@pytest.mark.parametrize(
    ("files", "options", "second_site"),
    [
        (["x,a,b\n.1,1,1\n", "x,a\n.2,1\n"], {"label": "a,b"}, [1, -1]),
        (["x,y\n.1,a+b\n", "x,y\n.2,a\n"], {"label": "y", "label_separator": "+"}, [1, 0]),
    ],
)
def test_a_column_that_a_site_lacks_is_unknown_and_a_name_that_it_lacks_is_no(
    files, options, second_site
):
    Path("sites").mkdir()
    for name, text in zip("pq", files, strict=True):
        Path(f"sites/{name}.csv").write_text(text)
    assert sources.load(Data(source="sites", **options)).labels.tolist() == [[1, 1], second_site]


def test_arrays_frames_and_npz_files():
    values = np.where(np.array(MARKS) < 0, np.nan, MARKS)
    inputs = np.arange(8.0).reshape(4, 2) / 7
    named = pd.DataFrame(values, columns=["p,q", "r*", "s"])
    np.savez("d.npz", x=inputs, y=values, classes=list(named))
    frame = pd.DataFrame(inputs, columns=["u", "v"])
    for dataset, classes in [
        (from_python((inputs, values)), ["0", "1", "2"]),
        (from_python((frame, values)), ["0", "1", "2"]),
        (from_python((frame.join(named), named)), list(named)),
        (sources.load(Data(source="d.npz")), list(named)),
    ]:
        assert (dataset.labels.tolist(), list(dataset.classes)) == (MARKS, classes)
        assert dataset.inputs.shape == (4, 2)
    with pytest.raises(FedtailError, match="0, 1, or NaN for unknown"):
        from_python((inputs, np.array(MARKS)))


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        ("dx_a,dx_b,x", {}, "row 2: '.1' in the label column 'x' is not 0 or 1"),
        ("dx_a,dx_b,fever", {}, "Unknown label column 'fever'"),
        ("dx_*", {"label_separator": "|"}, "--label-separator is for one column"),
        ("dx_*", {"client_column": "dx_a"}, "cannot be the label and a client"),
    ],
)
def test_bad_lists_of_labels(label, options, message):
    with pytest.raises(FedtailError, match=message):
        read("x,dx_a,dx_b\n.1,1,1\n.2,0,1\n", label, **options)


def test_ticks_with_no_zeros_are_not_taken_for_unknown_in_silence():
    ticks = findings().replace({name: {0: np.nan} for name in FINDINGS})
    with pytest.raises(FedtailError, match=r"data\.empty_label=no"):
        prepared(data=ticks, label="dx_*")


def test_ptbxl_keeps_records_with_several_diagnoses():
    folder, _ = write_ptbxl("ptb-xl", each=1)
    single = sources.load(Data(source=folder))
    several = sources.load(Data(source=folder, label="superclasses"))
    assert list(several.classes) == list(single.classes)
    assert sorted(several.labels.sum(axis=1)) == [1] * len(single.labels) + [2]
    statements = sources.load(Data(source=folder, label="statements"))
    assert len(statements.labels) == len(several.labels)
    assert (statements.labels.sum(axis=1) >= several.labels.sum(axis=1)).all()
    assert "IMI" in statements.classes


def test_splits_and_partitions_go_by_the_rarest_label():
    table = findings(600).drop(columns="site").fillna(0)
    split = prepared(data=table, label="dx_*", clients=4, alpha="iid").split
    is_rare = split.dataset.labels[:, 2] == 1
    assert abs((is_rare & (split.sides == TEST)).sum() - is_rare.sum() / 5) < 1
    assert np.ptp(split.counts[:, 2]) <= 1


@given(arrays(np.int8, (12, 3), elements=st.integers(-1, 1)), st.permutations([0, 1, 2]))
def test_tallies_add_up_and_follow_their_labels(marks, order):
    target, wider = MultiTarget("abc"), MultiTarget("abcd")
    tally = target.tally(marks)
    assert tally.tolist() == [*(marks == 1).sum(axis=0), *(marks == 0).sum(axis=0), 12]
    assert (target.tally(marks[:5]) + target.tally(marks[5:]) == tally).all()
    positions = np.array(order) + 1
    moved = wider.renumbered(marks, positions)
    assert (wider.tally(moved) == wider.placed(tally, positions)).all()
    for row, stratum in zip(marks, target.strata(marks), strict=True):
        held = [(tally[label], label) for label in range(3) if row[label] == 1]
        assert stratum == min(held, default=(0, 3))[1]
