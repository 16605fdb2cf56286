"""A real site and a simulated client are the same client, and a saved result needs every one."""

from pathlib import Path

import pytest
import torch
from sites import (
    NAMES,
    TABLE,
    DirectLink,
    as_old_file,
    consortium,
    logged,
    planned,
    serve,
    withhold,
)
from support import PATIENTS, command, flags, rates, rows, run, summary, weights

import fedtail
from fedtail import FedtailError
from fedtail.errors import RunStoppedError
from fedtail.methods.registry import BUILT_IN, RECIPES

pytestmark = pytest.mark.usefixtures("patient_clock")

#: Settings that shorten the slow parts, or suit one to a table.
LIGHT = {
    "ci": "ci(steps=2)",
    "creff": "creff(features=5, match_steps=2)",
    "fedetf": "fedetf(alternations=1)",
    "fedyoyo": "fedyoyo(strong=noise)",
    "with-direct": "with-direct(features=16, forest=false)",
}
OUTSIDE = ["Scaffold", "Distil", "Smoothing", "Visits", "Median", "Asker", "NearestMean", "OwnBias"]
#: Parts that fill different slots share a run. Any other part runs alone.
TOGETHER = [
    ("fedyoyo", "scaffold", "rucr"),
    ("fedetf", "moon", "fedadam"),
    ("fedloge", "median"),
    ("fedlf", "feddyn", "with-direct"),
    ("fedgrab", "crepa", "creff", "ci"),
    ("gcl", "disa", "influence"),
    ("focal", "fedprox", "uniform", "ccvr", "random-drop"),
    ("ldam", "fedavg"),
    ("fedlc", "tau-norm"),
    ("balanced-softmax", "server-momentum"),
    ("logit-adjust", "calibrate"),
]
#: These need other data than a table at the sites, and have such a test of their own.
APART = ("clip2fl", "fedic", "server-fine-tune")
ALONE = {*BUILT_IN, *RECIPES}.difference(["pooled"], APART, *TOGETHER)
METHODS = [
    *("+".join(LIGHT.get(name, name) for name in names) for names in TOGETHER),
    *(LIGHT.get(name, name) for name in sorted(ALONE)),
    *(f"published_parts:{name}" for name in OUTSIDE),
    "odd_parts:Counts",
    "direct(features=32)+local",
]
NEW_ITEMS = ("score histograms", "personal models scored at other sites")


def simulated(method, **options):
    return run(data=TABLE, method=method, runtime="general", **PATIENTS | options)


def assert_same_result(deployed, expected):
    torch.testing.assert_close(weights("out"), weights(expected.path), rtol=0, atol=0)
    # Retargeting to every client's mix takes all test samples in one place.
    assert deployed["final"] == expected.summary["final"] | {"own_mix": None, "corrected": None}
    for key in ("settled", "best", "validation", "confusion", "class_mix", "warnings", "bytes"):
        assert deployed[key] == expected.summary[key], key


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_every_part_gives_the_simulator_s_weights_and_scores_at_a_held_out_site(method):
    options = {"test_client": "south", "validation": 0.2, "rounds": 2}
    files = consortium(method, *flags(**options))
    for file in files:
        as_old_file(file, *planned(), "class counts", "training risk sums")
    deployed, expected = serve(DirectLink(files)), simulated(method, **options)
    assert_same_result(deployed, expected)
    assert deployed["final"]["auc"]["balanced"] > 0
    assert rows("out/clients.csv") == rows(expected.path / "clients.csv")


@pytest.mark.parametrize("method", ["fedper", "local", "published_parts:OwnBias"])
def test_personal_models_are_scored_on_every_site_s_samples(method):
    files = consortium(method)
    for file in files:
        as_old_file(file, *planned(), "class counts")
    deployed, expected = serve(DirectLink(files))["final"], simulated(method).summary["final"]
    assert deployed["personalised"] == pytest.approx(expected["personalised"])
    assert deployed["balanced"] == pytest.approx(expected["balanced"])


def as_in_release_1(files):
    for file in files:
        withhold(file, *NEW_ITEMS)
    return files


@pytest.mark.slow
def test_a_deployed_run_has_roc_and_calibration(reports):
    serve(DirectLink(consortium("fedtail")))
    assert command("report", "out")[0] == 0
    assert {"roc.png", "calibration.png"} <= {path.name for path in Path("out/figures").iterdir()}


def test_one_release_1_site_file_keeps_every_site_s_histograms_at_home():
    files = consortium("fedtail")
    as_in_release_1(files[:1])
    deployed = serve(DirectLink(files))
    assert deployed["final"]["auc"] is None
    assert deployed["final"]["per_class"] == rates(simulated("fedtail").summary["final"])
    assert "does not allow: score histograms" in " ".join(deployed["data"]["notices"])
    for site in Path("d/sites").glob("*/sent.csv"):
        assert {row["item"] for row in rows(site)}.isdisjoint(NEW_ITEMS)


@pytest.mark.parametrize("method", ["fedper", "local"])
def test_release_1_site_files_send_personal_models_only_at_the_end(method):
    files = as_in_release_1(consortium(method, "--test-client", "south"))
    deployed, expected = serve(DirectLink(files)), simulated(method, test_client="south")
    assert deployed["final"]["per_class"] == rates(expected.summary["final"])
    sent = rows("d/sites/north/sent.csv")
    assert {row["round"] for row in sent if row["item"] == "personal tensors"} == {"4"}
    assert {row["item"] for row in rows("d/sites/south/sent.csv")}.isdisjoint(NEW_ITEMS)


