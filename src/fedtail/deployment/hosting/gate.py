"""The one port that a server opens. It takes the signed calls of admitted sites, and no others.

The calls are those of Flower's Fleet API. There is no API that starts a run, so another account on
the server's machine can do no more than a stranger on the network. A site's key is good only for
its own name.

- A site's clock may be at most 5 s ahead of the server's, and 305 s behind.
- A second process with a site's key is refused until the first has left, or has been silent for a
  minute.
- If a file in `keys` is damaged, the server shuts every site out and stops. It can resume.
"""

import asyncio
import socket
import threading
from base64 import b64decode
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

import uvicorn
from cryptography.exceptions import UnsupportedAlgorithm
from flwr.common.constant import TIMESTAMP_HEADER
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE
from google.protobuf.message import DecodeError
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from fedtail.config.deployment_options import Address
from fedtail.deployment.hosting.environment import CERTIFICATE, SERVER_KEY
from fedtail.deployment.hosting.fleet_api import FleetApi, RefusedCallError
from fedtail.deployment.hosting.internals import MOST_SECONDS_AHEAD, MOST_SECONDS_BEHIND
from fedtail.errors import FedtailError

#: Flower cuts a message into pieces of 5 MiB.
_MOST_BYTES = 16 << 20
#: Longer than the pause between a site's heartbeats, which then need no new handshake.
_KEEP_ALIVE_SECONDS = 30
_STOP_SECONDS = 2


class _Gate:
    def __init__(self, api: FleetApi) -> None:
        self._api = api
        self._calls = {f"/v1/fleet/{name}".encode(): name for name in api.call_names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            answer = await self._answer(Request(scope, receive))
            response = Response(answer, media_type=PROTOBUF_MEDIA_TYPE)
        except RefusedCallError as refusal:
            response = JSONResponse(refusal.body, refusal.status)
        except (DecodeError, ClientDisconnect):
            response = Response(status_code=HTTPStatus.BAD_REQUEST)
        except asyncio.CancelledError:  # The server is stopping.
            response = Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> bytes:
        call = self._calls.get(request.scope["raw_path"])
        if request.method != "POST" or call is None:
            raise RefusedCallError(HTTPStatus.FORBIDDEN, "Only the calls of sites are taken here.")
        # Before the body is read: a slow upload would outlast its signature.
        key = _signer(request.headers)
        self._api.check_admitted(key, call)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _MOST_BYTES:
                raise RefusedCallError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "It is too large.")
        return await self._api.answer(key, call, bytes(body))


def _signer(headers: Headers) -> bytes:
    """Return the public key that has signed the present time, or raise `RefusedCallError`."""
    try:
        key = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER])
        signature = b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
        signed_time = headers[TIMESTAMP_HEADER]
        ahead = (datetime.fromisoformat(signed_time) - datetime.now(UTC)).total_seconds()
        is_genuine = verify_signature(bytes_to_public_key(key), signed_time.encode(), signature)
    except (KeyError, ValueError, TypeError, AttributeError, UnsupportedAlgorithm):
        is_genuine = False
    if not is_genuine:
        raise RefusedCallError(HTTPStatus.UNAUTHORIZED, "The call has no valid signature.")
    if not -MOST_SECONDS_BEHIND < ahead < MOST_SECONDS_AHEAD:
        raise RefusedCallError(HTTPStatus.UNAUTHORIZED, "The node's clock is not the server's.")
    return key


@contextmanager
def open_gate(listen: Address, tls: Path, api: FleetApi) -> Iterator[None]:
    """Listen with the certificate in the folder `tls`, for as long as the block lasts."""
    config = uvicorn.Config(
        _Gate(api),
        ssl_certfile=tls / CERTIFICATE,
        ssl_keyfile=tls / SERVER_KEY,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        server_header=False,
        date_header=True,  # A site whose clock is off learns that from it.
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_STOP_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise FedtailError(f"Cannot use the certificate and key in {tls}: {error}") from None
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        listener = socket.create_server((listen.host, listen.port), family=family)
    except OSError as error:
        raise FedtailError(f"Cannot listen on {listen}: {error}. Choose with --listen.") from None
    # Connections inherit this. Without it, each small answer waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        api.close()
        # It would otherwise wait for each idle connection to be closed from the other end.
        server.force_exit = True
        server.should_exit = True
        thread.join()
