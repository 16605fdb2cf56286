"""The server's half of Flower's Fleet API, which is all that a node calls.

Flower's SuperLink offers it beside APIs that start code and read messages, and which need no login.
Here those do not exist. Like `internals.py`, this relies on Flower's private code.
"""

import asyncio
import hashlib
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

from flwr.cli.build import build_fab_from_files
from flwr.cli.config_utils import get_fab_metadata
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.supercore.error import ApiErrorCode

from fedtail.deployment.hosting.internals import Parcel
from fedtail.deployment.hosting.mailboxes import Mailboxes, Node
from fedtail.deployment.hosting.scaffold import APP

ACTIVATE, _PULL_MESSAGES = "activate-node", "pull-messages"
#: A call for messages waits this long for one. A node gives up on a call after 30 s.
_HOLD_SECONDS = 15


class RefusedCallError(Exception):
    """Why a call gets no answer: an HTTP status, words, and perhaps Flower's code for the cause."""

    def __init__(self, status: HTTPStatus, detail: str, code: int | None = None) -> None:
        self.status = status
        self.body = {"code": code, "detail": detail}


class FleetApi:
    """Answers the calls of nodes whose signature has been checked. Each sees only its own mail."""

    def __init__(self, mailboxes: Mailboxes, app_files: Mapping[Path, str]) -> None:
        """`app_files` are what a stock SuperNode runs, and what a site compares with its own."""
        self._mailboxes = mailboxes
        self._is_closing = False
        bundle, _ = build_fab_from_files(
            {path.relative_to(APP).as_posix(): text.encode() for path, text in app_files.items()}
        )
        self._app = fab_pb2.Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        #: The calls of a node that has joined, each with its type of request and its handler.
        self._calls: dict[str, tuple[Any, Callable[[Node, Any], Any]]] = {
            "deactivate-node": (fleet_pb2.DeactivateNodeRequest, self._deactivate),
            "send-node-heartbeat": (heartbeat_pb2.SendNodeHeartbeatRequest, _heartbeat),
            "get-run": (run_pb2.GetRunRequest, self._get_run),
            "get-fab": (fab_pb2.GetFabRequest, self._get_fab),
            _PULL_MESSAGES: (fleet_pb2.PullMessagesRequest, _pull_messages),
            "pull-object": (message_pb2.PullObjectRequest, _pull_object),
            "confirm-message-received": (message_pb2.ConfirmMessageReceivedRequest, _confirm),
            "push-messages": (fleet_pb2.PushMessagesRequest, self._push_messages),
            "push-object": (message_pb2.PushObjectRequest, self._push_object),
        }
        self.call_names = {ACTIVATE, *self._calls}

    def check_admitted(self, key: bytes, call: str) -> None:
        """Raise `RefusedCallError` unless the key is admitted."""
        if key in self._mailboxes.site_of:
            return
        detail = "The key is not admitted."
        if call == ACTIVATE:
            code = ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED
            raise RefusedCallError(HTTPStatus.PRECONDITION_FAILED, detail, code)
        raise RefusedCallError(HTTPStatus.UNAUTHORIZED, detail)

    async def answer(self, key: bytes, call: str, body: bytes) -> bytes:
        """Return the answer to a call that was signed with this key."""
        if call == ACTIVATE:
            return self._activate(key, fleet_pb2.ActivateNodeRequest.FromString(body))
        request_type, handle = self._calls[call]
        request = request_type.FromString(body)
        if call == _PULL_MESSAGES:
            await self._wait_for_mail(key, request)
        with self._mailboxes.lock:
            response = handle(self._caller(key, request), request)
        return bytes(response.SerializeToString())

    def close(self) -> None:
        """End the calls that are waiting for a message, and let no other wait."""
        with self._mailboxes.lock:
            self._is_closing = True
            for node in self._mailboxes.joined.values():
                node.ring()

    def _caller(self, key: bytes, request: Any) -> Node:
        """Return the key's node, if that is the one that the request names."""
        named = request.node.node_id if hasattr(request, "node") else request.node_id
        node = self._mailboxes.joined.get(key)
        if node is None or node.id != named:
            raise RefusedCallError(HTTPStatus.UNAUTHORIZED, "This key has no such node.")
        node.heard_at = time.monotonic()
        return node

    async def _wait_for_mail(self, key: bytes, request: Any) -> None:
        with self._mailboxes.lock:
            node = self._caller(key, request)
            if node.inbox or self._is_closing:
                return
            node.ring()  # An earlier call that is still waiting has been given up.
            bell = asyncio.wrap_future(node.bell)
        await asyncio.wait([bell], timeout=_HOLD_SECONDS)

    def _activate(self, key: bytes, request: Any) -> bytes:
        with self._mailboxes.lock:
            self.check_admitted(key, ACTIVATE)
            # `deploy check` learns from this refusal that its key is admitted, without joining.
            if not request.heartbeat_interval:
                code = ApiErrorCode.FLEET_INVALID_HEARTBEAT_INTERVAL
                raise RefusedCallError(HTTPStatus.BAD_REQUEST, "It sends no heartbeats.", code)
            earlier = self._mailboxes.joined.get(key)
            if earlier is not None and earlier.is_online:
                raise RefusedCallError(
                    HTTPStatus.PRECONDITION_FAILED,
                    "Another process is connected with this key, or was within the last minute.",
                    ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED,
                )
            node = self._mailboxes.join(key)
        return bytes(fleet_pb2.ActivateNodeResponse(node_id=node.id).SerializeToString())

    def _deactivate(self, node: Node, _: Any) -> Any:
        (key,) = (key for key, joined in self._mailboxes.joined.items() if joined is node)
        self._mailboxes.drop(key)
        return fleet_pb2.DeactivateNodeResponse()

    def _get_run(self, *_: Any) -> Any:
        name, version = get_fab_metadata(self._app.content)
        run_id = self._mailboxes.run_id
        run = run_pb2.Run(
            run_id=run_id,
            series_id=run_id,
            fab_id=name,
            fab_version=version,
            fab_hash=self._app.hash_str,
        )
        return run_pb2.GetRunResponse(run=run)

    def _get_fab(self, *_: Any) -> Any:
        return fab_pb2.GetFabResponse(fab=self._app)

    def _push_messages(self, node: Node, request: Any) -> Any:
        """Begin to take a reply, and say which pieces are wanted. The session is its ticket."""
        if not (request.messages_list and request.message_object_trees):
            raise RefusedCallError(HTTPStatus.BAD_REQUEST, "The call holds no reply.")
        envelope, tree = request.messages_list[0], request.message_object_trees[0]
        ticket = envelope.metadata.reply_to_message_id
        if ticket not in node.replies:
            return fleet_pb2.PushMessagesResponse()
        node.inbox.pop(ticket, None)
        reply = node.replies[ticket] = Parcel(envelope, tree)
        if not reply.missing():
            self._mailboxes.news.set()
        return fleet_pb2.PushMessagesResponse(objects_to_push=reply.missing(), session_id=ticket)

    def _push_object(self, node: Node, request: Any) -> Any:
        """Store a piece of a reply, however long it took. One that is not wanted is thrown away."""
        reply = node.replies.get(request.session_id)
        if reply is not None and request.object_id in reply.missing():
            reply.objects[request.object_id] = request.object_content
            if not reply.missing():
                self._mailboxes.news.set()
        return message_pb2.PushObjectResponse(stored=True)


def _heartbeat(*_: Any) -> Any:
    return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)


def _pull_messages(node: Node, _: Any) -> Any:
    """Announce the oldest message. It stays until confirmed or answered, so a call can repeat."""
    oldest = list(node.inbox.values())[:1]
    return fleet_pb2.PullMessagesResponse(
        messages_list=[parcel.envelope for parcel in oldest],
        message_object_trees=[parcel.tree for parcel in oldest],
    )


def _pull_object(node: Node, request: Any) -> Any:
    for parcel in node.inbox.values():
        if request.object_id in parcel.objects:
            content = parcel.objects[request.object_id]
            return message_pb2.PullObjectResponse(
                object_found=True, object_available=True, object_content=content
            )
    return message_pb2.PullObjectResponse(object_found=False)


def _confirm(node: Node, request: Any) -> Any:
    node.inbox.pop(request.message_object_id, None)
    return message_pb2.ConfirmMessageReceivedResponse()
