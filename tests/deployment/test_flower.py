"""Flower's own programs, on loopback. They mostly sleep, so all of them are started at once."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from programs import Programs
from real_sites import PATIENCE, assert_same_weights, write_rows
from sites import NAMES, TABLE, deploy
from support import PATIENTS, TESTS, run, wait_for

from fedtail.config.deployment_options import Address
from fedtail.deployment.hosting.environment import HOST, free_port
from fedtail.deployment.hosting.scaffold import App
from fedtail.deployment.identity import WHO, question
from fedtail.events import silent

pytest.importorskip("flwr")
pytestmark = pytest.mark.slow

from fedtail.deployment.hosting.coordinator import open_server  # noqa: E402

#: A SuperNode looks for work this often, where it would wait a second.
HURRIED = {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2"}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """The two runs that are under way on Flower's SuperLink, each with its programs."""
    with ExitStack() as stack:
        tutorial, release_1 = (
            stack.enter_context(Programs(tmp_path_factory.mktemp("flower"), **HURRIED))
            for _ in range(2)
        )
        start_release_1_s_app(release_1)
        start_an_ordinary_app(tutorial)
        yield {"tutorial": tutorial, "release 1": release_1}


def start_an_ordinary_app(programs):
    shutil.copytree(TESTS / "tutorial_app", programs.folder / "app")
    superlink = programs.start_superlink()
    for index in range(2):
        programs.start_supernode(f"node-{index}", superlink, f"partition-id={index}", "--insecure")
    out = ["--run-config", f'out="{programs.folder / "found.json"}"']
    programs.start("run", "flwr", "run", "app", "local", "--stream", *out)


def start_release_1_s_app(programs):
    folder = programs.folder
    shutil.copytree(TESTS / "release/format-1-runs/d", folder / "d")
    options = 'method = "fedavg"\nrounds = 1\nlabel = "diagnosis"\ndata = "<sites>"'
    (folder / "d/app/fedtail_app/config.toml").write_text(f"format = 1\n{options}")
    write_rows("north", folder / "d/sites/north.csv")
    (folder / "run.toml").write_text(f"out = '{folder / 'out'}'\nsites = '[\"north\"]'")
    superlink = programs.start_superlink()
    programs.start_supernode("north", superlink, 'site="d/sites/north.toml"', "--insecure")
    programs.start("run", "flwr", "run", "d/app", "local", "--stream", "--run-config", "run.toml")


@pytest.mark.usefixtures("started")
def test_a_stock_supernode_answers_fedtail_s_server():
    folder, address = Path("deployment"), Address(HOST, free_port())
    deploy("init", *(word for name in NAMES for word in ("--site", name)), "--address", address)
    deploy("key", "deployment/sites/north.toml")
    deploy("admit", "deployment/sites/north.pub")
    credentials = [
        "--root-certificates=deployment/tls/authority.crt",
        "--auth-supernode-private-key=deployment/sites/north.key",
    ]
    with open_server(folder, App.read(folder), address, silent) as link, Programs() as programs:
        programs.start_supernode(
            "node", address, 'site="deployment/sites/north.toml"', *credentials
        )
        (node,) = wait_for(link.nodes, PATIENCE)
        # The second is too large for an envelope, and for one object.
        for content in (question(), question() + b" " * (6 << 20)):
            ticket = link.send(node, WHO, content, PATIENCE)
            answer = wait_for(lambda sent=ticket: link.receive([sent]))[ticket]
            assert json.loads(answer)["name"] == link.owner(node) == "north"


def test_an_ordinary_app_runs_under_the_wrapper(started):
    programs = started["tutorial"]
    programs.running["run"].wait(PATIENCE)
    losses, records = json.loads((programs.folder / "found.json").read_text())
    assert losses[-1] < losses[0]
    assert [row["round"] for row in records if row["dropped"]] == [3]
    assert records[2]["weight"] != pytest.approx(0.5)


def test_release_1_s_app_and_site_file_run_on_flower_s_own_programs(started):
    programs = started["release 1"]
    programs.running["run"].wait(PATIENCE)
    assert (programs.folder / "out/model.safetensors").exists(), programs.said("run")
    config = programs.folder / "d/app/fedtail_app/config.toml"
    north = TABLE[TABLE["site"] == "north"]
    expected = run(config=config, data=north, rounds=1, runtime="general", **PATIENTS)
    assert_same_weights(programs.folder / "out", expected)
