"""No shared file, and no message from a site, holds one patient's text or row."""

import json
import os
import stat
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from sites import NAMES, DirectLink, consortium, edit, serve
from support import command, compare, prepared, run, summary
from visits import ROLES, visits

import fedtail
from fedtail import files
from fedtail.api import rehearsal
from fedtail.config.deployment_options import read_site
from fedtail.config.layers import read_options
from fedtail.config.schema import Data
from fedtail.data import cache
from fedtail.data.read import sources
from fedtail.events import Notice, silent
from fedtail.store import model_file, sample_hashes

pytestmark = [
    pytest.mark.usefixtures("patient_clock"),
    pytest.mark.filterwarnings("ignore::fedtail.FedtailWarning"),
]
ONE_ROUND = ("--rounds", "1")


def planted(seed, each, id_header="patient_id"):
    """A table with rare text in columns of several shapes, and all of that text."""
    rng = np.random.default_rng(seed)
    table = visits(90, each, seed)
    person = table.index // each

    def column(usual, name):
        """Some usual values, and texts that one to four patients have in all of their visits."""
        cells = rng.choice(usual, 90).astype(object)
        order = rng.permutation(90)
        for count in range(1, 5):
            cells[order[4 * count : 5 * count]] = f"secret {name} of {count}"
        return cells[person]

    table["remark"] = column([""], "remark")
    table["town"] = column(["bern", "basel"], "town")
    table["job"] = pd.Categorical(column(["nurse", "clerk", ""], "job"))
    table["smokes"] = column(["never", "daily"], "habit")
    table.loc[table["smokes"] == "secret habit of 2", "smokes"] = np.resize(
        ["secret habit of 2", "Secret Habit of 2"], 2 * each
    )
    table["anschrift"] = [f"Secret Lane {number}" for number in person]
    table["email"] = [f"secret{number}@example.org" for number in person]
    table["flat"] = np.where(person == 5, "3 Secretview", "")
    table.loc[7, "level"] = 98765.4
    secrets = ["secret", "98765", *table["patient_name"], *table["patient_id"]]
    if id_header is None:
        return table.drop(columns="patient_id").rename(columns={"patient_name": "wer"}), secrets
    return table.rename(columns={"patient_id": id_header}), secrets


def found(secrets, content):
    lowered = content.lower()
    return {secret for secret in secrets if secret.lower().encode() in lowered}


def words_in(message):
    """All of a message but its tensors' numbers. What masks hide shows in the server's files."""
    return safetensors.torch.load(message)["tree"].numpy().tobytes()


def apart_from_own_ids(path):
    """A file's content. The owner's predictions may hold the patients' ids, and nothing more."""
    if path.name != "predictions.csv":
        return path.read_bytes()
    return (
        pd.read_csv(path)
        .drop(columns=["patient_id", "MRN", "who"], errors="ignore")
        .to_csv()
        .encode()
    )


def leaks(secrets, folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path): hits for path in paths if (hits := found(secrets, apart_from_own_ids(path)))}


def categories(folder, name):
    columns = model_file.load(Path(folder))[0].preprocessing.columns
    return next(list(column.categories) for column in columns if column.name == name)


def test_an_adapted_model_s_card_and_export_hold_no_rare_text(monkeypatch):
    # Tracing a graph takes seconds, and only the export's words are in question.
    monkeypatch.setattr("fedtail.serving.predictor.to_onnx", lambda *given: json.dumps(given[-1]))
    table, secrets = planted(0, 1)
    trained = run(data=table, rounds=1, **ROLES)
    adapted = fedtail.load(trained).adapt(planted(1, 1)[0], out="adapted")
    adapted.export("adapted/model.onnx")
    assert "secret town of 1" in " ".join(adapted.notices)
    assert "never saw" in Path("adapted/model_card.md").read_text()
    assert leaks(secrets, "adapted") == {}


@pytest.mark.parametrize(
    ("seed", "each", "id_header", "options"),
    [
        (0, 1, "patient_id", {}),
        (1, 3, "MRN", {"client_column": None, "ignore": "site"}),
        (2, 7, "patient_id", {"group_column": "none"}),
        (3, 7, None, {}),
        (4, 7, "patient_id", {"group_column": "site", "client_column": None}),
        (5, 6, "who", {"group_column": "who", "secure": True}),
        (6, 12, "patient_id", {"epsilon": 1, "method": "direct", "subgroup": None}),
    ],
)
def test_a_run_s_folder_holds_no_rare_text(seed, each, id_header, options):
    table, secrets = planted(seed, each, id_header)
    result = run(data=table, **ROLES | {"rounds": 1, "subgroup": "town"} | options)
    assert leaks(secrets, result.path) == {}
    assert categories(result.path, "town") == ["basel", "bern"]


