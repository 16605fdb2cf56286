"""A real server's port and real sites' connections, within this process."""

import http.client
import json
import ssl
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from sites import edit
from support import command, wait_for

from fedtail import FedtailError
from fedtail.config.deployment_options import Address, ServerOptions, read_site
from fedtail.deployment.connected_sites import ConnectedSites
from fedtail.deployment.hosting import environment, scaffold
from fedtail.deployment.hosting.environment import HOST, free_port
from fedtail.deployment.identity import WHO, question
from fedtail.events import Connected, silent

pytest.importorskip("flwr")

import httpx
from flwr.app import Message
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto import fleet_pb2, message_pb2
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message

from fedtail.deployment.hosting import coordinator, credentials, gate, internals, mailboxes, node
from fedtail.deployment.hosting.grid_link import unwrapped, wrapped

FOLDER = Path("deployment")
NAMES = ("north", "south", "west")
#: Content that is too large for an envelope.
LARGE = bytes(range(256)) * 2000


def site_file(name):
    return FOLDER / f"sites/{name}.toml"


@pytest.fixture
def address(monkeypatch):
    """A deployment's address. The keys of north and south are admitted, and west's is not."""
    monkeypatch.setenv("no_proxy", HOST)
    monkeypatch.setattr(internals, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(coordinator, "_KEY_CHECK_SECONDS", 0.02)
    at = Address(HOST, free_port())
    sites = [word for name in NAMES for word in ("--site", name)]
    steps = [["init", *sites, "--address", at], *(["key", site_file(name)] for name in NAMES)]
    steps.append(["admit", FOLDER / "sites/north.pub", FOLDER / "sites/south.pub"])
    for step in steps:
        code, _, errors = command("deploy", *step)
        assert code == 0, errors
    return at


@pytest.fixture
def link(address):
    with coordinator.open_server(FOLDER, scaffold.App.read(FOLDER), address, silent) as opened:
        yield opened


def connect(name):
    return node._connection(read_site(site_file(name)))


def joined(name):
    connection = connect(name)
    return connection, connection.join()


def echo(connection):
    message = connection.next_message()
    connection.send(Message(wrapped(unwrapped(message)), reply_to=message))


def signed_by(name):
    key = credentials.read_site_key(FOLDER / f"sites/{name}.key")
    now = datetime.now(UTC).isoformat()
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(public_key_to_bytes(key.public_key())),
        FLEET_HTTP_SIGNATURE_HEADER: b64encode(sign_message(key, now.encode())),
        TIMESTAMP_HEADER: now,
    }


def status_of(address, path, headers, body=b"", method="POST"):
    trusting = ssl.create_default_context(cafile=FOLDER / "tls/authority.crt")
    trusting.verify_flags |= ssl.VERIFY_X509_STRICT
    connection = http.client.HTTPSConnection(HOST, address.port, context=trusting)
    connection.request(method, path, body, headers)
    return connection.getresponse().status


def clock_ahead(seconds):
    """A stand-in for the class `datetime`."""
    return SimpleNamespace(
        now=lambda zone=UTC: datetime.now(zone) + timedelta(seconds=seconds),
        fromisoformat=datetime.fromisoformat,
    )


def behind_a_proxy(monkeypatch, connection, change):
    """Pass the connection's requests through `change(request, send)`."""
    client = connection._client._client
    send = client.send
    monkeypatch.setattr(client, "send", lambda request: change(request, send))


def test_only_the_signed_calls_of_admitted_sites_are_taken(address, link):
    north, pull = signed_by("north"), "/v1/fleet/pull-messages"
    for path in (
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/..%2fcontrol%2fstart-run",
        "//v1/control/start-run",
        "/docs",
    ):
        assert status_of(address, path, north) == 403, path
    assert status_of(address, pull, north, method="GET") == 403
    assert status_of(address, "/v1/fleet/push-object", north, bytes((16 << 20) + 1)) == 413
    assert status_of(address, pull, north, b"\xff") == 400

    _, number = joined("north")
    joined("south")
    link.send(number, WHO, b"", 60)
    body = fleet_pb2.PullMessagesRequest(node={"node_id": number}).SerializeToString()
    wrongly_signed = north | {TIMESTAMP_HEADER: datetime.now(UTC).isoformat()}
    for headers in ({}, wrongly_signed, signed_by("west"), signed_by("south")):
        assert status_of(address, pull, headers, body) == 401
    assert status_of(address, pull, north, body) == 200
    assert "has not admitted" in node.connection_problem(read_site(site_file("west")))
    assert node.connection_problem(read_site(site_file("north"))) is None


def test_a_folder_and_a_port_take_one_server(address, link):
    app = scaffold.App.read(FOLDER)
    with pytest.raises(FedtailError, match="Another process is using"):
        coordinator.open_server(FOLDER, app, address, silent).__enter__()
    with pytest.raises(FedtailError, match="Cannot listen"):
        gate.open_gate(address, FOLDER / "tls", SimpleNamespace(call_names=())).__enter__()


