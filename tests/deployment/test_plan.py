"""A site takes part only in the plan that its owner has approved, and ends with the model."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from sites import NAMES, TABLE, DirectLink, as_old_file, consortium, deploy, edit, logged, serve
from sklearn.metrics import roc_auc_score
from support import command, rows

import fedtail
from fedtail.api.deploy import run_server
from fedtail.config.deployment_options import read_site
from fedtail.deployment import records, wire
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.history import remember_run
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.plan import Plan
from fedtail.errors import FedtailError
from fedtail.scoring.intervals import poisson_interval
from fedtail.store import model_file

pytestmark = pytest.mark.usefixtures("patient_clock")

SITES = [word for name in NAMES for word in ("--site", name)]
ADDRESS = ["--address", "localhost:1"]
QUICK = ["--rounds", "1", "--model", "linear"]
CONFIG = Path("d/app/fedtail_app/config.toml")


def words(path):
    return " ".join(Path(path).read_text(encoding="utf-8").replace("&#39;", "'").split())


def results_at(site):
    (model,) = Path("d/sites", site).glob("*/model.safetensors")
    return model.parent


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["init", "--site", "a", "--site", "b", *ADDRESS], "from 3 to 200 sites"),
        (["init", *SITES], "needs --address"),
        (["init", *SITES, *ADDRESS, "--method", "median"], "only totals"),
        (["init", *SITES, *ADDRESS, "--test-client", "south"], "--test-client"),
        (["local", "--clients", "2"], "from 3 to 200 sites"),
        (["local", "--method", "fedper"], "personal model"),
    ],
)
def test_where_masks_cannot_work_the_command_stops_and_explains(arguments, cause):
    code, _, errors = command("deploy", *arguments, "--out", "d")
    assert (code, cause in errors, "unless you add --no-secure" in errors) == (2, True, True)
    assert not Path("d").exists()


def test_masks_are_the_default_at_both_ends_and_only_the_owner_gives_them_up():
    deploy("init", *SITES, *ADDRESS, "--out", "masked")
    assert Plan.read(Path("masked/roster.json")).is_masked
    assert "draft" in words("masked/data_protection.html")
    code, _, errors = command("deploy", "pin", "masked/sites/north.toml", "masked/roster.json")
    assert (code, "one key for each site" in errors) == (2, True)

    deploy("init", *SITES, "--label", "diagnosis", "--no-secure", "--out", "d")
    file = Path("d/sites/north.toml")
    TABLE.drop(columns="site").to_csv("d/sites/north.csv", index=False)
    before = file.read_text()
    code, shown, errors = command("deploy", "pin", file, "d/roster.json")
    assert (code, "add --no-secure" in errors, file.read_text()) == (2, True, before)
    shown = " ".join(shown.split())
    assert "Level of disclosure: by site" in shown
    assert "columns of this site: patient_id, lung volume" in shown
    assert "sample count: its number of training samples (one number)" in shown
    assert Plan.read(Path("d/roster.json")).digest in shown

    deploy("pin", file, "d/roster.json", "--no-secure")
    site = read_site(file)
    assert (site.plan, site.secure) == (Plan.read(Path("d/roster.json")).digest, False)
    assert "# It refuses a run that predicts another column." in file.read_text()
    (approval,) = rows("d/sites/north/approvals.csv")
    assert (approval["plan"], approval["account"]) == (site.plan, records.account())
    Path("bare.toml").write_text('format = 2\nname = "a"\ndata = "a.csv"\nout = "a"')
    assert read_site(Path("bare.toml")).secure


@pytest.fixture
def first_message(monkeypatch):
    """Gives a site's file and its first message, and makes any reading of its data an error."""
    files = consortium("fedavg", *QUICK)
    link = DirectLink(files)
    link.faults["south"] = lambda *_: "dead"
    with pytest.raises(FedtailError):
        serve(link)
    monkeypatch.setattr(site_data, "_reading", lambda *_: pytest.fail("it read its data"))
    return files[0], wire.decode(wire.Message, link.recorded[0][1])


def refusal(file, message):
    response = Responder().handle(read_site(file), wire.encode(message))
    return wire.decode(wire.Response, response).error


