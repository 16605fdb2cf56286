"""Real Flower programs, on loopback."""

import json
import shlex
import shutil
import ssl
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch
from programs import Programs
from real_sites import PATIENCE, Consortium, logged
from sites import NAMES, TABLE
from support import (
    PATIENTS,
    TESTS,
    blobs,
    blocks,
    command,
    flags,
    rows,
    run,
    start,
    summary,
    wait_for,
    weights,
)

from fedtail.deployment.hosting.environment import HOST, free_port

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow


REHEARSE, INIT, SERVE, ADMIT, *_ = blocks(TESTS.parent / "docs/deployment.md", "sh")
KEY, CHECK, JOIN, *_ = blocks(TESTS.parent / "docs/site.md", "sh")


def same_weights(folder, expected):
    torch.testing.assert_close(weights(folder), weights(expected.path), rtol=0, atol=0)


def test_the_rehearsal_ends_with_the_simulator_s_weights_and_stops_its_programs():
    process = start(*shlex.split(REHEARSE)[1:])
    wait_for(
        lambda: Path("rehearsed/exchanges.csv").exists() or process.poll() is not None, PATIENCE
    )
    programs = psutil.Process(process.pid).children(recursive=True)
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert len(programs) >= 4
    wait_for(lambda: not any(program.is_running() for program in programs))
    same_weights("rehearsed", run(clients=2, rounds=5, epochs=2, runtime="general"))