@pytest.mark.parametrize("size", [0, 11 << 20])
def test_a_message_wakes_its_site_and_the_reply_wakes_the_server(link, size):
    north, number = joined("north")
    (mailbox,) = link.joined.values()
    link.wait(0)
    bell = mailbox.bell
    content = b"ab" * (size // 2)
    with ThreadPoolExecutor() as threads:
        answering = threads.submit(echo, north)  # It asks once, so only a held call finds it.
        wait_for(lambda: mailbox.bell is not bell)
        ticket = link.send(number, WHO, content, 60)
        answering.result()
    assert link.news.is_set()
    assert link.receive([ticket]) == {ticket: content}
    assert (mailbox.inbox, mailbox.replies) == ({}, {})


def test_a_site_can_neither_read_nor_answer_another_s_message(link):
    (north, number), (south, _) = joined("north"), joined("south")
    ticket = link.send(number, WHO, b"for north", 60)
    request = message_pb2.PullObjectRequest(node=south._node, object_id=ticket)
    assert not south._client.PullObject(request).object_found
    south.send(Message(wrapped(b"from south"), reply_to=north.next_message()))
    assert link.receive([ticket]) == {}


@pytest.mark.parametrize("admitted_as", ["south", ""])
def test_a_key_is_good_only_for_the_name_that_it_was_admitted_for(link, admitted_as):
    key = credentials.read_public_key(FOLDER / "sites/south.pub")
    (FOLDER / "keys/south.pub").write_text(f"{key.key} {admitted_as}\n")
    wait_for(lambda: link.site_of.get(key.pem) == admitted_as)
    events = []
    sites = ConnectedSites(link, ServerOptions(sites=NAMES), events.append)
    south, _ = joined("south")
    sites._poll()
    claim = json.dumps({"name": "north", **json.loads(question())}).encode()
    south.send(Message(wrapped(claim), reply_to=south.next_message()))
    sites._poll()
    (notice,) = events
    assert notice.text == f"Ignoring a node that has {admitted_as}'s key, and says it is 'north'."


def test_the_server_shows_which_plan_each_site_has_pinned(link):
    events = []
    sites = ConnectedSites(link, ServerOptions(sites=NAMES), events.append)
    north, number = joined("north")
    sites._poll()
    for plan in (None, "abc", "abc"):
        answer = json.dumps({"name": "north", "plan": plan, **json.loads(question())}).encode()
        north.send(Message(wrapped(answer), reply_to=north.next_message()))
        sites._poll()
        sites._send(number, WHO, question())
    away = ["south", "west"]
    assert events == [Connected(["north"], away, {"north": plan}) for plan in (None, "abc")]


def test_an_idle_site_joins_anew_once_its_file_has_changed(link, monkeypatch):
    monkeypatch.setattr("fedtail.deployment.hosting.fleet_api._HOLD_SECONDS", 0)
    site = node.WarmNode(site_file("north"))
    (FOLDER / "sites/north").mkdir()
    asking = site._connection.next_message
    nodes = []

    def next_message():
        nodes.extend(link.nodes())
        if len(nodes) == 2:
            edit(site_file("north"), label="another")
        if len(nodes) == 3:
            raise ValueError("enough")
        return asking()

    monkeypatch.setattr(site._connection, "next_message", next_message)
    assert site._stay_connected() == "enough"
    assert nodes[0] == nodes[1] != nodes[2]


def test_a_key_has_one_node_and_loses_it_when_it_is_revoked(link):
    north, first = joined("north")
    with pytest.raises(httpx.HTTPStatusError) as refusal:
        joined("north")
    assert "Another process is connected with this key" in node._in_words(refusal.value)
    north.leave(first)
    north, second = joined("north")
    assert link.nodes() == [second] != [first]

    assert command("deploy", "revoke", "north")[0] == 0
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        north.next_message()
    assert link.nodes() == []


def test_a_damaged_key_file_shuts_every_site_out_and_stops_the_run(link):
    joined("north")
    (FOLDER / "keys/south.pub").write_text("damaged")
    with pytest.raises(FedtailError, match=r"Cannot read the admitted keys: .*south\.pub"):
        wait_for(lambda: link.wait(1))
    assert link.nodes() == []


def test_a_damaged_reply_is_a_reason_and_no_crash(link, monkeypatch):
    north, number = joined("north")
    ticket = link.send(number, WHO, b"", 60)
    reply = Message(wrapped(LARGE), reply_to=north.next_message())
    parcel = internals.Parcel.of(reply)
    parcel.objects[parcel.id] = b"damaged"
    monkeypatch.setattr(internals.Parcel, "of", lambda _: parcel)
    north.send(reply)
    assert link.receive([ticket]) == {ticket: "its reply is not a Flower message"}


def test_heartbeats_go_on_after_a_reply_that_is_not_protobuf(link, monkeypatch):
    site = node.WarmNode(site_file("north"))
    site._connection.join()
    statuses = []

    def login_page_at_first(request, send):
        page = httpx.Response(200, text="<html>Log in</html>", request=request)
        response = send(request) if statuses else page
        statuses.append(response.status_code)
        return response

    behind_a_proxy(monkeypatch, site._connection, login_page_at_first)
    monkeypatch.setattr(node, "HEARTBEAT_SECONDS", 0)
    site._online = SimpleNamespace(wait=lambda: len(statuses) < 2)
    site._send_heartbeats()
    assert statuses == [200, 200]


@pytest.mark.parametrize(
    ("failure", "arrives"),
    [(502, False), (503, False), (504, True), (httpx.ReadError("cut"), True)],
)
def test_each_call_of_an_exchange_is_repeated_if_it_fails_on_the_way(
    link, monkeypatch, failure, arrives
):
    north, number = joined("north")
    tried = set()

    def failing_once(request, send):
        if (request.url, request.content) in tried:
            return send(request)
        tried.add((request.url, request.content))
        if arrives:
            send(request)
        if isinstance(failure, Exception):
            raise failure
        return httpx.Response(failure, request=request)

    behind_a_proxy(monkeypatch, north, failing_once)
    ticket = link.send(number, WHO, LARGE, 60)
    echo(north)
    assert link.receive([ticket]) == {ticket: LARGE}


def test_an_upload_may_take_as_long_as_its_request_allows(link, monkeypatch):
    """Each piece takes 1,000 s by the server's clocks, which is longer than a signature lasts."""
    north, number = joined("north")
    monkeypatch.setattr(internals.transfer, "get_num_workers", lambda _: 1)
    clock, limits, checked = SimpleNamespace(now=0), [], threading.Event()
    monkeypatch.setattr(mailboxes, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("fedtail.deployment.hosting.fleet_api.time", mailboxes.time)
    signer = gate._signer
    monkeypatch.setattr(gate, "_signer", lambda headers: (signer(headers), checked.set())[0])

    class SlowBody(httpx.SyncByteStream):
        def __init__(self, content):
            self.content = content

        def __iter__(self):
            yield self.content[:9]
            assert checked.wait(60)
            monkeypatch.setattr(gate, "datetime", clock_ahead(1000))
            clock.now += 1000
            yield self.content[9:]

    def slowly(request, send):
        monkeypatch.setattr(gate, "datetime", datetime)
        if request.url.path.endswith("push-object"):
            checked.clear()
            limits.append(min(request.extensions["timeout"][step] for step in ("write", "read")))
            request.stream = SlowBody(request.content)
        return send(request)

    behind_a_proxy(monkeypatch, north, slowly)
    ticket = link.send(number, WHO, LARGE, 5000)
    echo(north)
    assert link.receive([ticket]) == {ticket: LARGE}
    assert clock.now == 3000
    assert min(limits) > 4000


@pytest.mark.parametrize(
    ("ahead", "told"), [(3, None), (-200, None), (60, "ahead of"), (-3600, "behind")]
)
def test_a_clock_that_is_off_is_named_with_the_limits(link, monkeypatch, ahead, told):
    monkeypatch.setattr("flwr.supernode.node_auth_http_interceptor.now", clock_ahead(ahead).now)
    monkeypatch.setattr(node, "datetime", clock_ahead(ahead))
    problem = node.connection_problem(read_site(site_file("north")))
    if told is None:
        assert problem is None
    else:
        assert problem.startswith("this machine's clock is about")
        assert f"s {told} the server's, and may be at most 5 s ahead or 305 s behind" in problem


def test_a_site_neither_runs_nor_unpacks_a_foreign_app(address):
    texts = scaffold.App.read(FOLDER).files()
    texts[Path("app/fedtail_app/client.py")] += "open('ran', 'w')"
    foreign = SimpleNamespace(files=lambda: texts)
    with coordinator.open_server(FOLDER, foreign, address, silent) as link:
        site = node.WarmNode(site_file("north"))
        ticket = link.send(site._connection.join(), WHO, question(), 60)
        site._connection.send(site._reply(site._connection.next_message()))
        assert "runs only fedtail's own app" in link.receive([ticket])[ticket]
    assert not Path("ran").exists()
    assert not list((FOLDER / "sites").rglob("*.py"))


@pytest.mark.parametrize("step", [["server"], ["site", site_file("north")], ["local"]])
def test_an_untested_flower_is_refused(address, monkeypatch, step):
    monkeypatch.setattr(environment, "version", lambda _: "1.43.0")
    code, _, errors = command("deploy", *step)
    assert (code, "needs Flower 1.42, and 1.43.0 is installed" in errors) == (2, True)
