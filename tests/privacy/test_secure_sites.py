"""`--secure` at real sites: what the server receives and stores, and what sites refuse."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import chisquare
from sites import (
    NAMES,
    TABLE,
    DirectLink,
    consortium,
    deploy,
    edit,
    logged,
    opened,
    planned,
    serve,
    withhold,
)
from support import PATIENTS, command, rows, run, weights

from fedtail import codec
from fedtail.config.deployment_options import read_site
from fedtail.deployment import wire
from fedtail.deployment.at_site.responder import Responder
from fedtail.errors import FedtailError, RunStoppedError
from fedtail.evaluation.predictions import SentModel
from fedtail.evaluation.score import Score
from fedtail.privacy.sessions import Offer, Session
from fedtail.rounds.statistics import ROUND_STATISTICS
from fedtail.sums.masks import WORDS
from fedtail.sums.statistic import Reply

pytestmark = pytest.mark.usefixtures("patient_clock")

DIRECT = "direct(features=16, forest=false)"
#: All that a site may tell in the clear, as the privacy page lists it: names, and single numbers.
CLEAR_NAMES = {"consents", "session key"}
CLEAR_NUMBERS = {"sample count", "crepa: score", "influence: score"}


def secure_run(method="fedavg", *flags, **link_options):
    files = consortium(method, "--secure", "--rounds", "2", *flags)
    link = DirectLink(files, **link_options)
    return files, link, serve(link)


def masked_words(link):
    """Return every masked vector, once all other bytes of each response are accounted for."""
    vectors = []
    for name, message, content in link.recorded:
        response = wire.decode(wire.Response, content)
        rebuilt = []
        for reply in response.replies:
            names = {path: count for path, count in reply.names.items() if path[0] in CLEAR_NAMES}
            numbers = {
                key: one.view(()) for key, one in reply.shown.items() if key in CLEAR_NUMBERS
            }
            rebuilt.append(Reply(name, shown=numbers, names=names))
            if reply.summed:
                vectors.append(reply.summed[WORDS])
                rebuilt[-1].summed = {WORDS: vectors[-1]}
        subject = wire.decode(wire.Message, message).subject
        assert wire.encode(wire.Response(name, subject, rebuilt)) == content
    return vectors


def looks_uniform(vectors):
    """Whether each byte of a word is uniform over all vectors, and each vector's bits even."""
    words = torch.cat(vectors).numpy().view(np.uint8).reshape(-1, 8)
    by_byte = [chisquare(np.bincount(column, minlength=256)).pvalue for column in words.T]
    bits = [np.unpackbits(vector.numpy().view(np.uint8)) for vector in vectors]
    return min(by_byte) > 1e-8 and all(abs(b.mean() - 0.5) < 3.5 / len(b) ** 0.5 for b in bits)


@pytest.mark.parametrize("method", ["fedtail", "crepa+influence", DIRECT])
def test_all_that_the_server_receives_is_masked_or_on_the_clear_list(method):
    files, link, summary = secure_run(method, "--subgroup", "marker", warm=method != "fedtail")
    assert looks_uniform(masked_words(link))
    simulated = run(data=TABLE, method=method, rounds=2, secure=True, subgroup="marker", **PATIENTS)
    torch.testing.assert_close(weights("out"), weights(simulated.path), rtol=0, atol=1e-6)
    assert summary["partition"] == simulated.summary["partition"]
    assert summary["subgroups"] == simulated.summary["subgroups"]
    site = Path(read_site(files[0]).out)
    assert not (site / "session").exists()
    assert "masked" in {row["content"].split()[-1] for row in rows(site / "sent.csv")}


@pytest.mark.slow
def test_crepa_has_the_plain_weights_where_the_largest_site_is_not_the_first_by_name():
    table = TABLE.assign(site=np.resize([*NAMES, "zürich", "zürich", "south"], len(TABLE)))
    table = table.drop(columns="patient_id")
    serve(DirectLink(consortium("crepa", "--secure", table=table)))
    plain = run(data=table, method="crepa", **PATIENTS)
    torch.testing.assert_close(weights("out"), weights(plain.path), rtol=0, atol=1e-7)


def test_the_control_with_no_masks_does_not_look_uniform(monkeypatch):
    monkeypatch.setattr(Session, "mask", lambda *_: None)
    assert not looks_uniform(masked_words(secure_run()[1]))


