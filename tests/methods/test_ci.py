import math

import numpy as np
import pytest
import torch
from scipy.stats import norm, spearmanr
from support import client, server, tensor

from fedtail.methods.intervention.causal_model import CausalModel, Rounds
from fedtail.methods.intervention.ci import CausalIntervention
from fedtail.methods.intervention.random_drop import RandomDrop

TAIL = [False, True]


def play(part, state, number, cosines, scores, took_part=None, tail=TAIL):
    """One round in which each client has this Y′ and this (log-likelihood, count)."""
    torch.manual_seed(number)
    state["global gradient"] = tensor([[1, 0], [1, 0]])
    seen = server(
        dict.fromkeys(cosines, 1),
        round=number,
        state=state,
        tail=tail,
        head_gradients={n: tensor([[1, 0], [c, math.sqrt(1 - c * c)]]) for n, c in cosines.items()},
        reports={name: {"tail score": tensor(scores[name])} for name in cosines},
    )
    weights = part.weigh(seen)
    seen.weights = took_part or weights
    part.update(seen, {})
    return weights, seen.columns


def planted(effect, penalty, rounds=70, seed=0):
    """Rounds in which Y sums effect(Y′_k) over a random half of the clients, plus noise."""
    rng, part, state, score = (
        np.random.default_rng(seed),
        CausalIntervention(penalty=penalty),
        {},
        0.0,
    )
    names = [f"c{index}" for index in range(10)]
    for number in range(1, rounds + 1):
        cosines = np.linspace(-0.8, 0.8, 10) + rng.uniform(-0.1, 0.1, 10)
        took_part = (rng.random(10) < 0.5).astype(float)
        scores = {name: [score, 1] for name in names}
        by_name = dict(zip(names, cosines, strict=True)), dict(zip(names, took_part, strict=True))
        _, columns = play(part, state, number, by_name[0], scores, by_name[1])
        score += effect(cosines) @ took_part + rng.normal(0, 0.1)
    return np.array(list(columns["effect"].values())), effect(cosines)


@pytest.mark.slow
@pytest.mark.parametrize(
    "effect",
    [lambda y: y, lambda y: -y, lambda y: 0.25 - y],
    ids=["with the cosine", "against the cosine", "shifted"],
)
def test_a_planted_effect_is_recovered_with_the_penalty_off(effect):
    estimated, true = planted(effect, penalty=0)
    assert spearmanr(estimated, true).statistic > 0.95
    clear = np.abs(true) > 0.15
    assert (np.sign(estimated) == np.sign(true))[clear].all()


@pytest.mark.slow
def test_a_strong_penalty_pulls_the_effects_to_the_cosines():
    estimated, true = planted(lambda y: -y, penalty=1000, rounds=30)
    assert estimated == pytest.approx(-true, abs=0.15)


def test_the_report_is_the_tail_log_likelihood_and_count():
    logits = tensor([[0, 0], [math.log(3), 0], [5, 0]])
    sent = CausalIntervention().report(client(logits, [1, 1, 0], 2, torch.nn.Identity(), TAIL))
    assert sent["tail score"].tolist() == pytest.approx([math.log(1 / 2) + math.log(1 / 4), 2])
    none = CausalIntervention().report(client(logits, [0, 0, 0], 2, torch.nn.Identity(), TAIL))
    assert none["tail score"].tolist() == [0, 0]