def test_a_site_reads_no_data_for_another_plan_or_for_options_outside_its_plan(first_message):
    file, message = first_message
    plan, terms = json.loads(message.plan), json.loads(message.terms)
    for change in ({"sites": ["north"]}, {"columns": ["town"]}, {"items": plan["items"][1:]}):
        other = replace(message, plan=json.dumps(plan | change))
        assert "it has approved another plan" in refusal(file, other)
    assert "it has approved another plan" in refusal(file, replace(message, plan=None))
    for section, change in [
        ("data", {"test_share": 0.9}),
        ("data", {"group_column": "town"}),
        ("data", {"keep_small_classes": True}),
        ("partition", {"imbalance": 4}),
        ("training", {"rounds": 2}),
    ]:
        config = terms["config"] | {section: terms["config"][section] | change}
        other = replace(message, terms=json.dumps(terms | {"config": config}))
        assert "not the one in the plan" in refusal(file, other)
    edit(file, plan=None)
    assert "it has approved no plan" in refusal(file, message)


def test_an_item_that_the_plan_describes_in_other_words_is_not_approved(first_message):
    file, message = first_message
    plan = json.loads(message.plan)
    for item in plan["items"]:
        if item["name"] == "column outline":
            item["meaning"] = "nothing about its data"
    edit(file, plan=Plan.parse(json.dumps(plan)).digest)
    told = refusal(file, replace(message, plan=json.dumps(plan)))
    assert told.endswith("more than its owner approved: column outline")


def test_the_plan_s_columns_bind_a_site_whose_file_lists_none():
    TABLE.to_csv("sample.csv", index=False)
    sample = ["--data", "sample.csv", "--client-column", "site", "--label", "diagnosis"]
    deploy("init", *sample, *QUICK, "--no-secure", "--out", "d")
    files = sorted(Path("d/sites").glob("*.toml"))
    for file, name in zip(files, NAMES, strict=True):
        own = TABLE[TABLE["site"] == name].drop(columns="site")
        own.assign(salary=np.arange(len(own)) % 7).to_csv(read_site(file).data, index=False)
        edit(file, columns=None)
        deploy("pin", file, "d/roster.json", "--no-secure")
    link = DirectLink(files)
    serve(link)
    assert not any(b"salary" in response for *_, response in link.recorded)


def test_changed_options_make_a_new_plan_and_an_approval_can_be_withdrawn_during_a_run():
    files = consortium("fedavg")
    link = DirectLink(files)
    link.faults["north"] = lambda subject, work: (
        (subject["round"] == 2 and edit(files[1], plan=None)) or work()
    )
    with pytest.raises(FedtailError):
        serve(link)
    assert "south, because it has approved no plan" in logged()
    assert (
        max(row["round"] for row in rows("d/sites/south/sent.csv") if row["item"] != "error") == "1"
    )

    CONFIG.write_text(CONFIG.read_text().replace("seed = 0", "seed = 1"))
    with pytest.raises(FedtailError, match="north cannot take part: it has approved another plan"):
        serve(DirectLink(files), "other")


