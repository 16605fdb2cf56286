"""The server's side of a round. It names no method and sees no sample."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fedtail.errors import DivergedError, FedtailError, listing, unknown
from fedtail.federation.disclosure import part_item
from fedtail.federation.job import Job
from fedtail.federation.messages import (
    HEAD_GRADIENT,
    TRAINED_MODEL,
    Broadcast,
    Query,
    Request,
    Train,
    Upload,
    finite,
)
from fedtail.federation.packing import with_ties_settled
from fedtail.federation.totals import Clients, Total
from fedtail.hardware import seeded
from fedtail.methods.hook_checks import (
    HookError,
    checked_model,
    checked_model_tensors,
    checked_tensors,
)
from fedtail.methods.method import Method
from fedtail.methods.tail import Tail
from fedtail.methods.views import Answers, Rows, Server, Tensors
from fedtail.models.classifier import HEAD_WEIGHT
from fedtail.seeds import generator

#: Each part's view of the server, by the part's name.
Views = Mapping[str, Server]


@dataclass
class ServerState:
    """All that the server carries from one round to the next."""

    model: Tensors
    parts: dict[str, dict[str, Any]] = field(default_factory=dict)
    round: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    samples: int = 0


@dataclass(frozen=True)
class RoundRecord:
    """What happened to each participant in one round."""

    broadcast: Broadcast
    #: Its weight before any intervention.
    proposed: Mapping[str, float]
    #: Its share of the average. Zero if it was dropped or left out.
    weights: Mapping[str, float]
    dropped: frozenset[str] = frozenset()
    #: Clients that were left out: for NaN or infinity, or because they are `absent`.
    invalid: frozenset[str] = frozenset()
    #: Clients whose report or model did not arrive.
    absent: frozenset[str] = frozenset()
    columns: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Stage:
    """The point of a round at which parts ask their questions."""

    before_training: bool = False
    #: Whether the answers shape the saved model for good, so that no client may be missing.
    everyone: bool = False


class Federation:
    """Runs rounds of a job on any `Clients`, and calls the parts' server sides."""

    def __init__(
        self,
        job: Job,
        tail: Tail,
        state: ServerState,
        clients: Clients,
        warn: Callable[[str], None],
    ) -> None:
        self.job = job
        self.state = state
        self.clients = clients
        #: The queries and scorings that lacked some client, until whoever records them takes them.
        self.partial_totals: list[tuple[Request, Total]] = []
        #: The clients' personal tensors by round, for the last round in which they were gathered.
        self.personal: dict[int, Tensors] = {}
        self._tail = tail
        self._warn = warn
        self._stage = _Stage()

    def run_round(self) -> RoundRecord:
        """Broadcast, train, weigh, collect and update."""
        job, state = self.job, self.state
        broadcast, views = self.open_round()
        if not job.method.trains_in_rounds:
            return self._close_without_training(broadcast)
        names = next(iter(views.values())).participants

        reports = self._train(broadcast, names, views)
        proposed, weights = weigh(job.method, job.seed, list(reports.contributors), views)
        uploads = self._collect(broadcast.round, weights, views)
        if not uploads.contributors:
            raise _diverged(broadcast.round, names)
        shares = dict.fromkeys(weights, 0.0)
        for name in uploads.contributors:
            shares[name] = weights[name] / uploads.weight

        mean = uploads.mean(TRAINED_MODEL)
        if job.training.precision != "float64":
            mean = with_ties_settled(mean)
        updated = job.packing.unpack(mean)
        for part in job.method.using("update"):
            views[part].weights = shares
            updated = checked_model(part, self._call("update", part, views, updated), state.model)
        state.model = _dense(updated)
        state.parts = _dense(state.parts)
        state.round = broadcast.round
        absent = frozenset(reports.absent + uploads.absent)
        return RoundRecord(
            broadcast=broadcast,
            proposed=proposed,
            weights={name: shares.get(name, 0.0) for name in names},
            dropped=frozenset(name for name, weight in weights.items() if weight == 0),
            invalid=absent.union(reports.invalid, uploads.invalid),
            absent=absent,
            columns={key: cells for view in views.values() for key, cells in view.columns.items()},
        )

    def open_round(self) -> tuple[Broadcast, Views]:
        """Return what clients receive in the next round, and each part's view of that round."""
        job, number = self.job, self.state.round + 1
        if number == 1 and job.method.using("before_rounds") and not job.fits_alone:
            self._stage = _Stage(everyone=True)
            views = self._views(0, "before rounds")
            for part in job.method.using("before_rounds"):
                self._call("before_rounds", part, views)
        self._stage = _Stage(before_training=True)
        views = self._views(number, "round", self._sample(number))
        announced = {
            part: checked_tensors(part, "announce", self._call("announce", part, views))
            for part in job.method.using("announce")
        }
        self._stage = _Stage()
        model = {name: tensor.clone() for name, tensor in self.state.model.items()}
        return Broadcast(number, model, next(iter(views.values())).tail, _dense(announced)), views

    def served(self, final: bool = False) -> Tensors:
        """Return the model to score or save: the global one, with whatever parts replace in it."""
        job, state = self.job, self.state
        self._stage = _Stage(everyone=final)
        views = self._views(state.round, "serve")
        model = dict(state.model)
        if job.fits_alone:
            return model
        # A server step may serve a whole model, which the other parts then build on.
        serving = job.method.using("serve")
        for part in sorted(serving, key=lambda name: serving[name].slot != "server step"):
            views[part].model = model
            returned = self._call("serve", part, views)
            known = job.companion_tensors | model
            model = model | checked_model_tensors(part, "serve", returned, known, job.resizable)
        model = job.companion_tensors | model
        if not finite(model.values()):
            raise DivergedError(f"The model after round {state.round} holds NaN or infinity.")
        return model

    def account(self, request: Request, total: Total) -> None:
        """Count a query's or a scoring's traffic, and note whether some client is missing."""
        self._count_traffic(total)
        if total.absent:
            self.partial_totals.append((request, total))

    def _count_traffic(self, total: Total) -> None:
        self.state.bytes_down += total.bytes_down
        self.state.bytes_up += total.bytes_up

    def _sample(self, number: int) -> list[str]:
        order = self.job.order
        rng = generator(self.job.seed, "participants", number)
        chosen = rng.choice(len(order), self.job.participants, replace=False)
        return [order[index] for index in sorted(chosen.tolist())]

    def _train(self, broadcast: Broadcast, names: Sequence[str], views: Views) -> Total:
        """Have the participants train, and show each part its valid reports and summed tallies."""
        total = self.clients.total(Train(broadcast), names)
        self._count_traffic(total)
        self.state.samples += total.samples
        if not total.contributors:
            raise _diverged(broadcast.round, names)
        gradients = {name: sent[HEAD_WEIGHT] for name, sent in total.shown(HEAD_GRADIENT).items()}
        for part, view in views.items():
            view.head_gradients = gradients
            view.totals = total.sums.get(part, {})
            view.reports = total.shown(part)
        return total

    def _collect(self, number: int, weights: Mapping[str, float], views: Views) -> Total:
        """Sum the models of the clients that have a weight, and show them to parts that ask."""
        watchers = self.job.method.needing("uploads")
        names = [name for name, weight in weights.items() if weight > 0]
        request = Upload(number, shown=bool(watchers))
        if self.job.method.secure and self.job.method.using("report"):
            head_at = self.job.packing.start_of(HEAD_WEIGHT)
            request = Upload(number, head=self.state.model[HEAD_WEIGHT], head_at=head_at)
        total = self.clients.total(request, names, weights=weights)
        self._count_traffic(total)
        if request.head is not None:
            for view in views.values():
                view.mean_head_gradient = total.mean(TRAINED_MODEL)[HEAD_GRADIENT]
        if watchers:
            uploads = {}
            for name, packed in total.shown(TRAINED_MODEL).items():
                total.add(TRAINED_MODEL, packed, weights[name])
                uploads[name] = self.job.packing.unpack(packed)
            for part in watchers:
                views[part].uploads = uploads
        return total

    def _close_without_training(self, broadcast: Broadcast) -> RoundRecord:
        """End the one round of a method that does not train. Every sample counts alike."""
        sizes = self.job.task.sizes
        samples = sum(sizes.values())
        shares = {name: size / samples for name, size in sizes.items()}
        self.state.parts = _dense(self.state.parts)
        self.state.round = broadcast.round
        return RoundRecord(broadcast, proposed=shares, weights=shares)

    def _views(self, number: int, purpose: str, participants: Sequence[str] = ()) -> Views:
        job, state = self.job, self.state
        tail = None
        if job.method.needing("tail"):
            tail = self._tail.mask(state.model, len(job.task.classes))
        views = {}
        for name, part in job.method.parts.items():
            optional = part.optional_disclosures()
            view = Server(
                job.task,
                number,
                state.parts.setdefault(name, {}),
                state.model,
                job.parameters,
                tail,
                generator(job.seed, purpose, name, number),
                participants=tuple(participants),
                rate=job.rate(number),
                withheld=frozenset(k for k in optional if part_item(name, k) not in job.allowed),
                _warn=self._warn,
            )
            view._query = partial(self._query, name, view)
            views[name] = view
        return views

    def _call(self, hook: str, part: str, views: Views, *arguments: object) -> object:
        return call(self.job.method, self.job.seed, hook, part, views[part], *arguments)

    def _query(
        self, part: str, view: Server, announced: Tensors, rows: Rows, asked: Sequence[str] | None
    ) -> Answers:
        announced = _dense(checked_tensors(part, "query", announced))
        broadcast = Broadcast(view.round, dict(view.model), view.tail, {part: announced})
        request = Query(broadcast, part, rows, self._stage.before_training)
        names = self._respondents(part, rows, asked)
        total = self.clients.total(request, names, everyone=self._stage.everyone)
        self.account(request, total)
        if total.invalid:
            raise DivergedError(
                f"In round {view.round}, {listing(total.invalid, 5)} answered {part} with NaN or "
                "infinity."
            )
        answers = Answers(total.sums.get(part, {}))
        stand_ins = self.clients.stand_ins
        answers.contributors = tuple(name for name in total.contributors if name not in stand_ins)
        return answers

    def _respondents(self, part: str, rows: Rows, asked: Sequence[str] | None) -> list[str]:
        """Return who has the rows that a part asks about, in the order of summing."""
        job = self.job
        names = job.order
        if rows == "validation" and part in job.method.needing("validation rows"):
            holders = [name for name, sizes in self.clients.held_out.items() if rows in sizes]
            names = [name for name in job.order if name in holders]
            if job.has_global_model:
                names += [name for name in holders if name in self.clients.stand_ins]
        elif rows != "training":
            raise HookError(
                f"{part} asks about {rows!r} rows. A part may ask about training rows, and about "
                'validation rows if its needs() has "validation rows".'
            )
        if asked is None:
            return names
        for name in asked:
            if name not in job.position:
                raise unknown(f"client in a query of {part}", name, job.order)
        wanted = set(asked)
        if job.method.secure and not wanted.issuperset(set(names) - self.clients.stand_ins):
            raise FedtailError(f"{part} asks only some sites, and under --secure all must answer.")
        return [name for name in names if name in wanted]


