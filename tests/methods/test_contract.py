"""What every part must do, alone and with `ci`."""

import numpy as np
import pandas as pd
import published_parts
import pytest
import torch
from fedtail.rounds.disclosure import Exit
from fedtail.rounds.messages import HEAD_GRADIENT, TRAINED_MODEL, Train, size
from support import assert_same_run, blobs, federation, rows, run, weights

import fedtail
from fedtail.methods.registry import BUILT_IN
from fedtail.runs import rounds
from fedtail.simulation.simulated_clients import SimulatedClients

#: Settings that shorten the slow parts.
LIGHT = {
    "ci": "ci(steps=2)",
    "creff": "creff(features=10, match_steps=30, match_lr=1)",
    "fedetf": "fedetf(alternations=1)",
    "rucr": "rucr(features=10, epochs=5, last_rounds=100)",
    # Its usual strong view is for images, and these tests use a table.
    "fedyoyo": "fedyoyo(strong=noise)",
    "with-direct": "with-direct(features=16, forest=false)",
}
#: The reference rows are not federated, and `direct` has no rounds. They have tests of their own.
APART = ("local", "pooled", "direct")
PARTS = {name: part for name, part in BUILT_IN.items() if name not in APART}
ALONE = [LIGHT.get(name, name) for name in PARTS]
#: These parts take the longer tests several at a time and with `ci`, which is quicker.
TOGETHER = [
    ("fedyoyo", "scaffold", "rucr"),
    ("fedetf", "moon", "fedadam"),
    ("fedloge", "median"),
    ("fedlf", "feddyn", "with-direct"),
]
GROUPED = {name for names in TOGETHER for name in names}
SINGLY = [
    (name,) for name, part in PARTS.items() if part.slot != "intervention" and name not in GROUPED
]
WITH_CI = [
    "+".join(LIGHT.get(name, name) for name in (*names, "ci")) for names in (*SINGLY, *TOGETHER)
]
OTHER_OPTIONS = [
    "crepa(objective=printed)",
    "fedgrab(bypass=rank)",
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

every_method = pytest.mark.parametrize("method", [*ALONE, *WITH_CI, *OTHER_OPTIONS])
every_part = pytest.mark.parametrize(
    "method",
    [*(LIGHT.get(name, name) for name in PARTS if name not in GROUPED), *WITH_CI, *OTHER_OPTIONS],
)


def assert_it_changes_the_model(part):
    """The saved model must differ from that of the same run without the part."""
    options = {**blobs(SITES), "set": {"training.precision": "float64", "scoring.window": 1}}
    control = "uniform" if part == "fedavg" else "fedavg"
    with_it, without = (
        fedtail.load(run(**options, method=method).path, client="west")
        for method in (part, control)
    )
    table = pd.read_csv(options["data"])
    assert np.abs(with_it.predict_proba(table) - without.predict_proba(table)).max() > 1e-6


@pytest.mark.parametrize("part", [*ALONE, "direct"])
def test_it_changes_the_model(part):
    assert_it_changes_the_model(part)


def test_a_part_that_changes_nothing_fails_the_contract():
    with pytest.raises(AssertionError):
        assert_it_changes_the_model(published_parts.Inert)


@every_method
def test_it_learns(method):
    final = run(
        **blobs(SITES, spread=4), method=method, rounds=10, epochs=2, set={"scoring.window": 1}
    ).summary["final"]
    assert final["balanced"] > 0.85


@every_part
def test_it_resumes_exactly(method, monkeypatch):
    monkeypatch.setattr(rounds, "_CHECKPOINT_SHARE", 1.0)
    options = {
        **blobs(SITES),
        "method": method,
        "rounds": 6,
        "participation": 0.75,
        "momentum": 0.5,
    }
    whole, replies = run(**options), SimulatedClients.replies

    def interrupted(self, request, names, everyone):
        yield from replies(self, request, names, everyone)
        if isinstance(request, Train) and request.broadcast.round == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SimulatedClients, "replies", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(**options, out="broken")
    assert run(**options, out="broken").summary["resumed_from"] == 3
    assert_same_run(whole.path, "broken")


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
    result = run(**blobs(sites), method=method, rounds=6, participation=0.75, runtime=runtime)
    table = rows(result.path / "clients.csv")
    assert {row["client"] for row in table} == set(sites)
    assert {row["invalid"] for row in table} == {"0"}
    assert sum(float(row["weight"]) for row in table) == pytest.approx(6)
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert result.summary["final"]["medium"] is None
    assert result.summary["final"]["few"] == result.summary["final"]["per_class"]["b"]["recall"]


@every_part
def test_it_survives_a_class_that_nobody_trains_on(method):
    options = blobs({**SITES, "gone": {"d": 5}})
    result = run(
        **options, method=method, rounds=3, set={"exclude.clients": "gone", "scoring.window": 1}
    )
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert {row["invalid"] for row in rows(result.path / "clients.csv")} == {"0"}


@pytest.mark.parametrize("plain_sgd", [False, pytest.param(True, marks=pytest.mark.slow)])
@every_part
def test_the_batched_runtime_agrees_in_float64(method, plain_sgd):
    """Plain SGD takes a shortcut through the first layer."""
    options = {
        **blobs(SITES),
        "method": method,
        "batch_size": 13,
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
    sent, payloads = {}, []

    def watched(self, request, reply):
        for group, tensors in (*reply.summed.items(), *reply.shown.items()):
            sent.setdefault(group, set()).update(tensors)
            payloads.extend(tensors.values())
        return release(self, request, reply)

    release = Exit.release
    with federation(**blobs(SITES), method=method) as running:
        monkeypatch.setattr(Exit, "release", watched)
        for _ in range(3):
            running.run_round()
        running.served()
    assert sent.pop(TRAINED_MODEL)
    parts = running.job.method.parts
    needs = set().union(*(part.needs() for part in parts.values()))
    declared = {name: set(part.discloses()) for name, part in parts.items()}
    if "with-direct" in parts:
        # It also declares what it would send about other kinds of input.
        declared["with-direct"] &= sent["with-direct"]
    declared[HEAD_GRADIENT] = {"head.weight"} if "head gradient" in needs else set()
    assert {k: v for k, v in sent.items() if v} == {k: v for k, v in declared.items() if v}
    assert running.state.bytes_up == size(payloads)
    assert (running.job.task.counts is not None) == ("class counts" in needs)
    assert ("head.weight" in running.state.model) == ("fedper" not in parts)
