"""`--epsilon` at real sites: five tests of the guarantee, each with a sabotaged control."""

import json
import math
import os
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tomli_w
import torch
from scipy.stats import binom, kstest, norm
from sites import NAMES, TABLE, DirectLink, consortium, deploy, edit, opened, serve
from support import command

from fedtail import files as fedtail_files
from fedtail.agreement.counts import NoisyClassCounts
from fedtail.config.deployment_options import SiteOptions, read_site
from fedtail.deployment import wire
from fedtail.deployment.at_site.ledger import Ledger, charge_for
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.at_site.session_files import SessionFiles
from fedtail.direct.private import BoundedSums, Estimator
from fedtail.errors import FedtailError
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import NoisyScore
from fedtail.privacy.accounting import Budget, spent
from fedtail.privacy.sessions import Session
from fedtail.sums.masks import Masked
from fedtail.sums.noise import COUNT_SHARE
from fedtail.sums.statistic import Reply

pytestmark = pytest.mark.usefixtures("patient_clock")

SIGMA = 3.7306
SCHEMA = {
    "classes": ["asthma", "healthy", "rare"],
    "columns": {
        "lung volume": {"range": [1, 4]},
        "marker": {"range": [1000, 3000], "may_be_empty": True},
        "ward": {"categories": ["a", "b"]},
    },
}
WARDS = TABLE[["patient_id", "site", "lung volume", "marker", "diagnosis"]].assign(
    ward=np.resize(["a", "b"], len(TABLE))
)


def private(*flags, table=WARDS, schema=SCHEMA, epsilon=1):
    Path("schema.toml").write_text(tomli_w.dumps(schema))
    return consortium(
        "direct", "--epsilon", epsilon, "--schema", "schema.toml", *flags, table=table
    )


def released(link, site="north"):
    """A site's sums in the clear, by their keys."""
    return {
        key: tensor
        for name, _, content in link.recorded
        for reply in wire.decode(wire.Response, content).replies
        for key, tensor in reply.summed.items()
        if name == site
    }


def ledger(file):
    path = Path(read_site(file).out, "ledger.json")
    return json.loads(path.read_bytes())["runs"] if path.exists() else {}


def forget_charges(file):
    site = read_site(file)
    for path in (Path(site.out, "ledger.json"), Path(f"{site.data}.ledger.json")):
        path.unlink(missing_ok=True)


# 1. One unit moves each sum by no more than its bound, and nothing else at all.


def largest_move(grouped, monkeypatch):
    """Replay a run's messages, with the same noise, to a site that has one extreme unit more."""
    files = private(*(["--group-column", "patient_id"] if grouped else []))
    monkeypatch.setattr("fedtail.deployment.at_site.ledger.os.urandom", bytes)
    link = DirectLink(files)
    serve(link)
    site = read_site(files[0])
    table = pd.read_csv(site.data)
    moves = []
    for number in range(8):
        extreme = {"patient_id": f"x{number}", "lung volume": 1e9 * (number + 1), "marker": -1e9}
        extreme |= {"ward": "0 new", "diagnosis": ["rare", "healthy", "0 new"][number % 3]}
        neighbour = site.model_copy(update={"data": f"{number}.csv", "out": f"site-{number}"})
        added = pd.DataFrame([extreme] * (30 if grouped else 1))
        pd.concat([added, table]).to_csv(neighbour.data, index=False)
        move = defaultdict(float)
        for _, message, content in (entry for entry in link.recorded if entry[0] == site.name):
            responses = [content, Responder().handle(neighbour, message)]
            before, after = (wire.decode(wire.Response, response) for response in responses)
            (old,), (new,) = before.replies, after.replies
            for key, tensor in old.summed.items():
                move[key] = float((new.summed[key] - tensor).norm())
            assert wire.encode(replace(after, replies=[replace(new, summed=old.summed)])) == content
        # A unit is on one side only, which is why the scores have a budget of their own.
        is_on_both = move["outcome counts"] > 0 and move["class counts"] > 0
        moves.append(max(move.values()) + 10 * is_on_both)
    return max(moves)


@pytest.mark.parametrize("grouped", [False, True])
def test_one_unit_moves_each_release_by_its_bound_and_nothing_else(grouped, monkeypatch):
    assert largest_move(grouped, monkeypatch) == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize(
    ("grouped", "target", "sabotage"),
    [
        (False, "models.fixed.unit_map.UnitMap.forward", lambda _, inputs: inputs),
        (False, "data.declaring._record_hashes", lambda *_: None),
        (True, "direct.private.unit_weights", lambda _, rows: np.ones(rows)),
    ],
    ids=["long features", "a split by class", "rows clipped singly"],
)
def test_the_controls_move_more(grouped, target, sabotage, monkeypatch):
    monkeypatch.setattr(f"fedtail.{target}", sabotage)
    assert largest_move(grouped, monkeypatch) > 1.1


