"""The boosted trees: a site's sums, the choice of splits, the leaves' values, and pruning."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from array_sites import ArraySites
from invented_samples import blobs, fewest_patients, visits_of_patients
from torch.nn import functional as F

from fedtail.direct.feature_moments import folds_of
from fedtail.direct.features.quantile_bins import fit_bins
from fedtail.direct.learner import Direct
from fedtail.direct.trees import boosting
from fedtail.direct.trees.boosting import boost
from fedtail.direct.trees.generation import DepthShares, Generation, Trees, are_broad
from fedtail.direct.trees.gradient_sums import (
    LEAF_SUMS,
    LOSS,
    MODELS,
    NO_CUT,
    SIDE_SUMS,
    UNIT,
    Candidates,
    GradientSums,
    Growth,
    TreeRows,
)
from fedtail.direct.trees.splitting import split_gains
from fedtail.models.fixed.boosted_head import leaf_numbers
from fedtail.models.fixed.table_map import NO_EDGE, bin_numbers
from fedtail.sums.transport import InProcess


def boosted(sites):
    """Return the versions of the trees, and the rows with the features that those read."""
    population = sites.population()
    numeric = torch.ones(sites.inputs.shape[1], dtype=torch.bool)
    edges = sites.run(fit_bins(population, numeric, 10**6)).edges
    versions = sites.run(boost(population, sites.schema, edges, np.random.default_rng(0)))
    rows = sites.rows(population.sample())
    return versions, rows, torch.cat([rows.inputs, bin_numbers(rows.inputs, edges.float())], dim=1)


def squares(count, seed=0):
    """Give points on a board whose diagonals of squares have the second class."""
    points = 4 * torch.rand(count, 2, generator=torch.Generator().manual_seed(seed))
    return points, (points.long().sum(dim=1) % 3 == 0).long()


def first_sums(sites, prior):
    """Return a site's first sums, for a cut at 0 in column 0, and which rows model 0 learns."""
    sample = sites.population().sample()
    edges = torch.tensor([[0.0, NO_EDGE]]).repeat(sites.inputs.shape[1], 1)
    start = Growth("start", torch.empty(0, 0), torch.empty(3, 0, dtype=torch.int32), 1)
    projection = torch.zeros(1, len(prior), dtype=torch.int16)
    projection[0, 1] = 128
    cuts = torch.tensor([[0, NO_CUT]], dtype=torch.uint8)
    candidates = Candidates(torch.tensor([0]), torch.zeros_like(cuts), cuts, projection)
    asked = GradientSums(TreeRows(sample, edges, prior, False, False), (start,), candidates, MODELS)
    return asked.compute(sites.sites()[0]), folds_of(sites.rows(sample).keys, MODELS) != 0


def test_a_site_s_sums_by_hand():
    inputs, labels = blobs([60, 40])
    sums, learns = first_sums(ArraySites(inputs, labels), torch.zeros(2))
    # Every risk is a half, so the second class's gradient is ±0.5 and its Hessian is 0.25.
    gradients, is_left = labels - 0.5, learns & (inputs[:, 0] <= 0)
    assert sums[SIDE_SUMS][0].tolist() == [
        [UNIT * gradients[is_left].sum(), UNIT * gradients[learns].sum()],
        [is_left.sum(), learns.sum()],
    ]
    in_root = [gradients[learns].sum(), learns.sum() / 4, gradients[~learns].sum()]
    assert (sums[LEAF_SUMS][:, 0, 1] / UNIT).tolist() == in_root
    assert sums["split_counts"][0].tolist() == labels[learns].bincount().tolist()
    assert sums[LOSS].item() / UNIT == pytest.approx(100 * np.log(2), abs=0.02)


def test_rounding_keeps_the_sum_of_risks_that_are_far_below_one_unit():
    inputs, labels = blobs([6000, 1])
    sums, learns = first_sums(ArraySites(inputs, labels), torch.tensor([1, 0.2 / UNIT]).log())
    assert sums[LEAF_SUMS][1, 0, 1].item() == pytest.approx(0.2 * int(learns.sum()), rel=0.1)


