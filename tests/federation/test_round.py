"""The round loop, and the faults that other federated tools have had."""

import copy

import numpy as np
import odd_parts
import pytest
import torch
from support import (
    assert_same_run,
    blobs,
    federation,
    prepared,
    rows,
    run,
    summary,
    warned,
    weights,
    write_csv,
    write_idx,
)
from torch.nn import functional as F

from fedtail import FedtailError, checkpoint
from fedtail.data.dataset import TEST
from fedtail.errors import DivergedError
from fedtail.evaluation.outcomes import score_for
from fedtail.evaluation.predictions import SentModel
from fedtail.rounds.items import TRAINED_MODEL
from fedtail.rounds.packing import Packing
from fedtail.runs import rounds
from fedtail.seeds import generator
from fedtail.sums.total import Total

SITES = {"big": {"a": 70, "b": 25}, "small": {"a": 10, "b": 5}, "one": {"b": 1}}


def by_hand(ready, rounds):
    """FedAvg written the obvious way, with torch's own optimiser."""
    job, samples = ready.setup.learner.job, ready.simulator.holdings.samples
    training = job.training
    model, feed = job.new_model(), ready.simulator.holdings.feed
    for number in range(1, rounds + 1):
        states = {}
        for name, shard in samples.shards.items():
            local, rng = copy.deepcopy(model), generator(job.seed, "order", number, name)
            optimiser = torch.optim.SGD(
                local.parameters(),
                training.lr,
                training.momentum,
                weight_decay=training.weight_decay,
            )
            for _ in range(training.epochs):
                for batch in torch.tensor(shard[rng.permutation(len(shard))]).split(
                    training.batch_size
                ):
                    optimiser.zero_grad()
                    logits = local(feed.batch(batch))[1]
                    F.cross_entropy(logits, torch.tensor(samples.labels)[batch]).backward()
                    optimiser.step()
            states[name] = local.state_dict()
        total = sum(job.task.sizes.values())
        average = {
            key: sum(
                state[key].double() * job.task.sizes[name] / total for name, state in states.items()
            )
            for key in model.state_dict()
        }
        model.load_state_dict(
            {k: v.round() if "num_batches" in k else v for k, v in average.items()}
        )
    return model.state_dict()


@pytest.mark.parametrize("clients", [1, 3])
@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
def test_fedavg_equals_plain_sgd_and_averaging(model, clients):
    """This covers fresh momentum each round, BatchNorm's statistics and its integer counter."""
    options = {
        "data": write_idx("idx", 15, 2, side=16),
        "model": model,
        "clients": clients,
        "epochs": 2,
    }
    options |= {"momentum": 0.9, "weight_decay": 0.01, "lr": 0.01, "batch_size": 11}
    options |= {"set": {"training.precision": "float64"}}
    saved = weights(run(**options, rounds=3).path)
    torch.testing.assert_close(saved, dict(by_hand(prepared(**options), 3)), rtol=0, atol=1e-9)


def test_buffers_keep_their_dtype_and_shape():
    def state(scale):
        return {
            "w": torch.full((2, 1), 1.0 * scale),
            "n": torch.tensor(10 * scale),
            "on": torch.tensor([True]),
            "s": torch.tensor(0.5 * scale),
        }

    packing = Packing(state(1))
    total = Total(weight=6)
    for scale, weight in ((1, 2), (2, 4)):
        packed = packing.pack(state(scale))
        total.add({TRAINED_MODEL.key(name): vector for name, vector in packed.items()}, weight)
    expected = state(5 / 3) | {"n": torch.tensor(17)}
    torch.testing.assert_close(packing.unpack(total.mean(TRAINED_MODEL)), expected)


