"""The server's side of a round. It names no method and sees no sample."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fedtail.errors import DivergedError, FedtailError, listing
from fedtail.federation.job import Job, seeded
from fedtail.federation.messages import Broadcast, Clients, Outcomes, Report, finite, size
from fedtail.federation.packing import Average
from fedtail.federation.tail import Tail
from fedtail.methods.method import Method
from fedtail.methods.views import Server, Tensors
from fedtail.seeds import generator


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
    dropped: frozenset[str]
    #: Clients that were left out: for NaN or infinity, or because they are `absent`.
    invalid: frozenset[str]
    #: Clients whose report or model the runtime did not deliver.
    absent: frozenset[str]
    columns: Mapping[str, Mapping[str, float]]


class Coordinator:
    """Holds the server's state, and calls the parts' server sides."""

    def __init__(self, job: Job, tail: Tail, state: ServerState) -> None:
        self.job, self.tail, self.state = job, tail, state

    def open_round(self) -> tuple[Broadcast, dict[str, Server]]:
        """What clients receive in the next round, and each part's view of that round."""
        job, number = self.job, self.state.round + 1
        views = self._views(number, "round")
        announced = {
            name: self._call("announce", name, views) for name in job.method.using("announce")
        }
        tail = next(iter(views.values())).tail
        return Broadcast(number, job.packing.pack(self.state.model), tail, _dense(announced)), views

    def _views(self, number: int, purpose: str) -> dict[str, Server]:
        job, state = self.job, self.state
        needed = job.method.needing("tail")
        tail = self.tail.mask(state.model, len(job.task.classes)) if needed else None
        return {
            name: Server(
                job.task,
                number,
                state.parts.setdefault(name, {}),
                state.model,
                job.parameters,
                tail,
                generator(job.seed, purpose, name, number),
            )
            for name in job.method.parts
        }

    def _call(self, hook: str, name: str, views: Mapping[str, Server], *arguments: object) -> Any:
        return call(self.job.method, self.job.seed, hook, name, views[name], *arguments)


class Federation(Coordinator):
    """Runs rounds of a job on any `Clients`."""

    def __init__(self, job: Job, tail: Tail, state: ServerState, clients: Clients) -> None:
        super().__init__(job, tail, state)
        self.clients = clients

    def run_round(self) -> RoundRecord:
        """Broadcast, train, weigh, collect and update."""
        job, state = self.job, self.state
        broadcast, views = self.open_round()
        number, names = broadcast.round, self._sample(broadcast.round)
        state.bytes_down += len(names) * size(broadcast.tensors())

        reports, absent = self._gather(broadcast, names, views)
        proposed, weights = weigh(job.method, job.seed, [own.client for own in reports], views)
        absent.update(wanted := [name for name in weights if weights[name] > 0])

        average, shares = Average(broadcast.model), dict.fromkeys(weights, 0.0)
        for name, model in self.clients.collect(wanted):
            absent.remove(name)
            state.bytes_up += size(model)
            if finite(model):
                average.add(model, weights[name])
                shares[name] = weights[name]
        if not average.weight:
            raise _diverged(number, names)
        shares = {name: weight / average.weight for name, weight in shares.items()}

        updated = job.packing.unpack(average.mean())
        for name in job.method.using("update"):
            views[name].weights = shares
            updated = self._call("update", name, views, updated)
        state.model, state.parts, state.round = updated, _dense(state.parts), number
        dropped = frozenset(name for name, weight in weights.items() if weight == 0)
        return RoundRecord(
            broadcast=broadcast,
            proposed=proposed,
            weights={name: shares.get(name, 0.0) for name in names},
            dropped=dropped,
            invalid=frozenset(name for name in names if not shares.get(name)) - dropped,
            absent=frozenset(absent),
            columns={key: cells for view in views.values() for key, cells in view.columns.items()},
        )

    def served(self) -> Tensors:
        """The model to score or save: the global one, with whatever parts replace in it."""
        views, model = self._views(self.state.round, "serve"), dict(self.state.model)
        for name in self.job.method.using("serve"):
            views[name].model, views[name]._ask = model, partial(self._ask, name, views[name])
            model = model | self._call("serve", name, views)
        if not finite(model.values()):
            raise DivergedError(f"The model after round {self.state.round} holds NaN or infinity.")
        return model

    def score(self, model: Tensors) -> dict[str, Outcomes]:
        """Confusion counts on the held-out splits. Only clients' own samples cost traffic."""
        broadcast = Broadcast(self.state.round, self.job.packing.pack(model))
        outcomes = self.clients.score(broadcast)
        sites = {site for split in outcomes.values() for site in split.by_site}
        self.state.bytes_down += len(sites) * size(broadcast.tensors())
        for split in outcomes.values():
            self.state.bytes_up += sum(counts.nbytes for counts in split.by_site.values())
        return outcomes

    def _sample(self, number: int) -> list[str]:
        order = self.job.order
        rng = generator(self.job.seed, "participants", number)
        chosen = rng.choice(len(order), self.job.participants, replace=False)
        return [order[index] for index in sorted(chosen.tolist())]

    def _gather(
        self, broadcast: Broadcast, names: list[str], views: Mapping[str, Server]
    ) -> tuple[list[Report], set[str]]:
        """Train, show parts the valid reports, and sum tallies. Also gives who sent none."""
        silent = set(names)
        reports: list[Report] = []
        totals: dict[str, Tensors] = {name: {} for name in views}
        for report in self.clients.train(broadcast, names):
            silent.remove(report.client)
            payload = report.tensors()
            self.state.bytes_up += size(payload)
            self.state.samples += report.samples
            if finite(payload):
                for name in list(report.tallies):
                    _accumulate(totals[name], report.tallies.pop(name))
                reports.append(report)
        if not reports:
            raise _diverged(broadcast.round, names)
        gradients = {r.client: r.head_gradient for r in reports if r.head_gradient is not None}
        for name, view in views.items():
            view.head_gradients, view.totals = gradients, totals[name]
            view.reports = {r.client: r.reports[name] for r in reports if name in r.reports}
        return reports, silent

    def _ask(self, name: str, view: Server, announced: Tensors) -> Tensors:
        broadcast = Broadcast(
            view.round, self.job.packing.pack(view.model), view.tail, {name: _dense(announced)}
        )
        self.state.bytes_down += len(self.job.order) * size(broadcast.tensors())
        totals: Tensors = {}
        for _, answer in self.clients.query(broadcast, self.job.order):
            self.state.bytes_up += size(answer.values())
            if not finite(answer.values()):
                raise DivergedError(f"The model after round {view.round} gives NaN or infinity.")
            _accumulate(totals, answer)
        return totals


