"""A deployment's files, keys and link, without Flower's programs."""

import io
import shutil
import subprocess
import threading
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from sites import edit
from support import TESTS, command, snapshot, wait_for

from fedtail.config.deployment_options import Address, read_site
from fedtail.deployment.hosting import scaffold, vetting
from fedtail.deployment.hosting.environment import HOST

pytest.importorskip("flwr")

from flwr.cli.build import build_fab_from_disk

from fedtail.deployment.hosting import admissions, credentials, grid_link

RELEASE_1 = TESTS / "release/format-1-runs/d"


def init(*names):
    sites = [word for name in names for word in ("--site", name)]
    code, _, errors = command("deploy", "init", *sites, "--address", f"{HOST}:9", "--no-secure")
    assert code == 0, errors


def with_keys(*names):
    init(*names)
    for name in names:
        assert command("deploy", "key", f"deployment/sites/{name}.toml")[0] == 0


def contents():
    return {path: content for path, (content, _) in snapshot("deployment").items()}


def admitted():
    return [key.site for key in admissions.admitted(Path("deployment"))]


def test_sites_get_readable_files_in_any_script():
    names = ["北京 协和", "Москва", "दिल्ली", "St. Mary's", "st/marys", "St-Marys", "../..", 'a"\\b']
    init(*names)
    found = {read_site(path).name: path.stem for path in Path("deployment/sites").iterdir()}
    stems = ["北京-协和", "москва", "दिल्ली", "st-mary-s", "st-marys", "st-marys-2", "site", "a-b"]
    assert found == dict(zip(names, stems, strict=True))


def test_init_and_key_can_be_repeated_and_never_replace_a_secret():
    with_keys("north")
    before = contents()
    with_keys("north")
    assert (
        command("deploy", "init", "--site", "north", "--address", "other:1", "--no-secure")[0] == 2
    )
    assert contents() == before
    for secret in ("deployment/tls/server.key", "deployment/sites/north.key"):
        assert Path(secret).stat().st_mode & 0o077 == 0


@pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")
def test_keys_and_fingerprints_are_openssh_s():
    init("north")
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ecdsa", "-b", "384", "-N", "", "-f", "k"], check=True
    )
    listed = subprocess.run(["ssh-keygen", "-lf", "k.pub"], capture_output=True, text=True).stdout
    assert "Name its site with --site" in command("deploy", "admit", "k.pub")[2]
    assert listed.split()[1] in command("deploy", "admit", "k.pub", "--site", "north")[1]
    assert credentials.make_site_key(Path("k"), "north").fingerprint == listed.split()[1]


def test_sites_are_admitted_added_and_revoked():
    with_keys("north", "south")
    mailed = Path("deployment/sites/north.pub").read_text().replace("\n", "\r\n\r\n")
    Path("mailed.txt").write_text(mailed, encoding="utf-8-sig")
    assert command("deploy", "admit", "mailed.txt", "deployment/sites/south.pub")[0] == 0
    assert command("deploy", "add", "東")[0] == 0
    east, north = (read_site(Path(f"deployment/sites/{stem}.toml")) for stem in ("東", "north"))
    assert (east.authority, east.allow) == (north.authority, north.allow)
    command("deploy", "key", "deployment/sites/東.toml")
    assert command("deploy", "admit", "deployment/sites/東.pub")[0] == 0
    assert command("deploy", "revoke", "south")[0] == 0
    assert admitted() == ["north", "東"]
    assert scaffold.App.read(Path("deployment")).options.sites == ("north", "東")

    Path("deployment/sites/north.key").unlink()
    fingerprint = command("deploy", "key", "deployment/sites/north.toml")[1].split()[-1]
    command("deploy", "admit", "deployment/sites/north.pub")
    assert admitted() == ["north", "東"]
    assert next(iter(admissions.admitted(Path("deployment")))).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["admit", "deployment/sites/north.key"], "must never leave its site"),
        (["admit", "deployment/sites/north.toml"], "is not an ECDSA public key"),
        (["admit", "deployment/sites/north.pub", "--site", "south"], "already north's"),
        (["admit", "nothing.pub"], "nothing.pub"),
        (["revoke", "nort"], "north"),
        (["add", "NORTH"], "same name"),
        (["server", "--folder", "nowhere"], "holds no deployment"),
        (["server", "--folder", RELEASE_1], "init with --address"),
        (["server", "--listen", "8443"], "Write HOST:PORT"),
        (["site", RELEASE_1 / "sites/north.toml"], "needs lines for `server` and `key`"),
        (["site", "deployment/sites/south.toml"], "Make it with fedtail deploy key"),
        (["site", "deployment/sites/west.toml"], "is not a certificate"),
    ],
)
def test_mistakes_get_a_clear_error(arguments, message):
    init("north", "south", "west")
    command("deploy", "key", "deployment/sites/north.toml")
    command("deploy", "admit", "deployment/sites/north.pub")
    edit(Path("deployment/sites/west.toml"), authority="ca.crt")
    code, _, errors = command("deploy", *arguments)
    assert (code, message in errors, admitted()) == (2, True, ["north"]), errors


