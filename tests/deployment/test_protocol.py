"""The server and the sites together, without a network."""

from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from formats import write_images
from sites import NAMES, TABLE, VISITORS, DirectLink, as_old_file, consortium, edit, logged, serve
from support import PATIENTS, command, rows, run, summary, weights

import fedtail
from fedtail import FedtailError
from fedtail.api import deploy, rehearsal
from fedtail.config.layers import read_options
from fedtail.deployment import connected_sites
from fedtail.deployment.outliers import oversized_site
from fedtail.errors import DivergedError, RunStoppedError

pytestmark = pytest.mark.usefixtures("patient_clock")


def same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)


def simulated(method, table=TABLE, **options):
    return run(data=table, method=method, runtime="general", **PATIENTS | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("crepa+ci", {}),
        ("fedtail", {"group_column": "patient_id", "validation": 0.2}),
        ("fedgrab+influence", {"participation": 0.7}),
        ("creff(features=5, match_steps=2)", {"test_client": "south"}),
        ("gcl+fedper", {}),
    ],
)
@pytest.mark.parametrize("warm", [True, False])
def test_it_ends_with_the_simulator_s_weights(method, options, warm, request):
    if method.startswith("creff"):
        # Its sites keep their class counts, which the correction of the risks would show.
        request.getfixturevalue("uncorrected")
    flags = [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", v)]
    table = VISITORS if "group_column" in options else TABLE
    deployed = serve(DirectLink(consortium(method, *flags, table=table), warm))
    expected = simulated(method, table, **options)
    by_round = ["round", "split", "balanced", "bytes_down"]
    ours, theirs = (pd.read_csv(Path(folder, "metrics.csv")) for folder in ("out", expected.path))
    # Without class counts a server estimates the prevalence, so risks may fill other bins.
    tolerance = 1e-3 if method.startswith("creff") else 0
    np.testing.assert_allclose(ours.pop("bytes_up"), theirs.pop("bytes_up"), rtol=tolerance)
    pd.testing.assert_frame_equal(ours[by_round], theirs[by_round])
    same_weights("out", expected.path)
    assert (
        deployed["confusion"]["test"]["clients"] == expected.summary["confusion"]["test"]["clients"]
    )
    assert rows("out/clients.csv") == rows(expected.path / "clients.csv")
    assert deployed["bytes"] == pytest.approx(expected.summary["bytes"], rel=tolerance)


@pytest.mark.slow
def test_the_run_folder_works_and_samples_stay_at_the_sites(reports):
    serve(DirectLink(consortium("fedtail+influence")))
    assert not list(Path("out").glob("[ps]*.csv"))
    (own,) = Path("d/sites/north").glob("*/predictions.csv")
    north = pd.read_csv("d/sites/north.csv").iloc[pd.read_csv(own)["sample"]]
    assert fedtail.load("out").predict(north).tolist() == pd.read_csv(own)["prediction"].tolist()
    assert [command(use, "out")[0] for use in ("report", "explain")] == [0, 0]
    sent = {(row["request"], row["item"]) for row in rows("d/sites/north/sent.csv")}
    assert {
        ("class counts", "class counts"),
        ("upload", "trained model"),
        ("score", "outcome counts"),
        ("query", "calibrate: sums"),
    } <= sent


def test_only_a_round_that_drops_takes_two_exchanges_and_scoring_rides_with_training():
    link = DirectLink(consortium("fedtail+ci", "--set", "scoring.window=3"))
    serve(link)
    queries = ["query", "query"]
    asked = [(int(row["round"]), row["request"]) for row in rows("out/exchanges.csv")]
    steps = asked.count((4, "training risks"))
    assert 1 <= steps <= 6
    at_the_end = [*["training risks"] * steps, "score", "site spread", "own model"]
    assert asked == [
        *((0, name) for name in ("consents", "count patients", "sample count", "scatter")),
        (0, "patient sums"),
        (1, "train"),
        *((2, name) for name in ("train", *queries)),
        *((3, name) for name in ("train", "upload", *queries)),
        *((4, name) for name in ("train", *queries, *at_the_end, "shuffle", "close")),
    ]
    assert [row["round"] for row in rows("out/metrics.csv")] == ["2", "3", "4"]
    (dropped,) = [row["client"] for row in rows("out/clients.csv") if row["dropped"] == "1"]
    assert {site for _, request, site in link.asked if request == "upload"} == {*NAMES} - {dropped}


def changed(request_name, change, number=2):
    def fault(request, work):
        response = work()
        if (request["round"], request["request"]) != (number, request_name):
            return response
        return change(response)

    return fault


def replaced(*path, by):
    """A change to the value at this path in a response, given as a function of the honest one."""

    def change(response):
        *outer, last = path
        holder = reduce(getitem, outer, response)
        holder[last] = by(holder.get(last))
        return response

    return change


MODEL = ("replies", 1, "summed", "trained model/floats")
REPLY = ("replies", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_name", "change", "reason"),
    [
        ("train", replaced(*MODEL, by=lambda m: m[1:]), "its trained model/floats has shape"),
        ("train", replaced(*MODEL, by=lambda m: m / 0), "it sent NaN"),
        (
            "train",
            replaced(*REPLY, "shown", "head gradient", by=torch.t),
            "its head gradient has shape",
        ),
        (
            "train",
            replaced(*REPLY, "names", by=lambda _: {("x",): 1}),
            "it sent values that were not",
        ),
        ("train", replaced("subject", "round", by=lambda _: 1), "its reply is for another round"),
        ("train", replaced("site", by=lambda _: "north"), "it answered as 'north'"),
        ("train", replaced(*REPLY, "site", by=lambda _: "north"), "it answered as 'north'"),
        (
            "train",
            replaced(*REPLY, "summed", "x", by=lambda _: torch.zeros(1)),
            "its reply does not have the entries",
        ),
        ("train", replaced("replies", by=lambda both: both[:1]), "it did not reply to each"),
        ("train", lambda r: b"junk", "its reply is not of the form"),
        ("train", lambda r: "Flower reports: it died", "Flower reports: it died"),
        (
            "query",
            replaced(*REPLY, "summed", "calibrate: counts", by=lambda counts: counts + 1e6),
            "its counts cannot be",
        ),
        (
            "train",
            replaced("replies", 2, "summed", "outcome counts/test", by=lambda counts: 2 * counts),
            "it counts",
        ),
        ("train", replaced(*MODEL, by=lambda m: m * 1e30), "its update is"),
        (
            "train",
            replaced(*REPLY, "shown", "head gradient", by=lambda g: g * 1e4),
            "its head gradient is",
        ),
        (
            "query",
            replaced(*REPLY, "summed", "calibrate: sums", by=lambda sums: sums * 1e6),
            "its calibrate: sums is",
        ),
    ],
)
def test_a_bad_reply_is_rejected_and_its_site_named(request_name, change, reason):
    link = DirectLink(consortium("crepa+calibrate", "--tail", "rare", "--rounds", "3"))
    link.faults["south"] = changed(request_name, change)
    assert serve(link)["status"] == "finished"
    assert f"Round 2, {request_name}: left out south, because {reason}" in logged()
    south = [
        float(row["weight"]) > 0 for row in rows("out/clients.csv") if row["client"] == "south"
    ]
    assert south == [True, request_name != "train", True]


def took_part(site):
    return [row["invalid"] == "0" for row in rows("out/clients.csv") if row["client"] == site]


def test_a_slow_site_is_left_out_until_its_late_reply_has_come():
    link, late = DirectLink(consortium("fedgrab", "--set", "scoring.window=1")), {}

    def slow(request, work):
        if (request["round"], request["request"]) != (2, "train"):
            return work()
        work()
        late[link.ticket] = b"late"
        return None

    def north(request, work):
        if request["round"] == 3:
            link.ready |= late
        return work()

    link.faults = {"south": slow, "north": north}
    serve(link)
    assert "left out south, because it did not answer within 0.01 s" in logged()
    assert took_part("south") == [True, False, True, True]


def test_a_site_that_dies_between_the_phases_rejoins_as_a_new_node_with_its_state():
    files = consortium("fedgrab+random-drop(period=2)")
    link = DirectLink(files)

    def dying(request, work):
        if request["request"] != "upload" or len(link.sites) < 3 or 9 in link.sites:
            return work()
        node = next(node for node, file in link.sites.items() if Path(file).stem == victim)
        link.sites[9] = link.sites.pop(node)
        return None

    serve(DirectLink(files), "whole")
    victim = next(r["client"] for r in rows("whole/clients.csv")[3:6] if r["dropped"] == "0")
    link.faults[victim] = dying
    serve(link, min_sites=1)
    assert f"Not connected: {victim}." in logged()
    same_weights("out", "whole")


def test_a_site_that_stays_away_is_waited_for_once_and_then_left_out():
    link = DirectLink(consortium("fedavg"))
    south = link.sites[1]

    def leaving(request, work):
        if request["round"] != 2:
            return work()
        del link.sites[1]
        return None

    def north(request, work):
        if request["round"] == 4:
            link.sites[9] = south
        return work()

    link.faults = {"south": leaving, "north": north}
    serve(link)
    assert "Round 2, train: left out south, because its node has gone" in logged()
    assert "Round 3, train: left out south, because it is not connected" in logged()
    assert took_part("south")[:3] == [True, False, False]


def test_a_message_that_is_lost_without_a_trace_is_found_out_and_sent_again(monkeypatch):
    monkeypatch.setattr(connected_sites, "_PROBE_SECONDS", 0.002)
    link = DirectLink(consortium("fedgrab"))
    lost = iter([True])
    link.faults["south"] = lambda r, work: None if r["round"] == 2 and next(lost, 0) else work()
    serve(link)
    assert link.asked.count((2, "train", "south")) == 2
    same_weights("out", simulated("fedgrab").path)


@pytest.mark.slow
def test_too_few_sites_stop_the_run_and_a_restarted_server_resumes_exactly():
    files = consortium("fedgrab+crepa+ci")
    link = DirectLink(files)
    # They train round 3 and move their state on, but their replies are lost.
    link.faults = dict.fromkeys(
        NAMES[:2], lambda r, work: work() if r["round"] < 3 else work() and "lost"
    )
    with pytest.raises(RunStoppedError, match="1 of 3 sites answered, and 2 must"):
        serve(link)
    assert summary("out")["status"] == "interrupted"
    link = DirectLink(files[::-1])
    assert serve(link)["resumed_from"] == 2
    # Round 2's scoring was lost with round 3's training.
    assert link.asked[0][:2] == (2, "score")
    expected = simulated("fedgrab+crepa+ci")
    same_weights("out", expected.path)
    assert rows("out/metrics.csv") == rows(expected.path / "metrics.csv")


def test_divergence_at_every_site_is_divergence():
    with pytest.raises(DivergedError, match="every site sent NaN"):
        serve(DirectLink(consortium("fedavg", "--lr", "1e30", "--epochs", "3")))
    assert summary("out")["status"] == "diverged"


def test_a_second_node_with_a_site_s_name():
    files = consortium("fedavg")
    with pytest.raises(FedtailError, match="north cannot take part: more than one node"):
        serve(DirectLink([*files, files[0]]))
    link = DirectLink(files)
    link.faults["south"] = lambda r, work: (
        (r["round"] == 2 and link.sites.update({7: files[0]})) or work()
    )
    serve(link)
    assert "A second node says it is north" in logged()
    same_weights("out", simulated("fedavg").path)


def test_a_node_can_only_be_the_site_that_its_key_was_admitted_for():
    link = DirectLink(consortium("fedavg"))
    link.owners = {0: "north", 1: "north"}
    with pytest.raises(FedtailError, match="south cannot take part: it is not connected"):
        serve(link)
    assert "has north's key, and says it is 'south'" in logged()


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e4, 1e30])
def test_a_small_site_s_huge_update_is_left_out_as_if_it_had_not_come(factor):
    large = pd.concat([TABLE[TABLE["site"] != "south"]] * 10)
    table = pd.concat([large, TABLE[TABLE["site"] == "south"][:16]])
    files = consortium("fedavg", table=table)
    models = []

    def honest(request, work):
        response = work()
        if request["request"] == "train":
            models.append(reduce(getitem, MODEL, response))
        return response

    # Another site's model from round 1 is close to the one that this site started from.
    exaggerate = replaced(*MODEL, by=lambda new: models[0] + factor * (new - models[0]))
    for out, change in (("poisoned", exaggerate), ("silent", lambda _: b"junk")):
        link = DirectLink(files)
        link.faults = {"north": honest, "south": changed("train", change)}
        serve(link, out)
    assert "Round 2, train: left out south, because its update is" in logged("poisoned")
    assert logged("poisoned").count("left out") == 1
    same_weights("poisoned", "silent")