# 2. The noise has the right size, and is the site's own.


def one_hot(classes, columns, cells):
    """A schema, and for each site the rows that have one 1, at these cells of (class, column)."""
    names = [f"x{column}" for column in range(columns)]
    table = pd.DataFrame(np.eye(columns, dtype=int)[cells % columns], columns=names)
    table["diagnosis"] = [f"c{cell // columns}" for cell in cells]
    schema = {"classes": [f"c{label}" for label in range(classes)]}
    schema["columns"] = {name: {"range": [0, 1]} for name in names}
    return {"schema": schema, "table": pd.concat([table.assign(site=name) for name in NAMES])}


def noise_is_right(secure):
    """Whether two runs with one seed differ by Gaussian noise of the stated deviation."""
    files = private(*["--secure"] * secure, **one_hot(20, 60, np.arange(0, 1200, 7)))
    draws = []
    for out in ("first", "second"):
        edit(files[0], epsilon_limit=None)
        for file in files:
            forget_charges(file)
        stated = serve(DirectLink(files), out=out)["privacy"]["noise"]["sum"]
        run = json.loads(Path(out, "deployment.json").read_bytes())["run"]
        total = defaultdict(int)
        for file in files:
            stored = Path(read_site(file).out, run, "released-query.safetensors").read_bytes()
            for key, tensor in wire.decode(wire.Response, stored).replies[0].summed.items():
                total[key] += tensor
        draws.append(total)
    in_total = SIGMA * math.sqrt(3 / 2 if secure else 3)
    shares = Estimator().shares
    assert sum(shares.values()) + COUNT_SHARE == pytest.approx(1)
    scaled = [(draws[0][k] - draws[1][k]).flatten() * s**0.5 / in_total for k, s in shares.items()]
    return (
        all(abs(values.std() / 2**0.5 - 1) < 0.12 for values in scaled)
        and kstest(torch.cat(scaled) / 2**0.5, "norm").pvalue > 1e-8
        and stated == pytest.approx(in_total / shares["class_sums"] ** 0.5, rel=1e-4)
    )


@pytest.mark.parametrize("secure", [False, True])
def test_the_noise_has_its_variance_and_differs_between_runs_with_one_seed(secure):
    assert noise_is_right(secure)


def quarter_the_noise(monkeypatch):
    monkeypatch.setattr(Budget, "at_site", property(lambda budget: budget.sigma / 4))


@pytest.mark.parametrize("sabotage", ["seeded", "quartered"])
def test_the_controls_have_the_wrong_noise(sabotage, monkeypatch):
    if sabotage == "seeded":
        urandom = os.urandom
        monkeypatch.setattr(os, "urandom", lambda size: bytes(32) if size == 32 else urandom(size))
    else:
        quarter_the_noise(monkeypatch)
    assert not noise_is_right(secure=False)


# 3. Known values of ε.


def delta_of(sigma, epsilon):
    """The Gaussian mechanism's exact δ, by Balle and Wang (2018)."""
    half, shift = 1 / (2 * sigma), epsilon * sigma
    return norm.cdf(half - shift) - math.exp(epsilon) * norm.cdf(-half - shift)


@pytest.mark.parametrize(("epsilon", "sigma"), [(1, 3.73), (3, 1.39), (8, 0.60)])
def test_sigma_is_the_known_one_and_less_would_not_do(epsilon, sigma):
    budget = Budget(epsilon, 1e-5, sites=4, secure=True)
    assert budget.sigma == pytest.approx(sigma, abs=0.005)
    assert delta_of(budget.sigma, epsilon) == pytest.approx(1e-5, rel=1e-4)
    assert delta_of(0.99 * budget.sigma, epsilon) > 1.05e-5
    alone = budget.epsilon_if_all_collude
    assert delta_of(budget.sigma / 3**0.5, alone) == pytest.approx(1e-5, rel=1e-4)


def test_runs_and_shares_compose_as_the_loss_distributions_do():
    from dp_accounting import GaussianDpEvent
    from dp_accounting.pld import PLDAccountant

    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for share in (COUNT_SHARE, *Estimator().shares.values()):
        accountant.compose(GaussianDpEvent(SIGMA / share**0.5))
    assert accountant.get_epsilon(1e-5) == pytest.approx(1, abs=0.002)
    assert spent([4.0], 1e-5) == pytest.approx(0.926, abs=0.005)
    assert spent([4.0] * 10, 1e-5) == pytest.approx(3.34, abs=0.01)


# 4. An audit in one run (Steinke, Nasr and Jagielski, 2023).


