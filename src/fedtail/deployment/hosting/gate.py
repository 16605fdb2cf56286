"""The one port that a server opens. It passes on the sites' requests, and nothing else.

The SuperLink takes runs and registrations on the same port as the sites' requests, with no login.
So it listens on loopback, behind this.
"""

import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fedtail.config.deployment_options import Address
from fedtail.deployment.hosting.processes import CERTIFICATE, SERVER_KEY
from fedtail.errors import FedtailError

_SITES_REQUEST = re.compile(rb"/v1/fleet/[a-z-]+")
#: Flower cuts a message into pieces of 5 MiB.
_MOST_BYTES = 16 << 20
_NOT_PASSED_ON = {"host", "connection", "content-length", "content-encoding", "transfer-encoding"}
#: Longer than an idle site's pause, which then needs no new handshake.
_KEEP_ALIVE_SECONDS = 30
_STOP_SECONDS = 2


class _Gate:
    def __init__(self, superlink: Address, authority: Path) -> None:
        self._client = httpx.AsyncClient(
            base_url=f"https://{superlink}",
            verify=ssl.create_default_context(cafile=authority),
            trust_env=False,
            timeout=60,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except (httpx.TransportError, ClientDisconnect):
            response = Response(status_code=httpx.codes.BAD_GATEWAY)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        path = request.scope["raw_path"]
        if request.method != "POST" or not _SITES_REQUEST.fullmatch(path):
            return Response(status_code=httpx.codes.FORBIDDEN)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > _MOST_BYTES:
                return Response(status_code=httpx.codes.REQUEST_ENTITY_TOO_LARGE)
        headers = [pair for pair in request.headers.raw if pair[0].decode() not in _NOT_PASSED_ON]
        answer = await self._client.post(path.decode(), content=bytes(body), headers=headers)
        returned = {key: text for key, text in answer.headers.items() if key not in _NOT_PASSED_ON}
        return Response(answer.content, answer.status_code, returned)


@contextmanager
def open_gate(listen: Address, tls: Path, superlink: Address, authority: Path) -> Iterator[None]:
    """Listen with the certificate in the folder `tls`, for as long as the block lasts."""
    config = uvicorn.Config(
        _Gate(superlink, authority),
        ssl_certfile=tls / CERTIFICATE,
        ssl_keyfile=tls / SERVER_KEY,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        server_header=False,
        date_header=False,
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
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
