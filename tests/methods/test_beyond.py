"""The parts that go past the papers."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import log_loss
from support import asking, client, federation, server, step, tensor, uploads

from fedtail import FedtailError
from fedtail.methods.intervention.ci import CausalIntervention
from fedtail.methods.intervention.influence import Influence
from fedtail.methods.loss.logit_adjust import LogitAdjust
from fedtail.methods.method import compose
from fedtail.methods.served_head.calibrate import BLENDS, SCALES, Calibrate
from fedtail.methods.server_step.server_momentum import ServerMomentum
from fedtail.methods.weights.crepa import Crepa
from fedtail.models.heads import CosineHead
from fedtail.models.input_form import InputForm


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_logit_adjust_uses_the_global_shares_and_not_the_clients():
    announced = LogitAdjust().announce(server({"a": 1}, 3, counts=[90, 9, 0]))
    value, _ = LogitAdjust().loss(step([[0, 0, 0]], [1], [1, 50, 0], announced=announced), {})
    assert value.item() == pytest.approx(-math.log(9 / 99.5))


def test_server_momentum_by_hand():
    part, state, model = ServerMomentum(smoothing=0.8), {}, {"w": tensor([0]), "var": tensor([1])}
    for number, (average, expected) in enumerate(
        [(1, 1), (3, 1 + 0.8 + 2), (3.8, 3.8 + 0.8 * 2.8)], 1
    ):
        seen = server({"a": 1}, round=number, state=state, model=model, parameters=("w",))
        model = part.update(seen, {"w": tensor([average]), "var": tensor([0.1])})
        assert (model["w"].item(), model["var"].item()) == pytest.approx((expected, 0.1))
    second = 0.2 * 1 + 0.8 * 3.8
    assert part.serve(seen)["w"].item() == pytest.approx(second / 3 + 6.04 * 2 / 3)


def test_server_momentum_never_touches_batch_norm_statistics():
    with federation(model="cnn", lr=0.02, method="server-momentum") as running:
        for _ in range(3):
            record = running.run_round()
        models = uploads(running)
    for name, follows in (("backbone.1.running_var", True), ("backbone.1.weight", False)):
        average = sum(share * models[own][name] for own, share in record.weights.items())
        assert torch.allclose(running.state.model[name], average) == follows


def served(part, clients, head):
    """Serve over clients that are (features, labels) pairs."""
    classes = len(head.weight)

    def ask(announced):
        answers = [
            part.answer(client(h, y, classes, head, announced=announced)) for h, y in clients
        ]
        return {key: sum(answer[key] for answer in answers) for key in answers[0]}

    model = {f"head.{name}": value for name, value in head.state_dict().items()}
    return part.serve(asking(ask, sum(len(labels) for _, labels in clients), classes, model=model))


def gaussians():
    labels = torch.tensor([0] * 60 + [1] * 25 + [2] * 8)[torch.randperm(93)]
    features = torch.randn(93, 4).double() @ torch.randn(4, 4).double() + torch.eye(3, 4)[labels]
    return features, labels, [(features[:30], labels[:30]), (features[30:], labels[30:])]


def test_calibrate_is_scikit_learns_discriminant_with_the_noise_in_place_of_its_prior():
    features, labels, clients = gaussians()
    ours = served(Calibrate(), clients, torch.nn.Linear(4, 3).double())
    theirs = LinearDiscriminantAnalysis("lsqr", shrinkage=0.1).fit(features, labels)
    np.testing.assert_allclose(ours["head.weight"], theirs.coef_)
    within = LinearDiscriminantAnalysis("lsqr").fit(features, labels).covariance_
    noise = np.linalg.solve(theirs.covariance_, within).trace() / labels.bincount().numpy()
    expected = theirs.intercept_ - np.log(theirs.priors_) + noise / 2
    np.testing.assert_allclose(ours["head.bias"], expected)


def test_calibrate_gives_small_classes_back_what_the_noise_of_their_means_takes():
    """With means of 1 and 12 and squares of 2 and 8 about them, S = Σ = 10/5, so tr(Σ⁻¹S) = 1."""
    features, labels = tensor([[0], [2], [10], [12], [14]]), torch.tensor([0, 0, 1, 1, 1])
    head = served(Calibrate(), [(features, labels)], torch.nn.Linear(1, 2).double())
    assert head["head.weight"].flatten().tolist() == pytest.approx([1 / 2, 12 / 2])
    assert head["head.bias"].tolist() == pytest.approx([-1 / 4 + 1 / 4, -144 / 4 + 1 / 6])


def test_the_fitted_blend_has_the_least_balanced_loss():
    (features, labels, clients), head = (
        gaussians(),
        torch.nn.Linear(4, 3).double().requires_grad_(False),
    )

    def logits(own):
        return features @ own["head.weight"].T + own["head.bias"]

    def loss(values):
        return log_loss(labels, values.softmax(1), sample_weight=1 / labels.bincount()[labels])

    closed_form = logits(served(Calibrate(), clients, head))
    half = logits(served(Calibrate(blend=0.5), clients, head))
    torch.testing.assert_close(half, (closed_form + head(features)) / 2)
    least = min(loss(s * head(features).lerp(closed_form, b)) for b in BLENDS for s in SCALES)
    assert loss(logits(served(Calibrate(blend="fit"), clients, head))) == pytest.approx(least)


def test_calibrate_with_no_variance_an_empty_class_and_a_minimum_count():
    features, labels = (
        tensor([[1, 0], [1, 0], [0, 1], [0, 1], [7, 7]]),
        torch.tensor([0, 0, 1, 1, 2]),
    )
    part = Calibrate(min_count=2)
    sent = part.answer(client(features, labels, 3))
    assert (sent["counts"].tolist(), sent["moments"].tolist()) == ([2, 2, 0], [[2, 0], [0, 2]])
    head = served(part, [(features[:4], labels[:4])], torch.nn.Linear(2, 3).double())
    assert all(value.isfinite().all() for value in head.values())
    assert (features @ head["head.weight"].T + head["head.bias"]).argmax(1).tolist()[:4] == [
        0,
        0,
        1,
        1,
    ]


def test_the_balanced_gradient_of_a_linear_head():
    features, labels, head = (
        torch.randn(5, 2).double(),
        torch.tensor([0, 1, 1, 2, 2]),
        torch.nn.Linear(2, 3).double(),
    )
    seen = server({"a": 1}, 3, counts=[50, 4, 2], tail=[False, True, True])
    errors = (head(features).softmax(1) - torch.eye(3)[labels]).detach()
    each = errors[:, :, None] * features[:, None] / tensor([50, 4, 4, 2, 2])[:, None, None]

    def sent(part):
        announced = {name: value.double() for name, value in part.announce(seen).items()}
        return part.tally(client(features, labels, 3, head, announced=announced))[
            "balanced gradient"
        ]

    torch.testing.assert_close(sent(Influence()), torch.stack([each[1:3].sum(0), each[3:].sum(0)]))
    torch.testing.assert_close(sent(Influence(per_class=False)), each[1:].sum(0))
    torch.testing.assert_close(sent(CausalIntervention(reference="tail")), each[1:].sum(0))
    torch.testing.assert_close(sent(Crepa(reference="tail")), each.sum(0))


@pytest.mark.parametrize(
    "make_head", [lambda: torch.nn.Linear(4, 3), lambda: CosineHead(4, 3, 5.0)]
)
def test_influence_is_the_exact_effect_of_small_updates(make_head):
    (features, labels, _), head, part = gaussians(), make_head().double(), Influence()
    shares, updates = (
        {"a": 0.7, "b": 0.2, "c": 0.1},
        {name: 1e-6 * torch.randn(3, 4).double() for name in "abc"},
    )
    seen = server(
        dict.fromkeys("abc", 1),
        3,
        4,
        [60, 25, 8],
        tail=[False, True, True],
        weights=shares,
        head_gradients=updates,
    )
    announced = {name: value.double() for name, value in part.announce(seen).items()}
    seen.totals = part.tally(client(features, labels, 3, head, announced=announced))
    part.weigh(seen)

    def likelihoods(names):
        moved = head.weight - sum(shares[n] * updates[n] for n in names) / sum(
            shares[n] for n in names
        )
        logs = torch.func.functional_call(head, {"weight": moved}, features).log_softmax(1)
        return np.array([logs[labels == label, label].mean().item() for label in (1, 2)])

    for name in "abc":
        exact = likelihoods("abc") - likelihoods("abc".replace(name, ""))
        assert [seen.columns[f"effect_{label}"][name] for label in (1, 2)] == pytest.approx(
            exact, rel=1e-3
        )
        assert seen.columns["effect"][name] == pytest.approx(exact.mean(), rel=1e-3)


@pytest.mark.parametrize("shares", [{"a": 1.0}, {"a": 1.0, "b": 1e-30}])
def test_a_lone_or_dominant_client_has_a_finite_influence(shares):
    seen = server(dict.fromkeys(shares, 1), counts=[5, 1], tail=[False, True], weights=shares)
    seen.head_gradients = {name: torch.randn(2, 2) for name in shares}
    seen.totals = {"balanced gradient": torch.randn(1, 2, 2).double()}
    Influence().weigh(seen)
    assert list(seen.columns["effect"].values()) == pytest.approx([0] * len(shares))


def test_the_tail_reference_replaces_the_global_gradient():
    gradients = {"a": tensor([[1, 0], [3, 4]]), "b": tensor([[0, 1], [0, -1]])}
    seen = server(
        {"a": 1, "b": 1},
        tail=[False, True],
        head_gradients=gradients,
        totals={"balanced gradient": tensor([[2, 0], [0, 2]])},
    )
    Crepa(reference="tail").weigh(seen)
    assert seen.columns["crepa_score"] == pytest.approx({"a": 0.3 + 0.7 * 0.8, "b": -0.7})


def test_the_recommended_method_expands_and_can_be_adjusted():
    method = compose("fedtail+influence", {"calibrate.blend": "0.5"})
    assert method.text == "logit-adjust+influence+server-momentum+calibrate"
    assert (method.parts["calibrate"].blend, method.parts["server-momentum"].smoothing) == (
        0.5,
        0.8,
    )
    with pytest.raises(FedtailError, match="no options of its own"):
        compose("fedtail(blend=1)")
    with pytest.raises(FedtailError, match="needs a loss that corrects the class prior"):
        compose("calibrate(blend=fit)")


@pytest.mark.parametrize(("inputs", "shrinkage"), [(10, 0.025), (5, 0.025 / 4), (1, 0.025 / 100)])
def test_the_decay_fades_past_forty_samples_for_an_input(inputs, shrinkage):
    # δ = rate 0.1 · decay 0.5 · a typical client's 200 of 400 samples.
    model = {"w": tensor([2.0])}
    view = server({"a": 200, "b": 200}, model=model, parameters=("w",), rate=0.1)
    view = replace(view, task=replace(view.task, form=InputForm("table", (inputs,))))
    updated = ServerMomentum(decay=0.5).update(view, model)
    assert updated["w"].item() == pytest.approx(2 * (1 - shrinkage))
