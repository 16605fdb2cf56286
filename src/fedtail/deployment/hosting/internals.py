"""Flower's messages and a site's calls, through Flower's private code. See `require_flower`.

A stock SuperNode sleeps for seconds between messages, and installs and imports the server's app in
a new process for each. This speaks the same protocol from one process, and never opens the app.
"""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app import Metadata
from flwr.app.message import Message
from flwr.app.message.message import make_message, remove_content_from_message
from flwr.common.constant import SUPERLINK_NODE_ID, SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, node_pb2, run_pb2
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedtail.deployment.hosting.grid_link import wrapped

#: After any of these, a site joins again. A response that is not Flower's is a ValueError.
CONNECTION_ERRORS = (
    httpx.HTTPError,
    ValueError,
    transfer.ObjectPullError,
    transfer.ObjectPushError,
)
#: A server takes a node for dead after twice this without a heartbeat.
HEARTBEAT_SECONDS = 30
#: How far a site's clock may be from the server's, since it signs the time of each call.
MOST_SECONDS_AHEAD = SYSTEM_TIME_TOLERANCE
MOST_SECONDS_BEHIND = TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
#: Flower waits a second for a message whose content is a moment behind it.
_FIRST_WAIT_SECONDS = 0.03
#: A call that fails on the way is tried so often, with this pause, before it is given up.
_TRIES, _PAUSE_SECONDS = 10, 2
#: A message up to this size also travels within its envelope. Flower's own programs ignore that.
_SMALL_BYTES = 256 << 10
#: A proxy answers with these when it cannot reach the server.
_PROXY_FAILURES = (502, 503, 504)
#: The calls that are not repeated. Their callers try again, or need no answer.
_TRIED_ONCE = (
    fleet_pb2.ActivateNodeRequest,
    fleet_pb2.DeactivateNodeRequest,
    heartbeat_pb2.SendNodeHeartbeatRequest,
)


def hasten_pulls() -> None:
    """Make this process's grid look again at once for a reply that is still arriving."""
    defaults = transfer.pull_objects.__kwdefaults__
    assert defaults is not None
    defaults["initial_backoff"] = _FIRST_WAIT_SECONDS


@dataclass
class Parcel:
    """A message as it travels: an envelope, and a tree of objects that are carried one by one.

    A small message is whole in its envelope, which spares an exchange seven of its nine calls.
    """

    envelope: message_pb2.Message
    tree: message_pb2.ObjectTree
    #: The objects that are here, by their ids.
    objects: dict[str, bytes] = field(default_factory=dict)

    @classmethod
    def of(cls, message: Message) -> "Parcel":
        """Return a whole message's parcel."""
        with objects.no_object_id_recompute():
            message.metadata.__dict__["_message_id"] = message.object_id
            nested = objects.get_all_nested_objects(message)
            pieces = {name: piece.deflate() for name, piece in nested.items()}
            tree = objects.get_object_tree(message)
        if sum(map(len, pieces.values())) > _SMALL_BYTES:
            message = remove_content_from_message(message)
        return cls(message_to_proto(message), tree, pieces)

    @property
    def id(self) -> str:
        return self.tree.object_id

    @cached_property
    def object_ids(self) -> set[str]:
        return {branch.object_id for branch in objects.iterate_object_tree(self.tree)}

    def missing(self) -> set[str]:
        """Return the ids of the objects that have yet to come."""
        if self.envelope.content.items:
            return set()
        return self.object_ids - self.objects.keys()

    def message(self) -> Message:
        """Return the message. That uses the objects up."""
        if self.envelope.content.items:
            return message_from_proto(self.envelope)
        message = transfer.inflate_object_from_contents(self.id, self.objects)
        if not isinstance(message, Message):
            raise ValueError("The parcel holds no message.")
        message.metadata.__dict__["_message_id"] = self.id
        return message


def request_parcel(run: int, node: int, kind: str, content: bytes, seconds: float) -> Parcel:
    """Return the parcel of a server's request that lapses after some seconds."""
    metadata = Metadata(
        run_id=run,
        message_id="",
        src_node_id=SUPERLINK_NODE_ID,
        dst_node_id=node,
        reply_to_message_id="",
        group_id="",
        created_at=time.time(),
        ttl=seconds,
        message_type=f"query.{kind}",
    )
    return Parcel.of(make_message(metadata, wrapped(content)))


