"""What published methods need of the protocol, against sums by hand and independent code."""

import copy

import numpy as np
import pandas as pd
import published_parts as parts
import pytest
import torch
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler
from support import blobs, federation, prepared, rows, run, uploads, warned, weights, write_idx
from torch.nn import functional as F

import fedtail
from fedtail import FedtailError
from fedtail.seeds import generator

SITES = {
    "north": {"a": 40, "b": 20, "c": 10},
    "south": {"a": 25, "b": 10, "c": 5},
    "east": {"a": 5, "b": 20, "c": 10},
    "west": {"a": 10, "b": 5, "c": 5},
}
EXACT = {"set": {"training.precision": "float64"}, "batch_size": 9, "rounds": 3}
RUNTIMES = pytest.mark.parametrize("runtime", ["general", "batched"])


def by_hand(ready, loss_of, after_client=lambda *_: None, after_round=lambda: None):
    """FedAvg in plain torch, on `loss_of(name, local, received, rows, inputs, labels)`."""
    job, samples = ready.setup.learner.job, ready.simulator.holdings.samples
    model, feed = job.new_model(), ready.simulator.holdings.feed
    labels, total = torch.tensor(samples.labels), sum(job.task.sizes.values())
    for number in range(1, job.training.rounds + 1):
        average = {key: 0 * value for key, value in model.state_dict().items()}
        for name, shard in samples.shards.items():
            local = copy.deepcopy(model)
            optimiser = torch.optim.SGD(local.parameters(), job.training.lr)
            order = generator(job.seed, "order", number, name).permutation(len(shard))
            batches = torch.tensor(shard[order]).split(job.training.batch_size)
            for batch in batches:
                optimiser.zero_grad()
                loss_of(name, local, model, batch, feed.batch(batch), labels[batch]).backward()
                optimiser.step()
            after_client(name, local, model, len(batches))
            for key, value in local.state_dict().items():
                average[key] += value * len(shard) / total
        after_round()
        model.load_state_dict(average)
    return dict(model.state_dict())


def assert_trains_as(part, options, runtime, *by_hand_steps):
    found = weights(run(**options, method=part, runtime=runtime).path)
    expected = by_hand(prepared(**options), *by_hand_steps)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters())


@RUNTIMES
def test_scaffold_from_shapes_the_rate_the_step_count_and_a_state_after_training(runtime):
    controls, changes, server = dict.fromkeys(SITES, 0.0), [], {"control": 0.0}

    def loss(name, local, received, rows, inputs, labels):
        correction = (flat(local) * (server["control"] - controls[name])).sum()
        return F.cross_entropy(local(inputs)[1], labels) + correction

    def after_client(name, local, received, steps):
        changes.append((flat(received) - flat(local)).detach() / (steps * 0.1) - server["control"])
        controls[name] = controls[name] + changes[-1]

    def after_round():
        server["control"] = server["control"] + sum(changes[-4:]) / 4

    options = blobs(SITES) | EXACT
    assert_trains_as(parts.Scaffold, options, runtime, loss, after_client, after_round)


@RUNTIMES
def test_a_forward_pass_with_other_parameters(runtime):
    def loss(name, local, received, rows, inputs, labels):
        logits = local(inputs)[1]
        return F.cross_entropy(logits, labels) + F.mse_loss(logits, received(inputs)[1].detach())

    assert_trains_as(parts.Distil, blobs(SITES) | EXACT, runtime, loss)


@RUNTIMES
def test_a_second_view_from_raw_pixels(runtime):
    def loss(name, local, received, rows, inputs, labels):
        return sum(F.cross_entropy(local(view)[1], labels) for view in (inputs, inputs.flip(-1)))

    options = {"data": write_idx("idx", 12, 2), "model": "mlp", "clients": 4, "momentum": 0}
    assert_trains_as(parts.Mirrored, options | EXACT, runtime, loss)
    with pytest.raises(FedtailError, match=r"Mirrored needs the pixels of images.* sees tables"):
        run(**blobs(SITES), method=parts.Mirrored)


def test_another_forward_pass_leaves_batch_norm_s_statistics_alone():
    options = {"data": write_idx("idx", 8, 2, side=16), "clients": 1, "rounds": 1}
    plain, mirrored = (weights(run(**options, method=m).path) for m in ("fedavg", parts.Mirrored))
    assert not plain["head.weight"].equal(mirrored["head.weight"])
    for name in ("backbone.1.running_mean", "backbone.1.num_batches_tracked"):
        assert plain[name].equal(mirrored[name])


@RUNTIMES
def test_soft_labels_are_torch_s_label_smoothing(runtime):
    def loss(name, local, received, rows, inputs, labels):
        return F.cross_entropy(local(inputs)[1], labels, label_smoothing=0.2)

    assert_trains_as(parts.Smoothing, blobs(SITES) | EXACT, runtime, loss)