def test_a_site_that_withdraws_an_item_during_a_run_does_not_send_it():
    files = consortium("fedavg")
    link = DirectLink(files)
    link.faults["north"] = lambda subject, work: (
        (subject["round"] == 3 and as_in_release_1(files[1:2]) and None) or work()
    )
    with pytest.raises(RunStoppedError, match=r"south cannot go on: its owner has not") as stop:
        serve(link)
    assert "Missing" not in str(stop.value)
    assert "are back" not in str(stop.value)
    assert "its owner has not approved score histograms" in logged()
    assert "score histograms" not in {row["item"] for row in rows("d/sites/south/sent.csv")}


def spoiled(response):
    (reply, *_) = response["replies"]
    reply["summed"] = {
        key: tensor.to_dense() * torch.nan for key, tensor in reply["summed"].items()
    }
    reply["shown"] = {"not asked for": torch.zeros(1)}
    return response


FAULTS = {
    "silent": lambda work: None,
    "dead": lambda work: "Flower reports: it died",
    "junk": lambda work: b"junk",
    "spoiled": lambda work: spoiled(work()),
}


def fail(link, site, number, request, fault, after=0):
    """Make a site fail a round's requests of one kind, but for the first `after` of them."""
    seen = []

    def respond(subject, work):
        if (subject["round"], subject["request"]) != (number, request):
            return work()
        seen.append(request)
        return work() if len(seen) <= after else FAULTS[fault](work)

    link.faults[site] = respond
    return link


# A spoiled reply meets each request's own checks. The other faults are alike for every request.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "request_name", "after", "fault"),
    [
        ("calibrate", "query", 0, "spoiled"),
        ("fedtail", "query", 1, "silent"),
        ("fedgrab", "score", 0, "spoiled"),
        ("fedgrab", "score", 0, "dead"),
        ("fedper", "personal", 0, "spoiled"),
        ("fedper", "personal", 0, "junk"),
    ],
)
def test_a_fault_in_the_last_round_stops_the_run_which_then_resumes(
    method, request_name, after, fault
):
    files = consortium(method)
    with pytest.raises(RunStoppedError, match=r"need every site. Missing: south"):
        serve(fail(DirectLink(files), "south", 4, request_name, fault, after), min_sites=1)
    assert (summary("out")["status"], summary("out")["final"]) == ("interrupted", None)
    assert not Path("out/model.safetensors").exists()

    resumed, expected = serve(DirectLink(files)), simulated(method)
    assert (resumed["resumed_from"], resumed["partial_totals"]) == (3, [])
    torch.testing.assert_close(weights("out"), weights(expected.path), rtol=0, atol=0)
    assert resumed["final"]["balanced"] == pytest.approx(expected.summary["final"]["balanced"])
    supports = [figures["support"] for figures in resumed["final"]["per_class"].values()]
    assert sum(supports) == resumed["partition"]["test"]


@pytest.mark.parametrize("request_name", ["query", "score"])
def test_an_earlier_round_records_who_was_there_and_stays_out_of_the_settled_scores(request_name):
    # A round's scoring goes out with the next round's training.
    message = (3, "train") if request_name == "score" else (2, request_name)
    deployed = serve(fail(DirectLink(consortium("calibrate")), "south", *message, "dead"))
    others = sorted({*NAMES} - {"south"})
    assert deployed["partial_totals"] == [
        {"round": 2, "request": request_name, "contributors": others, "missing": ["south"]}
    ]
    whole = [float(row["balanced"]) for row in rows("out/metrics.csv") if row["round"] != "2"]
    assert deployed["settled"]["balanced"] == pytest.approx(sum(whole) / 3)
    assert deployed["best"]["round"] != 2


def test_a_query_before_the_first_round_needs_every_site():
    files = consortium("published_parts:NearestMean")
    with pytest.raises(RunStoppedError, match=r"Missing: north"):
        serve(fail(DirectLink(files), "north", 0, "query", "dead"))
    serve(DirectLink(files))
    expected = simulated("published_parts:NearestMean")
    assert (
        fedtail.load("out").predict(TABLE).tolist()
        == fedtail.load(expected.path).predict(TABLE).tolist()
    )


@pytest.mark.slow
def test_a_restarted_server_asks_about_the_state_before_the_round_that_was_lost():
    method, options = "published_parts:Asker", {"validation": 0.2}
    files = consortium(method, *flags(**options))
    link = DirectLink(files)
    link.faults = dict.fromkeys(
        NAMES,
        lambda s, work: work() and "lost" if (s["round"], s["request"]) == (3, "train") else work(),
    )
    with pytest.raises(RunStoppedError):
        serve(link)
    asked = [text for text in serve(DirectLink(files))["warnings"] if "not corrected" not in text]
    assert asked == simulated(method, **options).summary["warnings"]


def test_a_serve_that_would_not_load_is_refused_before_any_site_trains():
    link = DirectLink(consortium("odd_parts:Misspelt"))
    with pytest.raises(FedtailError, match=r"'head.weights', which the model lacks"):
        serve(link)
    assert {number for number, _, _ in link.asked} == {0}
