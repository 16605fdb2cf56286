"""A table, however it was saved, trains the same model as the clean file."""

import gzip
import zipfile
from functools import cache
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import torch
from support import PATIENTS, patients, run, weights

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.dataset import TEST
from fedtail.data.read import sources

TABLE = patients()


def saved(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def text(table=TABLE, **options):
    return table.to_csv(**{"index": False} | options)


def shouting():
    table = TABLE.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")
    for name in (" SITE ", " TOWN ", " DIAGNOSIS "):
        table[name] = table[name].str.upper() + " "
    return text(table)


def mixed_case():
    return text(
        TABLE.assign(
            diagnosis=[n.title() if i % 3 else n for i, n in enumerate(TABLE["diagnosis"])]
        )
    )


def workbook():
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"About": ["Made for a test"]}).to_excel(book, sheet_name="About")
        TABLE.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)
        book.sheets["Data"]["A1"] = "Patients by diagnosis"
    return "t.xlsx"


def parquet():
    TABLE.astype({"town": "category"}).set_axis(TABLE.index[::-1] ** 2).to_parquet("t.parquet")
    return "t.parquet"


def zipped():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("export/t.csv", text())
        archive.writestr("__MACOSX/export/._t.csv", "junk")
    return "t.zip"


FORMS = {
    "tabs": lambda: saved("t.tsv", text(sep="\t")),
    "decimal commas": lambda: saved("t.csv", text(sep=";", decimal=",", date_format="%d.%m.%Y")),
    "quoted decimal commas": lambda: saved("t.csv", text(decimal=",")),
    "sep line": lambda: saved("t.csv", "sep=|\n" + text(sep="|")),
    "bom and crlf": lambda: saved("t.csv", text(lineterminator="\r\n").encode("utf-8-sig")),
    "old mac": lambda: saved("t.csv", text(lineterminator="\r")),
    "utf-16": lambda: saved("t.txt", text(sep="\t").encode("utf-16")),
    "utf-16 without bom": lambda: saved("t.csv", text().encode("utf-16-be")),
    "windows-1252": lambda: saved("t.csv", text().encode("cp1252")),
    "title": lambda: saved("t.csv", "Export of site, by diagnosis\ndiagnosis,,,,,,,\n\n" + text()),
    "empty rows": lambda: saved("t.csv", text().replace("\n", "\n\n,,,,,,,\n")),
    "footer": lambda: saved("t.csv", text() + "Total,3,,,,,,120\nExported on Monday\n"),
    "index": lambda: saved("t.csv", text(index=True)),
    "index of R": lambda: saved("t.csv", text(index=True, index_label=False)),
    "trailing commas": lambda: saved("t.csv", text().replace("\n", ",\n")),
    "spaces": lambda: saved("t.csv", text().replace(",", " , ")),
    "capitals": lambda: saved("t.csv", shouting()),
    "mixed case": lambda: saved("t.csv", mixed_case()),
    "question marks": lambda: saved("t.csv", text(na_rep="?")),
    "NA": lambda: saved("t.csv", text(na_rep="NA")),
    "us dates": lambda: saved("t.csv", text(date_format="%m/%d/%Y")),
    "zeros and ones": lambda: saved("t.csv", text(TABLE.astype({"smoker": int}))),
    "other order": lambda: saved("t.csv", text(TABLE.iloc[:, ::-1])),
    "joined files": lambda: saved("t.csv", text(TABLE[:50]) + text(TABLE[50:])),
    "gzip": lambda: saved("t.csv.gz", gzip.compress(text().encode())),
    "zip": zipped,
    "xlsx": workbook,
    "parquet": parquet,
    "DataFrame": lambda: TABLE,
}


def trained(data, **options):
    return weights(run(data=data, rounds=2, **PATIENTS | options).path)


@cache
def trained_on_the_clean_file():
    return trained(saved("clean.csv", text()))


@pytest.mark.parametrize("form", FORMS)
def test_the_same_model(form):
    torch.testing.assert_close(trained(FORMS[form]()), trained_on_the_clean_file(), rtol=0, atol=0)


def by_site():
    Path("sites").mkdir()
    own = {site: rows.drop(columns="site") for site, rows in TABLE.groupby("site")}
    own["north"].to_excel("sites/north.xlsx", index=False)
    saved("sites/south.csv", text(own["south"].drop(columns="marker"), sep=";", decimal=","))
    own["zürich"].iloc[:, ::-1].to_parquet("sites/zürich.parquet")
    saved("sites/.DS_Store", "junk")
    saved("sites/README.txt", "One file a site.")
    return own


def test_a_file_or_a_frame_for_each_client_gives_the_same_model():
    frames, whole = by_site(), trained(TABLE)
    for data in ("sites", frames):
        torch.testing.assert_close(trained(data, client_column=None), whole, rtol=0, atol=0)
    notices = sources.load(Data(source="sites", label="diagnosis")).notices
    assert any("south.csv lacks 'marker'" in notice.text for notice in notices)


def test_a_misspelt_column_at_one_site_is_not_taken_for_a_new_one():
    saved("sites/south.csv", text(by_site()["south"].rename(columns={"smoker": "smokr"})))
    with pytest.raises(FedtailError, match=r"'smoker', where .*south.csv has 'smokr'"):
        sources.load(Data(source="sites", label="diagnosis"))


def test_files_named_for_sides_are_sides():
    Path("set").mkdir()
    saved("set/train.csv", text(TABLE[:100]))
    saved("set/test.csv", text(TABLE[100:]))
    dataset = sources.load(Data(source="set", label="diagnosis"))
    assert ((dataset.sides == TEST).sum(), list(dataset.sites)) == (20, [])


def test_workbooks_with_two_tables_or_none():
    book = openpyxl.Workbook()
    for title, value in (("2023", 1), ("2024", 2)):
        sheet = book.create_sheet(title)
        for row in (["x", "y"], [value, "a"], [value, "b"]):
            sheet.append(row)
    book.save("t.xlsx")
    with pytest.raises(FedtailError, match="several sheets: 2023, 2024"):
        sources.load(Data(source="t.xlsx", label="y"))
    assert sources.load(Data(source="t.xlsx", label="y", sheet="2024")).inputs.max() == 2
    for name, content, message in (
        ("t.xlsx", b"x,y", "damaged, locked or not what its name says"),
        ("t.xls", b"\xd0\xcf\x11\xe0", "not a readable workbook, or has a password"),
        ("t.parquet", b"x,y", "not a readable Parquet file"),
        ("t.csv.gz", gzip.compress(b"x,y\n1,a")[:-5], "Cannot unpack"),
    ):
        with pytest.raises(FedtailError, match=message):
            sources.load(Data(source=saved(name, content), label="y"))
