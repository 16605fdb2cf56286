"""Clients of one size or with few classes, and other shares for Many, Medium and Few."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, prepared, run, write_idx

import fedtail
from fedtail.api.previews import partition as describe
from fedtail.data.split import partition

LONG_TAIL = partition.long_tail(np.full(10, 5000), 100, "exponential")
counts_lists = st.lists(st.integers(1, 300), min_size=2, max_size=12).map(np.array)


@given(counts_lists, st.integers(1, 30), st.sampled_from([1e-4, 0.5, 100]))
def test_equal_sizes_deal_every_sample_and_differ_by_at_most_one(counts, clients, alpha):
    table = partition.spread_equal_sizes(counts, clients, alpha, np.random.default_rng(0))
    assert table.sum(axis=0).tolist() == counts.tolist()
    assert table.min() >= 0
    assert np.ptp(table.sum(axis=1)) <= 1


def test_equal_sized_clients_differ_more_at_a_smaller_alpha():
    def distance_from_the_whole(alpha):
        table = partition.spread_equal_sizes(LONG_TAIL, 20, alpha, np.random.default_rng(0))
        shares = table / table.sum(axis=1, keepdims=True)
        return np.abs(shares - LONG_TAIL / LONG_TAIL.sum()).sum(axis=1).mean() / 2

    assert distance_from_the_whole(0.1) > distance_from_the_whole(0.5) > 0.25
    assert distance_from_the_whole(1000) < 0.1


def test_few_classes_each_gives_every_class_equally_many_holders():
    table = partition.spread_few_classes(LONG_TAIL, 20, 3, np.random.default_rng(0))
    assert table.sum(axis=0).tolist() == LONG_TAIL.tolist()
    assert (table > 0).sum(axis=1).tolist() == [3] * 20
    assert (table > 0).sum(axis=0).tolist() == [6] * 10
    assert sorted(table[:, -1])[-6:] == [8, 8, 8, 8, 9, 9]


def test_few_classes_each_replaces_a_preset_s_alpha():
    described, _ = describe(None, {"set": {"partition.classes_each": 2}})
    assert {np.count_nonzero(row) for row in described["counts"].values()} == {2}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"clients": 3, "set": {"partition.classes_each": 2}}, "must be from 4 to 10"),
        ({"set": {"partition.classes_each": 11}}, "must be from 1 to 10"),
        ({"alpha": 0.5, "set": {"partition.classes_each": 2}}, "cannot go with --alpha"),
        ({"local_imbalance": 5, "set": {"partition.equal_sizes": True}}, "cannot go with"),
        ({"set": {"scoring.group_shares": [0.7, 0.3]}}, "where Many ends and then"),
    ],
)
def test_what_cannot_be_done_is_refused(options, reason):
    with pytest.raises(fedtail.FedtailError, match=reason):
        describe(None, options)


def test_the_field_s_preset():
    data = write_idx("idx", train=200, test=2)
    job = prepared(preset="cifar10-resnet8", data=data).setup.learner.job
    assert (len(job.order), job.participants, job.task.features) == (20, 8, 256)
    assert (job.training.rounds, job.training.epochs) == (200, 10)
    assert np.ptp(list(job.task.sizes.values())) <= 1


@pytest.mark.parametrize(
    ("classes", "shares", "sizes"),
    [(10, (0.3, 0.7), (3, 3)), (100, (0.35, 0.7), (35, 30)), (3, (0.9, 0.95), (2, 1))],
)
def test_group_sizes_follow_the_shares(classes, shares, sizes):
    assert partition.group_sizes(classes, shares) == sizes


def test_a_run_and_its_saved_model_score_by_the_shares():
    counts = {"a": 60, "b": 50, "c": 40, "d": 30, "e": 20}
    options = blobs({"north": counts, "south": counts}, spread=1)
    result = run(**options, rounds=2, set={"scoring.group_shares": [0.4, 0.8]})
    groups = {"many": ["a", "b"], "medium": ["c", "d"], "few": ["e"]}
    assert result.summary["partition"]["groups"] == groups
    for scores in (result.summary["final"], fedtail.load(result.path).evaluate(options["data"])):
        recalls = [scores["per_class"][name]["recall"] for name in "ab"]
        assert scores["many"] == pytest.approx(np.mean(recalls))
