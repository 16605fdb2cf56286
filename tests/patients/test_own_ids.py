"""`predictions.csv` has the ids that the user's table has, as they were typed."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sites import DirectLink, consortium, serve
from support import rows, run
from visits import visits

from fedtail.config.deployment_options import read_site

pytestmark = [
    pytest.mark.usefixtures("patient_clock"),
    pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning"),
]


def cohort(first=0):
    numbers = np.arange(first, first + 120)
    return pd.DataFrame(
        {
            "MRN": [f"{number // 2:05}" for number in numbers],
            "visit_id": [f"=v{number}" for number in numbers],
            "full name": [f"Person {number // 2}" for number in numbers],
            "ward_id": numbers % 3,
            "level": np.sin(numbers),
            "outcome": np.where(numbers % 8 < 2, "ill", "well"),
        }
    )


@pytest.mark.parametrize("options", [{}, {"folds": 2}])
def test_each_line_has_its_row_s_ids_also_after_rows_are_left_out_and_from_the_cache(options):
    table = cohort()
    table.loc[:9, "outcome"] = ""
    table.to_csv("t.csv", index=False)
    for _ in ("read", "cached"):
        result = run(data="t.csv", label="outcome", clients=2, rounds=1, **options)
        lines = rows(result.path / "predictions.csv")
        assert list(lines[0])[:4] == ["sample", "MRN", "visit_id", "client"]
        for line in lines:
            typed = table.iloc[10 + int(line["sample"])]
            assert (line["MRN"], line["label"]) == (typed["MRN"], typed["outcome"])
            assert line["visit_id"] == f"'{typed['visit_id']}", "a formula stays text"


def test_a_group_column_is_copied_under_a_title_of_its_own_and_one_file_may_lack_an_id():
    Path("sites").mkdir()
    cohort().rename(columns={"MRN": "client"}).to_csv("sites/north.csv", index=False)
    south = cohort(200).rename(columns={"MRN": "client"}).drop(columns="visit_id")
    south.to_csv("sites/south.csv", index=False)
    result = run(data="sites", label="outcome", group_column="client", rounds=1)
    for line in rows(result.path / "predictions.csv"):
        is_north = line["client"] == "north"
        assert (int(line["your_client"]) < 100) == bool(line["visit_id"]) == is_north


def test_a_real_site_s_own_file_has_its_ids():
    table = visits(90, 2)
    files = consortium("fedavg", "--rounds", "1", table=table)
    serve(DirectLink(files))
    site = read_site(files[0])
    (path,) = Path(site.out).rglob("predictions.csv")
    own = table[table["site"] == site.name]
    found = [(line["patient_id"], line["label"]) for line in rows(path)]
    places = [int(line["sample"]) for line in rows(path)]
    assert found == list(own.iloc[places][["patient_id", "diagnosis"]].itertuples(index=False))
