"""Tables are read as their owners see them: merged cells, formulas, and headers of several rows."""

import datetime as dt
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import xlwt
from messy_tables import cells, labels, read, read_for, read_text, said
from numpy.testing import assert_equal

from fedtail import FedtailError
from fedtail.data.dataset import Column, Form


def workbook(rows, *merged, name="t.xlsx"):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for span in merged:
        book.active.merge_cells(span)
    book.save(name)
    return name


def with_xml(name, old, new):
    """The workbook with some of its sheet's XML replaced, as other programs would write it."""
    with zipfile.ZipFile(name) as source, zipfile.ZipFile("changed.xlsx", "w") as changed:
        for member in source.namelist():
            content = source.read(member).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            changed.writestr(member, content.replace(old, new))
    return "changed.xlsx"


VISITS = [["age", "dose", "y"], [61, 1, "a"], [None, 2, None], [47, 3, "b"], [None, 4, "a"]]


def test_a_merged_cell_holds_for_its_range_but_a_title_or_footer_is_no_row():
    rows = [["Visits in 2020"], *VISITS, ["Made by us"]]
    table = read(workbook(rows, "A1:C1", "A3:A4", "C3:C4", "A7:C7"))
    assert_equal(cells(table), {"age": [61, 61, 47, np.nan], "dose": [1, 2, 3, 4]})
    assert labels(table) == ["a", "a", "b", "a"]


def test_merged_cells_in_the_old_format():
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    for row, values in enumerate([["dose", "y"], [1, "a"], [2, "b"]]):
        for column, value in enumerate(values, start=1):
            sheet.write(row, column, value)
    sheet.write(0, 0, "age")
    sheet.write_merge(1, 2, 0, 0, 61)
    book.save("t.xls")
    assert cells(read("t.xls")) == {"age": [61, 61], "dose": [1, 2]}


def test_a_stored_model_reads_a_sheet_as_it_was_trained():
    rows = [["age", "stay"], [61, dt.timedelta(hours=5)], [None, dt.timedelta(hours=26)]]
    form = Form("table", (2,), [Column("age"), Column("stay", ["5:00:00"], "category")])
    expected = {"age": [61, np.nan], "stay": ["5:00:00", "1 day, 2:00:00"]}
    assert_equal(cells(read_for(form, workbook(rows, "A2:A3"))), expected)


@pytest.mark.parametrize("parts", [("upper", "lower"), (1, 2)])
@pytest.mark.parametrize("merged", [["B1:C1", "A1:A2"], ["B1:C1"], []])
def test_a_name_over_two_columns_is_joined_to_the_row_under_it(parts, merged):
    rows = [["y", "pressure", None], [None, *parts], ["a", 120, 80], ["b", 140, 80]]
    first, second = (f"pressure {part}" for part in parts)
    assert cells(read(workbook(rows, *merged))) == {first: [120, 140], second: [80, 80]}


def test_formulas_need_their_saved_values():
    name = workbook([["x", "half", "y"], [4, "=A2/2", "a"], [4, "=A3/2", "b"]])
    for unsaved in (name, with_xml(name, b"<v></v>", b"<v>0</v>")):
        with pytest.raises(
            FedtailError, match="'half' has formulas with no saved value, in rows 2"
        ):
            read(unsaved)
    table = read(name, ignore=["half"])
    assert cells(table) == cells(read_for(table.form, name)) == {"x": [4, 4]}
    assert cells(read(with_xml(name, b"<v></v>", b"<v>2</v>")))["half"] == [2, 2]


def test_a_stored_number_is_not_parsed_with_the_decimal_mark_of_text():
    name = workbook([["x", "y"], [1.001, "a"], ["2,5", "b"], ["1.003", "b"]])
    assert cells(read(name, decimal=",")) == {"x": [1.001, 2.5, 1003]}


@pytest.mark.parametrize("row", [3, 115])
def test_a_cell_beside_the_table_is_left_out(row):
    rows = [["x", "y"], *([n % 7, "ab"[n % 2]] for n in range(120))]
    rows[row] += [None, "check this"]
    table = read(workbook(rows))
    assert cells(table) == {"x": [n % 7 for n in range(120)]}
    assert "no header" in said(table)


def test_a_column_with_no_name_is_an_index_only_if_it_looks_like_one():
    rows = "".join(f"{n % 30},{60 + n * 7 % 20},{n * n / 8},1,2,{n % 2}\n" for n in range(90))
    assert list(cells(read_text(",,,a,b,y\n" + rows))) == ["a", "b", "Unnamed: 1", "Unnamed: 2"]


WORDS = "never,low,well\noften,high,ill\n" * 10
NUMBERS = "1.5,70,well\n2.5,80,ill\n" * 10
IMPORT_IDS = ",".join(f'"{{""ImportId"":""QID{n}""}}"' for n in range(3)) + "\n"


@pytest.mark.parametrize("body", [WORDS, NUMBERS], ids=["words", "numbers"])
@pytest.mark.parametrize("more", ["", IMPORT_IDS], ids=["one", "two"])
def test_rows_of_descriptions_are_skipped(body, more):
    table = read_text(f"p,q,y\nHow often?,How strong?,Final outcome\n{more}{body}")
    assert labels(table) == ["well", "ill"] * 10
    assert "Skipped more rows of the header" in said(table)


@pytest.mark.parametrize(
    "content",
    ["daily,low,rare\n" + WORDS, "Refused,Unknown,rare\n" + NUMBERS, "<1,,rare\n" + NUMBERS],
)
def test_an_unusual_first_patient_is_no_header(content):
    assert labels(read_text("p,q,y\n" + content))[0] == "rare"


def test_a_line_break_in_the_first_name_adds_no_row():
    table = read_text('"smoking\nstatus",q,y\n' + WORDS)
    assert (labels(table), list(cells(table))) == (["well", "ill"] * 10, ["q", "smoking\nstatus"])


ARFF = (
    "@relation r\n@attribute 'Crohn\\'s, 5%' {no, yes}\n@attribute n numeric\n"
    "@attribute note string\n@attribute y {a,b}\n@data\n"
)


@pytest.mark.parametrize(
    "rows",
    [
        "no,0,'it\\'s, 5%',a % remark\nyes,1.5,\"b c\",b, {2}\nno\t?\tz\ta\n",
        "{2 'it\\'s, 5%'}\n{0 yes, 1 1.5, 2 \"b c\", 3 b}, {2}\n{1 ?,2 z}\n",
    ],
    ids=["full", "sparse"],
)
def test_the_grammar_of_arff(rows):
    table = read_text(ARFF + rows, "t.arff")
    expected = {"Crohn's, 5%": [0, 1, 0], "n": [0, 1.5, np.nan], "note": ["it's, 5%", "b c", "z"]}
    assert_equal(cells(table), expected)
    assert labels(table) == ["a", "b", "a"]


def test_advice_names_the_real_cause():
    Path("records").mkdir()
    Path("records/r.hea").write_text("r 1 100 2\n")
    Path("records/r.dat").write_bytes(b"\xff\xfe\x81\x00")
    for source in ("records", "records/r.dat"):
        with pytest.raises(FedtailError, match=r"WFDB records.*\.npz"):
            read(source)
    Path("t.jsonl").write_bytes('{"x": "è", "y": 0}\n{"x": "e", "y": 1}\n'.encode("cp1252"))
    with pytest.raises(FedtailError, match=r"data\.encoding=windows-1252"):
        read("t.jsonl")
    assert cells(read("t.jsonl", encoding="windows-1252")) == {"x": ["è", "e"]}
