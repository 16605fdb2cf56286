"""Files as they are published: other formats, no header, codes, and typed columns."""

import datetime as dt
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st
from messy_tables import cells, clinics, labels, read, read_text, said

from fedtail import FedtailError
from fedtail.data.read.tables import text

TABLE = clinics(40).drop(columns="site")
ROWS = TABLE.to_csv(header=False, index=False)
ARFF = (
    "% a remark\n@RELATION r\n@attribute a numeric\n@attribute 'b' real\n@attribute weight real\n"
    "@attribute sex {f, m}\n@attribute y {well,ill,rare}\n\n@data\n% another\n"
)
KEEL = (
    "@relation r\n@attribute a real [-3.0, 7.0]\n@attribute b real[-3,7]\n@attribute weight real\n"
    "@attribute sex{f,m}\n@attribute y {well, ill, rare}\n@inputs a, b\n@outputs y\n@data\n"
)


def write_xls(path):
    book = xlwt.Workbook()
    book.add_sheet("notes").write(0, 0, "Made up")
    sheet = book.add_sheet("data")
    for row, values in enumerate([TABLE.columns, *TABLE.to_numpy()]):
        for column, value in enumerate(values):
            sheet.write(row, column, value)
    book.save(path)


def write_sav(path):
    coded = TABLE.assign(sex=(TABLE["sex"] == "m") + 1.0)
    value_labels = {"sex": {1.0: "f", 2.0: "m"}}
    pytest.importorskip("pyreadstat").write_sav(coded, path, variable_value_labels=value_labels)