def test_an_unknown_label_has_no_gradient():
    inputs, labels = blobs([60, 40])
    marks = torch.stack([labels, torch.where(inputs[:, 0] <= 0, -1, labels)], dim=1).char()
    sums, learns = first_sums(ArraySites(inputs, marks), torch.zeros(2))
    assert sums[SIDE_SUMS][0, 0, 0] == 0
    assert sums[LEAF_SUMS][1, 0, 1] / UNIT == (learns & (inputs[:, 0] > 0)).sum() / 4
    assert sums[LOSS].item() / UNIT == pytest.approx(int((marks >= 0).sum()) * np.log(2), abs=0.03)


def test_gains_by_hand():
    whole = np.array([[[2.0], [0.0], [20]]])
    left = np.array([[[6.0, 6.0, 1.0], [3.0, 3.0, 0.0], [5, 4, 10]]])
    # The first cut leaves (6, 3) in 5 rows and (−4, −3) in 15. The second has too few rows.
    expected = [45 / 10 + 25 / 20 - 4 / 25, 0, 0]
    np.testing.assert_allclose(split_gains(left, whole, least_rows=5)[0], expected)


def one_split():
    """Return a generation whose first tree has the leaves 5 and 6."""
    generation = Generation(np.arange(MODELS))
    generation.deepen(np.array([0]), np.array([1]), np.array([7]), np.array([5, 6]))
    return generation


def test_steps_by_hand():
    generation, depth_shares = one_split(), DepthShares()
    generation.judge_nodes(np.full((6, 2), 10.0), None, np.full(2, 5.0))
    sums = np.zeros((6, 3, 1))
    sums[4:, :, 0] = [[7, 2, 0], [-2, 6, 0]]
    depth_shares.add(np.array([[1.0], [4.0]]))
    generation.take_steps(sums, 0.1, depth_shares, broad_only=False)
    # The root's step is 5/(8 + 2). Held-out rows have shown a quarter of the gain, so the share
    # of a change is 0.25 + 0.25.
    own = np.array([(7 + 1) / (2 + 2), (-2 + 1) / (6 + 2)])
    np.testing.assert_allclose(generation.steps[5:, 0], 0.1 * (0.5 + 0.5 * (own - 0.5)))


def test_a_side_with_too_few_patients_gives_way_to_the_other():
    generation = one_split()
    generation.deepen(np.array([6]), np.array([0]), np.array([3]), np.array([7, 8]))
    by_bucket = np.ones((7, 16))
    by_bucket[4, 4:] = 0
    generation.judge_nodes(np.full((7, 2), 10.0), by_bucket, np.full(2, 5.0))
    generation.steps = np.arange(9.0)[:, None]
    trees = Trees.of([generation], 0, None, broad_only=False)
    bins, roots = torch.tensor([[0.0, 0], [9, 0], [0, 9], [9, 9]]), trees.roots[:1].expand(4, 1)
    leaves = leaf_numbers(bins, roots, trees.column, trees.cut, trees.child)
    assert trees.steps[leaves].flatten().tolist() == [7, 8, 7, 8]


def test_a_split_is_broad_if_each_side_gathers_five_of_a_class():
    left = np.array([[10, 5, 0], [10, 4, 0], [90, 3, 2], [97, 0, 2], [50, 0, 2]])
    whole = np.tile([100, 8, 2], (5, 1))
    assert are_broad(whole, left, np.full(3, 5)).tolist() == [True, False, True, True, True]
    assert not are_broad(whole, left, np.array([5, 10, 5])).any()


@pytest.mark.parametrize(("visits", "seed"), [(1, 0), (1, 1), (6, 2), (6, 3)])
def test_every_leaf_holds_five_patients(visits, seed):
    inputs, labels, owners, groups = visits_of_patients(visits, seed)
    inputs[:, 1] += labels
    versions, rows, features = boosted(ArraySites(inputs, labels, owners, groups))
    assert len(versions) == 2
    for trees in versions:
        roots = trees.roots.expand(len(features), -1)
        learns = folds_of(rows.keys, MODELS)[:, None] != torch.arange(roots.shape[1]) % MODELS
        leaves = leaf_numbers(features, roots, trees.column, trees.cut, trees.child)[learns]
        assert len(leaves.unique()) == len(trees.steps) - 1 > len(trees.roots)
        patients = torch.arange(90).repeat(visits)[:, None].expand_as(learns)[learns]
        assert fewest_patients(leaves, patients) >= 5


