import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import blobs, prepared, write_idx

from fedtail import FedtailError
from fedtail.api.previews import partition as describe
from fedtail.data.dataset import TEST, TRAIN, VALIDATION
from fedtail.data.split import partition

counts_lists = st.lists(st.integers(0, 300), min_size=2, max_size=12).map(np.array)


@pytest.mark.parametrize(
    ("imbalance", "cifar10", "cifar100_total"),
    [
        (10, [5000, 3871, 2997, 2320, 1796, 1391, 1077, 834, 645, 500], 19_573),
        (50, [5000, 3237, 2096, 1357, 878, 568, 368, 238, 154, 100], 12_608),
        (100, [5000, 2997, 1796, 1077, 645, 387, 232, 139, 83, 50], 10_847),
    ],
)
def test_published_long_tails(imbalance, cifar10, cifar100_total):
    assert partition.long_tail(np.full(10, 5000), imbalance, "exponential").tolist() == cifar10
    assert partition.long_tail(np.full(100, 500), imbalance, "exponential").sum() == cifar100_total


def test_pareto_is_a_power_of_the_rank():
    # ln 16 / ln 4 = 2, so rank r keeps 1600 / r².
    assert partition.profile(1600, 4, 16, "pareto").tolist() == [1600, 400, 177, 100]


def test_the_tail_follows_falling_counts_and_keeps_what_there_is():
    assert partition.long_tail(np.array([5, 100, 40]), 4, "exponential").tolist() == [5, 100, 40]
    assert partition.long_tail(np.array([60, 100, 90]), 4, "exponential").tolist() == [25, 100, 50]


def test_type_3_rotates_the_published_counts():
    table = partition.spread_rotated(np.full(10, 5000), 40, 100, "exponential")
    tail = [125, 74, 44, 26, 16, 9, 5, 3, 2, 1]
    assert table[0].tolist() == table[3].tolist() == tail
    assert table[4].tolist() == [1, *tail[:-1]]
    assert set(table.sum(axis=0)) == {4 * sum(tail)}


@given(counts_lists, st.integers(1, 50))
def test_even_spread_differs_by_at_most_one(counts, clients):
    table = partition.spread_evenly(counts, clients)
    assert (table.sum(axis=0) == counts).all()
    assert np.ptp(table, axis=0).max() <= 1
    assert np.ptp(table.sum(axis=1)) <= 1


@given(counts_lists, st.integers(1, 60), st.floats(1e-4, 100), st.integers(0, 99))
def test_dirichlet_spread_assigns_every_sample(counts, clients, alpha, seed):
    table = partition.spread_dirichlet(counts, clients, alpha, np.random.default_rng(seed))
    assert table.min() >= 0
    assert (table.sum(axis=0) == counts).all()


def test_dirichlet_shares_have_the_right_spread_and_favour_nobody():
    rng = np.random.default_rng(0)
    shares = partition.spread_dirichlet(np.full(4000, 1000), 4, 0.5, rng) / 1000
    assert shares.var(axis=1) == pytest.approx([0.25 * 0.75 / (4 * 0.5 + 1)] * 4, rel=0.1)
    lone_samples = partition.spread_dirichlet(np.ones(4000, int), 4, 0.5, rng)
    assert lone_samples.mean(axis=1) == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize(
    ("classes", "sizes"),
    [(2, [1, 0, 1]), (3, [1, 1, 1]), (5, [1, 2, 2]), (10, [2, 4, 4]), (100, [20, 40, 40])],
)
def test_group_sizes(classes, sizes):
    groups = partition.class_groups(np.arange(classes))
    assert [len(members) for members in groups.values()] == sizes
    assert groups["many"][0] == classes - 1
    assert groups["few"][-1] == 0


def test_a_thousand_clients_at_low_alpha():
    ready = prepared(clients=1000, alpha=0.1, imbalance=1)
    rows = np.concatenate(list(ready.split.shards.values()))
    assert len(rows) == len(set(rows)) == 1200
    empty = 1000 - len(ready.setup.learner.job.order)
    assert empty > 0
    assert f"Skipping {empty} clients with no samples" in ready.split.notices()[0].text


def test_descriptions_give_the_type_and_the_real_imbalance():
    data = write_idx("idx", train=120, test=5)
    first, _ = describe(None, {"data": data, "clients": 3, "imbalance": 4, "alpha": "iid"})
    assert (first["type"], first["global_imbalance"]) == (1, 4)
    assert first["counts"] == {name: [40, 20, 10] for name in ("c0", "c1", "c2")}
    third, _ = describe(
        None, {"preset": "fashion", "data": data, "clients": 3, "local_imbalance": 4}
    )
    assert (third["type"], third["global_imbalance"]) == (3, 1)
    assert third["counts"] == {"c0": [40, 20, 10], "c1": [10, 40, 20], "c2": [20, 10, 40]}
    assert third["local_imbalance"] == {"c0": 4, "c1": 4, "c2": 4}
    assert describe(None, {"data": data})[0]["type"] == 2
    assert describe(None, {"data": data})[0]["test"] == 15


def test_the_split_and_the_backbone_depend_on_the_seed_and_not_on_the_method():
    one, other, reseeded = prepared(), prepared(method="gcl+crepa+ci"), prepared(seed=1)
    assert one.split.fingerprint == other.split.fingerprint != reseeded.split.fingerprint
    jobs = (ready.setup.learner.job for ready in (one, other, reseeded))
    first, second, third = (job.new_model().backbone[1].weight for job in jobs)
    assert first.equal(second)
    assert not first.equal(third)


def test_a_natural_client_splits_its_own_samples():
    sites = {"a": {"x": 50, "y": 10, "z": 1}, "b": {"x": 20, "y": 25}}
    split = prepared(**blobs(sites), validation=0.25).split
    own = split.sides[split.owners == 0]
    assert [(own == side).sum() for side in (TRAIN, VALIDATION, TEST)] == [37, 12, 12]
    assert split.counts[0].tolist() == [30, 6, 1]
    alone = prepared(**blobs({"a": sites["a"]}, "alone.csv"), validation=0.25).split
    assert (alone.sides == own).all()


def test_type_3_needs_a_sample_of_each_class_for_each_client():
    with pytest.raises(FedtailError, match="120 training samples for 200 clients"):
        prepared(clients=200, local_imbalance=10)


def test_a_balanced_validation_set_is_taken_before_the_cut():
    split = prepared(imbalance=10, set={"data.validation_per_class": 20}).split
    assert np.bincount(split.dataset.labels[split.sides == VALIDATION]).tolist() == [20] * 10
    assert split.counts.sum(axis=0)[[0, -1]].tolist() == [100, 10]
