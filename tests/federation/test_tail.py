import pytest
from support import blobs, federation, prepared

from fedtail import FedtailError


def tail(running):
    return running.open_round()[0].tail.nonzero()[:, 0].tolist()


@pytest.mark.parametrize(
    ("asked", "expected"), [(None, [6, 7, 8, 9]), ("2, 0", [0, 2]), ([3, 5], [3, 5])]
)
def test_counted_and_named_tails(asked, expected):
    with federation(method="crepa", tail=asked) as running:
        assert tail(running) == expected


def test_a_class_name_may_hold_a_comma():
    with federation(
        **blobs({"s": {"a": 5, "a,b": 5, "b": 5}}), method="crepa", tail="a,b"
    ) as running:
        assert tail(running) == [1]


def test_the_estimate_finds_the_rare_classes_without_counts():
    sites = {name: {"a": 8, "b": 300, "c": 150, "d": 5, "e": 100} for name in "nsw"}
    with federation(**blobs(sites), method="crepa+ci", tail="estimate") as running:
        for _ in range(5):
            running.run_round()
        assert running.job.task.counts is None
        assert tail(running) == [0, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "crepa", "local_imbalance": 10, "clients": 10}, "crepa needs a tail.*--tail"),
        ({"tail": "estimat"}, "Did you mean 'estimate'"),
        ({"tail": "3,11"}, "Unknown tail class '11'"),
        ({"method": "fedper+ci", "tail": "estimate"}, "fedper has none"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(FedtailError, match=message):
        prepared(**options)
