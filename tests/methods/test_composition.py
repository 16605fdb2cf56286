import re
from importlib.metadata import EntryPoint, EntryPoints
from itertools import combinations
from pathlib import Path

import odd_parts
import pytest
import torch
from part_data import blobs_for
from support import federation, run

import fedtail
from fedtail import FedtailError
from fedtail.methods import registry
from fedtail.methods.method import compose


def test_order_and_the_default_weights_do_not_matter():
    assert list(compose("ci + fedprox").parts) == ["fedprox", "fedavg", "ci"]
    assert compose("ci+fedavg").text == "ci"
    assert compose("ci+crepa").options == compose("crepa+ci").options


def test_options_in_place_win_over_settings():
    method = compose("crepa(objective=printed, lr=1e-1)+ci", {"crepa.lr": 0.5, "crepa.beta": "0.2"})
    part = method.parts["crepa"]
    assert (part.objective, part.lr, part.beta) == ("printed", 0.1, 0.2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("crepe", "Unknown part 'crepe'. Did you mean 'crepa'"),
        ("crepa(betta=1)", "Unknown crepa option 'betta'. Did you mean 'beta'"),
        ("crepa(objective=printd)", "Did you mean 'printed'"),
        ("crepa(beta=2)", "Bad value '2' for crepa.beta"),
        ("crepa(beta=nan)", "finite"),
        ("crepa(0.5)", "Cannot read the method"),
        ("crepa(beta=1", "Cannot read the method"),
        ("crepa+", "X\\+ci"),
        ("ci+ci", "ci twice"),
        ("crepa+uniform", "crepa and uniform both fill the weights slot"),
        ("fedper+creff", "creff needs a shared head, and fedper leaves each client its own"),
        ("gcl+tau-norm", "tau-norm needs a linear head, and gcl uses another kind"),
        ("gcl+odd_parts:NoBias", "both choose the head"),
        ("nowhere:Part", "Cannot load nowhere:Part"),
        ("pathlib:Path", "not a subclass of fedtail.Part"),
        ("fedtail:Part", "must set `slot`"),
    ],
)
def test_refusals_give_the_reason(text, message):
    with pytest.raises(FedtailError, match=message):
        compose(text)


@pytest.mark.slow
def test_every_pair_works_or_is_refused():
    sites = {"n": {"a": 20, "b": 8, "c": 3}, "s": {"a": 9, "b": 9}}
    light = {
        "clip2fl": "clip2fl(match_steps=1, features=2)",
        "fedic": "fedic(steps=1)",
        "server-fine-tune": "server-fine-tune(steps=1)",
        "creff": "creff(match_steps=1, features=2)",
        "ci": "ci(steps=1, period=1)",
        "direct": "direct(features=8, forest=false)",
        "ccvr": "ccvr(epochs=1)",
        "fedetf": "fedetf(alternations=1)",
        "fedyoyo": "fedyoyo(strong=noise)",
        "rucr": "rucr(features=2, epochs=1)",
        "with-direct": "with-direct(features=8, forest=false)",
    }
    worked = 0
    for pair in combinations(registry.BUILT_IN, 2):
        text = "+".join(light.get(name, name) for name in pair)
        try:
            method = compose(text)
        except FedtailError as error:
            assert all(name in str(error).partition("cannot run")[2] for name in pair)  # noqa: PT017
            continue
        options = blobs_for(text, sites)
        if method.sole_learner:
            assert run(**options, method=text).summary["status"] == "finished"
        else:
            with federation(**options, method=text) as running:
                assert not running.run_round().invalid, text
                running.served()
        worked += 1
    assert worked > 90


def test_the_round_loop_and_the_runtimes_name_no_method():
    package = Path(fedtail.__file__).parent
    forms = "|".join(name.replace("-", "[-_]?") for name in registry.BUILT_IN)
    paths = [*package.glob("rounds/**/*.py"), *package.glob("simulation/**/*.py")]
    assert package / "rounds/loop.py" in paths
    for path in paths:
        assert not re.findall(rf"(?i)\b({forms})\b(?! draws| training)", path.read_text()), path


def test_an_entry_point_adds_a_name(monkeypatch):
    points = EntryPoints([EntryPoint("backwards", "odd_parts:Backwards", "fedtail.parts")])
    monkeypatch.setattr(registry, "entry_points", points.select)
    assert run(method="backwards").summary["parts"] == ["backwards"]
    with pytest.raises(FedtailError, match="Did you mean 'backwards'"):
        compose("backward")


def test_parts_from_python_add_up():
    method = compose("fedprox" + odd_parts.Constant(weight=2) + odd_parts.Twice())
    assert method.parts["odd_parts:Constant"].weight == 2
    assert len(method.parts) == 3


def test_sending_something_undeclared_is_refused_before_training():
    with pytest.raises(FedtailError, match="sends 'labels' in its report, but does not list it"):
        run(method=odd_parts.Leak, out="leak")
    assert not Path("leak").exists()


def test_a_parts_own_parameters_train_and_are_not_served():
    with federation(method=odd_parts.Centres()) as running:
        running.run_round()
    assert running.state.model["extras.0_centres"].abs().sum() > 0
    assert fedtail.load(run(method=odd_parts.Centres()).path).predict(
        torch.ones(2, 8, 8)
    ).shape == (2,)


def test_a_parts_own_head_is_saved_and_loaded():
    model = fedtail.load(run(method=odd_parts.NoBias()).path)
    assert model.predict_proba(torch.ones(2, 8, 8)).sum(axis=1) == pytest.approx([1, 1])
