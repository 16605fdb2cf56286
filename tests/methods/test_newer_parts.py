"""The newer long-tail methods and the general optimisers, against numbers worked out apart."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import logsumexp, rel_entr, softmax
from support import asking, blobs, client, federation, prepared, run, server, step, tensor, weights
from torch.nn import functional as F

import fedtail
from fedtail.methods.loss.fedetf import FedEtf
from fedtail.methods.loss.fedlf import FedLf
from fedtail.methods.loss.fedloge import FedLoGe
from fedtail.methods.loss.fedyoyo import FedYoYo
from fedtail.methods.penalty.control_variates import Scaffold
from fedtail.methods.penalty.feddyn import FedDyn
from fedtail.methods.penalty.moon import Moon
from fedtail.methods.served_head.rucr import Rucr
from fedtail.methods.server_step.fedadam import FedAdam
from fedtail.methods.server_step.median import Median

SITES = {"north": {"a": 60, "b": 6}, "south": {"a": 5, "b": 20, "c": 10}}


def entropy(logits, labels):
    logits = np.asarray(logits, float)
    return np.mean(logsumexp(logits, axis=1) - logits[np.arange(len(labels)), labels])


def assert_close(found, expected):
    np.testing.assert_allclose(found.detach(), expected, atol=1e-6)


def test_fedyoyo_s_loss_distils_only_the_right_answers():
    weak, strong, labels = np.array([[2.0, 0], [3, 0]]), np.array([[0.0, 1], [1, 1]]), [0, 1]
    given = step(
        weak,
        labels,
        counts=[9, 1],
        inputs=torch.zeros(2, 1),
        random=torch.zeros(2, 1),
        announced={"prior": tensor([0.5, 0.5])},
        round=25,
        steps_taken=1,
        _forward=lambda inputs, parameters: (None, tensor(strong)),
    )
    # Two fusions leave 0.81 of the server's prior.
    shift = 1.5 * np.log([0.576, 0.424])
    both = entropy(np.vstack([weak, strong]) + shift, labels * 2)
    divergence = rel_entr(softmax((weak[0] + shift) / 1.5), softmax((strong[0] + shift) / 1.5))
    found, _ = FedYoYo(strong="noise").loss(given, {})
    assert_close(found, both + 4 * 0.5 * divergence.sum())
    by_entropy_alone = (softmax(weak + shift, axis=1) - np.eye(2)) / 4
    assert_close(torch.autograd.grad(found, given.logits)[0], by_entropy_alone)


def test_fedyoyo_counts_alike_samples_as_fewer():
    # Seven of class 0's directions agree and one opposes them, so r = (6/8)². Class 1's two are
    # opposite, so they earn the cap. Class 2 has a lone sample.
    features = tensor([[1, 0]] * 7 + [[-7, 0], [0, 1], [0, 3], [5, 5]])
    answer = FedYoYo().answer(client(features, [0] * 8 + [1, 1, 2], classes=4))
    assert_close(answer["effective counts"], [16 / 9, 2, 1, 0])


def test_fedyoyo_s_prior_is_a_moving_average():
    state = {}
    for counts, prior in (([2, 0], [0.75, 0.25]), ([2, 10], [0.6, 0.4])):
        answers = {"effective counts": tensor(counts)}
        seen = asking(lambda _, answers=answers: answers, 1, 2, state=state)
        assert_close(FedYoYo().announce(seen)["prior"], prior)


def test_fedetf_s_logits_are_cosines_with_a_simplex():
    head = FedEtf(scale=2).head(3, 3).double()
    head.load_state_dict({"weight": torch.eye(3), "bias": torch.zeros(3)}, strict=False)
    assert_close(head(tensor([[4, -2, -2]])), [[2, -1, -1]])


def test_fedetf_leaves_an_absent_class_out_of_the_softmax():
    found, _ = FedEtf().loss(step([[0, 0, 9]], [1], counts=[3, 1, 0]), {})
    assert_close(found, math.log(4))


def test_fedetf_personalises_the_frame_and_then_the_map():
    part, features, labels = FedEtf(alternations=1, epochs=2), torch.randn(6, 4), [0, 0, 0, 0, 1, 2]
    head = part.head(4, 3)
    found = part.personalise(client(features, labels, 3, head=head))

    simplex = math.sqrt(1.5) * (torch.eye(3) - 1 / 3)
    frame = simplex.clone().requires_grad_()
    for tuned, rate in (([frame], 0.1), ([head.weight, head.bias], 0.05)):
        optimiser = torch.optim.SGD(tuned, rate)
        for _ in range(2):
            optimiser.zero_grad()
            unit = F.normalize(F.linear(features, head.weight, head.bias))
            F.cross_entropy(unit @ frame, torch.tensor(labels)).backward()
            optimiser.step()
    assert_close(found["head.frame_change"], (frame - simplex).detach())
    assert_close(found["head.weight"], head.weight.detach())


def test_fedloge_s_frame_is_sparse_and_evenly_spread():
    frame = FedLoGe(frame_length=0.1).announce(server({"a": 1}, classes=10, features=50))["frame"]
    assert (frame == 0).sum(dim=0).tolist() == [30] * 10
    assert_close(frame.norm(dim=0), [0.1] * 10)
    # No ten directions can all have cosines below −1/9.
    assert (100 * frame.T @ frame).fill_diagonal_(-1).max() < -0.1


def test_fedloge_trains_the_features_by_the_frame_alone():
    features = tensor([[1, 0]]).requires_grad_()
    given = step(
        [[0, 0]],
        [0],
        features=features,
        announced={"frame": tensor([[0, 0], [1, -1]])},
        parameters={"head.weight": tensor([[2, 0], [0, 0]]), "head.bias": tensor([0, 1])},
        extras={"fedloge_weight": tensor([[0, 0], [3, 0]]), "fedloge_bias": tensor([0, 0])},
    )
    found, _ = FedLoGe().loss(given, {})
    assert_close(found, 3 * entropy([[0, 0], [2, 1], [0, 3]], [0, 0, 0]))
    assert_close(torch.autograd.grad(found, features)[0], [[0, -1]])


def test_fedloge_s_global_and_personal_heads():
    served = FedLoGe().serve(server({"a": 1}, model={"head.weight": tensor([[3, 4], [0, 2]])}))
    assert_close(served["head.weight"], [[1.02, 1.36], [0, 1.7]])
    view = replace(
        client(None, [0], classes=2),
        received=served | {"head.bias": tensor([1, 1])},
        extras={"fedloge_weight": tensor([[2, 0], [0, 1]]), "fedloge_bias": tensor([0.5, 0])},
    )
    personal = FedLoGe().personalise(view)
    assert_close(personal["head.weight"], [[4.04, 2.72], [0, 2.7]])
    assert_close(personal["head.bias"], [1.5, -1e4])


def test_fedloge_scales_the_smoothed_head():
    result = run(**blobs(SITES), method="fedloge+server-momentum(smoothing=0.5)", rounds=2)
    assert_close(weights(result.path)["head.weight"].norm(dim=1), [1.7] * 3)


@pytest.mark.parametrize("method", ["fedetf(alternations=5)", "fedloge"])
@pytest.mark.usefixtures("uncorrected")
def test_a_personal_model_leans_to_its_client_s_classes(method):
    options = blobs(SITES, spread=1)
    path = run(**options, method=method).path
    shared, north = (
        np.asarray(fedtail.load(path, **chosen).predict_proba(options["data"])).mean(axis=0)
        for chosen in ({}, {"client": "north"})
    )
    assert north[0] > shared[0]
    assert north[2] < shared[2]


def test_fedlf():
    features, labels = np.array([[1.0, 2, 0], [3, 2, 1], [0, 5, 4], [2, 2, 5]]), [0, 0, 1, 0]
    weight = np.array([[1.0, 0, 0], [0, 1, 0], [1, 1, 1]])
    part = FedLf(rho=0.25, centre=0.1, decorrelation=0.5)
    task = server({"a": 4}, classes=3, features=3).task
    state = {name: values.double() for name, values in part.client_state(task).items()}
    part.resample(replace(client(tensor(features), labels, 3), state=state), torch.arange(4))
    means = np.array([[2, 2, 2], [0, 5, 4], [0, 0, 0]])
    assert_close(state["means"], means)

    damped = entropy([1, 0.5, 0.25] * (features @ weight.T), labels)
    centre = entropy(-cdist(features, means) - math.sqrt(41) * np.eye(3)[labels], labels)
    products = 3 * np.corrcoef(features.T)
    correlation = np.mean(products[~np.eye(3, dtype=bool)] ** 2) / 4
    fields = {"features": tensor(features), "parameters": {"head.weight": tensor(weight)}}
    found, _ = part.loss(step(np.zeros((4, 3)), labels, counts=[3, 1, 0], **fields), state)
    assert found.item() == pytest.approx(damped + 0.1 * centre + 0.5 * correlation, rel=1e-5)


def test_rucr_s_prototypes_and_loss():
    holder = client(tensor([[2, 0], [4, 0], [3, 0], [3, 4]]), [0, 0, 0, 1], classes=2)
    announced = Rucr().announce(asking(lambda _: Rucr().answer(holder), 4, 2))
    assert_close(announced["prototypes"], [[1, 0], [0.6, 0.8]])
    for counts, other in (([1, 1], 0.6 / 0.9), ([1, 0], 0)):
        given = step([[0, 0]], [0], counts, features=tensor([[7, 0]]), announced=announced)
        by_hand = 0.15 * entropy([[1 / 0.9 + math.log(0.75), other]], [0])
        assert_close(Rucr().loss(given, {})[0], by_hand)


def test_rucr_serves_a_head_tuned_on_mixtures_in_the_last_rounds():
    model = {"head.weight": tensor([[0, 0], [0, 0]]), "head.bias": tensor([0, 0])}
    part = Rucr(features=12_800, epochs=1, lr=0.01, last_rounds=2)
    holder = replace(client(tensor([[5, 0], [0, 2]]), [0, 1], classes=2), received=model)
    seen = asking(lambda sent: part.answer(replace(holder, announced=sent)), 2, 2, model=model)
    seen.task = replace(seen.task, rounds=4)
    assert part.serve(seen) == {}
    # Class 0's mean mixture is 0.65·(1, 0) + 0.35·(½, ½). One step at 100 × 0.01 moves its row by
    # a quarter of the difference between the classes' means.
    served = part.serve(replace(seen, round=2))["head.weight"]
    np.testing.assert_allclose(served, [[0.1625, -0.1625], [-0.1625, 0.1625]], atol=2e-3)


def test_moon():
    given = step(
        [[0, 0]],
        [0],
        features=tensor([[3, 4]]),
        received={"backbone.w": tensor([[0, 2]])},
        _forward=lambda inputs, parameters: (parameters["backbone.w"], None),
    )
    first = {"backbone.w": tensor([[0, 0]]), "has trained": tensor(0)}
    assert Moon().loss(given, first)[0] == 0
    trained = replace(client(None, [0], 2), state=first, trained={"backbone.w": tensor([[5, 0]])})
    found, _ = Moon(mu=2).loss(given, Moon().after_training(trained))
    assert_close(found, 2 * entropy([[0.8 / 0.5, 0.6 / 0.5]], [0]))


@pytest.mark.parametrize(("momentum", "change"), [(0, 2.5), (0.5, 1.9)])
def test_scaffold(momentum, change):
    # Two steps at 0.1 cover 0.2, or 0.25 with momentum. The parameter fell by 0.6, and c is 0.5.
    part, state, announced = Scaffold(), {"w": tensor([2])}, {"w": tensor([0.5])}
    parameters = {"w": tensor([1]).requires_grad_()}
    term, _ = part.loss(step([[0, 0]], [0], parameters=parameters, announced=announced), state)
    assert_close(torch.autograd.grad(term, parameters["w"])[0], [-1.5])

    view = replace(
        client(None, [0, 0, 1], 2, announced=announced),
        state=state,
        received={"w": tensor([1])},
        trained={"w": tensor([0.4])},
        rate=0.1,
        steps_taken=2,
        momentum=momentum,
    )
    assert_close(part.after_training(view)["w"], [2 + change])
    seen = server({"a": 3, "b": 9}, state=dict(announced), totals=part.tally(view))
    part.update(seen, {})
    assert_close(part.announce(seen)["w"], [0.5 + change / 4])


def test_feddyn():
    part, state, received = FedDyn(mu=0.1), {"w": tensor([0.5])}, {"w": tensor([1])}
    given = step([[0, 0]], [0], parameters={"w": tensor([3])}, received=received)
    assert_close(part.loss(given, state)[0], 0.05 * 4 - 1.5)
    view = replace(client(None, [0], 2), state=state, received=received, trained=given.parameters)
    assert_close(part.after_training(view)["w"], [0.3])

    sizes = dict.fromkeys("abcd", 5)
    seen = server(sizes, model=received, parameters=("w",), weights={"a": 0.5, "b": 0.5, "c": 0})
    assert_close(part.update(seen, {"w": tensor([3])})["w"], [3 + 1])
    assert_close(part.update(seen, {"w": tensor([0])})["w"], [0 + 1 - 0.5])


@pytest.mark.parametrize("method", ["scaffold", "feddyn"])
def test_a_correction_for_drift_ends_near_the_pooled_minimum(method):
    """Ten local steps on unlike clients leave plain averaging with a gradient."""
    options = blobs(SITES, spread=1) | {"model": "linear", "epochs": 10, "batch_size": 64}
    samples = prepared(**options).simulator.holdings.samples
    rows = np.concatenate(list(samples.shards.values()))
    inputs, labels = torch.from_numpy(samples.inputs[rows]), torch.from_numpy(samples.labels[rows])

    def pooled_gradient(method):
        with federation(**options, method=method, lr=0.3, weight_decay=0.1) as running:
            for _ in range(30):
                running.run_round()
            model = running.state.model
        weight = model["head.weight"].requires_grad_()
        logits = F.linear(inputs, weight, model["head.bias"])
        loss = F.cross_entropy(logits, labels) + 0.05 * weight.square().sum()
        return torch.autograd.grad(loss, weight)[0].norm()

    assert pooled_gradient(method) < 0.02 * pooled_gradient("fedavg")


def test_fedadam():
    part, buffer = FedAdam(lr=0.1), tensor([7])
    seen = server({"a": 1}, model={"w": tensor([1])}, parameters=("w",))
    first = part.update(seen, {"w": tensor([3]), "buffer": buffer})
    assert_close(first["w"], [1 + 0.1 * 0.2 / (0.2 + 0.001)])
    assert first["buffer"] == 7
    second = part.update(seen, {"w": tensor([0])})
    assert_close(second["w"], [1 + 0.1 * 0.08 / (math.sqrt(0.0496) + 0.001)])


@pytest.mark.parametrize("clients", [1, 4, 5])
def test_the_median_is_numpy_s(clients):
    values = np.random.default_rng(0).normal(size=(clients, 2, 3))
    uploads = {str(index): {"w": tensor(rows)} for index, rows in enumerate(values)}
    model = {"w": tensor(np.ones((2, 3)))}
    seen = server(dict.fromkeys(uploads, 1), model=model, parameters=("w",), uploads=uploads)
    for _ in range(2):
        found = Median().update(seen, {"w": tensor(values.mean(axis=0))})
        assert_close(found["w"], np.median(values, axis=0))
