"""What a default deployment shows of a site, and what a site does with an altered server."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sites import NAMES, TABLE, DirectLink, consortium, edit, serve
from support import command

import fedtail
from fedtail.agreement.counts import ClassCounts
from fedtail.config.deployment_options import read_site
from fedtail.deployment import remote, server, wire
from fedtail.deployment.at_site.responder import Responder
from fedtail.deployment.at_site.uploads import check_floor
from fedtail.deployment.plan import Plan
from fedtail.errors import FedtailError
from fedtail.sums.masks import WORDS

pytestmark = pytest.mark.usefixtures("patient_clock")

QUICK = ["--secure", "--rounds", "1", "--model", "linear"]


def test_a_default_deployment_shows_no_site_s_sums_no_name_and_no_class_of_one():
    table = TABLE.assign(patient_name="Mrs " + TABLE["patient_id"], remark="")
    north = np.flatnonzero(table["site"] == "north")
    table.loc[north[:4], "remark"] = [f"lives at {number} Mill Lane" for number in range(4)]
    table.loc[north[4], "diagnosis"] = "kuru"
    files = consortium("direct(features=16, forest=false)", "--secure", table=table)
    edit(files[1], min_count=2)
    link = DirectLink(files)
    summary = serve(link)

    for _, message, response in link.recorded:
        assert not any(text in message + response for text in (b"Mrs ", b"Mill Lane"))
        for reply in wire.decode(wire.Response, response).replies:
            assert reply.summed.keys() <= {WORDS}
            assert reply.shown.keys() <= {"sample count"}
    for path in filter(Path.is_file, Path("out").rglob("*")):
        assert not any(text in path.read_bytes() for text in (b"Mrs ", b"Mill Lane")), path
    assert list(fedtail.load("out").classes) == ["asthma", "healthy", "rare"]
    assert "would describe them: kuru" in " ".join(summary["data"]["notices"])


def test_a_masked_total_cannot_leave_sites_out(monkeypatch):
    def of_north_alone(*classes, except_at):
        return ClassCounts(*classes, except_at=NAMES[1:])

    files = consortium("fedavg", *QUICK)
    monkeypatch.setattr("fedtail.agreement.description.ClassCounts", of_north_alone)
    with pytest.raises(FedtailError, match=r"north cannot take part: .* of every site alike"):
        serve(DirectLink(files))


def test_sites_that_are_told_different_forms_give_no_total(monkeypatch):
    once = remote.Exchanges.once

    def with_other_columns(exchanges, messages, *arguments):
        form = messages["north"].form
        if form is not None:
            turned = replace(form, columns=form.columns[::-1])
            messages = {**messages, "north": replace(messages["north"], form=turned)}
        return once(exchanges, messages, *arguments)

    files = consortium("fedavg", *QUICK)
    monkeypatch.setattr(remote.Exchanges, "once", with_other_columns)
    with pytest.raises(FedtailError, match="is not signed by that site for this run"):
        serve(DirectLink(files))


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [({"south": 1}, "true number of training samples"), ({"west": 9}, "not those of the plan")],
)
def test_a_masked_run_cannot_misstate_its_sites_or_their_sizes(sizes, reason, monkeypatch):
    job_terms = server._job_terms

    def misstated(*arguments):
        terms = job_terms(*arguments)
        return terms.model_copy(update={"sizes": terms.sizes | sizes})

    files = consortium("fedavg", *QUICK)
    monkeypatch.setattr(server, "_job_terms", misstated)
    with pytest.raises(FedtailError, match=reason):
        serve(DirectLink(files))


def test_weights_by_size_pass_the_floor_however_unequal_the_sites():
    sizes = {"a": 10_000, "b": 10, "c": 10}
    check_floor({name: size / 10_020 for name, size in sizes.items()}, sizes)
    with pytest.raises(FedtailError, match="needs 3 sites"):
        check_floor({"a": 0.999, "b": 0.0006, "c": 0.0004}, sizes)


def test_a_correction_for_one_site_is_refused_under_masks_at_both_ends():
    mend = "diagnosis@north:rare=north rare"
    sites = [word for name in NAMES for word in ("--site", name)]
    flags = ["--address", "localhost:1", "--set", f"data.map={mend}", "--out", "e"]
    code, _, errors = command("deploy", "init", *sites, *flags)
    assert (code, "in that site's own file" in " ".join(errors.split())) == (2, True)

    files = consortium("fedavg", *QUICK)
    plan = json.loads(Path("d/roster.json").read_bytes())
    for config in plan["configs"]:
        config["data"]["map"] = [mend]
    Path("altered.json").write_text(json.dumps(plan))
    errors = command("deploy", "pin", files[0], "altered.json")[2]
    assert "cannot be for north alone" in " ".join(errors.split())

    edit(files[0], plan=Plan.read(Path("altered.json")).digest)
    terms = json.dumps({"run": "0" * 8, "config": plan["configs"][-1]})
    subject = wire.Subject("0" * 8, 0, "greet")
    message = wire.Message(subject, [], terms=terms, plan=json.dumps(plan), is_set_up=True)
    response = Responder().handle(read_site(files[0]), wire.encode(message))
    assert "cannot be for north alone" in wire.decode(wire.Response, response).error


@pytest.mark.slow
def test_the_end_of_a_run_imports_nothing_and_writes_only_in_the_site_s_folder(monkeypatch):
    files = consortium("fedavg", *QUICK)
    link = DirectLink(files)
    serve(link)
    closing = wire.decode(wire.Message, [c for name, c, _ in link.recorded if name == "north"][-1])
    ((name, fields),) = closing.requests
    Path("planted.py").write_text("network = None")
    monkeypatch.syspath_prepend(Path.cwd())
    site = read_site(files[0])

    def outside():
        paths = (path for path in Path.cwd().rglob("*") if not path.is_relative_to(site.out))
        return {path: path.stat().st_mtime_ns for path in paths}

    def planted(tree, text):
        if isinstance(tree, dict):
            return {key: planted(value, text) for key, value in tree.items()}
        return [planted(one, text) for one in tree] if isinstance(tree, list) else text

    before, metadata = outside(), json.loads(fields["metadata"])
    changes = [{"folds": ["../../out"]}]
    for text in ("planted:network", "../../../planted"):
        changes += [
            {"metadata": json.dumps(metadata | {key: planted(value, text)})}
            for key, value in metadata.items()
        ]
    for change in changes:
        message = replace(closing, requests=[(name, fields | change)])
        Responder().handle(site, wire.encode(message))
    assert "planted" not in sys.modules
    assert outside() == before
