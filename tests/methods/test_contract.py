"""What every part must do, alone and with others."""

from functools import cache

import numpy as np
import pandas as pd
import published_parts
import pytest
import torch
from findings import ROLES, findings
from part_data import blobs_for
from support import assert_same_run, federation, rows, run, weights

import fedtail
from fedtail.agreement.counts import SAMPLE_COUNT
from fedtail.methods.presentation import multi_label_parts
from fedtail.methods.registry import BUILT_IN
from fedtail.rounds.items import HEAD_GRADIENT, TRAINED_MODEL, part_key
from fedtail.rounds.statistics import Train, Upload
from fedtail.runs import rounds
from fedtail.simulation.simulated_clients import SimulatedClients
from fedtail.sums.policy import Policy
from fedtail.sums.statistic import size

#: Settings that shorten the slow parts.
LIGHT = {
    "ci": "ci(steps=2)",
    # These tests' clients are alike, so the parts must be made to find clusters.
    "clustered": "clustered(clusters=2)",
    "cfl": "cfl(warmup=1, ratio=1, agreement=-1)",
    "ifca": "ifca(clusters=2)",
    "creff": "creff(features=10, match_steps=30, match_lr=1)",
    # Its teacher here has random weights, and so nothing to teach.
    "clip2fl": "clip2fl(features=10, match_steps=30, match_lr=1, weight=0.1)",
    "fedic": "fedic(steps=3, unlabelled_batch_size=8)",
    "server-fine-tune": "server-fine-tune(steps=3)",
    "fedetf": "fedetf(alternations=1)",
    "rucr": "rucr(features=10, epochs=5, last_rounds=100)",
    # Its usual strong view is for images, and these tests use a table.
    "fedyoyo": "fedyoyo(strong=noise)",
    "with-direct": "with-direct(features=16, forest=false)",
}
#: The reference rows are not federated, and learners have no rounds. They have tests of their own.
APART = ("local", "pooled", "direct", "logistic")
PARTS = {name: part for name, part in BUILT_IN.items() if name not in APART}
ALONE = [LIGHT.get(name, name) for name in PARTS]
#: The parts take the longer tests several at a time. One that is in no group takes them with `ci`.
TOGETHER = [
    ("fedyoyo", "scaffold", "rucr", "ci"),
    ("fedetf", "moon", "fedadam", "ci"),
    ("fedloge", "median", "ci"),
    ("fedlf", "feddyn", "with-direct", "ci"),
    ("fedgrab", "crepa", "creff", "ci"),
    ("gcl", "disa", "fedic", "influence"),
    ("focal", "fedprox", "uniform", "ccvr", "random-drop"),
    ("ldam", "fedavg", "fedper", "ci"),
    ("fedlc", "server-fine-tune", "tau-norm", "influence"),
    ("balanced-softmax", "server-momentum", "random-drop"),
    ("logit-adjust", "calibrate", "ci"),
]
GROUPED = {name for names in TOGETHER for name in names}
GROUPS = [
    "+".join(LIGHT.get(name, name) for name in names)
    for names in (*TOGETHER, *((name, "ci") for name in PARTS if name not in GROUPED))
]
OTHER_OPTIONS = [
    "fedgrab(bypass=rank)+crepa(objective=printed)",
    "crepa(reference=tail)+ci(reference=tail, steps=2)",
    "gcl+influence(per_class=false)",
    "fedtail",
    "fedtail+ci(steps=2)",
]

SITES = {
    "north": {"a": 90, "b": 40, "c": 14},
    "south": {"a": 50, "b": 20, "c": 12},
    "east": {"a": 45, "b": 30, "c": 10},
    "west": {"a": 20, "b": 20, "c": 9},
}

every_method = pytest.mark.parametrize("method", [*ALONE, *GROUPS, *OTHER_OPTIONS])
every_part = pytest.mark.parametrize("method", ["fedavg", *GROUPS, *OTHER_OPTIONS])


@cache
def risks_after(method, on_images):
    options = blobs_for("clip2fl" if on_images else method, SITES)
    if "clip2fl" not in str(method):
        options.pop("clip2fl.teacher", None)
    options["set"] = {"training.precision": "float64", "scoring.window": 1}
    model = fedtail.load(run(**options, method=method).path, client="west")
    return model.predict_proba(options["data"][0] if on_images else pd.read_csv(options["data"]))


def assert_it_changes_the_model(part):
    """The saved model must differ from that of the same run without the part."""
    control = "uniform" if part == "fedavg" else "fedavg"
    on_images = "clip2fl" in str(part)
    assert np.abs(risks_after(part, on_images) - risks_after(control, on_images)).max() > 1e-6


@pytest.mark.parametrize("part", [*ALONE, "direct(features=16)"])
def test_it_changes_the_model(part):
    assert_it_changes_the_model(part)


def test_a_part_that_changes_nothing_fails_the_contract():
    with pytest.raises(AssertionError):
        assert_it_changes_the_model(published_parts.Inert)