def call(method: Method, seed: int, hook: str, part: str, view: Server, *arguments: object) -> Any:
    """Call one of a part's server hooks, with torch's generator seeded for it."""
    with seeded(seed, hook, part, view.round):
        return getattr(method.parts[part], hook)(view, *arguments)


def weigh(
    method: Method, seed: int, names: list[str], views: Views
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the normalised weights, before and after the intervention."""
    proposed = weights = dict.fromkeys(names, 1 / len(names))
    for part in method.using("weigh"):
        views[part].weights = weights
        given = call(method, seed, "weigh", part, views[part])
        if not hasattr(given, "get"):
            raise HookError(f"{part}'s weigh must return a weight for each client's name.")
        weights = {name: float(given.get(name, math.nan)) for name in weights}
        where = f"In round {views[part].round}, {part} gave"
        unweighed = [name for name, weight in weights.items() if not 0 <= weight < math.inf]
        if unweighed:
            raise FedtailError(f"{where} {listing(unweighed, 5)} no finite, non-negative weight.")
        total = math.fsum(weights.values())
        if not total:
            raise FedtailError(f"{where} every client weight zero, so nothing can be averaged.")
        weights = {name: weight / total for name, weight in weights.items()}
        if method.parts[part].slot != "intervention":
            proposed = weights
    return proposed, weights


def _dense(value: Any) -> Any:
    """Lay tensors out as a checkpoint or a transport would, since layout changes rounding."""
    if isinstance(value, torch.Tensor):
        plain = value.is_contiguous() and not value.storage_offset()
        return value if plain else value.clone(memory_format=torch.contiguous_format)
    if type(value) is dict or isinstance(value, Answers):
        return {key: _dense(item) for key, item in value.items()}
    if type(value) is list:
        return [_dense(item) for item in value]
    return value


def _diverged(number: int, names: Sequence[str]) -> DivergedError:
    return DivergedError(
        f"Training diverged in round {number}: no client sent an update free of NaN and infinity "
        f"({listing(names, 5)}). Try a lower --lr."
    )
