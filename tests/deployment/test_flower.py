"""Real Flower programs, on loopback."""

import json
import shlex
import shutil
import ssl
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import torch
from sites import TABLE
from support import (
    PATIENTS,
    TESTS,
    blobs,
    blocks,
    flags,
    rows,
    run,
    start,
    summary,
    wait_for,
    weights,
)

from fedtail.deployment.hosting.processes import CONNECTION, HOST, Programs, free_port

pytest.importorskip("flwr")

GUIDE = blocks(TESTS.parent / "docs/deployment.md", "sh")
PATIENCE = 900


@pytest.mark.slow
def test_the_rehearsal_ends_with_the_simulator_s_weights_and_stops_its_programs():
    process = start(*shlex.split(GUIDE[0])[1:])
    wait_for(
        lambda: Path("rehearsed/exchanges.csv").exists() or process.poll() is not None, PATIENCE
    )
    programs = psutil.Process(process.pid).children()
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert len(programs) == 4
    assert not any(program.is_running() for program in programs)
    expected = run(clients=2, rounds=1, epochs=2, runtime="general")
    torch.testing.assert_close(weights("rehearsed"), weights(expected.path), rtol=0, atol=0)


@pytest.mark.slow
def test_direct_s_rehearsal_gives_the_simulator_s_model_in_thirty_exchanges():
    options = blobs({"north": {"a": 60, "b": 9}, "south": {"a": 40, "b": 14}}, spread=2)
    process = start("deploy", "local", *flags(**options, method="direct", out="rehearsed"))
    _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert len(rows("rehearsed/exchanges.csv")) <= 30
    expected = run(**options, method="direct")
    torch.testing.assert_close(weights("rehearsed"), weights(expected.path), rtol=0, atol=0)


@pytest.mark.slow
def test_an_ordinary_app_runs_under_the_wrapper():
    shutil.copytree(TESTS / "tutorial_app", "app")
    with Programs(Path()) as programs:
        programs.start_superlink()
        for index in range(2):
            addresses = ["--superlink", f"{HOST}:{programs.port}", "--port", str(free_port())]
            given = ["--node-config", f"partition-id={index}"]
            programs.start(f"node-{index}", "flower-supernode", "--insecure", *addresses, *given)
        out = ["--run-config", f'out="{Path("found.json").resolve()}"']
        programs.start("run", "flwr", "run", "app", CONNECTION, "--stream", *out).wait(PATIENCE)
    losses, records = json.loads(Path("found.json").read_text())
    assert losses[-1] < losses[0]
    assert [row["round"] for row in records if row["dropped"]] == [3]
    assert records[2]["weight"] != pytest.approx(0.5)


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, ("nginx", "openssl", "ssh-keygen"))), reason="tools")
def test_the_guide_with_a_stranger_a_killed_site_and_a_killed_server():
    quiet, init, certificate, link, proxy, key, register, node, submit = GUIDE[1:10]
    names, port = ("north", "south"), free_port()
    variables = f"SERVER={HOST} LISTEN={HOST} NAME=IP:{HOST} PORT={port} PRIVATE={free_port()}"

    with Programs(Path()) as programs:

        def begin(name, block, site=""):
            script = f"{variables} SITE={site} LOCAL={free_port()}\n{quiet}{block}"
            return programs.start(name, "bash", "-ec", script)

        def until_it_works(name, block, site=""):
            return begin(name, f"until (\n{block}); do sleep 5; done", site)

        def exchanged(request, number):
            found = (
                rows("deployment/run/exchanges.csv")
                if Path("deployment/run/exchanges.csv").exists()
                else []
            )
            return any((row["request"], row["round"]) == (request, str(number)) for row in found)

        for block in (init.rstrip() + " --set scoring.window=1 --timeout 150", certificate):
            assert begin("step", block).wait() == 0, programs.log("step").read_text()
        begin("link", link)
        begin("proxy", proxy)
        for name in (*names, "stranger"):
            assert begin("step", key, name).wait() == 0
        for name in names:
            TABLE[TABLE["site"] == name].drop(columns="site").to_csv(
                f"deployment/sites/{name}.csv", index=False
            )
            assert until_it_works("step", register, name).wait(PATIENCE) == 0
            until_it_works(name, node, name)

        assert begin("stranger", node, "stranger").wait(PATIENCE) != 0
        assert "305" in programs.log("stranger").read_text()
        trusted = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile="ca.crt"))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusted)
        for path in (
            "v1/control/start-run",
            "v1/fleet/../control/start-run",
            "v1/fleet/%2e%2e/control/start-run",
        ):
            with pytest.raises(urllib.error.HTTPError, match="403"):
                opener.open(f"https://{HOST}:{port}/{path}", b"")

        begin("run", submit)
        wait_for(lambda: exchanged("train", 1), PATIENCE)
        # Round 2 goes out at once, and a site needs seconds to start on it.
        wait_for(lambda: "Finished round 1" in Path("deployment/run/deployment.log").read_text())
        time.sleep(1)
        programs.stop("south", at_once=True)
        until_it_works("south", node, "south")
        wait_for(
            lambda: "Finished round 2" in Path("deployment/run/deployment.log").read_text(),
            PATIENCE,
        )

        programs.stop("link", "run", at_once=True)
        begin("link", link)
        until_it_works("run", submit)
        wait_for(lambda: summary("deployment/run")["status"] == "finished", PATIENCE)

    assert "left out south" in Path("deployment/run/deployment.log").read_text()
    assert summary("deployment/run")["resumed_from"] == 2
    both = TABLE[TABLE["site"].isin(names)]
    expected = run(data=both, method="fedgrab", rounds=3, runtime="general", **PATIENTS)
    torch.testing.assert_close(weights("deployment/run"), weights(expected.path), rtol=0, atol=0)