@every_method
def test_it_learns(method):
    final = run(
        **blobs_for(method, SITES, spread=4),
        method=method,
        rounds=10,
        epochs=2,
        set={"scoring.window": 1},
    ).summary["final"]
    assert final["balanced"] > 0.85


@pytest.mark.parametrize("part", sorted({*multi_label_parts()} - {"direct", "logistic"}))
def test_it_learns_several_labels(part):
    options = {"rounds": 6, "epochs": 2, "lr": 0.3, "set": {"scoring.window": 1}}
    result = run(data=findings(), method=LIGHT.get(part, part), **ROLES, **options)
    assert result.summary["final"]["auroc"] > 0.9
    assert result.summary["final"]["many"] > 0.8


@pytest.mark.slow
@every_part
def test_it_resumes_exactly(method, monkeypatch):
    monkeypatch.setattr(rounds, "_CHECKPOINT_SHARE", 1.0)
    options = {
        **blobs_for(method, SITES),
        "method": method,
        "rounds": 6,
        "participation": 0.75,
        "momentum": 0.5,
    }
    whole, exchange = run(**options), SimulatedClients.exchange

    def interrupted(self, requests, names, everyone):
        yield from exchange(self, requests, names, everyone)
        if isinstance(requests[0], Train) and requests[0].broadcast.round == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SimulatedClients, "exchange", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(**options, out="broken")
    assert run(**options, out="broken").summary["resumed_from"] == 3
    assert_same_run(whole.path, "broken")


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["general", "batched"])
@every_part
def test_it_survives_two_classes_absent_ones_a_lone_sample_and_partial_participation(
    method, runtime
):
    sites = {
        "one": {"b": 1},
        "only a": {"a": 41},
        "equal": {"a": 5, "b": 5},
        "both": {"a": 30, "b": 6},
    }
    result = run(
        **blobs_for(method, sites), method=method, rounds=6, participation=0.75, runtime=runtime
    )
    table = rows(result.path / "clients.csv")
    assert {row["client"] for row in table} == set(sites)
    assert {row["invalid"] for row in table} == {"0"}
    assert sum(float(row["weight"]) for row in table) == pytest.approx(6)
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert result.summary["final"]["medium"] is None
    assert result.summary["final"]["few"] == result.summary["final"]["per_class"]["b"]["recall"]


@every_part
def test_it_survives_a_class_that_nobody_trains_on(method):
    options = blobs_for(method, {**SITES, "gone": {"d": 5}})
    result = run(
        **options, method=method, rounds=3, set={"exclude.clients": "gone", "scoring.window": 1}
    )
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert {row["invalid"] for row in rows(result.path / "clients.csv")} == {"0"}


@pytest.mark.slow
@pytest.mark.parametrize("plain_sgd", [False, True])
@every_part
def test_the_batched_runtime_agrees_in_float64(method, plain_sgd):
    """Plain SGD takes a shortcut through the first layer."""
    options = {
        **blobs_for(method, SITES),
        "method": method,
        "rounds": 3,
        "batch_size": 23,
        "epochs": 2,
        "momentum": 0 if plain_sgd else 0.5,
        "weight_decay": 0 if plain_sgd else 0.01,
        "lr": 0.02,
    }
    options |= {"set": {"training.precision": "float64", "scoring.window": 1}}
    general, auto = run(**options, runtime="general"), run(**options)
    assert auto.summary["runtime"] == "batched"
    torch.testing.assert_close(weights(auto.path), weights(general.path), rtol=0, atol=1e-9)


@every_method
def test_it_sends_only_what_it_discloses(method, monkeypatch):
    sent, payloads, release = set(), [], Policy.release

    def watched(self, reply):
        sent.update(key.partition("/")[0] for key in (*reply.summed, *reply.shown))
        payloads.extend(reply.tensors())
        return release(self, reply)

    def carrying(self, client, packed):
        return watched(policy, carry(self, client, packed))

    carry = Upload.carrying
    with federation(**blobs_for(method, SITES), method=method) as running:
        policy = Policy(running.federation.disclosure)
        monkeypatch.setattr(Policy, "release", watched)
        monkeypatch.setattr(Upload, "carrying", carrying)
        for _ in range(3):
            running.run_round()
        running.served_clusters(running.served())
    method = running.job.method
    needs = set().union(*(part.needs() for part in method.parts.values()))
    declared = {TRAINED_MODEL.name}
    for name, part in method.parts.items():
        declared |= {part_key(name, key) for key in part.discloses()}
    for name, learner in method.learners.items():
        # Some of a learner's statistics are asked only if the earlier totals call for them.
        declared |= learner.items(running.job.schema, name).keys() & sent
    # Only wide features are narrowed.
    declared.discard(part_key("clustered", "sketch"))
    if "head gradient" in needs:
        declared.add(HEAD_GRADIENT.name)
    if method.using("resample"):
        declared.add(SAMPLE_COUNT.name)
    assert sent == declared
    assert running.federation.journal.bytes_up == size(payloads)
    assert (running.job.task.counts is not None) == ("class counts" in needs)
    assert ("head.weight" in running.state.model) == ("fedper" not in method.parts)