def stored(folder):
    """Every file of a run, less its times, its sizes on the wire and the run's random name."""
    found = {}
    for path in Path(folder).rglob("*"):
        if path.suffix == ".safetensors":
            found[path.name] = codec.safetensors.torch.load(path.read_bytes())
            found[path.name].pop("tree", None)
        elif path.suffix == ".json":
            tree = json.loads(path.read_bytes(), parse_float=lambda text: round(float(text), 4))
            found[path.name] = {key: tree[key] for key in tree.keys() - {"seconds", "run"}}
        elif path.suffix == ".csv":
            found[path.name] = (
                pd.read_csv(path).filter(regex="^(?!seconds|bytes|time|run$)").to_csv()
            )
        elif path.suffix == ".npz":
            found[path.name] = {key: array.tolist() for key, array in np.load(path).items()}
        elif path.suffix == ".log":
            found[path.name] = [line[25:] for line in path.read_text("utf-8").splitlines()]
        elif path.is_file():
            found[path.name] = path.read_bytes()
    return found


@pytest.mark.slow
def test_what_the_server_stores_does_not_show_which_site_has_which_rows():
    files = consortium(DIRECT, "--secure")
    table = TABLE.drop(columns=["site", "patient_id"])
    folders = []
    for seed in range(2):
        dealt = {"data": table[:180], "test_data": table[180:]}
        for index, file in enumerate(files):
            paths = {side: f"{Path.cwd()}/{side}-{seed}-{index}.csv" for side in dealt}
            for side, path in paths.items():
                dealt[side].sample(frac=1, random_state=seed)[index::3].to_csv(path, index=False)
            withhold(file, "column summaries", "input importance", "pairs within sites")
            edit(file, **paths)
        serve(DirectLink(files))
        folders.append(stored("out"))
        shutil.rmtree("out")
    for name in ("model.safetensors", "state.safetensors"):
        torch.testing.assert_close(*(folder.pop(name) for folder in folders), rtol=0, atol=1e-4)
    # Rounding may move a score into the next bin.
    cells = (folder["score_histograms.npz"].pop("scores_cells") for folder in folders)
    np.testing.assert_allclose(*cells, rtol=0, atol=1)
    for folder in folders:
        # It is a hash of the scaling's last digits.
        del folder["summary.json"]["data"]["fingerprint"]
    assert folders[0] == folders[1]


class Stopped:
    """A run that stopped in round two, with its sites' sessions still open."""

    def __init__(self):
        self.files = consortium("fedavg", "--secure")
        link = DirectLink(self.files)
        link.faults["south"] = lambda subject, work: (
            "dead" if (subject["round"], subject["request"]) == (2, "upload") else work()
        )
        with pytest.raises(RunStoppedError, match=r"needs every site\. Missing: south"):
            serve(link, min_sites=1)
        self.link = link
        self.exchanges = [pair for name, *pair in link.recorded if name == "north"]
        self.message = wire.decode(wire.Message, self.exchanges[-1][0])
        (self.upload,) = opened(self.exchanges[-1][0], ROUND_STATISTICS)

    def send(self, request):
        message = wire.encode(wire.Message.of(self.message.subject, [wire.encoded(request)]))
        return Responder().handle(read_site(self.files[0]), message)

    def refusal(self, request):
        return wire.decode(wire.Response, self.send(request)).error