@pytest.mark.slow
def test_the_report_card_and_exports_hold_no_name_and_the_terminal_has_the_cells(
    reports, rendering
):
    table, secrets = planted(0, 3)
    table.to_csv("visits.csv", index=False)
    roles = ["--label", "diagnosis", "--client-column", "site", "--subgroup", "town"]
    small = ["--workers", 1, "--set", "direct.features=16"]
    code, _, terminal = command("run", "--data", "visits.csv", *roles, *small, "--out", "a")
    assert (code, command("export", "a")[0], command("report", "a")[0]) == (0, 0, 0)
    assert leaks(secrets, "a") == {}
    assert "1 row out to about 9" in " ".join(terminal.split())
    assert "'level' (1 row)" in Path("a/model_card.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "each", "id_header", "flags", "one_site"),
    [
        (0, 1, "patient_id", ["--subgroup", "town"], {}),
        (1, 7, "patient_id", ["--subgroup", "town", "--secure"], {}),
        (2, 7, None, [], {"format": 1, "plan": None, "allow": ["class counts"]}),
        (3, 3, "MRN", [], {"min_count": 2}),
    ],
)
def test_no_rare_text_leaves_a_site(seed, each, id_header, flags, one_site):
    table, secrets = planted(seed, each, id_header)
    site_files = consortium("fedavg", *ONE_ROUND, *flags, table=table)
    edit(site_files[0], **one_site)
    link = DirectLink(site_files)
    serve(link)
    messages = b"".join(words_in(sent) for _, *exchange in link.recorded for sent in exchange)
    assert (b"basel" in messages, b"count patients" in messages) == (True, True)
    assert found(secrets, messages) == set()
    assert leaks(secrets, "out") == {}
    assert leaks(secrets, read_site(site_files[1]).out) == {}
    assert set(categories("out", "town")) - {""} == {"basel", "bern"}
    # The model does not ask for a column that it was not allowed to learn from.
    inputs = table[["age", "sex", "level", "ratio", "town", "job", "smokes", "flat"]]
    assert len(fedtail.load("out").predict(inputs)) == len(table)