def test_a_size_far_from_the_others_is_refused_unless_the_server_is_told_to_expect_it():
    def inflate(response):
        sizes, classes, *_ = response["replies"]
        for tensors in (sizes["shown"], classes["shown"], classes["summed"]):
            for tensor in tensors.values():
                tensor *= 10**6
        return response

    link = DirectLink(consortium("fedtail"))
    link.faults["south"] = changed("sample count", inflate, number=0)
    with pytest.raises(FedtailError, match=r"south cannot take part: it counts 6.,000,000 train"):
        serve(link)
    assert oversized_site({"a": 2001, "b": 1, "c": 1}, 1000) == "a"
    assert oversized_site({"a": 2001, "b": 1, "c": 1}, 2000) is None
    assert oversized_site({"a": 2001, "held out": 0}, 1000) is None


def test_a_site_whose_columns_differ_is_told_before_round_one():
    link = DirectLink(consortium("fedavg"))
    pd.read_csv("d/sites/south.csv").drop(columns="smoker").to_csv("d/sites/south.csv", index=False)
    with pytest.raises(FedtailError, match="'smoker' is missing at south"):
        serve(link)
    assert "'smoker' is missing at south" in logged("d/sites/south")
    assert {number for number, _, _ in link.asked} == {0}


def test_a_site_with_another_version_is_told_before_round_one(monkeypatch):
    files = consortium("fedavg")
    monkeypatch.setattr(connected_sites, "version", lambda _: "9.0")
    monkeypatch.setattr(connected_sites, "question", lambda: b'{"version": "9.0"}')
    with pytest.raises(
        FedtailError, match=r"north cannot take part: it runs fedtail .* the server runs 9.0"
    ):
        serve(DirectLink(files))
    assert "the server runs fedtail 9.0" in logged("d/sites/north")


