from pathlib import Path

import pytest
from support import assert_same_run, blobs, rows, run, write_csv

from fedtail import FedtailError
from fedtail.api.previews import partition


def test_a_run_on_its_own_split_file_is_the_same_run():
    first = run(validation=0.2, clients=60, alpha=0.05, method="crepa+ci")
    again = run(split_file=first.path / "split.csv", clients=None, method="crepa+ci")
    assert_same_run(first.path, again.path)
    assert {row["side"] for row in rows(first.path / "split.csv")} == {
        "train",
        "validation",
        "test",
    }


def test_partition_writes_the_split_that_run_uses():
    partition(None, {"clients": 5, "out": "split.csv"})
    assert Path("split.csv").read_bytes() == (run().path / "split.csv").read_bytes()
    with pytest.raises(FedtailError, match="holds something else"):
        partition(None, {"clients": 6, "out": "split.csv"})


def test_awkward_names_survive_the_round_trip():
    sites = {"=1+1": {"@a": 20, "-1": 10}, '\'=x,"y"': {"@a": 10, "-1": 10}}
    options = blobs(sites)
    first = run(**options)
    assert {row["client"] for row in rows(first.path / "split.csv")} == {"'=1+1", "''=x,\"y\""}
    again = run(**options, split_file=first.path / "split.csv")
    assert again.summary["partition"]["counts"] == first.summary["partition"]["counts"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1797, "a", "train", ""], "row 3: '1797' is not a sample number from 0 to 1796"),
        ([0, "a", "test", ""], "row 3: Sample 0 is listed twice"),
        ([1, "", "train", ""], "needs a client"),
        ([1, "a", "trian", ""], "Did you mean 'train'"),
        ([1, "a", "test", "7"], "is a '7' here but a '1' in the data"),
        ([1, "a", "train", "1"], "No sample is left for testing"),
    ],
)
def test_bad_split_files(row, message):
    write_csv("s.csv", ["sample", "client", "side", "label"], [[0, "a", "train", "0"], row])
    with pytest.raises(FedtailError, match=message):
        run(split_file="s.csv", clients=None)


def test_no_client_with_data_is_an_error():
    write_csv("s.csv", ["sample", "client", "side"], [[0, "a", "test"], [1, "b", "test"]])
    with pytest.raises(FedtailError, match="No client has any training samples"):
        run(split_file="s.csv", clients=None)
