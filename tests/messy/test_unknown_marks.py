"""Where an empty cell means no, a mark that means unknown stays unknown."""

import pytest
from messy_tables import read_text

from fedtail import FedtailError
from fedtail.data.targets import NO, UNKNOWN, YES


@pytest.mark.parametrize(
    ("mark", "options"),
    [("-1", {"missing": ["-1"]}), ("-1.0", {"missing": ["a=-1"]}), ("?", {}), ("Unknown", {})],
)
@pytest.mark.parametrize("last", ["", "0"])
def test_in_columns_of_marks(mark, options, last):
    content = f"x,a,b\n1,1,1\n2,{mark},1\n3,{last},\n"
    table = read_text(content, label="a,b", empty_label="no", **options)
    assert table.labels.tolist() == [[YES, YES], [UNKNOWN, YES], [NO, NO]]


def test_na_is_an_empty_cell_only_in_a_column_that_has_no_others():
    table = read_text("x,a,b\n1,1,1\n2,NA,NA\n3,0,\n", label="a,b", empty_label="no")
    assert table.labels.tolist() == [[YES, YES], [NO, UNKNOWN], [NO, NO]]


def test_in_joined_names():
    options = {"label_separator": "|", "empty_label": "no", "missing": ["pending"]}
    table = read_text("x,y\n1,a|b\n2,pending\n3,\n", **options)
    assert table.labels.tolist() == [[YES, YES], [NO, NO]]
    assert table.inputs[:, 0].tolist() == [1, 3]


def test_every_column_with_an_odd_mark_is_named():
    with pytest.raises(FedtailError, match=r"(?s)'-1' in the label column 'a'.*'2' in .* 'b'"):
        read_text("x,a,b\n1,1,2\n2,-1,1\n", label="a,b")
