from pathlib import Path

import numpy as np
import pytest

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data import sources


def load(text, label="y", **options):
    Path("table.csv").write_text(text, encoding="utf-8")
    return sources.load(Data(source="table.csv", label=label, **options))


def test_numbers_categories_and_empty_cells():
    table = load("site,age,kind,y\nb,40,u,NA\na,,v,None\na,?,,NA\n", client_column="site")
    assert list(table.classes) == ["NA", "None"]
    assert (list(table.sites), table.owners.tolist()) == (["a", "b"], [1, 0, 0])
    np.testing.assert_array_equal(table.inputs[:, 0], [40, np.nan, np.nan])
    assert [table.columns[1].categories[int(code)] for code in table.inputs[:, 1]] == ["u", "v", ""]


def test_numeric_labels_are_ordered_by_value():
    assert list(load("x,y\n1,10\n2,9\n3,2\n").classes) == ["2", "9", "10"]


def test_rows_that_are_left_out_are_counted_with_the_reason():
    table = load("site,x,y\na,1,u\na,2,\n,3,v\nb,4,v\n", client_column="site")
    assert table.inputs[:, 0].tolist() == [1, 4]
    assert list(table.notices) == [
        "Left out 1 row with no label (row 3).",
        "Left out 1 row with no client (row 4).",
    ]


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("x,diagnosis\n1,a\n2,b\n", "diagnosys", "Did you mean 'diagnosis'"),
        ("x,y\n1,a\n2,b\n", None, "Name the label column with --label"),
        ("x,y\n1,a\n2,a\n", "y", "only the class 'a'"),
        ("x,y\n", "y", "no rows"),
        ("x,x,y\n1,2,a\n", "y", "more than one column named 'x'"),
        ("x,y\n1,a\n2,b,3\n", "y", "row 3: 3 cells"),
        ("x,y\n1,a\ninf,b\n", "y", "row 3: 'inf' in the numeric column 'x' is infinite"),
        ("x,y\n" + "1,a\n2,b\n" * 10 + "3O,a\n", "y", "row 22: '3O' .* is not a number"),
        ("x,y\n" + "".join(f"1,{n}.5\n" for n in range(50)), "y", "takes 50 values in 50 rows"),
    ],
)
def test_refusals_name_the_cause(text, label, message):
    with pytest.raises(FedtailError, match=message):
        load(text, label)
