"""FedIC and its baseline, and the samples that their server holds."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sites import TABLE, DirectLink, consortium, serve
from support import PATIENTS, blobs, patients, prepared, run, server, tensor, weights, write_idx
from torch import nn
from torch.nn import functional as F

import fedtail
from fedtail import FedtailError
from fedtail.data.dataset import TRAIN, UNUSED
from fedtail.methods.server_step.fedic import CalibratedEnsemble, FedIc, Opinions
from fedtail.methods.server_step.fine_tune import ServerFineTune
from fedtail.methods.views import ServerSamples
from fedtail.models.classifier import Classifier

SITES = {"north": {"a": 40, "b": 20, "c": 6}, "south": {"a": 30, "b": 10, "c": 6}}
FEDIC = "fedic(steps=2, unlabelled_batch_size=4)"
#: Of the hand-made server's six samples, the first four are labelled.
LABELS = torch.tensor([0, 1, 2, 2])
LABELLED_BATCHES, UNLABELLED_BATCHES = [[0, 1], [2, 3], [3, 0]], [[4, 5], [5, 5], [4, 4]]


def test_the_teacher_by_hand():
    teacher = CalibratedEnsemble(2, 1).double()
    values = {"client_weight": [1, 0], "client_bias": 0, "scale": [2, 1], "offset": [0, 1]}
    values |= {"gate_weight": [0.5], "gate_bias": 0}
    teacher.load_state_dict({name: tensor(value) for name, value in values.items()})
    ln3 = math.log(3)
    opinions = Opinions(tensor([[[0, 5], [ln3, 0]]]), tensor([[2 * ln3]]), tensor([[4, 8]]))
    # σ gives 1/2 and 3/4, so w = (0.4, 0.6) and z_e = (1.2·ln 3, 3). The gate is 3/4.
    assert teacher(opinions)[0].tolist() == pytest.approx([0.9 * ln3 + 1, 2.25 + 2])


def test_the_teacher_weighs_clients_whose_sigmoids_all_underflow():
    opinions = Opinions(torch.full((1, 3, 2), -500.0), torch.zeros(1, 1), torch.zeros(1, 2))
    assert CalibratedEnsemble(2, 1)(opinions)[0].tolist() == pytest.approx([-250, -250])


def network():
    return Classifier(nn.Sequential(nn.Linear(2, 4), nn.Tanh()), nn.Linear(4, 3), 4).double()


def holding(inputs, labels=LABELS):
    samples = ServerSamples(labels, len(inputs), torch.device("cpu"), inputs.__getitem__)
    return server({"a": 1, "b": 1}, 3, 4, _samples=samples, _new_model=network)


def train(optimiser, losses):
    for loss in losses:
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


def test_two_rounds_equal_the_three_stages_written_out(monkeypatch):
    monkeypatch.setattr(FedIc, "_labelled_batches", lambda *_: torch.tensor(LABELLED_BATCHES))
    monkeypatch.setattr(FedIc, "_unlabelled_batches", lambda *_: torch.tensor(UNLABELLED_BATCHES))
    part = FedIc(steps=3, lr=0.05, batch_size=2, unlabelled_batch_size=2, weight=0.7)
    x = torch.randn(6, 2).double()
    seen, clients = holding(x), []

    tuned, student = network(), network()
    starts = ([1] * 3, 0, [1] * 3, [0] * 3, [0] * 4, 0)
    a, b, s, o, u, u0 = learned = [tensor(start).requires_grad_() for start in starts]
    for_tuned = torch.optim.Adam(tuned.parameters(), 0.05, weight_decay=2e-4)
    for_teacher = torch.optim.Adam(learned, 0.05)
    for_student = torch.optim.Adam(student.parameters(), 0.05, weight_decay=2e-4)

    def teacher(rows):
        (h1, z1), (h2, z2) = (client(x[rows]) for client in clients)
        w1, w2 = torch.sigmoid(z1 @ a + b)[:, None], torch.sigmoid(z2 @ a + b)[:, None]
        gate = torch.sigmoid((h1 + h2) / 2 @ u + u0)[:, None]
        return gate * (s * (w1 * z1 + w2 * z2) / (w1 + w2) + o) + (1 - gate) * tuned(x[rows])[1]

    def student_loss(labelled, unlabelled):
        soft = (teacher(unlabelled).detach() / 2).softmax(dim=1)
        own = (student(x[unlabelled])[1] / 2).log_softmax(dim=1)
        hard = F.cross_entropy(student(x[labelled])[1], LABELS[labelled])
        return 0.7 * F.kl_div(own, soft, reduction="batchmean") + 0.3 * hard

    for _ in range(2):
        clients[:] = network(), network()
        average = dict(network().state_dict())
        seen.uploads = {"a": clients[0].state_dict(), "b": clients[1].state_dict()}
        tuned.load_state_dict(average)
        student.load_state_dict(average)
        train(for_tuned, (F.cross_entropy(tuned(x[r])[1], LABELS[r]) for r in LABELLED_BATCHES))
        train(for_teacher, (F.cross_entropy(teacher(r), LABELS[r]) for r in LABELLED_BATCHES))
        train(for_student, map(student_loss, LABELLED_BATCHES, UNLABELLED_BATCHES))
        torch.testing.assert_close(part.update(seen, average), dict(student.state_dict()))


@pytest.mark.parametrize("served_only", [False, True])
def test_one_step_of_fine_tuning_moves_the_bias_by_the_rate(served_only):
    """Adam's first step is −rate·sign(gradient), and the only label is 1."""
    part = ServerFineTune(steps=1, lr=0.1, weight_decay=0, served_only=served_only)
    seen = holding(torch.randn(1, 2).double(), torch.tensor([1]))
    average = dict(network().state_dict())
    seen.model = part.update(seen, average)
    served = seen.model | part.serve(seen)
    moved = served["head.bias"] - average["head.bias"]
    assert moved.tolist() == pytest.approx([-0.1, 0.1, -0.1], abs=1e-6)
    assert (seen.model is average) == served_only