class _Persistence:
    """Repeats a call that fails on the way, and gives an upload the time that its request gave."""

    def __init__(self) -> None:
        self.upload_seconds = 0.0

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        if isinstance(context.message, message_pb2.PushObjectRequest):
            limits = context.request.extensions["timeout"]
            for step in ("write", "read"):
                limits[step] = max(limits[step], self.upload_seconds)
        repeats = 0 if isinstance(context.message, _TRIED_ONCE) else _TRIES - 1
        headers = context.request.headers
        for _ in range(repeats):
            # Each try is signed afresh, and the signer refuses to replace a signature.
            context.request.headers = headers.copy()
            try:
                response = call_next(context)
            except httpx.ConnectError:
                raise  # The server has stopped, and has forgotten this node.
            except httpx.TransportError:
                pass
            else:
                if response.status_code not in _PROXY_FAILURES:
                    return response
            time.sleep(_PAUSE_SECONDS)
        context.request.headers = headers
        return call_next(context)


class NodeConnection:
    """A site's connection to its server, over TLS and signed with its key."""

    def __init__(self, address: str, authority: str | None, key: EllipticCurvePrivateKey) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        trusted = None if authority is None else authority.encode()
        self._persistence = _Persistence()
        self._client = FleetHttpClient.from_server_address(
            address, False, trusted, [self._persistence, signer]
        )
        self._public_key = public_key_to_bytes(key.public_key())
        self._node = node_pb2.Node()

    def is_admitted(self) -> bool:
        """Return whether the server knows the key, without joining."""
        # It looks the key up before it refuses a heartbeat of zero seconds.
        try:
            self._client.ActivateNode(fleet_pb2.ActivateNodeRequest(public_key=self._public_key))
        except httpx.HTTPStatusError as refusal:
            error = FlowerError.from_json(refusal.response.text)
            if error is None or refusal.response.status_code == httpx.codes.UNAUTHORIZED:
                raise
            return bool(error.code == ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL)
        return True

    def join(self) -> int:
        """Go online, and return the node's id."""
        request = fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=HEARTBEAT_SECONDS
        )
        self._node = node_pb2.Node(node_id=self._client.ActivateNode(request).node_id)
        return self._node.node_id

    def leave(self, node: int) -> None:
        """Take this key's node offline, if it is online and the server can be reached."""
        with suppress(*CONNECTION_ERRORS):
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    def send_heartbeat(self) -> None:
        """Tell the server that the node is alive, if it can be reached."""
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_SECONDS
        )
        with suppress(*CONNECTION_ERRORS):
            self._client.SendNodeHeartbeat(request)

    def next_message(self) -> Message | None:
        """Return the next message for this node, or None. The server may wait for one first."""
        found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        if not found.messages_list:
            return None
        parcel = Parcel(found.messages_list[0], found.message_object_trees[0])
        if not parcel.missing():
            return parcel.message()
        run = parcel.envelope.metadata.run_id
        pull = calls.make_pull_object_fn_protobuf(self._client.PullObject, self._node, run)
        parcel.objects = transfer.pull_objects(
            list(parcel.object_ids), pull, initial_backoff=_FIRST_WAIT_SECONDS
        )
        confirmation = message_pb2.ConfirmMessageReceivedRequest(
            node=self._node, run_id=run, message_object_id=parcel.id
        )
        self._client.ConfirmMessageReceived(confirmation)
        return parcel.message()

    def app_bundle(self, run: int) -> bytes:
        """Return the zip file of a run's app."""
        app = self._client.GetRun(run_pb2.GetRunRequest(node=self._node, run_id=run)).run.fab_hash
        request = fab_pb2.GetFabRequest(node=self._node, hash_str=app, run_id=run)
        return self._client.GetFab(request).fab.content

    def send(self, reply: Message) -> None:
        """Send the reply to a message."""
        parcel = Parcel.of(reply)
        self._persistence.upload_seconds = reply.metadata.ttl
        request = fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[parcel.envelope], message_object_trees=[parcel.tree]
        )
        session = self._client.PushMessages(request)
        push = calls.make_push_object_fn_protobuf(
            self._client.PushObject, self._node, reply.metadata.run_id, session.session_id
        )
        wanted = parcel.object_ids.intersection(session.objects_to_push)
        transfer.push_object_contents_from_iterable(
            ((name, parcel.objects[name]) for name in wanted), push
        )
