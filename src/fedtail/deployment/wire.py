"""Requests and replies as they cross the network. Each is checked against its type on arrival."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fedtail.data.dataset import Form
from fedtail.federation.messages import REQUESTS, Message, Reply, Request
from fedtail.federation.protected.masked import Greet, Masked
from fedtail.store import codec


@dataclass(frozen=True)
class Outline(Request):
    """First of all: what shape has your data? A simulation's reader sees that for itself."""

    name = "outline"


@dataclass(frozen=True)
class CountPatients(Request):
    """Before any sum: which of your classes and columns of text do enough patients share?"""

    name = "count patients"


@dataclass(frozen=True)
class Ready(Request):
    """Before any site is charged: can you read your data, and does your ledger allow this run?"""

    name = "ready"


@dataclass(frozen=True)
class Stop(Request):
    """The run cannot start, for this reason."""

    name = "stop"
    reason: str


@dataclass(frozen=True)
class Close(Request):
    """The run is over, and did not end with a scoring. Drop your decoded samples."""

    name = "close"


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
_OF_DEPLOYMENTS = (Outline, CountPatients, Ready, Stop, Close, Greet, Masked)
_KINDS = REQUESTS | {kind.name: kind for kind in _OF_DEPLOYMENTS}
#: Names the letter that greets sites before training. The job's own greeting has its usual name.
FIRST_GREETING = "first greeting"
#: In a reply to `Outline`: that some sample has several labels, or none.
MULTI_LABEL = "several labels"


@dataclass(frozen=True)
class Subject(Message):
    """What an exchange is about. A site's answer repeats it."""

    run: str
    round: int
    #: The name of the first request.
    request: str


@dataclass(frozen=True)
class Letter(Message):
    """From the server: requests to carry out in order, and what a site needs for them."""

    subject: Subject
    #: Each request's name and fields.
    requests: list[tuple[str, dict[str, Any]]]
    #: During set-up, the `Terms` as JSON. Afterwards the `JobTerms`, until the site has them.
    terms: str | None = None
    #: During set-up, once it is agreed: the form that the samples must take.
    form: Form | None = None

    def opened(self) -> list[Request]:
        """Return the requests. Raises ValueError or KeyError for one that is not known."""
        return [_opened(name, fields) for name, fields in self.requests]


@dataclass(frozen=True)
class Response(Message):
    """From a site: a reply to each request, or why there is none."""

    site: str
    subject: Subject | None
    replies: list[Reply] = field(default_factory=list)
    error: str | None = None


def enclosed(*requests: Request) -> list[tuple[str, dict[str, Any]]]:
    """Return requests in the form that a `Letter` holds."""
    return list(map(_enclosed, requests))


def _enclosed(request: Request) -> tuple[str, dict[str, Any]]:
    if isinstance(request, Masked):
        request = replace(request, inner=_enclosed(request.inner))
    return request.name, _adapter(type(request)).dump_python(request)


def _opened(name: str, fields: dict[str, Any]) -> Request:
    request: Request = _adapter(_KINDS[name]).validate_python(fields)
    if isinstance(request, Masked):
        return replace(request, inner=_opened(*request.inner))
    return request


def encode(message: Letter | Response) -> bytes:
    """Return a message's bytes."""
    return codec.dumps(_adapter(type(message)).dump_python(message))


_Message = TypeVar("_Message", Letter, Response)


def decode(kind: type[_Message], content: bytes) -> _Message:
    """Return the message that `encode` was given, or raise ValueError."""
    message: _Message = _adapter(kind).validate_python(codec.loads(content, "A message"))
    return message
