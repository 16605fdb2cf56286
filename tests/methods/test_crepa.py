import math

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import zscore
from support import server, tensor

from fedtail.methods.weights.crepa import Crepa

TAIL = [False, True]
SIZES = {"a": 10, "b": 10, "c": 40}
#: Against the global gradient below, the (rest, tail) cosines are (1, 1), (0.6, 0) and (0, −1).
GRADIENTS = {
    "a": tensor([[2, 0], [0, 5]]),
    "b": tensor([[3, 4], [0, 0]]),
    "c": tensor([[0, 1], [0, -2]]),
}
SCORES = np.array([1.0, 0.18, -0.7])


def view(state=None, round=1, sizes=SIZES):
    state = {"global gradient": tensor([[1, 0], [0, 1]])} if state is None else state
    return server(sizes, round=round, state=state, tail=TAIL, head_gradients=GRADIENTS)


def test_scores_by_hand():
    seen = view()
    Crepa().weigh(seen)
    assert list(seen.columns["crepa_score"].values()) == pytest.approx(SCORES)


def test_one_aligned_step_matches_finite_differences():
    seen = view()
    weights = Crepa().weigh(seen)
    noise = np.random.default_rng(1).standard_normal((64, 3))

    def loss(point):
        shares = softmax(point[:3] + point[3:] * noise, axis=1)
        expected = (shares * (1.5 * np.log(3 * shares) - zscore(SCORES))).sum(axis=1).mean()
        return 3 * expected - 0.1 * np.log(point[3:]).sum()

    start = np.array([0, 0, 0, 0.3, 0.3, 0.3])
    slope = np.array([(loss(start + h) - loss(start - h)) / 2e-6 for h in 1e-6 * np.eye(6)])
    mean, deviation = np.split(start - 0.02 * slope, 2)
    assert list(seen.columns["crepa_mean"].values()) == pytest.approx(mean, abs=1e-8)
    assert list(seen.columns["crepa_deviation"].values()) == pytest.approx(deviation, abs=1e-8)
    assert list(weights.values()) == pytest.approx(
        softmax(mean + deviation * noise, axis=1).mean(0)
    )


def test_aligned_weights_settle_near_the_closed_form():
    # Without noise, the minimum of Σ p·(1.5·ln p − B̃) is softmax(B̃ / 1.5).
    state = view().state
    for number in range(1, 601):
        weights = Crepa(entropy=0).weigh(view(state, number))
    assert list(weights.values()) == pytest.approx(softmax(zscore(SCORES) / 1.5), abs=0.005)


def test_the_printed_loss_telescopes_and_lowers_the_best_client():
    seen = view()
    Crepa(objective="printed").weigh(seen)
    assert seen.columns["crepa_mean"] == pytest.approx({"a": 1 - 0.02, "b": 1, "c": 1 - 0.02 * 0.7})


def test_printed_weights_stay_above_zero():
    state, part = view().state, Crepa(objective="printed", lr=0.5)
    assert min(min(part.weigh(view(state, number)).values()) for number in range(1, 20)) == 1e-3


def test_the_global_gradient_is_the_weighted_mean():
    seen = view()
    seen.weights = {"a": 0.5, "b": 0.5, "c": 0.0}
    Crepa().update(seen, {})
    assert seen.state["global gradient"].tolist() == [[2.5, 2], [0, 2.5]]


@pytest.mark.parametrize("objective", ["aligned", "printed"])
@pytest.mark.parametrize(("start", "shares"), [("equal", [1, 1, 1]), ("sizes", [0.5, 0.5, 2])])
def test_round_one_has_equal_scores_and_the_chosen_start(objective, start, shares):
    seen = view(state={})
    weights = np.array(
        list(Crepa(objective=objective, start=start, samples=4000).weigh(seen).values())
    )
    assert set(seen.columns["crepa_score"].values()) == {0}
    assert 3 * weights / weights.sum() == pytest.approx(shares, abs=0.06)


def test_a_lone_client_gets_all_the_weight():
    seen = view(sizes={"a": 3})
    assert Crepa().weigh(seen) == {"a": 1}
    assert math.isfinite(seen.columns["crepa_deviation"]["a"])


def test_an_absent_client_keeps_its_gaussian():
    seen = view()
    seen.weights = {"a": 0.5, "c": 0.5}
    with torch.enable_grad():
        assert set(Crepa().weigh(seen)) == {"a", "c"}
    assert seen.state["gaussians"]["b"] == [0, 0.3]