def audit_refutes_epsilon():
    """Whether guesses at which of 5,000 canaries were used are too good for ε = 1."""
    is_in = np.random.default_rng(0).random(5000) < 0.5
    files = private(**one_hot(50, 100, np.flatnonzero(is_in)))
    edit(files[0], hold_out=False)
    link = DirectLink(files)
    serve(link)
    ranked = released(link)["class_sums"].flatten().argsort().numpy()
    right = is_in[ranked[-300:]].sum() + (~is_in[ranked[:300]]).sum()
    return binom.sf(right - 1, 600, math.e / (1 + math.e)) < 1e-4


def test_an_audit_does_not_refute_epsilon():
    assert not audit_refutes_epsilon()


def test_the_audit_catches_quartered_noise(monkeypatch):
    quarter_the_noise(monkeypatch)
    assert audit_refutes_epsilon()


# 5. Kills.


class Killed(BaseException):
    """No handler of the product's gets to tidy up."""


def faults_after_kills(secure, monkeypatch, every=1):
    """Kill all at each write of one site or the server in turn, and resume. Returns what broke."""
    files = private(*["--secure"] * secure)
    replacing, faults = fedtail_files.replacing, set()
    for kill_at in range(0, 100, every):
        writes = count()

        def dying(path, shared=False, kill_at=kill_at, writes=writes):
            is_others = any(part.startswith(("south", "z")) for part in path.parts[-3:])
            if not is_others and next(writes) == kill_at:
                raise Killed
            return replacing(path, shared)

        monkeypatch.setattr(fedtail_files, "replacing", dying)
        link = DirectLink(files, warm=False)
        with suppress(Killed):
            serve(link)
            return faults
        sent = [
            wire.decode(wire.Message, message)
            for name, message, _ in link.recorded
            if name == "north"
        ]
        charged = {name for entry in ledger(files[0]).values() for name in entry["releases"]}
        if {message.subject.request for message in sent} & {
            "count",
            "query",
            "noisy score",
        } - charged:
            faults.add("uncharged")
        # A site that has come back may first get its last message again.
        for name, message, _ in link.recorded[-3:]:
            site = read_site(files[NAMES.index(name)])
            link.recorded.append((name, message, Responder().handle(site, message)))
        assert serve(link)["status"] == "finished"
        faults |= faults_in(link.recorded)
        if len(ledger(files[0])) > 1:
            faults.add("charged twice")
        for folder in ("out", *(read_site(file).out for file in files)):
            shutil.rmtree(folder)
        for file in files:
            forget_charges(file)
    raise AssertionError("No run got past its last write.")


def faults_in(recorded):
    """Return what has left a site with two different values."""
    seen, faults = {}, set()
    for name, message, content in recorded:
        (request,) = opened(message, (NoisyClassCounts, BoundedSums, NoisyScore))
        for reply in wire.decode(wire.Response, content).replies:
            values = [tensor.tolist() for tensor in reply.tensors()]
            fault, key = "noise drawn twice", request.name
            if isinstance(request, Masked):
                fault, key = "mask reused", (request.offers[0].key, request.counter)
            if seen.setdefault((name, key), values) != values:
                faults.add(fault)
    return faults


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.slow
def test_no_kill_reuses_a_mask_or_leaves_a_release_uncharged(secure, monkeypatch):
    assert faults_after_kills(secure, monkeypatch) == set()


@pytest.mark.slow
def test_the_controls_that_store_nothing_are_caught(monkeypatch):
    monkeypatch.setattr(Ledger, "release", lambda _, run, charge, request, draw: draw())
    monkeypatch.setattr(
        SessionFiles,
        "answer",
        lambda files, request, seal: seal(Session(files._member(), request.offers)),
    )
    assert faults_after_kills(True, monkeypatch, every=9) == {"uncharged", "mask reused"}


# The ledger, and what a site refuses.


def test_the_ledger_spans_runs_and_stops_at_the_site_s_limit():
    files = private()
    for file in files:
        edit(file, epsilon_limit=1.5)
    for out in ("first", "second"):
        serve(DirectLink(files), out=out)
    link = DirectLink(files)
    with pytest.raises(FedtailError, match=r"take its ε to 1\.8\d, and its `epsilon_limit` is 1.5"):
        serve(link, out="third")
    assert (released(link), len(ledger(files[0]))) == ({}, 2)
    assert "ε = 1.47 spent" in deploy("check", files[0])


def test_a_second_study_of_the_same_data_goes_on_with_the_ledger():
    files = private()
    serve(DirectLink(files))
    north = read_site(files[0])
    # As if the first study had only a ledger in its own folder, and its owner now checks it.
    Path(f"{north.data}.ledger.json").unlink()
    assert "ε = 1 spent" in deploy("check", files[0])
    edit(files[0], out="second study")
    with pytest.raises(FedtailError, match=r"north cannot take part: .* take its ε to 1\.47"):
        serve(DirectLink(files), out="second")

    shutil.copy(north.data, "export.csv")
    edit(files[0], data=str(Path("export.csv").resolve()), ledger=f"{north.data}.ledger.json")
    assert "ε = 1 spent" in deploy("check", files[0])
    edit(files[0], ledger=None, out=north.out)
    assert "ε = 1 spent" in deploy("check", files[0])


