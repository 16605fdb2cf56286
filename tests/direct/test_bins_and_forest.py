"""Samples by hash, quantile bins and the forest."""

import numpy as np
import pytest
import torch
from fedtail.methods.direct.features.quantile_bins import fit_bins
from fedtail.methods.direct.forest_counts import in_bag, out_of_bag_votes
from fedtail.methods.direct.forest_growth import _are_broad as are_broad
from fedtail.methods.direct.forest_growth import _entropy_gains as entropy_gains
from fedtail.methods.direct.forest_growth import grow_forest
from fedtail.methods.direct.forest_pruning import without_narrow_splits
from summed_clients import Federation, blobs

from fedtail.models.fixed.blended_head import TREES, is_leaf, leaves_of
from fedtail.models.fixed.table_map import BINS, NO_EDGE, bin_numbers


def bins_of(federation):
    numeric = torch.ones(federation.inputs.shape[1], dtype=torch.bool)
    return federation.run(fit_bins(federation.population(), numeric, 10**6))


def forest_of(federation):
    population, edges = federation.population(), bins_of(federation).edges
    steps = grow_forest(population, edges, 10**6, torch.Generator().manual_seed(0))
    rows = federation.rows(population.sample())
    return federation.run(steps), rows, bin_numbers(rows.inputs, edges.float())


def test_a_sample_thins_the_largest_classes_and_keeps_the_rare_one():
    federation = Federation(*blobs([6000, 3000, 100]))
    population = federation.population()
    np.testing.assert_allclose(population.rates(2100), [1 / 6, 1 / 3, 1])
    sampled = federation.rows(population.sample(2100)).labels.bincount()
    np.testing.assert_allclose(sampled, [1000, 1000, 100], rtol=0.1)


def test_a_class_of_few_distinct_rows_is_not_thinned():
    inputs, labels = blobs([4000, 4000])
    inputs[:4000] = inputs[:8].repeat(500, 1)
    rates = Federation(inputs, labels).population().rates(1000)
    np.testing.assert_allclose(rates, [1, 0.25], rtol=0.02)


@pytest.mark.parametrize("outlier", [0.0, 1e6])
def test_edges_are_numpys_quantiles(outlier):
    values = np.random.default_rng(0).lognormal(size=4000)
    values[0] += outlier
    inputs = torch.tensor((values - values.mean()) / values.std()).float()[:, None]
    bins = bins_of(Federation(inputs, torch.arange(4000) % 2, torch.arange(4000) % 3))
    levels = np.arange(1, BINS) / BINS
    assert (bins.edges[0, :-1].numpy() >= np.quantile(inputs, levels - 0.003)).all()
    assert (bins.edges[0, :-1].numpy() <= np.quantile(inputs, levels + 0.003)).all()


def test_a_column_of_few_values_is_cut_in_the_gaps_and_weighs_rare_classes_up():
    inputs = torch.tensor([[-1.0, 0.3]] * 18 + [[0.5, 0.3]] * 6 + [[2.0, 0.3]] * 6)
    bins = bins_of(Federation(inputs, torch.tensor([0] * 24 + [1] * 6)))
    np.testing.assert_allclose(bins.edges[0, :3], [-0.25, 1.25, NO_EDGE], atol=0.02)
    # A row weighs (1/30 + 1/48)/2 in the large class and (1/30 + 1/12)/2 in the small one.
    np.testing.assert_allclose(bins.shares[0, :3], [0.4875, 0.1625, 0.35], atol=1e-6)
    assert (bins.edges[1] == NO_EDGE).all()


def test_bin_numbers_are_searchsorted():
    edges = torch.randn(3, BINS, generator=torch.Generator().manual_seed(0)).sort().values
    edges[:, -1] = NO_EDGE
    inputs = torch.cat([blobs([200], columns=3)[0], edges.T[:-1]])
    assert torch.equal(
        bin_numbers(inputs, edges), torch.searchsorted(edges, inputs.T.contiguous()).T
    )


def test_entropy_gains_by_hand():
    counts = torch.tensor([[4.0, 2.0]])
    left = torch.tensor([[4.0, 2.0, 3.0, 0.0], [0.0, 1.0, 0.0, 0.0]])
    gains, left_rows = entropy_gains(counts, left, torch.tensor([0.25, 0.5]))
    # Each class has mass 1. The third cut leaves masses (0.75, 0) and (0.25, 1).
    third = 2 * np.log(2) + 0.25 * np.log(0.2) + np.log(0.8)
    np.testing.assert_allclose(gains[0], [2 * np.log(2), 0, third, 0], atol=1e-6)
    assert left_rows.tolist() == [[4, 3, 3, 0]]


