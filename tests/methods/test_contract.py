"""What every part must do, alone and with `ci`."""

import pytest
import torch
from support import assert_same_run, blobs, federation, rows, run, weights

from fedtail.federation.messages import size
from fedtail.methods.registry import BUILT_IN
from fedtail.runs import rounds
from fedtail.simulation.simulated_clients import SimulatedClients

#: Settings that only shorten the slow server sides.
LIGHT = {"ci": "ci(steps=2)", "creff": "creff(features=10, match_steps=30, match_lr=1)"}
#: The reference rows are not federated, and have tests of their own.
PARTS = {name: part for name, part in BUILT_IN.items() if name not in ("local", "pooled")}
ALONE = [LIGHT.get(name, name) for name in PARTS]
WITH_CI = [
    f"{LIGHT.get(name, name)}+{LIGHT['ci']}"
    for name, part in PARTS.items()
    if part.slot != "intervention"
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

pytestmark = pytest.mark.parametrize("method", [*ALONE, *WITH_CI, *OTHER_OPTIONS])


def test_it_learns(method):
    final = run(
        **blobs(SITES, spread=4), method=method, rounds=10, epochs=2, set={"scoring.window": 1}
    ).summary["final"]
    assert final["balanced"] > 0.85


def test_it_resumes_exactly(method, monkeypatch):
    monkeypatch.setattr(rounds, "_CHECKPOINT_SHARE", 1.0)
    options = {
        **blobs(SITES),
        "method": method,
        "rounds": 6,
        "participation": 0.75,
        "momentum": 0.5,
    }
    whole, train = run(**options), SimulatedClients.train

    def interrupted(self, broadcast, names):
        yield from train(self, broadcast, names)
        if broadcast.round == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SimulatedClients, "train", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(**options, out="broken")
    assert run(**options, out="broken").summary["resumed_from"] == 3
    assert_same_run(whole.path, "broken")


@pytest.mark.parametrize("runtime", ["general", "batched"])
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


def test_it_survives_a_class_that_nobody_trains_on(method):
    options = blobs({**SITES, "gone": {"d": 5}})
    result = run(
        **options, method=method, rounds=3, set={"exclude.clients": "gone", "scoring.window": 1}
    )
    assert all(tensor.isfinite().all() for tensor in weights(result.path).values())
    assert {row["invalid"] for row in rows(result.path / "clients.csv")} == {"0"}


@pytest.mark.parametrize("plain_sgd", [False, True])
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


def test_it_sends_only_what_it_discloses(method, monkeypatch):
    sent, payloads = {}, []

    def watch(name, look):
        original = getattr(SimulatedClients, name)

        def watched(self, *arguments):
            for item in original(self, *arguments):
                look(arguments[0], item)
                yield item

        monkeypatch.setattr(SimulatedClients, name, watched)

    def note(part, tensors):
        sent.setdefault(part, set()).update(tensors)
        payloads.extend(tensors.values())

    def report(_, item):
        for part, tensors in (*item.reports.items(), *item.tallies.items()):
            note(part, tensors)
        if item.head_gradient is not None:
            note("", {"head gradient": item.head_gradient})

    watch("train", report)
    watch("query", lambda broadcast, item: note(next(iter(broadcast.announced)), item[1]))
    watch("collect", lambda _, item: payloads.extend(item[1]))
    with federation(**blobs(SITES), method=method) as running:
        for _ in range(3):
            running.run_round()
        running.served()
    parts = running.job.method.parts
    needs = set().union(*(part.needs() for part in parts.values()))
    declared = {name: set(part.discloses()) for name, part in parts.items()}
    declared[""] = needs & {"head gradient"}
    assert {k: v for k, v in sent.items() if v} == {k: v for k, v in declared.items() if v}
    assert running.state.bytes_up == size(payloads)
    assert (running.job.task.counts is not None) == ("class counts" in needs)
    assert ("head.weight" in running.state.model) == ("fedper" not in parts)
