"""The audit, and what `fedtail explain` makes of it."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from support import blobs, compare, federation, prepared, rows, run, uploads, weights, write_csv

from fedtail import FedtailError
from fedtail.analysis.effects import read_effects
from fedtail.api.explain import explain
from fedtail.simulation.audit import shapley

FLOAT64 = {"training.precision": "float64"}


def test_shapley_values_equal_the_mean_over_orders():
    def value(members):
        return len(members) ** 2 * (2 if "a" in members else 1) - ("c" in members)

    gains = {name: [] for name in "abcd"}
    for order in permutations("abcd"):
        for index, name in enumerate(order):
            gains[name].append(value(order[: index + 1]) - value(order[:index]))
    assert shapley("abcd", value) == pytest.approx(
        {name: np.mean(own) for name, own in gains.items()}
    )


@pytest.mark.parametrize("clients", [4, 12])
def test_exact_effects_use_the_weights_before_the_drop(clients):
    options = {
        "clients": clients,
        "rounds": 2,
        "epochs": 1,
        "method": "random-drop(period=2)",
        "set": FLOAT64,
    }
    logged = {
        row["client"]: row for row in rows(run(**options, audit_every=2).path / "clients.csv")
    }
    with federation(**options) as running:
        running.run_round()
        before, job = running.state.model, running.job
        running.run_round()
        models = uploads(running)
        site = prepared(**options).simulator.holdings
        test = torch.tensor(
            np.concatenate([rows["test"] for rows in site.samples.held_out.values()])
        )

    def worth(names):
        sizes, network = job.task.sizes, job.new_model()
        total = sum(sizes[name] for name in names)
        average = {key: sum(sizes[n] / total * models[n][key] for n in names) for key in before}
        network.load_state_dict(average if names else before)
        logs = network(site.feed.batch(test))[1].log_softmax(1)
        return np.mean(
            [logs[site.labels[test] == label, label].mean().item() for label in (6, 7, 8, 9)]
        )

    for name in models:
        exact = worth(list(models)) - worth([other for other in models if other != name])
        assert float(logged[name]["exact_effect"]) == pytest.approx(exact, abs=1e-10)
    values = [row["shapley"] for row in logged.values()]
    if clients <= 10:
        assert sum(map(float, values)) == pytest.approx(worth(list(models)) - worth([]))
    else:
        assert set(values) == {""}


def test_the_audit_changes_neither_training_nor_bytes():
    plain, audited = run(method="influence"), run(method="influence", audit_every=1)
    torch.testing.assert_close(weights(plain.path), weights(audited.path), rtol=0, atol=0)
    assert plain.summary["bytes"] == audited.summary["bytes"]
    with pytest.raises(FedtailError, match="fedper has none"):
        run(method="fedper", audit_every=1)


def test_agreement_is_the_mean_spearman_over_audited_rounds():
    result = run(method="influence", clients=12, rounds=6, audit_every=3)
    table = rows(result.path / "clients.csv")
    by_round = [
        [[float(r["effect"]), float(r["exact_effect"])] for r in table if r["round"] == n]
        for n in "36"
    ]
    agreement = read_effects(result.path, result.summary).agreement
    assert agreement["effect"].mean == pytest.approx(
        np.mean([spearmanr(own).statistic for own in by_round])
    )
    assert agreement["effect"].mean > 0.8
    assert list(agreement) == ["effect", "cosine", "size", "random"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["influence", "fedtail+influence(drop=0)"])
@pytest.mark.parametrize("seed", range(3))
def test_planted_clients_rank_last_and_first(method, seed):
    """On real digits, one site calls its tail samples 0, and one alone holds the 9s."""
    digits, rng, body = load_digits(), np.random.default_rng(seed), []
    sites = ["a", "b", "c", "d", "careless", "sole"]
    for digit in range(10):
        images = rng.permutation(digits.data[digits.target == digit])[: 150 if digit < 6 else 36]
        for index, pixels in enumerate(images[:15] if digit == 9 else images):
            site = "sole" if digit == 9 else sites[index % 6]
            body.append([site, 0 if site == "careless" and digit >= 6 else digit, *pixels])
    data = write_csv("planted.csv", ["site", "y", *range(64)], body)
    result = run(data=data, label="y", client_column="site", method=method, rounds=30, seed=seed)
    effects = read_effects(result.path, result.summary)
    assert effects.clients[-1].name == "careless"
    assert max(effects.clients, key=lambda own: own.columns["effect_9"].mean).name == "sole"
    assert explain(result.path)[0].rows[-1][0] == "careless"


def test_a_dropped_sole_source_gets_a_warning(reports):
    sites = {"n": {"a": 40, "b": 20}, "s": {"a": 30, "b": 9}, "only": {"a": 5, "c": 10}}
    result = run(**blobs(sites), method="random-drop(period=1)", rounds=9, audit_every=3)
    warning, *_, meaning, _ = explain(result.path)
    assert warning.text.startswith(
        "Warning: only holds 8 of the 8 training samples of c, and was dropped."
    )
    assert "one round" in meaning
    assert warning.text in Path(result.path, "report.html").read_text(encoding="utf-8")


def test_a_run_without_effects_says_how_to_get_them():
    assert "+influence(drop=0)" in explain(run().path)[-2]
    compare(method=["fedavg", "influence"])
    assert explain(Path("c"))[0].startswith("influence, seed 0")
