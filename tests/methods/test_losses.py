"""Each client-side formula, against numbers worked by hand or by another library."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import halfnorm
from support import server, step, tensor

from fedtail.methods.geometry.simplex import frame
from fedtail.methods.loss.balanced_softmax import BalancedSoftmax
from fedtail.methods.loss.fedgrab import FedGrab
from fedtail.methods.loss.fedlc import FedLc
from fedtail.methods.loss.focal import Focal
from fedtail.methods.loss.gcl import Gcl
from fedtail.methods.loss.ldam import Ldam
from fedtail.methods.penalty.disa import Disa
from fedtail.methods.penalty.fedprox import FedProx
from fedtail.methods.weights.fedavg import FedAvg
from fedtail.methods.weights.uniform import Uniform


def loss(part, given):
    return part.loss(given, {})[0].item()


def entropy(logits, label):
    return logsumexp(logits) - logits[label]


def test_fedavg_and_uniform_weights():
    seen = server({"a": 30, "b": 10})
    assert FedAvg().weigh(seen) == {"a": 30, "b": 10}
    assert Uniform().weigh(seen) == {"a": 1, "b": 1}


def test_fedprox():
    now, before = {"w": tensor([1, 2]), "b": tensor([3])}, {"w": tensor([0, 0]), "b": tensor([1])}
    assert loss(FedProx(), step([[0, 0]], [0], parameters=now, received=before)) == pytest.approx(
        0.045
    )


def test_focal():
    given = step([[math.log(3), 0], [math.log(3), 0]], [0, 1])
    by_hand = (-(0.25**2) * math.log(0.75) - 0.75**2 * math.log(0.25)) / 2
    assert loss(Focal(), given) == pytest.approx(by_hand)


def test_focal_has_a_gradient_at_certainty():
    given = step([[900, 0]], [0])
    assert (
        torch.autograd.grad(Focal(gamma=0.5).loss(given, {})[0], given.logits)[0].isfinite().all()
    )


def test_balanced_softmax():
    assert loss(BalancedSoftmax(), step([[0, 0, 0]], [1], [7, 1, 0])) == pytest.approx(
        -math.log(1.5 / 9.5)
    )


def test_fedlc_drops_an_absent_class():
    given = step([[1, 0, 3]], [1], [16, 1, 0])
    assert loss(FedLc(), given) == pytest.approx(entropy([1 - 0.5, 0 - 1], 1))


def test_ldam_margins_over_the_classes_present():
    given = step([[3, 6, 0], [3, 6, 0]], [0, 1], [32, 2, 0])
    expected = (entropy([3 - 30 * 0.25, 6, 0], 0) + entropy([3, 6 - 30 * 0.5, 0], 1)) / 2
    assert loss(Ldam(), given) == pytest.approx(expected)


@pytest.mark.parametrize("part", [Gcl(), Ldam()])
def test_the_cosine_head(part):
    head = part.head(2, 2)
    head.weight.data = torch.tensor([[2.0, 0.0], [0.0, -7.0]])
    assert head(torch.tensor([[3.0, 4.0], [0.0, 0.0]])).flatten().tolist() == pytest.approx(
        [18, -24, 0, 0]
    )


def test_gcl_clouds():
    draws = np.array([0.3, 0.6, 0.9, 0.9999])
    sizes = np.minimum(halfnorm(scale=1 / 3).ppf(draws), 1)
    given = step([[1, 2, 3, 4]], [1], [100, 10, 1, 0], random=tensor(draws)[None])
    clouded = np.array([1, 2, 3, 4]) - 30 * 0.5 * np.array([0, 0.5, 1, 1]) * sizes
    assert loss(Gcl(), given) == pytest.approx(entropy(clouded, 1))


def test_gcl_with_equal_counts_is_cross_entropy():
    given = step([[1, 2]], [0], [5, 5], random=tensor([[0.5, 0.5]]))
    assert loss(Gcl(), given) == pytest.approx(entropy([1, 2], 0))


def test_fedgrab_gains_totals_and_bypass():
    # With e = 0.1 and no history, u = 1.011, β⁺ = 1.55549 and β⁻ = 0.62813. Class 1 is bypassed.
    state = {"error": tensor([0.1, 0.1]), "sum": tensor([0, 0]), "previous": tensor([0, 0])}
    announced, draws = {"bypass": tensor([0.2, 0.8])}, tensor([[0.5, 0.5]] * 2)
    given = step([[0, 0], [0, 0]], [0, 1], announced=announced, random=draws)
    value, after = FedGrab(kp=10).loss(given, state)
    (gradient,) = torch.autograd.grad(value, given.logits)
    expected = [-0.25 * 1.55549, 0.25, 0.25 * 0.62813, -0.25]
    assert gradient.flatten().tolist() == pytest.approx(expected, abs=1e-5)
    assert after["error"].tolist() == pytest.approx(
        [0.1 + 0.25 * (0.62813 - 1.55549), 0.1], abs=1e-5
    )
    assert after["sum"].tolist() == after["previous"].tolist() == [0.1, 0.1]


def test_fedgrab_starts_as_sigmoid_cross_entropy():
    part = FedGrab()
    state = {
        name: value.double() for name, value in part.client_state(server({"a": 1}).task).items()
    }
    given = step(
        [[1, -2], [0.5, 3]],
        [0, 1],
        announced={"bypass": tensor([0, 0])},
        random=tensor([[0.5] * 2] * 2),
    )
    plain = torch.nn.functional.binary_cross_entropy_with_logits(
        given.logits, torch.eye(2).double(), reduction="sum"
    )
    ours, theirs = (
        torch.autograd.grad(v, given.logits)[0] for v in (part.loss(given, state)[0], plain / 2)
    )
    torch.testing.assert_close(ours, theirs)


def test_fedgrab_priors():
    seen = server(
        {"a": 1}, 3, counts=[5, 90, 20], model={"head.weight": tensor([[3, 4], [0, 3], [2, 0]])}
    )
    assert FedGrab().announce(seen)["bypass"].tolist() == pytest.approx([0.5, 0.3, 0.2])
    assert FedGrab(bypass="rank").announce(seen)["bypass"].tolist() == pytest.approx([0.3, 1, 0.65])


def test_the_disa_frame_is_a_simplex_or_evenly_spread():
    torch.manual_seed(0)
    simplex = frame(torch.randn(6, 4).double())
    torch.testing.assert_close(simplex.T @ simplex, (4 * torch.eye(4).double() - 1) / 3)
    pentagon = frame(torch.randn(2, 5).double())
    nearest = (pentagon.T @ pentagon).fill_diagonal_(-1).max(dim=1).values
    assert nearest.tolist() == pytest.approx([math.cos(2 * math.pi / 5)] * 5, abs=0.03)


def test_disa_against_the_transport_dual():
    torch.manual_seed(0)
    features, directions = 3 * torch.randn(5, 4).double(), frame(torch.randn(4, 3).double())
    scaled = ((features - features.mean(0)) / features.std(0, correction=0)).numpy()
    cost = 1 - scaled / np.linalg.norm(scaled, axis=1, keepdims=True) @ directions.numpy()

    def plan(dual):
        return np.exp(dual[:5, None] + dual[5:] - cost)

    dual = minimize(lambda d: plan(d).sum() - d[:5].mean() - d[5:].mean(), np.zeros(8), tol=1e-12).x
    given = step([[0] * 3] * 5, [0] * 5, features=features, announced={"frame": directions})
    assert loss(Disa(), given) == pytest.approx(0.1 * (plan(dual) * cost).sum(), rel=1e-4)


@pytest.mark.parametrize(("samples", "expected"), [(1, 0), (4, 0.1)])
def test_disa_on_one_sample_and_on_features_with_no_variance(samples, expected):
    features = torch.ones(samples, 4).double().requires_grad_()
    announced = {"frame": frame(torch.eye(4, 3).double())}
    value, _ = Disa().loss(
        step([[0] * 3] * samples, [0] * samples, features=features, announced=announced), {}
    )
    assert value.item() == pytest.approx(expected)
    assert torch.autograd.grad(value, features)[0].isfinite().all()
