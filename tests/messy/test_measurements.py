"""Numbers and dates as clinics write them: with words, limits, units and unknown parts."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from messy_tables import cells, read, read_for, read_text, said
from numpy.testing import assert_allclose, assert_equal

from fedtail import FedtailError
from fedtail.config.schema import Data
from fedtail.data.read.tables.columns import decide, profile
from fedtail.data.read.tables.frames import from_frame
from fedtail.data.subgroups import subgroupings, value_counts
from fedtail.events import NoticeKind, texts

NAN = np.nan
MANY = [3, 14, 15, 92, 65, 35, 89, 79]


def frame(*values):
    return pd.DataFrame({"x": list(map(str, values)), "y": np.arange(len(values)) % 2})


def column(*values, **options):
    return cells(read(frame(*values), **options))["x"]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ([1, 2, "Don't Know", "Refused to Answer"], [1, 2, NAN, NAN]),
        ([1.5, *["not done"] * 9, "#DIV/0!"], [1.5, *[NAN] * 10]),
        ([*MANY, *["weiß nicht"] * 9], [*MANY, *[NAN] * 9]),
        (["<5", 5, "≤ 5", ">200", ">=200", "< 0"], [4.95, 5, 5, 202, 200, -0.01]),
        (["<0,5", "0,5", "1,25"], [0.495, 0.5, 1.25]),
        ([89, "90 or older", "90+", "less than 1"], [89, 90, 90.9, 0.99]),
        (["060Y", "006M", "000D"], [60, 0.5, 0]),
        (["72 kg", "80.5kg", "<40 KG"], [72, 80.5, 39.6]),
        (["1 year", "2 years", "3 years", "4 years", 5], [1, 2, 3, 4, 5]),
        (["5.4 mmol/L", "37 mmol/l"], [5.4, 37]),
        (["61 лет", "70 лет"], [61, 70]),
        (["60 mL/min/1.73 m2", ">90 mL/min/1.73 m2"], [60, 90.9]),
        (["89 years", "90 years or older"], [89, 90]),
        ([*MANY, "*", "*"], [*MANY, NAN, NAN]),
        (["1970-02", "02/1970", "Feb 1970", "UN-FEB-1970", "1970-02-00"], [45] * 5),
        (["1970-01-02T12", "1971---15", "UN-UNK-1971"], [1.5, 547.5, 547.5]),
        (["06:30", "26:00:30"], [23400, 93630]),
        (["1970-01-05", "1970-02", "1971", "1970-02-UN"], [4, 45, 547.5, 45]),
        (["1970-01-05", "1970-01-06", "unknown"], [4, 5, NAN]),
    ],
)
def test_the_values(written, values):
    assert_allclose(column(*written), values)


@pytest.mark.parametrize(
    "written",
    [
        ["<30", "30-49", "50+"],
        ["18 to 24", "25 to 34"],
        [">7", ">8", "Norm"],
        ["1a", "1b", "2a", "3a"],
        ["1:40", "1:80", "1:160"],
        ["120/80", "130/80", "140/80", "150/80"],
        ["1", "2", "3", "other", "other"],
        ["Yes", "No", "Unknown"],
    ],
)
def test_what_only_looks_like_numbers_stays_categories(written):
    assert column(*written) == written


def test_different_units_are_categories_with_a_notice():
    table = read(frame(*[f"{n} {unit}" for n in MANY for unit in ("kg", "lb")]))
    assert table.columns[0].type == "category"
    assert "numbers with different units" in said(table)


def test_new_rows_may_lack_the_unit_and_may_not_have_another():
    form = read(frame(*["70 kg", "80 kg"] * 3)).form
    assert cells(read_for(form, frame(75, "76kg"))) == {"x": [75, 76]}
    with pytest.raises(FedtailError, match=r"'165 lb' .* is not a number in kg"):
        read_for(form, frame("165 lb"))


def test_a_word_is_a_gap_in_one_new_row_and_only_the_terminal_sees_it():
    table = read(frame(*MANY, "weiß nicht", "weiß nicht"))
    assert texts(table.notices) == ["In 2 of the rows, 'x' has words, which count as empty cells."]
    assert "weiß nicht" in said(table)
    assert "weiß" not in repr(table.form)
    new = read_for(table.form, frame("weiß nicht"))
    assert_equal(cells(new), {"x": [NAN]})
    assert new.notices[0].kind == NoticeKind.DOUBTFUL_CELLS
    with pytest.raises(FedtailError, match=r"'high' .* is not a number"):
        read_for(read(frame(*MANY)).form, frame("high", "high"))


def test_rescaling_reaches_limits_and_units():
    assert_allclose(column("<1 g", "2 g", rescale=["x=1000"]), [990, 2000])


def test_sites_agree_on_numbers_from_their_counts():
    options = Data(source="")
    sites = {"a": frame(*MANY, "<2"), "b": frame(7, *["Not done"] * 30)}
    profiles = {
        site: {"x": profile(from_frame(rows, site, options).fields["x"], options)}
        for site, rows in sites.items()
    }
    (agreed,), _ = decide(profiles, options)
    assert (agreed.type, agreed.has_words) == ("number", True)


def test_one_message_lists_the_problems_of_every_column_and_file():
    rows = "".join(f"{n},{n * n},{n % 2}\n" for n in range(100, 160, 2))
    Path("sites").mkdir()
    Path("sites/a.csv").write_text(f"p,q,y\n{rows}3O,4..5,1\n7l,1,1\n")
    Path("sites/b.csv").write_text(f"p,q,y\n{rows}inf,twelve,1\n")
    with pytest.raises(FedtailError) as refusal:
        read("sites")
    for part in ("rows 32, 33 have '3O', '7l'", "'4..5'", "b.csv, row 32: 'inf'", "'twelve'"):
        assert part in str(refusal.value)
    with pytest.raises(FedtailError, match=r"row 3: 3 cells.* do not fit either: 5"):
        read_text("x,y\n1,a\n2,b,3\n3,a\n4,b,5\n")


@pytest.mark.parametrize(
    "codes",
    [
        ["10001", "10002", "10003", "20451"],
        ["250.01", "250.02", "250.03", "401.9"],
        ["007", "07", "7"],
        [str(code) for code in range(10001, 10013)],
        [f"{code:02}" for code in range(1, 13)],
    ],
)
def test_subgroups_of_codes_keep_their_names(codes):
    table = read(frame(*codes * 6), subgroups=["x"])
    counts = value_counts(table.subgroups, np.arange(len(table.labels)))
    (found,) = subgroupings([counts], Data(source=""))
    assert sorted(found.values) == sorted(codes)
    assert [found.titles[at] for at in found.positions(table.subgroups["x"])] == codes * 6


def test_small_whole_numbers_are_codes_only_under_such_a_name():
    counts = {str(number): 5 for number in range(1, 13)}
    clinic, days = subgroupings([{"clinic": counts, "days in hospital": counts}], Data(source=""))
    assert (clinic.values, days.edges) == (list(counts), [4, 7, 10])


def test_subgroups_of_a_measurement_are_still_rounded():
    table = read(frame(*(50_001 + 37 * n for n in range(40)), "Refused"), subgroups=["x"])
    assert table.subgroups["x"][[0, 1, -1]].tolist() == ["50000", "50030", ""]