def call(method: Method, seed: int, hook: str, part: str, view: Server, *arguments: object) -> Any:
    """One of a part's server hooks, with torch's generator seeded for it."""
    with seeded(seed, hook, part, view.round):
        return getattr(method.parts[part], hook)(view, *arguments)


def weigh(
    method: Method, seed: int, names: list[str], views: Mapping[str, Server]
) -> tuple[dict[str, float], dict[str, float]]:
    """Normalised weights, before and after the intervention."""
    proposed = weights = dict.fromkeys(names, 1 / len(names))
    for name in method.using("weigh"):
        views[name].weights = weights
        given = call(method, seed, "weigh", name, views[name])
        weights = {client: float(given.get(client, math.nan)) for client in weights}
        where = f"In round {views[name].round}, {name} gave"
        if bad := [client for client, weight in weights.items() if not 0 <= weight < math.inf]:
            raise FedtailError(f"{where} {listing(bad, 5)} no finite, non-negative weight.")
        if not (total := math.fsum(weights.values())):
            raise FedtailError(f"{where} every client weight zero, so nothing can be averaged.")
        weights = {client: weight / total for client, weight in weights.items()}
        if method.parts[name].slot != "intervention":
            proposed = weights
    return proposed, weights


def first_broadcast(job: Job, tail: Tail) -> Broadcast:
    """What clients would receive in round one, for trying a job out."""
    return Coordinator(job, tail, ServerState(job.initial_state()[0])).open_round()[0]


def _dense(value: Any) -> Any:
    """Lay tensors out as a checkpoint or a transport would, since layout changes rounding."""
    if isinstance(value, torch.Tensor):
        plain = value.is_contiguous() and not value.storage_offset()
        return value if plain else value.clone(memory_format=torch.contiguous_format)
    if type(value) is dict:
        return {key: _dense(item) for key, item in value.items()}
    return [_dense(item) for item in value] if type(value) is list else value


def _accumulate(totals: Tensors, tensors: Tensors) -> None:
    for key, tensor in tensors.items():
        if key not in totals:
            totals[key] = torch.zeros(tensor.shape, dtype=torch.float64)
        totals[key].add_(tensor)


def _diverged(number: int, names: list[str]) -> DivergedError:
    return DivergedError(
        f"Training diverged in round {number}: no client sent an update free of NaN and infinity "
        f"({listing(names, 5)}). Try a lower --lr."
    )
