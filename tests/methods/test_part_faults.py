"""Mistakes in users' parts, and cases in which built-in parts once went wrong in silence."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import assert_same_run, blobs, rows, run, warned, weights
from torch import nn

import fedtail
from fedtail import FedtailError
from fedtail.methods.method import compose

SITES = {f"s{number}": {"a": 40 + 7 * number, "b": 12, "rare": 4} for number in range(5)}


def part(slot="penalty", **hooks):
    return type("Mine", (fedtail.Part,), {"slot": slot, "__module__": __name__, **hooks})


def one_number(self, task):
    return {"n": torch.zeros(1)}


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"anounce": lambda self, server: {}}, "defines anounce.*Did you mean 'announce'"),
        ({"Loss": lambda self, step, state: 0}, "defines Loss.*Did you mean 'loss'"),
        ({"weight": lambda self, server: {}}, "defines weight.*Did you mean 'weigh'"),
        ({"personalize": lambda self, client: {}}, "Did you mean 'personalise'"),
        (
            {"serve": lambda self, server: {"head.weights": server.model["head.weight"]}},
            "Mine's serve gives 'head.weights', which the model lacks. Did you mean 'head.weight'",
        ),
        (
            {"serve": lambda self, server: {"head.bias": torch.zeros(7)}},
            r"Mine's serve gives 'head.bias' the shape \(7,\), and the model needs \(3,\)",
        ),
        ({"serve": lambda self, server: None}, "Mine's serve must return a dict of tensors"),
        ({"announce": lambda self, server: {"x": 0.5}}, "Mine's announce gives .*float for 'x'"),
        ({"client_state": lambda self, task: {"n": 0}}, "Mine's client_state gives .*int for 'n'"),
        ({"extras": lambda self, task: [1]}, "Mine's extras must return a dict"),
        (
            {"loss": lambda self, step, state: (step.logits[:, 0], state)},
            "Mine's loss must be one number, not a tensor of shape",
        ),
        (
            {"loss": lambda self, step, state: step.logits.sum()},
            r"Mine's loss must return \(loss, state\)",
        ),
        (
            {"transform": lambda self, batch, state: (batch.inputs, state)},
            "Mine's transform must return a Batch",
        ),
        (
            {
                "client_state": one_number,
                "transform": lambda self, batch, state: (batch, {"n": state["n"].repeat(2)}),
            },
            r"Mine's transform changed the shape of its state 'n' from \(1,\) to \(2,\)",
        ),
        (
            {"client_state": one_number, "after_training": lambda self, client: {}},
            "Mine's after_training returned a state with the keys",
        ),
        ({"resample": lambda self, client, order: None}, "Mine's resample must return a tensor"),
        ({"report": lambda self, client: {"x": 1.0}}, "Mine's report gives .*float for 'x'"),
    ],
)
def test_a_slip_is_refused_before_training_by_part_and_hook(hooks, message):
    with pytest.raises(FedtailError, match=message):
        run(**blobs(SITES), method=part(**hooks), out="r")
    assert not Path("r").exists()


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"update": lambda self, server, average: None}, "Mine's update must return a dict"),
        ({"update": lambda self, server, average: {}}, "Mine's update must return every tensor"),
        ({"weigh": lambda self, server: [1]}, "Mine's weigh must return a weight for each"),
    ],
)
def test_a_slip_at_the_server_is_named_in_round_one(hooks, message):
    with pytest.raises(FedtailError, match=message):
        run(**blobs(SITES), method=part(**hooks))


def test_helper_methods_stay_allowed():
    class Helped(fedtail.Part):
        slot = "penalty"

        def weights(self, step):
            return step.mask

        def losses(self):
            return "nearly a hook's name, with other arguments"

        def describe(self):
            return "like no hook"

        def loss(self, step, state):
            return 0.1 * (self.weights(step) * step.logits[:, 0]).sum(), state

    assert run(**blobs(SITES), method=Helped).summary["status"] == "finished"


@pytest.mark.parametrize("runtime", ["general", "batched"])
@pytest.mark.parametrize("hook", ["after_training", "report", "resample"])
def test_a_state_that_changes_outside_a_step_counts_alike_in_both_runtimes(hook, runtime):
    def count(client, now):
        if hook == now:
            client.state["n"] = client.state["n"] + 1

    def update(self, server, average):
        server.columns["n"] = {name: sent["n"].item() for name, sent in server.reports.items()}
        return average

    counter = part(
        client_state=one_number,
        discloses=lambda self: {"n": "its rounds"},
        columns=lambda self, task: ["n"],
        resample=lambda self, client, order: count(client, "resample") or order,
        after_training=lambda self, c: {"n": c.state["n"] + (hook == "after_training")},
        report=lambda self, client: count(client, "report") or dict(client.state),
        update=update,
    )
    result = run(**blobs(SITES), method=counter, runtime=runtime, rounds=3)
    logged = rows(result.path / "clients.csv")
    assert [float(row["n"]) for row in logged if row["client"] == "s0"] == [1, 2, 3]


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize(
    "hooks",
    [
        {
            "slot": "loss",
            "loss": lambda _, s, state: (nn.CrossEntropyLoss()(s.logits, s.labels), state),
        },
        {"loss": lambda _, step, state: (0.01 * step.features.square().mean(), state)},
        {"transform": lambda _, b, state: (replace(b, inputs=b.inputs - b.inputs.mean(0)), state)},
    ],
    ids=["loss", "small penalty", "transform"],
)
def test_a_part_that_counts_padding_falls_back_to_the_general_runtime(hooks, precision, recwarn):
    options = {**blobs(SITES), "method": part(**hooks), "set": {"training.precision": precision}}
    automatic = run(**options)
    assert "Mine gives other results when clients are stacked" in warned(recwarn)
    assert_same_run(automatic.path, run(**options, runtime="general").path)
    with pytest.raises(FedtailError, match=r"cannot be stacked: .*padding"):
        run(**options, runtime="batched")


def test_a_part_that_heeds_the_mask_is_stacked():
    def loss(self, step, state):
        return 0.01 * step.mean(step.features.square().mean(dim=-1)), state

    assert run(**blobs(SITES), method=part(loss=loss)).summary["runtime"] == "batched"


@pytest.mark.parametrize("method", ["crepa", "ci", "influence"])
def test_comparing_head_gradients_under_a_fixed_head_is_refused(method):
    fixed = part(
        head=lambda self, features, classes: nn.Linear(features, classes).requires_grad_(False)
    )
    with pytest.raises(FedtailError, match=f"{method} compares .* every client would score 0"):
        run(**blobs(SITES), method=fixed() + method)


def test_naming_a_recipe_s_part_again_sets_its_options():
    for text in ("fedtail+calibrate(min_count=5)", "calibrate(min_count=5)+fedtail"):
        expected = compose("fedtail", {"calibrate.min_count": 5})
        assert compose(text).options == expected.options
        assert expected.options["calibrate"]["blend"] == "fit"
    for text in ("calibrate+calibrate(min_count=5)", "fedtail+fedtail"):
        with pytest.raises(FedtailError, match=r"twice"):
            compose(text)


@pytest.mark.parametrize(
    ("method", "power"),
    [
        ("logit-adjust(tau=0)", 1),
        ("logit-adjust(tau=0.5)", 0.5),
        ("logit-adjust", 0),
        ("logit-adjust(tau=1.5)", -0.5),
        ("logit-adjust(tau=0.5)+calibrate(blend=0.5)", 0.25),
        ("logit-adjust(tau=0.5)+ccvr", 0),
    ],
)
def test_the_recorded_class_mix_is_the_real_one(method, power):
    summary = run(**blobs(SITES), method=method).summary
    expected = np.sum(list(summary["partition"]["counts"].values()), axis=0) ** float(power)
    assert list(summary["decision_mix"].values()) == pytest.approx(expected / expected.sum())


def test_risks_after_a_partial_adjustment_average_to_the_prevalence():
    options = blobs({name: {"well": 680, "ill": 20} for name in "nsew"}, spread=1)
    result = run(**options, method="logit-adjust(tau=0.5)", model="linear", rounds=30)
    model = fedtail.load(result.path, class_mix="training")
    risks = model.predict_proba(pd.read_csv(options["data"]))[:, model.classes.index("ill")]
    assert risks.mean() == pytest.approx(20 / 700, rel=0.2)


@pytest.mark.parametrize("method", ["calibrate", "logit-adjust+calibrate", "fedtail"])
def test_a_class_that_min_count_hides_everywhere_is_warned_of_and_still_found(method):
    options = {**blobs(SITES, spread=5), "rounds": 20, "set": {"calibrate.min_count": 5}}
    summary = run(**options, method=method).summary
    assert summary["final"]["per_class"]["rare"]["recall"] == 1
    assert summary["final"]["balanced"] > 0.9
    assert summary["warnings"][0].startswith("No client has 5 samples of rare")


@pytest.mark.slow
def test_runs_in_threads_equal_serial_ones_and_leave_the_caller_s_generator_alone():
    def network(shape, classes):
        layers = [nn.Linear(*shape, 16), nn.Dropout(0.5), nn.Linear(16, classes)]
        return nn.Sequential(*layers)

    options = {**blobs(SITES), "model": network, "method": "ccvr", "runtime": "general"}

    def trained(seed):
        path = run(**options, seed=seed).path
        fedtail.load(path, network=network)
        return weights(path)

    serial = list(map(trained, range(4)))
    before = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        threaded = list(pool.map(trained, [*range(4)] * 3))
    torch.testing.assert_close(threaded, serial * 3, rtol=0, atol=0)
    assert torch.get_rng_state().equal(before)