@pytest.mark.slow
def test_a_site_gives_no_second_view_of_its_model():
    stopped = Stopped()
    upload = stopped.upload
    assert stopped.send(upload) == stopped.exchanges[-1][1]
    later = replace(upload, counter=upload.counter + 1)
    north, south, zurich = upload.offers
    messages = {content: wire.decode(wire.Message, content) for content, _ in stopped.exchanges}
    first_upload = next(
        opened(content, ROUND_STATISTICS)[0]
        for content, message in messages.items()
        if message.subject.request == "upload"
    )
    of_set_up = next(
        fields for one in messages.values() for _, fields in one.requests if "offers" in fields
    )
    earlier_offers = [Offer(**offer) for offer in of_set_up["offers"]]
    equal = dict.fromkeys(NAMES, 1 / 3)
    (inner,), (slot, *slots) = upload.inner, upload.slots
    finer = {key: replace(sent, fraction_bits=61) for key, sent in inner.summed.items()}
    finer_slots = [replace(each, bits=61) for each in upload.slots]
    model = SentModel({}, personal={"head.bias": torch.zeros(3, 3)})
    one_each = Score(model, 3, False, ())
    cases = [
        (first_upload, "a replay"),
        (replace(upload, weights=equal), "reuses the masks"),
        (replace(later, offers=[north, replace(south, key=zurich.key), zurich]), "not signed"),
        (replace(later, offers=earlier_offers), "not signed"),
        (replace(later, offers=[north, zurich]), "every site of its roster"),
        (replace(later, weights={"north": 0.5, "zürich": 0.5}), "every site of its roster"),
        (replace(later, weights=equal | {"south": 0.0}), "3 sites with a weight"),
        (replace(later, weights=equal | {"north": 1e12}), "weights from 0 to 1"),
        (replace(later, weights=equal | {"south": -1 / 3}), "weights from 0 to 1"),
        (replace(later, weights=dict.fromkeys(NAMES, 1e-300) | {"north": 1.0}), "1% of the"),
        (replace(later, weights=equal | {"south": 0.003}), "1% of the"),
        (replace(later, weights=equal), "has uploaded this round's model"),
        (replace(later, weights=None), "has uploaded this round's model"),
        (replace(later, slots=[replace(slot, bits=61), *slots]), "layout of its statistics"),
        (replace(later, inner=[replace(inner, summed=finer)], slots=finer_slots), "has uploaded"),
        (replace(later, inner=[one_each], slots=[], weights=None), "every site alike"),
        (
            replace(later, inner=[replace(one_each, model=SentModel({}))], slots=[]),
            "weighs nothing",
        ),
        (upload.inner[0], "masks all"),
    ]
    for request, reason in cases:
        assert reason in stopped.refusal(request)
    key = Path(read_site(stopped.files[0]).out, "session/key.safetensors")
    assert key.stat().st_mode & 0o777 == 0o600

    serve(DirectLink(stopped.files))
    simulated = run(data=TABLE, secure=True, **PATIENTS)
    torch.testing.assert_close(weights("out"), weights(simulated.path), rtol=0, atol=1e-6)


@pytest.mark.slow
def test_a_site_insists_on_masks_and_on_the_roster_that_it_has_pinned():
    files = consortium("fedavg", "--secure")
    Path(read_site(files[1]).identity).unlink()
    deploy("key", files[1])
    assert "roster.json" in deploy("admit", files[1].with_suffix(".pub"), "--folder", "d")
    with pytest.raises(FedtailError, match="north cannot take part: it has approved another"):
        serve(DirectLink(files))
    digests = {deploy("pin", file, "d/roster.json").split("Its hash is ")[1][:64] for file in files}
    assert digests == {read_site(files[0]).plan}
    assert serve(DirectLink(files))["status"] == "finished"

    config = Path("d/app/fedtail_app/config.toml")
    config.write_text(config.read_text().replace('secure = "true"', ""))
    edit(files[0], plan=None, allow=planned())
    with pytest.raises(FedtailError, match="north cannot take part: its file insists on masks"):
        serve(DirectLink(files), out="plain")


def test_two_sites_and_a_roster_without_the_site_s_key_are_refused():
    two = ["--site", "a", "--site", "b", "--address", "localhost:1"]
    code, _, errors = command("deploy", "init", "--secure", *two)
    assert (code, "from 3 to 200 sites" in errors) == (2, True)
    files = consortium("fedavg", "--secure")
    roster = json.loads(Path("d/roster.json").read_bytes())
    forged = roster["keys"] | {"north": roster["keys"]["south"]}
    Path("forged.json").write_text(json.dumps(roster | {"keys": forged}))
    assert "does not have this site's key" in command("deploy", "pin", files[0], "forged.json")[2]
    deploy("revoke", "south", "--folder", "d")
    assert "from 3 to 200 sites" in command("deploy", "server", "--folder", "d")[2]


@pytest.mark.slow
def test_category_names_need_consent_and_scores_from_one_site_are_warned_of():
    files = consortium("fedavg", "--secure", "--rounds", "1")
    withhold(files[0], "category names")
    with pytest.raises(FedtailError, match="has not approved category names"):
        serve(DirectLink(files))
    for file in files[:2]:
        edit(file, allow=None, hold_out=False)
    assert "fewer than 3 sites hold test samples" in str(
        serve(DirectLink(files))["data"]["notices"]
    )


def test_a_site_in_other_units_warns_itself_and_the_server_learns_how_many_did():
    table = TABLE.copy()
    table.loc[table["site"] == "south", "lung volume"] /= 1000
    files = consortium("fedavg", "--secure", "--rounds", "1", table=table)
    notices = serve(DirectLink(files))["data"]["notices"]
    warned = ["far from the means" in logged(read_site(file).out) for file in files]
    assert warned[1]
    (notice,) = (text for text in notices if "far from the means" in text)
    assert f"at {sum(warned)} of the 3 sites" in notice
    assert "south" not in notice
    simulated = run(data=table, rounds=1, secure=True, **PATIENTS)
    assert notice in simulated.summary["data"]["notices"]