def test_direct_s_rehearsal_gives_the_simulator_s_model_in_thirty_exchanges():
    options = blobs({"north": {"a": 60, "b": 9}, "south": {"a": 40, "b": 14}}, spread=2)
    process = start("deploy", "local", *flags(**options, method="direct", out="rehearsed"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert len(rows("rehearsed/exchanges.csv")) <= 30
    same_weights("rehearsed", run(**options, method="direct"))


def test_a_secure_rehearsal_on_four_sites_gives_the_plain_weights():
    options = {"clients": 4, "rounds": 3, "method": "crepa+ci"}
    process = start("deploy", "local", "--secure", *flags(**options, epochs=1, out="rehearsed"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    plain = run(**options, runtime="general")
    torch.testing.assert_close(weights("rehearsed"), weights(plain.path), rtol=0, atol=1e-5)
    assert not list(Path("rehearsed/rehearsal/sites").glob("*/session"))


def test_an_ordinary_app_runs_under_the_wrapper():
    shutil.copytree(TESTS / "tutorial_app", "app")
    with Programs(Path()) as programs:
        superlink = programs.start_superlink()
        for index in range(2):
            programs.start_supernode(
                f"node-{index}", superlink, f"partition-id={index}", "--insecure"
            )
        out = ["--run-config", f'out="{Path("found.json").resolve()}"']
        programs.start("run", "flwr", "run", "app", "local", "--stream", *out).wait(PATIENCE)
    losses, records = json.loads(Path("found.json").read_text())
    assert losses[-1] < losses[0]
    assert [row["round"] for row in records if row["dropped"]] == [3]
    assert records[2]["weight"] != pytest.approx(0.5)


def test_release_1_s_app_and_site_file_run_on_flower_s_own_programs():
    shutil.copytree(TESTS / "release/format-1-runs/d", "d")
    config = Path("d/app/fedtail_app/config.toml")
    options = 'method = "fedavg"\nrounds = 1\nlabel = "diagnosis"\ndata = "<sites>"'
    config.write_text(f"format = 1\n{options}")
    north = TABLE[TABLE["site"] == "north"]
    north.drop(columns="site").to_csv("d/sites/north.csv", index=False)
    Path("run.toml").write_text(f"out = '{Path('out').resolve()}'\nsites = '[\"north\"]'")
    with Programs(Path()) as programs:
        superlink = programs.start_superlink()
        programs.start_supernode("north", superlink, 'site="d/sites/north.toml"', "--insecure")
        submit = ["flwr", "run", "d/app", "local", "--stream", "--run-config", "run.toml"]
        programs.start("run", *submit).wait(PATIENCE)
    expected = run(config=config, data=north, rounds=1, runtime="general", **PATIENTS)
    same_weights("out", expected)


def test_the_guide_with_a_killed_site_and_a_killed_server():
    port = free_port()
    sites = {name: Programs(Path(name), {"SITE": name}) for name in NAMES}
    server = Programs(Path("server"), {"ADDRESS": f"{HOST}:{port}"})

    def begin(machine, block):
        return machine.start("command", "bash", "-ec", block)

    def finish(machine, block):
        assert begin(machine, block).wait(PATIENCE) == 0, machine.log("command").read_text()

    def reach_round(number):
        wait_for(lambda: f"Finished round {number}." in logged("server/deployment/run"), PATIENCE)

    with server, sites["north"], sites["south"], sites["zürich"]:
        finish(server, INIT)
        server.start("server", "bash", "-ec", SERVE)
        for name, site in sites.items():
            Path(name).mkdir()
            shutil.copy(f"server/deployment/sites/{name}.toml", name)
            own = TABLE[TABLE["site"] == name].drop(columns="site")
            own.to_csv(f"{name}/{name}.csv", index=False)
            finish(site, KEY)
            shutil.copy(f"{name}/{name}.pub", "server")
        finish(server, ADMIT)
        wait_for(lambda: server.log("server").read_text().count("Admitted") == 3, PATIENCE)
        wait_for(lambda: "Listening" in server.log("server").read_text(), PATIENCE)
        finish(sites["north"], CHECK)
        assert "admits this key" in sites["north"].log("command").read_text()
        assert not Path("north/north/sent.csv").exists()
        for site in sites.values():
            begin(site, JOIN)

        # Two sites of three would be enough, so the model shows whether it was waited for.
        reach_round(3)
        sites["south"].stop("command", at_once=True)
        begin(sites["south"], JOIN)
        reach_round(8)
        # Only the command itself, which leaves Flower's programs behind.
        server.running.pop("server").kill()
        finish(server, SERVE)

    assert "left out" not in logged("server/deployment/run")
    assert summary("server/deployment/run")["resumed_from"] >= 8
    expected = run(data=TABLE, method="fedtail", rounds=20, runtime="general", **PATIENTS)
    same_weights("server/deployment/run", expected)
    assert summary("server/deployment/run")["settled"] == expected.summary["settled"]


def test_a_stranger_a_submitted_run_and_a_revoked_site_are_refused():
    with Consortium(NAMES[:2], "--method", "fedavg", "--rounds", "100000") as consortium:
        shutil.copytree("deployment/sites", "stranger", ignore=shutil.ignore_patterns("*.key"))
        command("deploy", "key", "stranger/north.toml")
        server = consortium.start_server()
        for name in consortium.names:
            consortium.start_site(name)
        wait_for(lambda: "Finished round 2." in logged("deployment/run"), PATIENCE)

        code, _, errors = command("deploy", "check", "stranger/north.toml")
        assert (code, "has not admitted this site's key" in errors) == (2, True)
        assert "admits this key" in command("deploy", "check", "deployment/sites/south.toml")[1]

        authority = Path("deployment/tls/authority.crt").resolve()
        trusted = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=authority))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusted)
        for path in ("v1/control/start-run", "v1/fleet/../control/start-run"):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                opener.open(f"https://{consortium.address}/{path}", b"")
        with Programs(Path("outsider")) as outsider:
            outsider.flower_home.mkdir(parents=True)
            (outsider.flower_home / "config.toml").write_text(
                f"[superlink.gate]\naddress = '{consortium.address}'\n"
                f"root-certificates = '{authority}'"
            )
            assert outsider.start("run", "flwr", "run", "../deployment/app", "gate").wait() != 0
            assert "Successfully started" not in outsider.log("run").read_text()

        assert command("deploy", "revoke", "south")[0] == 0
        wait_for(lambda: "or has revoked it" in logged("deployment/sites/south"), PATIENCE)
        wait_for(lambda: "Connected: north. Not connected: south." in logged("deployment/run"))
        assert "Revoked south's key" in consortium.programs.log("server").read_text()
        assert server.poll() is None