def test_a_ledger_that_cannot_be_written_stops_the_run_with_the_cause():
    files = private()
    edit(files[0], ledger="north.csv/ledger.json")
    assert "must name a writable `ledger`" in " ".join(
        command("deploy", "check", files[0])[2].split()
    )
    with pytest.raises(FedtailError, match="north cannot take part: its privacy ledger cannot be"):
        serve(DirectLink(files))
    assert [ledger(file) for file in files] == [{}] * 3


def test_a_run_s_releases_take_no_more_than_its_charge():
    site = SiteOptions(name="north", data="north.csv", out="north")
    charge = charge_for(Budget(1, 1e-5, 3, False), None, "")

    class Again(NoisyClassCounts):
        name = "count again"

    def release(statistic):
        Ledger(site).release("0" * 8, charge, statistic, lambda: Reply("north"))

    for statistic in (NoisyClassCounts(2), BoundedSums(2, 2, True), NoisyScore(SentModel({}), 2)):
        release(statistic)
    with pytest.raises(FedtailError, match="more than the run's budget has left"):
        release(Again(2))


@pytest.mark.parametrize("grouped", [False, True])
def test_the_owner_is_told_if_the_unit_is_a_row_and_rows_repeat_a_patient(grouped):
    north, *_ = private(*["--group-column", "patient_id"] * grouped)
    at_check = deploy("check", north)
    with Path(read_site(north).data).open("a") as stream:
        stream.write("x,3,1.2.3,rare,a\n")
    at_pin = " ".join(command("deploy", "pin", north, "d/roster.json")[2].split())
    assert "in 1 of the rows, 'marker' is not a number ('1.2.3')" in at_pin
    for said in (at_pin, at_check):
        assert ("by 'patient_id', its rows repeat a patient" in said) != grouped


def test_no_site_is_charged_until_all_can_read_their_data():
    files = private()
    data = Path(read_site(files[0]).data)
    data.write_text(data.read_text().replace("marker", "mark"))
    with pytest.raises(FedtailError, match="north cannot take part"):
        serve(DirectLink(files))
    assert [ledger(file) for file in files] == [{}] * 3
    edit(files[0], rename=["mark=marker"])
    assert serve(DirectLink(files))["status"] == "finished"


@pytest.mark.parametrize(
    ("entries", "reason"),
    [
        ({"min_count": 5}, "min_count"),
        ({"group_column": "patient_id"}, "insists on --group-column"),
    ],
)
def test_a_site_refuses_a_private_run_that_does_not_meet_its_file(entries, reason):
    files = private()
    edit(files[0], **entries)
    with pytest.raises(FedtailError, match=reason):
        serve(DirectLink(files))
    assert ledger(files[0]) == {}


def test_a_site_with_a_limit_refuses_a_run_with_no_epsilon_and_a_server_needs_a_schema():
    files = consortium("fedavg")
    edit(files[0], epsilon_limit=3)
    with pytest.raises(FedtailError, match="the run has no --epsilon"):
        serve(DirectLink(files))
    for start in (["init", "--site", "a"], ["local"]):
        assert "needs --schema" in command("deploy", *start, "--epsilon", "1", "--out", "e")[2]


def test_the_server_s_folder_holds_only_the_schema_and_noisy_values(reports):
    table = WARDS.assign(ward=["a secret ward", *WARDS["ward"][1:]])
    files = private(
        "--secure",
        table=pd.concat([table[table["site"] != "south"], table[:1].assign(site="south")]),
        epsilon=8,
    )
    summary = serve(DirectLink(files))
    assert summary["partition"]["sizes"] == dict.fromkeys(NAMES)
    assert summary["data"]["notices"] == []
    assert summary["final"]["balanced"] > 0.5
    names = {path.name for path in Path("out").iterdir()}
    assert not names & {"split.csv", "predictions.csv", "score_histograms.npz", "importance.json"}
    assert not any(b"secret" in path.read_bytes() for path in Path("out").glob("*.*"))
    for name in ("report.html", "model_card.md"):
        text = Path("out", name).read_text(encoding="utf-8")
        assert "ε = 8 and δ = 1e-05 for one record" in text
        assert "Each class beside its noise" in text
        assert "simulation" not in text
    assert "noisy counts" in " ".join(command("report", "out")[1].split())
    assert "adds to ε" in command("explain", "out")[1]