def test_every_tree_finds_the_one_cut_that_separates():
    labels = torch.tensor([0] * 60 + [1] * 20)
    inputs = torch.stack([labels * 2 - 0.5, torch.full((80,), 0.3)], dim=1)
    forest, _, bins = forest_of(Federation(inputs, labels, groups=torch.arange(80)))
    assert len(forest["child"]) == 3 * TREES
    assert forest["column"][:TREES].eq(0).all()
    assert forest["cut"][:TREES].eq(0).all()
    leaves = leaves_of(bins, forest["column"], forest["cut"], forest["child"])
    assert forest["votes"][leaves].argmax(dim=2).eq(labels[:, None]).all()


def test_groups_enter_bags_whole_and_out_of_bag_scores_do_not_know_them():
    centres, labels = blobs([40, 40], apart=0.0)
    inputs = centres.repeat(3, 1) + 0.01 * blobs([240], seed=1)[0]
    federation = Federation(inputs, labels.repeat(3), groups=torch.arange(80).repeat(3))
    forest, rows, bins = forest_of(federation)
    bagged = in_bag(rows, forest["bag_rates"]).view(3, 80, TREES)
    assert (bagged == bagged[0]).all()
    assert bagged.float().mean() == pytest.approx(0.8, abs=0.02)
    leaves = leaves_of(bins, forest["column"], forest["cut"], forest["child"])
    assert forest["votes"][leaves].sum(dim=1).argmax(dim=1).eq(rows.labels).float().mean() > 0.7
    scores, _ = out_of_bag_votes(forest, rows, bins, grouped=True)
    assert scores.argmax(dim=1).eq(rows.labels).float().mean() < 0.6


def visits_of_patients(visits, seed):
    """Return 90 patients with so many similar rows each, dealt over three clients row by row."""
    centres, labels = blobs([70, 20], apart=1.0, seed=seed)
    inputs = centres.repeat(visits, 1) + 0.01 * blobs([90 * visits], seed=9)[0]
    patients = torch.arange(90).repeat(visits)
    owners = torch.arange(90 * visits) // 7 % 3
    return Federation(inputs, labels.repeat(visits), owners, patients if visits > 1 else None)


def fewest_patients(places, patients):
    """Return the number of different patients in the emptiest of the places that have any."""
    pairs = torch.stack([places, patients]).unique(dim=1)
    return int(pairs[0].unique(return_counts=True)[1].min())


@pytest.mark.parametrize(("visits", "seed"), [(1, 0), (1, 1), (6, 2), (6, 3)])
def test_every_bin_and_every_leaf_holds_five_patients(visits, seed):
    forest, rows, bins = forest_of(visits_of_patients(visits, seed))
    patients = torch.arange(90).repeat(visits)
    assert all(fewest_patients(column, patients) >= 5 for column in bins.T)
    assert (bins.amax(dim=0) >= 8).all()
    bagged = in_bag(rows, forest["bag_rates"])
    for kept in (forest, without_narrow_splits(forest)):
        leaves = leaves_of(bins, kept["column"], kept["cut"], kept["child"])[bagged]
        assert len(leaves.unique()) == is_leaf(kept["child"]).sum() > TREES
        assert fewest_patients(leaves, patients[:, None].expand_as(bagged)[bagged]) >= 5


def test_a_patient_s_rows_of_a_class_are_estimated_from_sums():
    assert visits_of_patients(1, 0).population().patient_rows.tolist() == [1, 1]
    np.testing.assert_allclose(visits_of_patients(6, 0).population().patient_rows, 6, atol=2)


def test_a_split_is_broad_if_each_side_gathers_five_of_a_class():
    counts = torch.tensor([[100.0, 8.0, 2.0]])
    common, rare, too_few = [10, 10, 90, 97, 50], [5, 4, 3, 0, 0], [0, 0, 2, 2, 2]
    left = torch.tensor([common, rare, too_few], dtype=torch.float32)
    broad = are_broad(counts, left, torch.full((3,), 5.0))
    assert broad.tolist() == [[True, False, True, True, True]]
    assert not are_broad(counts, left, torch.tensor([5.0, 10.0, 5.0])).any()


def test_narrow_splits_stay_only_where_held_out_rows_gain_by_them():
    def nodes_kept(inputs, labels):
        federation = Federation(inputs, labels)
        kept = len(federation.fit().head.child)
        return kept / len(forest_of(federation)[0]["child"])

    assert nodes_kept(*blobs([600, 30], apart=1.0)) < 0.6
    squares = 6 * torch.rand(700, 2, generator=torch.Generator().manual_seed(0))
    assert nodes_kept(squares, (squares.long().sum(dim=1) % 3 == 0).long()) > 0.9
