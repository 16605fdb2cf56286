"""The parts that replace or personalise the head."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from support import asking, client, federation, rows, run, server, tensor, weights
from torch.nn import functional as F

import fedtail
from fedtail.methods.served_head.ccvr import Ccvr, class_gaussians
from fedtail.methods.served_head.creff import Creff, class_gradients, mismatch
from fedtail.methods.served_head.head_fit import fit_head, with_ones
from fedtail.methods.served_head.tau_norm import TauNorm


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def linear(weight, bias):
    return {"head.weight": tensor(weight), "head.bias": tensor(bias)}


@pytest.mark.parametrize(("tau", "first_row"), [(1, [0.6, 0.8]), (0.5, [3 / 5**0.5, 4 / 5**0.5])])
def test_tau_norm(tau, first_row):
    served = TauNorm(tau=tau).serve(server({"a": 1}, model=linear([[3, 4], [0, 0]], [1, 2])))
    assert served["head.weight"].flatten().tolist() == pytest.approx([*first_row, 0, 0])
    assert served["head.bias"].tolist() == [0, 0]


def test_creff_class_gradients_equal_autograd():
    features, head = torch.randn(9, 4).double(), torch.randn(3, 5).double().requires_grad_()
    labels = torch.tensor([0] * 8 + [2])
    sent = Creff().tally(client(features, labels, 3, announced={"head": head.detach()}))
    assert sent["held"].tolist() == [1, 0, 1]
    assert not sent["gradients"][1].any()
    for label in (0, 2):
        own = labels == label
        loss = F.cross_entropy(F.linear(features[own], head[:, :-1], head[:, -1]), labels[own])
        torch.testing.assert_close(sent["gradients"][label], torch.autograd.grad(loss, head)[0])


def test_creff_mismatch_by_hand():
    # The rows have cosines 0 and 0.6, and the bias vectors (1, 0) and (−1, 0) have −1.
    ours, theirs = tensor([[[1, 0, 1], [3, 4, 0]]]), tensor([[[0, 2, -1], [1, 0, 0]]])
    assert mismatch(ours, theirs).item() == pytest.approx(1 + 0.4 + 2)


def test_creff_matches_only_the_reported_classes():
    part = Creff(features=5, epochs=1)
    seen = server({"a": 1}, 3, 4, model=linear(np.eye(3, 4) / 10, [0, 0, 0]))
    head, labels = part.announce(seen)["head"], torch.tensor([0, 2])
    real = class_gradients(head, torch.randn(2, 20, 4).double() + 2, labels)
    seen.totals = {
        "held": tensor([2, 0, 1]),
        "gradients": torch.stack([2 * real[0], 0 * real[0], real[1]]),
    }
    before = seen.state["features"].clone()
    part.update(seen, {})
    after = seen.state["features"]
    assert after[1].equal(before[1])
    gaps = [mismatch(class_gradients(head, own[labels], labels), real) for own in (before, after)]
    assert gaps[1] < 0.1 * gaps[0]


@pytest.mark.parametrize("scale", [1, 6])
def test_the_full_batch_head_is_the_one_that_sgd_reaches(scale):
    features = scale * (torch.randn(4, 40, 12) + torch.randn(4, 1, 12) / 2 + 0.5)
    start = torch.randn(4, 13) / 10
    inputs, labels = with_ones(features.flatten(0, 1)), torch.arange(4).repeat_interleave(40)
    head = start.clone().requires_grad_()
    path = []
    for _ in range(300):
        for batch in torch.randperm(160).split(32):
            path.append(head.detach().clone())
            loss = F.cross_entropy(inputs[batch] @ head.T, labels[batch])
            head.data -= 0.01 * torch.autograd.grad(loss, head)[0]
    ours = fit_head(start, features, epochs=300, batch_size=32, lr=0.01)
    reached = torch.stack(path[-50:]).mean(dim=0)  # Averaging takes out the last batches' noise.
    assert (ours - reached).norm() / reached.norm() < 0.03


def test_ccvr_pools_to_numpys_mean_and_covariance():
    features, labels = torch.randn(30, 3).double(), torch.tensor([0, 1] * 14 + [0, 2])
    halves = [
        Ccvr().answer(client(features[own], labels[own], 3)) for own in (slice(11), slice(11, None))
    ]
    means, covariances = class_gaussians(*(halves[0][key] + halves[1][key] for key in halves[0]))
    for label in (0, 1):
        np.testing.assert_allclose(means[label], features[labels == label].mean(dim=0))
        np.testing.assert_allclose(covariances[label], np.cov(features[labels == label].T))
    assert covariances[2].abs().max() < 1e-12


def test_ccvr_moves_the_boundary_to_the_midpoint_and_spares_an_empty_class():
    features = torch.cat([torch.randn(3000, 1) - 1, torch.randn(300, 1) + 3]).double()
    features = F.pad(features, (0, 1))  # A feature with no variance.
    part = Ccvr(features=3000, epochs=30)
    totals = part.answer(client(features, [0] * 3000 + [1] * 300, 3))
    model = linear([[-1, 0], [1, 0], [7, 7]], [4, -4, -9])
    served = part.serve(asking(lambda _: totals, 3300, 3, model=model))
    weight, bias = served["head.weight"], served["head.bias"]
    assert ((bias[0] - bias[1]) / (weight[1, 0] - weight[0, 0])).item() == pytest.approx(1, abs=0.2)
    assert (weight[2].tolist(), bias[2].item()) == ([7, 7], -9)


@pytest.mark.parametrize("part", ["creff(match_steps=2)", "ccvr", "tau-norm"])
def test_training_goes_on_from_the_averaged_head(part):
    with federation(rounds=3) as plain, federation(rounds=3, method=part) as other:
        for _ in range(3):
            plain.run_round()
            other.run_round()
            served = other.served()
        torch.testing.assert_close(other.state.model, plain.state.model, rtol=0, atol=0)
        assert not served["head.weight"].equal(plain.state.model["head.weight"])


def test_fedper_with_one_client_is_that_client_training_alone():
    alone, personal = (
        weights(run(clients=1, method=method).path) for method in ("fedavg", "fedper")
    )
    assert personal["personal.head.weight"][0].equal(alone["head.weight"])
    assert personal["backbone.1.weight"].equal(alone["backbone.1.weight"])


def test_fedper_heads_load_and_give_the_reported_scores():
    result = run(method="fedper", local_imbalance=10, rounds=6)
    test = [row for row in rows(result.path / "split.csv") if row["side"] == "test"]
    images = load_digits().images[[int(row["sample"]) for row in test]]
    truth, counts = np.array([row["label"] for row in test]), result.summary["partition"]["counts"]
    recalls = {}
    for name in counts:
        chosen = fedtail.load(result.path, client=name).predict(images)
        recalls[name] = np.array([(chosen[truth == c] == c).mean() for c in "0123456789"])
    own = [np.average(recalls[name], weights=counts[name]) for name in counts]
    final = result.summary["final"]
    balanced = np.mean(list(recalls.values()))
    assert final["personalised"] == pytest.approx(
        {"mean": np.mean(own), "worst": min(own), "balanced": balanced}
    )
    assert final["balanced"] == pytest.approx(balanced)
    assert np.mean(own) > balanced
    with pytest.raises(fedtail.FedtailError, match="a model for each client"):
        fedtail.load(result.path)