def test_the_outcome_pairs_with_the_round_before_over_clients_in_both():
    part, state = CausalIntervention(steps=1), {}
    _, columns = play(part, state, 1, {"a": 0.6, "b": -0.2}, {"a": [-8, 4], "b": [-9, 1]})
    assert columns["cosine"] == pytest.approx({"a": 0.6, "b": -0.2})
    play(part, state, 2, {"a": 0.1, "c": 0.1}, {"a": [-6, 4], "c": [-50, 2]})
    play(part, state, 3, {"b": 0.1, "d": 0.1}, {"b": [-1, 1], "d": [0, 0]})  # Nobody in common.
    play(part, state, 4, {"d": 0.1}, {"d": [0, 0]})  # No tail sample.
    play(part, state, 5, {"d": 0.1}, {"d": [-1, 1]}, tail=[True, False])  # Another tail.
    assert [entry["outcome"] for entry in state["history"]] == [0.5, None, None, None, None]
    assert state["history"][2]["took_part"].sum() == 1
    assert state["parameters"].isfinite().all()


def test_equal_cosines_and_a_single_outcome_stay_finite():
    part, state = CausalIntervention(period=1), {}
    for number in (1, 2):
        scores = {name: [-1 / number, 1] for name in "abcd"}
        weights, columns = play(part, state, number, dict.fromkeys("abcd", 0.0), scores)
        assert np.isfinite(list(columns["effect"].values())).all()
        assert sum(weight == 0 for weight in weights.values()) == 1


def test_the_loss_is_equation_11_worked_with_scipy():
    torch.manual_seed(0)
    model = CausalModel(latent=2, components=2, couplings=2).double()
    context, noise = torch.randn(3, 3).double(), torch.randn(4, 3, 2).double()
    cosine, took_part = np.array([0.5, -0.1, 0.2]), np.array([1.0, 0.0, 1.0])
    rounds = Rounds(
        tensor(cosine),
        context,
        tensor(took_part),
        tensor([1 / 3] * 3),
        torch.zeros(3).long(),
        tensor([0.7]),
        tensor([1]),
    )
    with torch.no_grad():
        mean, spread = model.encoder(context).chunk(2, dim=-1)
        deviation = np.logaddexp(0, spread.numpy() - 1) + 0.02
        latent = mean + tensor(deviation) * noise
        effects, decoded = (net(latent)[..., 0].numpy() for net in (model.effect, model.decoder))
        log_prior = model.prior().log_prob(latent).numpy()
    outcome = norm.pdf(0.7, effects @ took_part / math.sqrt(3), math.log(2) + 0.02)
    log_decoder = norm.logpdf(context[:, 0], decoded, np.logaddexp(0, -2) + 0.02)
    ratio = (log_decoder + log_prior - norm.logpdf(latent, mean, deviation).sum(axis=-1)).sum(
        axis=1
    )
    objective = np.log(outcome.mean()) + (outcome / outcome.mean() * ratio).mean()
    penalty = ((effects.mean(axis=0) - cosine) ** 2).mean()
    loss = model.loss(rounds, noise, penalty=10)
    assert loss.item() == pytest.approx(10 * penalty - objective)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert all(gradient.abs().sum() > 0 for gradient in gradients)


@pytest.mark.parametrize(
    ("clients", "drop", "number", "dropped"),
    [
        (40, None, 3, 10),
        (40, None, 4, 0),
        (3, None, 6, 1),
        (1, None, 3, 0),
        (5, 9, 3, 4),
        (5, 0, 3, 0),
    ],
)
def test_the_lowest_are_dropped_on_the_period_and_one_always_stays(clients, drop, number, dropped):
    scores = {f"c{index}": -index for index in range(clients)}
    seen = server(dict.fromkeys(scores, 1), round=number)
    weights = CausalIntervention(drop=drop).without_lowest(seen, scores)
    assert [weight == 0 for weight in weights.values()] == [False] * (clients - dropped) + [
        True
    ] * dropped


def test_random_drop_favours_nobody():
    views = (server(dict.fromkeys("abcd", 1), round=number) for number in range(1, 1001))
    dropped = np.array(
        [[w == 0 for w in RandomDrop(period=1).weigh(seen).values()] for seen in views]
    )
    assert (dropped.sum(axis=1) == 1).all()
    assert dropped.mean(axis=0) == pytest.approx([0.25] * 4, abs=0.04)
