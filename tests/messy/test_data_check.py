"""What the check of the data warns of, and the options that mend it."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from messy_tables import ROLES, at, cells, clinics, labels, read, read_text, said, warnings_of
from sites import TABLE, DirectLink, consortium, edit, serve, withhold
from support import command, rows, run

import fedtail
from fedtail import FedtailError

pytestmark = pytest.mark.usefixtures("patient_clock")


def with_cells(column, value, count):
    table = clinics()
    table.loc[: count - 1, column] = value
    return table


@pytest.mark.parametrize("seed", range(5))
def test_a_clean_table_draws_no_warning(seed):
    assert warnings_of(clinics(seed=seed)) == []


@pytest.mark.parametrize(
    ("table", "warning"),
    [
        (
            at(clinics(), "west", weight=lambda kg: 2.2 * kg),
            r"west seems to use other units in 'weight'",
        ),
        (at(clinics(), "south", a=lambda a: 1000 * a), r"south seems to use other units in 'a'"),
        (
            at(clinics(), "west", weight=lambda _: 0),
            r"at west, 'weight' is always 0.*weight@west=0",
        ),
        (at(clinics(), "west", b=lambda b: b - 30), r"west lies far from the other sites in 'b'"),
        (at(clinics(), "west", y=lambda y: y + "!"), r"any of the classes of west.*y@west:OLD=NEW"),
        (at(clinics(), "south", sex=lambda s: s + "x"), r"categories in 'sex' of south"),
        (with_cells("a", -999, 9), r"-999 stands apart .* 'a' .* data.missing=a=-999"),
        (with_cells("weight", 0, 9), r"0 stands apart .* 'weight'"),
        (with_cells("weight", -1, 9), r"-1 stands apart .* 'weight'"),
        (with_cells("weight", 1e37, 5), r"'weight' .* out to about 1.06e\+37"),
        (clinics().assign(grade=np.resize([1, 2, 3] * 9 + [65500], 300)), r"'grade' .* 65,500"),
        (clinics().assign(grade=np.resize([0, 1, 2, 3, 9], 300)), r"9 stands apart .* 'grade'"),
        (with_cells("weight", 65500, 5), r"far from all the others: 'weight' .* data.missing"),
        (clinics().assign(ward=lambda t: t["y"] + " ward"), r"label can be read off 'ward'"),
        (
            clinics().assign(bill=lambda t: t["y"].str.len() * (t["y"] != "well") + t["a"] / 99),
            "read off 'bill'",
        ),
        (
            clinics().assign(n=np.random.default_rng(0).permutation(300) * 7),
            "no two rows share a 'n'",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_wrong_is_named(table, warning):
    assert re.search(warning, " ".join(warnings_of(table)))


@pytest.mark.parametrize(
    "values", [range(10), [0, 3, 6, 9], [0.5, 1.5, 4.5, 9], [*[0, 1, 2, 3] * 40, 9]]
)
def test_a_nine_that_may_well_be_a_measurement_draws_no_warning(values):
    assert warnings_of(clinics().assign(grade=np.resize(values, 300))) == []


def test_a_repeating_identifier_is_left_out():
    table = read(clinics().assign(patient_nbr=np.arange(300) // 2 * 7), client_column="site")
    assert [column.name for column in table.columns] == ["a", "b", "sex", "weight"]


def test_a_site_that_writes_true_for_1_shares_no_class():
    table = clinics().assign(y=lambda t: (t["y"] == "well").astype(str))
    table = at(table, "west", y=lambda y: y.map({"True": "1", "False": "0"}))
    assert "west has '0', '1', where north has 'False', 'True'" in warnings_of(table)[0]


def test_one_hot_siblings_of_the_label_are_named_and_can_be_the_label():
    table = clinics()
    spread = table.assign(**{name: (table["y"] == name) * 1.0 for name in ("ill", "rare", "well")})
    spread = spread.drop(columns="y")
    assert "'rare', 'well' give the label away" in " ".join(warnings_of(spread, label="ill"))
    joined = read(spread, label="ill, rare,well", client_column="site")
    assert (labels(joined), cells(joined)) == (
        table["y"].tolist(),
        cells(read(table, client_column="site")),
    )
    prefixed = spread.rename(columns={name: f"dx_{name}" for name in ("ill", "rare", "well")})
    assert labels(read(prefixed, label="dx_*")) == ("dx_" + table["y"]).tolist()
    model = fedtail.load(run(data=spread, label="ill,rare,well", rounds=1))
    with pytest.raises(FedtailError, match=r"row 1: ill, rare.* are all marked"):
        model.evaluate(spread.assign(ill=1, rare=1))


def test_the_warning_is_in_partition_run_and_report_and_its_flag_mends_it(reports):
    at(clinics(), "west", weight=lambda _: 0).to_csv("t.csv", index=False)
    flags = ["--data", "t.csv", "--label", "y", "--client-column", "site"]
    warning = "at west, 'weight' is always 0"
    printed = command("partition", *flags)[2]
    assert warning in printed
    assert warning in command("run", *flags, "--method", "fedavg", "--rounds", 1, "--out", "r")[2]
    assert "is always 0" in Path("r/report.html").read_text(encoding="utf-8")
    mend = shlex.split(re.search(r"add (--set \S+)\.", printed)[1])
    assert "always 0" not in command("partition", *flags, *mend)[2]


MENDS = {
    "data.map": [
        "y@west:W=well",
        "y@west:I=ill",
        "y@west:R=rare",
        "sex@south:f=m",
        "sex@south:m=f",
    ],
    "data.rescale": "weight@west=0.5,-10",
    "data.missing": "b=-9",
}


def spoilt(table):
    table = table.fillna({"b": -9.0})
    table = at(table, "west", y=lambda y: y.str[0].str.upper(), weight=lambda kg: 2 * (kg + 10))
    return at(table, "south", sex=lambda sex: sex.map({"f": "m", "m": "f"}))


@pytest.mark.parametrize("in_files", [False, True])
def test_mends_give_the_clean_table_s_model_and_apply_to_new_rows(in_files):
    clean = with_cells("b", np.nan, 20).sort_values("site", kind="stable")
    data, options = spoilt(clean), {**ROLES, "set": MENDS}
    if in_files:
        Path("sites").mkdir()
        for site, part in data.groupby("site"):
            part = part.rename(columns={"a": "alpha"} if site == "south" else {})
            part.drop(columns="site").to_csv(f"sites/{site}.csv", sep=";", decimal=",", index=False)
        data, options = "sites", {"label": "y", "set": MENDS | {"data.rename": "alpha@south=a"}}
    mended = fedtail.load(run(data=data, **options))
    expected = fedtail.load(run(data=clean, **ROLES)).predict_proba(clean)
    found = mended.predict_proba(spoilt(clean), client_column="site")
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.warns(UserWarning, match="do not say their site"):
        mended.predict(clean.drop(columns="site"))


def test_a_mark_for_one_column_leaves_the_others_and_the_usual_marks():
    table = read_text("a,b,y\n9.0,9,u\nNA,1,v\n1,2,u\n", missing=["a=9"])
    np.testing.assert_array_equal(table.inputs, [[np.nan, 9], [np.nan, 1], [1, 2]])


def test_a_mend_that_finds_nothing_says_so():
    assert "No cell of 'y' holds 'X' at west" in said(
        read(clinics(), client_column="site", map=["y@west:X=ill"])
    )


@pytest.mark.parametrize(
    ("mend", "message"),
    [
        ({"data.rescale": "wieght=2"}, "Unknown column 'wieght'. Did you mean 'weight'"),
        ({"data.missing": "a@wets=2"}, "Unknown site 'wets'. Did you mean 'west'"),
        ({"data.rescale": "sex=2"}, "holds no numbers"),
        ({"data.rescale": "a=none"}, "COLUMN=FACTOR"),
        ({"data.map": "sex=m"}, "COLUMN:OLD=NEW"),
        ({"data.rename": "a=b"}, "has a column 'b'"),
        ({"data.rename": "a@west=c"}, "one header for all sites"),
    ],
)
def test_a_mend_that_cannot_be_meant_is_refused(mend, message):
    with pytest.raises(FedtailError, match=message):
        run(data=clinics(), **ROLES, set=mend)


def test_arrays_have_no_columns_to_mend():
    with pytest.raises(FedtailError, match="names a column of a table"):
        run(data=(np.eye(8), [0, 1] * 4), set={"data.rescale": "x0=2"})


IN_ML = at(TABLE, "south", **{"lung volume": lambda litres: 1000 * litres})


def test_real_sites_are_checked_and_a_site_s_own_file_mends_it():
    files = consortium("fedavg", "--rounds", "1", table=IN_ML)
    warning = "south seems to use other units in 'lung volume'"
    assert warning in " ".join(serve(DirectLink(files))["data"]["notices"])
    edit(files[1], rescale=["lung volume=0.001"])
    assert "other units" not in " ".join(serve(DirectLink(files), "again")["data"]["notices"])


def test_a_site_that_allows_no_more_than_in_release_1_sends_no_more_and_keeps_the_old_scaling():
    files = consortium("fedavg", "--rounds", "1", table=IN_ML)
    withhold(files[1], "column histograms", "column summaries")
    assert "allow: column histograms, column summaries" in str(serve(DirectLink(files))["data"])
    sent = rows("d/sites/south/sent.csv")
    assert not {"column histograms", "column summaries", "category counts"} & {
        r["item"] for r in sent
    }
    assert "padded" not in str(sent)
    assert fedtail.load("out")._metadata.preprocessing.ranges == ()


def test_an_excluded_real_site_does_not_shape_the_scaling():
    flags = ("--rounds", "1", "--set", "exclude.clients=south")
    serve(DirectLink(consortium("fedavg", *flags, table=at(TABLE, "south", town=lambda _: "x"))))
    columns = fedtail.load("out")._metadata.preprocessing.columns
    assert [c.categories for c in columns if c.name == "town"] == [["", "bern", "genève"]]