def test_a_site_refuses_what_it_does_not_allow():
    files = consortium("calibrate+odd_parts:Stop")
    as_old_file(files[0], "class counts")
    edit(files[1], code=[])
    with pytest.raises(
        FedtailError,
        match=r"north .* its owner approved: calibrate: counts.* south .* odd_parts:Stop",
    ):
        serve(DirectLink(files))
    assert {row["item"] for row in rows("d/sites/north/sent.csv")} == {"name and version", "error"}


def test_class_counts_and_cells_stay_at_a_site_unless_allowed():
    files = consortium("balanced-softmax")
    described = serve(DirectLink(files))
    sent = {row["item"] for row in rows("d/sites/north/sent.csv")}
    assert sent.isdisjoint(["class counts", "patient table"])
    assert "Class counts are estimated" in " ".join(described["data"]["notices"])
    same_weights("out", simulated("balanced-softmax").path)
    Path("d/sites/north.csv").write_text(
        Path("d/sites/north.csv").read_text().replace("True", "True,Ms Secret", 1)
    )
    with pytest.raises(
        FedtailError, match="north cannot take part: it failed, and its own log says why"
    ):
        serve(DirectLink(files), "again")
    assert "cells, where the header has" in logged("d/sites/north")


def test_sites_with_image_folders_of_other_sizes_and_classes():
    files = consortium("fedtail", "--rounds", "2", label=None)
    for file, name, side, counts in zip(
        files, NAMES, (8, 12, 12), ({"a": 9}, {"a": 9, "b": 9}, {"b": 9}), strict=True
    ):
        seed = NAMES.index(name)
        edit(file, data=str(Path(write_images(f"all/{name}", counts, seed, side)).resolve()))
    serve(DirectLink(files))
    same_weights("out", run(data="all", method="fedtail", rounds=2, runtime="general").path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"data": TABLE, **PATIENTS},
        {"data": TABLE, "group_column": "patient_id", "test_client": "north", **PATIENTS},
        {"clients": 3, "validation": 0.2},
    ],
)
def test_a_rehearsal_s_files_give_the_simulator_s_weights(options):
    options = options | {"method": "fedtail", "rounds": 2, "device": "cpu"}
    options |= {"secure": False}
    staged = rehearsal.stage(read_options(None, options | {"out": "out"}), {}, lambda _: None)
    link = DirectLink(sorted(Path("out/rehearsal/sites").glob("*.toml")))
    config = Path("out/rehearsal/app/fedtail_app/config.toml")
    deploy.run_server(config, staged.app.options, link, staged.folder)
    fedtail.run(**options, runtime="general", out="simulated")
    same_weights("out", "simulated")
    np.testing.assert_equal(
        summary("out")["confusion"]["test"]["all"], summary("simulated")["confusion"]["test"]["all"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Name the sites"),
        (["--site", "a", "--site", "A"], "same name"),
        (["--site", ""], "cannot be a site's name"),
        (["--site", "a", "--site", " "], "cannot be a site's name"),
        (["--site", "a\nb"], "cannot be a site's name"),
        (["--site", "a", "--address", "https://a"], "Write HOST:PORT"),
        (["--site", "a", "--address", "a:70000"], "Write HOST:PORT"),
        (["--site", "a", "--min-sites", "2"], "there are 1 sites"),
        (["--site", "a", "--preset", "fashion"], "leave out --clients"),
        (["--site", "a", "--method", "pooled"], "cannot be pooled"),
    ],
)
def test_init_refuses_what_cannot_be_deployed(flags, message):
    code, _, errors = command("deploy", "init", "--no-secure", *flags)
    assert (code, message in errors, Path("deployment").exists()) == (2, True, False)
