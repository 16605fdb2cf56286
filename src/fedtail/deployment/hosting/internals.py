"""All that fedtail uses of Flower's private code. Import it only if `flower_is_tested()`.

A stock SuperNode sleeps for seconds between messages, and installs and imports the server's app in
a new process for each. This speaks the same protocol from one process, and never opens the app.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from flwr.app.message import Message, remove_content_from_message
from flwr.common.serde import message_to_proto
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, node_pb2, run_pb2
from flwr.supercore.error import ApiErrorCode, FlowerError
from flwr.supercore.inflatable import inflatable_object as objects
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

#: After any of these, a site joins again. A response that is not Flower's is a ValueError.
CONNECTION_ERRORS = (
    httpx.HTTPError,
    ValueError,
    transfer.ObjectPullError,
    transfer.ObjectPushError,
)
#: The SuperLink takes a node for dead after twice this without a heartbeat.
HEARTBEAT_SECONDS = 30
#: Flower waits a second for a message whose content is a moment behind it.
_FIRST_WAIT_SECONDS = 0.03
#: A transfer that the network breaks is tried so often, with this pause, before it is given up.
_TRIES, _PAUSE_SECONDS = 10, 2


def hasten_pulls() -> None:
    """Make this process's grid look again at once for a reply that is still arriving."""
    defaults = transfer.pull_objects.__kwdefaults__
    assert defaults is not None
    defaults["initial_backoff"] = _FIRST_WAIT_SECONDS


class NodeConnection:
    """A site's connection to the SuperLink, over TLS and signed with its key."""

    def __init__(self, address: str, authority: str | None, key: EllipticCurvePrivateKey) -> None:
        signer = NodeAuthHttpInterceptor(key, key.public_key())
        trusted = None if authority is None else authority.encode()
        self._client = FleetHttpClient.from_server_address(address, False, trusted, [signer])
        self._public_key = public_key_to_bytes(key.public_key())
        self._node = node_pb2.Node()

    def is_admitted(self) -> bool:
        """Return whether the SuperLink knows the key, without joining."""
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
        """Take this key's node offline, if it is online and the SuperLink can be reached."""
        with suppress(httpx.HTTPError):
            self._client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(node_id=node))

    def send_heartbeat(self) -> None:
        """Tell the SuperLink that the node is alive, if it can be reached."""
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=HEARTBEAT_SECONDS
        )
        with suppress(httpx.HTTPError):
            self._client.SendNodeHeartbeat(request)

    def next_message(self) -> Message | None:
        """Return the next message for this node, or None if none is waiting."""
        found = self._client.PullMessages(fleet_pb2.PullMessagesRequest(node=self._node))
        if not found.messages_list:
            return None
        run, tree = found.messages_list[0].metadata.run_id, found.message_object_trees[0]
        pull = partial(_persistently, self._client.PullObject)
        confirm = partial(_persistently, self._client.ConfirmMessageReceived)
        message = transfer.pull_and_inflate_object_from_tree(
            tree,
            calls.make_pull_object_fn_protobuf(pull, self._node, run),
            calls.make_confirm_message_received_fn_protobuf(confirm, self._node, run),
            return_type=Message,
            initial_backoff=_FIRST_WAIT_SECONDS,
        )
        message.metadata.__dict__["_message_id"] = tree.object_id
        return message

    def app_bundle(self, run: int) -> bytes:
        """Return the zip file of a run's app."""
        app = self._client.GetRun(run_pb2.GetRunRequest(node=self._node, run_id=run)).run.fab_hash
        request = fab_pb2.GetFabRequest(node=self._node, hash_str=app, run_id=run)
        return self._client.GetFab(request).fab.content

    def send(self, reply: Message) -> None:
        """Send the reply to a message."""
        with objects.no_object_id_recompute():
            reply.metadata.__dict__["_message_id"] = reply.object_id
            envelope = remove_content_from_message(reply) if reply.has_content() else reply
            request = fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[message_to_proto(envelope)],
                message_object_trees=[objects.get_object_tree(reply)],
            )
            session = _persistently(self._client.PushMessages, request)
            push = partial(_persistently, self._client.PushObject)
            transfer.push_objects(
                objects.get_all_nested_objects(reply),
                calls.make_push_object_fn_protobuf(
                    push, self._node, reply.metadata.run_id, session.session_id
                ),
                object_ids_to_push=set(session.objects_to_push),
            )


def _persistently(call: Callable[[Any], Any], request: Any) -> Any:
    for _ in range(_TRIES - 1):
        with suppress(httpx.TransportError):
            return call(request)
        time.sleep(_PAUSE_SECONDS)
    return call(request)
