from pathlib import Path

import numpy as np
import pytest

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.read import sources
from fedtail.events import texts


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
    assert texts(table.notices) == [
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
        ("x,y,y\n1,2,a\n", "y", "more than one column named 'y'"),
        ("x,y\n1,a\n2,b,3\n", "y", "row 3: 3 cells"),
        ("x,y\n1,a\ninf,b\n", "y", "row 3: 'inf' in the number column 'x' is infinite"),
        ("x,y\n" + "1,a\n2,b\n" * 10 + "3O,a\n", "y", "row 22: '3O' .* is not a number"),
        ("x,y\n" + "".join(f"1,{n}.5\n" for n in range(50)), "y", "takes 50 values in 50 rows"),
    ],
)
def test_refusals_name_the_cause(text, label, message):
    with pytest.raises(FedtailError, match=message):
        load(text, label)


def column(*cells, separator=",", **options):
    """The values and the column that fedtail makes of these cells."""
    rows = [f'"{cell}"{separator}{"ab"[index % 2]}{separator}7' for index, cell in enumerate(cells)]
    table = load("\n".join([separator.join("xyz"), *rows]), **options)
    return table.inputs[:, 0].tolist(), table.columns[0]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,5", "2", "-0,25"], [1.5, 2, -0.25]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1 234 567,5", "12\u00a0000"], [1234567.5, 12000]),
        (["1'234.5", "\u22123", "+4e2"], [1234.5, -3, 400]),
        (["12%", "$5.50", "(7)", "3 €"], [0.12, 5.5, -7, 3]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["TRUE", "no", "Y", "0"], [1, 0, 1, 0]),
        (["1", "None", "-", "n/a"], [1, np.nan, np.nan, np.nan]),
        (["1970-01-02", "1970/1/3 12:00", "1970-01-02T01:00:00+01:00"], [1, 2.5, 1]),
        (["13/01/1970", "02/01/1970"], [12, 1]),
        (["1/13/1970", "2/1/70 6:00 PM"], [12, 31.75]),
        (["02.01.1970", "3 Jan 1970", "Jan 4, 1970", "01-Jan-00"], [1, 2, 3, 10957]),
    ],
)
def test_cells_as_people_write_them(cells, values):
    np.testing.assert_allclose(column(*cells)[0], values)


@pytest.mark.parametrize(
    ("cells", "separator", "message", "option", "values"),
    [
        (["1,234", "5"], ",", "row 2: '1,234' .* a thousands", {"decimal": "."}, [1234, 5]),
        (["5", "1.234"], ";", "row 3: '1.234' .* a thousands", {"decimal": ","}, [5, 1234]),
        (["987", "1.200"], "\t", "row 3: '1.200' .* a thousands", {"decimal": "."}, [987, 1.2]),
        (["1/2/1970", "2/1/1970"], ",", "day or the month", {"date_order": "day-first"}, [31, 1]),
        (["1"] * 9 + ["x5"], ",", "row 11: 'x5' .* not a number", {"missing": ["x5"]}, [1] * 9),
    ],
)
def test_what_is_ambiguous_is_refused_until_an_option_settles_it(
    cells, separator, message, option, values
):
    with pytest.raises(FedtailError, match=message):
        column(*cells, separator=separator)
    assert column(*cells, separator=separator, **option)[0][: len(values)] == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "3,5"], "row 4: '3,5' in 'x' has another decimal mark"),
        (["2024-02-30", "2024-01-01"], "row 2: '2024-02-30' .* is not a date"),
        (["13/1/2024", "1/13/2024"], "day or the month"),
        ([*range(0, 90, 3), *["V27"] * 20], "row 32: 'V27' .* is not a number"),
    ],
)
def test_columns_that_contradict_themselves(cells, message):
    with pytest.raises(FedtailError, match=message):
        column(*cells)


def test_another_column_settles_the_decimal_mark():
    assert load("a;b;y\n1,234;0,5;u\n2,000;1;v\n").inputs[:, 0].tolist() == [1.234, 2]


def test_stages_and_sexes_are_categories():
    assert column("1", "2", "3a", "3A")[1].categories == ["1", "2", "3A"]
    assert column("F", "M", "f")[1].categories == ["F", "M"]
    assert column("10", "9", "9.0", categorical=["x"])[1].categories == ["9", "10"]


def test_identifiers_are_left_out_unless_kept():
    text = "Unnamed: 0,n,record_id,ward_id,name,income,y\n" + "".join(
        f"{7 * i},{i + 1},{i // 2 * 13},{i % 3},name {i},{i * i},{'ab'[i % 2]}\n" for i in range(60)
    )
    table = load(text)
    assert [own.name for own in table.columns] == ["income", "ward_id"]
    assert "'n', 'Unnamed: 0': it looks like a saved row index" in table.notices[0].text
    assert "'name', 'record_id': it looks like an identifier" in table.notices[1].text
    assert "--text" not in " ".join(texts(table.notices))
    kept = load(text, keep=["record_id"], ignore=["Income,ward id"])
    assert [own.name for own in kept.columns] == ["record_id"]
    with pytest.raises(FedtailError, match=r"For --ignore: .* Did you mean 'income'"):
        load(text, ignore=["incom"])


def test_labels_in_other_spellings_are_one_class_unless_names_are_exact():
    text = "x,y\n1,flu\n2,Flu \n3,flu\n4,cold\n"
    assert (list(load(text).classes), load(text).labels.tolist()) == (["cold", "flu"], [1, 1, 1, 0])
    assert "'Flu' as 'flu'" in load(text).notices[0].in_full
    assert list(load(text, exact_names=True).classes) == ["cold", "Flu", "flu"]


def test_na_is_a_class_among_names_and_a_gap_among_numbers():
    named = "x,y\n1,EU\n2,NA\n3,None\n4,?\n"
    assert list(load(named).classes) == ["EU", "NA", "None"]
    assert "'NA' is a class here" in load(named).notices[1].text
    assert list(load(named, missing=["NA", "?"]).classes) == ["EU", "None"]
    assert list(load("x,y\n1,0.0\n2,NA\n3,1.0\n").classes) == ["0", "1"]


def test_an_unclosed_quote_does_not_swallow_rows():
    with pytest.raises(FedtailError, match="row 3: a quote is never closed"):
        load('y,x\na,1\nb,"2\na,3\nb,4\n')


@pytest.mark.parametrize(
    ("limit", "message"),
    [("CLASSES", "3 classes"), ("COLUMNS", "3 columns"), ("FILE_BYTES", "bytes")],
)
def test_limits_are_stated(monkeypatch, limit, message):
    monkeypatch.setattr(f"fedtail.data.limits.{limit}", 2)
    with pytest.raises(FedtailError, match=f"{message}, and fedtail takes at most 2"):
        load(f"x,{limit},y\n1,1,a\n2,2,b\n3,3,c\n")


def test_a_last_row_that_starts_with_total_is_data_if_it_is_complete():
    assert len(load("surgery,x,y\npartial,1,a\ntotal,2,b\n").labels) == 2