def test_batches_are_balanced_and_unlabelled_ones_hold_no_labelled_sample():
    labels = torch.tensor([0] * 90 + [1] * 9 + [2])
    part, seen = FedIc(), holding(torch.zeros(103, 2), labels)
    drawn = labels[part._labelled_batches(seen)].flatten()
    assert (drawn.bincount() / len(drawn)).tolist() == pytest.approx([1 / 3] * 3, abs=0.04)
    assert part._unlabelled_batches(seen).unique().tolist() == [100, 101, 102]


def test_a_benchmark_gives_the_server_samples_that_nobody_trains_or_tests_on():
    options = {"data": write_idx("idx", train=44, test=5), "model": "linear", "imbalance": 4}
    options |= {"clients": 2, "set": {"data.server_per_class": 4}}
    ready = prepared(**options, method=FEDIC)
    labelled, unlabelled = (each.rows for each in ready.at_server.selections)
    labels = ready.split.dataset.labels
    assert np.bincount(labels[labelled]).tolist() == [4, 4, 4]
    assert ready.split.census.totals.tolist() == [40, 20, 10]
    assert np.bincount(labels[unlabelled]).tolist() == [0, 20, 30]
    assert sorted([*labelled, *unlabelled]) == np.flatnonzero(ready.split.sides == UNUSED).tolist()
    assert dict(+ready.split.left_out) == {"at the server": 12, "long tail": 50}
    assert prepared(**options).split.fingerprint == ready.split.fingerprint


def test_a_table_with_no_long_tail_leaves_the_server_no_unlabelled_rows():
    result = run(**blobs(SITES), method=FEDIC, rounds=1, set={"data.server_per_class": 2})
    assert "6 labelled samples and 0 unlabelled" in result.summary["data"]["notices"][-1]
    assert result.summary["patients"]["flow"]["left_out"] == {"at the server": 6}


def test_the_server_s_rows_are_encoded_as_the_clients_are_and_no_test_patient_is_among_them():
    table = patients()
    # The server has every row, with the columns in another order and no site.
    own = table.drop(columns="site").iloc[:, ::-1]
    later_visits = own.drop(columns="diagnosis").assign(**{"lung volume": 9.0})
    given = {"server_data": own, "server_unlabelled": later_visits}
    ready = prepared(data=table, **PATIENTS, **given, method=FEDIC)
    trained = torch.from_numpy(np.flatnonzero(ready.split.sides == TRAIN))
    samples, holdings = ready.setup.learner.server_samples, ready.simulator.holdings
    assert samples.size == 2 * len(trained) < 2 * len(table)
    assert samples.labels.tolist() == holdings.labels[trained].tolist()
    inputs = samples.inputs(torch.arange(len(trained)))
    torch.testing.assert_close(inputs, holdings.feed.batch(trained))
    left_out = 2 * (len(table) - len(trained))
    assert f"Left out {left_out} of the server's" in " ".join(n.text for n in ready.findings)


def test_the_server_s_file_is_part_of_a_run_s_data():
    options = blobs(SITES)
    own = pd.read_csv(options["data"]).round(1)
    own.to_csv("own.csv", index=False)
    options |= {"method": FEDIC, "rounds": 1, "server_data": "own.csv", "out": "out"}
    assert "no unlabelled samples" in " ".join(run(**options).summary["warnings"])
    assert "trained on" in " ".join(fedtail.load("out").evaluate("own.csv")["notices"])
    own[1:].to_csv("own.csv", index=False)
    with pytest.raises(FedtailError, match="the data is not the same"):
        run(**options)


@pytest.mark.parametrize(
    ("classes", "options", "reason"),
    [
        ("abc", {"server_data": None}, "Give them as --server-data"),
        ("abc", {"secure": True}, "fedic needs each site's own model"),
        ("abc", {"set": {"data.server_per_class": 2}}, "cannot go with --server-data"),
        ("ab", {}, "no labelled sample of c"),
        ("abcd", {}, "classes that the clients' data lacks: d"),
        ("abc", {"server_data": "blobs.csv", "test_data": "blobs.csv"}, "held-out sample"),
    ],
)
def test_what_cannot_work_is_refused(classes, options, reason):
    own = blobs({"server": dict.fromkeys(classes, 3)}, "own.csv", spread=2)["data"]
    with pytest.raises(FedtailError, match=reason):
        run(**blobs(SITES) | {"method": FEDIC, "server_data": own, "out": "out"} | options)
    assert not Path("out").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("patient_clock")
@pytest.mark.parametrize(
    ("method", "secure"), [(FEDIC, False), ("server-fine-tune(steps=2)", True)]
)
def test_real_sites_give_the_simulator_s_weights(method, secure):
    own = patients(30).drop(columns=["site", "patient_id"])
    own.to_csv("own.csv", index=False)
    serve(DirectLink(consortium(method, "--server-data", "own.csv", *["--secure"] * secure)))
    options = {"server_data": "own.csv", "secure": secure, "runtime": "general"}
    simulated = run(data=TABLE, **PATIENTS, method=method, **options)
    torch.testing.assert_close(weights("out"), weights(simulated.path), rtol=0, atol=0)
