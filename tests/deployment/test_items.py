"""What a site is asked to approve, what it sends and what the card lists are one list."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from formats import write_images
from sites import (
    NAMES,
    TABLE,
    DirectLink,
    approve,
    as_old_file,
    consortium,
    deploy,
    edit,
    logged,
    serve,
)
from support import rows, summary, weights

from fedtail.analysis.run_facts import FinishedRun
from fedtail.config.deployment_options import read_site
from fedtail.deployment import wire
from fedtail.deployment.plan import Plan
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.report.model_card import model_card
from fedtail.sums import journal

pytestmark = pytest.mark.usefixtures("patient_clock")

DIRECT = "direct(features=16)"
ROWS = TABLE.drop(columns="patient_id")
LABELS = ROWS.drop(columns="diagnosis").assign(
    has_asthma=(TABLE["diagnosis"] == "asthma") * 1, has_rare=(TABLE["diagnosis"] == "rare") * 1
)


def from_table(table, label, *flags):
    table.to_csv("all.csv", index=False)
    data = ["--data", "all.csv", "--label", label, "--client-column", "site"]
    deploy("init", *data, *flags, "--address", "localhost:1", "--out", "d")
    files = approve()
    for site in map(read_site, files):
        table[table["site"] == site.name].drop(columns="site").to_csv(site.data, index=False)
    return files


def from_images(*flags):
    folders = [
        write_images(f"all/{name}", {"a": 9, "b": 9}, at, 8) for at, name in enumerate(NAMES)
    ]
    deploy("init", "--data", "all", *flags, "--no-secure", "--out", "d")
    files = approve()
    for file, folder in zip(files, folders, strict=True):
        edit(file, data=str(Path(folder).resolve()))
    return files


def on_the_card():
    card = model_card(FinishedRun(Path("out"), summary("out")))
    lines = card.split("## Disclosures")[1].split("##")[0].replace("\\", "").strip().splitlines()
    return {re.match(r"- ((?:\S+: )?[^:]+): ", line)[1] for line in lines}


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: from_table(ROWS, "diagnosis", "--method", DIRECT),
        lambda: from_table(TABLE, "diagnosis", "--method", DIRECT, "--subgroup", "town"),
        lambda: from_table(LABELS, "has_*", "--method", DIRECT),
        lambda: from_images("--method", DIRECT),
        lambda: from_table(ROWS, "diagnosis", "--method", "fedtail+crepa", "--rounds", "1"),
    ],
    ids=["table", "patients", "several labels", "images", "rounds"],
)
def test_asked_sent_and_on_the_card_are_the_same(make):
    files = make()
    serve(DirectLink(files))
    # A plan from a sample also lists, apart, what repeated patients would add.
    repeats = json.loads(Path("out/deployment.json").read_bytes())["grouped"]
    items = Plan.read(Path("d/roster.json")).items
    assert {item.only_for for item in items} <= {"", "repeated patients or many rows"}
    asked = {item.name for item in items if repeats or not item.only_for}
    for site in map(read_site, files):
        sent = {row["item"] for row in rows(Path(site.out, "sent.csv"))}
        assert asked == sent == on_the_card()


def test_a_plan_for_any_data_says_which_items_are_only_for_some():
    consortium(DIRECT, "--secure")
    only_for = {item.name: item.only_for for item in Plan.read(Path("d/roster.json")).items}
    assert (only_for["class counts"], only_for["category names"]) == ("", "tables")
    assert only_for["direct: patch_moments"] == "images"
    assert "trained model" not in only_for


def test_a_file_that_states_no_new_format_allows_what_such_files_implied_and_no_more():
    files = consortium("fedavg")
    as_old_file(files[0])
    serve(DirectLink(files))
    assert {row["item"] for row in rows("d/sites/north/sent.csv")} == {
        *("name and version", "consents", "column outline", "class names", "sample count"),
        *("held-out counts", "column sums", "category names", "trained model"),
        *("outcome counts", "confusion counts"),
    }
    edit(files[0], allow=["name and version"])
    with pytest.raises(FedtailError, match=r"north .* more than its owner approved: consents"):
        serve(DirectLink(files), "again")


@pytest.mark.slow
@pytest.mark.parametrize("warm", [True, False])
def test_a_large_argument_crosses_once_and_again_only_to_a_site_that_has_lost_it(warm):
    files = consortium(DIRECT, table=ROWS)
    link = DirectLink(files, warm)
    serve(link, "whole")
    messages = [
        wire.decode(wire.Message, sent) for name, sent, _ in link.recorded if name == "north"
    ]
    names = [wire.argument_name(tensor) for message in messages for tensor in message.arguments]
    assert len(names) == len(set(names)) > 10
    assert not list(Path("d/sites/north").glob("*/arguments"))
    if warm:
        return

    def forgetful(subject, work):
        if len(link.asked) % 4 == 0:
            for folder in Path("d/sites/south").glob("*/arguments"):
                shutil.rmtree(folder)
        return work()

    link = DirectLink(files, warm)
    link.faults["south"] = forgetful
    serve(link)
    assert "south, because it no longer has an argument" in logged()
    torch.testing.assert_close(weights("out"), weights("whole"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_deployed_fit_resumes_without_asking_again_for_sums_that_it_has(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_SECONDS", -np.inf)
    files = consortium(DIRECT, table=ROWS)
    whole = DirectLink(files)
    serve(whole, "whole")
    stopped = DirectLink(files)
    stopped.faults["south"] = lambda _, work: "dead" if len(stopped.asked) > 3 * 13 else work()
    with pytest.raises(RunStoppedError):
        serve(stopped)
    assert "Finished exchange 8." in logged()
    resumed = DirectLink(files)
    serve(resumed)
    assert len(resumed.asked) == len(whole.asked) - 3 * 13
    torch.testing.assert_close(weights("out"), weights("whole"), rtol=0, atol=0)
    assert summary("out")["sent"] == summary("whole")["sent"]