WRITERS = {
    "t.data": lambda path: TABLE.to_csv(path, index=False),
    "t.arff": lambda path: Path(path).write_text(ARFF + ROWS.replace("well", "'well'")),
    "keel.dat": lambda path: Path(path).write_text(KEEL + ROWS.replace(",", ", ")),
    "arff.csv": lambda path: Path(path).write_text(ARFF + ROWS),
    "t.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "t.xls": write_xls,
    "t.dta": lambda path: TABLE.astype({"y": "category"}).to_stata(path, write_index=False),
    "t.sav": write_sav,
    "t.xpt": lambda path: pytest.importorskip("pyreadstat").write_xport(TABLE, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_table_also_in_a_zip(name):
    WRITERS[name](name)
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.write(name)
    for found in (read(name), read("t.zip")):
        assert labels(found) == TABLE["y"].tolist()
        assert cells(found) == TABLE.drop(columns="y").to_dict("list")


@pytest.mark.parametrize("name", ["t.arff", "t.jsonl", "t.dta", "t.sav", "t.xpt", "t.sas7bdat"])
def test_a_damaged_file_is_refused_by_its_format(name):
    with pytest.raises(FedtailError, match=r"is not a readable (ARFF|JSON|Stata|SPSS|SAS)"):
        read_text("not this format", name)


@pytest.mark.parametrize(
    "content",
    ["-0.25,85,85,u\n-1e-2,7,7,v\n", "  -2.5e-01  85   85 u \n  -1.0e-02   7  7 v \n"],
)
def test_a_table_with_no_header_loses_no_row(content):
    table = read_text(content, "t.data", label="4")
    assert cells(table) == {"1": [-0.25, -0.01], "2": [85, 7], "3": [85, 7]}
    assert (labels(table), "no header" in said(table)) == (["u", "v"], True)
    with pytest.raises(FedtailError, match="no header, so give the label column by its position"):
        read("t.data", label="class")


def test_words_with_no_header_and_numbers_as_a_header():
    assert len(read_text("lo,hi,u\nhi,hi,v\nlo,lo,u\n" * 3, label="3").labels) == 9
    assert list(cells(read_text("0,1,2\n5,6,1\n7,8,0\n", label="2"))) == ["0", "1"]
    assert list(cells(read_text("400,450,y\n5,6,u\n7,8,v\n"))) == ["400", "450"]
    assert list(cells(read_text("9,4\n5,1\n7,0\n", label="4", header=True))) == ["9"]


def test_a_repeated_name_gets_a_suffix():
    table = read_text("p,p,p.1,y\n1,2,3,u\n4,5,6,v\n")
    assert cells(table) == {"p": [1, 4], "p.1": [3, 6], "p.2": [2, 5]}
    assert "'p' as 'p.2'" in said(table)


def test_codes_stay_codes():
    table = read_text("code,y\n008.45,250.0\n262.01,250.00\n008.45,401.9\n")
    assert cells(table) == {"code": ["008.45", "262.01", "008.45"]}
    assert labels(table) == ["250.0", "250.00", "401.9"]
    assert cells(read("table.csv", keep=["code"])) == {"code": [8.45, 262.01, 8.45]}
    assert labels(read_text("x,y\n1,0.0\n2,0.00\n3,1.0\n4,1.00\n")) == ["0", "0", "1", "1"]


NUMBERS = st.lists(st.integers(2, 100), min_size=4, max_size=12)
DAY = np.timedelta64(1, "D")
#: For each type: a column of it from whole numbers, and what each number should be read as.
TYPES = {
    "int8": (lambda n: pd.Series(n, dtype="int8"), float),
    "nullable": (lambda n: pd.Series(n, dtype="UInt64"), float),
    "float16": (lambda n: pd.Series(n, dtype="float16") / 4, lambda n: n / 4),
    "thirds": (lambda n: pd.Series(n) / 3e7, lambda n: n / 3e7),
    "decimal": (lambda n: pd.Series([Decimal(k) / 8 for k in n]), lambda n: n / 8),
    "boolean": (lambda n: (pd.Series(n) > 50).astype("boolean"), lambda n: float(n > 50)),
    "categorical": (lambda n: pd.Series(n, dtype="category"), str),
    "interval": (
        lambda n: pd.Series(pd.IntervalIndex.from_arrays(n, np.add(n, 1), "left")),
        lambda n: f"[{n}, {n + 1})",
    ),
    "cut": (
        lambda n: pd.cut(pd.Series(n), [0, 50, 100]),
        lambda n: ["(0, 50]", "(50, 100]"][n > 50],
    ),
    "date": (lambda n: pd.Series([dt.date(1970, 1, 1) + dt.timedelta(k) for k in n]), float),
    "zoned": (
        lambda n: pd.Series(pd.to_datetime(n, unit="D", utc=True).tz_convert("Asia/Tokyo")),
        float,
    ),
    "period": (lambda n: pd.Series(pd.to_datetime(n, unit="D").to_period("D")), float),
    "duration": (
        lambda n: pd.Series(np.array(n) * DAY).astype("timedelta64[ms]"),
        lambda n: n * 86400.0,
    ),
    "time": (lambda n: pd.Series([dt.time(k // 60, k % 60) for k in n]), lambda n: n * 60.0),
    "arrow": (lambda n: pd.Series(n, dtype=pd.ArrowDtype(pa.int16())), float),
}


@pytest.mark.parametrize("kind", TYPES)
@settings(max_examples=12)
@given(NUMBERS)
def test_a_typed_column_keeps_its_meaning_in_a_frame_and_in_parquet(kind, numbers):
    make, meaning = TYPES[kind]
    frame = pd.DataFrame({"x": make(numbers), "y": np.arange(len(numbers)) % 2})
    expected = {"x": [meaning(number) for number in numbers]}
    assert cells(read(frame)) == expected
    if kind != "cut":  # Parquet has no categories of intervals.
        frame.to_parquet("t.parquet")
        assert cells(read("t.parquet")) == expected


def test_sparse_columns_and_ranges_as_the_label():
    frame = pd.DataFrame(
        {"x": pd.arrays.SparseArray([0, 3, 0]), "y": pd.cut([1, 9, 2], [0, 5, 10])}
    )
    assert (cells(read(frame)), labels(read(frame))) == (
        {"x": [0, 3, 0]},
        ["(0, 5]", "(5, 10]", "(0, 5]"],
    )


@pytest.mark.parametrize("values", [[[1], [2]], [{"a": 1}, {"a": 2}], [1j, 2j]])
def test_a_type_with_no_meaning_is_refused_by_name_and_can_be_ignored(values):
    frame = pd.DataFrame({"odd": values, "x": [1.5, 2.5], "y": [0, 1]})
    with pytest.raises(FedtailError, match="the column 'odd' holds"):
        read(frame)
    assert cells(read(frame, ignore=["odd"])) == {"x": [1.5, 2.5]}


CELLS = [
    "1",
    "-0.123456789",
    "1e-123456",
    "",
    "NA",
    " a ",
    '"b,c"',
    ' "d"',
    'e"f',
    '"g\nh"',
    "x",
    "Total",
]


@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [""], [",,"], ["x,z,y"], ["Made by us,,"], ["Total,3,"], ['1,2,"u']]),
)
def test_the_quick_reader_gives_what_the_careful_one_does(body, ending, footer):
    raw = ending.join(["x,z,y", *map(",".join, body), *footer, ""]).encode()

    def outcome():
        try:
            table = text.read_text(raw, "t", text.HeaderClues(["y"], None), None)
        except FedtailError as error:
            return str(error)
        columns = {name: field.cells() for name, field in table.fields.items()}
        return columns, table.rows.tolist(), list(table.notices)

    quick = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "read_if_clean", lambda *_: None)
        assert quick == outcome()


def test_a_clean_file_takes_the_quick_way(monkeypatch):
    monkeypatch.delattr(text, "from_rows")
    table = TABLE.assign(a=TABLE["a"] / 7)
    assert cells(read_text(table.to_csv(index=False))) == table.drop(columns="y").to_dict("list")