@pytest.mark.parametrize("method", ["fedavg", "gcl", "ldam", "fedgrab", "disa"])
def test_every_parameter_trains(method):
    with federation(model="cnn", method=method, lr=0.05) as running:
        before = copy.deepcopy(running.state.model)
        running.run_round()
    assert [
        name for name, tensor in running.state.model.items() if tensor.equal(before[name])
    ] == []


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet8"])
@pytest.mark.parametrize("samples", [1, 5, 33])
def test_a_lone_sample_a_small_client_and_a_last_batch_of_one_all_train(model, samples):
    # On 8×8 digits, the last BatchNorm of `cnn` gets one value a channel from one sample.
    body = [[row, "a", "train"] for row in range(samples)] + [[row, "", "test"] for row in (50, 51)]
    write_csv("s.csv", ["sample", "client", "side"], body)
    with federation(split_file="s.csv", model=model, epochs=1, lr=0.01) as running:
        before = running.state.model["head.bias"].clone()
        assert running.run_round().weights == {"a": 1}
    assert running.state.samples == samples
    assert not running.state.model["head.bias"].equal(before)
    counters = [
        tensor.item() for name, tensor in running.state.model.items() if "num_batches" in name
    ]
    assert counters[:1] in ([], [-(-samples // 32)])


def test_weights_go_by_name_and_not_by_position():
    assert_equal = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        weights(run(method=odd_parts.Backwards).path), weights(run().path), **assert_equal
    )


@pytest.mark.parametrize(
    ("weight", "message"), [(0, "every client weight zero"), (-1, "non-negative")]
)
def test_useless_weights_are_an_error_and_never_a_nan_model(weight, message):
    with pytest.raises(FedtailError, match=message):
        run(method=odd_parts.Constant(weight=weight), out="zero")
    assert summary("zero")["status"] == "failed"


@pytest.mark.parametrize("runtime", ["general", "batched"])
@pytest.mark.parametrize("others", ["fedavg", "fedgrab+crepa+ci"])
def test_a_nan_update_is_left_out_and_named(others, runtime, recwarn):
    result = run(**blobs(SITES), method=odd_parts.Poison() + others, runtime=runtime, rounds=2)
    assert "Round 2: left out one, for NaN" in warned(recwarn)
    last = {row["client"]: row for row in rows(result.path / "clients.csv")}
    assert (last["one"]["weight"], last["one"]["invalid"], last["one"]["dropped"]) == (
        "0.0",
        "1",
        "0",
    )
    assert float(last["big"]["weight"]) + float(last["small"]["weight"]) == pytest.approx(1)
    saved = checkpoint.load(result.path / "checkpoint/state.safetensors")
    states = [saved["server"]["model"], *saved["clients"].values()]
    assert all(tensor.isfinite().all() for state in states for tensor in state.values())


def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch):
    monkeypatch.setattr(rounds, "_CHECKPOINT_SHARE", 1.0)
    with pytest.raises(DivergedError, match="lower --lr"):
        run(lr=1e3, weight_decay=1, rounds=30, out="wild")
    assert (summary("wild")["status"], summary("wild")["final"]) == ("diverged", None)
    saved = checkpoint.load("wild/checkpoint/state.safetensors")["server"]
    assert saved["round"] >= 1
    assert all(tensor.isfinite().all() for tensor in saved["model"].values())


@pytest.mark.slow
def test_the_seed_alone_decides_and_the_callers_generators_are_left_alone():
    options = {"method": "gcl+crepa+ci", "participation": 0.6, "set": {"training.augment": "crop"}}
    first = run(**options)
    torch.manual_seed(5)
    np.random.seed(5)
    torch.set_num_threads(2)
    before = torch.get_rng_state()
    assert_same_run(first.path, run(**options).path)
    assert torch.get_rng_state().equal(before)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(1)
    assert run(**options, seed=1).summary["final"] != first.summary["final"]


def test_no_method_sees_the_test_set():
    is_test = prepared().split.sides == TEST
    served, scores = [], []
    for blanked in (False, True):
        with federation(method="crepa+ci+ccvr") as running:
            feed = running.federation.transport._pool._service.holdings.feed
            if blanked:
                feed._stored = feed._stored.clone()
                feed._stored[is_test] = 0
            for _ in range(3):
                running.run_round()
                sent = SentModel(running.served(), running.state.round)
                score = score_for(running.federation, running.job.schema, sent)
                counts = running.federation.total(score).sums["outcome counts/test"]
            served.append(running.served())
            scores.append(counts)
    assert not torch.equal(*scores)
    torch.testing.assert_close(*served, rtol=0, atol=0)


def test_bytes_follow_the_papers_formula_once_reports_are_counted():
    rounds, clients, drop, period = 7, 8, 2, 3
    options = {"rounds": rounds, "clients": clients, "alpha": "iid"}
    model = 4 * (64 * 128 + 128 + 128 * 10 + 10)
    plain, dropping = run(**options).summary["bytes"], run(**options, method="ci")
    assert plain == {"up": rounds * clients * model, "down": rounds * clients * model}
    # Each client sends its head gradient and two numbers, and receives a byte for each class.
    reports = rounds * clients * (4 * 10 * 128 + 8 + 10)
    measured = (sum(dropping.summary["bytes"].values()) - reports) / sum(plain.values())
    assert measured == pytest.approx(
        1 - drop * (rounds // period) / (2 * rounds * clients), rel=1e-12
    )
    dropped = [row for row in rows(dropping.path / "clients.csv") if row["dropped"] == "1"]
    assert [(row["round"], row["weight"]) for row in dropped] == [("3", "0.0")] * 2 + [
        ("6", "0.0")
    ] * 2


@pytest.mark.parametrize(("share", "count"), [(0.01, 1), (0.25, 3), (0.5, 5), (1, 10)])
def test_participation(share, count):
    with federation(clients=10, alpha="iid", participation=share) as running:
        chosen = [frozenset(running.run_round().weights) for _ in range(4)]
    assert {len(names) for names in chosen} == {count}
    assert (len(set(chosen)) > 1) == (share < 1)


def test_rate_schedules():
    rates = {
        name: [
            prepared(rounds=4, lr=1, lr_schedule=name).setup.learner.job.rate(number)
            for number in range(1, 5)
        ]
        for name in ("cosine", "step")
    }
    assert rates["cosine"] == pytest.approx([1, 0.85355, 0.5, 0.14645], abs=1e-5)
    assert rates["step"] == pytest.approx([1, 1, 0.1, 0.01])
