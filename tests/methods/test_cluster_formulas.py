"""The formulas of `clustered`, `ifca` and `cfl`, against values that were worked out by hand."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import AgglomerativeClustering
from sklearn.metrics import adjusted_rand_score
from support import client, server, tensor

from fedtail.methods.clusters.cfl import Cfl
from fedtail.methods.clusters.class_moments import (
    ClassMoments,
    mean_distances,
    share_distances,
    shrunken_head,
)
from fedtail.methods.clusters.clustered import Clustered
from fedtail.methods.clusters.ifca import Ifca
from fedtail.methods.clusters.linkage import partitions
from fedtail.methods.clusters.projection import fit_projection, projected, projection_sums
from fedtail.methods.hook_checks import HookError, checked_clusters
from fedtail.methods.views import Answers


def moments(*clients):
    """The moments of one feature. Each client is a list of its values for each class."""
    counts = tensor([[len(values) for values in classes] for classes in clients])
    sums = tensor([[[sum(values)] for values in classes] for classes in clients])
    squares = [[[sum(x * x for values in classes for x in values)]] for classes in clients]
    return ClassMoments(counts, counts, sums, tensor(squares))


def test_the_distance_takes_off_the_sampling_noise_and_fills_in_clients_with_no_common_class():
    # The variance is 8/4 = 2, and two means of two rows are 2·(1/2 + 1/2) apart by chance.
    found = mean_distances(moments([[0, 2], [10, 12]], [[4, 6], []], [[], [11, 13]]))
    assert [found[0, 1], found[0, 2], found[1, 2]] == pytest.approx([16 - 2, 1 - 2, 13 / 2])


def test_the_distance_between_class_shares_is_hellinger_s():
    found = share_distances(moments([[0], [0] * 3], [[0] * 3, [0]]))
    assert found[0, 1] == pytest.approx(math.sqrt(1 - 2 * math.sqrt(3 / 16)))


def test_a_cluster_s_head_is_shrunk_and_does_not_describe_a_class_of_under_five_patients():
    clients = moments([[8, 9, 10, 11, 12], [14]], [[-2, -1, 0, 1, 2], [9, 9, 9, 9]])
    head = shrunken_head(clients.summed([0]), clients.summed(), pooling=0.5, ridge=0.1)
    # All rows have the means 5 and 10, and the cluster lies 5 higher. So its lone 14 is not used.
    means, rows = tensor([10, 15]), tensor([1 / (0.25 / 5 + 0.75 / 10), 5])
    variance = (10 + 0.5 * 290) / (4 + 0.5 * 13)
    torch.testing.assert_close(head[:, 0], means / variance)
    torch.testing.assert_close(head[:, 1], (1 / rows - means**2 / variance) / 2)


def test_a_patient_s_rows_share_a_fold_and_count_as_one_patient():
    announced = {"centre": tensor([0]), "basis": tensor([[1]])}
    visits = client(torch.ones(6, 1).double(), [0, 0, 0, 0, 0, 1], 2, announced=announced)
    sent = Clustered().answer(replace(visits, groups=torch.full((6,), 7)))
    assert sorted(sent["counts"].tolist()) == [[0, 0], [0, 0], [5, 1]]
    assert sent["patients"].sum(dim=0).tolist() == [1, 1]


def test_wide_features_of_low_rank_lose_nothing_when_they_are_narrowed():
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(n, 20, generator=generator).double() for n in (60, 300))
    features = left @ right.T + 3
    asked = server({"a": 60}, _query=lambda given, *_: Answers(projection_sums(features, given)))
    coordinates = projected(features, fit_projection(asked, 300))
    variances = features.var(dim=0, correction=0)
    standardised = (features - features.mean(dim=0)) / (variances + variances.median() / 100).sqrt()
    assert coordinates.shape == (60, 256)
    torch.testing.assert_close(coordinates @ coordinates.T, standardised @ standardised.T)


@given(st.integers(0, 1000), st.integers(1, 7), st.sampled_from(["average", "complete"]))
def test_the_partitions_are_scikit_learn_s_also_with_negative_distances(seed, number, linkage):
    points = torch.randn(7, 2, generator=torch.Generator().manual_seed(seed)).double()
    (found,) = partitions(torch.cdist(points, points) - 5, [number], linkage)
    cluster_of = {point: index for index, members in enumerate(found) for point in members}
    expected = AgglomerativeClustering(number, linkage=linkage).fit_predict(points)
    assert adjusted_rand_score(expected, [cluster_of[point] for point in range(7)]) == 1


def after_round(part, state, uploads, weights=None, number=5):
    """Update a part from the start 0. Gives the shared model, and each cluster with its model."""
    uploads = {name: {"w": tensor(values)} for name, values in uploads.items()}
    view = server(dict.fromkeys(uploads, 1), round=number, model={"w": tensor([0, 0])})
    view = replace(view, parameters=("w",), uploads=uploads, weights=weights or view.weights)
    part.before_rounds(view)
    view.state.update(state)
    shared = part.update(view, {"w": tensor([-7, -7])})["w"].tolist()
    models = [model["w"].tolist() for model in view.state["models"]]
    return shared, list(zip(view.state["clients"], models, strict=True))


def test_an_ifca_client_chooses_the_model_with_the_lowest_loss():
    # For the labels 0, 0 and 1 the mean losses are ln 2 = 0.693, 0.637, 0.793 and NaN.
    biases = tensor([[0, 0], [math.log(2), 0], [2, 0], [math.nan, 0]])
    asked = client(None, [0, 0, 1], 2, announced={"bias": biases})
    asked = replace(asked, _logits=lambda model: model["bias"].expand(3, 2))
    assert Ifca().answer(asked)["choice"] == 1


def test_ifca_averages_within_clusters_and_keeps_a_model_that_nobody_chose():
    models = [{"w": tensor([9, 9])}] * 3
    state = {"clients": [["c"], [], ["a", "b"]], "models": models}
    uploads, weights = {"a": [4, 0], "b": [0, 8], "c": [1, 1]}, {"a": 0.6, "b": 0.2, "c": 0.2}
    shared, clusters = after_round(Ifca(warmup=0), state, uploads, weights)
    assert clusters == [(["c"], [1, 1]), ([], [9, 9]), (["a", "b"], pytest.approx([3, 2]))]
    assert shared == pytest.approx([3, 2])


#: The mean is (0, 0), and the cosine is 0.6 between a and c, and between b and d.
OPPOSED = {"a": [2, 1], "b": [-2, 1], "c": [2, -1], "d": [-2, -1]}
HALVES = [(["a", "c"], [2, 0]), (["b", "d"], [-2, 0])]


def test_ifca_starts_from_the_directions_of_the_updates():
    assert after_round(Ifca(clusters=2), {}, OPPOSED, number=1) == ([-7, -7], HALVES)


def test_cfl_splits_opposed_clients_and_maps_the_halves_back_to_their_names():
    others = {"x": [1, 1], "y": [-1, -1]}
    state = {"clients": [list(others), list(OPPOSED)], "models": [{"w": tensor([0, 0])}] * 2}
    _, clusters = after_round(Cfl(agreement=0.59), state, others | OPPOSED)
    assert clusters == [(["x", "y"], [0, 0]), *HALVES]


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_cfl_s_bounds_do_not_depend_on_the_updates_scale(scale):
    # With 1 added along the first axis, the mean is 1 long and the longest update √10.
    moved = {name: [scale * (x + 1), scale * y] for name, (x, y) in OPPOSED.items()}
    assert len(after_round(Cfl(ratio=0.32), {}, moved)[1]) == 2
    assert len(after_round(Cfl(ratio=0.31), {}, moved)[1]) == 1


@pytest.mark.parametrize("part", [Cfl(agreement=0.61), Cfl(warmup=5)], ids=str)
def test_cfl_waits_for_its_warmup_and_for_halves_that_agree(part):
    assert after_round(part, {}, OPPOSED)[1] == [(list(OPPOSED), [0, 0])]


def test_clients_that_a_hook_leaves_out_share_the_global_model():
    model = {"w": tensor([0]), "b": tensor([5])}
    found = checked_clusters("p", "hook", [(["b"], {"w": tensor([1])})], model, ["a", "b", "c"])
    assert found.sites == [["b"], ["a", "c"]]
    assert {key: t.tolist() for key, t in found.of_sites("abc").items()} == {"w": [[0], [1], [0]]}
    with pytest.raises(HookError, match="lists 'b' twice"):
        checked_clusters("p", "hook", [(["b"], {}), (["b"], {})], model, ["b"])