def with_village(patients):
    """A table in which these patients, with all their visits, are from one village."""
    table = visits(90, 4)
    return table.assign(town=np.where(np.isin(table.index // 4, patients), "zermatt", "bern"))


def named_towns(table, **options):
    columns = prepared(
        data=table, **ROLES | {"folds": 2} | options
    ).setup.schema.preprocessing.columns
    return list(columns[-1].categories)


def test_a_category_needs_five_patients_at_one_site_or_before_rows_are_dealt():
    assert named_towns(with_village([0, 3, 6, 9])) == ["bern"]
    assert named_towns(with_village([0, 3, 6, 9, 12])) == ["bern", "zermatt"]
    spread = with_village([0, 1, 2, 3, 4])
    assert named_towns(spread) == ["bern"]
    assert named_towns(spread.drop(columns="site"), client_column=None) == ["bern", "zermatt"]


def test_a_rehearsal_s_sites_get_the_schema_from_before_the_dealing():
    table = with_village(range(9)).drop(columns="site")
    table.to_csv("t.csv", index=False)
    options = {"data": "t.csv", "label": "diagnosis", "clients": 3, "rounds": 1, "alpha": "iid"}
    options |= {"method": "fedavg", "subgroup": "town", "runtime": "general", "secure": False}
    staged = rehearsal.stage(read_options(None, {**options, "out": "d"}), {}, silent)
    Path("d/rehearsal/app").rename("d/app")
    link = DirectLink(sorted(Path("d/rehearsal/sites").glob("*.toml")))
    deployed = serve(link, sites=tuple(staged.stems))
    simulated = run(**options)
    assert categories("out", "town") == categories(simulated.path, "town") == ["bern", "zermatt"]
    assert deployed["subgroups"] == simulated.summary["subgroups"]
    assert modes(Path("d/rehearsal/data")) == {0o600, 0o700}


def test_rare_subgroups_are_scored_together():
    table = with_village([0, 3])
    table.loc[table.index // 4 == 1, "town"] = "saas"
    result = run(data=table, **ROLES, rounds=1, folds=2, subgroup="town")
    # Those are three patients in all, whom subtraction would give away.
    ((title, counts),) = result.summary["subgroups"]["town"].items()
    assert (title, counts["samples"]) == ("bern or (rare)", 360)


def with_small_class():
    """A table in which four patients, at three sites, have a class in their twenty visits."""
    table = visits(90, 5)
    table.loc[:19, "diagnosis"] = "kuru"
    return table


@pytest.mark.parametrize("flags", [[], ["--secure"]], ids=["plain", "masked"])
def test_a_deployment_leaves_out_a_class_of_four_patients_before_any_sum(flags):
    table = with_small_class()
    link = DirectLink(consortium("fedavg", *ONE_ROUND, *flags, table=table))
    deployed = serve(link)
    assert deployed["classes"] == ["asthma", "lupus", "well"]
    assert "under 5 patients have, since the model would describe them: kuru" in " ".join(
        deployed["data"]["notices"]
    )
    trained = sum(map(sum, deployed["partition"]["counts"].values()))
    assert trained + deployed["partition"]["test"] == 430
    requests = [request for _, request, _ in link.asked]
    first_sum = next(at for at, request in enumerate(requests) if "sample count" in request)
    assert "count patients" in " ".join(requests[:first_sum])
    assert "count patients" not in " ".join(requests[first_sum:])


def test_the_server_may_keep_a_small_class_and_a_simulation_does():
    table = with_small_class()
    keep = ["--set", "data.keep_small_classes=true"]
    deployed = serve(DirectLink(consortium("fedavg", *ONE_ROUND, *keep, table=table)))
    for kept in (deployed, run(data=table, **ROLES, rounds=1).summary):
        assert "kuru" in kept["classes"]
        assert "describes those patients to whoever has it: kuru" in " ".join(
            kept["data"]["notices"]
        )


def test_a_deployment_leaves_out_one_of_several_labels_and_keeps_its_rows():
    table = with_small_class()
    marks = pd.get_dummies(table.pop("diagnosis"), dtype=int).assign(old=(table["age"] > 50) * 1)
    site_files = consortium("fedavg", *ONE_ROUND, table=table.join(marks), label=",".join(marks))
    deployed = serve(DirectLink(site_files))
    assert sorted(deployed["classes"]) == ["asthma", "lupus", "old", "well"]
    assert deployed["data"]["description"][0].startswith("Read 450 rows")


def test_a_site_with_only_a_small_class_has_nothing_to_train_on():
    table = with_small_class()
    table["site"] = np.where(table["diagnosis"] == "kuru", NAMES[0], table["site"])
    table = table[(table["site"] != NAMES[0]) | (table["diagnosis"] == "kuru")]
    deployed = serve(DirectLink(consortium("fedavg", *ONE_ROUND, table=table)))
    assert sum(deployed["partition"]["counts"][NAMES[0]]) == 0


def test_a_folder_s_hashes_are_of_no_use_without_the_user_s_key(monkeypatch):
    table = visits(120, 1).drop(columns=["patient_id", "patient_name"])
    folder = run(data=table, **ROLES, rounds=1).path
    trained = (pd.read_csv(folder / "split.csv")["side"] == "train").sum()
    assert f"{trained} of these 120 samples equal ones" in " ".join(
        fedtail.load(folder).evaluate(table)["notices"]
    )
    dataset = sources.load(Data(source="<data>", **ROLES), {"<data>": table})
    path, plain = folder / "training_hashes.npy", sample_hashes._plain_hashes(dataset)
    assert not np.isin(plain, np.load(path)).any()

    # Someone else has the folder, every row and the code.
    monkeypatch.setenv("FEDTAIL_CACHE", "another-cache")
    assert sample_hashes.count_known(path, dataset) == 0
    np.save(path, plain[:7])
    assert sample_hashes.count_known(path, dataset) == 7, "an earlier folder's hashes still count"


def modes(folder):
    return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.usefixtures("open_umask")
def test_what_holds_rows_or_keys_is_its_owner_s_alone(monkeypatch):
    Path("old-cache").mkdir(0o755)
    monkeypatch.setenv("FEDTAIL_CACHE", "old-cache")
    table = visits(60, 2)
    table.to_csv("t.csv", index=False)
    folder = run(data="t.csv", **ROLES, rounds=1).path
    with pytest.warns(fedtail.FedtailWarning, match="is taken as the patient"):
        fedtail.compare(data=table, **ROLES, method="fedavg", rounds=1, seeds=1, workers=1, out="c")
    assert stat.S_IMODE(Path("c").stat().st_mode) == 0o700
    assert command("predict", folder, "t.csv", "--out", "p.csv")[0] == 0
    site_files = consortium("fedavg", *ONE_ROUND, "--secure", table=table)
    serve(DirectLink(site_files))
    site = read_site(site_files[0])
    for path in (folder, "p.csv", "out", site.out, site.key, site.identity, cache.cache_folder()):
        assert modes(Path(path)) <= {0o600, 0o700}, path


@pytest.mark.usefixtures("open_umask")
def test_a_file_is_closed_from_its_first_byte_unless_it_is_for_others():
    with files.replacing(Path("key")) as stream:
        assert stat.S_IMODE(os.fstat(stream.fileno()).st_mode) == 0o600
    files.write(Path("key.pub"), "public", shared=True)
    assert modes(Path("key.pub")) == {0o666}


def test_shared_files_name_no_folder_in_their_notices(reports):
    home = Path("dr smith/ward 7")
    home.mkdir(parents=True)
    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(120, 2)), columns=["height", "pulse"]
    )
    table["diagnosis"] = ["ill", "well"] * 60
    table[:60].to_csv(home / "north.csv", index=False)
    table[60:].drop(columns="pulse").to_csv(home / "south.csv", index=False)
    code, _, shown = command(
        "run", "--data", home, "--label", "diagnosis", "--rounds", 1, "--out", "r"
    )
    assert code == 0, shown
    assert "ward 7/south.csv lacks" in " ".join(shown.split())
    notice = "south.csv lacks 'pulse', so they count as empty."
    assert notice in summary("r")["data"]["notices"]
    for name in ("report.html", "model_card.md", "model.safetensors"):
        assert b"ward 7/" not in Path("r", name).read_bytes()
    assert "dr smith" not in json.dumps(summary("r"))


def test_shared_files_name_the_data_without_its_folder(reports):
    home = Path("dr smith").resolve()
    home.mkdir()
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)), columns=["age", "pulse"])
    table["diagnosis"] = ["ill", "well"] * 60
    table[:90].to_csv(home / "ward.csv", index=False)
    table[90:].to_csv(home / "later.csv", index=False)
    data = {"data": home / "ward.csv", "test_data": home / "later.csv"}
    fedtail.run(**data, label="diagnosis", rounds=1, out="r")
    assert summary("r")["config"]["data.source"] == "ward.csv"
    for name in ("summary.json", "report.html", "model_card.md", "model.safetensors"):
        assert b"dr smith" not in Path("r", name).read_bytes()
    recorded = tomllib.loads(Path("r/config.toml").read_text())["data"]
    assert (recorded["source"], recorded["test_source"]) == tuple(map(str, data.values()))


def test_a_part_s_stored_warning_names_no_folder(monkeypatch):
    def serve(_, server):
        server.warn(f"Cannot read {Path.cwd()}/prior.csv.")
        return {}

    monkeypatch.setattr("fedtail.methods.served_head.tau_norm.TauNorm.serve", serve)
    assert "Cannot read prior.csv." in run(method="tau-norm", rounds=1).summary["warnings"]


def test_a_stored_error_names_no_folder(monkeypatch):
    def fail(*_):
        raise fedtail.FedtailError(
            f"Cannot read '{Path.cwd()}/a.csv' or {Path.cwd()}/b.csv: 3 mg/dl."
        )

    monkeypatch.setattr("fedtail.runs.execute.write_hashes", fail)
    (failed,) = compare(seeds=1).runs
    (entry,) = json.loads(Path("c/comparison.json").read_text())["runs"]
    assert failed.summary["error"] == entry["error"] == "Cannot read 'a.csv' or b.csv: 3 mg/dl."


@pytest.mark.parametrize(
    "text", ["Classes: a / b, /c/d, 1/2.", "See https://a.org/b/c.", "/" + "x" * 5000 + "/"]
)
def test_other_slashes_in_a_notice_stay(text):
    assert Notice(text).text == text