@pytest.mark.parametrize("loss", ["focal", "ldam", "fedgrab", "gcl", "logit-adjust", "fedlc"])
def test_every_loss_takes_soft_labels(loss):
    def trained(method):
        return weights(run(**blobs(SITES), **EXACT, method=method).path)

    hard = trained(loss)
    torch.testing.assert_close(trained(parts.Smoothing(share=0) + loss), hard, rtol=0, atol=1e-9)
    assert not trained(parts.Smoothing() + loss)["head.weight"].allclose(hard["head.weight"])


@RUNTIMES
def test_indices_step_numbers_and_the_rate(runtime):
    options = {"batch_size": 9, "epochs": 2, "rounds": 1, "lr": 0.25, "runtime": runtime}
    result = run(**blobs(SITES), **options, method=parts.Visits)
    found = {
        row["client"]: [float(row[column]) for column in ("least", "most", "steps", "rates")]
        for row in rows(result.path / "clients.csv")
    }
    # North trains on 56 samples, in 7 batches an epoch, and west on 16, in 2.
    assert found["north"] == [2, 2, sum(range(14)), 14 * 0.25]
    assert found["west"] == [2, 2, sum(range(4)), 4 * 0.25]


def test_a_part_that_declares_the_need_sees_each_upload():
    with federation(**blobs(SITES), method=parts.Median) as running:
        running.run_round()
        models = uploads(running).values()
    for name, tensor in running.state.model.items():
        lower_median = np.sort([model[name].numpy() for model in models], axis=0)[1]
        np.testing.assert_array_equal(tensor, lower_median)


def test_asking_from_every_server_hook_and_warning(reports, recwarn):
    result = run(**blobs(SITES), method=parts.Asker, rounds=2, validation=0.25)
    everyone = "north+south+east+west"
    assert result.summary["warnings"] == [
        f"before 0: 99 0 {everyone}",
        "announce 1: 42 0 north",
        f"update 1: 33 4 {everyone}",
        "announce 2: 42 1 north",
        f"update 2: 33 8 {everyone}",
    ]
    assert "announce 2: 42 1 north" in warned(recwarn)
    assert "announce 2: 42 1 north" in (result.path / "report.html").read_text(encoding="utf-8")


def test_a_benchmark_s_validation_rows_can_be_asked_about_and_its_test_rows_cannot():
    result = run(method=parts.Asker, rounds=1, validation=0.2)
    assert (
        result.summary["warnings"][-1]
        == f"update 1: {result.summary['partition']['validation']} 0 "
    )
    with pytest.raises(FedtailError, match=r"Asker asks about validation samples"):
        run(method=parts.Asker)

    class Peeker(parts.Asker):
        def update(self, server, average):
            server.query(rows="test")

    with pytest.raises(FedtailError, match=r"Peeker asks about 'test' rows"):
        run(method=Peeker, validation=0.2)


def test_a_method_with_no_rounds_is_scikit_learn_s_nearest_centroid():
    options = blobs(SITES, spread=1.5)
    result = run(**options, method=parts.NearestMean)
    table = pd.read_csv(options["data"])
    inputs = table.filter(like="x")
    training = (pd.read_csv(result.path / "split.csv")["side"] == "train").to_numpy()
    scaled = StandardScaler().fit(inputs[training]).transform(inputs)
    expected = NearestCentroid().fit(scaled[training], table["y"][training]).predict(scaled)
    assert fedtail.load(result.path).predict(table).tolist() == expected.tolist()
    summary = result.summary
    assert [row["round"] for row in rows(result.path / "metrics.csv")] == ["1"]
    assert summary["settled"]["few"] == summary["best"]["few"] == summary["final"]["few"]
    assert summary["samples_trained"] == 0
    with pytest.raises(FedtailError, match=r"focal changes training, and .*has no training rounds"):
        run(**options, method=parts.NearestMean() + "focal")


def test_a_global_and_personal_models_are_served_together():
    options = blobs(SITES, spread=1)
    both, plain = (run(**options, method=method) for method in (parts.OwnBias, "fedavg"))
    table = pd.read_csv(options["data"])
    shared = fedtail.load(both.path).predict_proba(table)
    np.testing.assert_allclose(shared, fedtail.load(plain.path).predict_proba(table), atol=1e-6)
    assert both.summary["final"]["per_class"] == plain.summary["final"]["per_class"]
    assert not both.summary["personal"]

    tested = table.iloc[pd.read_csv(both.path / "predictions.csv")["sample"]]
    models = [fedtail.load(both.path, client=name) for name in SITES]
    balanced = np.mean([model.evaluate(tested)["balanced"] for model in models])
    assert both.summary["final"]["personalised"]["balanced"] == pytest.approx(balanced)
    # East is the one site where b is the commonest class.
    assert models[2].predict_proba(table)[:, 1].mean() > shared[:, 1].mean() + 0.05
