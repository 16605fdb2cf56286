"""One typed table gives the same data from every format that keeps types."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import xlwt
from messy_tables import cells, labels, read
from numpy.testing import assert_allclose

from fedtail.config.schema import Data
from fedtail.data import names
from fedtail.data.read import sources
from fedtail.data.read.reading import Reading

pyreadstat = pytest.importorskip("pyreadstat")
ROWS = 24
STAGES = {1: "early", 2: "late, 5%", 3: "très tard"}


def invented(seed):
    """Each column's values as Python holds them, with None for a gap."""
    rng = np.random.default_rng(seed)
    day = dt.datetime(1970, 1, 1)
    columns = {
        "level": (rng.normal(size=ROWS) * 10.0 ** rng.integers(-8, 9, ROWS)).tolist(),
        "ratio": (rng.integers(1001, 9999, ROWS) / 1000).tolist(),
        "visits": rng.integers(-5, 50, ROWS).tolist(),
        "smoker": (rng.random(ROWS) < 0.5).tolist(),
        "stage": rng.choice(list(STAGES.values()), ROWS).tolist(),
        "seen": [day + dt.timedelta(hours=n) for n in rng.integers(-9e4, 5e5, ROWS).tolist()],
        "stay": [dt.timedelta(minutes=n) for n in rng.integers(1, 9000, ROWS).tolist()],
    }
    for values in columns.values():
        values[rng.integers(ROWS)] = None
    return columns | {
        "patient": (10**13 + rng.integers(0, 9, ROWS)).tolist(),
        "y": ["ill", "well"] * (ROWS // 2),
    }


def meaning(value):
    """The number that a model should get for a value."""
    if isinstance(value, dt.datetime):
        return (value - dt.datetime(1970, 1, 1)) / dt.timedelta(days=1)
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    return np.nan if value is None else float(value)


def rows_of(columns):
    return list(zip(*columns.values(), strict=True))


def plain(columns):
    """The table for formats that have only numbers, text and dates."""
    numbers = {name: list(map(meaning, columns[name])) for name in ("smoker", "stay", "patient")}
    return pd.DataFrame(columns | numbers).fillna({"stage": ""})


def parquet(columns):
    pd.DataFrame(columns).to_parquet("t.parquet")
    return "t.parquet"


def json_lines(columns):
    written = columns | {"stay": [stay and stay.total_seconds() for stay in columns["stay"]]}
    records = (dict(zip(written, row, strict=True)) for row in rows_of(written))
    Path("t.jsonl").write_text("\n".join(json.dumps(record, default=str) for record in records))
    return "t.jsonl"


def xlsx(columns):
    book = openpyxl.Workbook()
    for row in [list(columns), *rows_of(columns)]:
        book.active.append(row)
    book.save("t.xlsx")
    return "t.xlsx"


def xls(columns):
    book = xlwt.Workbook()
    sheet = book.add_sheet("data")
    formats = {dt.datetime: "yyyy-mm-dd hh:mm", dt.timedelta: "[h]:mm"}
    for row, values in enumerate([list(columns), *rows_of(columns)]):
        for column, value in enumerate(values):
            style = xlwt.easyxf(num_format_str=formats.get(type(value), "General"))
            is_duration = isinstance(value, dt.timedelta)
            sheet.write(row, column, value / dt.timedelta(days=1) if is_duration else value, style)
    book.save("t.xls")
    return "t.xls"


def coded(columns):
    """The table with codes for its stages and its smokers, and their value labels."""
    frame = plain(columns)
    frame["stage"] = frame["stage"].map({label: code for code, label in STAGES.items()})
    frame["smoker"] = 2 - frame["smoker"]
    return frame, {"stage": STAGES, "smoker": {1: "Yes", 2: "No"}}


def spss(columns):
    frame, value_labels = coded(columns)
    formats = {"stay": "DTIME11"}
    pyreadstat.write_sav(
        frame, "t.sav", variable_value_labels=value_labels, variable_format=formats
    )
    return "t.sav"


def stata(columns):
    frame, value_labels = coded(columns)
    frame.to_stata("t.dta", write_index=False, value_labels=value_labels, version=118)
    return "t.dta"


def sas(columns):
    pyreadstat.write_xport(plain(columns), "t.xpt")
    return "t.xpt"


def arff(columns):
    kinds = {"stage": "string", "seen": "date", "y": "{ill,well}"}
    lines = [
        "@relation t",
        *(f"@attribute {n} {kinds.get(n, 'numeric')}" for n in columns),
        "@data",
    ]
    for row in plain(columns).itertuples(index=False):
        lines.append(",".join("?" if pd.isna(value) else f"'{value}'" for value in row))
    Path("t.arff").write_text("\n".join(lines), encoding="utf-8")
    return "t.arff"


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "save", [pd.DataFrame, pa.table, parquet, json_lines, xlsx, xls, spss, stata, sas, arff]
)
def test_every_format_gives_the_same_data(save, seed):
    columns = invented(seed)
    # A decimal comma is about text, so it must not change a number that the file stores.
    decimal = "," if seed % 2 else None
    table = read(save(columns), group_column="patient", decimal=decimal)
    found = cells(table)
    assert labels(table) == columns.pop("y")
    assert table.groups.tolist() == names.hashes(map(str, columns.pop("patient"))).tolist()
    assert found.pop("stage") == [stage or "" for stage in columns.pop("stage")]
    assert found.keys() == columns.keys()
    for name, values in columns.items():
        assert_allclose(found[name], list(map(meaning, values)), rtol=1e-14, err_msg=name)


IDS = {"id": [2**62 + 1, 2**62 + 2, None], "x": [0.5, 1.5, 2.5]}


def ids_as_json_lines():
    Path("t.jsonl").write_text("\n".join(map(json.dumps, pa.table(IDS).to_pylist())))
    return "t.jsonl"


@pytest.mark.parametrize(
    "source",
    [
        ids_as_json_lines,
        lambda: IDS,
        lambda: pa.table(IDS),
        lambda: pa.table(IDS).to_pylist(),
        lambda: pd.DataFrame(IDS | {"id": pd.array(IDS["id"], "Int64")}),
    ],
    ids=["JSON Lines", "columns", "Arrow", "records", "DataFrame"],
)
def test_long_ids_beside_a_gap_keep_every_digit(source):
    form = read(pd.DataFrame({"x": [0.5, 1.5], "y": [0, 1]})).form
    reading = Reading(Data(source=""), form, labelled=False, carry=["id"], cached=False)
    carried = sources.read(source(), reading).carried
    assert carried == {"id": ["4611686018427387905", "4611686018427387906", ""]}