@pytest.mark.parametrize(
    ("address", "listening"),
    [
        ("study.example.org:8443", "0.0.0.0:8443"),
        ("10.0.0.7:1", "0.0.0.0:1"),
        ("localhost:2", "127.0.0.1:2"),
        ("[::1]:3", "[::1]:3"),
        ("[2001:db8::1]:4", "[::]:4"),
    ],
)
def test_where_a_server_listens(address, listening):
    assert str(Address.of(address).to_listen_on()) == listening


def bundle(changes):
    """Release 1's app as Flower bundles it, with some files' text changed."""
    with zipfile.ZipFile(io.BytesIO(build_fab_from_disk(RELEASE_1 / "app"))) as archive:
        contents = {name: archive.read(name).decode() for name in archive.namelist()}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in contents.keys() | changes.keys():
            archive.writestr(name, changes.get(name, str)(contents.get(name, "")))
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("fedtail_app/client.py", lambda text: text + "print()", "differs in fedtail_app/client"),
        ("fedtail.py", str, "has the file 'fedtail.py'"),
        ("fedtail_app/client.pyc", str, "has the file"),
        ("pyproject.toml", lambda text: text.replace("fedtail_app.client", "os"), "other code"),
        ("pyproject.toml", lambda text: text.replace("= []", '= ["x"]'), "other code"),
        ("pyproject.toml", lambda _: "tool = 1", "no sound pyproject"),
        ("fedtail_app/config.toml", lambda _: " " * 2**21, "too large"),
    ],
)
def test_only_fedtail_s_own_app_passes(name, change, reason):
    vetting.check_bundle(bundle({"fedtail_app/server.py": lambda own: own.replace("\n", "\r\n")}))
    with pytest.raises(vetting.ForeignAppError, match=reason):
        vetting.check_bundle(bundle({name: change}))


def test_a_stalled_upload_holds_up_no_other_site(monkeypatch):
    """Flower's pull does not return while a reply is still arriving."""
    arrived = threading.Event()

    def pull_messages(tickets):
        if "stalled" in tickets:
            arrived.wait()
        return [
            SimpleNamespace(
                metadata=SimpleNamespace(reply_to_message_id=ticket),
                content=grid_link.wrapped(ticket.encode() * 10**6),
                has_error=lambda: False,
            )
            for ticket in tickets
        ]

    monkeypatch.setattr(grid_link, "Message", lambda content, node, *_, **__: node)
    grid = SimpleNamespace(push_messages=lambda nodes: nodes, pull_messages=pull_messages)
    link = grid_link.GridLink(grid)
    tickets = [link.send(node, "work", b"", 1) for node in ("stalled", "ok")]
    try:
        assert wait_for(lambda: link.receive(tickets)) == {"ok": b"ok" * 10**6}
        assert link.receive(["stalled"]) == {}
    finally:
        arrived.set()
    assert wait_for(lambda: link.receive(["stalled"])) == {"stalled": b"stalled" * 10**6}
