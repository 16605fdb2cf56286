"""Requests and replies as they cross the network. Each is checked against its type on arrival."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field, TypeAdapter
from torch import Tensor

from fedtail import codec
from fedtail.data.dataset import Form
from fedtail.sums.arguments import DIGEST_BYTES, LARGE_BYTES, digest_of, map_tensors
from fedtail.sums.masks import Greet, Masked, statistics_in
from fedtail.sums.statistic import Reply, Request, Statistic, Tensors

#: It names a folder at each site, so it can be nothing but hexadecimal digits.
RunName = Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")]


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
    """The run is over. Keep its model, and drop your decoded samples and any keys for masks."""

    name = "close"

    #: The model file's metadata as JSON, and its tensors. The run of one fold sends none.
    metadata: str | None = None
    tensors: Tensors = field(default_factory=dict)
    personal: Tensors = field(default_factory=dict)
    #: The names of the runs in which the site's samples were scored out of fold.
    folds: tuple[RunName, ...] = ()


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
_CONTROL = {kind.name: kind for kind in (Ready, Stop, Close, Greet, Masked)}
#: The only key of a dict that stands for a large argument. Its value is the argument's digest.
_ARGUMENT = "argument with the digest"
_CHECKED = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


def argument_name(tensor: Tensor) -> str:
    """Return the name by which a large argument is known once it has been sent."""
    return digest_of(tensor)[:DIGEST_BYTES]


def request_name(requests: Sequence[Request]) -> str:
    """Return what the logs call an exchange: the name of its first statistic, if it has any."""
    return (statistics_in(requests[0]) or requests)[0].name


@dataclass(frozen=True)
class Encoded:
    """A request's name and fields, and the large arguments that were taken out of those."""

    name: str
    fields: dict[str, Any]
    arguments: dict[str, Tensor]


def encoded(request: Request) -> Encoded:
    """Return a request in the form that a `Message` holds."""
    arguments: dict[str, Tensor] = {}

    def by_name(tensor: Tensor) -> Any:
        if tensor.nbytes < LARGE_BYTES:
            return tensor
        name = argument_name(tensor)
        arguments[name] = tensor
        return {_ARGUMENT: name}

    if isinstance(request, Masked):
        inner = [encoded(statistic) for statistic in request.inner]
        arguments = {name: tensor for part in inner for name, tensor in part.arguments.items()}
        fields = _adapter(Masked).dump_python(replace(request, inner=[]))
        fields["inner"] = [(part.name, part.fields) for part in inner]
    else:
        fields = _adapter(type(request)).dump_python(request)
        if request.sends_once():
            fields = map_tensors(fields, by_name)
    return Encoded(request.name, fields, arguments)


@dataclass(frozen=True)
class Subject:
    """What an exchange is about. A site's answer repeats it."""

    __pydantic_config__ = _CHECKED

    run: RunName
    round: int
    #: The name of the first request.
    request: str


@dataclass(frozen=True)
class Message:
    """From the server: requests to carry out in order, and what a site needs for them."""

    __pydantic_config__ = _CHECKED

    subject: Subject
    #: Each request's name and fields.
    requests: list[tuple[str, dict[str, Any]]]
    #: The large arguments that the site has not had before.
    arguments: list[Tensor] = field(default_factory=list)
    #: During set-up, the `Terms` as JSON. Afterwards the `JobTerms`, until the site has them.
    terms: str | None = None
    #: Whether the schema is still being agreed, and then any form that the samples must take.
    is_set_up: bool = False
    form: Form | None = None
    #: The run's `Plan` as JSON. It comes with the terms.
    plan: str | None = None
    #: Who runs the server, as that states it. It is for the site's log.
    operator: str = ""

    @classmethod
    def of(
        cls, subject: Subject, parts: Sequence[Encoded], stored: Collection[str] = (), **more: Any
    ) -> "Message":
        """Return the message for a site that has already `stored` the arguments of these names."""
        arguments = {name: tensor for part in parts for name, tensor in part.arguments.items()}
        new = [tensor for name, tensor in arguments.items() if name not in stored]
        return cls(subject, [(part.name, part.fields) for part in parts], new, **more)

    def opened(
        self, statistics: Mapping[str, type[Statistic]], argument: Callable[[str], Tensor]
    ) -> list[Request]:
        """Return the requests. Raises ValueError or KeyError for one that the run does not have.

        `argument` gives a large argument by its name.
        """

        def filled_in(value: Any) -> Any:
            if isinstance(value, dict) and value.keys() == {_ARGUMENT}:
                return argument(value[_ARGUMENT])
            if isinstance(value, dict):
                return {key: filled_in(item) for key, item in value.items()}
            return type(value)(map(filled_in, value)) if isinstance(value, list | tuple) else value

        def checked(kinds: Mapping[str, type[Request]], name: str, fields: Any) -> Request:
            request: Request = _adapter(kinds[name]).validate_python(fields)
            if isinstance(request, Masked):
                return replace(request, inner=[checked(statistics, *one) for one in request.inner])
            return request

        kinds = {**statistics, **_CONTROL}
        return [checked(kinds, name, filled_in(fields)) for name, fields in self.requests]


@dataclass(frozen=True)
class Response:
    """From a site: a reply to each request, or why there is none."""

    __pydantic_config__ = _CHECKED

    site: str
    subject: Subject | None
    replies: list[Reply] = field(default_factory=list)
    error: str | None = None


def encode(sent: Message | Response) -> bytes:
    """Return the bytes of a message or a response."""
    return codec.dumps(_adapter(type(sent)).dump_python(sent))


_Kind = TypeVar("_Kind", Message, Response)


def decode(kind: type[_Kind], content: bytes) -> _Kind:
    """Return what `encode` was given, or raise ValueError."""
    sent: _Kind = _adapter(kind).validate_python(codec.loads(content, "A message"))
    return sent
