"""What a site's file demands, and what `deploy check` tells its owner."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sites import NAMES, TABLE, DirectLink, consortium, edit, logged, serve
from support import PATIENTS, command, rows, run, weights

from fedtail import FedtailError
from fedtail.agreement.columns import Categories
from fedtail.config.deployment_options import read_site
from fedtail.data.dataset import TEST, TRAIN, UNUSED, Column, Dataset, Form
from fedtail.data.split.assignment import Split
from fedtail.deployment import wire
from fedtail.deployment.at_site import site_data
from fedtail.deployment.at_site.minimum_count import (
    with_few_kept_for_training,
    without_small_counts,
)
from fedtail.deployment.at_site.responder import Responder
from fedtail.direct.items import FOLD_COUNTS
from fedtail.sums.policy import Disclosure, Policy
from fedtail.sums.statistic import Reply

pytestmark = pytest.mark.usefixtures("patient_clock")

INPUTS = ["lung volume", "marker", "smoker", "town", "visit"]


class Recording(DirectLink):
    """Keeps every byte that reaches the server."""

    received = b""

    def receive(self, tickets):
        replies = super().receive(tickets)
        self.received += b"".join(replies.values())
        return replies


def test_a_site_refuses_another_label():
    files = consortium("fedavg")
    assert read_site(files[0]).label == "diagnosis"
    edit(files[0], label="smoker")
    with pytest.raises(FedtailError, match=r"north .* label 'smoker', and the run 'diagnosis'"):
        serve(DirectLink(files))
    assert {row["item"] for row in rows("d/sites/north/sent.csv")} == {"name and version", "error"}


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--ignore", "patient_id"]])
def test_an_unlisted_column_is_not_even_named(flags):
    files = consortium("fedtail", *flags, table=TABLE.assign(salary=np.arange(len(TABLE)) % 17))
    for file in files:
        edit(file, columns=[name.upper() for name in INPUTS])
    link = Recording(files)
    serve(link)
    assert b"marker" in link.received
    assert b"salary" not in link.received
    expected = run(data=TABLE, method="fedtail", runtime="general", **PATIENTS)
    torch.testing.assert_close(weights("out"), weights(expected.path), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "changes", "reason"),
    [
        ([], {"columns": [*INPUTS, "age"]}, "its table lacks age"),
        ([], {"columns": INPUTS[1:]}, "'lung volume' is missing at north"),
        (["--subgroup", "patient_id"], {"columns": INPUTS}, "list does not have patient_id"),
        (["--group-column", "patient_id"], {"columns": INPUTS}, "does not have patient_id"),
        (["--set", "data.rescale=marker=2"], {"columns": ["town"]}, "does not have marker"),
        (["--set", "data.rename=visit=day"], {"rename": []}, "does not have visit=day"),
        ([], {"columns": INPUTS, "label": None}, "list does not have diagnosis"),
        (["--folds", "2"], {"min_count": 3}, "--folds can describe fewer"),
        (["--subgroup", "town"], {"min_count": 3}, "--subgroup can describe fewer"),
        ([], {"min_count": 1000}, "none of its classes reaches"),
    ],
)
def test_what_the_file_rules_out_is_refused(flags, changes, reason):
    files = consortium("fedavg", *flags)
    edit(files[0], **changes)
    with pytest.raises(FedtailError, match=reason):
        serve(DirectLink(files))


def test_a_run_s_renames_are_agreed_to_in_the_file_and_done_once():
    files = consortium("fedavg", "--set", "data.rename=visit=day")
    assert read_site(files[0]).rename == ("visit=day",)
    assert "Dates (1): day." in serve(DirectLink(files))["data"]["description"]


def test_a_site_that_narrows_its_columns_during_a_run_stops_answering():
    files = consortium("fedavg")
    link = DirectLink(files)
    link.faults["north"] = lambda subject, work: (
        (subject["round"] == 2 and edit(files[1], columns=INPUTS[1:])) or work()
    )
    with pytest.raises(FedtailError, match="south cannot go on: its `columns` list"):
        serve(link)
    assert "Round 2, train: left out south, because its `columns` list does not" in logged()


def test_set_up_cannot_be_asked_for_again_under_the_terms_of_training():
    files = consortium("fedavg")
    serve(DirectLink(files))
    (folder,) = Path("d/sites/north").glob("*/plan.json")
    subject = wire.Subject(folder.parent.name, 1, "train")
    form = Form("table", (1,), [Column("patient_id", (), "category")], pixels=False)
    message = wire.Message.of(subject, [wire.encoded(Categories(counts_rows=False))], form=form)
    response = wire.decode(
        wire.Response, Responder().handle(read_site(files[0]), wire.encode(message))
    )
    assert (response.replies, response.error) == ([], "it does not know this request")


def test_small_classes_and_categories_by_hand():
    labels = np.array([0, 0, 0, 1, 2, 2, 0, 0, 2, 1])
    sides = np.array([TRAIN] * 6 + [TEST] * 4)
    towns = np.array([[0], [0], [1], [2], [2], [0], [1], [0], [0], [0]], float)
    column = Column("town", ["bern", "biel", "thun"], "category")
    dataset = Dataset("table", towns, labels, ["a", "b", "c"], sides, columns=[column])

    found = without_small_counts(dataset, 2)
    assert found.classes == ["a", "c"]
    assert np.flatnonzero(found.sides == UNUSED).tolist() == [3, 8, 9]
    assert found.labels[found.sides != UNUSED].tolist() == [0, 0, 0, 1, 1, 0, 0]
    # Thun had two rows, but one of them went with its class.
    assert found.columns[0].categories == ["", "bern"]
    assert found.inputs[:, 0].tolist() == [1, 1, 0, 0, 0, 1, 0, 1, 1, 1]

    one_patient_has_c = np.array([1, 2, 3, 4, 5, 5, 6, 7, 8, 9], np.uint64)
    grouped = Dataset(
        "table", towns, labels, "abc", sides, columns=[column], groups=one_patient_has_c
    )
    assert without_small_counts(grouped, 2).classes == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedtail", "direct(features=32)"])
def test_nothing_below_the_minimum_count_reaches_the_server(method):
    north = np.flatnonzero(TABLE["site"] == "north")
    table = TABLE.copy()
    table.loc[north[:3], "diagnosis"] = "kuru"
    table.loc[north[3:6], "town"] = "zermatt"
    files = consortium(method, table=table)
    without_minimum = Recording(files)
    serve(without_minimum, "open")
    assert b"kuru" in without_minimum.received
    assert b"zermatt" not in without_minimum.received

    edit(files[0], min_count=5, out="guarded")
    link = Recording(files)
    described = serve(link)
    assert b"kuru" not in link.received
    assert b"zermatt" not in link.received
    notices = " ".join(described["data"]["notices"])
    assert "north leaves out classes and categories of under 5 samples" in notices
    assert "does not allow: column histograms, column summaries, " in notices
    sent = {row["item"] for row in rows("d/sites/guarded/sent.csv")}
    assert sent.isdisjoint({"column histograms", "score histograms", "direct: split_counts"})
    (split,) = Path("d/sites/guarded").glob("*/split.csv")
    assert pd.read_csv(split).groupby(["side", "label"]).size().min() >= 5


def test_samples_that_are_too_few_to_hold_out_go_to_training_with_their_groups():
    labels = np.array([0] * 6 + [1] * 3 + [2] * 3 + [3])
    sides = np.array([TRAIN] * 4 + [TEST] * 2 + [TRAIN, TRAIN, TEST, TRAIN, TEST, TEST, TEST])

    def tested(groups):
        dataset = Dataset("table", np.zeros((13, 1)), labels, "abcd", groups=groups)
        split = Split(dataset, ["north"], np.zeros(13, int), sides, "natural")
        return np.flatnonzero(with_few_kept_for_training(split, 2).sides == TEST).tolist()

    # b has too few to test on, and c too few to train on. The one d is left out later.
    assert tested(None) == [4, 5, 12]
    # The patient who has b takes a row of a along, which leaves too few of a.
    assert tested(np.array([1, 2, 3, 4, 5, 6, 7, 8, 6, 9, 10, 11, 12], np.uint64)) == [12]


@pytest.mark.parametrize("flags", [["--secure"], ["--group-column", "patient_id"]])
def test_a_rare_outcome_keeps_its_cases_under_a_minimum_count(flags):
    table = TABLE.assign(diagnosis=np.where(TABLE["diagnosis"] == "rare", "rare", "other"))
    files = consortium("direct(features=32)", *flags, table=table)
    for file in files:
        edit(file, min_count=5)
    assert serve(DirectLink(files))["status"] == "finished"
    splits = [pd.read_csv(path) for path in Path("d/sites").glob("*/*/split.csv")]
    assert sum(map(len, splits)) == len(table)
    assert all(split.groupby(["side", "label"]).size().min() >= 5 for split in splits)


def test_a_count_below_the_minimum_does_not_leave():
    policy = Policy(Disclosure(items={FOLD_COUNTS.name: FOLD_COUNTS}), min_count=5)
    policy.release(Reply("north", {FOLD_COUNTS.name: torch.tensor([0, 5])}))
    with pytest.raises(FedtailError, match="fewer samples than its `min_count`"):
        policy.release(Reply("north", {FOLD_COUNTS.name: torch.tensor([4, 5])}))


def test_a_warm_site_reads_its_data_once_for_all_rounds(monkeypatch):
    reads = []
    read = site_data.site_split
    monkeypatch.setattr(site_data, "site_split", lambda *given: reads.append(1) or read(*given))
    serve(DirectLink(consortium("fedtail")))
    # Four times during set-up, from its cache after the first; once to train; and for its report.
    assert len(reads) == 6 * len(NAMES)


def test_check_lists_what_would_leave_and_sends_nothing():
    north, *_ = consortium("fedtail", table=TABLE.assign(town=TABLE["town"].fillna("[b]x")))
    code, said, _ = command("deploy", "check", north)
    assert code == 0
    assert "\n    asthma, healthy, rare\n" in said
    assert "town: '[b]x', 'bern', 'genève'" in said
    assert 'columns = ["lung volume", "marker", "smoker", "town", "visit"]' in said
    assert not Path("d/sites/north/sent.csv").exists()

    edit(north, columns=["smoker"], min_count=5)
    said = command("deploy", "check", north)[1]
    assert ("smoker" in said, "town" in said) == (True, False)