def test_held_out_scores_do_not_know_a_patient_s_other_rows():
    centres, labels = blobs([60, 60], apart=0.0)
    inputs = centres.repeat(6, 1) + 0.01 * blobs([720], seed=1)[0]

    def held_out_accuracy(groups):
        versions, rows, features = boosted(ArraySites(inputs, labels.repeat(6), groups=groups))
        if not versions:
            return 0.5
        steps, _ = versions[-1].held_out_scores(rows.keys, features)
        return steps.argmax(dim=1).eq(rows.labels).float().mean()

    assert held_out_accuracy(None) > 0.9
    assert held_out_accuracy(torch.arange(120).repeat(6)) < 0.62


def test_the_spread_a_lost_cache_and_wider_numbers_change_no_bit_of_the_trees(monkeypatch):
    inputs, labels = squares(300)
    expected = ArraySites(inputs, labels).fit()

    class Forgetful(InProcess):
        def exchange(self, requests, names, everyone):
            if len(getattr(requests[-1], "growth", ())) % 7 == 3:
                for site in self._sites.values():
                    site.holdings._cache.clear()
            return super().exchange(requests, names, everyone)

    monkeypatch.setattr(boosting, "_could_overflow", lambda _: True)
    found = ArraySites(inputs, labels, labels + 2 * (inputs[:, 0] > 3.9)).fit(transport=Forgetful)
    for name in ("roots", "column", "cut", "child", "votes"):
        assert torch.equal(found.head.get_buffer(name), expected.head.get_buffer(name))
    torch.testing.assert_close(found.head.steps, expected.head.steps, rtol=1e-3, atol=1e-5)


def test_a_site_with_no_row_in_the_sample_adds_nothing(monkeypatch):
    monkeypatch.setattr(boosting, "_ROWS", 100)
    sites = ArraySites(*squares(400))
    alone = replace(sites, owners=torch.arange(400).clamp_max(8))
    assert torch.equal(boosted(alone)[0][1].steps, boosted(sites)[0][1].steps)


@pytest.mark.parametrize("several_labels", [False, True])
def test_trees_learn_what_the_linear_heads_cannot(several_labels):
    inputs, labels = squares(1000)
    sites = ArraySites(inputs, F.one_hot(labels).char() if several_labels else labels)
    new_inputs, new_labels = squares(1000, seed=1)

    def accuracy(forest):
        logits = sites.fit(Direct(features=8, forest=forest))(new_inputs)
        return logits.argmax(dim=1).eq(new_labels).float().mean()

    assert accuracy(forest=True) > 0.93
    assert sites.journal.exchanges <= 55
    assert accuracy(forest=False) < 0.8


def test_every_model_learns_from_a_crowd_of_equal_rows():
    inputs, labels = squares(400)
    crowd = torch.tensor([[0.5, 0.5]]).repeat(200, 1)
    sites = ArraySites(torch.cat([inputs, crowd]), F.pad(labels, (0, 200)))
    assert sites.population().crowded.sum() == 1
    assert ArraySites(inputs, labels).population().crowded is None
    # The square around the crowd has the second class.
    versions, rows, features = boosted(sites)
    steps, _ = versions[-1].held_out_scores(rows.keys, features)
    assert steps[-1].argmax() == 0


def test_narrow_splits_stay_only_where_held_out_rows_gain_by_them(monkeypatch):
    versions = []

    def keeping(*arguments):
        versions[:] = yield from boost(*arguments)
        return versions

    def kept_version(inputs, labels):
        nodes = len(ArraySites(inputs, labels).fit().head.child)
        return [len(trees.child) for trees in versions].index(nodes)

    monkeypatch.setattr("fedtail.direct.table_fit.boost", keeping)
    assert kept_version(*blobs([600, 30], apart=1.0)) == 0
    assert kept_version(*squares(400)) == 1