def test_an_old_file_keeps_to_its_list_until_its_owner_approves_a_plan():
    files = consortium("calibrate", *QUICK)
    as_old_file(files[0], "class counts")
    with pytest.raises(FedtailError, match=r"north .* its owner approved: calibrate: counts"):
        serve(DirectLink(files))
    deploy("pin", files[0], "d/roster.json")
    assert read_site(files[0]).allow is None
    assert serve(DirectLink(files))["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize("folds", [[], ["--folds", "2"]])
def test_each_site_gets_the_model_and_a_report_of_its_own_scores(folds):
    files = consortium("fedavg", "--secure", *QUICK, *folds)
    link = DirectLink(files)
    serve(link)
    for name in NAMES:
        model = results_at(name) / "model.safetensors"
        assert model.read_bytes() == Path("out/model.safetensors").read_bytes()
    tested = pd.concat(map(pd.read_csv, Path("d/sites/south").glob("*/predictions.csv")))
    is_rare, report = tested["label"] == "rare", words(results_at("south") / "report.html")
    assert f"south has {len(tested)} samples" in report
    assert (
        f"it finds {(tested['prediction'][is_rare] == 'rare').sum()} of {is_rare.sum()}" in report
    )
    assert f">{is_rare.sum() / tested['p_rare'].sum():.2f} [" in report
    # Risks within 1% of each other may share a bin of the histograms, and then count as tied.
    ratios = np.divide.outer(*(tested["p_rare"][side].to_numpy() for side in (is_rare, ~is_rare)))
    area, may_tie = roc_auc_score(is_rare, tested["p_rare"]), (abs(ratios - 1) < 0.01).mean()
    shown = np.array(re.findall(r">(0\.\d{3}) \[", report), float)
    assert abs(shown - area).min() <= may_tie / 2 + 5e-4
    closing = wire.decode(wire.Response, link.recorded[-1][2])
    assert closing.subject.request == "close"
    assert (closing.replies[0].tensors(), closing.replies[0].names) == ([], {})

    # Both ends log who asked for what, and the officer's page adds that up.
    asked, answered = rows("out/requests.csv"), rows("d/sites/south/requests.csv")
    assert {(row["operator"], row["plan"]) for row in asked + answered} == {
        (records.account(), read_site(files[0]).plan)
    }
    left = sum(len(response) for name, _, response in link.recorded[:-3] if name == "south")
    page = words(results_at("south") / "data_protection.html")
    assert "Nothing left that the plan does not list" in page
    assert f"In all, {left / 1e6:.1f} MB left south" in page or f"{left / 1e3:.1f} kB left" in page
    assert "never sent: " in page
    assert "trained model" in words("out/data_protection.html").split("never sent")[0]


def test_the_interval_of_observed_cases_is_the_exact_one():
    assert poisson_interval(0) == pytest.approx((0, -np.log(0.025)))
    assert poisson_interval(7) == pytest.approx((chi2.ppf(0.025, 14) / 2, chi2.ppf(0.975, 16) / 2))


def test_a_site_gets_no_other_site_s_personal_model():
    serve(DirectLink(consortium("fedper", "--rounds", "1")))
    own, _ = model_file.load(results_at("south"))
    assert (own.clients, len(own.class_mix), len(own.client_mixes)) == (("south",), 1, 1)
    at_site, at_server = (fedtail.load(p, client="south") for p in (results_at("south"), "out"))
    np.testing.assert_array_equal(at_site.predict_proba(TABLE), at_server.predict_proba(TABLE))


@pytest.mark.slow
def test_status_and_revoke_name_the_runs_that_hold_a_site_s_data(reports):
    files = consortium("fedavg", "--secure", *QUICK)
    assert "north admitted no not known until it connects" in deploy("status", "--folder", "d")
    link, options, seen = DirectLink(files), App.read(Path("d")).options, []
    link.faults["north"] = lambda subject, work: (
        (subject["request"] == "close" and seen.append(deploy("status", "--folder", "d"))) or work()
    )
    for folder in map(Path, ("first", "second")):
        remember_run(Path("d"), folder, options.sites)
        run_server(CONFIG, options, link, folder)
    assert "north admitted yes this plan" in seen[-1]
    assert "The server is running" in seen[-1]
    assert f"first finished on {records.today()} north, south, zürich" in seen[-1]

    run_server(CONFIG, options, link, Path("first"))
    assert f"the run that ended in first on {records.today()}" in logged("first")

    shutil.rmtree("second")
    said = deploy("revoke", "south", "--folder", "d")
    assert f"- {Path('first').resolve()} - {Path('second').resolve()} (moved" in said
    card = Path("first/model_card.md").read_text(encoding="utf-8")
    assert f"south was revoked on {records.today()}, and this model holds its data" in card
    assert command("report", "first")[0] == 0
    assert Path("first/model_card.md").read_text(encoding="utf-8") == card
    assert "north, south (revoked), zürich" in deploy("status", "--folder", "d")

    deploy("add", "west", "--folder", "d")
    deploy("key", "d/sites/west.toml")
    deploy("admit", "d/sites/west.pub", "--folder", "d")
    warning = " ".join(command("deploy", "pin", files[0], "d/roster.json")[2].split())
    assert "south, west joined or left. Totals with and without a site reveal" in warning


def test_any_text_stays_text_in_a_site_s_file_its_plan_and_its_page():
    name, label = 'a "b" <i>', "x\\ny = 1 <script>"
    deploy("init", "--site", name, "--label", label, "--no-secure", "--out", "d")
    (file,) = Path("d/sites").glob("*.toml")
    deploy("pin", file, "d/roster.json", "--no-secure")
    assert (read_site(file).name, read_site(file).label) == (name, label)
    page = words(Path(read_site(file).out, "data_protection.html"))
    assert ("&lt;script&gt;" in page, "<script>" in page, "<i>" in page) == (True, False, False)
